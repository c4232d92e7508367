"""The two transforms for a product basis: those on a grid, or those on scattered points."""

import math

import torch
from torch import Tensor

from ...bases.basis import ProductBasis
from ...domains import Domain
from ..spectral.sampling import grid_spec
from ..spectral.scattered import by_mesh, expand_points, project_points
from ..spectral.transform import expand, project


def project_axes(u: Tensor, basis: ProductBasis, domain: Domain) -> Tensor:
    if domain._rules:
        return project(u, grid_spec(basis._key, domain, domain._box, "measure"))
    points, scale = _in_unit_box(domain, domain, u)
    # Scaled before rounding, since the weights of a tiny box are below the range of float32.
    finest = u if u.dtype == torch.float64 or domain._is_fixed else domain.weights
    weights = (domain._measure(finest) * scale).to(u.dtype)
    values = by_mesh((domain._masked(u) * weights).flatten(2), points)
    sums = project_points(values, points, basis._key, [0] * len(basis.shape))
    return sums.view(*u.shape[:2], *basis.shape)


def expand_axes(coefficients: Tensor, basis: ProductBasis, domain: Domain, query: Domain) -> Tensor:
    if query._rules:
        spec = grid_spec(basis._key, query, domain._box, "evaluate")
        return expand(coefficients, spec, query.shape)
    points, scale = _in_unit_box(query, domain, coefficients)
    scaled = by_mesh(coefficients * scale, points)
    out = expand_points(scaled, points, basis._key, [0] * len(basis.shape))
    return out.view(*coefficients.shape[:2], *query.shape)


def _in_unit_box(where: Domain, owner: Domain, like: Tensor) -> tuple[Tensor, float]:
    """The points of `where` relative to the box of `owner`, and the basis's scale on that box."""
    assert owner.bounds is not None
    points = where._own_points(like.device)
    points = points.to(torch.promote_types(points.dtype, like.dtype))  # shifted before rounding
    unit = [(points[..., a] - low) / (high - low) for a, (low, high) in enumerate(owner.bounds)]
    volume = math.prod([high - low for low, high in owner.bounds])
    return torch.stack(unit, -1).to(like.dtype), volume**-0.5

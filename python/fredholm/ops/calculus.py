"""Integrals, gradients, divergences, curls and Laplacians of sampled functions."""

import math
from typing import cast

import torch
from torch import Tensor

from .._common.checks import check_real, holds, is_readable, widened
from ..domains import Domain, Sharded, Sphere
from ..domains.axes.rules import POLYNOMIAL_RULES
from ..domains.domain import Sums, check_domain, check_function, rescaled
from .dispatch.precision import without_autocast
from .dispatch.torch_state import outside_graph
from .fitting import entry, opaque
from .fitting.polynomials import Exponents, multi_indices
from .grids.derivatives import grid_derivatives
from .lengths import weighted_sums


def integrate(u: Tensor, domain: Domain) -> Tensor:
    """sum_j w_j u_j, from (batch, channels, *domain.shape) to (batch, channels).

    >>> grid = fh.Grid(3, rule="simpson")
    >>> fh.integrate(grid.points.T[None] ** 3, grid)
    tensor([[0.2500]], dtype=torch.float64)
    """
    check_function(u, domain, sharded=True)
    weights, volume = domain._own()._scaled_measure(u)
    own = rescaled(weighted_sums(widened(domain._masked(u)).flatten(2), weights.flatten(2)), volume)
    return domain._summed(own).to(u.dtype)


def gradient(u: Tensor, domain: Domain) -> Tensor:
    """From (batch, channels, *domain.shape) to (batch, channels, d, *domain.shape).

    It is spectral on a `Sphere` and on left, Gauss and Clenshaw-Curtis grids, of fourth order on
    the other grids, and of second order on `Points`. On a curve or a surface it is tangential. It
    is 0 at absent points.

    >>> grid = fh.Grid(3, rule="trapezoid")
    >>> fh.gradient((grid.points.T[None] + 1) ** 2, grid)
    tensor([[[[2., 3., 4.]]]], dtype=torch.float64)
    """
    check_function(u, domain, sharded=True)
    return _as_function(u, domain, [[e] for e in _along_axes(domain, 1)])


def divergence(v: Tensor, domain: Domain) -> Tensor:
    """From (batch, channels, d, *domain.shape) to (batch, channels, *domain.shape).

    It is the trace of `fh.gradient` of the components.

    >>> grid = fh.Grid((2, 2), rule="gauss")
    >>> fh.divergence(grid.points.T.reshape(1, 1, 2, 2, 2), grid).flatten().float()
    tensor([2., 2., 2., 2.])
    """
    _check_vectors(v, domain)
    if isinstance(domain, Sphere):
        return _on_sphere(v, domain, is_curl=False)
    terms = _slopes(v, domain, [(k, k) for k in range(domain._dimension)])
    return sum(terms[1:], terms[0]).to(v.dtype).contiguous()


def curl(v: Tensor, domain: Domain) -> Tensor:
    """Of (batch, channels, d, *domain.shape), in two or three dimensions.

    In space it is shaped like v. In the plane it is a scalar, (batch, channels, *domain.shape). On
    a surface it is that scalar along the normal, or along the third axis if that is constant.

    >>> grid = fh.Grid((2, 2), rule="gauss")
    >>> x, y = grid.points.T
    >>> fh.curl(torch.stack([-y, x]).view(1, 1, 2, 2, 2), grid).flatten().float()
    tensor([2., 2., 2., 2.])
    """
    _check_vectors(v, domain)
    if (d := domain._dimension) not in (2, 3):
        raise ValueError(f"domain is {domain}, in {d} dimensions, but a curl needs 2 or 3.")
    if isinstance(domain, Sphere):
        return _on_sphere(v, domain, is_curl=True)
    pairs = [(1, 0)] if d == 2 else [(2, 1), (0, 2), (1, 0)]
    slopes = _slopes(v, domain, pairs + [(b, a) for a, b in pairs])
    if d == 2:
        return (slopes[0] - slopes[1]).to(v.dtype).contiguous()
    turns = torch.stack([slopes[k] - slopes[3 + k] for k in range(3)], 2)
    if (normals := outside_graph(_upward)(domain._own(), v.device)) is None:
        return turns.to(v.dtype)
    normals = normals.mT.to(turns.dtype).unflatten(2, domain.shape)
    return (turns * normals[:, None]).sum(2).to(v.dtype)


def laplacian(u: Tensor, domain: Domain) -> Tensor:
    """The sum of the second derivatives along all axes, shaped like u.

    It has the order of `fh.gradient`. On a curve or a surface it is the Laplace-Beltrami operator.

    >>> points = torch.rand(50, 2, dtype=torch.float64)
    >>> u = points.square().sum(1)[None, None]
    >>> fh.laplacian(u, fh.Points(points, torch.ones(50)))[0, 0, :3].float()
    tensor([4., 4., 4.])
    """
    check_function(u, domain, sharded=True)
    return _as_function(u, domain, [_along_axes(domain, 2)])[:, :, 0]


def derivatives(u: Tensor, domain: Domain, order: int) -> Tensor:
    """All up to `order`, as (batch, channels, terms, n) in the order of `multi_indices`."""
    sums = [[e] for e in multi_indices(domain._dimension, order)[1:]]
    own = domain._masked(u).flatten(2)[:, :, None]
    return torch.cat([own, _sums(u, domain, sums)], 2) if sums else own


def _slopes(v: Tensor, domain: Domain, pairs: list[tuple[int, int]]) -> list[Tensor]:
    """Of those components along those axes, in at least single precision."""
    wide, axes = widened(v), [[e] for e in _along_axes(domain, 1)]
    if domain._rules:  # where each derivative takes a pass of its own
        return [_in_any_layout(wide[:, :, k], domain, [axes[a]])[:, :, 0] for k, a in pairs]
    jacobian = _in_any_layout(wide.flatten(1, 2), domain, axes).unflatten(1, v.shape[1:3])
    return [jacobian[:, :, k, a] for k, a in pairs]


def _on_sphere(v: Tensor, sphere: Sphere, *, is_curl: bool) -> Tensor:
    if v.numel() == 0:
        return v.sum(2)
    with without_autocast(v.device):
        own = sphere._opened(_in_working_precision(v, sphere))
        out = sphere._calculus(own).divergence_or_curl(own, is_curl=is_curl)
    return sphere._closed(out).to(v.dtype)


def _check_vectors(v: Tensor, domain: Domain) -> None:
    check_real("v", v)
    check_domain("domain", domain, sharded=True)
    if tuple(v.shape[2:]) != (shape := (domain._dimension, *domain.shape)):
        raise ValueError(
            f"v has shape {tuple(v.shape)}, but a vector field on this domain is (batch, channels, "
            f"{', '.join(map(str, shape))}). For one field, pass v[:, None]."
            + " For east and north components, use the sphere's tangent()."
            * domain._has_circles
        )
    check_function(v[:, :, 0], domain, "v", sharded=True)


def _upward(domain: Domain, device: torch.device) -> Tensor | None:
    """The direction of a surface's curl as (1 or batch, n, 3), or None in a solid."""
    normals = domain._normals(device)
    if not domain._is_fitted or (count := math.prod(domain.shape)) == 0:
        return normals
    domain = domain._as_points(device)
    heights = domain._own_points(device)[..., 2:]
    is_flat = (heights == heights[:, :1]).all(1, keepdim=True)
    third = torch.eye(3, dtype=heights.dtype, device=device)[2].expand(1, count, 3)
    if normals is not None:
        return third.where(is_flat, normals).where(domain._present()[..., None], 0)
    if holds(is_flat):
        return third
    if is_readable(domain._cells, *domain._leaves()) and entry.dimension_of(domain) < 3:
        raise ValueError(
            f"domain is {domain}, which lies on a curve or a surface but has no normals to take "
            "a curl along. Pass normals= to fh.Points, or build it with Points.from_mesh."
        )
    return None


def _along_axes(domain: Domain, order: int) -> Exponents:
    axes = range(domain._dimension)
    return [tuple([order * (k == axis) for k in axes]) for axis in axes]


def _as_function(u: Tensor, domain: Domain, sums: Sums) -> Tensor:
    return _in_any_layout(u, domain, sums).contiguous()


def _in_any_layout(u: Tensor, domain: Domain, sums: Sums) -> Tensor:
    if u.numel() == 0:
        return u[:, :, None].expand(*u.shape[:2], len(sums), *domain.shape).clone()
    with without_autocast(u.device):
        out = _sums(_in_working_precision(u, domain), domain, sums)
    return out.to(u.dtype).unflatten(3, domain.shape)


def meets_tf32(u: Tensor, domain: Domain) -> bool:
    """Whether its derivatives are products of matrices, which a card may round."""
    return u.is_cuda and (
        domain._has_circles or any([r in POLYNOMIAL_RULES for r in domain._rules])
    )


def _in_working_precision(u: Tensor, domain: Domain) -> Tensor:
    return u.double() if meets_tf32(u, domain) else widened(u)


def _sums(u: Tensor, domain: Domain, sums: Sums) -> Tensor:
    """Those sums of partial derivatives, as (batch, channels, sums, n)."""
    if (out := domain._differentiated(u, sums)) is not None:
        return out
    if domain._rules:
        return grid_derivatives(u, domain, sums)
    return outside_graph(_fitted)(u.flatten(2), domain, sums)


def _fitted(u: Tensor, domain: Domain, sums: Sums) -> Tensor:
    if not domain._is_sharded:
        return opaque.differentiated(u, domain._as_points(u.device), sums)
    mesh = cast("Sharded", domain)
    return mesh._own_part(opaque.differentiated(*mesh._fetched(u, range(len(mesh._counts))), sums))

"""The two transforms for `Harmonics`: those on a sphere, or a way to scattered points.

A meridian continues over the pole, so a sum of harmonics is a double Fourier series in the two
angles. On points, that series goes through the scattered transforms, which are fast at any degree.
"""

import math
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.checks import holds_without_waiting
from ...bases import Harmonics
from ...domains import Domain, Sphere
from ...domains.grid import unit_grid
from ...domains.sphere import usual_sphere
from ..dispatch.torch_state import may_vary
from ..spectral.sampling import grid_spec
from ..spectral.scattered import by_mesh, expand_points, project_points
from ..spectral.sphere import expand_sphere, project_sphere, sphere_spec
from ..spectral.transform import expand, project
from .values import expand_values, project_values

_OFF_SPHERE = 1e-2  # files and half precision keep only a few digits


def project_harmonics(u: Tensor, basis: Harmonics, domain: Domain) -> Tensor:
    if domain._has_circles:
        u, sphere, degree = cast("Sphere", domain)._for_analysis(u, basis.degree)
        found = project_sphere(u, sphere_spec(degree, sphere, "measure"))
        return found if degree == basis.degree else pad(found, (0, basis.degree**2 - degree**2))
    points, validity = _checked_points(domain, u)
    if _may_move(points):
        return project_values(u, basis, domain) * validity
    torus, angles = _Torus(basis.degree), _angles(points, u)
    weighted = (domain._masked(u) * domain._measure(u)).flatten(2)
    series = project_points(by_mesh(weighted, angles), angles, torus.key, [0, 0])
    return torus.to_harmonics(series).view(*u.shape[:2], *basis.shape) * validity


def weighted_sums(u: Tensor, basis: Harmonics, domain: Domain) -> Tensor:
    """A sphere's own quadrature against the harmonics, which analysis improves on."""
    if (sphere := cast("Sphere", domain)).rule == "irregular":
        return project_harmonics(u.flatten(2), basis, sphere._as_points(u.device))
    return project_sphere(sphere._opened(u), sphere_spec(basis.degree, sphere._open(), "measure"))


def expand_harmonics(c: Tensor, basis: Harmonics, domain: Domain, query: Domain) -> Tensor:
    if query._has_circles and (sphere := cast("Sphere", query)).rule != "irregular":
        own = sphere._open()
        return sphere._closed(
            expand_sphere(c, sphere_spec(basis.degree, own, "evaluate"), own.shape)
        )
    if query._has_circles:  # the transforms need symmetric latitudes
        own = usual_sphere((basis.degree, 2 * basis.degree), "midpoint")
        return own._interpolated(expand_harmonics(c, basis, domain, own), query, "auto")
    points, validity = _checked_points(query, c)
    if _may_move(points):
        return expand_values(c * validity, basis, domain, query)
    torus, angles = _Torus(basis.degree), _angles(points, c)
    series = torus.from_harmonics(by_mesh(c * validity, angles))
    return expand_points(series, angles, torus.key, [0, 0]).view(*c.shape[:2], *query.shape)


class _Torus:
    """The map from the harmonics to that series, through values on a grid, and its transpose."""

    def __init__(self, degree: int) -> None:
        self.key = f"fourier {2 * degree - 1},{2 * degree - 1}"
        self._degree, self._grid = degree, unit_grid((2 * degree,) * 2, ("midpoint", "left"))
        self._on_grid = grid_spec(self.key, self._grid, self._grid._box, "measure")
        self._sphere = usual_sphere((degree, 2 * degree), "midpoint")
        self._on_sphere = sphere_spec(degree, self._sphere, "evaluate")

    def from_harmonics(self, coefficients: Tensor) -> Tensor:
        near = expand_sphere(coefficients, self._on_sphere, self._sphere.shape)
        return project(torch.cat([near, self._opposite(near)], 2), self._on_grid)

    def to_harmonics(self, series: Tensor) -> Tensor:
        near, far = expand(series, self._on_grid, self._grid.shape).chunk(2, 2)
        return project_sphere(near + self._opposite(far), self._on_sphere)

    def _opposite(self, values: Tensor) -> Tensor:
        return values.flip(2).roll(self._degree, 3)


def _may_move(points: Tensor) -> bool:
    """Angles have no derivatives at the poles, so such points take the polynomials instead."""
    return points.requires_grad if torch.compiler.is_compiling() else may_vary(points)


def _angles(points: Tensor, like: Tensor) -> Tensor:
    """The colatitude and the longitude, in turns."""
    x, y, z = points.unbind(2)
    angles = torch.stack([torch.atan2((x * x + y * y).sqrt(), z), torch.atan2(y, x)], 2)
    return (angles / (2 * math.pi)).to(like.dtype)


def _checked_points(domain: Domain, like: Tensor) -> tuple[Tensor, Tensor]:
    """The points, and a factor for each mesh. Where they cannot be read, bad ones make it NaN."""
    points, present = domain._precise_points(like.device), domain._presence()
    lengths = torch.linalg.vector_norm(points.detach(), dim=2)
    is_unit = (lengths - 1).abs() < _OFF_SPHERE
    usable = is_unit if present is None else is_unit | ~present
    if holds_without_waiting(usable) is False:
        raise ValueError(
            f"{domain} has a point of length {lengths.expand_as(usable)[~usable][0].item():.4g}, "
            "but Harmonics needs unit vectors. Use torch.nn.functional.normalize(points, dim=-1)."
        )
    validity = torch.where(usable.all(1), 1, torch.nan).to(like.dtype)
    return points, validity[:, None, None]

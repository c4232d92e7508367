"""The two transforms between a sphere and its harmonics, which are each other's transpose.

Each is a Fourier transform around the circles, and sums along the meridians. Their `spec` is
"degree|the sphere's options|role", with the roles of sampling.py.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._common.constants import cached_constants
from ...bases.harmonics import by_degree
from ...domains import Domain
from ..dispatch.choice import Choice
from ..dispatch.registration import Shape, expect
from .sphere_plans import MatmulMeridians, NativeMeridians, SphereSampling
from .transform import EXPANSION_PROBE, PROJECTION_PROBE, Expansion, Projection, define_transforms


def sphere_spec(degree: int, sphere: Domain, role: str) -> str:
    return f"{degree}|{sphere._options}|{role}"


def _degree(spec: str, nodes: Sequence[int]) -> int:
    if len(nodes) != 2 or any(count < 1 for count in nodes):
        raise ValueError(f"the sphere has shape {tuple(nodes)}, not (latitudes, longitudes).")
    return int(spec.partition("|")[0])


def _project_shape(a: Projection) -> Shape:
    u, spec = a
    return (*u.shape[:2], _degree(spec, u.shape[2:]) ** 2)


def _expand_shape(a: Expansion) -> Shape:
    coefficients, spec, nodes = a
    expect("coefficients", coefficients, (*coefficients.shape[:2], _degree(spec, nodes) ** 2))
    return (*coefficients.shape[:2], *nodes)


@cached_constants
def _twin_tables(
    spec: str, nodes: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The first meridian, its weights, and (orders, longitudes) for each order from 1 - degree."""
    sampling = SphereSampling(spec, nodes)
    orders = torch.arange(1 - sampling.degree, sampling.degree)
    angles = orders.abs()[:, None] * sampling.sphere._longitudes(orders.device)
    waves = torch.where(orders[:, None] < 0, angles.sin(), angles.cos())
    waves *= torch.from_numpy(sampling.is_kept)[orders.abs(), None]
    weights = torch.from_numpy(sampling.weights)[:, None]
    return sampling.meridian().to(device), weights.to(device), waves.to(device, dtype)


def _twin_factors(
    spec: str, nodes: Sequence[int], like: Tensor
) -> tuple[Tensor, int, Iterator[Tensor]]:
    """The waves, the place of order 0, and each degree's (latitudes, orders)."""
    meridian, weights, waves = _twin_tables(spec, tuple(map(int, nodes)), like.dtype, like.device)
    degree = _degree(spec, nodes)

    def both_signs(row: Tensor) -> Tensor:  # the sines vanish on this meridian
        cosines = row[:, row.shape[1] // 2 :] * weights
        return torch.cat([cosines[:, 1:].flip(1), cosines], 1).to(like.dtype)

    return waves, degree - 1, map(both_signs, by_degree(meridian, degree))


def _project_reference(a: Projection) -> Tensor:
    u, spec = a
    waves, middle, rows = _twin_factors(spec, u.shape[2:], u)
    circles = u @ waves.T
    each = [(circles[..., middle - n : middle + n + 1] * row).sum(2) for n, row in enumerate(rows)]
    return torch.cat(each, 2)


def _expand_reference(a: Expansion) -> Tensor:
    coefficients, spec, nodes = a
    waves, middle, rows = _twin_factors(spec, nodes, coefficients)
    terms = (
        torch.nn.functional.pad(
            coefficients[:, :, None, n * n : (n + 1) ** 2] * row, (middle - n,) * 2
        )
        for n, row in enumerate(rows)
    )
    return sum(terms, next(terms)) @ waves


@cached_constants
def _plan(
    path: str, spec: str, nodes: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> NativeMeridians | MatmulMeridians | None:
    sampling = SphereSampling(spec, nodes)
    if path == "native":
        return NativeMeridians(sampling, dtype, device)
    return MatmulMeridians(sampling, dtype, device) if MatmulMeridians.fits(sampling) else None


def _project_by(path: str, a: Projection) -> Tensor | None:
    u, spec = a
    plan = _plan(path, spec, tuple(u.shape[2:]), u.dtype, u.device)
    if plan is None:
        return None
    return plan.project(plan.circles.waves_of(u), (*u.shape[:2], plan.degree**2))


def _expand_by(path: str, a: Expansion) -> Tensor | None:
    coefficients, spec, nodes = a
    plan = _plan(path, spec, tuple(nodes), coefficients.dtype, coefficients.device)
    if plan is None:
        return None
    return plan.circles.values_of(plan.expand(coefficients), (*coefficients.shape[:2], *nodes))


_PATHS = ("native", "matmul")

project_sphere, expand_sphere = define_transforms(
    Choice(
        "project_sphere",
        _project_reference,
        {path: functools.partial(_project_by, path) for path in _PATHS},
        PROJECTION_PROBE,
    ),
    Choice(
        "expand_sphere",
        _expand_reference,
        {path: functools.partial(_expand_by, path) for path in _PATHS},
        EXPANSION_PROBE,
    ),
    _project_shape,
    _expand_shape,
)

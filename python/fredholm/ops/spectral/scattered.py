"""The two transforms on scattered points in the unit box, without a points-by-modes matrix.

`points` is (meshes, count, d), values are (meshes, rows, count) and coefficients are
(meshes, rows, *basis.shape). The functions are differentiated orders[axis] times, so derivatives
with respect to the points are these ops again.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._common.tiles import tiles
from ...bases.wavelet import RESOLUTION, mother_wavelet
from ..dispatch import backend
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Needs, Shape, Tangents, define, expect
from ..products import chunks, joined, long_product
from .gridding import gridding_plan, speedup
from .sampling import from_key


def _check_points(x: Tensor, points: Tensor, key: str, orders: Sequence[int]) -> None:
    rank = len(from_key(key).shape)
    if x.dim() < 3 or points.dim() != 3 or len(orders) != rank or min(orders) < 0:
        raise ValueError(
            f"shapes {tuple(x.shape)} and {tuple(points.shape)} with orders {orders} do not suit "
            f"{key!r}."
        )
    expect("points", points, (x.shape[0], points.shape[1], rank))


def _project_shape(values: Tensor, points: Tensor, key: str, orders: Sequence[int]) -> Shape:
    _check_points(values, points, key, orders)
    expect("values", values, (*values.shape[:2], points.shape[1]))
    return (*values.shape[:2], *from_key(key).shape)


def _expand_shape(coefficients: Tensor, points: Tensor, key: str, orders: Sequence[int]) -> Shape:
    _check_points(coefficients, points, key, orders)
    expect("coefficients", coefficients, (*coefficients.shape[:2], *from_key(key).shape))
    return (*coefficients.shape[:2], points.shape[1])


def _native(
    x: Tensor, points: Tensor, key: str, orders: Sequence[int], *, expanding: bool
) -> Tensor | None:
    basis, axes = from_key(key), []
    for (family, own), order in zip(basis._families(), orders, strict=True):
        if family._code is None:
            return None
        wavelet: tuple[Tensor | None, int, int, int] = (None, 0, 0, 0)
        if family._filter is not None:
            wavelet = (*mother_wavelet(family._filter, x.dtype, x.device), RESOLUTION)
        axes.append((family._code, wavelet, family.shape[own], order))
    out = x.new_empty(*x.shape[:2], *(points.shape[1:2] if expanding else basis.shape))
    arrays = (x.contiguous(), out, points.contiguous())
    backend.call("scattered", x, *arrays, *x.shape[:2], points.shape[1], expanding, axes)
    return out


def _gridded(
    x: Tensor, points: Tensor, key: str, orders: Sequence[int], *, expanding: bool
) -> Tensor | None:
    if (plan := gridding_plan(key, tuple(orders), x.dtype, x.device)) is None:
        return None
    return plan.expand(x, points) if expanding else plan.project(x, points)


def _order(*args: Any) -> tuple[str, ...]:
    """A card tries the paths that are not far behind by the count of operations."""
    gain = speedup(*args)
    if gain < 1:
        return ("native", "matmul", "fft") if gain > 1 / 16 else ("native", "matmul")
    # Far behind, the direct sums are not tried: a trial's few points would flatter them.
    return ("fft", "native", "matmul") if gain < 16 else ("fft",)


def _choice(name: str, reference: Any, matmul: Any, *, expanding: bool) -> Choice:
    candidates = {
        "native": functools.partial(_native, expanding=expanding),
        "matmul": matmul,
        "fft": functools.partial(_gridded, expanding=expanding),
    }
    probe = Probe(functools.partial(_cut, expanding=expanding), data=(0,))
    return Choice(name, reference, candidates, probe, order=_order)


def _matrix(points: Tensor, key: str, orders: Sequence[int]) -> Tensor:
    """(meshes, count, functions), for one tile of points."""
    matrix = torch.ones_like(points[..., :1])
    precise = points if points.is_mps else points.double()
    for axis, order in enumerate(orders):
        values = from_key(key)._values(axis, precise[..., axis], order).to(points.dtype)
        matrix = (matrix[..., None] * values[..., None, :]).flatten(-2)
    return matrix


def _chunks(points: Tensor, key: str) -> list[slice]:
    shape = from_key(key).shape  # each axis's values pass through several float64 temporaries
    return chunks(points.shape[1], len(points) * (math.prod(shape) + 8 * max(shape)), points)


def _project_matmul(values: Tensor, points: Tensor, key: str, orders: Sequence[int]) -> Tensor:
    parts = (
        long_product(values[..., piece], _matrix(points[:, piece], key, orders).mT)
        for piece in _chunks(points, key)
    )
    return functools.reduce(Tensor.add_, parts).unflatten(2, from_key(key).shape)


def _expand_matmul(coefficients: Tensor, points: Tensor, key: str, orders: Sequence[int]) -> Tensor:
    flat = coefficients.flatten(2)
    parts = ((p, flat @ _matrix(points[:, p], key, orders).mT) for p in _chunks(points, key))
    return joined(parts, (*flat.shape[:2], points.shape[1]), dim=2)


def _cut(
    x: Tensor, points: Tensor, key: str, orders: Sequence[int], *, expanding: bool
) -> tuple[Any, ...]:
    functions = math.prod(from_key(key).shape)
    meshes = fitting(len(x), x.shape[1] * functions)
    count = fitting(points.shape[1], meshes * max(x.shape[1], functions // 4))
    x = x[:meshes] if expanding else x[:meshes, :, :count]
    return x, points[:meshes, :count], key, orders


def _pieces(points: Tensor, key: str) -> list[slice]:
    return tiles(points.shape[1], len(points) * math.prod(from_key(key).shape))


def _project_reference(values: Tensor, points: Tensor, key: str, orders: Sequence[int]) -> Tensor:
    total = sum(
        values[..., piece] @ _matrix(points[:, piece], key, orders)
        for piece in _pieces(points, key)
    )
    return torch.as_tensor(total).unflatten(2, from_key(key).shape)


def _expand_reference(
    coefficients: Tensor, points: Tensor, key: str, orders: Sequence[int]
) -> Tensor:
    flat = coefficients.flatten(2)
    return torch.cat(
        [flat @ _matrix(points[:, piece], key, orders).mT for piece in _pieces(points, key)], 2
    )


def _raised(orders: Sequence[int]) -> list[list[int]]:
    """The orders of the gradient's components."""
    return [[order + (a == axis) for a, order in enumerate(orders)] for axis in range(len(orders))]


def _point_gradient(
    values: Tensor, coefficients: Tensor, points: Tensor, key: str, orders: Sequence[int]
) -> Tensor:
    slopes = (expand_points(coefficients, points, key, raised) for raised in _raised(orders))
    return torch.stack([(values * slope).sum(1) for slope in slopes], -1)


def _project_vjp(
    needs: Needs,
    grad: Tensor,
    values: Tensor,
    points: Tensor,
    key: str,
    orders: Sequence[int],
) -> tuple[Tensor | None, ...]:
    return (
        expand_points(grad, points, key, orders) if needs.values else None,
        _point_gradient(values, grad, points, key, orders) if needs.points else None,
    )


def _expand_vjp(
    needs: Needs,
    grad: Tensor,
    coefficients: Tensor,
    points: Tensor,
    key: str,
    orders: Sequence[int],
) -> tuple[Tensor | None, ...]:
    return (
        project_points(grad, points, key, orders) if needs.coefficients else None,
        _point_gradient(grad, coefficients, points, key, orders) if needs.points else None,
    )


def _jvp(expanding: bool) -> Callable[..., Tensor]:
    def push(
        tangents: Tangents,
        x: Tensor,
        points: Tensor,
        key: str,
        orders: Sequence[int],
    ) -> Tensor:
        op = expand_points if expanding else project_points
        of_x, of_points = tangents
        terms = [] if of_x is None else [op(of_x, points, key, orders)]
        if of_points is not None:
            for shift, raised in zip(of_points[:, None].unbind(-1), _raised(orders), strict=True):
                terms.append(
                    shift * op(x, points, key, raised)
                    if expanding
                    else op(shift * x, points, key, raised)
                )
        return sum(terms[1:], terms[0])

    return push


project_points = define(
    "project_points(Tensor values, Tensor points, str basis, int[] orders) -> Tensor",
    shapes=_project_shape,
    compute=_choice("project_points", _project_reference, _project_matmul, expanding=False),
    vjp=_project_vjp,
    jvp=_jvp(expanding=False),
    batched=(0, 1),
)
expand_points = define(
    "expand_points(Tensor coefficients, Tensor points, str basis, int[] orders) -> Tensor",
    shapes=_expand_shape,
    compute=_choice("expand_points", _expand_reference, _expand_matmul, expanding=True),
    vjp=_expand_vjp,
    jvp=_jvp(expanding=True),
    batched=(0, 1),
)

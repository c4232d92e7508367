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

from ...bases.wavelet import RESOLUTION, Wavelet, mother_wavelet
from ...domains.tiles import tiles
from .. import backend
from ..choice import Choice
from ..probe import Probe, fitting
from ..products import chunks, joined, long_product
from ..registration import Shape, define, expect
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
) -> Tensor:
    basis = from_key(key)
    out = x.new_empty(*x.shape[:2], *(points.shape[1:2] if expanding else basis.shape))
    wavelet: tuple[Tensor | None, int, int, int] = (None, 0, 0, 0)
    if isinstance(basis, Wavelet):
        wavelet = (*mother_wavelet(basis.wavelet, x.dtype, x.device), RESOLUTION)
    arrays = (x.contiguous(), out, points.contiguous())
    sizes = (*x.shape[:2], points.shape[1])
    backend.call(
        "scattered", x, *arrays, *sizes, expanding, basis._code, wavelet, basis.shape, orders
    )
    return out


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
    needs: Sequence[bool],
    grad: Tensor,
    values: Tensor,
    points: Tensor,
    key: str,
    orders: Sequence[int],
) -> tuple[Tensor | None, ...]:
    return (
        expand_points(grad, points, key, orders) if needs[0] else None,
        _point_gradient(values, grad, points, key, orders) if needs[1] else None,
    )


def _expand_vjp(
    needs: Sequence[bool],
    grad: Tensor,
    coefficients: Tensor,
    points: Tensor,
    key: str,
    orders: Sequence[int],
) -> tuple[Tensor | None, ...]:
    return (
        project_points(grad, points, key, orders) if needs[0] else None,
        _point_gradient(grad, coefficients, points, key, orders) if needs[1] else None,
    )


def _jvp(expanding: bool) -> Callable[..., Tensor]:
    def push(
        tangents: Sequence[Tensor | None],
        x: Tensor,
        points: Tensor,
        key: str,
        orders: Sequence[int],
    ) -> Tensor:
        op = expand_points if expanding else project_points
        terms = [] if tangents[0] is None else [op(tangents[0], points, key, orders)]
        if tangents[1] is not None:
            for shift, raised in zip(tangents[1][:, None].unbind(-1), _raised(orders), strict=True):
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
    compute=Choice(
        "project_points",
        _project_reference,
        {"native": functools.partial(_native, expanding=False), "matmul": _project_matmul},
        Probe(functools.partial(_cut, expanding=False), data=(0,)),
    ),
    vjp=_project_vjp,
    jvp=_jvp(expanding=False),
    batched=(0, 1),
)
expand_points = define(
    "expand_points(Tensor coefficients, Tensor points, str basis, int[] orders) -> Tensor",
    shapes=_expand_shape,
    compute=Choice(
        "expand_points",
        _expand_reference,
        {"native": functools.partial(_native, expanding=True), "matmul": _expand_matmul},
        Probe(functools.partial(_cut, expanding=True), data=(0,)),
    ),
    vjp=_expand_vjp,
    jvp=_jvp(expanding=True),
    batched=(0, 1),
)

"""The two transforms on scattered points in the unit box, without a points-by-modes matrix.

`points` is (meshes, count, d), values are (meshes, rows, count) and coefficients are
(meshes, rows, *basis.shape). The functions are differentiated orders[axis] times, so derivatives
with respect to the points are these ops again.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._common.tiles import tiles
from ...bases.wavelet import RESOLUTION, mother_wavelet
from ..dispatch import backend
from ..dispatch.autograd import Gradients, Needs, Tangents
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Op, Shape, define, expect
from ..pointwise.products import chunks, joined, long_product
from .gridding import gridding_plan, speedup
from .sampling import from_key


class _Transform(NamedTuple):
    x: Tensor  # the values, or the coefficients
    points: Tensor
    key: str  # of the basis
    orders: Sequence[int]


def by_mesh(x: Tensor, points: Tensor) -> Tensor:
    """On a shared mesh, all samples become rows of one product."""
    return x.flatten(0, 1)[None] if points.shape[0] == 1 else x


def _shape(a: _Transform, *, expanding: bool) -> Shape:
    x, points, key, orders = a
    modes = from_key(key).shape
    if x.dim() < 3 or points.dim() != 3 or len(orders) != len(modes) or min(orders) < 0:
        raise ValueError(
            f"shapes {tuple(x.shape)} and {tuple(points.shape)} with orders {orders} do not suit "
            f"{key!r}."
        )
    expect("points", points, (x.shape[0], points.shape[1], len(modes)))
    values, coefficients = (*x.shape[:2], points.shape[1]), (*x.shape[:2], *modes)
    expect("x", x, coefficients if expanding else values)
    return values if expanding else coefficients


def _native(a: _Transform, *, expanding: bool) -> Tensor | None:
    x, points, key, orders = a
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


def _gridded(a: _Transform, *, expanding: bool) -> Tensor | None:
    x, points, key, orders = a
    if (plan := gridding_plan(key, tuple(orders), x.dtype, x.device)) is None:
        return None
    return plan.expand(x, points) if expanding else plan.project(x, points)


def _order(a: _Transform) -> tuple[str, ...]:
    """A card tries the paths that are not far behind by the count of operations."""
    gain = speedup(*a)
    if gain < 1:
        return ("native", "matmul", "fft") if gain > 1 / 16 else ("native", "matmul")
    # Far behind, the direct sums are not tried: a trial's few points would flatter them.
    return ("fft", "native", "matmul") if gain < 16 else ("fft",)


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


def _project_matmul(a: _Transform) -> Tensor:
    values, points, key, orders = a
    parts = (
        long_product(values[..., piece], _matrix(points[:, piece], key, orders).mT)
        for piece in _chunks(points, key)
    )
    return functools.reduce(Tensor.add_, parts).unflatten(2, from_key(key).shape)


def _expand_matmul(a: _Transform) -> Tensor:
    coefficients, points, key, orders = a
    flat = coefficients.flatten(2)
    parts = ((p, flat @ _matrix(points[:, p], key, orders).mT) for p in _chunks(points, key))
    return joined(parts, (*flat.shape[:2], points.shape[1]), dim=2)


def _cut(a: _Transform, *, expanding: bool) -> _Transform:
    x, points, key, _ = a
    functions = math.prod(from_key(key).shape)
    meshes = fitting(len(x), x.shape[1] * functions)
    count = fitting(points.shape[1], meshes * max(x.shape[1], functions // 4))
    x = x[:meshes] if expanding else x[:meshes, :, :count]
    return a._replace(x=x, points=points[:meshes, :count])


def _pieces(points: Tensor, key: str) -> list[slice]:
    return tiles(points.shape[1], len(points) * math.prod(from_key(key).shape))


def _project_reference(a: _Transform) -> Tensor:
    values, points, key, orders = a
    total = sum(
        values[..., piece] @ _matrix(points[:, piece], key, orders)
        for piece in _pieces(points, key)
    )
    return torch.as_tensor(total).unflatten(2, from_key(key).shape)


def _expand_reference(a: _Transform) -> Tensor:
    coefficients, points, key, orders = a
    flat = coefficients.flatten(2)
    return torch.cat(
        [flat @ _matrix(points[:, piece], key, orders).mT for piece in _pieces(points, key)], 2
    )


def _raised(orders: Sequence[int]) -> list[list[int]]:
    """The orders of the gradient's components."""
    return [[order + (a == axis) for a, order in enumerate(orders)] for axis in range(len(orders))]


def _vjp(a: _Transform, needs: Needs, grad: Tensor, *, expanding: bool) -> Gradients:
    x, points, key, orders = a
    transposed = project_points if expanding else expand_points
    found = {"x": transposed(grad, points, key, orders) if needs.x else None}
    if needs.points:
        values, coefficients = (grad, x) if expanding else (x, grad)
        slopes = (expand_points(coefficients, points, key, raised) for raised in _raised(orders))
        found["points"] = torch.stack([(values * slope).sum(1) for slope in slopes], -1)
    return found


def _jvp(a: _Transform, tangents: Tangents, *, expanding: bool) -> Tensor:
    (x, points, key, orders), op = a, expand_points if expanding else project_points
    terms = [] if tangents.x is None else [op(tangents.x, points, key, orders)]
    if tangents.points is not None:
        for shift, raised in zip(tangents.points[:, None].unbind(-1), _raised(orders), strict=True):
            terms.append(
                shift * op(x, points, key, raised)
                if expanding
                else op(shift * x, points, key, raised)
            )
    return sum(terms[1:], terms[0])


def _define(
    name: str,
    reference: Callable[[_Transform], Tensor],
    matmul: Callable[[_Transform], Tensor],
    *,
    expanding: bool,
) -> Op[[Tensor, Tensor, str, Sequence[int]]]:
    def bound(function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(function, expanding=expanding)

    candidates = {"native": bound(_native), "matmul": matmul, "fft": bound(_gridded)}
    return define(
        name,
        _Transform,
        shapes=bound(_shape),
        compute=Choice(name, reference, candidates, Probe(bound(_cut), data=("x",)), _order),
        vjp=bound(_vjp),
        jvp=bound(_jvp),
        batched=("x", "points"),
    )


project_points = _define("project_points", _project_reference, _project_matmul, expanding=False)
expand_points = _define("expand_points", _expand_reference, _expand_matmul, expanding=True)

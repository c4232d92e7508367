"""Weights on the differences of neighbouring values. `plain_gather` gives the formula."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._common.tiles import tiles
from .dispatch import backend, probe
from .dispatch.autograd import Gradients, Needs, product_rule
from .dispatch.choice import Choice
from .dispatch.probe import Probe
from .dispatch.registration import Op, Shape, define, expect
from .dispatch.signature import Size


def plain_gather(values: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """out[i, t] = sum_k weights[i, k, t] (values[indices[i, 1 + k]] - values[indices[i, 0]]).

    `values` is (points, rows), and the result (stencils, outputs, rows).
    """

    def some(piece: slice) -> Tensor:
        near = values[indices[piece]]
        return ((near[:, 1:] - near[:, :1])[:, :, None] * weights[piece, :, :, None]).sum(1)

    entries = weights.shape[1] * weights.shape[2] * values.shape[1]
    return torch.cat([some(piece) for piece in tiles(len(indices), entries)])


class _Stencil(NamedTuple):
    values: Tensor
    indices: Tensor
    weights: Tensor


class _Transposed(NamedTuple):
    sums: Tensor
    indices: Tensor
    weights: Tensor
    points: Size


def _check(a: _Stencil | _Transposed) -> None:
    shape = tuple(a.weights.shape)
    if len(shape) != 3:
        raise ValueError(f"weights has shape {shape}, not (stencils, width, outputs).")
    expect("indices", a.indices, (shape[0], shape[1] + 1))


def _shape(a: _Stencil) -> Shape:
    _check(a)
    expect("values", a.values, (a.values.shape[0], a.values.shape[-1]))
    return (a.weights.shape[0], a.weights.shape[2], a.values.shape[1])


def _transposed_shape(a: _Transposed) -> Shape:
    _check(a)
    expect("sums", a.sums, (a.weights.shape[0], a.weights.shape[2], a.sums.shape[-1]))
    return (a.points, a.sums.shape[2])


def _run(
    values: Tensor, sums: Tensor, indices: Tensor, weights: Tensor, *, is_transposed: bool
) -> None:
    arrays = (t.contiguous() for t in (values, sums, indices, weights))
    sizes = (len(values), *weights.shape, values.shape[1])
    backend.call("stencil", values, (*arrays, *sizes, is_transposed))


def _native(a: _Stencil) -> Tensor:
    values, indices, weights = a
    sums = values.new_empty(len(weights), weights.shape[2], values.shape[1])
    _run(values, sums, indices, weights, is_transposed=False)
    return sums


def _transposed_native(a: _Transposed) -> Tensor | None:
    sums, indices, weights, points = a
    if backend.name_for(sums) == "cuda" and torch.are_deterministic_algorithms_enabled():
        return None
    values = sums.new_zeros(points, sums.shape[2])
    if points > 0:
        _run(values, sums, indices, weights, is_transposed=True)
    return values


def _transposed_reference(a: _Transposed) -> Tensor:
    sums, indices, weights, points = a
    values = sums.new_zeros(points, sums.shape[2])
    for piece in tiles(len(indices), weights[0].numel() * sums.shape[2], points // 8):
        terms = (weights[piece, :, :, None] * sums[piece, None]).sum(2)
        terms = torch.cat([-terms.sum(1, keepdim=True), terms], 1)
        values = values.index_add(0, indices[piece].flatten(), terms.flatten(0, 1))
    return values


def _cut(a: _Stencil) -> _Stencil:
    count = probe.fitting(len(a.indices), a.weights[0].numel() * a.values.shape[1])
    return _Stencil(a.values, a.indices[:count], a.weights[:count])


def _cut_transposed(a: _Transposed) -> _Transposed:
    count = probe.fitting(len(a.indices), a.weights[0].numel() * a.sums.shape[2])
    return _Transposed(a.sums[:count], a.indices[:count], a.weights[:count], a.points)


def _of_weights(sums: Tensor, values: Tensor, indices: Tensor) -> Tensor:
    centres = values[indices[:, 0]]
    each = [((values[k] - centres)[:, None] * sums).sum(2) for k in indices[:, 1:].unbind(1)]
    return torch.stack(each, 1)


def _vjp(a: _Stencil, needs: Needs, grad: Tensor) -> Gradients:
    values, indices, weights = a
    return {
        "values": _transposed(grad, indices, weights, values.shape[0]) if needs.values else None,
        "weights": _of_weights(grad, values, indices) if needs.weights else None,
    }


def _transposed_vjp(a: _Transposed, needs: Needs, grad: Tensor) -> Gradients:
    return {
        "sums": stencil(grad, a.indices, a.weights) if needs.sums else None,
        "weights": _of_weights(a.sums, grad, a.indices) if needs.weights else None,
    }


stencil: Op[[Tensor, Tensor, Tensor]] = define(
    "stencil",
    _Stencil,
    shapes=_shape,
    compute=Choice(
        "stencil", lambda a: plain_gather(*a), {"native": _native}, Probe(_cut, data=("values",))
    ),
    vjp=_vjp,
    jvp=lambda a, tangents: product_rule(stencil, a, tangents),
)
_transposed: Op[[Tensor, Tensor, Tensor, int]] = define(
    "stencil_transposed",
    _Transposed,
    shapes=_transposed_shape,
    compute=Choice(
        "stencil_transposed",
        _transposed_reference,
        {"native": _transposed_native},
        Probe(_cut_transposed, data=("sums",), free=("points",)),
    ),
    vjp=_transposed_vjp,
    jvp=lambda a, tangents: product_rule(_transposed, a, tangents),
)

"""Weights on the differences of neighbouring values. `plain_gather` gives the formula."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.tiles import tiles
from .dispatch import backend, probe
from .dispatch.choice import Choice
from .dispatch.probe import Probe
from .dispatch.registration import Op, Shape, define, expect


def plain_gather(values: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """out[i, t] = sum_k weights[i, k, t] (values[indices[i, 1 + k]] - values[indices[i, 0]]).

    `values` is (points, rows), and the result (stencils, outputs, rows).
    """

    def some(piece: slice) -> Tensor:
        near = values[indices[piece]]
        return ((near[:, 1:] - near[:, :1])[:, :, None] * weights[piece, :, :, None]).sum(1)

    entries = weights.shape[1] * weights.shape[2] * values.shape[1]
    return torch.cat([some(piece) for piece in tiles(len(indices), entries)])


def _check(indices: Tensor, weights: Tensor) -> None:
    if weights.dim() != 3:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, not (stencils, width, outputs)."
        )
    expect("indices", indices, (weights.shape[0], weights.shape[1] + 1))


def _shape(values: Tensor, indices: Tensor, weights: Tensor) -> Shape:
    _check(indices, weights)
    expect("values", values, (values.shape[0], values.shape[-1]))
    return (weights.shape[0], weights.shape[2], values.shape[1])


def _transposed_shape(sums: Tensor, indices: Tensor, weights: Tensor, points: int) -> Shape:
    _check(indices, weights)
    expect("sums", sums, (weights.shape[0], weights.shape[2], sums.shape[-1]))
    return (points, sums.shape[2])


def _run(
    values: Tensor, sums: Tensor, indices: Tensor, weights: Tensor, *, is_transposed: bool
) -> None:
    arrays = (t.contiguous() for t in (values, sums, indices, weights))
    sizes = (len(values), *weights.shape, values.shape[1])
    backend.call("stencil", values, (*arrays, *sizes, is_transposed))


def _native(values: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    sums = values.new_empty(len(weights), weights.shape[2], values.shape[1])
    _run(values, sums, indices, weights, is_transposed=False)
    return sums


def _transposed_native(
    sums: Tensor, indices: Tensor, weights: Tensor, points: int
) -> Tensor | None:
    if backend.name_for(sums) == "cuda" and torch.are_deterministic_algorithms_enabled():
        return None
    values = sums.new_zeros(points, sums.shape[2])
    if points > 0:
        _run(values, sums, indices, weights, is_transposed=True)
    return values


def _transposed_reference(sums: Tensor, indices: Tensor, weights: Tensor, points: int) -> Tensor:
    values = sums.new_zeros(points, sums.shape[2])
    for piece in tiles(len(indices), weights[0].numel() * sums.shape[2], points // 8):
        terms = (weights[piece, :, :, None] * sums[piece, None]).sum(2)
        terms = torch.cat([-terms.sum(1, keepdim=True), terms], 1)
        values = values.index_add(0, indices[piece].flatten(), terms.flatten(0, 1))
    return values


def _cut(values: Tensor, indices: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    count = probe.fitting(len(indices), weights[0].numel() * values.shape[1])
    return values, indices[:count], weights[:count]


def _cut_transposed(sums: Tensor, indices: Tensor, weights: Tensor, points: int) -> tuple[Any, ...]:
    count = probe.fitting(len(indices), weights[0].numel() * sums.shape[2])
    return sums[:count], indices[:count], weights[:count], points


def _of_weights(sums: Tensor, values: Tensor, indices: Tensor) -> Tensor:
    centres = values[indices[:, 0]]
    each = [((values[k] - centres)[:, None] * sums).sum(2) for k in indices[:, 1:].unbind(1)]
    return torch.stack(each, 1)


def _vjp(
    needs: Sequence[bool], grad: Tensor, values: Tensor, indices: Tensor, weights: Tensor
) -> tuple[Any, ...]:
    needs_values, _, needs_weights, *_ = needs
    return (
        _transposed(grad, indices, weights, values.shape[0]) if needs_values else None,
        None,
        _of_weights(grad, values, indices) if needs_weights else None,
    )


def _transposed_vjp(
    needs: Sequence[bool], grad: Tensor, sums: Tensor, indices: Tensor, weights: Tensor, _: int
) -> tuple[Any, ...]:
    needs_sums, _, needs_weights, *_rest = needs
    return (
        stencil(grad, indices, weights) if needs_sums else None,
        None,
        _of_weights(sums, grad, indices) if needs_weights else None,
    )


def _product_rule(
    op: Op,
    tangents: Sequence[Tensor | None],
    data: Tensor,
    indices: Tensor,
    weights: Tensor,
    *rest: int,
) -> Tensor:
    of_data, _, of_weights = tangents
    factors = [(of_data, weights), (data, of_weights)]
    first, *others = [
        op(a, indices, b, *rest) for a, b in factors if a is not None and b is not None
    ]
    return sum(others, first)


stencil: Op = define(
    "stencil(Tensor values, Tensor indices, Tensor weights) -> Tensor",
    shapes=_shape,
    compute=Choice("stencil", plain_gather, {"native": _native}, Probe(_cut, data=(0,))),
    vjp=_vjp,
    jvp=lambda *args: _product_rule(stencil, *args),
)
_transposed: Op = define(
    "stencil_transposed(Tensor sums, Tensor indices, Tensor weights, SymInt points) -> Tensor",
    shapes=_transposed_shape,
    compute=Choice(
        "stencil_transposed",
        _transposed_reference,
        {"native": _transposed_native},
        Probe(_cut_transposed, data=(0,), free=(3,)),
    ),
    vjp=_transposed_vjp,
    jvp=lambda *args: _product_rule(_transposed, *args),
)

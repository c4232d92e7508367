"""The sum over pairs of a network k(query_part[i] + source_part[j]), times the sources' values.

Values of shape (samples, sources, groups, features of k) give
    out[s, i, g, o] = sum_j factor_ij k[s, i, j, o] values[s, j, g, o].
With values of shape (samples, sources, groups), k gets the constant 1 as a last feature, and
    out[s, i, g, o] = sum_j factor_ij k[s, i, j, o] values[s, j, g].

Stage 0 is an activation, and each later one a linear map and an activation. `weights` holds their
(inputs + 1, outputs) matrices end to end, each with its bias as the last row.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import backend
from ..activation import activation_code, activation_slope
from ..registration import Shape, define, expect
from . import network_native
from .network_sum import MAX_STAGES, matrix_sizes, parse
from .pairs import SCHEMA


def _shape(*args: Any) -> Shape:
    s = parse(args)
    count = len(s.widths)
    if (
        not 1
        <= count
        == len([activation_code(a) for a in s.activations])
        == len(s.slopes)
        <= MAX_STAGES
        or min(s.widths) < 1
        or "identity" in s.activations[:-1]
        or (s.weights is None) != (count == 1)
        or s.query_part.dim() != 3
        or s.values.dim() not in (3, 4)
    ):
        raise ValueError(
            f"shapes {[tuple(t.shape) for t in args[:3]]} do not suit a network of widths "
            f"{s.widths} with {s.activations}."
        )
    (samples, queries), (sources, groups) = s.query_part.shape[:2], s.values.shape[1:3]
    expect("query_part", s.query_part, (samples, queries, s.widths[0]))
    expect("source_part", s.source_part, (samples, sources, s.widths[0]))
    expect("values", s.values, (samples, sources, groups, s.widths[-1])[: s.values.dim()])
    if s.weights is not None:
        expect("weights", s.weights, (sum(matrix_sizes(s.widths)),))
    s.pairs.check(samples, queries, sources)
    return s.shape


def _backward_shapes(grad: Tensor, *args: Any) -> list[Shape]:
    expect("grad", grad, _shape(*args[:-1]))
    s = parse(args)
    return [
        s.query_part.shape,
        s.source_part.shape,
        s.values.shape if args[-1] else (0,),
        (sum(matrix_sizes(s.widths)),),
    ]


def _reference(*args: Any) -> Tensor:
    s = parse(args)
    out = s.values.new_zeros(s.shape)
    for tile in s.tiles():
        k = s.stages(tile)[1][-1]
        out = tile.add_to_queries(out, torch.einsum("sijo,sijgo->sigo", *s.factors(tile, k)))
    return out


def _backward_reference(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    s = parse(args)
    grad_queries, grad_sources, grad_values = (torch.zeros_like(t) for t in args[:3])
    matrices = s.matrices()
    grad_matrices = [torch.zeros_like(matrix) for matrix in matrices]
    for tile in s.tiles():
        before, after = s.stages(tile)
        k, values = s.factors(tile, after[-1])
        upstream = tile.at_queries(grad)
        if args[-1]:
            terms = torch.einsum(f"sijo,sijgo->sijg{'o' * s.per_feature}", k, upstream)
            grad_values = tile.add_to_sources(grad_values, terms)
        delta = tile.weighted(
            torch.einsum("sijgo,sijgo->sijo", upstream[..., : s.widths[-1]], values)
        )
        for stage in reversed(range(len(s.widths))):
            delta = delta * activation_slope(before[stage], s.activations[stage], s.slopes[stage])
            if stage > 0:
                inputs = functional.pad(after[stage - 1], (0, 1), value=1).flatten(0, 2)
                grad_matrices[stage - 1] = grad_matrices[stage - 1] + inputs.T @ delta.flatten(0, 2)
                delta = delta @ matrices[stage - 1][:-1].T
        grad_queries = tile.add_to_queries(grad_queries, delta.sum(2))
        grad_sources = tile.add_to_sources(grad_sources, delta)
    nothing = grad.new_zeros(0)
    grad_weights = torch.cat([nothing, *[matrix.flatten() for matrix in grad_matrices]])
    return grad_queries, grad_sources, grad_values if args[-1] else nothing, grad_weights


def _precision(like: Tensor) -> str:
    on_cuda = backend.name_for(like) == "cuda"
    return "tf32" if on_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32" else "full"


def _native(_: Shape, *args: Any) -> tuple[Tensor, str] | None:
    out = network_native.forward(parse(args), _precision(args[0]))
    return None if out is None else (out, "native")


def _backward_native(shapes: list[Shape], grad: Tensor, *args: Any) -> tuple[Any, str] | None:
    out = network_native.backward(shapes, grad, parse(args), _precision(grad), need_values=args[-1])
    return None if out is None else (out, "native")


def _vjp(needs: Sequence[bool], *args: Any) -> tuple[Tensor | None, ...] | None:
    if any(needs[4:9]):
        return None
    grads = _network_backward(*args, needs[2])
    return (
        *[grad if need else None for grad, need in zip(grads, needs, strict=False)],
        *[None] * 5,
    )


_ARGUMENTS = (
    f"Tensor query_part, Tensor source_part, Tensor values, Tensor? weights, {SCHEMA}, "
    "Tensor? factors, int[] widths, str activations, float[] slopes"
)

network = define(
    f"network({_ARGUMENTS}) -> Tensor",
    shapes=_shape,
    native=_native,
    reference=_reference,
    vjp=_vjp,
)
_network_backward = define(
    f"network_backward(Tensor grad, {_ARGUMENTS}, bool need_values) -> "
    "(Tensor, Tensor, Tensor, Tensor)",
    shapes=_backward_shapes,
    native=_backward_native,
    reference=_backward_reference,
)

"""The sum over pairs of a network k(query_part[i] + source_part[j]), times the sources' values.

Values of shape (samples, sources, groups, features of k) give
    out[s, i, g, o] = sum_j factor_ij k[s, i, j, o] values[s, j, g, o].
With values of shape (samples, sources, groups), k gets the constant 1 as a last feature, and
    out[s, i, g, o] = sum_j factor_ij k[s, i, j, o] values[s, j, g].

Stage 0 is an activation, and each later one a linear map and an activation. `weights` holds their
(inputs + 1, outputs) matrices end to end, each with its bias as the last row.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import backend
from ..activation import activate, activation_code, activation_slope
from ..registration import Shape, define, expect
from .pairs import SCHEMA, Pairs, Tile

MAX_STAGES = 5


class _Sum(NamedTuple):
    query_part: Tensor
    source_part: Tensor
    values: Tensor
    weights: Tensor | None
    pairs: Pairs
    widths: Sequence[int]
    activations: list[str]
    slopes: Sequence[float]

    @property
    def per_feature(self) -> bool:
        return self.values.dim() == 4

    @property
    def shape(self) -> Shape:
        features = self.widths[-1] + (not self.per_feature)
        return (*self.query_part.shape[:2], self.values.shape[2], features)

    def matrices(self) -> list[Tensor]:
        return [] if self.weights is None else _unpacked(self.weights, self.widths)

    def tiles(self) -> Any:
        entries = 3 * sum(self.widths) + self.shape[2] * self.shape[3]
        return self.pairs.tiles(self.query_part, self.source_part, entries)

    def stages(self, tile: Tile) -> tuple[list[Tensor], list[Tensor]]:
        """Each stage's values before and after its activation."""
        before = [tile.at_queries(self.query_part) + tile.at_sources(self.source_part)]
        after = [activate(before[0], self.activations[0], self.slopes[0])]
        for stage, matrix in enumerate(self.matrices(), 1):
            before.append(after[-1] @ matrix[:-1] + matrix[-1])
            after.append(activate(before[-1], self.activations[stage], self.slopes[stage]))
        return before, after

    def factors(self, tile: Tile, k: Tensor) -> tuple[Tensor, Tensor]:
        """Both factors of the terms, to be multiplied as "sijo,sijgo"."""
        values = tile.at_sources(self.values)
        if self.per_feature:
            return tile.weighted(k), values
        return tile.weighted(functional.pad(k, (0, 1), value=1)), values[..., None]


def _parse(args: Sequence[Any]) -> _Sum:
    return _Sum(
        args[0], args[1], args[2], args[3], Pairs(*args[4:9]), args[9], args[10].split(), args[11]
    )


def _sizes(widths: Sequence[int]) -> list[int]:
    return [(inputs + 1) * outputs for inputs, outputs in itertools.pairwise(widths)]


def _unpacked(flat: Tensor, widths: Sequence[int]) -> list[Tensor]:
    parts = flat.split(_sizes(widths))
    return [part.view(-1, outputs) for part, outputs in zip(parts, widths[1:], strict=True)]


def _shape(*args: Any) -> Shape:
    s = _parse(args)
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
        expect("weights", s.weights, (sum(_sizes(s.widths)),))
    s.pairs.check(samples, queries, sources)
    return s.shape


def _backward_shapes(grad: Tensor, *args: Any) -> list[Shape]:
    expect("grad", grad, _shape(*args[:-1]))
    s = _parse(args)
    return [
        s.query_part.shape,
        s.source_part.shape,
        s.values.shape if args[-1] else (0,),
        (sum(_sizes(s.widths)),),
    ]


def _reference(*args: Any) -> Tensor:
    s = _parse(args)
    out = s.values.new_zeros(s.shape)
    for tile in s.tiles():
        k = s.stages(tile)[1][-1]
        out = tile.add_to_queries(out, torch.einsum("sijo,sijgo->sigo", *s.factors(tile, k)))
    return out


def _backward_reference(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    s = _parse(args)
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


class _Launch:
    """One native call. On CUDA, results are summed atomically in float64."""

    def __init__(self, s: _Sum) -> None:
        self.s = s
        self.on_cuda = backend.name_for(s.values) == "cuda"
        self.declined = self.on_cuda and torch.are_deterministic_algorithms_enabled()
        steps = [32 if self.on_cuda else 16] * (len(s.widths) - 1) + [16]
        self.padded = [width + -width % step for width, step in zip(s.widths, steps, strict=True)]

    def result(self, shape: Sequence[int]) -> Tensor:
        return self.s.values.new_zeros(shape, dtype=torch.float64 if self.on_cuda else None)

    def fields(self, out: Tensor) -> tuple[Any, ...]:
        """The fields of Network in csrc/integral/args.h."""
        s = self.s
        arrays: list[tuple[Tensor | None, ...]] = [(None, None)]
        for matrix, (inputs, outputs) in zip(
            s.matrices(), itertools.pairwise(self.padded), strict=True
        ):
            weight = matrix.new_zeros(inputs + 1, outputs)
            weight[: len(matrix) - 1, : matrix.shape[1]] = matrix[:-1]
            weight[-1, : matrix.shape[1]] = matrix[-1]
            arrays.append((weight, weight[:-1].T.contiguous()))
        stages = [
            (width, padded, activation_code(name), slope, *pair)
            for width, padded, name, slope, pair in zip(
                s.widths, self.padded, s.activations, s.slopes, arrays, strict=True
            )
        ]
        return (
            s.pairs.fields(s.query_part.shape[1], s.values.shape[1]),
            *(t.contiguous() for t in (s.query_part, s.source_part, s.values, out)),
            len(s.values),
            s.values.shape[2],
            s.per_feature,
            self.on_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32",
            stages,
        )


def _native(shape: Shape, *args: Any) -> tuple[Tensor, str] | None:
    launch = _Launch(_parse(args))
    if launch.declined:
        return None
    out = launch.result(shape)
    backend.call("network", args[0], launch.fields(out))
    return out.to(args[0].dtype), "native"


def _backward_native(
    shapes: list[Shape], grad: Tensor, *args: Any
) -> tuple[tuple[Tensor, ...], str] | None:
    launch = _Launch(_parse(args))
    if launch.declined:
        return None
    queries, sources, values, padded = map(
        launch.result, [*shapes[:3], [sum(_sizes(launch.padded))]]
    )
    backend.call(
        "network_backward",
        grad,
        launch.fields(grad),
        queries,
        sources,
        values if args[-1] else None,
        padded,
    )
    parts = [padded[:0]]
    if len(padded) > 0:
        for matrix, (inputs, outputs) in zip(
            _unpacked(padded, launch.padded), itertools.pairwise(launch.s.widths), strict=True
        ):
            parts += [matrix[:inputs, :outputs].flatten(), matrix[-1, :outputs]]
    return tuple(t.to(grad.dtype) for t in (queries, sources, values, torch.cat(parts))), "native"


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

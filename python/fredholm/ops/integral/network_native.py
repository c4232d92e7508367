"""Lays out a network's sum for the kernels."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backend
from ..activation import activation_code
from ..registration import Shape
from .network_sum import NetworkSum, matrix_sizes, unpacked


class _Launch:
    """One native call. On CUDA, results are summed atomically in float64."""

    def __init__(self, s: NetworkSum, precision: str) -> None:
        self.s, self.precision = s, precision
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
            self.precision != "full",
            stages,
        )


def forward(s: NetworkSum, precision: str) -> Tensor | None:
    """The sum, or None if the kernels do not take it."""
    launch = _Launch(s, precision)
    if launch.declined:
        return None
    out = launch.result(s.shape)
    backend.call("network", s.values, launch.fields(out), precision=precision)
    return out.to(s.values.dtype)


def backward(
    shapes: list[Shape], grad: Tensor, s: NetworkSum, precision: str, *, need_values: bool
) -> tuple[Tensor, ...] | None:
    """The gradients of both parts, the values and the weights, or None as in `forward`."""
    launch = _Launch(s, precision)
    if launch.declined:
        return None
    queries, sources, values, padded = map(
        launch.result, [*shapes[:3], [sum(matrix_sizes(launch.padded))]]
    )
    backend.call(
        "network_backward",
        grad,
        launch.fields(grad),
        queries,
        sources,
        values if need_values else None,
        padded,
        precision=precision,
    )
    parts = [padded[:0]]
    if len(padded) > 0:
        for matrix, (inputs, outputs) in zip(
            unpacked(padded, launch.padded), itertools.pairwise(launch.s.widths), strict=True
        ):
            parts += [matrix[:inputs, :outputs].flatten(), matrix[-1, :outputs]]
    return tuple(t.to(grad.dtype) for t in (queries, sources, values, torch.cat(parts)))

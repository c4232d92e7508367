"""Lays out a network's sum for the kernels.

On CUDA, bfloat16 and float16 take the half form if that holds the network, and TF32 otherwise.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..dispatch import backend
from ..dispatch.registration import Shape
from ..pointwise.activation import activation_code
from .arguments import NetworkSum
from .stages import DENSE, MAPS, NORM

_HALVES = ("bfloat16", "float16")
_MAX_WIDTH = 256  # beyond it, torch's own products are as fast
_MOST_HALF_STAGES = 5
_CONSTANT_PITCH = 8  # Network::kConstantPitch


def forward(s: NetworkSum, precision: str) -> Tensor | None:
    """The sum, or None if the kernels do not take it."""
    launch = _launch(s, precision, "forward")
    return None if launch is None else launch.forward()


def backward(
    grad: Tensor, s: NetworkSum, precision: str, *, need_values: bool, need_edges: bool = False
) -> tuple[Tensor, ...] | None:
    """The gradients of the tensors in `STEPPED`, or None as in `forward`."""
    launch = _launch(s, precision, "backward")
    shapes = s.gradient_shapes(need_values=need_values, need_edges=need_edges)
    return None if launch is None else launch.backward(shapes, grad, need_values=need_values)


def _launch(s: NetworkSum, precision: str, direction: str) -> "_Plain | _Half | None":
    on_cuda = backend.name_for(s.values) == "cuda"
    if max(s.widths) > _MAX_WIDTH:
        return None
    if on_cuda and torch.are_deterministic_algorithms_enabled():
        return None
    if precision not in _HALVES:
        return _Plain(s, precision)
    is_plain = set(s.kinds) <= {DENSE} and "identity" not in s.activations[: max(1, len(s.kinds))]
    if (
        on_cuda
        and s.values.dtype == torch.float32
        and is_plain
        and len(s.widths) <= _MOST_HALF_STAGES
    ):
        points = len(s.values) * max(s.query_part.shape[1], s.values.shape[1])
        edges = 0 if s.pairs.indices is None else len(s.pairs.indices)
        fits = getattr(backend.module, f"cuda_half_{direction}_fits")
        if fits(s.values.device.index or 0, s.widths, points, edges):
            return _Half(s, precision)
    return _Plain(s, "tf32")


def _fields(
    s: NetworkSum,
    arrays: Sequence[Tensor],
    padded: Sequence[int],
    weights: Sequence[tuple[Tensor, Tensor | None]],
) -> tuple[Any, ...]:
    """The fields of Network in csrc/integral/args.h."""
    stages = [
        (width, pitch, MAPS.index(kind), activation_code(name), slope, *pair)
        for width, pitch, kind, name, slope, pair in zip(
            s.widths,
            padded,
            DENSE + s.kinds,
            s.activations,
            s.slopes,
            [(None, None), *weights],
            strict=True,
        )
    ]
    pairs = s.pairs.fields(s.query_part.shape[1], s.values.shape[1])
    *others, out = arrays
    edges = None if s.edge_values is None else s.edge_values.contiguous()
    samples = (len(s.values), 0 if edges is None else len(edges))
    return (pairs, *others, edges, out, *samples, s.values.shape[2], s.per_feature, stages)


class _Plain:
    """One call with padded weights. On CUDA, results are summed atomically in float64."""

    def __init__(self, s: NetworkSum, precision: str) -> None:
        self.s, self.precision = s, precision
        self.on_cuda = backend.name_for(s.values) == "cuda"
        steps = [32 if self.on_cuda else 16] * len(s.widths)
        steps[-1] = 16 if (DENSE + s.kinds)[-1] == DENSE else steps[-1]
        self.padded = [width + -width % step for width, step in zip(s.widths, steps, strict=True)]

    def forward(self) -> Tensor:
        out = self._result(self.s.shape)
        backend.call("network", self.s.values, self._fields(out), precision=self.precision)
        return out.to(self.s.values.dtype)

    def backward(
        self, shapes: list[Shape], grad: Tensor, *, need_values: bool
    ) -> tuple[Tensor, ...]:
        s, edges = self.s, grad.new_zeros(shapes[4])
        queries, sources, values, padded = map(
            self._result, [*shapes[:3], [sum(s.matrix_sizes(self.padded))]]
        )
        results = (queries, sources, values if need_values else None, padded)
        fields = (self._fields(grad), *results, edges if edges.numel() > 0 else None)
        backend.call("network_backward", grad, *fields, precision=self.precision)
        parts = [padded[:0]]
        matrices = s.unpacked(padded, self.padded) if s.kinds else []
        for stage, matrix in zip(s.later_stages(), matrices, strict=True):
            if stage.map != NORM:
                rows, outputs = stage.matrix.shape
                parts += [matrix[: rows - 1, :outputs].flatten(), matrix[-1, :outputs]]
        return tuple(t.to(grad.dtype) for t in (queries, sources, values, torch.cat(parts), edges))

    def _result(self, shape: Sequence[int]) -> Tensor:
        return self.s.values.new_zeros(shape, dtype=torch.float64 if self.on_cuda else None)

    def _fields(self, out: Tensor) -> tuple[Any, ...]:
        s = self.s
        weights: list[tuple[Tensor, Tensor | None]] = []
        for (kind, _, _, matrix), size, outputs in zip(
            s.later_stages(), s.matrix_sizes(self.padded), self.padded[1:], strict=True
        ):
            weight = matrix.new_zeros(size // outputs, outputs)
            if kind != NORM:
                weight[: len(matrix) - 1, : matrix.shape[1]] = matrix[:-1]
                weight[-1, : matrix.shape[1]] = matrix[-1]
            weights.append((weight, weight[:-1].T.contiguous() if kind == DENSE else None))
        arrays = [t.contiguous() for t in (s.query_part, s.source_part, s.values, out)]
        return _fields(s, arrays, self.padded, weights)


class _Half:
    """One call of the half form. It takes the weights as they are, and pads the points' arrays."""

    def __init__(self, s: NetworkSum, precision: str) -> None:
        self.s, self.precision = s, precision
        first, self.width = s.widths[0], s.widths[-1]
        self.padded = self.width + -self.width % 16
        self.parts = [_padded(t, first + -first % 32) for t in (s.query_part, s.source_part)]
        self.values = _padded(s.values, self.padded) if s.per_feature else s.values.contiguous()
        self.pitch = self.padded + (0 if s.per_feature else _CONSTANT_PITCH)

    def forward(self) -> Tensor:
        out = self.values.new_zeros(*self.s.shape[:3], self.pitch)
        backend.call("network", out, self._fields(out), precision=self.precision)
        if self.s.per_feature:
            return _cut(out, self.width)
        return torch.cat([out[..., : self.width], out[..., self.padded, None]], 3)

    def backward(
        self, shapes: list[Shape], grad: Tensor, *, need_values: bool
    ) -> tuple[Tensor, ...]:
        if self.s.per_feature:
            padded = _padded(grad, self.pitch)
        else:
            padded = functional.pad(grad[..., :-1], (0, self.pitch - self.width)).contiguous()
            padded[..., self.padded] = grad[..., -1]
        queries, sources = (grad.new_zeros(part.shape) for part in self.parts)
        values = grad.new_zeros(self.values.shape if need_values else shapes[2])
        weights = grad.new_zeros(shapes[3])
        results = (queries, sources, values if need_values else None, weights, None)
        backend.call(
            "network_backward", grad, self._fields(padded), *results, precision=self.precision
        )
        found = (queries, sources, values, weights, grad.new_zeros(0))
        return tuple(_cut(t, shape[-1]) for t, shape in zip(found, shapes, strict=True))

    def _fields(self, out: Tensor) -> tuple[Any, ...]:
        weights = [(stage.matrix.contiguous(), None) for stage in self.s.later_stages()]
        return _fields(self.s, [*self.parts, self.values, out], self.s.widths, weights)


def _padded(t: Tensor, features: int) -> Tensor:
    """Contiguous and aligned for the GPU's vector loads, with zeros after its own features."""
    if t.shape[-1] < features:
        return functional.pad(t, (0, features - t.shape[-1])).contiguous()
    if t.is_contiguous() and t.data_ptr() % 16 == 0:
        return t
    return t.clone(memory_format=torch.contiguous_format)


def _cut(t: Tensor, features: int) -> Tensor:
    if t.shape[-1] == features:
        return t
    return t[..., :features].clone(memory_format=torch.contiguous_format)

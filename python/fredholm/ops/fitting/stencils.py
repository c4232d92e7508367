"""Weights on the differences of neighbouring values.

Differences keep constants exact in float32, however large the weights of a thin cell are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..stencil import stencil
from .joins import padded


class Part(NamedTuple):
    """Further rows, which are added to some of the first."""

    indices: Tensor
    weights: Tensor
    targets: Tensor


class Stencils(NamedTuple):
    """`indices` and `weights` are those of `plain_gather`, with a row for each result."""

    indices: Tensor
    weights: Tensor
    parts: Sequence[Part] = ()

    def to(self, device: torch.device, dtype: torch.dtype) -> "Stencils":
        def moved(t: Tensor) -> Tensor:
            return (t.to(dtype) if t.is_floating_point() else t).to(device)

        parts = [Part(*map(moved, part)) for part in self.parts]
        return Stencils(moved(self.indices), moved(self.weights), parts)

    def differences(self, values: Tensor) -> Tensor:
        """From (points, rows) to (results, outputs, rows)."""
        out = stencil(values, self.indices, self.weights)
        for indices, weights, targets in self.parts:
            out = out.index_add(0, targets, stencil(values, indices, weights))
        return out

    def values(self, values: Tensor) -> Tensor:
        """The same with the centres' values added."""
        return self.differences(values) + values.index_select(0, self.indices[:, 0])[:, None]


def joined(each: Sequence[Stencils], points: int, results: int) -> Stencils:
    """Of meshes whose values lie `points` apart, and whose results are padded to that many."""
    if len(each) == 1 and len(each[0].indices) == results:
        return each[0]
    width, like = max(own.weights.shape[1] for own in each), each[0].weights
    indices = each[0].indices.new_empty(len(each), results, 1 + width)
    weights, parts = like.new_empty(len(each), results, width, like.shape[2]), []
    for k, own in enumerate(each):
        (rows, used, _), start = own.weights.shape, k * points
        torch.add(own.indices, start, out=indices[k, :rows, : 1 + used])
        weights[k, :rows, :used] = own.weights
        if used < width:
            indices[k, :rows, 1 + used :], weights[k, :rows, used:] = indices[k, :rows, :1], 0
        if rows < results:
            indices[k, rows:], weights[k, rows:] = start + points - 1, 0
        parts += [Part(p.indices + start, p.weights, p.targets + k * results) for p in own.parts]
    return Stencils(indices.flatten(0, 1), weights.flatten(0, 1), merged(parts))


def merged(parts: Sequence[Part]) -> list[Part]:
    """One part for each width."""
    groups: dict[int, list[Part]] = {}
    for part in parts:
        if len(part.targets) > 0:
            groups.setdefault(part.indices.shape[1], []).append(part)
    return [
        own[0] if len(own) == 1 else Part(*map(torch.cat, zip(*own, strict=True)))
        for own in groups.values()
    ]


def widened(indices: Tensor, weights: Tensor, width: int) -> tuple[Tensor, Tensor]:
    if (spare := width - weights.shape[1]) == 0:
        return indices, weights
    return padded(indices, 1 + width), pad(weights, (0, 0, 0, spare))

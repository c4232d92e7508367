"""A radial sum over all pairs by torch's products: one block of the kernel's matrix at a time.

The distances come from differences. Their expanded square would be one more product, but it
cancels between close points.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.profiles import profile, profile_slope
from ..pairs import Pairs
from ..pointwise.products import chunks

_SOURCES = 1 << 13  # of a block, which keeps the sums short
_TEMPORARIES = 2


class _Block(NamedTuple):
    rows: slice
    columns: slice
    x: Tensor
    y: Tensor
    factor: Tensor | None

    def differences(self, axis: int) -> Tensor:
        return self.x[:, :, None, axis] - self.y[:, None, :, axis]

    def squares(self, scale: Tensor) -> Tensor:
        total = self.differences(0).mul_(scale[0]).square_()
        for axis in range(1, len(scale)):
            scaled = self.differences(axis).mul_(scale[axis])
            total.addcmul_(scaled, scaled)
        return total

    def weighted(self, k: Tensor) -> Tensor:
        return k if self.factor is None else k.mul_(self.factor)


def _blocks(x: Tensor, y: Tensor, pairs: Pairs) -> Iterator[_Block]:
    for start in range(0, y.shape[1], _SOURCES):
        columns = slice(start, start + _SOURCES)
        sources = y[:, columns]
        keys = pairs
        if pairs.source_keys is not None:
            keys = pairs._replace(source_keys=pairs.source_keys[:, columns])
        for rows in chunks(x.shape[1], _TEMPORARIES * len(x) * sources.shape[1], x):
            factor = (
                None if keys.query_keys is None else keys.tile(rows, x.shape[1], x.device).factor
            )
            yield _Block(rows, columns, x[:, rows], sources, factor)


def radial_sum(
    x: Tensor, y: Tensor, scale: Tensor, values: Tensor, pairs: Pairs, name: str
) -> Tensor:
    out = x.new_zeros(*x.shape[:2], values.shape[2])
    for block in _blocks(x, y, pairs):
        k = block.weighted(profile(name, block.squares(scale)))
        out[:, block.rows].add_(k @ values[:, block.columns])
    return out


def radial_moments(
    grad: Tensor, x: Tensor, y: Tensor, scale: Tensor, values: Tensor, pairs: Pairs, name: str
) -> Tensor:
    dimension = x.shape[2]
    out = x.new_zeros(*x.shape[:2], 2, dimension)
    for block in _blocks(x, y, pairs):
        terms = block.weighted(profile_slope(name, block.squares(scale)))
        terms *= grad[:, block.rows] @ values[:, block.columns].mT
        for axis in range(dimension):
            differences = block.differences(axis)
            first = terms * differences
            moments = (first.sum(2), differences.mul_(first).sum(2))
            out[:, block.rows, :, axis].add_(torch.stack(moments, 2))
    return out.flatten(2)

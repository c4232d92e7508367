"""Resampling on products of axes that keeps to the data's bounds, and keeps a NaN local."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.checks import is_fixed
from ..._common.tiles import cat_tiles

_ROUNDING = 1e-9  # of a cell


class Line(NamedTuple):
    """Ascending float64 places on an axis: its nodes, or the edges of its cells."""

    places: Tensor
    owners: Tensor  # the index along the axis, of each node or cell


def line_of(places: Tensor, count: int) -> Line:
    return Line(places, torch.arange(count, device=places.device))


def periodic_line(count: int, first: int, last: int, device: torch.device, *, edges: bool) -> Line:
    """Of the nodes k / count from k = first to k = last, where the period is 1."""
    numbers = torch.arange(first, last + 1 + edges, device=device)
    return Line((numbers.double() - edges / 2) / count, numbers[: last + 1 - first] % count)


def periodic_edges(count: int, low: float, high: float, device: torch.device) -> Line:
    """Enough to cover the interval."""
    return periodic_line(
        count, math.floor(low * count), math.ceil(high * count), device, edges=True
    )


def on_products(u: Tensor, lines: Sequence[Line], at: Sequence[Tensor], method: str) -> Tensor:
    """Linear or nearest, on the product of the places in `at`, which has one row for each axis."""
    for axis, (line, x) in enumerate(zip(lines, at, strict=True), 2):
        pair, share = _bracket(line, x, method)
        ends = [u.index_select(axis, index) for index in pair.unbind(-1)]
        u = _between(ends, share.view(-1, *[1] * (u.dim() - axis - 1)))
    return u


def at_points(u: Tensor, lines: Sequence[Line], at: Sequence[Tensor], method: str) -> Tensor:
    """Linear or nearest, where `at` has one (1 or batch, q) tensor for each axis."""

    def some(piece: slice) -> Tensor:
        index, shares = torch.zeros_like(at[0][:, None, piece], dtype=torch.int64), []
        for line, x, size in zip(lines, at, u.shape[2:], strict=True):
            pair, share = _bracket(line, x[:, piece], method)
            index = (index[:, None] * size + pair.mT[:, :, None]).flatten(1, 2)
            shares.append(share)
        values = u.flatten(2).gather(2, index.flatten(1)[:, None].expand(*u.shape[:2], -1))
        values = values.unflatten(2, index.shape[1:])
        for share in reversed(shares):
            values = _between(
                values.chunk(1 if method == "nearest" else 2, 2), share[:, None, None]
            )
        return values[:, :, 0]

    return cat_tiles(some, at[0].shape[1], u.shape[0] * u.shape[1] * 2 ** len(lines), 2)


def overlaps(cells: Line, wanted: Line, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each piece's given cell, its wanted one of `count`, and its share of that.

    The outermost given cells have no end.
    """
    walls = torch.cat([cells.places[1:-1], wanted.places]).sort().values
    middles, lengths = (walls[1:] + walls[:-1]) / 2, walls.diff()
    sources = cells.owners[torch.bucketize(middles, cells.places[1:-1].contiguous())]
    own = torch.bucketize(middles, wanted.places[1:-1].contiguous())
    # What lies outside, and slivers between walls that differ by rounding, go to a spare cell.
    is_used = (middles > wanted.places[0]) & (middles < wanted.places[-1])
    is_used &= lengths > _ROUNDING * wanted.places.diff()[own].clamp(max=cells.places.diff().min())
    targets = wanted.owners[own].where(is_used, count)
    totals = lengths.new_zeros(count + 1).index_add(0, targets, lengths)
    return sources, targets, lengths / totals[targets].clamp(min=1e-300)


def _bracket(line: Line, x: Tensor, method: str) -> tuple[Tensor, Tensor]:
    """The nodes around x on a new last axis, and the share of the second. NaN stays there."""
    nodes, owners = line
    before = torch.bucketize(x.detach().contiguous(), nodes[1:-1].contiguous(), right=True)
    after = (before + 1).clamp(max=len(nodes) - 1)
    share = ((x - nodes[before]) / (nodes[after] - nodes[before]).clamp(min=1e-300)).clamp(0, 1)
    if method == "nearest":
        return owners[after.where(share > 0.5 + _ROUNDING, before)][..., None], 0 * share
    if is_fixed(x) or (torch.compiler.is_compiling() and not x.requires_grad):
        before, after = (
            before.where(share < 1 - _ROUNDING, after),
            after.where(share > _ROUNDING, before),
        )
    return owners[torch.stack([before, after], -1)], share


def _between(ends: Sequence[Tensor], share: Tensor) -> Tensor:
    share = share.to(ends[0].dtype)
    return ends[0] + share if len(ends) == 1 else ends[0].lerp(ends[1], share)

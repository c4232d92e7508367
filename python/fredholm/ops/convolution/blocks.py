"""The entries of a convolution that are too small for one FFT.

Between two small blocks of the lattice the numbers span a smaller range, so their FFT errs less.
The blocks shrink until every entry is sure, or until direct sums are cheaper for the rest.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.tiles import tiles
from .spectra import Spectrum, by_fft, contracted, doubt_of, within

# The doubt that an entry may have, over the sum of its terms' sizes. The error is a tenth of it.
_ALLOWED = {torch.float32: 2.0**-22, torch.float64: 2.0**-37}
_NEGLIGIBLE = 2.0**-64  # a pair of blocks, beside the largest that reaches the same queries
_MOST_PAIRS = 1 << 23
# In the time of gathering one number of a direct sum.
_PRODUCT, _TRANSFORM, _BIN, _CALL = 0.05, 15, 3, 1e5


class Refinement:
    """`out` is (samples, outputs, channels, *shape) in float64, and is changed in place."""

    def __init__(self, table: Tensor, values: Tensor, out: Tensor, doubt: Tensor) -> None:
        self._table, self._values, self._out, self._doubt = table, values, out, doubt
        self._allowed, self._lengths = _ALLOWED[table.dtype], table.shape[3:]
        # Whatever lies below this is 0 in the result.
        self._least = torch.finfo(table.dtype).tiny * torch.finfo(table.dtype).eps

    def result(self) -> Tensor:
        out, doubt, values = self._out, self._doubt, self._values
        is_unsure = out.abs() < doubt / self._allowed
        if (count := int(is_unsure.count_nonzero())) == 0:
            return out
        table = self._table.double()
        if (
            count * values[0, :, 0].numel()
            > _TRANSFORM * table[0, 0].numel() * out.shape[:3].numel()
        ):
            first, second = (Spectrum.of(t.abs(), self._lengths) for t in (table, values))
            sizes, own = by_fft(first, second, self._lengths)
            is_unsure &= within(sizes, map(slice, out.shape[3:])) < doubt / self._allowed + own
        for s in is_unsure.flatten(1).any(1).nonzero().flatten().tolist():
            self._refine(table[s % len(table)], values[s], out[s], is_unsure[s])
        return out

    def _refine(self, table: Tensor, values: Tensor, out: Tensor, is_unsure: Tensor) -> None:
        edges = [max(own) for own in zip(values.shape[2:], out.shape[2:], strict=True)]
        level = _Level(table, values, is_unsure, edges, self._least)
        while level.direct_cost > _TRANSFORM * table[0, 0].numel() * values.shape[:2].numel():
            edges = [-(-edge // 4) if 4 * edge > max(edges) else edge for edge in edges]
            blocks = [_blocks_in(t.shape[2:], edges) for t in (out, values)]
            if math.prod(blocks[0]) * math.prod(blocks[1]) * out.shape[:2].numel() > _MOST_PAIRS:
                break
            level = _Level(table, values, is_unsure, edges, self._least)
            if level.fft_cost > level.direct_cost:
                break
            level.settle(out, is_unsure, self._allowed)
            level.aim_at(is_unsure)
        level.sum_directly(out)


def _blocks_in(shape: Sequence[int], edges: Sequence[int]) -> list[int]:
    return [-(-count // edge) for count, edge in zip(shape, edges, strict=True)]


def _cut(t: Tensor, edges: Sequence[int]) -> Tensor:
    """From (a, b, *shape) to (blocks, a, b, *edges)."""
    spare = [k for n, edge in zip(t.shape[2:], edges, strict=True) for k in (-n % edge, 0)]
    t = pad(t, spare[::-1])
    for axis, edge in enumerate(edges, 2):
        t = t.unfold(axis, edge, edge)
    return t.flatten(2, 1 + len(edges)).movedim(2, 0)


def _places(counts: Sequence[int], device: torch.device) -> Tensor:
    return torch.ones(*counts, dtype=torch.bool, device=device).nonzero()


def _norms(t: Tensor) -> Tensor:
    """Over all but three axes. The squares may underflow."""
    top = (t := t.flatten(3)).abs().amax(3)
    return top * (t / top.where(top > 0, 1)[..., None]).norm(dim=3)


class _Level:
    """One sample's convolution in blocks. A *window* holds the table between two blocks."""

    def __init__(
        self, table: Tensor, values: Tensor, is_unsure: Tensor, edges: list[int], least: float
    ) -> None:
        self._table, self._values, self._edges, self._least = table, values, edges, least
        self._shape = shape = is_unsure.shape[2:]
        counts = [_blocks_in(own, edges) for own in (shape, values.shape[2:])]
        self._queries, self._sources = (_places(own, table.device) for own in counts)
        self._is_whole = len(self._queries) == len(self._sources) == 1
        if not self._is_whole:
            self._cut_up(*counts)
        self.aim_at(is_unsure)

    def _cut_up(self, queries: list[int], sources: list[int]) -> None:
        windows, device = self._table, self._table.device
        numbers = self._queries.new_zeros(())
        for axis, (edge, m, n) in enumerate(zip(self._edges, queries, sources, strict=True)):
            gaps = torch.arange(-n * edge, m * edge, device=device)
            is_used = (gaps > -self._values.shape[axis + 2]) & (gaps < self._shape[axis])
            tail = [1] * (windows.dim() - axis - 3)
            windows = windows.index_select(axis + 2, gaps % windows.shape[axis + 2])
            windows = (windows * is_used.view(-1, *tail)).unfold(axis + 2, 2 * edge, edge)
            windows = pad(windows[..., 1:], (1, 0))  # no pair has that gap
            steps = self._queries[:, axis, None] - self._sources[:, axis] + n - 1
            numbers = numbers * (m + n - 1) + steps
        self._windows = windows.flatten(2, 1 + len(queries)).movedim(2, 0)
        self._blocks, self._numbers = _cut(self._values, self._edges), numbers
        self._norms = _norms(self._windows), _norms(self._blocks)

    def aim_at(self, is_unsure: Tensor) -> None:
        """Finds the blocks of queries that are left, and the costs of both ways to sum them."""
        self._is_left = is_unsure.any(0).any(0)
        width = (1 + _PRODUCT * self._values.shape[1]) * self._table.shape[:2].numel()
        if self._is_whole:
            self.direct_cost = (
                int(self._is_left.count_nonzero()) * self._values[0, 0].numel() * width
            )
            return
        self._left = _cut(self._is_left[None, None], self._edges).flatten(1)
        self._wanted = self._left.any(1).nonzero().flatten()
        windows = self._norms[0][self._numbers[self._wanted]]
        self._sizes = torch.einsum("ijob,jbc->ijoc", windows, self._norms[1])
        self._reaches = (self._sizes >= self._least).flatten(2).any(2)
        floors = (_NEGLIGIBLE * self._sizes.amax(1, keepdim=True)).clamp(min=self._least)
        self._counts = (self._sizes >= floors).flatten(2).any(2)
        size, rows = math.prod(self._edges), self._left[self._wanted].sum(1)
        self.direct_cost = float(rows.double() @ self._reaches.sum(1).double()) * size * width
        self.direct_cost += 2 * _CALL * int(self._reaches.any(1).count_nonzero())
        each = size * 2 ** len(self._edges) * self._table.shape[:2].numel() * self._values.shape[1]
        transforms = len(self._windows) + len(self._blocks) + len(self._wanted)
        self.fft_cost = each * (_BIN * int(self._counts.count_nonzero()) + _TRANSFORM * transforms)

    def settle(self, out: Tensor, is_unsure: Tensor, allowed: float) -> None:
        """Writes the entries that this level makes sure."""
        sums, doubt = self._by_fft(self._windows, self._blocks)
        sizes, own = self._by_fft(self._windows.abs(), self._blocks.abs())
        is_sure = doubt <= allowed * (sizes - own).maximum(sums.abs() - doubt)
        is_sure |= doubt <= self._least * len(self._sources)
        sums = sums.where(sums.abs() > doubt, 0)
        block, o, c, *inside = (is_sure & _cut(is_unsure, self._edges)[self._wanted]).nonzero().T
        corners = self._queries[self._wanted[block]].T
        places = [k * e + i for k, e, i in zip(corners, self._edges, inside, strict=True)]
        out[(o, c, *places)] = sums[(block, o, c, *inside)]
        is_unsure[(o, c, *places)] = False

    def _by_fft(self, windows: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
        lengths = [2 * edge for edge in self._edges]
        table, values = (torch.fft.rfftn(t, lengths) for t in (windows, blocks))
        bins = table.new_zeros(len(self._wanted), table.shape[1], *values.shape[2:])
        i, j = self._counts.nonzero().T
        for some in tiles(len(i), 2 * bins[0].numel() * table.shape[2]):
            numbers = self._numbers[self._wanted[i[some]], j[some]]
            bins.index_add_(0, i[some], contracted(table[numbers], values[j[some]]))
        whole, counts = torch.fft.irfftn(bins, lengths), self._counts[..., None, None]
        doubt = doubt_of(whole, self._sizes.where(counts, 0).sum(1))
        doubt += self._sizes.where(~counts, 0).sum(1).view_as(doubt)
        return whole[(..., *[slice(edge, None) for edge in self._edges])], doubt

    def sum_directly(self, out: Tensor) -> None:
        if self._is_whole:
            box = [(0, count) for count in self._values.shape[2:]]
            return self._sum(out, self._is_left.nonzero(), box)
        edges = self._queries.new_tensor(self._edges)
        for block, reaches in zip(self._wanted.tolist(), self._reaches, strict=True):
            places = self._left[block].view(self._edges).nonzero() + self._queries[block] * edges
            if len(near := self._sources[reaches]) == 0:
                out[(..., *places.T)] = 0
            else:
                ends = torch.stack([near.amin(0), near.amax(0) + 1], 1) * edges[:, None]
                self._sum(out, places, ends.tolist())

    def _sum(self, out: Tensor, places: Tensor, box: Sequence[Sequence[int]]) -> None:
        """At those queries, over the sources in a box."""
        if len(places) == 0:
            return
        values = within(self._values, [slice(*ends) for ends in box])
        windows, (first, last) = self._table, places.aminmax(dim=0)
        for axis, ((low, _), n) in enumerate(zip(box, values.shape[2:], strict=True)):
            high, count = int(last[axis]) - low, int(last[axis] - first[axis]) + n
            gaps = torch.arange(high, high - count, -1, device=out.device)
            windows = windows.index_select(axis + 2, gaps % windows.shape[axis + 2])
        for axis, n in enumerate(values.shape[2:], 2):
            windows = windows.unfold(axis, n, 1)
        columns = values.flatten(2).mT.contiguous()
        for some in tiles(len(places), 16 * self._table.shape[:2].numel() * columns.shape[1]):
            rows = windows[(slice(None), slice(None), *(last - places[some]).T)].flatten(3)
            out[(..., *places[some].T)] = (rows @ columns).sum(1).mT

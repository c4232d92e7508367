"""The sum over all pairs that a layout does not take directly.

Moments go up the sources' tree, cross over on each level that has a table, and come down the
queries' tree as expansions. Both are coefficients of polynomials, (boxes, rows, terms).
"""

import torch
from torch import Tensor

from ..._common.constants import cached_constants
from . import passes, polynomials
from .layout import Layout, Level
from .polynomials import count_terms, exponents

_MOST_NUMBERS = 1 << 25  # in the coefficients of all boxes, for some of the channels


@cached_constants
def _shifts(d: int, degree: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return polynomials.shifts(d, degree).to(device, dtype)


@cached_constants
def _lower_terms(d: int, degree: int, lower: int, device: torch.device) -> Tensor:
    return (exponents(d, degree).sum(1) <= lower).nonzero()[:, 0].to(device)


def add_far_field(layout: Layout, x: Tensor, y: Tensor, values: Tensor, out: Tensor) -> None:
    """From (sources, inputs, channels) to (queries, outputs, channels), in the trees' orders."""
    if not layout.levels:
        return
    boxes = sum(max(level.queries.boxes, level.sources.boxes) for level in layout.levels)
    each = boxes * count_terms(x.shape[1], layout.degree) * max(values.shape[1], out.shape[1])
    channels = max(1, _MOST_NUMBERS // each)
    for part, sums in zip(values.split(channels, 2), out.split(channels, 2), strict=True):
        own = sums.contiguous()
        _FarField(layout, x, y, part.contiguous(), own).add()
        if own.data_ptr() != sums.data_ptr():
            sums.copy_(own)


class _FarField:
    def __init__(self, layout: Layout, x: Tensor, y: Tensor, values: Tensor, out: Tensor) -> None:
        self.levels, self.degree = layout.levels, layout.degree
        self.x, self.y, self.values, self.out = x, y, values, out
        self.shifts = _shifts(x.shape[1], self.degree, x.dtype, x.device)

    def add(self) -> None:
        crossed = self._upward()
        rows, above = self.out[0].numel(), None
        for level in self.levels:
            expansions = self._coefficients(level.queries.boxes, rows)
            if above is not None:
                parents = above[level.queries.parents]
                for shift, boxes in zip(self.shifts, level.families.query_children.T, strict=True):
                    expansions.index_copy_(0, boxes % len(expansions), parents @ shift)
            if (own := crossed.pop()) is not None:
                basis = self._basis(level)
                own = own.unflatten(2, (basis.shape[1], -1)).permute(0, 3, 1, 2)
                expansions[:-1].flatten(0, 1).addmm_(own.flatten(0, 2), basis.T)
            passes.add_values(level.queries.leaves, self.degree, self.x, expansions, self.out)
            above = expansions

    def _upward(self) -> list[Tensor | None]:
        """What each level's query boxes receive, the deepest first."""
        crossed, rows = [], self.values[0].numel()
        below: tuple[Level, Tensor] | None = None
        for level in reversed(self.levels):
            moments = self._coefficients(level.sources.boxes, rows)
            passes.write_moments(level.sources.leaves, self.degree, self.y, self.values, moments)
            if below is not None:
                moments[below[0].sources.parents] = self._of_parents(*below)
            crossed.append(None if level.table is None else self._crossed(level, moments[:-1]))
            below = level, moments
        return crossed

    def _coefficients(self, boxes: int, rows: int) -> Tensor:
        """With one more box, which the index -1 finds."""
        return self.x.new_zeros(boxes + 1, rows, self.shifts.shape[1])

    def _of_parents(self, level: Level, moments: Tensor) -> Tensor:
        children = level.families.source_children % len(moments)
        total = moments.new_zeros(len(children), *moments.shape[1:])
        for shift, boxes in zip(self.shifts, children.T, strict=True):
            total.flatten(0, 1).addmm_(moments.index_select(0, boxes).flatten(0, 1), shift.T)
        return total

    def _crossed(self, level: Level, moments: Tensor) -> Tensor:
        assert level.table is not None
        basis = self._basis(level)
        ranked = (
            (moments @ (level.gain * basis)).unflatten(1, self.values.shape[1:]).permute(0, 2, 3, 1)
        )
        width = basis.shape[1] * self.out.shape[1]
        ranked = ranked.flatten(2).contiguous()
        return passes.translated(
            level.families, level.table, ranked, level.queries.boxes, width, level.products
        )

    def _basis(self, level: Level) -> Tensor:
        """With a row for each of the layout's terms."""
        assert level.table is not None
        own, x = level.table.basis, self.x
        terms = _lower_terms(x.shape[1], self.degree, level.table.degree, x.device)
        return own.new_zeros(self.shifts.shape[1], own.shape[1]).index_copy_(0, terms, own)

"""The distinct places of one mesh, and which of them lie around each other."""

import math
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...domains.meshes.cells import Block
from ...domains.meshes.elements import ELEMENTS
from ...domains.samples.dimension import dimension_of
from ...domains.samples.probes import common_directions, probed
from ..search.index import Graph, Index, Locator, home, nearby_together
from .joins import as_table, equal_points, joined_vertices, padded, sectors

_CLOSE = 2  # the nearest points that are one step away, besides those that probes find
_MOST_ADJACENT = 128


class Sites:
    """Near sites have near numbers. A vertex at a crease has one for each side, if `splits`.

    Attributes:
        given, present: the mesh's own points, and which of them count.
        points: (sites, axes) in float64, over `unit`, and without the axes that are constant.
        axes: the others.
        firsts: for each site, the first of the mesh's points that lies there.
        centres: the same for each of the mesh's points, or None if no two are merged.
        shares: of each site in its vertex, or None if no vertex has several.
        blocks: the cells, in the sites' numbers.
        rounding: the relative error of a coordinate.
        results: for whoever computes something from these sites alone.
    """

    def __init__(
        self, points: Tensor, present: Tensor, blocks: list[Block], *, splits: bool = True
    ) -> None:
        self.device, self.rounding = home(points.device), torch.finfo(points.dtype).eps / 2
        x, present = points.detach().to(self.device, copy=True), present.to(self.device)
        self.given, self.present, self.results = x, present, dict[Hashable, Any]()
        numbers = torch.arange(len(x), device=self.device)
        self.firsts, x = numbers[present], x[present].double()
        low, high = x.aminmax(dim=0) if len(x) else x.new_zeros(2, x.shape[1])
        self.unit = 2.0 ** math.frexp(float((high - low).max()) or 1)[1]
        self.axes = (high > low).nonzero()[:, 0].tolist() or [0]
        x, owners = x[:, self.axes] / self.unit, present.cumsum(0) - 1
        blocks = _renumbered(_whole(blocks, present), owners)

        same = joined_vertices(x, blocks, self.rounding) if blocks else equal_points(x)
        self.centres, self.shares = None, None
        chosen = (same == numbers[: len(x)]).nonzero()[:, 0]
        if len(chosen) < len(x):
            self.centres = numbers.index_put((self.firsts,), self.firsts[same])
            blocks = _renumbered(blocks, same)
        is_sheet = bool(blocks) and blocks[0].dimension < min(3, len(self.axes))
        if splits and is_sheet and (split := sectors(x, blocks)) is not None:
            blocks, vertices, self.shares = split
            order = nearby_together(x[vertices])
            chosen, self.shares = vertices[order], self.shares[order]
        else:
            order = chosen = chosen[nearby_together(x[chosen])]
        self.points, self.firsts = x[chosen], self.firsts[chosen]
        places = order.new_zeros(max(len(x), len(order)))
        places[order] = torch.arange(len(order), device=self.device)
        self.blocks = _renumbered(blocks, places)

    def __len__(self) -> int:
        return len(self.points)

    def scaled(self, points: Tensor) -> Tensor:
        """Any places, as `points` has its own."""
        return (points.to(self.device).double()[:, self.axes] / self.unit).clamp(-1e30, 1e30)

    @cached_property
    def dimension(self) -> int:
        if self.blocks:
            return min(self.blocks[0].dimension, len(self.axes))
        return dimension_of(self.points, self.index.nearest, self.rounding) if len(self) > 1 else 1

    @cached_property
    def index(self) -> Index:
        return Index(self.points)

    @cached_property
    def graph(self) -> Graph:
        return Graph.of_cells(as_table(self.blocks), len(self))

    @cached_property
    def locator(self) -> Locator:
        return Locator(self.points, self.blocks)

    def offsets(self, lists: Tensor) -> Tensor:
        """From the first site of each list."""
        near = self.points[lists]
        return near - near[:, :1]

    # Each of these lists starts with its own site, and is padded with that.

    def nearest(self, own: Tensor, count: int) -> Tensor:
        """With cells, only those that near cells join to it."""
        if self.blocks:
            return self.graph.nearest(self.points, own, self.points[own], count)
        return padded(self.index.nearest(self.points[own], count), count)

    def in_steps(self, own: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """With the number of steps to each."""
        if self.blocks:
            return self.graph.in_steps(own, count)
        return self.table(_probed, 1 + _CLOSE + 2 * len(self.axes)).in_steps(own, count)

    def adjacent(self, own: Tensor) -> Tensor:
        if not self.blocks:
            return self.table(_probed, 1 + _CLOSE + 2 * len(self.axes))[own]
        order = max([1, *[ELEMENTS[b.kind].order for b in self.blocks if b.kind in ELEMENTS]])
        count = min(_MOST_ADJACENT, (2 * order + 1) ** self.dimension + 4)
        found, steps = self.graph.in_steps(own, count)
        return found.where(steps <= 1, own[:, None])

    def table(self, rule: Callable[["Sites", Tensor], Tensor], width: int) -> "Table":
        if rule not in self.results:
            numbers = torch.arange(len(self), device=self.device)
            self.results[rule] = numbers[:, None].repeat(1, width), numbers < 0
        return Table(lambda own: rule(self, own), *self.results[rule])


class Table:
    """A list of sites for each site, which is found when it is first needed."""

    def __init__(self, rule: Callable[[Tensor], Tensor], rows: Tensor, is_known: Tensor) -> None:
        self._rule, self._rows, self._is_known = rule, rows, is_known

    def __getitem__(self, own: Tensor) -> Tensor:
        if len(new := own[~self._is_known[own]].unique()) > 0:
            for some in new.split(1 << 15):
                self._rows[some] = self._rule(some)
                self._is_known[some] = True
        return self._rows[own]

    def in_steps(self, own: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """As in `Sites`, where the lists say what is one step away."""
        while True:
            found, steps = Graph.of_steps(self._rows).in_steps(own, count)
            inner = found[steps < steps[:, -1:]]
            if self._is_known[inner].all():
                return found, steps
            self[inner]


def _probed(sites: Sites, own: Tensor) -> Tensor:
    near = sites.nearest(own, 2 * sites.dimension + 3)
    axes = common_directions(sites.offsets(near))
    found = probed(sites.points, sites.index.nearest, own, axes, sites.dimension)
    return torch.cat([near[:, : 1 + _CLOSE], found.flatten(1)], 1)


def _whole(blocks: list[Block], present: Tensor) -> list[Block]:
    """Without the cells that have an absent node."""
    tables = [block.indices.to(present.device) for block in blocks]
    tables = tables if present.all() else [t[present[t].all(1)] for t in tables]
    return [b._replace(indices=t) for b, t in zip(blocks, tables, strict=True) if len(t) > 0]


def _renumbered(blocks: list[Block], numbers: Tensor) -> list[Block]:
    return [block._replace(indices=numbers[block.indices]) for block in blocks]

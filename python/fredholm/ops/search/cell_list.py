"""The cell list that finds close pairs of (meshes, points, d), and its twin in plain torch.

A radius is a tensor of one number, so that it may be computed on the device.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._common.tiles import exact_distances, tiles
from ..dispatch import backend, faults
from .kd_tree import are_one

_MAX_CELLS = 1 << 26  # per axis; a place then errs by less than 1e-7 of a cell
_AXES = 3  # cells divide only the longest ones
_SAMPLE = 1024  # points that decide which those are
_PHASE = (5**0.5 - 1) / 2  # keeps the creases away from the origin and from round numbers


class CellList:
    """It serves radii up to `reach`, and never waits for the device."""

    def __init__(
        self, x: Tensor, y: Tensor, x_present: Tensor, y_present: Tensor, reach: Tensor
    ) -> None:
        is_shared = are_one(x, y)
        both = (y if is_shared else torch.cat([x, y], 1)).double()
        # A little wider than the radius, so that rounding cannot put a neighbour two cells away.
        cells, strides = _cells(both, reach.double() * (1 + 1e-6))
        (x_cells, x_order), (y_cells, y_order) = (
            part.where(present, -1).flatten().sort(stable=True)
            for part, present in (
                (cells[:, : x.shape[1]], x_present),
                (cells[:, -y.shape[1] :], y_present),
            )
        )
        shifts = [
            sum(step * stride for step, stride in zip(steps, strides, strict=False)) - 1
            for steps in itertools.product((-1, 0, 1), repeat=len(strides) - 1)
        ]
        points = (x.flatten(0, 1)[x_order].contiguous(), y.flatten(0, 1)[y_order].contiguous())
        self._arrays: tuple[Tensor, ...] = (*points, x_cells, y_cells, x_order, y_order)
        self._queries = len(x_order)
        self._sizes = (len(x_order), len(y_order), x.shape[2], shifts)

    def counts(self, radius: Tensor) -> Tensor:
        """How many sources each query has."""
        counts = radius.new_empty(self._queries, dtype=torch.int64)
        with faults.Blaming("search", radius.device):
            backend.call("search", radius, *self._arrays, counts, None, radius, *self._sizes)
        return counts

    def give_up_beyond(self, most: int, radius: Tensor) -> Tensor:
        """Estimates the pairs from queries that are spread over the cells. If they may well be more
        than `most`, it gives their number, and no query has any from then on. Otherwise it gives 0.
        """
        x, y, x_cells, *others = self._arrays
        rows = torch.arange(_SAMPLE, device=x.device)
        some = (2 * rows + 1) * len(x) // (2 * _SAMPLE)
        counts = torch.empty_like(rows)
        arrays = (x[some], y, x_cells[some], others[0], rows, others[2], counts, None, radius)
        with faults.Blaming("search", radius.device):
            backend.call("search", radius, *arrays, _SAMPLE, *self._sizes[1:])
        estimate = (counts.sum() + counts.diff().double().norm()) * (len(x) / _SAMPLE)
        self._arrays = (x, y, x_cells.where(estimate <= most, -1), *others)
        return estimate.where(estimate > most, 0).ceil().long()

    def fill(self, radius: Tensor, offsets: Tensor, indices: Tensor) -> None:
        with faults.Blaming("search", radius.device):
            backend.call("search", radius, *self._arrays, offsets, indices, radius, *self._sizes)


class AllPairs:
    """The twin of `CellList`."""

    def __init__(self, x: Tensor, y: Tensor, x_present: Tensor, y_present: Tensor) -> None:
        self.x, self.y, self.x_present, self.y_present = x, y, x_present, y_present

    def counts(self, radius: Tensor) -> Tensor:
        none = radius.new_zeros(0, dtype=torch.int64)
        return torch.cat([none, *(near.sum(1) for _, near in self._tiles(radius))])

    def fill(self, radius: Tensor, offsets: Tensor, indices: Tensor) -> None:
        sources = self.y.shape[1]
        found = [near.nonzero()[:, 1] + mesh * sources for mesh, near in self._tiles(radius)]
        torch.cat(found, out=indices)

    def _tiles(self, radius: Tensor) -> Iterator[tuple[int, Tensor]]:
        x, y = self.x, self.y
        for mesh, piece in itertools.product(range(len(x)), tiles(x.shape[1], y.shape[1])):
            near = exact_distances(x[mesh, piece], y[mesh]) <= radius
            yield mesh, near & self.x_present[mesh, piece, None] & self.y_present[mesh]


def agrees_with_twin(like: Tensor) -> bool:
    """Whether both find the same pairs, on that device and in that dtype.

    The points are whole numbers, so that rounding cannot move one across the radius.
    """
    draws = torch.Generator("cpu").manual_seed(0)
    x, y = (
        torch.randint(12, (2, count, 3), generator=draws, device="cpu").to(like)
        for count in (150, 210)
    )
    own, other = (t[..., 0] != 5 for t in (x, y))
    radius = like.new_full((1,), 2.5)
    ours, twin = CellList(x, y, own, other, radius), AllPairs(x, y, own, other)
    counts = twin.counts(radius)
    if not torch.equal(ours.counts(radius), counts):
        return False
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    queries = torch.repeat_interleave(counts)
    pairs = []
    for finder in (ours, twin):
        finder.fill(radius, offsets, indices := torch.empty_like(queries))
        pairs.append((queries * y.numel() + indices).sort().values)
    return torch.equal(*pairs)


def _cells(points: Tensor, width: Tensor) -> tuple[Tensor, list[int]]:
    """Each point's cell number, and the strides of the numbers.

    Cells are `width` wide on the longest axes, with an empty one at each end. To keep their numbers
    in range, each axis is folded like a carpenter's rule. That never parts two close points, and
    seldom brings two distant clusters together, whereas wider cells would fill up.
    """
    if points.shape[2] > _AXES:
        points = points[..., _longest_axes(points, width)]
    most = min(_MAX_CELLS, int((2**61 / len(points)) ** (1 / points.shape[2])) - 4)
    # fmod is exact, so a far cluster loses nothing, but it is undefined for the largest quotients.
    limit = 2.0**900 * width
    within = (points.clamp(-limit, limit).fmod(2 * most * width) / width).nan_to_num(0)
    shifted = within + _PHASE * most
    places = (shifted - 2 * most * (shifted / (2 * most)).round()).abs().long()
    needed = [most] * points.shape[2]
    if points.is_cpu:  # small numbers sort faster; elsewhere, reading the extents would be a wait
        low, high = places.flatten(0, 1).aminmax(dim=0)
        places, needed = places - low, (high - low).tolist()
    counts, places = [count + 4 for count in needed], places + 1
    cells = torch.arange(len(points), device=points.device)[:, None]
    for place, count in zip(places.unbind(2), counts, strict=True):
        cells = place.add(cells, alpha=count)
    strides = [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]
    return cells, strides


def _longest_axes(points: Tensor, width: Tensor) -> Tensor:
    """Those along which a sample covers the most length. The gap to an outlier is not covered."""
    sample = points[:, :: -(-points.shape[1] // _SAMPLE)].sort(dim=1).values
    return sample.diff(dim=1).minimum(width).sum((0, 1)).topk(_AXES).indices


def surely_near(
    x: Tensor, y: Tensor, x_present: Tensor, y_present: Tensor, radius: Tensor, most: int
) -> Tensor:
    """A quick lower bound on the pairs, at up to `most` for each query: those within boxes whose
    diagonal is the radius.
    """
    both = (y if are_one(x, y) else torch.cat([x, y], 1)).double()
    total = both.shape[0] * both.shape[1]
    # Measured from an outlier, the other points would be rounded into one box.
    boxes = (both * (both.shape[2] ** 0.5 / radius)).round()
    owner = torch.arange(len(both), device=both.device)[:, None]
    for place in boxes.unbind(2):
        owner = _ranks(owner * total + _ranks(place))
    owners = owner[:, : x.shape[1]], owner[:, -y.shape[1] :]
    queries, sources = (
        owner.new_zeros(total).index_add_(0, part.flatten(), present.flatten().long())
        for part, present in zip(owners, (x_present, y_present), strict=True)
    )
    return (queries * sources.clamp(max=most)).sum()


def _ranks(values: Tensor) -> Tensor:
    """The inverse that `unique` gives, without its wait."""
    ordered, order = values.flatten().sort()
    ranks = torch.nn.functional.pad((ordered[1:] != ordered[:-1]).cumsum(0), (1, 0))
    return torch.empty_like(order).scatter_(0, order, ranks).view(values.shape)

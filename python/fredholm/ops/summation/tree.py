"""The points in the order of an octree, and that tree's boxes on any level.

Level 0 is a cube around all points, and each level halves its boxes along every axis. The cube's
corner and side have few bits, so the centres of all boxes are exact in float64.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common import constants

DEEPEST = 40
_KEY_BITS = 62
_CHUNK_BITS = 10  # of a coordinate, which one look-up spreads out


class Cube(NamedTuple):
    corner: tuple[float, ...]
    side: float

    def side_at(self, level: int) -> float:
        return math.ldexp(self.side, -level)


class Boxes(NamedTuple):
    """Some boxes of one level, in the order of their points."""

    runs: Tensor  # (boxes, 2): where their points begin and end
    places: Tensor  # (boxes, d): in sides from the cube's corner

    @property
    def counts(self) -> Tensor:
        return self.runs[:, 1] - self.runs[:, 0]


class Tree(NamedTuple):
    """Equal points count once, or they could never be parted."""

    name: object  # by which results that depend on it are kept
    cube: Cube
    given: Tensor
    order: Tensor  # of the given points
    copies: Tensor | None  # how many of them each of `points` stands for
    points: Tensor
    partings: Tensor  # the first level on which each point is in another box than the one before

    def summed(self, values: Tensor) -> Tensor:
        """From a row for each given point to one for each of `points`."""
        values = values.index_select(0, self.order)
        if self.copies is None:
            return values
        sums = torch.segment_reduce(values.double(), "sum", lengths=self.copies, unsafe=True)
        return sums.to(values.dtype)

    def restored(self, rows: Tensor) -> Tensor:
        """From a row for each of `points` to one for each given point."""
        if self.copies is not None:
            rows = rows.repeat_interleave(self.copies, 0, output_size=len(self.order))
        return torch.empty_like(rows).index_copy_(0, self.order, rows)

    def root(self) -> Boxes:
        runs = self.order.new_tensor([[0, len(self.points)]])
        return Boxes(runs, runs.new_zeros(1, self.points.shape[1]))

    def children(self, parents: Boxes, level: int) -> tuple[Boxes, Tensor]:
        """The boxes on `level` within the parents. Also gives their indices as (parents, 2^d),
        with -1 where one is empty. The first axis is the highest bit of a child's number.
        """
        begins = (self.partings <= level).nonzero()[:, 0]
        firsts, ends = torch.searchsorted(begins, parents.runs).unbind(1)
        owners = torch.repeat_interleave(ends - firsts)
        numbers = torch.arange(len(owners), device=owners.device)
        own = numbers + (ends - (ends - firsts).cumsum(0))[owners]
        edges = torch.cat([begins, begins.new_full((1,), len(self.points))])
        runs = torch.stack([edges[own], edges[own + 1]], 1)
        places = _places(self.points[runs[:, 0]], self.cube) >> (DEEPEST - level)
        d = places.shape[1]
        digits = ((places & 1) << torch.arange(d - 1, -1, -1, device=places.device)).sum(1)
        table = numbers.new_full((len(firsts), 2**d), -1)
        table[owners, digits] = numbers
        return Boxes(runs, places), table

    def centres(self, places: Tensor, level: int) -> Tensor:
        corner = torch.tensor(self.cube.corner, dtype=torch.float64, device=places.device)
        return corner + (places.double() + 0.5) * self.cube.side_at(level)


def cube_around(sets: list[Tensor]) -> Cube | None:
    """None if a point is not finite. A flat set lies at a third of it, off the faces of boxes."""
    ends = [end for points in sets for end in torch.stack([*map(_ends, points.T)], 1)]
    lows, highs = (t.tolist() for t in torch.stack(ends).double().aminmax(dim=0))
    extents = [high - low for low, high in zip(lows, highs, strict=True)]
    if not all(extent < 1e150 for extent in extents):
        return None
    longest = max(*extents, 1e-150, 2.0**-40 * max(map(abs, lows)))
    unit = 2.0 ** (math.frexp(longest)[1] - 3)
    side, grain = math.ceil(longest / unit) * unit, unit / 64
    while True:
        wanted = [low - (side - extent) / 3 for low, extent in zip(lows, extents, strict=True)]
        corner = tuple(math.floor(place / grain) * grain for place in wanted)
        if all(high <= place + side for high, place in zip(highs, corner, strict=True)):
            return Cube(corner, side)
        side += unit


def _ends(coordinates: Tensor) -> Tensor:
    return torch.stack(coordinates.contiguous().aminmax())


def trees_of(x: Tensor, y: Tensor, numbers: Tensor) -> tuple[list[Tree] | None, list[float]]:
    """For contiguous (n, d), in one cube. None if a point is not finite.

    They are kept by the points' values, so a fixed mesh builds them once. If those are the latest
    points of their shapes, one wait confirms that and also reads the `numbers`.
    """
    sets = [y] if (x.data_ptr(), len(x)) == (y.data_ptr(), len(y)) else [x, y]
    latest = ("latest trees", *[t.shape for t in sets], x.dtype, x.device)
    trees = [constants.recall(key) for key in constants.recall(latest) or [None] * len(sets)]
    if all(tree is not None for tree in trees):
        are_same = [_equals(tree.given, t) for tree, t in zip(trees, sets, strict=True)]
        read = torch.cat([torch.stack(are_same), numbers]).tolist()
        if all(read[: len(sets)]):
            return trees, read[len(sets) :]
    if (cube := cube_around(sets)) is None:
        return None, []
    keys, built = zip(*[_kept_tree(points, cube) for points in sets], strict=True)
    constants.forget(latest)
    constants.remember(latest, keys, x.device)
    return list(built), numbers.tolist()


def _equals(a: Tensor, b: Tensor) -> Tensor:
    return (a == b).all() if a.is_cuda else torch.tensor(torch.equal(a, b), device=a.device)


def _kept_tree(points: Tensor, cube: Cube) -> tuple[Hashable, Tree]:
    fingerprint = int(points.view(torch.int32).sum(dtype=torch.int32))
    key = ("tree", points.shape, points.dtype, points.device, cube, fingerprint)
    if (kept := constants.recall(key)) is not None and torch.equal(kept.given, points):
        return key, kept
    constants.forget(key)
    tree = _sorted(points, cube)
    constants.remember(key, tree, points.device)
    return key, tree


def _places(points: Tensor, cube: Cube) -> Tensor:
    """Of the points' boxes on the deepest level."""
    corner = torch.tensor(cube.corner, dtype=torch.float64, device=points.device)
    return (points - corner).mul_(2.0**DEEPEST / cube.side).long().clamp_(0, 2**DEEPEST - 1)


def _sorted(points: Tensor, cube: Cube) -> Tree:
    d, places = points.shape[1], _places(points, cube)
    levels = min(DEEPEST, _KEY_BITS // d // _CHUNK_BITS * _CHUNK_BITS)  # that one key holds
    coarse, order = _keys(places >> (DEEPEST - levels), levels).sort(stable=True)
    partings = _partings(coarse, levels, d)
    if levels < DEEPEST and len(tied := _tied(partings > levels)) > 0:
        # The finer digits order the points within each box that the first key does not resolve.
        rest = DEEPEST - levels
        fine, moves = _keys(places[order[tied]] & (2**rest - 1), rest).sort(stable=True)
        back = coarse[tied][moves].argsort(stable=True)
        order[tied] = order[tied][moves[back]]
        own = partings[tied]
        partings[tied] = torch.where(own > levels, levels + _partings(fine[back], rest, d), own)
    ordered, copies = points.index_select(0, order), None
    if bool((partings > DEEPEST).any()):
        is_new = torch.cat([partings[:1] == 0, (ordered[1:] != ordered[:-1]).any(1)])
        firsts = is_new.nonzero()[:, 0]
        copies = firsts.diff(append=firsts.new_full((1,), len(points)))
        ordered, partings = ordered[firsts], partings[firsts]
    return Tree(object(), cube, points.clone(), order, copies, ordered, partings.to(torch.int8))


def _tied(equals_previous: Tensor) -> Tensor:
    return (equals_previous | equals_previous.roll(-1)).nonzero()[:, 0]


def _keys(places: Tensor, levels: int) -> Tensor:
    """Interleaves the bits of the axes."""
    d, bits = places.shape[1], torch.arange(_CHUNK_BITS, device=places.device)
    numbers = torch.arange(2**_CHUNK_BITS, device=places.device)
    spread = ((numbers[:, None] >> bits & 1) << d * bits).sum(1)
    keys = places.new_zeros(len(places))
    for axis, column in enumerate(places.T.contiguous()):
        for low in range(0, levels, _CHUNK_BITS):
            chunk = (column >> low).bitwise_and_(2**_CHUNK_BITS - 1)
            keys += (spread << d * low + d - 1 - axis).index_select(0, chunk)
    return keys


def _partings(keys: Tensor, levels: int, d: int) -> Tensor:
    """It is 0 for the first of the sorted keys, and levels + 1 for one that equals the last."""
    steps = 1 << d * torch.arange(levels, device=keys.device)
    changed = torch.bucketize(keys[1:] ^ keys[:-1], steps, right=True)
    return torch.cat([changed.new_zeros(1), levels + 1 - changed])

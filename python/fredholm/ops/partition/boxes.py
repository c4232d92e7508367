"""Cuts space into boxes that hold about equally many points, and grows them until they overlap.

A point's *excess* over a box is the most by which it lies outside on any axis. Points are (d, n).
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_TIE = 1e-6  # relative, among the excesses of one layer of a grid


class Cover(NamedTuple):
    """The leaves of a tree of cuts tile all space. Each reaches beyond itself by its margin."""

    children: Array  # (nodes, 2), -1 in a leaf. They come after their parent.
    leaves: Array  # (count,): each box's node. Equal points that cannot be parted fill several.
    corners: Array  # (count, 2, d), infinite on the outside
    margins: Array  # (count,)

    @property
    def grown(self) -> Array:
        return self.corners + self.margins[:, None, None] * np.array([[-1], [1]])

    def members(self, points: Array) -> list[Array]:
        """For each box, the numbers of the points within its margin."""
        bounds = _bounds(self.children, self.leaves, self.grown)
        items, nodes = _meetings(self.children, bounds, points.T, points.T)
        order = nodes.argsort(kind="stable")
        ends = [np.searchsorted(nodes[order], self.leaves, side) for side in ("left", "right")]
        found = [items[order[begin:end]] for begin, end in zip(*ends, strict=True)]
        boxes = zip(found, self.corners, self.margins, strict=True)
        return [np.sort(own[_excess(points[:, own], box) < margin]) for own, box, margin in boxes]


def cover_of(points: Array, count: int, growth: float) -> tuple[Cover, list[Array]]:
    """Also gives its `members` among those points."""
    points, order = points.copy(), np.arange(points.shape[1])
    children, parents, runs, leaves, corners = _cut(points, order, count)
    wanted = np.maximum(round(min(growth / count, 1) * len(order)), np.diff(runs[leaves])[:, 0])
    # Among the points of a small branch around a box, the same rank gives a bound on its margin.
    limits = np.full(count, np.inf)
    for k, node in enumerate(leaves):
        while node > 0 and limits[k] == np.inf:
            node = parents[node]
            if runs[node, 1] - runs[node, 0] > wanted[k]:
                limits[k] = _layer(_excess(points[:, slice(*runs[node])], corners[k]), wanted[k])[1]
    tight = [
        [ends(points[:, slice(*runs[node])], 1) for ends in (np.min, np.max)] for node in leaves
    ]
    reach = (corners[:, 0] - limits[:, None] * 1.01, corners[:, 1] + limits[:, None] * 1.01)
    boxes, nodes = _meetings(children, _bounds(children, leaves, np.array(tight)), *reach)
    nodes = nodes[boxes.argsort(kind="stable")]
    margins, members = np.empty(count), []
    extent = float(np.ptp(points, axis=1).max()) or 1.0
    for k, (begin, end) in enumerate(itertools.pairwise([0, *np.bincount(boxes).cumsum()])):
        near = [slice(*run) for run in runs[nodes[begin:end]].tolist()]
        excess = _excess(np.concatenate([points[:, run] for run in near], 1), corners[k])
        margins[k] = min(_margin(excess, wanted[k], overlaps=growth > 1), 2 * extent)
        members.append(np.sort(np.concatenate([order[run] for run in near])[excess < margins[k]]))
    return Cover(children, leaves, corners, margins), members


def _cut(points: Array, order: Array, count: int) -> tuple[Array, ...]:
    """Sorts both in place, so that each node has a run of them."""
    everything = np.full((2, len(points)), np.inf) * np.array([[-1], [1]])
    children, parents, runs = [[-1, -1]], [-1], [(0, len(order))]
    pending, leaves, corners = [(0, count, everything)], list[int](), list[Array]()
    while pending:
        node, parts, box = pending.pop()
        begin, end = runs[node]
        own = points[:, begin:end]
        if parts == 1 or not (extents := np.ptp(own, axis=1)).any():
            leaves += [node] * parts
            corners += [box] * parts
            continue
        axis, share = extents.argmax(), (end - begin) * (parts // 2) // parts
        along = own[axis]
        level = np.partition(along, share)[share]
        sides = [side for side in (along < level, along <= level) if side.any() and not side.all()]
        is_low = min(sides, key=lambda side: abs(np.count_nonzero(side) - share))
        low = np.flatnonzero(is_low)
        moves = np.concatenate([low, np.flatnonzero(~is_low)])
        own[:], order[begin:end] = own.take(moves, 1), order[begin:end][moves]
        lower, upper = box.copy(), box.copy()
        lower[1, axis] = upper[0, axis] = along[: len(low)].max() / 2 + along[len(low) :].min() / 2
        first = min(max(round(parts * len(low) / len(moves)), 1), parts - 1)
        children[node] = [len(runs), len(runs) + 1]
        pending += [(len(runs) + 1, parts - first, upper), (len(runs), first, lower)]
        children += [[-1, -1], [-1, -1]]
        parents += [node, node]
        runs += [(begin, begin + len(low)), (begin + len(low), end)]
    return tuple(map(np.array, (children, parents, runs, leaves, corners)))


def _excess(points: Array, box: Array) -> Array:
    excess = np.zeros(points.shape[1])
    for along, low, high in zip(points, *box, strict=True):
        np.maximum(excess, low - along, out=excess)
        np.maximum(excess, along - high, out=excess)
    return excess


def _layer(excess: Array, rank: int) -> tuple[float, float]:
    """The excess of that rank, and the next higher one."""
    ordered = np.partition(excess, rank)
    level, rest = ordered[rank], ordered[rank:]
    return level, rest[rest > level * (1 + _TIE)].min(initial=np.inf)


def _margin(excess: Array, wanted: int, *, overlaps: bool) -> float:
    """It takes a whole layer of equal excesses or none of it, whichever is nearer to `wanted`."""
    if wanted >= len(excess):
        return np.inf
    level, beyond = (one * (1 - _TIE) for one in _layer(excess, wanted))
    without, with_it = np.count_nonzero(excess < level), np.count_nonzero(excess < beyond)
    is_bare = without == 0 or (overlaps and without == np.count_nonzero(excess == 0))
    return beyond if is_bare or with_it - wanted <= wanted - without else level


def _bounds(children: Array, leaves: Array, boxes: Array) -> Array:
    """For each node, the box around those of its leaves."""
    bounds = np.empty((len(children), *boxes.shape[1:]))
    bounds[leaves] = boxes
    for node in np.flatnonzero(children[:, 0] >= 0)[::-1]:
        both = bounds[children[node]]
        bounds[node] = both[:, 0].min(0), both[:, 1].max(0)
    return bounds


def _meetings(children: Array, bounds: Array, lows: Array, highs: Array) -> tuple[Array, Array]:
    """The pairs of one of those boxes and a leaf whose bounds it touches."""
    items, nodes = np.arange(len(lows)), np.zeros(len(lows), int)
    found: list[tuple[Array, Array]] = []
    while len(items) > 0 or not found:
        touches = np.ones(len(items), bool)
        for low, high, own in zip(lows.T, highs.T, bounds.T, strict=True):
            touches &= (low[items] <= own[1][nodes]) & (high[items] >= own[0][nodes])
        is_leaf = children[nodes, 0] < 0
        found.append((items[touches & is_leaf], nodes[touches & is_leaf]))
        items, nodes = (
            items[touches & ~is_leaf].repeat(2),
            children[nodes[touches & ~is_leaf]].ravel(),
        )
    items, nodes = map(np.concatenate, zip(*found, strict=True))
    return items, nodes

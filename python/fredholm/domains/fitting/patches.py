"""Chooses for each point the neighbours and the degree of a fit that is well conditioned.

Each point tries wider and wider sets of neighbours, and keeps the first good one or else the best.
Only if none will do does its degree fall.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._common.tiles import tiles
from .dimension import dimension_of
from .neighbours import MISSING, Array, Sites, padded, unit
from .polynomials import Fit, Shape, whitening

_AT_ONCE = 1 << 13
_THINNEST_BALL = 0.03  # nearest points that are flatter than this lie on a line or a sheet
_MOST_ROUNDING = 0.05  # of a point's place, as a share of its patch's width
_TOLERATED = 30  # times the magnification of a good fit
_RINGS = 4
_WIDEST, _MOST_NEIGHBOURS = 2048, 1 << 31


class Patches(NamedTuple):
    """One for each point. That of an absent point has no neighbours, and the degree 0."""

    indices: Tensor  # the centre, which is the first point at that place, and then the neighbours
    shape: Shape


def width_of(dimension: int, degree: int) -> int:
    """The most neighbours in a patch. The centre pads a patch that has fewer."""
    if dimension == 1:  # an even number, so that it is symmetric on a regular line
        return 2 * degree + 2
    return 3 * (math.comb(dimension + degree, degree) - 1) + 1


def patches_of(sites: Sites, degree: int, least: int) -> Patches:
    """Raises if a point cannot have the degree `least`."""
    (count, d), m = sites.points.shape, max(1, dimension_of(sites)) if len(sites) > 1 else 1
    if (width := width_of(m, degree)) > _WIDEST or count * width > _MOST_NEIGHBOURS:
        raise ValueError(
            f"domain has {count} points in {m} dimensions, where this fit needs {width} neighbours "
            f"for each. The limits are {_WIDEST} for a point and 2**31 in all. Use a lower order, "
            "or autograd on a function of the coordinates."
        )
    table = np.full((count, width_of(m, degree)), MISSING, np.int32)
    frames = None if m == d else np.zeros((count, d, m))
    is_round, is_full, degrees = (np.zeros(count, kind) for kind in (bool, bool, np.int8))
    for start in range(0, count if count > 1 else 0, _AT_ONCE):
        pending = np.arange(start, min(count, start + _AT_ONCE))
        for own in range(degree, max(least, 1) - 1, -1):
            best = _Contest(sites, pending, m, own)
            done, is_done = pending[best.is_usable], best.is_usable
            table[done, : best.table.shape[1]] = best.table[is_done]
            is_round[done], degrees[done] = best.is_round[is_done], own
            is_full[done] = (best.table[is_done] != MISSING).all(1)
            if frames is not None:
                frames[done] = best.frames[is_done]
            if len(pending := pending[~is_done]) == 0:
                break
    if (degrees < least).any():
        raise ValueError(_unsupported(sites, degrees < least, m, least))

    points = np.arange(len(sites.owners), dtype=np.int32)
    indices = np.repeat(points[:, None], 1 + table.shape[1], 1)
    present, owners = sites.owners != MISSING, sites.owners[sites.owners != MISSING]
    table = np.where(table == MISSING, np.arange(count, dtype=np.int32)[:, None], table)
    firsts = sites.firsts.astype(np.int32)
    indices[present, 0], indices[present, 1:] = firsts[owners], firsts[table][owners]

    def at_points(values: Array) -> Tensor:
        out = np.zeros((len(points), *values.shape[1:]), values.dtype)
        out[present] = values[owners]
        return torch.from_numpy(out)

    tangents = None if frames is None else at_points(frames)
    shape = Shape(tangents, at_points(is_round), at_points(is_full), at_points(degrees))
    return Patches(torch.from_numpy(indices), shape)


def _unsupported(sites: Sites, is_bad: Array, dimension: int, order: int) -> str:
    first = sites.firsts[is_bad].argmin()
    return (
        f"domain cannot support a derivative of order {order} at {is_bad.sum()} of its "
        f"{len(sites)} distinct points, such as number {sites.firsts[is_bad][first]} at "
        f"{sites.points[is_bad][first].tolist()}. Around it, too few points spread in all "
        f"{dimension} directions by more than their rounding. Refine the mesh, give its points in "
        "float64, or build it with Points.from_mesh, whose cells say what is a neighbour."
    )


class _Contest:
    """Each of some sites' best patch of one degree."""

    def __init__(self, sites: Sites, chosen: Array, dimension: int, degree: int) -> None:
        self._sites, self._chosen, self._m, self._degree = sites, chosen, dimension, degree
        self._width, self._good = width_of(dimension, degree), 3 * 5.0**degree
        self.table = np.full((len(chosen), self._width), MISSING)
        self.frames = np.zeros((len(chosen), sites.points.shape[1], dimension))
        self.is_round, self._scores = np.zeros(len(chosen), bool), np.full(len(chosen), np.inf)
        self._open = np.arange(len(chosen))
        for enter in self._rounds():
            enter()
            if len(open_ := np.flatnonzero(self._scores > self._good)) == 0:
                break
            self._open = open_
        self.is_usable = self._scores <= _TOLERATED * self._good

    def _rounds(self) -> Iterator[Callable[[], None]]:
        sites, width = self._sites, self._width
        is_small = len(sites) <= width
        if sites.cells is None:
            yield partial(self._enter_nearest, width, _closest if is_small else None)
            if is_small:
                return
        first = self._open
        for number, ring in enumerate(sites.rings(self._chosen[first], self._m), 1):
            for pick in (_closest, _scattered)[: 1 if number < _RINGS else 2]:
                rows = ring[np.searchsorted(first, self._open)]
                yield partial(self._enter_ring, rows, pick, is_last=number == _RINGS)
            if number == _RINGS:
                break
        for count in (8 * width, 64 * width):  # for clusters, and for cells that do not connect
            yield partial(self._enter_nearest, count, _scattered)

    def _entries(self, candidates: int) -> int:
        """For one site: its candidates, or the matrix of its fit."""
        return max(4 * candidates, self._width**2 // 3)

    def _enter_nearest(self, count: int, pick: Callable[..., Tensor] | None) -> None:
        for piece in tiles(len(self._open), self._entries(count)):
            rows = self._open[piece]
            near = self._sites.around(self._chosen[rows], count)
            self._enter(rows, near, pick, is_ball=len(self._sites) > count)

    def _enter_ring(self, ring: Array, pick: Callable[..., Tensor], *, is_last: bool) -> None:
        counts = np.diff(ring.indptr)
        (ample,) = np.nonzero(counts > (1 if is_last else self._width // 2 + 1))
        for piece in tiles(len(ample), self._entries(counts.max())) if len(ample) else ():
            rows = self._open[ample[piece]]
            self._enter(rows, padded(ring[ample[piece]], self._chosen[rows]), pick, is_ball=False)

    def _enter(
        self, rows: Array, others: Array, pick: Callable[..., Tensor] | None, *, is_ball: bool
    ) -> None:
        """Without `pick`, the others are just the nearest that a patch holds."""
        sites, own, m = self._sites, self._chosen[rows], self._m
        offsets, frames = torch.from_numpy(sites.offsets(own, others)), None
        if m < sites.points.shape[1]:
            frames = torch.from_numpy(sites.axes(own, others)[..., :m])
        if pick is not None:
            local = (offsets @ whitening(offsets, frames)).nan_to_num(0, 0, 0)
            places = pick(
                local, torch.from_numpy(others != MISSING), min(self._width, others.shape[1])
            )
            others = np.take_along_axis(others, places.numpy(), 1)
            others = np.pad(
                others, ((0, 0), (0, self._width - others.shape[1])), constant_values=MISSING
            )
            offsets = torch.from_numpy(sites.offsets(own, others))
        each = partial(torch.full, (len(rows),))
        is_full = torch.from_numpy((others != MISSING).sum(1) == self._width)
        shape = Shape(frames, each(pick is None), is_full, each(self._degree))
        fit = Fit(offsets, shape, self._degree)

        noise = sites.rounding * torch.from_numpy(np.abs(sites.points[own]))
        is_sound = (noise[..., None] * fit.axes.abs()).sum(1).amax(1) < _MOST_ROUNDING
        is_sound &= fit.axes.any(1).all(1)
        size = offsets.abs().amax((1, 2))
        is_sound &= _MOST_ROUNDING**2 * size > sites.rounding * sites.extent  # or they are copies
        if is_ball:
            is_sound &= fit.axes.abs().amax((1, 2)) * size < 2 / _THINNEST_BALL
        if pick is None and m > 1:
            is_sound &= _spreads(offsets[:, : 4 * m - 4], m)
        scores = fit.magnification().where(is_sound, math.inf).numpy()
        is_better = scores < self._scores[rows] / 2  # or the earlier, smaller patch stays
        is_better |= scores <= self._good
        rows = rows[is_better]
        self.table[rows], self._scores[rows] = others[is_better], scores[is_better]
        self.is_round[rows] = pick is None
        if frames is not None:
            self.frames[rows] = frames.numpy()[is_better]


def _spreads(offsets: Tensor, dimension: int) -> Tensor:
    """Whether the very nearest lie in all directions. If not, a ball would hold many layers."""
    directions = torch.from_numpy(unit(offsets.numpy()))
    spread = torch.linalg.eigvalsh(directions.mT @ directions)
    return spread[:, -dimension] > 0.01 * spread[:, -1]


def _closest(local: Tensor, is_given: Tensor, count: int) -> Tensor:
    return local.square().sum(2).where(is_given, math.inf).topk(count, largest=False).indices


def _scattered(local: Tensor, is_given: Tensor, count: int) -> Tensor:
    """Each is the farthest from the centre and from those before it."""
    gaps, places = local.square().sum(2).where(is_given, -1), []
    for _ in range(count):
        places.append(gaps.argmax(1, keepdim=True))
        newest = local.take_along_dim(places[-1][..., None], 1)
        gaps = gaps.minimum((local - newest).square().sum(2)).scatter(1, places[-1], -2)
    return torch.cat(places, 1)

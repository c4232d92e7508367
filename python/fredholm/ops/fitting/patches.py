"""Chooses for each site the neighbours and the degree of a fit that passes its check.

A site tries its nearest neighbours and its layer, and keeps the first good patch, or else the best.
If that is poor, it does the same with stretched and wide patches. Only then does its degree fall.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.tiles import tiles
from .frames import across_sheets, closest, tangents, turned
from .layers import layer_patches
from .sites import Sites
from .taylor import Patches, Taylor

_FAIR, _POOR = 5, 20  # scores up to which a patch beats a lower degree, and is usable at all
_WIDEST, _MOST_NEIGHBOURS = 2048, 1 << 31

# From some sites to patches for any of them, with their places among those.
Round = Callable[[Tensor], Iterator[tuple[Tensor | slice, Patches]]]


class Winners(NamedTuple):
    rows: Tensor  # their places among the sites that were asked for
    patches: Patches
    degree: int
    taylor: Taylor  # of some more patches
    places: Tensor  # of these among those


def width_of(dimension: int, degree: int) -> int:
    """The most neighbours in a patch."""
    if dimension == 1:  # an even number, so that it is symmetric on a regular line
        return 2 * degree + 2
    return 3 * (math.comb(dimension + degree, degree) - 1) + 1


def check_size(sites: Sites, degree: int) -> None:
    if (width := width_of(sites.dimension, degree)) > _WIDEST or (
        len(sites) * width > _MOST_NEIGHBOURS
    ):
        raise ValueError(
            f"domain has {len(sites)} points in {sites.dimension} dimensions, where this fit needs "
            f"{width} neighbours for each. The limits are {_WIDEST} for a point and 2**31 in all. "
            "Use a lower order, or autograd on a function of the coordinates."
        )


def winners(
    sites: Sites, own: Tensor, degree: int, order: int, *, straightens: bool
) -> Iterator[Winners]:
    """Patches whose terms up to `order` can be trusted, of at least that degree. Some sites may
    get none. Unless it `straightens` them, those in bent layers are left for the caller to check.
    """
    is_open, degrees = torch.ones_like(own, dtype=torch.bool), range(degree, order - 1, -1)
    best = sites.points.new_full((degree + 1, len(own)), math.inf)
    kinds = (_usual, _unusual)
    passes = [(p, kind, limit) for p in degrees for kind in kinds for limit in (1, _FAIR)]
    for p, kind, limit in passes + [(p, kind, _POOR) for p in degrees for kind in kinds]:
        width = width_of(sites.dimension, p)
        is_due = (best[p] <= limit) | (limit == 1)
        for enter, candidates in kind(sites, p, width):
            if len(pending := (is_open & is_due).nonzero()[:, 0]) == 0:
                break
            for piece in tiles(len(pending), max(8 * candidates, width * width // 3)):
                for some, patches in enter(own[pending[piece]]):
                    if is_taken := patches.feet is not None and not straightens:
                        patches = patches._replace(feet=None, signs=None)
                    rows, taylor = pending[piece][some], Taylor(sites.points, patches, p, order)
                    scores = torch.zeros_like(best[0, rows]) if is_taken else taylor.scores()
                    if not sites.blocks:
                        is_resolved = taylor.are_resolved(sites.points[own[rows]], sites.rounding)
                        scores = scores.where(is_resolved, math.inf)
                    is_won = scores <= (1 if limit == 1 else 1.01 * best[p, rows])
                    best[p, rows] = best[p, rows].minimum(scores)
                    if len(places := is_won.nonzero()[:, 0]) > 0:
                        is_open[rows[places]] = False
                        yield Winners(rows[places], patches.of(places), p, taylor, places)
        if not is_open.any():
            return


def _usual(sites: Sites, degree: int, width: int) -> Iterator[tuple[Round, int]]:
    """Each with the number of sites that it looks at for one patch."""
    yield partial(_round, sites, width, width), width
    if len(sites) > width + 1:
        yield partial(_round, sites, 3 * width, width), 3 * width
    if sites.dimension in (2, 3) and degree > 1:
        yield partial(layer_patches, sites, degree=degree, width=width), 6 * width


def _unusual(sites: Sites, degree: int, width: int) -> Iterator[tuple[Round, int]]:
    """These can reach far, as along the slivers of a triangulation."""
    wide = [  # for clusters
        (partial(_round, sites, min(count, len(sites) - 1), width), count)
        for count in (16 * width, 128 * width)
        if not sites.blocks and 4 * len(sites) > count
    ]
    yield from wide[:1]
    for picks in (True, False):
        yield partial(_stretched, sites, degree, width, picks), 6 * width
    yield from wide[1:]


def _round(sites: Sites, count: int, width: int, own: Tensor) -> Iterator[tuple[slice, Patches]]:
    yield slice(None), round_patches(sites, own, count, width)


def round_patches(sites: Sites, own: Tensor, count: int, width: int) -> Patches:
    """Of the `count` nearest, fewer and fewer the farther they are."""
    lists = sites.nearest(own, 1 + count)
    if count > width:
        ranks = torch.arange(1 + width, device=own.device)
        most = (lists != own[:, None]).sum(1, keepdim=True).clamp(min=width)
        lists = lists.gather(1, ranks + (most - width) * ranks**2 // width**2)
    is_solid = sites.dimension == len(sites.axes)
    frames = None if is_solid else tangents(sites.offsets(lists), sites.dimension)
    return Patches(lists, frames)


def _stretched(
    sites: Sites, degree: int, width: int, picks: bool, own: Tensor
) -> Iterator[tuple[slice, Patches]]:
    """Of those in the fewest steps. Unless it `picks`, just the first."""
    lists, steps = sites.in_steps(own, 1 + 3 * width)
    offsets = sites.offsets(lists)
    across = across_sheets(offsets, sites.dimension)
    if picks:
        frames, _ = turned(offsets, sites.dimension, across)
        lists = closest(lists, steps, offsets @ frames, 1 + width, degree)
    lists = lists[:, : 1 + width]
    yield slice(None), Patches(lists, *turned(sites.offsets(lists), sites.dimension, across))

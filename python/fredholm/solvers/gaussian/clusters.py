"""Posterior variances from the near points, and from clusters of the far ones.

A variance depends only on where the data lie and on how precise they are. So a far cluster acts as
one observation at its centre, with the precision of all its points. The nearest points alone would
overstate the variance under much noise, and in a gap, where they all lie on one side. Each query
gets twice as many clusters, again and again, until its variance has settled.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.tiles import map_tiles
from ...ops.search.kd_tree import kd_order
from .blocks import nearest_points
from .covariance import Covariance, entries_for
from .factor import cholesky, on_blocks

# At first: the queries and points in a group, and how many clusters of 2, 4, 8, ... it splits.
_GROUP, _OPENED = 32, (24, 16, 11, 8, 6, 4, 3)
_GROWTHS, _FIRST_IN_GAP = (1, 2, 4, 8, 16, 32), 4
_SETTLED = 0.04  # the last change, which is about twice the error that is left


class _Tree(NamedTuple):
    """Level j has the runs of 2^j points, in an even number."""

    starts: list[int]  # of each level among the runs
    centres: Tensor
    precisions: Tensor  # 0 for an empty run
    boxes: Tensor  # (runs, 2, d), the corners in the kernel's units


def variances_nearby(covariance: Covariance, x: Tensor, noises: Tensor, queries: Tensor) -> Tensor:
    scaled, own = covariance.in_own_units(torch.cat([x, queries]), x).split([len(x), len(queries)])
    tree, priors = _tree(x, scaled, noises), covariance.variances(queries)
    variances, is_open = torch.full_like(priors, torch.inf), torch.ones_like(priors).bool()
    # In more dimensions, a small set of clusters can seem settled when it is not.
    firsts = torch.where(_are_in_gaps(scaled, own), _FIRST_IN_GAP, 1)
    firsts = firsts.clamp(min=1 if x.shape[1] < 3 else 2 if x.shape[1] == 3 else 8)
    for growth in _GROWTHS:
        if len(rows := (is_open & (firsts <= growth)).nonzero()[:, 0]) > 0:
            groups, prior = _groups(scaled, own[rows], growth * _GROUP), priors[rows]
            found = prior - _explained(covariance, tree, queries[rows], own[rows], groups, growth)
            is_open[rows] = (found - variances[rows]).abs() > _SETTLED * found + 1e-12 * prior
            variances = variances.index_put((rows,), found)
    return variances


def _are_in_gaps(points: Tensor, queries: Tensor) -> Tensor:
    """There, the nearest point is hardly nearer than many others."""
    near = points[nearest_points(queries, points, 24)[:, [0, -1]]]
    first, last = (near - queries[:, None]).norm(dim=2).T
    return first > 0.6 * last


def _explained(
    covariance: Covariance,
    tree: _Tree,
    queries: Tensor,
    places: Tensor,
    groups: Tensor,
    growth: int,
) -> Tensor:
    """About k(x, X) C⁻¹ k(X, x)."""
    is_first = pad(groups, (1, 0), value=-1).diff() != 0
    counts, size = is_first.sum(1).tolist(), growth * sum(_OPENED)

    def some(piece: slice) -> Tensor:
        rows = groups[piece, : counts[piece][0]]
        nodes = _seen_from(tree, places[rows], growth)
        centres, precisions = tree.centres[nodes], tree.precisions[nodes]
        is_used = precisions > 0
        lower = cholesky(on_blocks(covariance, centres, 1 / precisions.where(is_used, 1), is_used))
        k = covariance.between(queries[rows], centres) * is_used[:, None]
        found = torch.linalg.solve_triangular(lower, k.mT, upper=False).square().sum(1)
        return pad(found, (0, groups.shape[1] - rows.shape[1]))

    found = torch.cat([*map_tiles(some, len(groups), size**2 * entries_for(queries) // 4)])
    return found.new_zeros(len(queries)).index_put((groups[is_first],), found[is_first])


def _tree(x: Tensor, scaled: Tensor, noises: Tensor) -> _Tree:
    order, levels, starts = kd_order(scaled[None], 1)[0], [], [0]
    centres, weights, low, high = x[order], 1 / noises[order], scaled[order], scaled[order]
    while True:
        if len(centres) % 2:
            centres, low, high = (torch.cat([t, t[-1:]]) for t in (centres, low, high))
            weights = pad(weights, (0, 1))
        levels.append((centres, weights, torch.stack([low, high], 1)))
        if len(centres) == 2:
            return _Tree(starts, *[torch.cat(each) for each in zip(*levels, strict=True)])
        starts.append(starts[-1] + len(centres))
        share, weights = weights[1::2], weights[::2] + weights[1::2]
        centres = centres[::2].lerp(centres[1::2], (share / weights)[:, None])
        low, high = low[::2].minimum(low[1::2]), high[::2].maximum(high[1::2])


def _groups(points: Tensor, queries: Tensor, size: int) -> Tensor:
    """The queries in each run of both kinds, padded with repeats. The fullest runs come first."""
    order = kd_order(torch.cat([points, queries])[None], size)[0] - len(points)
    runs = pad(order, (0, -len(order) % size), value=-1).view(-1, size)
    counts, ranks = (runs >= 0).sum(1).sort(descending=True)
    runs = runs[ranks[counts > 0]].sort(descending=True).values
    return runs.where(runs >= 0, len(queries)).cummin(1).values


def _seen_from(tree: _Tree, places: Tensor, growth: int) -> Tensor:
    """For each group, clusters that hold every point once. The nearest are split."""
    both = torch.arange(2, device=places.device)
    nodes, kept = both.expand(len(places), 2), []
    for level in range(len(tree.starts) - 1, 0, -1):
        own = nodes + tree.starts[level]
        low, high = tree.boxes[own].unbind(2)
        middles = (low + high) / 2
        gaps, closest = torch.cdist(middles, places).min(2)
        nearest = places.take_along_dim(closest[..., None], 1)
        gaps = (nearest.clamp(low, high) - nearest).norm(dim=2) + gaps / 16
        ranks = gaps.where(tree.precisions[own] > 0, torch.inf).argsort(1)
        count = (tree.starts[level] - tree.starts[level - 1]) // 2
        opened = min(growth * _OPENED[min(level, len(_OPENED)) - 1], count)
        kept.append(own.gather(1, ranks[:, opened:]))
        nodes = (2 * nodes.gather(1, ranks[:, :opened])[..., None] + both).flatten(1)
    return torch.cat([*kept, nodes], 1)

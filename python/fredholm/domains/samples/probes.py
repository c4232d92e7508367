"""What lies around bare points, also beyond their nearest neighbours.

In a boundary layer, thousands of the nearest points may lie on one line. A probe looks for the next
line: it asks for the nearest point to a place that moves outwards, until that is off its own.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# From (q, d) places and a count to the (q, count) nearest points, or to fewer if there are fewer.
Nearest = Callable[[Tensor, int], Tensor]

_CONE = 0.65  # the least cosine between a probe's direction and that of the point it finds
_ONWARD = 0.3  # the greatest cosine between the ways to a point's two neighbours on a curve
_MOST_BEHIND = 24  # nearer points, after which a curve is taken to end
_PATIENCE = 4  # how much farther a probe goes than those that have found something


def unit(vectors: Tensor) -> Tensor:
    """0 stays 0."""
    return vectors * vectors.square().sum(-1, keepdim=True).clamp(min=1e-100).rsqrt()


def common_directions(offsets: Tensor) -> Tensor:
    """From (rows, others, d) to (rows, d, d), with the most common direction in the first column.

    Near points count as much as far ones, or a long cell's curvature would outweigh its width.
    """
    directions = unit(offsets)
    return torch.linalg.eigh(directions.mT @ directions)[1].flip(2)


def probed(points: Tensor, nearest: Nearest, own: Tensor, axes: Tensor, enough: int) -> Tensor:
    """(own, 2, axes): a near point along each axis and against it, or else the own one.

    The points are distinct, and span about 1. The search ends soon after `enough` axes have a
    point. Soon after one way has, the other ends.
    """
    x, directions = points[own], torch.stack([axes, -axes], 1).mT
    step = (points[nearest(x, 2)[:, -1]] - x).norm(dim=1).clamp(min=1e-15)
    found = own[:, None, None].repeat(1, *directions.shape[1:3])
    when = x.new_full(found.shape, math.inf)
    while True:
        first = when.amin(1)
        last = _PATIENCE * first.minimum(first.sort().values[:, enough - 1, None]).clamp(max=1)
        place = (when.isinf() & (step[:, None] <= last)[:, None]).nonzero(as_tuple=True)
        if len(row := place[0]) == 0:
            return found
        near = nearest(x[row] + directions[place] * step[row, None], 1)[:, 0]
        is_hit = (unit(points[near] - x[row]) * directions[place]).sum(1) > _CONE
        found[place], when[place] = near.where(is_hit, own[row]), step[row].where(is_hit, math.inf)
        step = 2 * step


def curve_segments(x: Tensor, nearest: Nearest) -> Tensor:
    """(count, 2). A point is joined to its nearest, and to the nearest on its other side."""
    own, pairs = torch.arange(len(x), device=x.device), []
    for count in (2, _MOST_BEHIND):
        near = nearest(x[own], count + 1)[:, 1:]
        ways = unit(x[near] - x[own, None])
        has_other, other = ((ways * ways[:, :1]).sum(2) < _ONWARD).max(1, keepdim=True)
        ends = torch.cat([near[:, :1], near.gather(1, other)], 1)
        pairs.append((ends.minimum(own[:, None]) * len(x) + ends.maximum(own[:, None])).flatten())
        own = own[~has_other[:, 0]]
    keys = torch.cat(pairs).unique()
    return torch.stack([keys // len(x), keys % len(x)], 1)

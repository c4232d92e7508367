"""An order of the points from coarse to fine, in blocks that each have their near earlier points.

In a k-d order, every 2^j-th point is an even sample of all. A level holds the points that such a
sample adds to the next coarser one, and its runs are compact.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...ops.search.kd_tree import kd_order
from ...ops.search.nearest import nearest

OWN, EARLIER = 16, 48  # points in a block, and those on which it is conditioned
_CANDIDATES = 20  # for each point


class Blocks(NamedTuple):
    indices: Tensor  # (blocks, head + own). The number of points marks an empty place.
    head: int  # how many are earlier ones


def blocks_of(x: Tensor, most: int | None = None) -> Blocks:
    """With `most`, only about so many. The coarse levels then get more than their share."""
    n, order = len(x), kd_order(x[None], 1)[0]
    top = max(0, math.ceil(math.log2(n / OWN)))
    samples = [order[:: 1 << j] for j in range(top, -1, -1)]
    counts = [-(-(len(sample) // 2) // OWN) for sample in samples[1:]]
    rows = [pad(samples[0], (EARLIER, OWN - len(samples[0])), value=n)[None]]
    for sample, count, kept in zip(samples[1:], counts, _shares(counts, most), strict=True):
        chosen = ((torch.arange(kept, device=x.device) + 0.5) * (count / kept)).long()
        places = _level(x[sample], chosen).clamp(max=len(sample))
        rows.append(pad(sample, (0, 1), value=n)[places])
    return Blocks(torch.cat(rows), EARLIER)


def nearest_points(queries: Tensor, x: Tensor, count: int) -> Tensor:
    """Their numbers as (queries, count), or all if there are fewer."""
    present = [torch.ones_like(t[None, :, 0], dtype=torch.bool) for t in (queries, x)]
    return nearest(queries[None], x[None], *present, count, None)[1].view(len(queries), -1)


def _shares(counts: list[int], most: int | None) -> list[int]:
    """In proportion to their roots, as far as they have so many."""
    if most is None:
        return counts
    kept: list[int] = []
    for level, count in enumerate(counts):
        share = math.sqrt(count) / sum(map(math.sqrt, counts[level:]))
        kept.append(max(1, min(count, math.ceil((most - sum(kept)) * share))))
    return kept


def _level(x: Tensor, chosen: Tensor) -> Tensor:
    """The odd points are the level's own, and the even ones earlier."""
    n, count = len(x), min(len(x), _CANDIDATES)
    own = 2 * (chosen[:, None] * OWN + torch.arange(OWN, device=x.device)) + 1
    found = nearest_points(x[own.clamp(max=n - 1).flatten()], x, count).view(len(own), OWN, count)
    is_earlier = (found % 2 == 0) | (found < own[:, :1, None])
    keys = found.where(is_earlier, n) * count + torch.arange(count, device=x.device)
    keys = keys.flatten(1).sort().values
    points = keys // count
    is_new = (pad(points, (1, 0), value=-1).diff() != 0) & (points < n)
    ranks = (keys % count).where(is_new, count)
    best = ranks.argsort(stable=True)[:, :EARLIER]
    return torch.cat([points.where(is_new, n).gather(1, best), own], 1)

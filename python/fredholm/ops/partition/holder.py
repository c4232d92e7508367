"""The Hölder seminorm of the differences between two sets of functions.

It is the sup distance between their difference quotients. Those are built a few points at a time to
find the steepest pair of points for each pair of functions, and only that pair is differentiated.
"""

import math

import torch
from torch import Tensor

from ..._common.tiles import tiles
from ...domains import Domain
from ..distance.lp import distance_labels, lp_distances
from ..norms import quotient, quotient_factors


def seminorm_distances(x: Tensor, y: Tensor, domain: Domain, alpha: float) -> Tensor:
    """From (batch, rows, n) and (count, rows, n) to (batch, count)."""
    points = domain._precise_points(x.device)[0]
    if alpha == 1 and len(domain._rules) == 1:
        # No chord is steeper than all the steps under it.
        steps = points[:, 0].diff().to(x.dtype)
        return _sup(*[(t.diff() / steps).flatten(1) for t in (x, y)])

    first, second = _steepest_pairs(x.detach(), y.detach(), domain, alpha)

    def difference(at: Tensor) -> Tensor:
        own = x.gather(2, at[:, None].expand(-1, x.shape[1], -1))
        return own - y.gather(2, at.T[:, None].expand(-1, y.shape[1], -1)).transpose(0, 2)

    rise = (difference(first) - difference(second)).abs().amax(1)
    return quotient(rise, points[first] - points[second], alpha)


def _sup(x: Tensor, y: Tensor) -> Tensor:
    return lp_distances(x, y, x.new_ones(x.shape[1]), math.inf)


def _steepest_pairs(x: Tensor, y: Tensor, domain: Domain, alpha: float) -> tuple[Tensor, Tensor]:
    (batch, rows, n), count = x.shape, y.shape[0]
    best = x.new_zeros(batch, count)
    first = second = torch.zeros_like(best, dtype=torch.int64)
    for piece in tiles(n, (batch + count) * rows * n):
        start = piece.start or 0
        factors = quotient_factors(domain, piece, alpha, x)[0, :, start:]
        own, other = [
            ((t[..., piece, None] - t[..., None, start:]) * factors).flatten(1) for t in (x, y)
        ]
        slopes = _sup(own, other)
        better = slopes > best
        labels = torch.arange(factors.numel(), dtype=x.dtype, device=x.device).repeat(rows)
        found = distance_labels(own, other, labels, torch.where(better, slopes, 0)).long()
        best = torch.where(better, slopes, best)
        first = torch.where(better, start + found // (n - start), first)
        second = torch.where(better, start + found % (n - start), second)
    return first, second

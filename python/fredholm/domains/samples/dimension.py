"""Whether bare points lie on a curve or a surface, or fill their space.

They have the least dimension in which most of what they cover is a smooth graph. In a boundary
layer, that holds for its lines of close points too. Those differ from a curve in that parallel
lines lie on both sides.
"""

import math

import torch
from torch import Tensor

from .probes import Nearest, common_directions, probed, unit

_SAMPLE = 256
_ROUGHNESS = 0.08  # of a smooth graph, as a share of its size
_SMOOTH_SHARE = 0.7
_LAYERED_SHARE = 0.3  # of three layers, only the middle one has two neighbours
_MOST_COPIES, _COPY = 8, 1e-5  # of one point, and their distance as a share of a neighbourhood's


def dimension_of(points: Tensor, nearest: Nearest, rounding: float) -> int:
    """For distinct float64 points that span about 1, and the relative error of a coordinate."""
    spanned = _spanned(points, rounding)
    if spanned < 2 or _is_lattice(points):
        return max(1, spanned)
    draws = torch.Generator("cpu").manual_seed(0)
    sample = torch.randint(len(points), (_SAMPLE,), generator=draws, device="cpu")
    sample = sample.unique().to(points.device)
    for m in range(1, min(spanned, 4)):
        count = 2 * (math.comb(m + 2, 2) - 1)
        if len(points) <= 2 * count:
            break
        offsets = _around(points, nearest, sample, count)
        axes, sizes = common_directions(offsets), offsets.norm(dim=2).amax(1)
        is_smooth = _roughness(offsets @ axes, m) < _ROUGHNESS
        shares = sizes.clamp(max=sizes.quantile(0.97)) ** m  # a fine rim does not outvote the rest
        if min(is_smooth.double().mean(), shares[is_smooth].sum() / shares.sum()) >= _SMOOTH_SHARE:
            layered = _layered(points, nearest, sample[is_smooth], axes[is_smooth], m, count)
            more = layered.double().quantile(1 - _LAYERED_SHARE, interpolation="lower")
            return min(spanned, m + int(more))
    return spanned


def _spanned(x: Tensor, rounding: float) -> int:
    """The dimension of the least plane that holds them all, up to rounding."""
    directions = torch.linalg.svd(torch.linalg.qr(x - x.mean(0), "r")[1], full_matrices=False)[2]
    low, high = (directions @ x.T).aminmax(dim=1)
    noise = 16 * rounding * (directions.abs() @ x.abs().amax(0))
    return int((high - low > noise.clamp(min=1e-12 * (high - low).max())).sum())


def _is_lattice(points: Tensor) -> bool:
    """Then it spans all its axes, however few rows it has."""
    ends = (points == points[0]).sum(0).tolist()  # the points that share a coordinate with one
    if math.prod(ends) != len(points) ** (len(ends) - 1):
        return False
    return math.prod([len(axis.unique()) for axis in points.T]) == len(points)


def _around(points: Tensor, nearest: Nearest, own: Tensor, count: int) -> Tensor:
    """The offsets of the nearest other points. Copies that differ by rounding count once."""
    offsets = points[nearest(points[own], _MOST_COPIES * (count + 1))] - points[own, None]
    lengths = offsets.norm(dim=2)
    is_copy = lengths[:, :, None] - lengths[:, None] < _COPY * lengths[:, -1, None, None]
    rows, later, earlier = is_copy.tril(-1).nonzero(as_tuple=True)
    is_near = (offsets[rows, later] - offsets[rows, earlier]).norm(dim=1) < _COPY * lengths[
        rows, -1
    ]
    lengths[rows[is_near], later[is_near]] = math.inf
    return offsets.take_along_dim(lengths.argsort(dim=1, stable=True)[:, 1 : 1 + count, None], 1)


def _roughness(local: Tensor, m: int) -> Tensor:
    """What is left of the other coordinates after a quadratic in the first m."""
    local = local / local.abs().amax((1, 2), keepdim=True)
    left, right = torch.triu_indices(m, m, device=local.device)
    terms, heights = (
        torch.cat([local[..., :m], local[..., left] * local[..., right]], 2),
        local[..., m:],
    )
    rest = heights - terms @ torch.linalg.pinv(terms, 1e-3) @ heights
    return rest.norm(dim=(1, 2)) / local.norm(dim=(1, 2))


def _layered(
    points: Tensor, nearest: Nearest, sample: Tensor, axes: Tensor, m: int, count: int
) -> Tensor:
    """In how many further directions each point has a parallel layer on both sides."""
    others = probed(points, nearest, sample, axes[..., m:], enough=axes.shape[2] - m)
    x = points[others.flatten()]
    tangents = common_directions(points[nearest(x, count + 1)] - x[:, None])[..., :m]
    overlap = axes[:, None, None, :, :m].mT @ tangents.unflatten(0, others.shape)
    steps = points[others] - points[sample, None, None]
    gaps = steps.norm(dim=3)
    is_parallel = (gaps > 0) & (overlap.square().sum((3, 4)) > m - 0.1)
    is_between = is_parallel.all(1) & (gaps.amax(1) < 4 * gaps.amin(1))
    across = unit((steps[:, 0] - steps[:, 1]) @ axes[..., m:]) * is_between[..., None]
    return (torch.linalg.svdvals(across) > 0.5).sum(1)

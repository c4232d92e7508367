"""Whether float32 keeps the spacing of points that are given in float64.

It is decided once for each domain. The spacing that counts is that of a sample of at most 1,024
points, so that fine meshes near the origin stay in float32.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.checks import Bounds, holds

_SAMPLE = 1024
_PROBES = 64
_NEIGHBOURS = 4  # the spacing at a probe is the reach of this many
_MOST_ERROR = 2.0**-10  # of a coordinate, as a share of that reach
_FAR = 16  # times the extent
_EPSILON = 2.0**-24


class Rounding(NamedTuple):
    """Whether rounding loses the spacing where the points lie, and after moving to `middle`."""

    loses_in_place: bool = False
    loses_when_centred: bool = False
    is_far: bool = False  # from the origin, for its extent, so that a short wave would lose digits
    is_guess: bool = False  # where the points cannot be read


def grid_rounding(shape: Sequence[int], bounds: Bounds) -> Rounding:
    for nodes, (low, high) in zip(shape, bounds, strict=True):
        error = _EPSILON * max(abs(low), abs(high)) / (_MOST_ERROR * 2 * (high - low))
        # The first test needs no node count, which `torch.compile` would guard.
        if error * _SAMPLE > 1 and error * nodes > 1:
            return Rounding(loses_in_place=True)
    size = max([max(-low, high) for low, high in bounds])
    return Rounding(is_far=size > _FAR * max([high - low for low, high in bounds]))


def points_rounding(points: Tensor) -> Rounding | None:
    """For (meshes, n, d) in float64. It is None where values cannot be read."""
    if points.shape[0] == 0 or points.shape[1] <= 1:
        return Rounding()
    sample = _some(points.detach(), _SAMPLE)
    probes = _some(sample, _PROBES)
    distances = torch.cdist(probes, sample, compute_mode="donot_use_mm_for_euclid_dist")
    count = min(_NEIGHBOURS, sample.shape[1] - 1)
    nearest = distances.where(distances > 0, torch.inf).topk(count, largest=False).indices
    neighbours = sample[:, None].take_along_dim(nearest[..., None], 2)
    reach = (neighbours - probes[:, :, None]).abs().amax(2)
    is_spread = reach > 2.0**-48 * probes.abs()  # beyond the noise of float64
    placed = torch.stack([probes, probes - middle(points)])
    is_lost = ((placed.float() - placed).abs() > _MOST_ERROR * reach) & is_spread
    is_kept = (16 * is_lost.any(3).sum(2) <= probes.shape[1]).all(1)
    if (are_both_kept := holds(is_kept)) is None:
        return None
    if not are_both_kept:
        return Rounding(*(~is_kept).tolist())
    spread, size = _spread_and_size(sample)
    return Rounding(is_far=bool(((spread > 0) & (size > _FAR * spread)).any()))


def nan_if_merged(points: Tensor) -> Tensor:
    """NaN if rounding them on a guess would merge the points, and else 0, as (meshes, 1, 1)."""
    if points.shape[1] == 0:
        return points.new_zeros(1, 1, 1, dtype=torch.float32)
    spread, size = _spread_and_size(points.detach())
    return torch.where((spread > 0) & (_EPSILON * size > _MOST_ERROR * spread), torch.nan, 0)


def _spread_and_size(points: Tensor) -> tuple[Tensor, Tensor]:
    low, high = points.amin(1, keepdim=True), points.amax(1, keepdim=True)
    return (high - low).amax(2, keepdim=True), high.abs().amax(2, keepdim=True)


def middle(points: Tensor) -> Tensor:
    """A constant in the bulk of each mesh, which no outlier moves: (meshes, 1, d)."""
    return some_points(points).sort(dim=1).values[:, 15:16]


def some_points(points: Tensor) -> Tensor:
    """31 of each mesh as constants, however many it has."""
    places = torch.arange(31, device=points.device) * (points.shape[1] - 1) // 30
    return points.detach()[:, places]


def _some(points: Tensor, most: int) -> Tensor:
    return points[:, :: -(-points.shape[1] // most)]

"""The weights of samples that come without cells."""

import math

import numpy as np
import torch
from torch import Tensor

from ..._common.arrays import on_host
from ..._common.checks import Bounds
from ..._common.constants import isolated
from .dimension import dimension_of
from .rays import cast_rays

_DISTINCT = 2.0**-40  # of the box; float64 cannot place a cell between points that are nearer


def sample_weights(
    points: Tensor, bounds: Bounds | None, *, fills_box: bool | None
) -> tuple[Tensor, int]:
    """Those of `Points.from_samples`, for finite (n, d) or (batch, n, d) points, and the highest
    dimension of what they measure.
    """
    count, dimension = points.shape[-2:]
    if count == 0:
        raise ValueError("points is empty, so there are no cells to measure. Give some points.")
    meshes, rounding = (
        on_host(points).reshape(-1, count, dimension),
        torch.finfo(points.dtype).eps / 2,
    )
    weights, highest = np.empty(meshes.shape[:2]), 0
    for own, mesh in zip(weights, meshes, strict=True):
        sites, extent, owners = _sites(mesh.astype(float), bounds, fills_box=bool(fills_box))
        volumes, measured = _measured(sites, extent, rounding, points.device, fills_box=fills_box)
        own[:], highest = (volumes / np.bincount(owners))[owners], max(highest, measured)
    limits, largest = torch.finfo(points.dtype), weights.max(1)
    if not ((largest >= limits.tiny) & (largest <= limits.max)).all():
        raise ValueError(
            f"points has cells with volumes from {weights.min()} to {weights.max()}, which "
            f"{points.dtype} cannot hold. Rescale the points, or give them in float64."
        )
    # A cell that is too small for the precision must not make its point absent.
    return torch.from_numpy(weights.clip(limits.tiny)).to(points).view(points.shape[:-1]), highest


def _sites(
    points: np.ndarray, bounds: Bounds | None, *, fills_box: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct points from the box's low corner, its extent, and the site of each point.

    A constant coordinate is left out, unless they must fill the bounds.
    """
    low, high = (points.min(0), points.max(0)) if bounds is None else np.array(bounds).T
    is_kept = np.ptp(points, axis=0) > 0
    if bounds is not None and (fills_box or not is_kept.any()):
        is_kept[:] = True
    if not is_kept.any():
        raise ValueError(f"points all lie at {low.tolist()}, so they cover nothing. Pass bounds.")
    points, low, high = points[:, is_kept], low[is_kept], high[is_kept]
    places = points.clip(low, high) - low
    keys = places if len(low) == 1 else np.round(places / (_DISTINCT * (high - low)))
    order = np.lexsort(keys.T)
    is_new = np.r_[True, (keys[order[1:]] != keys[order[:-1]]).any(1)]
    owners = np.empty_like(order)
    owners[order] = is_new.cumsum() - 1
    return places[order[is_new]], high - low, owners


def _measured(
    sites: np.ndarray,
    extent: np.ndarray,
    rounding: float,
    device: torch.device,
    *,
    fills_box: bool | None,
) -> tuple[np.ndarray, int]:
    """The sizes of the cells, and their dimension."""
    from scipy.spatial import KDTree  # which takes a while to import

    from . import sheets, voids
    from .voronoi import Voronoi

    if (d := len(extent)) == 1:
        gaps = np.diff(sites[:, 0], prepend=0, append=extent[0])
        if fills_box:
            return voids.filled_lengths(gaps), 1
        return voids.covered_lengths(gaps, is_sure=fills_box is False), 1
    unit = 2.0 ** math.frexp(extent.max())[1]
    tree, volumes = KDTree(x := sites / unit, balanced_tree=False), np.empty(len(sites))

    def nearest(places: Tensor, count: int) -> Tensor:
        return torch.from_numpy(tree.query(places.numpy(), range(1, min(count, len(x)) + 1))[1])

    own = (torch.from_numpy(x), nearest)
    m = d if fills_box or len(x) <= 2 * d else isolated(dimension_of, *own, rounding)
    if m < min(d, 3):
        return isolated((sheets.curve_lengths, sheets.surface_areas)[m - 1], *own) * unit**m, m
    if d > 3 and fills_box is False:
        raise ValueError(
            f"fills_box is False, but points has {d} dimensions, and voids are found in at most "
            "3. Pass your own weights to fh.Points."
        )
    if d > 3:
        return _estimated(sites, extent, device), d
    order = tree.indices  # near sites together, for the cache
    if fills_box:
        volumes[order] = Voronoi(sites[order], np.zeros_like(extent), extent).volumes
    else:
        volumes[order] = voids.covered_volumes(sites[order], extent, is_sure=fills_box is False)
    return volumes, d


def _estimated(sites: np.ndarray, extent: np.ndarray, device: torch.device) -> np.ndarray:
    volumes = on_host(cast_rays(*[torch.from_numpy(a).to(device) for a in (sites, extent)]))
    return volumes * (extent.prod() / volumes.sum())

"""The weights of samples that come without cells."""

import warnings

import numpy as np
import torch
from torch import Tensor

from ..._common.arrays import on_host
from ..._common.checks import Bounds
from .rays import cast_rays

_DISTINCT = 2.0**-40  # of the box; float64 cannot place a cell between points that are nearer
_MOST_VOID = 0.05  # the share of the box in cells at voids that passes without a warning
_LEAST_SITES = 200  # with fewer, a void looks like chance


def sample_weights(points: Tensor, bounds: Bounds | None, *, fills_box: bool | None) -> Tensor:
    """Those of `Points.from_samples`, for finite (n, d) or (batch, n, d) points."""
    count, dimension = points.shape[-2:]
    if count == 0:
        raise ValueError("points is empty, so there are no cells to measure. Give some points.")
    if fills_box is False and dimension > 3:
        raise ValueError(
            f"fills_box is False, but points has {dimension} dimensions, and voids are found in "
            "at most 3. Pass your own weights to fh.Points."
        )
    meshes = on_host(points).reshape(-1, count, dimension)
    weights, void_share = np.empty(meshes.shape[:2]), 0.0
    for own, mesh in zip(weights, meshes, strict=True):
        sites, extent, owners = _sites(mesh.astype(float), bounds)
        if dimension > 3:
            volumes, share = _estimated(sites, extent, points.device), 0.0
        else:
            measure = _on_line if dimension == 1 else _in_space
            volumes, share = measure(sites, extent, fills_box=fills_box)
        own[:] = (volumes / np.bincount(owners))[owners]
        if len(sites) >= _LEAST_SITES:
            void_share = max(void_share, share)
    if fills_box is None and void_share > _MOST_VOID:
        warnings.warn(
            f"points seems to fill only part of its box: {void_share:.0%} of the weight goes to "
            "points beside empty space, such as a hole. Pass fills_box=False to leave that space "
            "out, or fills_box=True if it belongs to the domain.",
            stacklevel=3,
        )
    limits, largest = torch.finfo(points.dtype), weights.max(1)
    if not ((largest >= limits.tiny) & (largest <= limits.max)).all():
        raise ValueError(
            f"points has cells with volumes from {weights.min()} to {weights.max()}, which "
            f"{points.dtype} cannot hold. Rescale the points, or give them in float64."
        )
    # A cell that is too small for the precision must not make its point absent.
    return torch.from_numpy(weights.clip(limits.tiny)).to(points).view(points.shape[:-1])


def _sites(points: np.ndarray, bounds: Bounds | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct points from the box's low corner, its extent, and the site of each point."""
    low, high = (points.min(0), points.max(0)) if bounds is None else np.array(bounds).T
    if not (low < high).all():
        raise ValueError(
            f"points span the flat box from {low.tolist()} to {high.tolist()}, which has no "
            "volume. Leave out a constant coordinate, pass bounds, or use Points.from_mesh for "
            "curves and surfaces."
        )
    places = points.clip(low, high) - low
    keys = places if len(low) == 1 else np.round(places / (_DISTINCT * (high - low)))
    order = np.lexsort(keys.T)
    is_new = np.r_[True, (keys[order[1:]] != keys[order[:-1]]).any(1)]
    owners = np.empty_like(order)
    owners[order] = is_new.cumsum() - 1
    return places[order[is_new]], high - low, owners


def _on_line(
    sites: np.ndarray, extent: np.ndarray, *, fills_box: bool | None
) -> tuple[np.ndarray, float]:
    """The lengths for ascending sites, and the share of the interval in voids."""
    from .voids import lengths_without_voids, void_share_on_line  # SciPy takes a while to import

    gaps = np.diff(sites[:, 0], prepend=0, append=extent[0])
    if fills_box is False and len(sites) > 1:
        return lengths_without_voids(gaps), 0.0
    shares = np.r_[gaps[0], gaps[1:-1] / 2, gaps[-1]]
    return shares[:-1] + shares[1:], void_share_on_line(gaps)


def _in_space(
    sites: np.ndarray, extent: np.ndarray, *, fills_box: bool | None
) -> tuple[np.ndarray, float]:
    """The volumes, and the share of the box in cells at voids where a warning may need it."""
    from scipy.spatial import KDTree

    from .voids import void_share, volumes_without_voids
    from .voronoi import Voronoi

    order = KDTree(sites, balanced_tree=False).indices  # near sites together, for the cache
    volumes = np.empty(len(sites))
    if fills_box is False:
        volumes[order] = volumes_without_voids(sites[order], extent)
        return volumes, 0.0
    diagram = Voronoi(sites[order], np.zeros_like(extent), extent)
    volumes[order] = diagram.volumes
    return volumes, 0.0 if fills_box else void_share(diagram)


def _estimated(sites: np.ndarray, extent: np.ndarray, device: torch.device) -> np.ndarray:
    volumes = on_host(cast_rays(*[torch.from_numpy(a).to(device) for a in (sites, extent)]))
    return volumes * (extent.prod() / volumes.sum())

"""Whether bare points lie on a curve or a surface, or fill their space.

They have the least dimension in which most small neighbourhoods are smooth graphs. In a boundary
layer, that holds for its lines of close points too. Those differ from a curve in that parallel
lines lie on both sides.
"""

import math

import numpy as np
import torch

from .neighbours import MISSING, Array, Sites, unit
from .polynomials import monomials

_SAMPLE = 256
_ROUGHNESS = 0.08  # of a smooth graph, as a share of its size
_SMOOTH_SHARE = 0.7
_LAYERED_SHARE = 0.3  # of three layers, only the middle one has two neighbours


def dimension_of(sites: Sites) -> int:
    if sites.cells is not None:
        return sites.cells.dimension
    spanned = _spanned(sites)
    sample = np.random.default_rng(0).permutation(len(sites))[:_SAMPLE]
    for m in range(1, min(spanned, 4)):
        count = 2 * (math.comb(m + 2, 2) - 1)
        if len(sites) <= 2 * count:
            break
        near = sites.around(sample, count)
        axes = sites.axes(sample, near)
        is_smooth = _roughness(sites.offsets(sample, near) @ axes, m) < _ROUGHNESS
        if is_smooth.mean() >= _SMOOTH_SHARE:
            layered = _layered(sites, sample[is_smooth], axes[is_smooth], m, count)
            return min(spanned, m + int(np.quantile(layered, 1 - _LAYERED_SHARE, method="lower")))
    return spanned


def _spanned(sites: Sites) -> int:
    """The dimension of the least plane that holds them all, up to rounding."""
    x = sites.points
    _, _, directions = np.linalg.svd(x - x.mean(0), full_matrices=False)
    widths = np.ptp(x @ directions.T, axis=0)
    noise = 16 * sites.rounding * (np.abs(directions) @ np.abs(x).max(0))
    return int((widths > np.maximum(noise, 1e-12 * widths.max())).sum())


def _roughness(local: Array, m: int) -> Array:
    """What is left of the other coordinates after a quadratic in the first m."""
    local = local / np.abs(local).max((1, 2), keepdims=True)
    terms, heights = monomials(torch.from_numpy(local[..., :m]), 2).numpy(), local[..., m:]
    left = heights - terms @ np.linalg.pinv(terms, 1e-3) @ heights
    return np.linalg.norm(left, axis=(1, 2)) / np.linalg.norm(local, axis=(1, 2))


def _layered(sites: Sites, sample: Array, axes: Array, m: int, count: int) -> Array:
    """In how many further directions each site has a parallel layer on both sides."""
    found = sites.probe(sample, axes[..., m:], enough=axes.shape[2] - m)
    others = np.where(found == MISSING, sample[:, None, None], found)
    tangents = sites.axes(others.ravel(), sites.around(others.ravel(), count))[..., :m]
    overlap = axes[:, None, None, :, :m].swapaxes(-1, -2) @ tangents.reshape(*found.shape, -1, m)
    steps = sites.points[others] - sites.points[sample, None, None]
    steps = steps / np.abs(steps).max((1, 2, 3), keepdims=True).clip(min=1e-300)
    gaps = np.linalg.norm(steps, axis=3)
    is_parallel = (found != MISSING) & ((overlap**2).sum((3, 4)) > m - 0.1)
    is_between = is_parallel.all(1) & (gaps.max(1) < 4 * gaps.min(1))
    across = unit((steps[:, 0] - steps[:, 1]) @ axes[..., m:]) * is_between[..., None]
    return (np.linalg.svd(across, compute_uv=False) > 0.5).sum(1)

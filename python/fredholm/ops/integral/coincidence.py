"""Gives points that are equal up to rounding the same coordinates, for a sum that leaves out x = y.

Every path then needs only an exact comparison.
"""

import numpy as np
import torch
from torch import Tensor

from ..._common.checks import is_exporting_to_onnx, is_readable
from ...domains import Domain, Points
from ...domains.kept import kept_for
from ..dispatch.torch_state import is_transformed
from ..search.radius import usual_size
from .sides import Side, count_samples

_ROUNDINGS = 4  # of the usual coordinate
_OF_CELL = 2.0**-8  # so that the nodes of a graded mesh stay apart
_FEW = 4096  # points, which are sooner tested again than looked up
_WIDE = 256  # times the distance of near points, for the cells that find suspects
_MIXER = 6364136223846793005  # of the axes' numbers into one, which wraps around


def joined(domain: Domain, queries: Side, sources: Side) -> tuple[Side, Side]:
    """Gradients pass as if nothing had moved."""
    x, y, is_shared = queries.points, sources.points, queries is sources
    if 0 in (x.numel(), y.numel()) or is_exporting_to_onnx():
        return queries, sources
    weights = sources.weights.detach()
    is_on_host = y.is_cpu and is_readable(x, y, weights) and not is_transformed()

    def moved(x: Tensor, y: Tensor) -> Tensor | None:
        if not is_on_host:
            return _snapped(x, y, weights, usual_size(y))
        if len(close := _suspects([y] if x is y else [y, x])) == 0:
            return None
        if count_samples(x, y) > 1:
            return _snapped(x, y, weights, usual_size(y))
        columns, n = close[close < y.shape[1]], y.shape[1]
        rows, some = columns if x is y else close[close >= n] - n, y[:, columns]
        if len(rows) == 0 or len(columns) == 0:
            return None
        own = _snapped(some if x is y else x[:, rows], some, weights[:, columns], usual_size(y))
        return x.to(own.dtype).index_copy(1, rows, own)

    def among_sources() -> tuple[Tensor | None]:
        return (moved(fixed := y.detach(), fixed),)

    if isinstance(domain, Points):  # the nodes of a grid are apart
        is_kept = is_on_host and y.shape[1] > _FEW
        (own,) = kept_for(domain).get("joined", among_sources) if is_kept else among_sources()
        if own is not None:
            sources = sources._replace(points=own + (y - y.detach()))
    if is_shared:
        return sources, sources
    if (own := moved(x.detach(), sources.points.detach())) is None:
        return queries, sources
    return queries._replace(points=own + (x - x.detach())), sources


def _suspects(sets: list[Tensor]) -> Tensor:
    """The numbers of all points that may be near another without being equal, in their order."""
    arrays = [t.numpy().reshape(-1, t.shape[2]) for t in sets]
    points, eps = np.concatenate(arrays, dtype=float), max(np.finfo(a.dtype).eps for a in arrays)
    size = max(points.max(), -points.min())
    near, kept = _ROUNDINGS * eps * size, np.arange(len(points))
    if len(points) > _FEW and 0 < size < np.inf:  # near points share a cell, or lie at its face
        places = points / (_WIDE * near) + 0.381966
        cells = np.floor(places)
        keys = cells.astype(np.int64) @ np.cumprod([_MIXER] * points.shape[1])
        ordered = np.sort(keys)
        is_kept = np.isin(keys, ordered[1:][ordered[1:] == ordered[:-1]])
        for inside in (places - cells).T:
            is_kept |= np.abs(inside - 0.5) >= 0.5 - 1 / _WIDE
        (kept,) = is_kept.nonzero()
    for turn in range(1, 5):  # and they are near in any direction
        direction = np.cos(turn * np.arange(1, points.shape[1] + 1) ** 2)
        order = (places := points[kept] @ direction).argsort()
        (close,) = np.nonzero(~(np.diff(places[order]) > near * np.abs(direction).sum()))
        if (points[kept[order[close]]] == points[kept[order[close + 1]]]).all():
            return torch.from_numpy(kept[:0])
        kept = kept[order[np.union1d(close, close + 1)]]
    return torch.from_numpy(np.sort(kept))


def _snapped(x: Tensor, y: Tensor, weights: Tensor, size: Tensor) -> Tensor:
    """Each x at the first y in its cell, if that is near enough. Of d + 1 shifted lattices, one has
    two such points in the same cell.
    """
    d, dtype, meshes = y.shape[2], torch.promote_types(x.dtype, y.dtype), count_samples(x, y)
    eps = max(torch.finfo(t.dtype).eps for t in (x, y))
    near = (_ROUNDINGS * eps * size).clamp(min=torch.finfo(y.dtype).tiny)
    weights = weights.amax(0, keepdim=True) if len(y) == 1 else weights
    limits = (_OF_CELL * weights ** (1 / d)).minimum(near).expand(meshes, -1, -1)
    is_shared = x is y
    x, y = (t.to(dtype).expand(meshes, -1, -1) for t in (x, y))

    def cells(points: Tensor, shift: int) -> Tensor:
        places = ((points / near + 2 * shift) / (2 * d + 2)).nan_to_num().clamp(-1e18, 1e18)
        first, *others = places.floor().long().unbind(2)
        for other in others:
            first = first * _MIXER + other
        return first.contiguous()

    for shift in range(d + 1):
        ordered, order = cells(y, shift).sort(stable=True)
        found = torch.searchsorted(ordered, cells(x, shift)).clamp(max=y.shape[1] - 1)
        found = order.gather(1, found)[..., None]
        other = y.take_along_dim(found, 1)
        is_near = (x - other).abs().amax(2, keepdim=True) <= limits.take_along_dim(found, 1)
        x = torch.where(is_near, other, x)
        y = x if is_shared else y
    return x

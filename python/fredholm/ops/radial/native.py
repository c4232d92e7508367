"""Lays out a radial sum for the kernels.

Over all pairs they work in tiles of 64 points, and skip two tiles whose bounding boxes rule out
every pair. For a compact profile, the k-d order makes those boxes small, and a tree over them lets
a tile pass over whole branches. That uses the support without a neighbour list, whatever share of
the pairs it covers.
"""

import math

import torch
from torch import Tensor

from ...kernels.profiles import PROFILES
from ..dispatch import backend
from ..pairs import Pairs
from ..search.kd_tree import BoxTree, are_one, box_tree, kd_order, levels_above

_TILE = 64  # Radial::kTile


def run_radial(
    grad: Tensor | None,
    x: Tensor,
    y: Tensor,
    scale: Tensor,
    values: Tensor,
    pairs: Pairs,
    name: str,
) -> Tensor:
    """The sum, or with `grad` its moments."""
    if pairs.offsets is None:
        out = Layout(x, y, scale, pairs, name).run(values.mT, None if grad is None else grad.mT)
        return out.mT.clone(memory_format=torch.contiguous_format)
    (_, m, dimension), (n, rows) = x.shape, values.shape[1:]
    out = x.new_empty(1, m, rows if grad is None else 2 * dimension)
    given = (None if t is None else t.contiguous() for t in (x, y, scale, values, grad))
    sizes = (1, rows, dimension, PROFILES.index(name))
    backend.call("radial", x, pairs.fields(m, n), *given, out, None, BoxTree(), *sizes)
    return out


class Layout:
    """The points of a sum over all pairs, in tiles. An iteration keeps it for all its steps."""

    def __init__(self, x: Tensor, y: Tensor, scale: Tensor, pairs: Pairs, name: str) -> None:
        meshes, self._queries, _ = x.shape
        compact = name == "wendland"
        self._x_order = self._y_order = _order_of(x, scale) if compact else None
        if compact and not are_one(x, y):
            self._y_order = _order_of(y, scale)
        x, y = _tiled(x.mT, self._x_order, "replicate"), _tiled(y.mT, self._y_order, "replicate")
        x_boxed, y_boxed = ([x], [y]) if compact else ([], [])
        if pairs.query_keys is not None and pairs.source_keys is not None:
            own = _tiled(pairs.query_keys.expand(meshes, -1, -1).mT, self._x_order, "replicate")
            other = _tiled(pairs.source_keys.expand(meshes, -1, -1).mT, self._y_order, "replicate")
            x_boxed.append(own.chunk(2, 1)[0])
            y_boxed.append(other.chunk(2, 1)[0])
            pairs = Pairs(own.mT, other.mT)
        self._points = (pairs.fields(x.shape[2], y.shape[2]), x, y, scale.contiguous())
        self._code = PROFILES.index(name)
        # Keys alone rule out about half of the pairs, so a tree would save nothing.
        top = levels_above(y.shape[2] // _TILE) if compact else 0
        self.query_boxes, self.source_boxes = _boxes(x_boxed, top=0), _boxes(y_boxed, top=top)

    def run(self, values: Tensor, grad: Tensor | None = None) -> Tensor:
        """Arguments and result are (meshes, rows, points)."""
        x, rows = self._points[1], values.shape[1]
        meshes, dimension, padded = x.shape
        if grad is None and rows > 4 and backend.name_for(x) == "cuda":  # it takes rows in fours
            values = torch.nn.functional.pad(values, (0, 0, 0, -rows % 4))
        values = _tiled(values, self._y_order, "constant")
        grad = None if grad is None else _tiled(grad, self._x_order, "constant")
        out = x.new_empty(meshes, values.shape[1] if grad is None else 2 * dimension, padded)
        sizes = (meshes, values.shape[1], dimension, self._code)
        boxes = (self.query_boxes.boxes, self.source_boxes)
        backend.call("radial", x, *self._points, values, grad, out, *boxes, *sizes)
        out = out[:, : rows if grad is None else None, : self._queries]
        if self._x_order is None:
            return out
        return out.new_empty(out.shape).scatter_(2, self._x_order.expand_as(out), out)


def _tiled(t: Tensor, order: Tensor | None, padding: str) -> Tensor:
    """(meshes, features, points) in whole tiles, and aligned for the GPU's vector loads."""
    t = t if order is None else t.gather(2, order.expand_as(t))
    count = t.shape[2]
    if count % _TILE == 0 and t.is_contiguous() and t.data_ptr() % 64 == 0:
        return t
    out = t.new_empty(*t.shape[:2], count + -count % _TILE)
    out[..., :count] = t
    out[..., count:] = t[..., -1:] if padding == "replicate" else 0
    return out


def _boxes(parts: list[Tensor], top: int) -> BoxTree:
    if not parts:
        return BoxTree()
    low, high = torch.cat(parts, 1).unflatten(2, (-1, _TILE)).aminmax(dim=3)
    return box_tree(low.mT, high.mT, top)


def _order_of(points: Tensor, scale: Tensor) -> Tensor | None:
    """(meshes, 1, points), if there are several tiles."""
    if points.shape[1] <= _TILE:
        return None
    scaled = (points * scale).nan_to_num(math.inf, math.inf, math.inf)
    return kd_order(scaled, _TILE)[:, None]

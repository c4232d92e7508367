"""A grid's interpolant."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..._common.checks import holds
from ..._common.tiles import cat_tiles
from . import refinement
from .stencils import Axis, apply_local, dense_weights, local_weights

_LONG = 512


def between_grids(u: Tensor, axes: Sequence[Axis], queries: Sequence[Axis]) -> Tensor:
    for place, (axis, query) in enumerate(zip(axes, queries, strict=True), 2):
        u = _along_axis(u.movedim(place, -1), axis, query).movedim(-1, place)
    return u


def _along_axis(u: Tensor, axis: Axis, query: Axis) -> Tensor:
    if (axis.low, axis.high, axis.rule) == (query.low, query.high, query.rule):
        if axis.size == query.size:
            return u
        if axis.rule == "left":
            return refinement.periodic(u, query.size)
    offsets = query.low - axis.low + (query.high - query.low) * query.nodes(u.device)
    x = offsets / (axis.high - axis.low)
    if not axis.is_global:
        return apply_local(u, *local_weights(axis, x))
    if _is_long(axis, x):
        rows = refinement.refined_at(u.reshape(1, -1, axis.size), axis.rule, x[None])
        return rows.view(*u.shape[:-1], query.size)
    return cat_tiles(
        lambda piece: u @ dense_weights(axis, x[piece]).T.to(u.dtype), query.size, axis.size, -1
    )


def _is_long(axis: Axis, x: Tensor) -> bool:
    """Whether to refine the axis for these places. Only a periodic interpolant continues so."""
    if axis.rule not in refinement.RULES or min(axis.size, x.shape[-1]) < _LONG:
        return False
    return axis.rule == "left" or bool(holds((x >= -1e-15) & (x <= 1 + 1e-15)))


def grid_at_points(u: Tensor, axes: Sequence[Axis], points: Tensor) -> Tensor:
    unit = [(points[..., a] - axis.low) / (axis.high - axis.low) for a, axis in enumerate(axes)]
    batch, channels, *shape = u.shape
    if len(axes) == 1 and _is_long(axes[0], unit[0]):
        return refinement.refined_at(u, axes[0].rule, unit[0])

    def contract(piece: slice) -> Tensor:
        *leading, last = [
            dense_weights(axis, x[:, piece]).mT.to(u.dtype)
            for axis, x in zip(axes, unit, strict=True)
        ]
        out = u.reshape(batch, -1, shape[-1]) @ last
        for weights in reversed(leading):
            out = (out.unflatten(1, (-1, weights.shape[1])) * weights[:, None]).sum(2)
        return out

    def gather(piece: slice) -> Tensor:
        index, weight = local_weights(axes[0], unit[0][:, piece])
        for axis, x in zip(axes[1:], unit[1:], strict=True):
            indices, weights = local_weights(axis, x[:, piece])
            index = (index[..., None] * axis.size + indices[..., None, :]).flatten(-2)
            weight = (weight[..., None] * weights[..., None, :]).flatten(-2)
        values = u.flatten(2).gather(2, index.flatten(1)[:, None].expand(batch, channels, -1))
        return (values.unflatten(2, index.shape[1:]) * weight[:, None].to(u.dtype)).sum(-1)

    if any(axis.is_global for axis in axes):
        entries = batch * (channels * math.prod(shape[:-1]) + max(shape))
        return cat_tiles(contract, points.shape[1], entries, 2)
    return cat_tiles(gather, points.shape[1], batch * channels * 4 ** len(axes), 2)

"""A grid's interpolant."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ..._common.checks import holds, holds_without_waiting, is_fixed, is_readable
from ..._common.constants import cached_unless_traced
from ..._common.tiles import cat_tiles
from ...domains import Domain
from ...domains.axes import bounded
from ...domains.axes.rules import cell_count
from ...domains.axes.stencils import Axis, dense_weights, local_places, local_weights
from ...domains.grid import axes_of, unit_grid
from ..spectral.scattered import by_mesh
from . import refinement, torus
from .band import along
from .cell_means import cell_means
from .cubics import cubics

_LONG = 512
_FEWEST_SAMPLED = 1024
_MOST_OUTSIDE = 2  # mean cells beyond the bounds


def grid_interpolated(u: Tensor, grid: Domain, query: Domain, method: str) -> Tensor:
    if query._rules:
        _check_reach(axes_of(grid), axes_of(query))
        if method == "conservative":
            return cell_means(u, grid, query)
        return _between_grids(u, axes_of(grid), axes_of(query), method)
    axes, points = axes_of(grid), query._precise_points(u.device)
    if method == "auto" and set(grid._rules) == {"left"} and torus.pays(grid.shape, query):
        each = zip(points.unbind(2), axes, strict=True)
        return torus.at_points(u, [(x - a.low) / (a.high - a.low) for x, a in each], query)
    return _grid_at_points(u, axes, points, query._presence(), method)


def _check_reach(axes: Sequence[Axis], queries: Sequence[Axis]) -> None:
    for number, (axis, query) in enumerate(zip(axes, queries, strict=True)):
        margin = 0 if query.rule != "midpoint" else (query.high - query.low) / (2 * query.size)
        low, high = _reach(axis)
        if axis.rule != "left" and (query.low + margin < low or query.high - margin > high):
            raise ValueError(_outside(number, axis, f"the bounds ({query.low:g}, {query.high:g})"))


def _between_grids(u: Tensor, axes: Sequence[Axis], queries: Sequence[Axis], method: str) -> Tensor:
    pairs = list(zip(axes, queries, strict=True))
    if method in ("linear", "nearest"):
        at = [_wrapped(axis, _places(axis, query, u.device)) for axis, query in pairs]
        return bounded.on_products(u, [_nodes(axis, u.device) for axis in axes], at, method)
    for place in _cheapest_order(pairs):
        axis, query = pairs[place - 2]
        if axis[:4] == query[:4]:
            continue
        if not axis.is_global:
            u = along(u, place, *_band_of_cubics(axis[:4], query[:4], u.dtype, u.device))
        else:
            u = _along_axis(u.movedim(place, -1), axis, query).movedim(-1, place)
    return u


def _grid_at_points(
    u: Tensor, axes: Sequence[Axis], points: Tensor, present: Tensor | None, method: str
) -> Tensor:
    """Where the points cannot be read without a wait, one far outside gives NaN."""
    unit = []
    for number, (axis, x) in enumerate(zip(axes, points.unbind(2), strict=True)):
        if axis.rule != "left":
            x = _without_far(number, axis, x.contiguous(), present)
        unit.append((x - axis.low) / (axis.high - axis.low))
    if method == "auto":
        return _at_points(u, axes, [_held(*pair) for pair in zip(axes, unit, strict=True)])
    if method == "linear" and (out := _sampled(u, axes, unit)) is not None:
        return out
    unit = [_wrapped(*pair) for pair in zip(axes, unit, strict=True)]
    return bounded.at_points(u, [_nodes(axis, u.device) for axis in axes], unit, method)


def _sampled(u: Tensor, axes: Sequence[Axis], unit: Sequence[Tensor]) -> Tensor | None:
    """By torch's own op, which spreads a NaN. In float64, its rounding keeps the data's bounds."""
    is_even = len(axes) in (2, 3) and not any(axis.is_global for axis in axes)
    if not (is_even and u.is_cpu and u.dtype == torch.float32 and all(map(is_fixed, (u, *unit)))):
        return None
    if unit[0].shape[1] < max(_FEWEST_SAMPLED, u.shape[2:].numel() // 16) or u.numel() == 0:
        return None
    places = [
        (2 * x - 1) * (1 if axis.rule == "midpoint" else 1 - 1 / axis.size)
        for axis, x in zip(axes, unit, strict=True)
    ]
    if not all(t.sum().isfinite() for t in (u, *places)):
        return None
    at = torch.stack(places[::-1], -1).unflatten(1, (*[1] * (len(axes) - 1), -1))
    out = grid_sample(by_mesh(u, unit[0]).double(), at, "bilinear", "border", False)
    return out.to(u.dtype).view(*u.shape[:2], -1)


def _without_far(number: int, axis: Axis, x: Tensor, present: Tensor | None) -> Tensor:
    low, high = _reach(axis)
    if x.is_cpu and is_readable(x) and x.numel() > 0 and low <= x.amin() and x.amax() <= high:
        return x
    is_far = (x < low) | (x > high)
    is_bad = is_far if present is None else is_far & present
    if holds_without_waiting(~is_bad) is False:
        place = x.expand_as(is_bad)[is_bad][0].item()
        raise ValueError(_outside(number, axis, f"a point at {place:g}"))
    return x.masked_fill(is_far if present is None else is_far & present.any(), math.nan)


def _reach(axis: Axis) -> tuple[float, float]:
    margin = _MOST_OUTSIDE * (axis.high - axis.low) / axis.size
    return axis.low - margin, axis.high + margin


def _outside(number: int, axis: Axis, what: str) -> str:
    return (
        f"query has {what} on axis {number}, far outside the domain's bounds ({axis.low:g}, "
        f"{axis.high:g}). Give both in the same units, or leave out or clamp those points."
    )


def _held(axis: Axis, x: Tensor) -> Tensor:
    """A polynomial continues only as far as it cannot amplify much. Its value then stays."""
    if axis.rule == "left":
        return x
    margin = axis.size**-2 if axis.is_global else 0.5 / cell_count(axis.rule, axis.size)
    return x.clamp(-margin, 1 + margin)


def _wrapped(axis: Axis, x: Tensor) -> Tensor:
    return x - x.detach().floor() if axis.rule == "left" else x


def _places(axis: Axis, query: Axis, device: torch.device) -> Tensor:
    """The query's nodes, where the axis runs from 0 to 1."""
    offsets = query.low - axis.low + (query.high - query.low) * query.nodes(device)
    return offsets / (axis.high - axis.low)


def _nodes(axis: Axis, device: torch.device) -> bounded.Line:
    if axis.rule == "left":
        return bounded.periodic_line(axis.size, 0, axis.size, device, edges=False)
    return bounded.line_of(axis.nodes(device), axis.size)


def _cheapest_order(pairs: Sequence[tuple[Axis, Axis]]) -> list[int]:
    """The axes that shrink go first. The last one is the slowest, so it meets the fewest values."""
    grows = [query.size > axis.size for axis, query in pairs]
    places = range(2, 2 + len(pairs))
    return [k for k in places if not grows[k - 2]] + [k for k in places[::-1] if grows[k - 2]]


@cached_unless_traced
def _band_of_cubics(
    given: tuple[str, int, float, float],
    wanted: tuple[str, int, float, float],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    axis, query = (Axis(*own, unit_grid(own[1:2], own[0])) for own in (given, wanted))
    indices, weights = local_weights(axis, _held(axis, _places(axis, query, device)))
    return indices[:, 0].contiguous(), weights.to(dtype)


def _along_axis(u: Tensor, axis: Axis, query: Axis) -> Tensor:
    if axis.rule == query.rule == "left" and (axis.low, axis.high) == (query.low, query.high):
        return refinement.periodic(u, query.size)
    x = _held(axis, _places(axis, query, u.device))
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


def _at_points(u: Tensor, axes: Sequence[Axis], unit: Sequence[Tensor]) -> Tensor:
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

    if any(axis.is_global for axis in axes):
        entries = batch * (channels * math.prod(shape[:-1]) + max(shape))
        return cat_tiles(contract, unit[0].shape[1], entries, 2)
    firsts, places = zip(
        *[local_places(a, x) for a, x in zip(axes, unit, strict=True)], strict=True
    )
    given = torch.stack(firsts, 1), torch.stack([t.to(u.dtype) for t in places], 1)
    return cubics(by_mesh(u, unit[0]), *given, shape, False)

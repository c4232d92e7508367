"""Each domain's interpolant."""

import math

import torch
from torch import Tensor

from . import refinement
from .checks import holds, widened
from .domain import Domain, check_function, check_query
from .fitting.first_format import linear_fit
from .fitting.stencils import Gather, interpolated, plain_gather
from .grid import Grid
from .points import Points
from .stencils import apply_local, global_weights, is_global, local_weights
from .tiles import map_tiles

_LONG = 512


def interpolate(u: Tensor, domain: Domain, query: Domain, gather: Gather = plain_gather) -> Tensor:
    """`fh.resample`, which passes a native `gather`."""
    check_function(u, domain)
    check_query(u, domain, query)
    if query is domain or (isinstance(query, Grid) and query == domain):
        return u
    if u.numel() == 0 and 0 in u.shape[:2]:
        return u.reshape(*u.shape[:2], *query.shape)
    with torch.autocast(u.device.type, enabled=False):
        if isinstance(domain, Grid) and isinstance(query, Grid):
            out = widened(u)
            for axis in range(domain._dimension):
                out = _along_axis(out.movedim(2 + axis, -1), domain, query, axis).movedim(
                    -1, 2 + axis
                )
        elif isinstance(domain, Points):
            given, at = (widened(u), domain), precise_points(query, u.device)
            is_old = domain._has_first_fit
            out = linear_fit(*given, at) if is_old else interpolated(*given, query, at, gather)
        else:
            assert isinstance(domain, Grid)
            out = _at_points(widened(u), domain, precise_points(query, u.device))
    return query._masked(out.reshape(*u.shape[:2], *query.shape)).to(u.dtype).contiguous()


def precise_points(domain: Domain, device: torch.device) -> Tensor:
    """(1 or batch, n, d) in float64."""
    if isinstance(domain, Points):
        return domain._finite_points().double()
    return domain._coordinates(torch.empty(0, dtype=torch.float64, device=device))


def _along_axis(u: Tensor, grid: Grid, query: Grid, axis: int) -> Tensor:
    (low, high), (start, end) = grid.bounds[axis], query.bounds[axis]
    count, wanted = grid.shape[axis], query.shape[axis]
    if (low, high, grid.rule) == (start, end, query.rule):
        if count == wanted:
            return u
        if grid.rule == "left":
            return refinement.periodic(u, wanted)
    x = (start - low + (end - start) * query._axis(axis, u.device)) / (high - low)
    if not is_global(grid):
        return apply_local(u, *local_weights(grid, axis, x))
    if _is_long(grid, axis, x):
        rows = refinement.refined_at(u.reshape(1, -1, count), grid.rule, x[None])
        return rows.view(*u.shape[:-1], wanted)
    pieces = map_tiles(
        lambda piece: u @ global_weights(grid, axis, x[piece]).T.to(u.dtype), wanted, count
    )
    return torch.cat(list(pieces), -1)


def _is_long(grid: Grid, axis: int, x: Tensor) -> bool:
    """Whether to refine the axis for these places. Only a periodic interpolant continues so."""
    if grid.rule not in refinement.RULES or min(grid.shape[axis], x.shape[-1]) < _LONG:
        return False
    return grid.rule == "left" or bool(holds((x >= -1e-15) & (x <= 1 + 1e-15)))


def _at_points(u: Tensor, grid: Grid, points: Tensor) -> Tensor:
    unit = [(points[..., a] - low) / (high - low) for a, (low, high) in enumerate(grid.bounds)]
    batch, channels = u.shape[:2]
    if len(unit) == 1 and _is_long(grid, 0, unit[0]):
        return refinement.refined_at(u, grid.rule, unit[0])

    def contract(piece: slice) -> Tensor:
        out = u.reshape(batch, -1, grid.shape[-1]) @ global_weights(
            grid, len(unit) - 1, unit[-1][:, piece]
        ).mT.to(u.dtype)
        for axis in reversed(range(len(unit) - 1)):
            weights = global_weights(grid, axis, unit[axis][:, piece]).mT.to(u.dtype)
            out = (out.unflatten(1, (-1, grid.shape[axis])) * weights[:, None]).sum(2)
        return out

    def gather(piece: slice) -> Tensor:
        index, weight = local_weights(grid, 0, unit[0][:, piece])
        for axis in range(1, len(unit)):
            indices, weights = local_weights(grid, axis, unit[axis][:, piece])
            index = (index[..., None] * grid.shape[axis] + indices[..., None, :]).flatten(-2)
            weight = (weight[..., None] * weights[..., None, :]).flatten(-2)
        values = u.flatten(2).gather(2, index.flatten(1)[:, None].expand(batch, channels, -1))
        return (values.unflatten(2, index.shape[1:]) * weight[:, None].to(u.dtype)).sum(-1)

    if is_global(grid):
        entries = batch * (channels * math.prod(grid.shape[:-1]) + max(grid.shape))
        return torch.cat(list(map_tiles(contract, points.shape[1], entries)), 2)
    return torch.cat(list(map_tiles(gather, points.shape[1], batch * channels * 4 ** len(unit))), 2)

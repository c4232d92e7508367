"""Moving functions from one domain to another."""

import math

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .checks import holds, widened
from .domain import Domain, check_function, check_query
from .grid import Grid
from .local_fit import local_fit
from .points import Points
from .stencils import apply_local, global_weights, is_global, local_weights
from .tiles import map_tiles


def resample(u: Tensor, domain: Domain, query: Domain) -> Tensor:
    """Interpolates (batch, channels, *domain.shape) to (batch, channels, *query.shape).

    The interpolant follows the domain: trigonometric on a left grid, the global polynomial on Gauss
    and Clenshaw-Curtis nodes, piecewise cubic on the other grids, and a local linear fit on
    `Points`. Beyond the domain it continues, periodically on a left grid. Nothing is filtered on
    the way to a coarser domain. The result is 0 at absent query points.

    >>> coarse, fine = fh.Grid(3, rule="gauss"), fh.Grid(3, rule="trapezoid")
    >>> fh.resample(coarse.points.T[None] ** 2 + 1, coarse, fine)
    tensor([[[1.0000, 1.2500, 2.0000]]], dtype=torch.float64)
    """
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
        else:
            out = _at_points(widened(u), domain, precise_points(query, u.device))
    return query._masked(out.reshape(*u.shape[:2], *query.shape)).to(u.dtype).contiguous()


def moved(u: Tensor, domain: Domain, query: Domain) -> Tensor:
    """`resample` with 0 at absent points, and without the fit if both have the same `Points`."""
    check_function(u, domain)
    check_query(u, domain, query)
    same = (
        isinstance(domain, Points)
        and isinstance(query, Points)
        and domain.shape == query.shape
        and not (domain.points.requires_grad or query.points.requires_grad)
        and forward_ad._current_level < 0  # or the points may have a tangent
        and holds((domain.points == query.points).all(-1) & domain._present() | ~query._present())
    )
    return query._masked(u) if same or query is domain else resample(u, domain, query)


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
            return _periodic(u, wanted)
    x = (start - low + (end - start) * query._axis(axis, u.device)) / (high - low)
    if not is_global(grid):
        return apply_local(u, *local_weights(grid, axis, x))
    pieces = map_tiles(
        lambda piece: u @ global_weights(grid, axis, x[piece]).T.to(u.dtype), wanted, count
    )
    return torch.cat(list(pieces), -1)


def _periodic(u: Tensor, wanted: int) -> Tensor:
    """Through the FFT, to the first multiple of `wanted` nodes that loses no mode."""
    count = u.shape[-1]
    if count % wanted == 0:
        return u[..., :: count // wanted]
    step = count // wanted + 1
    spectrum = torch.fft.rfft(u, norm="forward")
    if count % 2 == 0:  # the Nyquist mode becomes a pair of modes
        spectrum = torch.cat([spectrum[..., :-1], spectrum[..., -1:] / 2], -1)
    return torch.fft.irfft(spectrum, wanted * step, norm="forward")[..., ::step]


def _at_points(u: Tensor, domain: Domain, points: Tensor) -> Tensor:
    if not isinstance(domain, Grid):
        assert isinstance(domain, Points)
        return local_fit(u, domain, points, 0)[:, :, 0]
    grid = domain
    unit = [(points[..., a] - low) / (high - low) for a, (low, high) in enumerate(grid.bounds)]
    batch, channels = u.shape[:2]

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

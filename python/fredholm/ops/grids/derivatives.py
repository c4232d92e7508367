"""Partial derivatives on grids."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._common.constants import cached_unless_traced
from ..._common.tiles import cat_tiles
from ...domains import Domain
from ...domains.axes.stencils import Axis, barycentric_weights, local_weights
from ...domains.domain import Sums
from ...domains.grid import axes_of, unit_grid
from .band import along

_LONG = 512


def grid_derivatives(u: Tensor, grid: Domain, sums: Sums) -> Tensor:
    """Those sums of partial derivatives, as (batch, channels, sums, n)."""
    axes = axes_of(grid)
    totals = [_sum(u, axes, exponents).flatten(2) for exponents in sums]
    return totals[0][:, :, None] if len(totals) == 1 else torch.stack(totals, 2)


def _is_ordinary(length: float) -> bool:
    """Whether it may join the weights. Any other could overflow there."""
    return 1e-6 < length < 1e6


def _sum(u: Tensor, axes: Sequence[Axis], exponents: Sequence[tuple[int, ...]]) -> Tensor:
    lengths = tuple([axis.high - axis.low for axis in axes])
    is_periodic = all([a.rule == "left" and _is_ordinary(a.high - a.low) for a in axes])
    if is_periodic and len(exponents) > 1 and all([sum(e) == max(e) == 2 for e in exponents]):
        shape, dims = tuple([axis.size for axis in axes]), list(range(2, u.dim()))
        symbol = _symbol(shape, lengths, tuple([e.index(2) for e in exponents]), u.dtype, u.device)
        waves = torch.view_as_real(torch.fft.rfftn(u, dim=dims)) * symbol
        return torch.fft.irfftn(torch.view_as_complex(waves), shape, dim=dims)
    terms = [_derivative(u, axes, e) for e in exponents]
    return sum(terms[1:], terms[0])


@cached_unless_traced
def _symbol(
    shape: tuple[int, ...],
    lengths: tuple[float, ...],
    numbers: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Of the sum of the second derivatives along those axes, for both parts of `rfftn`."""
    total = torch.zeros(*shape[:-1], shape[-1] // 2 + 1, 2, dtype=dtype, device=device)
    for axis in numbers:
        k = torch.arange(total.shape[axis], dtype=dtype, device=device)
        k = k.minimum(shape[axis] - k) * (2 * math.pi / lengths[axis])
        total = total - k.square().view(-1, *[1] * (len(shape) - axis))
    return total


def _derivative(u: Tensor, axes: Sequence[Axis], exponents: tuple[int, ...]) -> Tensor:
    for place, (axis, order) in enumerate(zip(axes, exponents, strict=True), 2):
        if order == 0:
            continue
        if axis.rule != "left" and axis.size <= order:
            raise ValueError(
                f"domain has shape {tuple(u.shape[2:])}, but a derivative of order {order} needs "
                f"more than {order} nodes on every axis. Refine the grid or lower the order."
            )
        length = (axis.high - axis.low) ** order
        inner = length if _is_ordinary(length) else 1.0
        if axis.rule == "left":
            u = _periodic(u, place, order, inner)
        elif axis.is_global:
            u, inner = _polynomial(u.movedim(place, -1), axis, order).movedim(-1, place), 1.0
        else:
            u = along(
                u, place, *_differences(axis.rule, axis.size, order, inner, u.dtype, u.device)
            )
        u = u if inner == length else u / length
    return u


@cached_unless_traced
def _differences(
    rule: str, size: int, order: int, length: float, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    axis = Axis(rule, size, 0, 1, unit_grid((size,), rule))
    indices, weights = local_weights(axis, axis.nodes(device), order + 4, order)
    return indices[:, 0].contiguous(), (weights / length).to(dtype)


def _periodic(u: Tensor, place: int, order: int, length: float) -> Tensor:
    count = u.shape[place]
    factors = _factors(count, order, length, u.dtype, u.device)
    return torch.fft.irfft(torch.fft.rfft(u.movedim(place, -1)) * factors, count).movedim(-1, place)


@cached_unless_traced
def _factors(
    count: int, order: int, length: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    frequency = torch.arange(count // 2 + 1, dtype=dtype, device=device)
    if order % 2 == 1:  # odd derivatives of the Nyquist cosine vanish at the nodes
        frequency = torch.where(2 * frequency == count, 0, frequency)
    return (2 * math.pi * frequency) ** order * (1j**order / length)


def _polynomial(u: Tensor, axis: Axis, order: int) -> Tensor:
    for _ in range(order):
        if axis.rule == "clenshaw_curtis" and axis.size > _LONG:
            u = _chebyshev_slope(u)
        else:
            u = _polynomial_slope(u, axis.nodes(u.device), barycentric_weights(axis, u.device))
    return u


def _polynomial_slope(u: Tensor, nodes: Tensor, weights: Tensor) -> Tensor:
    def rows(piece: slice) -> Tensor:
        matrix = (nodes[piece, None] - nodes).reciprocal_().mul_(weights).div_(weights[piece, None])
        diagonal = matrix.diagonal(piece.start or 0).zero_()
        diagonal.sub_(matrix.sum(1))
        return u @ matrix.T.to(u.dtype)

    return cat_tiles(rows, len(nodes), len(nodes), -1)


def _chebyshev_slope(u: Tensor) -> Tensor:
    """In n log n. The polynomial is a sum of cosines of the angle t, where x is (1 - cos t) / 2."""
    n = u.shape[-1] - 1
    k = torch.arange(n + 1, dtype=torch.float64, device=u.device)
    even = torch.cat([u, u[..., 1:-1].flip(-1)], -1).double()
    cosines = torch.fft.rfft(even - even[..., :1]).real
    inner = torch.fft.irfft(cosines * (1j * k))[..., 1:n] / (k[1:n] * (math.pi / n)).sin()
    bends = cosines * k * k / torch.where(k == n, 2 * n, n)  # at the ends, by l'Hôpital's rule
    ends = -bends.sum(-1, keepdim=True), (bends * (1 - 2 * (k % 2))).sum(-1, keepdim=True)
    return (2 * torch.cat([ends[0], inner, ends[1]], -1)).to(u.dtype)

"""Partial derivatives on grids."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._common.tiles import cat_tiles
from .stencils import Axis, apply_local, barycentric_weights, local_weights

_LONG = 512


def grid_derivative(u: Tensor, axes: Sequence[Axis], exponents: tuple[int, ...]) -> Tensor:
    for place, (axis, order) in enumerate(zip(axes, exponents, strict=True), 2):
        if order == 0:
            continue
        if axis.rule != "left" and axis.size <= order:
            raise ValueError(
                f"domain has shape {tuple(u.shape[2:])}, but a derivative of order {order} needs "
                f"more than {order} nodes on every axis. Refine the grid or lower the order."
            )
        u = _along_axis(u.movedim(place, -1), axis, order).movedim(-1, place)
        u = u / (axis.high - axis.low) ** order
    return u


def _along_axis(u: Tensor, axis: Axis, order: int) -> Tensor:
    count, nodes = axis.size, axis.nodes(u.device)
    if axis.rule == "left":
        frequency = torch.arange(count // 2 + 1, dtype=u.dtype, device=u.device)
        if order % 2 == 1:  # odd derivatives of the Nyquist cosine vanish at the nodes
            frequency = torch.where(2 * frequency == count, 0, frequency)
        return torch.fft.irfft(
            torch.fft.rfft(u) * ((2 * math.pi * frequency) ** order * 1j**order), count
        )
    if not axis.is_global:
        return apply_local(u, *local_weights(axis, nodes, order + 4, order))
    for _ in range(order):
        if axis.rule == "clenshaw_curtis" and count > _LONG:
            u = _chebyshev_slope(u)
        else:
            u = _polynomial_slope(u, nodes, barycentric_weights(axis, u.device))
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

"""Partial derivatives on grids."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._common.tiles import map_tiles
from .stencils import Axis, apply_local, barycentric_weights, local_weights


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
        u = _polynomial_slope(u, nodes, barycentric_weights(axis, u.device))
    return u


def _polynomial_slope(u: Tensor, nodes: Tensor, weights: Tensor) -> Tensor:
    def rows(piece: slice) -> Tensor:
        offsets = nodes[piece, None] - nodes
        matrix = weights / weights[piece, None] / torch.where(offsets == 0, math.inf, offsets)
        return u @ torch.where(offsets == 0, -matrix.sum(1, keepdim=True), matrix).T.to(u.dtype)

    return torch.cat(list(map_tiles(rows, len(nodes), len(nodes))), -1)

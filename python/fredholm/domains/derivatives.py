"""Partial derivatives on grids."""

import math

import torch
from torch import Tensor

from .grid import Grid
from .rules import POLYNOMIAL_RULES
from .stencils import apply_local, barycentric_weights, local_weights
from .tiles import map_tiles


def grid_derivative(u: Tensor, grid: Grid, exponents: tuple[int, ...]) -> Tensor:
    for axis, order in enumerate(exponents):
        if order == 0:
            continue
        if grid.rule != "left" and grid.shape[axis] <= order:
            raise ValueError(
                f"domain has shape {grid.shape}, but a derivative of order {order} needs more than "
                f"{order} nodes on every axis. Refine the grid or lower the order."
            )
        low, high = grid.bounds[axis]
        u = _along_axis(u.movedim(2 + axis, -1), grid, axis, order).movedim(-1, 2 + axis)
        u = u / (high - low) ** order
    return u


def _along_axis(u: Tensor, grid: Grid, axis: int, order: int) -> Tensor:
    count = grid.shape[axis]
    nodes = grid._axis(axis, u.device)
    if grid.rule == "left":
        frequency = torch.arange(count // 2 + 1, dtype=u.dtype, device=u.device)
        if order % 2 == 1:  # odd derivatives of the Nyquist cosine vanish at the nodes
            frequency = torch.where(2 * frequency == count, 0, frequency)
        return torch.fft.irfft(
            torch.fft.rfft(u) * ((2 * math.pi * frequency) ** order * 1j**order), count
        )
    if grid.rule not in POLYNOMIAL_RULES:
        return apply_local(u, *local_weights(grid, axis, nodes, order + 4, order))
    for _ in range(order):
        u = _polynomial_slope(u, nodes, barycentric_weights(grid, axis, u.device))
    return u


def _polynomial_slope(u: Tensor, nodes: Tensor, weights: Tensor) -> Tensor:
    def rows(piece: slice) -> Tensor:
        offsets = nodes[piece, None] - nodes
        matrix = weights / weights[piece, None] / torch.where(offsets == 0, math.inf, offsets)
        return u @ torch.where(offsets == 0, -matrix.sum(1, keepdim=True), matrix).T.to(u.dtype)

    return torch.cat(list(map_tiles(rows, len(nodes), len(nodes))), -1)

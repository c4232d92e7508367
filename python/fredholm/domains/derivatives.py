"""Partial derivatives of sampled functions, for the Sobolev and Hölder norms."""

import math

import torch
from torch import Tensor

from .domain import Domain
from .grid import Grid
from .local_fit import local_fit, multi_indices
from .points import Points
from .rules import POLYNOMIAL_RULES
from .stencils import apply_local, barycentric_weights, local_weights
from .tiles import map_tiles


def derivatives(u: Tensor, domain: Domain, order: int) -> Tensor:
    """All derivatives up to `order`, as (batch, channels, terms, n) in `multi_indices` order."""
    if order == 0:
        return u.flatten(2)[:, :, None]
    if isinstance(domain, Points):
        return local_fit(u, domain, domain._finite_points(), order)
    assert isinstance(domain, Grid)
    if domain.rule != "left" and min(domain.shape) <= order:
        raise ValueError(
            f"domain has shape {domain.shape}, but a derivative of order {order} needs more than "
            f"{order} nodes on every axis. Refine the grid or lower the order of the norm."
        )
    terms = []
    for exponents in multi_indices(domain._dimension, order):
        term = u
        for axis, times in enumerate(exponents):
            if times > 0:
                low, high = domain.bounds[axis]
                term = _along_axis(term.movedim(2 + axis, -1), domain, axis, times)
                term = term.movedim(-1, 2 + axis) / (high - low) ** times
        terms.append(term.flatten(2))
    return torch.stack(terms, 2)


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

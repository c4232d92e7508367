"""Each rule's interpolant along one axis of a grid, as weights on the nodes.

The interpolant is trigonometric on the periodic grid, the global polynomial on Gauss and
Clenshaw-Curtis nodes, and the cubic through the nearest four nodes on the other rules.
"""

import math

import torch
from torch import Tensor

from .grid import Grid
from .rules import POLYNOMIAL_RULES, cell_count


def is_global(grid: Grid) -> bool:
    """Whether the interpolant reads every node of an axis."""
    return grid.rule == "left" or grid.rule in POLYNOMIAL_RULES


def barycentric_weights(grid: Grid, axis: int, device: torch.device) -> Tensor:
    nodes = grid._axis(axis, device)
    index = torch.arange(len(nodes), device=device)
    if grid.rule == "gauss":
        size = (nodes * (1 - nodes) * grid._axis(axis, device, "weights")).sqrt()
    else:
        size = torch.where((index == 0) | (index == len(nodes) - 1), 0.5, torch.ones_like(nodes))
    return size * (1 - 2 * (index % 2))


def global_weights(grid: Grid, axis: int, x: Tensor) -> Tensor:
    """The weight of every node at `x` in the unit interval: (*x.shape, nodes), in float64."""
    count = grid.shape[axis]
    if grid.rule == "left":
        return _dirichlet_weights(x, count)
    offsets = x[..., None] - grid._axis(axis, x.device)
    # The barycentric formula times the offset from the nearest node, which removes its pole.
    nearest = offsets.abs().argmin(-1, keepdim=True)
    is_nearest = torch.arange(count, device=x.device) == nearest
    ratios = offsets.gather(-1, nearest) / torch.where(is_nearest, 1, offsets)
    terms = barycentric_weights(grid, axis, x.device) * torch.where(is_nearest, 1, ratios)
    return terms / terms.sum(-1, keepdim=True)


def _dirichlet_weights(x: Tensor, count: int) -> Tensor:
    """As a sum of waves. The closed form is 0 / 0 at a node, and its derivatives cancel nearby."""
    if x.numel() == 0:  # which the FFT refuses
        return x[..., None].expand(*x.shape, count)
    cycles = torch.arange(count // 2 + 1, device=x.device)
    turns = x[..., None] * cycles
    phase = -2 * math.pi * (turns - turns.detach().round())
    # The Nyquist mode is a cosine.
    return torch.fft.irfft(torch.complex(phase.cos(), phase.sin() * (2 * cycles != count)), count)


def local_weights(
    grid: Grid, axis: int, x: Tensor, width: int = 4, order: int = 0
) -> tuple[Tensor, Tensor]:
    """The indices and weights, (*x.shape, width), of derivative `order` of the local polynomial."""
    count = grid.shape[axis]
    cells = cell_count(grid.rule, count)
    width = min(width, count)
    position = x * cells - (0.5 if grid.rule == "midpoint" else 0.0)
    first = (position.detach().nan_to_num() + 1 - width / 2).floor().clamp(0, count - width)
    t = position - first
    weights = []
    for node in range(width):
        taylor = [torch.ones_like(t)] + [torch.zeros_like(t)] * order  # of a Lagrange polynomial
        for other in range(width):
            if other != node:
                lower = [torch.zeros_like(t), *taylor[:-1]]
                taylor = [
                    (a * (t - other) + b) / (node - other)
                    for a, b in zip(taylor, lower, strict=True)
                ]
        weights.append(taylor[order] * (math.factorial(order) * float(cells) ** order))
    return first.long()[..., None] + torch.arange(width, device=x.device), torch.stack(weights, -1)


def apply_local(u: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Applies (q, width) stencils along the last axis."""
    pairs = zip(indices.unbind(-1), weights.to(u.dtype).unbind(-1), strict=True)
    terms = [u.index_select(-1, index) * weight for index, weight in pairs]
    return sum(terms[1:], terms[0])

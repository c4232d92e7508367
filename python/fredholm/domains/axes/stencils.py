"""Each rule's interpolant along one axis of a grid, as weights on the nodes.

The interpolant is trigonometric on the periodic grid, the global polynomial on Gauss and
Clenshaw-Curtis nodes, and the cubic through the nearest four nodes on the other rules.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..domain import Domain
from .rules import POLYNOMIAL_RULES, cell_count


class Axis(NamedTuple):
    rule: str
    size: int
    low: float
    high: float
    unit: Domain  # the same rule on [0, 1]

    @property
    def is_global(self) -> bool:
        """Whether the interpolant reads every node."""
        return self.rule == "left" or self.rule in POLYNOMIAL_RULES

    def nodes(self, device: torch.device) -> Tensor:
        """On [0, 1], in float64."""
        return self.unit._precise_points(device).flatten()


def barycentric_weights(axis: Axis, device: torch.device) -> Tensor:
    nodes = axis.nodes(device)
    index = torch.arange(len(nodes), device=device)
    if axis.rule == "gauss":
        size = (nodes * (1 - nodes) * axis.unit._measure(nodes).flatten()).sqrt()
    else:
        size = torch.where((index == 0) | (index == len(nodes) - 1), 0.5, torch.ones_like(nodes))
    return size * (1 - 2 * (index % 2))


def dense_weights(axis: Axis, x: Tensor) -> Tensor:
    """The weight of every node at `x` in the unit interval: (*x.shape, nodes), in float64."""
    if axis.rule == "left":
        return periodic_weights(x, axis.size)
    if not axis.is_global:
        return x.new_zeros(*x.shape, axis.size).scatter(-1, *local_weights(axis, x))
    offsets = x[..., None] - axis.nodes(x.device)
    # The barycentric formula times the offset from the nearest node, which removes its pole.
    nearest = offsets.abs().argmin(-1, keepdim=True)
    is_nearest = torch.arange(axis.size, device=x.device) == nearest
    ratios = offsets.gather(-1, nearest) / torch.where(is_nearest, 1, offsets)
    terms = barycentric_weights(axis, x.device) * torch.where(is_nearest, 1, ratios)
    return terms / terms.sum(-1, keepdim=True)


def periodic_weights(x: Tensor, count: int) -> Tensor:
    """As a sum of waves. The closed form is 0 / 0 at a node, and its derivatives cancel nearby."""
    if x.numel() == 0:  # which the FFT refuses
        return x[..., None].expand(*x.shape, count)
    cycles = torch.arange(count // 2 + 1, device=x.device)
    turns = x[..., None] * cycles
    phase = -2 * math.pi * (turns - turns.detach().round())
    # The Nyquist mode is a cosine.
    return torch.fft.irfft(torch.complex(phase.cos(), phase.sin() * (2 * cycles != count)), count)


def local_places(axis: Axis, x: Tensor, width: int = 4) -> tuple[Tensor, Tensor]:
    """The first node of the local polynomial, and the distance from it in steps."""
    position = x * cell_count(axis.rule, axis.size) - (0.5 if axis.rule == "midpoint" else 0.0)
    first = (position.detach().nan_to_num() + (1 - width / 2)).floor()
    first = first.clamp(0, max(0, axis.size - width))
    return first.long(), position - first


def local_weights(axis: Axis, x: Tensor, width: int = 4, order: int = 0) -> tuple[Tensor, Tensor]:
    """The indices and weights, (*x.shape, width), of derivative `order` of the local polynomial."""
    (first, t), width = local_places(axis, x, width), min(width, axis.size)
    weights = lagrange_weights(t, width, order) * float(cell_count(axis.rule, axis.size)) ** order
    return first[..., None] + torch.arange(width, device=x.device), weights


def lagrange_weights(t: Tensor, width: int, order: int = 0) -> Tensor:
    """Of the nodes 0, 1, ..., on a new last axis."""
    weights = []
    for node in range(width):
        taylor = [torch.ones_like(t)] + [torch.zeros_like(t)] * order
        for other in range(width):
            if other != node:
                lower = [torch.zeros_like(t), *taylor[:-1]]
                taylor = [
                    (a * (t - other) + b) / (node - other)
                    for a, b in zip(taylor, lower, strict=True)
                ]
        weights.append(taylor[order] * math.factorial(order))
    return torch.stack(weights, -1)

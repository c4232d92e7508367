"""The keys and weights of Volterra integrals. `Pairs` says what keys mean."""

import torch
from torch import Tensor

from ...domains import Domain, Grid
from .sides import centred, count_samples


def causal_keys(
    causal: bool | str, domain: Domain, x: Tensor, y: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The keys of the queries x and of the sources y, and the weights that go with them."""
    if causal is True and isinstance(domain, Grid):
        own, other, widths = _on_cells(domain, x, y)
        own, other, weights = (t.to(weights.dtype) for t in (own, other, widths))
    else:
        x, y = centred(x.detach(), y.detach(), weights.dtype)
        own = torch.cat([x, torch.full_like(x, 0.5 if causal is True else 0.0)], -1)
        other = torch.cat([y, torch.ones_like(y)], -1)
    meshes = count_samples(own, other)
    return own.expand(meshes, -1, -1), other.expand(meshes, -1, -1), weights


def _on_cells(grid: Grid, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each node stands for the cell between the midpoints to its neighbours, and the last node not
    after x for all from its cell's start up to x. Up to a node, that is the trapezoidal rule.
    """
    own_keys, shares, other_keys = [], [], []
    weights = torch.ones_like(y[..., 0])
    step = y.shape[1]
    for axis, (low, high) in enumerate(grid.bounds):
        step = step // grid.shape[axis]
        nodes = y[0, : step * grid.shape[axis] : step, axis].contiguous()
        middles = (nodes[1:] + nodes[:-1]) / 2
        ends = torch.cat([nodes.new_ones(1) * low, middles, nodes.new_ones(1) * high])
        widths = ends.diff()
        position = x[..., axis].to(y.dtype).clamp(max=high).contiguous()
        last = torch.searchsorted(nodes, position.detach(), right=True) - 1
        index = torch.arange(y.shape[1], device=y.device)[None] // step % grid.shape[axis]
        own_keys.append(last.to(y.dtype))
        shares.append((position - ends[last]) / widths[last])
        other_keys.append(index.to(y.dtype))
        weights = weights * widths[index]
    other = torch.stack(other_keys, -1)
    return (
        torch.stack(own_keys + shares, -1),
        torch.cat([other, torch.ones_like(other)], -1),
        weights[..., None],
    )

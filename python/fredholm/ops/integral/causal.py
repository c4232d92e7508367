"""The keys, weights and order of Volterra integrals. `Pairs` says what keys mean."""

import torch
from torch import Tensor

from ..._common.constants import cached_constants
from ...domains import Domain
from ..dispatch.torch_state import is_eager
from ..pairs import Pairs
from .sides import Side, count_samples


def causal_keys(
    causal: bool | str, domain: Domain, x: Tensor, sources: Side, volume: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The keys of the queries x and of the sources, and the matching weights over `volume`."""
    y, weights = sources.points, sources.weights
    if causal is True and domain._rules and x is y and volume is None and is_eager():
        return _on_own_cells(domain, weights.dtype, y.device)
    if causal == "strict" and domain._rules and x is y and is_eager():
        return *_by_own_order(domain, weights.dtype, y.device), weights
    if causal is True and domain._rules:
        own, other, widths = _on_cells(domain, x, y)
        widths = widths if volume is None else widths / volume
        own, other, weights = (t.to(weights.dtype) for t in (own, other, widths))
    else:
        own, other = _by_order(x, y, weights.dtype, 0.5 if causal is True else 0.0)
    meshes = count_samples(own, other)
    return own.expand(meshes, -1, -1), other.expand(meshes, -1, -1), weights


def _by_order(x: Tensor, y: Tensor, dtype: torch.dtype, tie: float) -> tuple[Tensor, Tensor]:
    x, y = _in_same_order(x.detach(), y.detach(), dtype)
    return torch.cat([x, torch.full_like(x, tie)], -1), torch.cat([y, torch.ones_like(y)], -1)


@cached_constants
def _by_own_order(grid: Domain, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    nodes = grid._own_points(device)
    return _by_order(nodes, nodes, dtype, 0.0)


def _in_same_order(x: Tensor, y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Numbers of `dtype` that compare as x and y do. Rounding would tie close points."""
    if dtype == torch.float64 or torch.float64 not in (x.dtype, y.dtype):
        return x.to(dtype), y.to(dtype)
    meshes = count_samples(x, y)
    ordered = y.double().expand(meshes, -1, -1).mT.contiguous().sort().values

    def ranks(t: Tensor) -> Tensor:
        t = t.double().expand(meshes, -1, -1).mT.contiguous()
        rank = torch.searchsorted(ordered, t) + torch.searchsorted(ordered, t, right=True)
        # The float32 numbers from 1 upwards, in turn. Whole numbers would run out at 2**24.
        return (torch.exp2((rank >> 23).to(dtype)) * (1 + (rank % 2**23).to(dtype) / 2**23)).mT

    return ranks(x), ranks(y)


@cached_constants
def _on_own_cells(
    grid: Domain, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    nodes = grid._own_points(device)
    own, other, widths = (t.to(dtype) for t in _on_cells(grid, nodes, nodes))
    return own, other, widths


def _on_cells(grid: Domain, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each node stands for the cell between the midpoints to its neighbours, and the last node not
    after x for all from its cell's start up to x. Up to a node, that is the trapezoidal rule.
    """
    own_keys, shares, other_keys = [], [], []
    weights = torch.ones_like(y[..., 0])
    step = y.shape[1]
    for axis, (low, high) in enumerate(grid.bounds or ()):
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


class CausalOrder:
    """An order of each mesh's points in which none depends on a later one, except on its own
    duplicates. Absent points come last.
    """

    def __init__(self, keys: Pairs, sources: Side) -> None:
        assert keys.source_keys is not None
        ranks, present = keys.source_keys.detach().chunk(2, 2)[0], sources.anywhere
        ranks = ranks if present is None else ranks.where(present, torch.inf)
        self.indices = torch.arange(ranks.shape[1], device=ranks.device).expand(len(ranks), -1)
        for axis in ranks.unbind(2)[::-1]:
            self.indices = self.indices.gather(1, axis.gather(1, self.indices).argsort(stable=True))
        ranks = ranks.take_along_dim(self.indices[..., None], 1)
        # Whether the next point is a duplicate. Among absent ones, inf - inf is not 0.
        self._tied = [*(ranks.diff(dim=1) == 0).all(2).any(0).tolist(), False]

    def sort(self, u: Tensor) -> Tensor:
        return u.take_along_dim(self.indices[:, None], 2)

    def unsort(self, u: Tensor) -> Tensor:
        return u.take_along_dim(self.indices.argsort()[:, None], 2)

    def block(self, first: int, size: int) -> slice:
        """About `size` places, without parting duplicates."""
        return slice(first, self._tied.index(False, min(first + size, len(self._tied)) - 1) + 1)

"""Whether the queries and the sources lie at equal steps on every axis, as on most grids."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._common.checks import is_fixed
from ...domains.axes.rules import cell_count
from .geometry import Geometry

_ROUNDINGS = 2  # of the largest coordinate, by which a point may miss its node
_OF_STEP = 2.0**-10  # but no more than this
_MOST_NODES = 16  # for each point
_SAMPLE = 512


class Nodes(NamedTuple):
    shape: tuple[int, ...]
    places: Tensor | None = None  # each point's node, unless they are all nodes in their order

    def spread(self, values: Tensor) -> Tensor:
        """From (..., points) to (..., *shape)."""
        if self.places is not None:
            zeros = values.new_zeros(*values.shape[:-1], math.prod(self.shape))
            values = zeros.index_add(-1, self.places, values)
        return values.unflatten(-1, self.shape)

    def gathered(self, values: Tensor) -> Tensor:
        values = values.flatten(-len(self.shape))
        return values if self.places is None else values.index_select(-1, self.places)


class Lattice(NamedTuple):
    steps: tuple[float, ...]
    shifts: tuple[float, ...]  # from the sources' first node to the queries', in steps
    queries: Nodes
    sources: Nodes


def lattice_of(geometry: Geometry) -> Lattice | None:
    x, y, grid = geometry.queries.points, geometry.sources.points, geometry.grid
    if grid is not None and grid.bounds is not None:
        axes = zip(grid.bounds, grid._rules, grid.shape, strict=True)
        steps = tuple((high - low) / cell_count(rule, n) for (low, high), rule, n in axes)
        return Lattice(steps, (0.0,) * len(steps), Nodes(grid.shape), Nodes(grid.shape))
    if not all(len(t) == 1 and t.is_cpu and is_fixed(t) for t in (x, y)):  # a card would wait
        return None
    sides = [t[0].detach().numpy().T for t in ([y] if x is y else [x, y])]
    most = _MOST_NODES * (x.shape[1] + y.shape[1])
    samples = [own[:: max(1, len(own) // _SAMPLE)] for own in sides[-1]]
    if not math.prod(_count_steps(np.unique(own)) for own in samples) <= most:
        return None
    found = [_axis(own, most) for own in zip(*sides, strict=True)]
    if not (axes_found := [one for one in found if one is not None]) or None in found:
        return None
    steps, shifts, numbers = zip(*axes_found, strict=True)
    nodes = []
    for own in zip(*numbers, strict=True):
        if math.prod(shape := tuple(int(t.max()) + 1 for t in own)) > most:
            return None
        nodes.append(Nodes(shape, torch.from_numpy(np.ravel_multi_index(own, shape))))
    return Lattice(steps, shifts, nodes[0], nodes[-1])


def _count_steps(levels: NDArray[np.floating]) -> float:
    return 1 + float(np.ptp(levels)) / float(np.diff(levels).min(initial=np.inf))


def _axis(
    sides: tuple[NDArray[np.floating], ...], most: int
) -> tuple[float, float, tuple[NDArray[np.int64], ...]] | None:
    """The step, the shift, and the number of each point's node on both sides."""
    levels = [np.unique(own).astype(float) for own in sides]
    least = min(np.diff(own).min(initial=np.inf) for own in levels)
    widest = max(levels, key=np.ptp)
    if not np.ptp(widest) <= most * least:
        return None
    step = float(np.ptp(widest) / np.rint(np.diff(widest) / least).sum()) if least < np.inf else 1.0
    rounding = max(np.finfo(own.dtype).eps * np.abs(own).max() for own in sides) / step
    doubt = min(_ROUNDINGS * rounding, _OF_STEP)
    if any(np.abs((t := (own - own[0]) / step) - np.rint(t)).max() > doubt for own in levels):
        return None
    shift = float(levels[0][0] - levels[-1][0]) / step
    numbers = [
        np.rint((t - own[:1]) / step).astype(np.int64) for t, own in zip(sides, levels, strict=True)
    ]
    return step, round(shift) if abs(shift - round(shift)) <= doubt else shift, tuple(numbers)

"""Conservative resampling: the mean over each cell of the query, axis by axis.

It computes in float64, so that rounding keeps the data's bounds.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.constants import cached_constants
from ...domains import Domain, Sphere
from ...domains.axes import bounded
from ...domains.axes.stencils import Axis
from ...domains.grid import axes_of
from .band import along


class _Band(NamedTuple):
    firsts: Tensor
    weights: Tensor
    repeated: int  # cells from the start of a periodic axis, which it reads again beyond the end


def cell_means(u: Tensor, domain: Domain, query: Domain) -> Tensor:
    """Between grids, or between open spheres."""
    out = u.double()
    for axis in sorted(range(len(domain.shape)), key=lambda k: query.shape[k] > domain.shape[k]):
        place, count = 2 + axis, query.shape[axis]
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # where no width can be read
            sources, targets, shares = _overlaps(domain, query, axis, u.device)
            terms = out.index_select(place, sources) * shares.view(-1, *[1] * (u.dim() - place - 1))
            sums = terms.new_zeros(*out.shape[:place], count + 1, *out.shape[place + 1 :])
            out = sums.index_add(place, targets, terms).narrow(place, 0, count)
            continue
        firsts, weights, repeated = _band(domain, query, axis, u.device)
        out = torch.cat([out, out.narrow(place, 0, repeated)], place) if repeated else out
        out = along(out, place, firsts, weights)
    return out


def _overlaps(domain: Domain, query: Domain, axis: int, device: torch.device) -> tuple[Tensor, ...]:
    if isinstance(domain, Sphere) and isinstance(query, Sphere):
        lines = domain._cells_beside(query, axis, device)
    else:
        lines = _cells_of_axes(axes_of(domain)[axis], axes_of(query)[axis], device)
    return bounded.overlaps(*lines, query.shape[axis])


def _cells_of_axes(
    axis: Axis, query: Axis, device: torch.device
) -> tuple[bounded.Line, bounded.Line]:
    """A node's cell is as long as its weight, so that `fh.integrate` gives the same on both."""

    def edges(own: Axis, low: float, high: float) -> bounded.Line:
        if own.rule == "left":
            return bounded.periodic_edges(own.size, low, high, device)
        weights = own.unit._measure(torch.empty(0, dtype=torch.float64, device=device)).flatten()
        return bounded.line_of(pad(weights.cumsum(0), (1, 0)), own.size)

    low, high = [(end - axis.low) / (axis.high - axis.low) for end in (query.low, query.high)]
    places, owners = edges(query, 0, 1)
    slack = 0.75 / axis.size
    if query.rule == "left" and (low > slack or high < 1 - slack):
        places, owners = places[:-1], owners[:-1]  # a window's first cell does not wrap around
    else:
        places = places.clamp(0, 1)
    margin = (high - low) / query.size
    return edges(axis, low - margin, high), bounded.Line(low + (high - low) * places, owners)


@cached_constants
def _band(domain: Domain, query: Domain, axis: int, device: torch.device) -> _Band:
    size, count = domain.shape[axis], query.shape[axis]
    found = _overlaps(domain, query, axis, torch.device("cpu"))
    sources, targets, shares = (t[found[1] < count] for t in found)

    def least(t: Tensor) -> Tensor:
        return t.new_zeros(count).scatter_reduce(0, targets, t, "amin", include_self=False)

    lowest = least(sources)
    steps = (sources - lowest[targets] + size // 2) % size - size // 2  # the shorter way round
    firsts, steps = (lowest + least(steps)) % size, steps - least(steps)[targets]
    width, end = (int(pad(t, (0, 1)).max()) + 1 for t in (steps, firsts[targets] + steps))
    moved = firsts.clamp(max=max(size, end) - width)
    weights = shares.new_zeros(count, width)
    weights.index_put_((targets, steps + (firsts - moved)[targets]), shares, accumulate=True)
    return _Band(moved.to(device), weights.to(device), max(0, end - size))

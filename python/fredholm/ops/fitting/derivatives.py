"""The stencils of one mesh's derivatives.

At a crease they give the mean of its sides. Where cells are too distorted for any fit, a node takes
the derivatives of the nearest one that has a fit.
"""

import math

import torch
from torch import Tensor

from ...domains.domain import Sums
from .patches import Winners, check_size, width_of, winners
from .polynomials import terms_of
from .sites import Sites
from .stencils import Part, Stencils, merged, widened
from .taylor import Taylor

_FARTHEST_LENDER = 256


def derivative_stencils(
    sites: Sites, sums: Sums, dtype: torch.dtype, points: Tensor | None = None
) -> Stencils:
    """For all the mesh's points. They are differentiable in `points`, if those are given."""
    order, count = max(sum(e) for exponents in sums for e in exponents), len(sites.given)
    check_size(sites, order + 1)
    table = _Table(sites, sums, order, dtype, points)
    has_own = table.fill()
    takers, lenders = _lenders(sites, has_own)
    if len(bad := takers[~has_own[lenders]].unique()) > 0:
        raise ValueError(
            f"domain cannot support a derivative of order {order} at {len(bad)} of its {count} "
            f"points, such as number {int(bad[0])} at {sites.given[bad[0]].tolist()}. Around "
            f"it, too few points spread in all {sites.dimension} directions by more than their "
            "rounding. Refine the mesh, give its points in float64, or build it with "
            "Points.from_mesh, whose cells say what is a neighbour."
        )
    indices, weights, parts = table.finished()
    if len(takers) > 0:
        indices[takers], weights[takers] = indices[lenders], weights[lenders]
    return Stencils(indices, weights, parts)


def _lenders(sites: Sites, has_own: Tensor) -> tuple[Tensor, Tensor]:
    """The points without a stencil, and the nearest with one. Only cells can vouch for that."""
    own = (~has_own[sites.firsts]).nonzero()[:, 0]
    if len(own) == 0 or not sites.blocks:
        return sites.firsts[own], sites.firsts[own]
    near = sites.nearest(own, _FARTHEST_LENDER)
    if sites.shares is not None:  # a side of a crease may be a single cell
        near = torch.cat([near, sites.index.nearest(sites.points[own], _FARTHEST_LENDER)], 1)
        near = near.where(sites.shares[near] == 1, own[:, None])
    near = sites.firsts[near]
    return sites.firsts[own], near.gather(1, has_own[near].max(1, keepdim=True).indices)[:, 0]


class _Table:
    def __init__(
        self, sites: Sites, sums: Sums, order: int, dtype: torch.dtype, points: Tensor | None
    ) -> None:
        self._sites, self._sums, self._order, self._dtype = sites, sums, order, dtype
        self._points = None  # of the sites, along all axes, if they may move
        if points is not None:
            self._points = (points.to(sites.device).double() / sites.unit)[sites.firsts]
        count, self._width = len(sites.given), width_of(sites.dimension, order + 1)
        self._indices = torch.arange(count, device=sites.device)[:, None].repeat(1, 1 + self._width)
        self._weights = sites.points.new_zeros(count, self._width, len(sums), dtype=dtype)
        self._shares, self._parts = sites.points.new_zeros(count), list[Part]()

    def fill(self) -> Tensor:
        """Gives for each point whether it has a stencil."""
        sites, own = self._sites, torch.arange(len(self._sites), device=self._sites.device)
        combinations = self._combinations()
        with torch.no_grad():
            found = winners(sites, own, self._order + 1, self._order, straightens=True)
            found = found if self._points is None else iter(list(found))
        for won in found:
            indices = sites.firsts.take(won.patches.indices)
            indices, weights = widened(indices, self._weights_of(won, combinations), self._width)
            if sites.shares is None and self._points is None:
                self._indices.index_copy_(0, rows := indices[:, 0], indices)
                self._weights.index_copy_(0, rows, weights.to(self._dtype))
                self._shares[rows] = 1
                continue
            shares = torch.ones_like(won.rows) if sites.shares is None else sites.shares[won.rows]
            self._shares.index_add_(0, indices[:, 0], shares.double())
            self._parts.append(Part(indices, weights * shares[:, None, None], indices[:, 0]))
        return self._shares > 0

    def finished(self) -> Stencils:
        """One side of each vertex moves into the table, and the others stay a part."""
        if not self._parts:
            return Stencils(self._indices, self._weights)
        ((indices, weights, targets),) = merged(self._parts)
        weights = (weights / self._shares[targets, None, None]).to(self._dtype)
        numbers = torch.arange(len(targets), device=targets.device)
        firsts = self._indices[:, 0].scatter_reduce(0, targets, numbers, "amin", include_self=False)
        is_first = firsts[targets] == numbers
        self._indices[targets[is_first]] = indices[is_first]
        table = self._weights.index_put((targets[is_first],), weights[is_first])
        rest = Part(*[t[~is_first] for t in (indices, weights, targets)])
        return Stencils(self._indices, table, merged([rest]))

    def _combinations(self) -> Tensor:
        """Of the coefficients along the fit's axes. A derivative along any other is 0."""
        sites = self._sites
        axes = sites.axes if self._points is None else range(self._points.shape[1])
        terms = {e: t for t, e in enumerate(terms_of(len(axes), self._order))}
        combinations = [[0.0] * len(self._sums) for _ in terms]
        for output, exponents in enumerate(self._sums):
            for e in exponents:
                if sum(own := tuple(e[axis] for axis in axes)) == sum(e):
                    factor = math.prod([math.factorial(power) for power in e])
                    combinations[terms[own]][output] += factor * sites.unit ** -sum(e)
        return sites.points.new_tensor(combinations)

    def _weights_of(self, won: Winners, combinations: Tensor) -> Tensor:
        if self._points is None:
            return won.taylor.weights(combinations).index_select(0, won.places)
        sites, patches, d = self._sites, won.patches, self._points.shape[1]
        if len(sites.axes) < d:  # the points may leave their plane
            frames = torch.eye(d, dtype=torch.float64, device=sites.device)[:, sites.axes]
            frames = frames if patches.frames is None else frames @ patches.frames
            patches = patches._replace(frames=frames.expand(len(won.rows), -1, -1))
        return Taylor(self._points, patches, won.degree, self._order).weights(combinations)

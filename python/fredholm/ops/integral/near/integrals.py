"""The entries of the correction on one mesh, in float64."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from torch.utils.checkpoint import checkpoint

from ....domains.meshes.elements import ELEMENTS
from ....domains.meshes.normals import across
from ....domains.meshes.reference import shape_functions, shape_slopes
from ....domains.meshes.volumes import spanned
from ...dispatch.torch_state import is_transformed
from ...pairs import Pairs
from ...search.periodic import Box, search_periodic
from ...search.radius import search
from .cells import Cells, Mesh
from .correction import Entries, summed_at
from .rules import (
    RINGS,
    Rule,
    graded_rules,
    least_squares,
    nearest_places,
    plain_rule,
    points_in_tile,
)

# From x, y and any normals, which broadcast to (rows, columns, d), to values for each sample.
Function = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# Beyond so many of a cell's radii from its middle, Gauss's rule with so many points on each axis.
_PLAIN = ((3.5, 2), (1.75, 3))
_QUERIES = 1 << 13  # at a time
_ASIDE = 1e-4  # of a cell's radius: how far from a surface its two sides are taken
_MOST_RATIO = 0.985  # of two rings


class Problem(NamedTuple):
    function: Function
    mesh: Mesh
    y: Tensor
    weights: Tensor  # 0 for absent points
    normals: Tensor | None
    box: Box | None
    eps: float  # the rounding of a coordinate, within which a query lies on a cell
    # Whether a query on the surface takes the mean of both sides. Then the jump of a double layer
    # is 1/2 at a corner too.
    has_two_sides: bool


def window(square: Tensor) -> Tensor:
    """Of the square of the distance over the radius. It is flat at both ends."""
    rest = (1 - square).clamp(min=0)
    return rest.square().square() * (5 - 4 * rest)


def corrections(
    problem: Problem, x: Tensor, places: Tensor, present: Tensor
) -> tuple[Entries, Tensor]:
    """The plain sum leaves out the sources at the queries' `places`. Also tells the queries that
    lie on a cell.
    """
    parts, is_on = [], torch.zeros_like(present)
    for first in range(0, max(1, len(x)), _QUERIES):
        some = slice(first, first + _QUERIES)
        own = _corrections(problem, x[some], places[some], present[some], is_on[some])
        parts.append(own._replace(rows=own.rows + first))
    rows, columns, values = zip(*[own[:3] for own in parts], strict=True)
    return Entries(torch.cat(rows), torch.cat(columns), torch.cat(values, 1)), is_on


def _corrections(
    problem: Problem, x: Tensor, places: Tensor, present: Tensor, is_on: Tensor
) -> Entries:
    y, n, box, keys, terms = problem.y, len(problem.y), problem.box, [], []
    for cells in problem.mesh.blocks:
        rows, chosen = _pairs(cells, x.detach(), present, box)
        keys.append((rows[:, None] * n + cells.indices[chosen]).flatten())
        pairs = _Pairs(problem, cells, x[rows], chosen)
        terms.append(pairs.integrals())
        is_on[rows[pairs.touching]] = True
    distinct, numbers = torch.cat(keys).unique(return_inverse=True)
    rows, columns = distinct // n, distinct % n
    own, other = x[rows], y[columns]
    is_apart = (
        places[rows] != other
        if box is None
        else box.wrapped(places)[rows] != box.wrapped(y)[columns]
    ).any(1)
    other = other if box is None else box.image(own, other)
    squares = ((own - other) / problem.mesh.radii[columns, None]).square().sum(1)
    (counted,) = (is_apart & (squares < 1)).nonzero().T
    normals = None if problem.normals is None else problem.normals[columns[counted], None]
    k = problem.function(own[counted, None], other[counted, None], normals)[:, :, 0]
    shares = window(squares[counted]) * problem.weights[columns[counted]]
    values = -summed_at(counted, _scaled(k, shares), len(rows))
    for own_numbers, found in zip(numbers.split([len(t) for t in keys]), terms, strict=True):
        if found is not None:
            values = values + summed_at(own_numbers, found.flatten(1, 2), len(rows))
    return Entries(rows, columns, values)


def _scaled(k: Tensor, factors: Tensor) -> Tensor:
    """Along the axes of k from the second on."""
    return k * factors[(..., *[None] * (k.dim() - 1 - factors.dim()))]


def _extents(cells: Cells) -> tuple[Tensor, Tensor]:
    """Their middles, and their radii."""
    middles = (places := cells.places.detach()).mean(1)
    return middles, (places - middles[:, None]).norm(dim=2).amax(1)


def _pairs(cells: Cells, x: Tensor, present: Tensor, box: Box | None) -> tuple[Tensor, Tensor]:
    """The queries and the cells within reach of each other. Cells of one size share a search."""
    middles, radii = _extents(cells)
    reaches = radii / 2 + cells.radii.detach().amax(1)  # the window's last part is nothing
    reaches = reaches.maximum(1.01 * radii)
    levels = (2 * (reaches.max() / reaches).log2()).floor().where(radii > 0, -1)
    found = [x.new_zeros(2, 0, dtype=torch.int64)]
    for level in levels[levels >= 0].unique():
        (own,) = (levels == level).nonzero().T
        clouds = (x[None], middles[None, own], present[None], own[None] >= 0)
        reach = float(reaches[own].max())
        graph = (
            search(*clouds, reach) if box is None else search_periodic(*clouds, None, reach, *box)
        )
        found.append(torch.stack([Pairs(offsets=graph[0], indices=graph[1]).rows(), own[graph[1]]]))
    rows, chosen = torch.cat(found, 1)
    others = middles[chosen] if box is None else box.image(x[rows], middles[chosen])
    (kept,) = ((x[rows] - others).norm(dim=1) <= reaches[chosen]).nonzero().T
    return rows[kept], chosen[kept]


class _Pairs:
    """Of a query x and a chosen cell."""

    def __init__(self, problem: Problem, cells: Cells, x: Tensor, chosen: Tensor) -> None:
        self._problem, self._cells, self._chosen, self._kind = problem, cells, chosen, cells.kind
        middles, self._radii = (t[chosen] for t in _extents(cells))
        self._x = x if problem.box is None else problem.box.image(middles, x)
        self.touching = chosen[:0]  # the pairs whose query lies on the cell, once it has integrated
        self._distances = (self._x.detach() - middles).norm(dim=1) / self._radii

    def integrals(self) -> Tensor | None:
        """(samples, pairs, nodes, *features)"""
        rows, terms = [], list[Tensor]()
        is_tracked = torch.is_grad_enabled() and not is_transformed()
        for rule, x, share in self._rules():
            run = functools.partial(self._by_rule, rule, x)
            # The first shows whether there is a graph, which would hold every point of the rules.
            own = checkpoint(run, use_reentrant=False) if is_tracked and terms else run()
            is_tracked = is_tracked and own.requires_grad
            rows.append(rule.pairs)
            terms.append(own * share)
        return summed_at(torch.cat(rows), torch.cat(terms, 1), len(self._x)) if terms else None

    def _rules(self) -> Iterator[tuple[Rule, Tensor, float]]:
        """Each with its queries, and its share of their integrals."""
        x, beyond = self._x, torch.inf
        for least, count in _PLAIN:
            (rows,) = ((self._distances > least) & (self._distances <= beyond)).nonzero().T
            rule, beyond = plain_rule(self._kind, rows, count), least
            for own in rows.split(points_in_tile(x) // rule.weights.shape[1]) if len(rows) else ():
                yield rule._replace(pairs=own), x[own], 1.0
        (rows,) = (self._distances <= beyond).nonzero().T
        if len(rows) == 0:
            return
        own, nodes = x[rows], self._cells.places[self._chosen[rows]]
        nearest = nearest_places(
            self._kind, (nodes - own[:, None]).detach(), is_affine=self._cells.is_affine
        )
        apex, heights = nearest.places[:, 0], nearest.gaps[:, 0].norm(dim=1)
        doubt = 4 * self._problem.eps * nodes.detach().abs().amax((1, 2))
        is_on = heights <= doubt.maximum(1e-8 * self._radii[rows]).minimum(self._radii[rows] / 256)
        # The rule moves along with its query, whose derivative is then as accurate as its value.
        gaps = own - (shape_functions(self._kind, apex)[..., None] * nodes).sum(1)
        if gaps.requires_grad or is_transformed():
            frames = (shape_slopes(self._kind, apex) @ nodes).detach().nan_to_num()
            apex = apex + _along(frames, gaps - gaps.detach()) * is_on[:, None]
        shapes = shape_functions(self._kind, apex)[..., None]
        own, aside = own.where(~is_on[:, None], (shapes * nodes).sum(1)), None
        heights, self.touching = heights.where(~is_on, 0), rows[is_on]
        if self._problem.has_two_sides and self._problem.normals is not None:
            normals = (shapes * self._problem.normals[self._cells.indices[self._chosen[rows]]]).sum(
                1
            )
            steps = _ASIDE * self._radii[rows] * is_on
            aside, heights = normalize(normals, dim=1) * steps[:, None], heights + steps
        numbers = torch.arange(len(rows), device=rows.device)
        for rule in graded_rules(self._kind, numbers, nearest, apex, heights):
            local, rule = rule.pairs, rule._replace(pairs=rows[rule.pairs])
            if aside is None or not aside[local].any():
                yield rule, own[local], 1.0
            else:
                yield rule, own[local] + aside[local], 0.5
                yield rule, own[local] - aside[local], 0.5

    def _by_rule(self, rule: Rule, x: Tensor) -> Tensor:
        """Points have their coordinates outermost in memory, where torch's loops are fast."""
        cells, chosen, places = self._cells, self._chosen[rule.pairs], rule.places.permute(1, 2, 0)
        nodes, shapes = cells.places[chosen], shape_functions(self._kind, places)
        columns = torch.cat([nodes - x[:, None], cells.radii[chosen, :, None]], 2)
        both = (columns.mT @ shapes.mT).transpose(0, 1).contiguous()
        gaps, radii = both[:-1], both[-1]
        slopes = shape_slopes(self._kind, places[:1, :1] if cells.is_affine else places)
        frames = (slopes.flatten(1, 2) @ nodes).unflatten(1, slopes.shape[1:3])
        normals = None
        if cells.signs is not None:
            m = ELEMENTS[self._kind].dimension
            normals = normalize(across(frames[..., : m + 1]), dim=2, eps=1e-300)
            normals = pad(normals * cells.signs[chosen, None, None], (0, x.shape[1] - m - 1))
        x = x.T.contiguous()[..., None]
        k = self._problem.function(x.permute(1, 2, 0), (x + gaps).permute(1, 2, 0), normals)
        weights = rule.weights * spanned(frames)
        terms = _scaled(k, weights * window(gaps.square().sum(0) / radii.square()))
        own = self._values(chosen, places, shapes).to(terms.dtype)
        out = (own.mT @ terms.flatten(3)).unflatten(3, terms.shape[3:])
        if rule.apex is None:
            return out
        at_apex = self._values(chosen, rule.apex[:, None], None)[:, 0]
        return out + _scaled(self._within_rings(terms)[:, :, None], at_apex)

    def _values(self, chosen: Tensor, places: Tensor, shapes: Tensor | None) -> Tensor:
        """The nodes' shares of u."""
        if self._cells.spans is not None:
            start, size = self._cells.spans[chosen, :, None].unbind(1)
            return shape_functions(self._kind, start + size * places)
        return shape_functions(self._kind, places) if shapes is None else shapes

    def _within_rings(self, terms: Tensor) -> Tensor:
        rings = terms.unflatten(2, (RINGS[ELEMENTS[self._kind].dimension], -1))[:, :, -2:]
        outer, inner = rings.abs().sum(3).unbind(2)
        ratio = inner / outer.where(outer > 0, 1)
        # A kernel of the normals may be nothing but rounding on a flat cell.
        if self._problem.normals is None and not is_transformed() and (ratio > _MOST_RATIO).any():
            raise ValueError(
                "singular is True, but the kernel grows too fast at x = y to have an integral over "
                "these cells. For a principal value, pass skip_self=True in its place."
            )
        ratio = ratio.where(ratio < _MOST_RATIO, 0)
        return rings[:, :, 1].sum(2) * (ratio / (1 - ratio))


def _along(frames: Tensor, gaps: Tensor) -> Tensor:
    """A collapsed corner has no tangents, and stays."""
    is_solid = spanned(frames) > 1e-9 * frames.norm(dim=2).prod(1)
    eye = torch.eye(*frames.shape[1:], dtype=frames.dtype, device=frames.device)
    return least_squares(frames.where(is_solid[:, None, None], eye), gaps) * is_solid[:, None]

"""The stencils that take one mesh's values to some places.

A safe mean reads the cell that holds a place, or on bare points the nearest few. Corrections then
raise its order. The result is continuous and passes through the data. Bare points that fill their
space first try fits around the place itself, which are cheaper. A bare curve becomes a polyline.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.tiles import tiles
from ...domains.meshes.cells import Block
from ..search.index import RIVALRY
from .cell_means import Mean, cell_means, triangulated
from .corrections import WIDER, corrections, degree_of
from .least_squares import fit, smooth_step
from .patches import check_size, width_of
from .sites import Sites
from .stencils import Part, Stencils, merged, widened
from .taylor import spreads

_LEAST_PIVOT = 1e-13
_MEANS = (8, 6, 10, 18)  # points in a safe mean, by dimension


def reads_cells(sites: Sites) -> bool:
    return bool(sites.blocks) and len(sites.axes) <= 3 and sites.blocks[0].kind != "simplex"


def entries_for_each(sites: Sites) -> int:
    """About how many weights one place takes."""
    corners = max(block.corners for block in sites.blocks) if reads_cells(sites) else 1
    return corners * width_of(sites.dimension, degree_of(sites))


def interpolation_stencils(
    sites: Sites, at: Tensor, method: str, points: Tensor | None = None
) -> Stencils:
    """They are differentiable in `at`, and in the mesh's `points` if those are given."""
    if len(sites) < 2 or len(at) == 0:
        centre = sites.firsts[:1] if len(sites) else sites.firsts.new_zeros(1)
        return Stencils(centre.repeat(len(at), 2), sites.points.new_zeros(len(at), 1, 1))
    is_curve = method == "auto" and sites.dimension == 1 and len(sites.axes) in (2, 3)
    if (method == "linear" or is_curve) and not reads_cells(sites):
        return interpolation_stencils(triangulated(sites), at, method, points)
    check_size(sites, degree_of(sites))
    at = sites.scaled(at)
    own = _Places(sites, sites.points if points is None else sites.scaled(points)[sites.firsts])
    main, *parts = own.nearest(at) if method == "nearest" else own.parts(at, method)
    parts = [Part(sites.firsts.take(p.indices), p.weights, p.targets) for p in merged(parts)]
    return Stencils(sites.firsts.take(main.indices), main.weights, parts)


class _Places:
    """Each method gives parts, of which the first has a row for each place in turn."""

    def __init__(self, sites: Sites, x: Tensor) -> None:
        self._sites, self._x = sites, x

    def nearest(self, at: Tensor) -> list[Part]:
        sites, at = self._sites, at.detach()
        if not reads_cells(sites):
            found = sites.index.nearest(at, 1)
        else:
            found = at.new_empty(len(at), 1, dtype=torch.int64)
            for mean in cell_means(sites, sites.points, at):
                starts = mean.nodes.gather(1, mean.shares.argmax(1, keepdim=True))[:, 0]
                found[mean.rows] = sites.graph.nearest(sites.points, starts, at[mean.rows], 1)
        rows = torch.arange(len(at), device=at.device)
        return [Part(found.repeat(1, 2), at.new_zeros(len(at), 1, 1), rows)]

    def parts(self, at: Tensor, method: str) -> list[Part]:
        return self._in_cells(at, method) if reads_cells(self._sites) else self._among_points(at)

    def _among_points(self, at: Tensor) -> list[Part]:
        sites, x = self._sites, self._x
        rows = torch.arange(len(at), device=at.device)
        if sites.dimension < len(sites.axes):
            mean, whole = self._shepard(at, rows), torch.ones_like(at[:, 0])
            return [_as_part(mean, mean.weights, whole), *corrections(sites, x, at, mean, whole)]
        first, rest = self._fit_around(at, rows, 1)
        parts, rows, rest = [first], rows[rest > 0], rest[rest > 0]
        if len(rows) == 0:
            return parts
        mean = self._shepard(at, rows)
        own, places = mean.nodes.unique(return_inverse=True)
        is_round = spreads(sites.offsets(sites.nearest(own, 8 * sites.dimension - 6))[:, 1:])
        roundness = (mean.weights * is_round[places]).sum(1) / mean.weights.sum(1)
        offered = rest * roundness  # in a layer, a wide fit would miss what varies across
        rest = rest - offered
        for factor in WIDER:
            some = (offered > 0).nonzero()[:, 0]
            (near, weights, targets), left = self._fit_around(at, rows[some], factor)
            part = (near, weights * offered[some, None, None], targets)
            parts.append(Part(*[t[left < 1] for t in part]))
            offered = offered.index_put((some,), offered[some] * left)
        some = (rest + offered > 0).nonzero()[:, 0]
        mean, rest = Mean(*[t[some] for t in mean]), (rest + offered)[some]
        lower = corrections(sites, x, at, mean, rest, widens=False)
        return [*parts, _as_part(mean, mean.weights, rest), *lower]

    def _fit_around(self, at: Tensor, rows: Tensor, factor: int) -> tuple[Part, Tensor]:
        """Of the full degree, with the share that it leaves."""
        degree = degree_of(self._sites)
        terms = math.comb(self._sites.dimension + degree, degree)
        count, found = factor * max(6, 8 * terms // 3 - 2), []
        for piece in tiles(len(rows), count):
            near, inverse = self._around(places := at[rows[piece]], count)
            options = pad(places - self._x[near[:, 0]], (4, 0))
            options[:, 1], options[:, 2], options[:, 3] = inverse[:, 0], _LEAST_PIVOT, terms
            found.append((near, *fit(self._x, near, options, degree, None, [degree])[::2]))
        near, weights, rest = (
            found[0] if len(found) == 1 else map(torch.cat, zip(*found, strict=True))
        )
        return Part(near, weights, rows), rest

    def _in_cells(self, at: Tensor, method: str) -> list[Part]:
        """The nearest points, which never jump, take over beyond a cell's size from the mesh."""
        sites, x, mains, parts = self._sites, self._x, [], list[Part]()
        for mean in cell_means(sites, x, at):
            gaps = mean.ways.square().sum(1).clamp(min=1e-200).sqrt() / self._size_at(mean)
            far = smooth_step(gaps - 1)
            doubt = (1 - far) * self._doubt(at, mean, (gaps > 1e-9) & (far < 1))
            scale = (1 - far - doubt).clamp(min=0)
            mains.append(_as_part(mean, mean.shares if method == "linear" else mean.weights, scale))
            parts += corrections(sites, x, at, mean, scale) if method == "auto" else []
            if (is_shared := scale < 1).any():
                others = self._shepard(at, mean.rows[is_shared])
                indices = torch.cat([mains[-1].indices[is_shared, :1], others.nodes], 1)
                weights = others.weights * (1 - scale[is_shared, None])
                parts.append(Part(indices, weights[..., None], others.rows))
                if method == "auto":
                    parts += corrections(sites, x, at, others, doubt[is_shared])
        width = max(main.weights.shape[1] for main in mains)
        (main,) = merged([Part(*widened(*main[:2], width), main.targets) for main in mains])
        order = slice(None) if len(mains) == 1 else main.targets.argsort()
        return [Part(*[t[order] for t in main]), *parts]

    def _doubt(self, at: Tensor, mean: Mean, is_outside: Tensor) -> Tensor:
        """1 where the nearest place of a solid jumps, since another is as near, and soon 0."""
        doubt, rows = torch.zeros_like(mean.ways[:, 0]), is_outside.nonzero()[:, 0]
        if self._sites.dimension == len(self._sites.axes):
            for rival in cell_means(
                self._sites, self._x, at[mean.rows[rows]], mean.ways[rows].detach()
            ):
                own = mean.ways[rows[rival.rows]]
                apart = rival.ways - own
                excess = (apart * (rival.ways + own)).sum(1) / apart.square().sum(1)
                doubt = doubt.index_put((rows[rival.rows],), smooth_step(1 - excess / RIVALRY))
        return doubt

    def _size_at(self, mean: Mean) -> Tensor:
        """A mean of the sizes of the nodes' largest cells."""
        sites = self._sites
        if "cell sizes" not in sites.results:
            sizes = torch.zeros_like(sites.points[:, 0])
            for block in sites.blocks:
                own = _diameters(sites, block)[:, None].expand_as(block.indices)
                sizes.scatter_reduce_(0, block.indices.flatten(), own.flatten(), "amax")
            sites.results["cell sizes"] = sizes.clamp(min=1e-100)
        return (sites.results["cell sizes"][mean.nodes] * mean.shares).sum(1)

    def _around(self, at: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The nearest sites, and one over the squared distance at which their influence ends."""
        near = self._sites.index.nearest(at.detach(), count + 1)
        squares = (self._x[near[:, -1]] - at).square().sum(1, keepdim=True)
        # The margin keeps some influence where all are equally far.
        margin = 1 - 2.0**-30 if near.shape[1] > count else 0.5
        return near[:, :count], margin / squares.clamp(min=1e-100)

    def _shepard(self, at: Tensor, rows: Tensor) -> Mean:
        near, inverse = self._around(at[rows], _MEANS[min(self._sites.dimension, 4) - 1])
        squares = (self._x[near] - at[rows, None]).square().sum(2)
        ratios = squares[:, :1] / squares[:, 1:].clamp(min=1e-200)
        weights = (1 - squares * inverse).square() * pad(ratios, (1, 0), value=1)
        weights = weights / weights.sum(1, keepdim=True)
        return Mean(rows, near, weights, weights, torch.zeros_like(at[rows]))


def _as_part(mean: Mean, weights: Tensor, scale: Tensor) -> Part:
    """The heaviest node is the centre. It also replaces those without weight, whose NaN is lost."""
    centres = mean.nodes.gather(1, weights.argmax(1, keepdim=True))
    nodes = mean.nodes if weights.requires_grad else mean.nodes.where(weights != 0, centres)
    return Part(torch.cat([centres, nodes], 1), (weights * scale[:, None])[..., None], mean.rows)


def _diameters(sites: Sites, block: Block) -> Tensor:
    corners = sites.points[block.indices[:, : block.corners]]
    return (corners.amax(1) - corners.amin(1)).norm(dim=1)

"""Quadrature on a cell for a kernel that is singular at a point on it or near it.

The cell is cut into simplices, one for each chain cell > face > edge > corner. A simplex joins the
places of those that are nearest to the point. In its collapsed coordinates, as in Duffy's rule, the
kernel then peaks at 0 on each axis, and a sinh map spreads that peak. On the cell itself, the first
axis has rings that shrink geometrically, and their series gives what lies within the last.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....domains.meshes.elements import ELEMENTS, gauss_rule
from ....domains.meshes.reference import outline, shape_functions, shape_slopes

RINGS = {1: 7, 2: 3, 3: 2}  # by the cell's dimension
IN_RING, _RATIO = 4, 8.0
_NEWTON_STEPS = 4


class Rule(NamedTuple):
    """For some pairs of a query and a cell."""

    pairs: Tensor
    places: Tensor  # (dimension, 1 or pairs, points), in the reference cell
    weights: Tensor  # (1 or pairs, points)
    apex: Tensor | None = None  # (pairs, dimension), if the points are in rings, the outer first


def plain_rule(kind: str, pairs: Tensor, count: int) -> Rule:
    element = ELEMENTS[kind]
    own = gauss_rule(kind.rstrip("0123456789"), element.dimension, count + element.order - 1)
    places, weights = (torch.from_numpy(t).to(pairs.device) for t in own)
    return Rule(pairs, places.T[:, None], weights[None])


@functools.cache
def _facets(kind: str) -> list[list[int]]:
    """For each face of `outline`, those of one dimension less on it. The first is the cell."""
    (_, faces, walls), m = outline(kind), ELEMENTS[kind].dimension
    on_walls = (faces[:, 0] @ walls[:, :3].T + walls[:, 3]).abs() < 1e-9
    ranks = faces[:, 1:, :m].any(2).sum(1)
    is_part = (on_walls[:, None] <= on_walls).all(2) & (ranks[:, None] == ranks + 1)
    return [row.nonzero()[:, 0].tolist() for row in is_part]


def _chains(kind: str, face: int = 0) -> list[list[int]]:
    below = [chain for facet in _facets(kind)[face] for chain in _chains(kind, facet)]
    return [[face, *chain] for chain in below or [[]]]


def _mapped(kind: str, nodes: Tensor, places: Tensor) -> Tensor:
    return (shape_functions(kind, places)[..., None] * nodes).sum(-2)


class Nearest(NamedTuple):
    """On each face of each pair's cell."""

    places: Tensor  # (pairs, faces, dimension)
    gaps: Tensor  # (pairs, faces, d), from the query


def nearest_places(kind: str, nodes: Tensor, *, is_affine: bool) -> Nearest:
    """For (pairs, nodes, d), seen from the query."""
    m, facets = ELEMENTS[kind].dimension, _facets(kind)
    faces, walls = (t.to(nodes.device) for t in outline(kind)[1:])

    @functools.cache
    def on(face: int) -> Tensor:
        """The place, the gap, and the gap's square."""
        ways = faces[face, 1:, :m]
        ways, place = ways[ways.any(1)], faces[face, :1, :m]
        for _ in range(0 if len(ways) == 0 else 1 if is_affine else _NEWTON_STEPS):
            frames = ways @ shape_slopes(kind, place) @ nodes
            step = least_squares(frames, _mapped(kind, nodes, place)) @ ways
            place = (place - step.nan_to_num(9)).clamp(-2, 2)
        gap = _mapped(kind, nodes, place)
        own = torch.cat([place.expand(len(gap), -1), gap, gap.square().sum(1, keepdim=True)], 1)
        own[:, -1].masked_fill_((place @ walls[:, :m].T + walls[:, 3]).amax(1) > 1e-12, math.inf)
        for facet in facets[face]:
            own = own.where(own[:, -1:] < on(facet)[:, -1:], on(facet))
        return own

    found = torch.stack([on(face) for face in range(len(faces))], 1)
    return Nearest(found[..., :m], found[..., m:-1])


def least_squares(frames: Tensor, gaps: Tensor) -> Tensor:
    """The mix of (pairs, k, d) tangents that is nearest to (pairs, d)."""
    grams, rights = (frames[:, :, None] * frames[:, None]).sum(3), (frames * gaps[:, None]).sum(2)
    return rights / grams[:, 0] if frames.shape[1] == 1 else torch.linalg.solve_ex(grams, rights)[0]


def graded_rules(
    kind: str, pairs: Tensor, nearest: Nearest, apex: Tensor, heights: Tensor
) -> Iterator[Rule]:
    """`apex` is the cell's own nearest place, and `heights` its distance, which may be 0."""
    m, order = ELEMENTS[kind].dimension, ELEMENTS[kind].order
    chains = torch.tensor(_chains(kind), device=pairs.device)
    own, chain = (_volumes(nearest.places[:, chains]) > 1e-10).nonzero().T
    corners, gaps = (t[own[:, None], chains[chain]] for t in nearest)
    corners = torch.cat([apex[own, None], corners[:, 1:]], 1)
    lengths = [(gaps[:, k + 1 :] - gaps[:, k, None]).norm(dim=2).amax(1) for k in range(m)]
    widths = gaps[:, :m].norm(dim=2).maximum(heights[own, None]) / torch.stack(lengths, 1)
    spans = widths.nan_to_num(1).clamp(1e-9, 1e3).reciprocal().asinh()
    counts = (order + 1.2 + 1.1 * spans).ceil().long()
    counts = torch.where(counts > 6, counts + -counts % 3, counts)
    counts[:, 0] *= heights[own] > 0
    keys = (counts << 8 * torch.arange(m, device=pairs.device)).sum(1)
    for key in keys.unique().tolist():
        every, sizes = (keys == key).nonzero()[:, 0], [key >> 8 * k & 255 for k in range(m)]
        total = math.prod(size or RINGS[m] * IN_RING for size in sizes)
        for rows in every.split(max(1, points_in_tile(pairs) // total)):
            places, weights = corners[rows, m].T[..., None], _volumes(corners[rows])[:, None]
            for k in reversed(range(m)):
                t, own_weights = _line(sizes[k], spans[rows, k], m)
                start = corners[rows, k].T[..., None, None]
                places = (start + t[..., None] * (places[:, :, None] - start)).flatten(2)
                weights = ((own_weights * t ** (m - 1 - k))[..., None] * weights[:, None]).flatten(
                    1
                )
            yield Rule(pairs[own[rows]], places, weights, None if sizes[0] else corners[rows, 0])


def points_in_tile(like: Tensor) -> int:
    return 1 << (17 if like.is_cpu else 21)


def _volumes(corners: Tensor) -> Tensor:
    """Of the parallelotopes of (..., k + 1, k)."""
    edges = (corners[..., 1:, :] - corners[..., :1, :]).unbind(-2)
    if len(edges) == 3:
        return (torch.linalg.cross(*edges[:2]) * edges[2]).sum(-1).abs()
    if len(edges) == 2:
        return (edges[0][..., 0] * edges[1][..., 1] - edges[0][..., 1] * edges[1][..., 0]).abs()
    return edges[0][..., 0].abs()


@functools.cache
def _gauss(count: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = gauss_rule("line", 1, count)
    return nodes[:, 0], weights


def _line(count: int, spans: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """Nodes and weights on [0, 1], as (1 or simplices, nodes). The count 0 stands for rings."""
    s, weights = (torch.from_numpy(t).to(spans.device) for t in _gauss(count or IN_RING))
    if count == 0:
        t = _RATIO ** -(torch.arange(RINGS[m], device=spans.device)[:, None] + s)
        return t.view(1, -1), (t * weights * math.log(_RATIO)).view(1, -1)
    spans, width = spans[:, None], 1 / spans[:, None].sinh()
    return width * (s * spans).sinh(), width * spans * (s * spans).cosh() * weights

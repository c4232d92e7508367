"""The cells of a mesh or of a grid, in one form and in float64."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....domains import Domain
from ....domains.meshes.cells import unpacked
from ....domains.meshes.elements import ELEMENTS
from ....domains.meshes.normals import oriented
from ...search.periodic import Box

# The window's radius in cell sizes, for cells of 1, 2 and 3 dimensions.
RADII = {1: 6.0, 2: 2.6, 3: 2.0}
_BOXES = {1: "line", 2: "quad", 3: "hexahedron"}


class Cells(NamedTuple):
    """All of one type."""

    kind: str
    indices: Tensor  # (count, nodes)
    places: Tensor  # (count, nodes, d)
    radii: Tensor  # (count, nodes), of the window
    signs: Tensor | None = None  # that turn the normals outward
    # (count, 2, dimension): the start and the size of a grid's cell, in steps between its nodes.
    # Beyond the last node, the shape functions go on as planes.
    spans: Tensor | None = None

    @property
    def is_affine(self) -> bool:
        return self.spans is not None or self.indices.shape[1] == ELEMENTS[self.kind].dimension + 1


class Mesh(NamedTuple):
    blocks: list[Cells]
    radii: Tensor  # (nodes,)
    is_closed: bool = False  # whether it is a curve or a surface without a rim

    @property
    def dimension(self) -> int:
        return ELEMENTS[self.blocks[0].kind].dimension


def cell_dimension(domain: Domain) -> int | None:
    """None without cells that can be integrated."""
    if domain._rules:
        return len(domain.shape) if min(domain.shape) > 1 and len(domain.shape) <= 3 else None
    if (cells := getattr(domain, "_cells", None)) is None or domain._is_sharded:
        return None
    dimensions = set(torch.atleast_2d(cells)[:, 2].tolist())
    return int(dimensions.pop()) if len(dimensions) == 1 and dimensions <= {1, 2, 3} else None


def mesh_of(domain: Domain, number: int, y: Tensor, box: Box | None, *, has_normals: bool) -> Mesh:
    """For the (n, d) points of one of its meshes."""
    if domain._rules:
        return _of_grid(domain, y, box)
    packed = torch.atleast_2d(vars(domain)["_cells"])
    blocks = unpacked(packed[number % len(packed)])
    totals, counts = y.new_zeros(2, len(y))
    for block in blocks:
        ends = y[block.indices[:, _edges(block.kind).to(y.device)]]
        sizes = (ends[:, :, 0] - ends[:, :, 1]).norm(dim=2).amax(1, keepdim=True)
        nodes, sizes = block.indices.flatten(), sizes.expand_as(block.indices).flatten()
        totals, counts = totals.index_add(0, nodes, sizes), counts.index_add(0, nodes, sizes**0)
    radii = RADII[blocks[0].dimension] * (totals / counts.clamp(min=1)).where(totals > 0, 1)
    signs: Sequence[Tensor | None] = [None] * len(blocks)
    is_closed = False
    if has_normals:
        signs, is_closed = oriented(y.detach()[:, : blocks[0].dimension + 1], blocks)
    own = zip(blocks, signs, strict=True)
    cells = [Cells(b.kind, b.indices, y[b.indices], radii[b.indices], s) for b, s in own]
    return Mesh(cells, radii, is_closed)


@functools.cache
def _edges(kind: str) -> Tensor:
    """Pairs of corners. Those of a box leave out its diagonals."""
    element = ELEMENTS[kind]
    pairs = torch.tensor([*itertools.combinations(range(element.corners), 2)], device="cpu")
    is_box = element.corners == 2**element.dimension
    return pairs[(element.places[pairs].diff(dim=1).abs().sum((1, 2)) == 1) | (not is_box)]


def _of_grid(grid: Domain, y: Tensor, box: Box | None) -> Mesh:
    assert grid.bounds is not None
    d, nodes = len(grid.shape), y.view(*grid.shape, -1)
    corners = ELEMENTS[_BOXES[d]].places.long().to(y.device)
    axes, steps = [], []
    for axis, (low, high) in enumerate(grid.bounds):
        own = nodes.movedim(axis, 0).reshape(grid.shape[axis], -1, d)[:, 0, axis]
        axes.append(_intervals(own, low, high, wraps=box is not None and box.periods[axis] > 0))
        steps.append(torch.gradient(own)[0])
    radii = RADII[d] * torch.stack(torch.meshgrid(steps, indexing="ij")).amax(0).flatten()
    counts = [torch.arange(len(ends), device=y.device) for ends, _, _ in axes]
    chosen = [t.flatten() for t in torch.meshgrid(counts, indexing="ij")]
    indices, places, spans = y.new_zeros((), dtype=torch.int64), [], []
    for (ends, numbers, span), own, corner, n in zip(
        axes, chosen, corners.T, grid.shape, strict=True
    ):
        indices = indices * n + numbers[own][:, corner]
        places.append(ends[own][:, corner])
        spans.append(span[own])
    cells = Cells(
        _BOXES[d], indices, torch.stack(places, 2), radii[indices], None, torch.stack(spans, 2)
    )
    return Mesh([cells], radii)


def _intervals(nodes: Tensor, low: float, high: float, *, wraps: bool) -> tuple[Tensor, ...]:
    """Their ends, their two nodes and their spans, each (count, 2)."""
    n, ends = len(nodes), torch.cat([nodes.new_full((1,), low), nodes, nodes.new_full((1,), high)])
    firsts = (torch.arange(n + 1, device=nodes.device) - 1).clamp(0, n - 2)
    numbers, ends = torch.stack([firsts, firsts + 1], 1), ends.unfold(0, 2, 1).clone()
    spans = torch.cat([ends[:, :1] - nodes[firsts, None], ends.diff()], 1) / nodes[numbers].diff()
    if wraps:
        ends[0, 0], ends[-1, 1] = nodes[0], nodes[0] + high - low
        numbers[-1], spans[-1] = numbers.new_tensor([n - 1, 0]), spans.new_tensor([0, 1])
    is_kept = ends.diff()[:, 0] > 1e-9 * nodes.diff().min()
    return ends[is_kept], numbers[is_kept], spans[is_kept]

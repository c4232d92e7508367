"""Which vertices of a mesh are one place, and at which a curve or a surface is not smooth."""

import math

import torch
from torch import Tensor

from ..._common.groups import components, first_equal
from ..._common.tiles import tiles
from ...domains.meshes.cells import Block
from ...domains.samples.probes import unit

_STEP = 1e-7  # of a cell; the search for a cell forgives less
_CREASE = math.cos(math.radians(35))  # of the turn from one cell to the next


def equal_points(points: Tensor) -> Tensor:
    """For each one, the first that lies at the same place."""
    return first_equal((points + 0.0).contiguous().view(torch.int64))


def joined_vertices(points: Tensor, blocks: list[Block], rounding: float) -> Tensor:
    """For each vertex, the first that is the same place of the domain.

    Vertices that merely coincide may be the two sides of a crack. They are joined only along a
    collapsed edge, or if no two cells share a vertex, as in an STL file.
    """
    if torch.cat([block.indices.flatten() for block in blocks]).bincount().max() == 1:
        return equal_points(points)
    slack = 4 * rounding * points.abs()
    if blocks[0].dimension < points.shape[1]:
        slack = slack.amax(1, keepdim=True).expand_as(points)
    pairs = []
    for block in blocks:
        corners = block.indices[:, : block.corners]
        for shift in range(1, block.corners // 2 + 1):
            a, b = corners.flatten(), corners.roll(shift, 1).flatten()
            for x, own in zip(points.T, slack.T, strict=True):
                is_near = (x[a] - x[b]).abs() <= own[a]
                a, b = a[is_near], b[is_near]
            pairs.append(torch.stack([a, b]))
    return components(len(points), *torch.cat(pairs, 1))


def padded(lists: Tensor, count: int) -> Tensor:
    """Each row with its first entry again, until it has that many."""
    spare = count - lists.shape[1]
    return lists if spare == 0 else torch.cat([lists, lists[:, :1].expand(-1, spare)], 1)


def as_table(blocks: list[Block]) -> Tensor:
    """All cells, with the first node again in those that have fewer."""
    most = max(block.indices.shape[1] for block in blocks)
    return torch.cat([padded(block.indices, most) for block in blocks])


def sectors(points: Tensor, blocks: list[Block]) -> tuple[list[Block], Tensor, Tensor] | None:
    """Gives each smooth sector around a vertex a node of its own, if any vertex has several.

    Returns:
        The cells in those nodes, each node's vertex, and its share of the cells around that.
    """
    cells, count = as_table(blocks), 0
    columns: list[tuple[Tensor, ...]] = []
    for block in blocks:
        numbers = torch.arange(count, count := count + len(block.indices), device=points.device)
        columns.append((numbers.repeat_interleave(block.corners), *_borders(points, block)))
    owners, ends, inwards, parts = (torch.cat(own) for own in zip(*columns, strict=True))
    sizes = parts.new_zeros(len(cells)).index_add(0, owners, parts)
    is_real = ends[:, 0] != ends[:, 1] if blocks[0].dimension == 2 else parts >= 0
    owners, ends, inwards, parts = (t[is_real] for t in (owners, ends, inwards, parts))

    firsts = first_equal(ends)
    (later,) = (firsts != torch.arange(len(ends), device=ends.device)).nonzero(as_tuple=True)
    earlier = firsts[later]
    is_smooth = -(inwards[earlier] * inwards[later]).sum(1) > _CREASE
    is_smooth &= firsts.bincount()[earlier] == 2
    if is_smooth.all():
        return None
    a, b, width = owners[earlier[is_smooth]], owners[later[is_smooth]], cells.shape[1]
    own = torch.arange(len(cells), device=ends.device)
    a, b, pairs = torch.cat([a, own]), torch.cat([b, own]), []
    for piece in tiles(len(a), width * width):
        row, i, j = (cells[a[piece], :, None] == cells[b[piece], None]).nonzero(as_tuple=True)
        pairs.append(torch.stack([a[piece][row] * width + i, b[piece][row] * width + j]))
    slots, nodes = components(cells.numel(), *torch.cat(pairs, 1)).unique(return_inverse=True)
    vertices = cells.flatten()[slots]
    claims = (
        sizes.new_zeros(len(slots)).index_add(0, nodes, sizes.repeat_interleave(width)) + 1e-300
    )
    totals = sizes.new_zeros(len(points)).index_add(0, vertices, claims)
    tables = nodes.view_as(cells).split([len(block.indices) for block in blocks])
    split = [
        block._replace(indices=t[:, : block.indices.shape[1]])
        for block, t in zip(blocks, tables, strict=True)
    ]
    return split, vertices, claims / totals[vertices]


def _borders(points: Tensor, block: Block) -> tuple[Tensor, Tensor, Tensor]:
    """Of each end of a segment or edge of a face: its two vertices, the way from it into the cell,
    and the size of the cell's part between it and the cell's middle.
    """
    first = block.indices[:, : block.corners]
    second = first.roll(-1, 1) if block.dimension == 2 else first
    x = points[first]
    along, inwards = points[second] - x, x.mean(1, keepdim=True) - x
    inwards = inwards - unit(along) * (unit(along) * inwards).sum(2, keepdim=True)
    parts = inwards.norm(dim=2) * (along.norm(dim=2) / 2 if block.dimension == 2 else 1)
    ends = torch.stack([first.minimum(second), first.maximum(second)], 2)
    return ends.flatten(0, 1), unit(inwards).flatten(0, 1), parts.flatten()


def into_own_cells(points: Tensor, blocks: list[Block], rounding: float) -> Tensor:
    """For each vertex that another coincides with, a tiny step towards its cells, and else 0."""
    firsts, steps = equal_points(points), torch.zeros_like(points)
    is_shared = firsts.bincount(minlength=len(points))[firsts] > 1
    for block in blocks:
        cells = block.indices.to(points.device)
        cells = cells[is_shared[cells].any(1)]
        ways = points[cells].mean(1, keepdim=True) - points[cells]
        steps.index_add_(0, cells.flatten(), ways.flatten(0, 1))
    least = 8 * rounding * points.abs().amax(1, keepdim=True)
    return (_STEP * steps + least * unit(steps)).where(is_shared[:, None], 0)

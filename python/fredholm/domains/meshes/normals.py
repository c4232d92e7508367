"""Unit normals at the vertices of curves in the plane and of surfaces in space."""

import torch
from torch import Tensor

from ..._common.checks import holds
from .cells import Block
from .elements import ELEMENTS
from .orientation import orientation
from .volumes import offsets_in_cells, tangents

_CANCELLED = 1e-6  # of the sum of the lengths, below which a sum of normals has no direction


def mesh_normals(vertices: Tensor, blocks: list[Block]) -> Tensor | None:
    """The mean of the cells' normals at each vertex, weighted by size. Other meshes get None."""
    sizes = (blocks[0].dimension, vertices.shape[-1])
    is_eager = not torch.compiler.is_compiling()
    if is_eager and vertices.is_cuda and torch.cuda.is_current_stream_capturing():
        return None  # a CUDA graph cannot hold the work on the host that finds the outside
    if sizes == (1, 3) and holds(vertices[..., 2] == 0):  # files give a plane a third coordinate
        return torch.nn.functional.pad(_normals(vertices[..., :2], blocks), (0, 1))
    return _normals(vertices, blocks) if sizes in ((1, 2), (2, 3)) else None


def oriented(vertices: Tensor, blocks: list[Block]) -> tuple[list[Tensor], bool]:
    """For one mesh: the signs that `across` needs in each block, and whether there is no rim."""
    places, signs = orientation(vertices, outlines := torch.cat([_outline(b) for b in blocks]))
    borders = places[outlines]
    if outlines.shape[1] > 2:
        low, high = torch.stack([borders, borders.roll(1, 1)]).aminmax(dim=0)
        borders = (low * len(vertices) + high)[low != high]
    is_closed = not (borders.unique(return_counts=True)[1] % 2).any()
    return list(signs.split([len(block.indices) for block in blocks])), is_closed


def _normals(vertices: Tensor, blocks: list[Block]) -> Tensor:
    places, signs = orientation(vertices.detach(), torch.cat([_outline(b) for b in blocks]))
    counts = [len(block.indices) for block in blocks]
    ranks = torch.arange(1, sum(counts) + 1, device=vertices.device).split(counts)
    parts = [
        _terms(vertices, *own).flatten(-3, -2)
        for own in zip(blocks, signs.split(counts, -1), ranks, strict=True)
    ]
    terms, nodes = torch.cat(parts, -2), torch.cat([block.indices.flatten() for block in blocks])
    sums = terms.new_zeros(*vertices.shape[:-1], terms.shape[-1]).index_add(-2, nodes, terms)
    places = places[..., None].expand_as(sums)
    sums = torch.zeros_like(sums).scatter_add(-2, places, sums).gather(-2, places)
    dimension = vertices.shape[-1]
    normals, uneven, lengths = sums.split([dimension, dimension, 1], -1)
    # Two sides of a sheet cancel, and then one of them counts. A vertex in no cell gets an axis.
    normals = torch.where(_length(normals) > _CANCELLED * lengths, normals, uneven)
    last_axis = torch.arange(dimension, device=vertices.device) == dimension - 1
    normals = torch.where(_length(normals) > 0, normals, last_axis)
    return (normals / _length(normals)).to(vertices.dtype)


def _outline(block: Block) -> Tensor:
    """The two ends of each line, or four corners of each face, of which a triangle repeats one."""
    corners = ELEMENTS[block.kind].corners
    return block.indices[:, [0, 1, 2, 2] if corners == 3 else list(range(corners))]


def _terms(vertices: Tensor, block: Block, signs: Tensor, ranks: Tensor) -> Tensor:
    """For each node of each cell, its normal, one that cannot cancel, and the former's length."""
    element, offsets = ELEMENTS[block.kind], offsets_in_cells(vertices, block.indices)
    shares = element.claims.sum(0) * (element.weights.sum() / element.claims.sum())
    factor = signs[..., None, None] * shares.to(offsets)[:, None]
    own = factor * across(tangents(element.node_slopes, offsets))
    uneven = factor * ranks[:, None, None] * across(tangents(element.middle_slopes, offsets))
    return torch.cat([own, uneven, _length(own.detach())], -1)


def across(frames: Tensor) -> Tensor:
    """To the right of a line, or towards whoever sees a face's corners run anticlockwise."""
    if frames.shape[-1] == 2:
        return torch.stack([frames[..., 0, 1], -frames[..., 0, 0]], -1)
    return torch.linalg.cross(frames[..., 0, :], frames[..., 1, :])


def _length(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)

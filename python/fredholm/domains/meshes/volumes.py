"""The weights of a mesh's vertices: the lengths, areas or volumes of its cells, shared out."""

import math

import torch
from torch import Tensor

from ..._common.checks import holds
from ..._common.tiles import tiles
from .cells import Block
from .elements import ELEMENTS

_FIRST_LOOK = 16  # cells of each type, which nearly always show that a mesh is not flat


def mesh_weights(vertices: Tensor, blocks: list[Block]) -> Tensor:
    """For vertices (..., n, d). A mesh without volume raises, or gets NaN where it cannot."""
    weights = vertices.new_zeros(vertices.shape[:-1])
    for block in blocks:
        shares = _shares(vertices, block).to(vertices.dtype)
        weights = weights.index_add(-1, block.indices.flatten(), shares.flatten(-2))
    is_finite = holds(weights.isfinite())
    if is_finite is None:
        return torch.where((weights != 0).any(-1, keepdim=True), weights, torch.nan)
    if not is_finite:
        raise ValueError(
            f"vertices gives some cells the size {weights[~weights.isfinite()][0].item()}. Remove "
            "the cells whose vertices are not finite, or use float64 if the sizes overflow."
        )
    _check_not_flat(vertices.detach(), blocks)
    return weights


def offsets_in_cells(vertices: Tensor, indices: Tensor) -> Tensor:
    """From each cell's first node to its others: (..., count, nodes - 1, d)."""
    nodes = vertices.index_select(-2, indices.flatten()).unflatten(-2, indices.shape)
    offsets = nodes[..., 1:, :] - nodes[..., :1, :]
    return offsets if offsets.is_mps else offsets.double()  # or a tiny length's square vanishes


def tangents(slopes: Tensor, offsets: Tensor) -> Tensor:
    """At the places of an element's table of slopes: (..., count, places, dimension, d)."""
    table = slopes[..., 1:].flatten(0, 1).to(offsets)
    return (offsets.mT @ table.T).mT.unflatten(-2, slopes.shape[:2])


def _shares(vertices: Tensor, block: Block) -> Tensor:
    """Of each cell's size: (..., count, nodes per cell)."""
    count, nodes = block.indices.shape
    if nodes == block.dimension + 1:
        sizes = spanned(offsets_in_cells(vertices, block.indices)) / math.factorial(nodes)
        return sizes[..., None].expand(*sizes.shape, nodes)
    element, shares = ELEMENTS[block.kind], []
    for piece in tiles(count, math.prod(vertices.shape[:-2]) * 9 * len(element.weights)):
        offsets = offsets_in_cells(vertices, block.indices[piece])
        densities = _densities(tangents(element.slopes, offsets))
        sizes = (densities @ element.weights.to(offsets)).abs()
        claims = densities.abs() @ element.claims.to(offsets)
        total = claims.sum(-1)
        shares.append(claims * (sizes / torch.where(total > 0, total, 1))[..., None])
    return torch.cat(shares, -2)


def _densities(frames: Tensor) -> Tensor:
    """The Jacobian determinants. Their signs count, because a concave cell's map folds over."""
    if frames.shape[-2] == 1:
        return spanned(frames)
    if frames.shape[-2:] == (3, 3):
        first, second, third = frames.unbind(-2)
        return (torch.linalg.cross(first, second) * third).sum(-1)
    if frames.shape[-2] == 3:
        return spanned(frames)
    products = (frames @ frames.mean(-3, keepdim=True).mT).detach()
    turn = products[..., 0, 0] * products[..., 1, 1] - products[..., 0, 1] * products[..., 1, 0]
    return spanned(frames) * turn.sign()


def spanned(edges: Tensor) -> Tensor:
    """The volume of the parallelotope of (..., k, d) edges.

    Gram-Schmidt keeps the digits of thin cells that a Gram determinant would lose.
    """
    size = torch.ones_like(edges[..., 0, 0])
    for _ in range(edges.shape[-2]):
        edge, edges = edges[..., :1, :], edges[..., 1:, :]
        length = torch.linalg.vector_norm(edge, dim=-1, keepdim=True)
        direction = edge / torch.where(length > 0, length, 1)
        edges = edges - (edges * direction).sum(-1, keepdim=True) * direction
        size = size * length[..., 0, 0]
    return size


def _check_not_flat(vertices: Tensor, blocks: list[Block]) -> None:
    some = [b._replace(indices=b.indices[:: -(-len(b.indices) // _FIRST_LOOK)]) for b in blocks]
    if _has_volume(vertices, some).all() or _has_volume(vertices, blocks).all():
        return
    kinds = [block.kind for block in blocks]
    if kinds == ["tetra"]:
        cause = "If they are quadrilaterals, pass {'quad': cells}."
    elif kinds == ["triangle"]:
        cause = "If they are second-order lines, pass {'line3': cells}."
    elif any(kind.startswith(("quad", "hexahedron")) for kind in kinds):
        cause = "Check that the corners of each face are listed in order around it."
    else:
        cause = "Check that the indices belong to these vertices, and that no axis is missing."
    raise ValueError(
        f"cells holds {' and '.join(kinds)} cells that all have no volume on vertices of shape "
        f"{tuple(vertices.shape)}. {cause}"
    )


def _has_volume(vertices: Tensor, blocks: list[Block]) -> Tensor:
    """For each mesh, whether some cell is thicker than the rounding of its coordinates."""
    found = []
    for block in blocks:
        nodes = vertices[..., block.indices, :]
        # Each axis has its own rounding, so a thin layer along an axis is not flat.
        scale = nodes.abs().amax(-2, keepdim=True).clamp_min(torch.finfo(nodes.dtype).tiny)
        scaled = (nodes / scale).flatten(-3, -2)
        own = torch.arange(block.indices.numel(), device=nodes.device).view_as(block.indices)
        sizes = _shares(scaled, block._replace(indices=own)).sum(-1)
        longest = offsets_in_cells(scaled, own).abs().amax((-1, -2))
        noise = torch.finfo(nodes.dtype).eps * longest ** (block.dimension - 1)
        found.append(sizes > 4 * noise / math.factorial(block.dimension))
    return torch.cat(found, -1).any(-1)

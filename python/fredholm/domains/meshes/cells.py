"""Which vertices of a mesh share a cell, read from the forms in which users have that."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._common.arrays import index_tensor, on_host
from ..._common.checks import holds
from .elements import ELEMENTS, FROM_GMSH_ORDER

# By how a name starts, so that the types that cannot be measured have one too.
_DIMENSIONS = {
    0: ("vertex", "empty"),
    1: ("line", "VTK_LAGRANGE_CURVE"),
    2: ("triangle", "quad", "polygon", "pixel", "VTK_LAGRANGE_TRIANGLE", "VTK_LAGRANGE_QUAD"),
}
_SIMPLICES = {2: "line", 3: "triangle", 4: "tetra"}


class Cells(NamedTuple):
    """The cells of a mesh's highest dimension.

    Attributes:
        dimension: their own, such as 2 for a surface in space.
        blocks: for each type of cell, (count, nodes per cell) int64 indices on the host.
    """

    dimension: int
    blocks: tuple[np.ndarray, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        """By default `torch.load` takes no arrays, and a worker would open a file for a tensor."""
        blocks = [(block.tobytes(), block.dtype.str, block.shape) for block in self.blocks]
        return cells_of_bytes, (self.dimension, blocks)


def cells_of_bytes(dimension: int, blocks: list[tuple[bytes, str, tuple[int, ...]]]) -> Cells:
    arrays = [np.frombuffer(data, dtype).reshape(shape) for data, dtype, shape in blocks]
    return Cells(dimension, tuple(arrays))


class Block(NamedTuple):
    """Cells of one type. It is a name in `ELEMENTS`, or "simplex" beyond three dimensions."""

    kind: str
    dimension: int
    indices: Tensor  # (count, nodes per cell), on the device of the vertices


def read_cells(cells: Any, vertices: Tensor) -> list[Block]:
    """The checked cells of the highest dimension, from simplices or from {type: indices}."""
    if not isinstance(cells, Mapping):
        return [_simplices(index_tensor("cells", cells), vertices)]
    for kind in cells:
        if not isinstance(kind, str):
            raise TypeError(
                f"cells has the key {kind!r}, but it must be meshio's name of a type of cell, such "
                "as 'triangle'."
            )
    dimensions = {kind: _dimension_of(kind) for kind, own in cells.items() if _has_any(own)}
    highest = max([0, *dimensions.values()])
    if highest == 0:
        raise ValueError(
            f"cells has no lines, faces or solids under its keys {list(cells)}. For points without "
            "cells, use Points.from_samples."
        )
    return [
        _named(kind, cells[kind], vertices) for kind, own in dimensions.items() if own == highest
    ]


def kept_cells(blocks: list[Block]) -> Cells | None:
    """None where indices cannot be read."""
    if not all([holds(block.indices[:1] >= 0) for block in blocks]):
        return None
    return Cells(blocks[0].dimension, tuple(on_host(block.indices) for block in blocks))


def _has_any(indices: Any) -> bool:
    return not hasattr(indices, "__len__") or len(indices) > 0


def _dimension_of(kind: str) -> int:
    return min([3, *[own for own, starts in _DIMENSIONS.items() if kind.startswith(starts)]])


def _simplices(indices: Tensor, vertices: Tensor) -> Block:
    dimension = vertices.shape[-1]
    if indices.dim() != 2 or not 2 <= indices.shape[1] <= dimension + 1 or len(indices) == 0:
        fitting = [
            f"{{{kind!r}: cells}}"
            for kind, element in ELEMENTS.items()
            if indices.shape[1:] == (element.nodes,) and element.dimension <= dimension
        ]
        raise ValueError(
            f"cells has shape {tuple(indices.shape)}, but simplices in {dimension} dimensions are "
            f"(count, k) with count >= 1 and 2 <= k <= {dimension + 1}. Name the type of other "
            f"cells, as in {' or '.join(fitting) or '{type: cells}'}."
        )
    corners = indices.shape[1]
    return Block(
        _SIMPLICES.get(corners, "simplex"), corners - 1, _placed("cells", indices, vertices)
    )


def _named(kind: str, given: Any, vertices: Tensor) -> Block:
    if kind not in ELEMENTS:
        raise ValueError(
            f"cells has the type {kind!r}, but it must be one of {', '.join(ELEMENTS)}. Split such "
            "cells, or pass your own weights to fh.Points."
        )
    name, element = f"cells[{kind!r}]", ELEMENTS[kind]
    indices = index_tensor(name, given)
    if indices.dim() != 2 or indices.shape[1] != element.nodes:
        raise ValueError(
            f"{name} has shape {tuple(indices.shape)}, but it must be (count, {element.nodes}). "
            "Give one row of indices per cell."
        )
    if element.dimension > vertices.shape[-1]:
        raise ValueError(
            f"{name} has {element.dimension} dimensions but vertices has shape "
            f"{tuple(vertices.shape)}. Pass all coordinates."
        )
    indices = _placed(name, indices, vertices)
    if kind in FROM_GMSH_ORDER:
        reordered = indices[:, FROM_GMSH_ORDER[kind]]
        bends = [_bend(kind, own, vertices) for own in (reordered, indices)]
        indices = torch.where(bends[0] < bends[1], reordered, indices)
    return Block(kind, element.dimension, indices)


def _placed(name: str, indices: Tensor, vertices: Tensor) -> Tensor:
    count = vertices.shape[-2]
    if holds((indices >= 0) & (indices < count)) is False:
        raise ValueError(
            f"{name} has indices from {int(indices.min())} to {int(indices.max())}, but there are "
            f"{count} vertices. Indices count from 0, and vertices is (n, d)."
        )
    return indices.to(vertices.device)


def _bend(kind: str, indices: Tensor, vertices: Tensor) -> Tensor:
    """How far the nodes lie from those of straight cells, which is far in the wrong order."""
    element, nodes = ELEMENTS[kind], vertices.detach()[..., indices, :]
    nodes = nodes - nodes[..., :1, :]
    return (nodes - element.straight.to(nodes) @ nodes[..., : element.corners, :]).abs().sum()

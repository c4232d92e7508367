"""Reads cells from the forms in which users and their files have them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._common.arrays import index_tensor, on_host
from ..._common.checks import holds
from ..._common.groups import first_equal
from .cells import Block
from .elements import ELEMENTS, FROM_GMSH_ORDER
from .polygons import triangulated

# By how a name starts, so that the types that cannot be measured have one too.
_DIMENSIONS = {
    0: ("vertex", "empty"),
    1: ("line", "VTK_LAGRANGE_CURVE"),
    2: ("triangle", "quad", "polygon", "pixel", "VTK_LAGRANGE_TRIANGLE", "VTK_LAGRANGE_QUAD"),
}
_SIMPLICES = {2: "line", 3: "triangle", 4: "tetra"}
_LAGRANGE = {
    "VTK_LAGRANGE_CURVE": "line",
    "VTK_LAGRANGE_TRIANGLE": "triangle",
    "VTK_LAGRANGE_QUADRILATERAL": "quad",
    "VTK_LAGRANGE_TETRAHEDRON": "tetra",
    "VTK_LAGRANGE_HEXAHEDRON": "hexahedron",
    "VTK_LAGRANGE_WEDGE": "wedge",
    "VTK_LAGRANGE_PYRAMID": "pyramid",
}
_BOXES = {"pixel": ("quad", [0, 1, 3, 2]), "voxel": ("hexahedron", [0, 1, 3, 2, 4, 5, 7, 6])}
_SAMPLE = 256  # cells, which show the order of the nodes


def read_cells(cells: Any, vertices: Tensor, masked: np.ndarray | None) -> list[Block]:
    """The distinct cells of the highest dimension, but for those with a `masked` vertex."""
    if isinstance(cells, Mapping):
        named = _of_highest_dimension(cells).items()
        blocks = [block for kind, own in named for block in _named(kind, own, vertices)]
    else:
        blocks = [_simplices(_whole_rows("cells", cells), vertices)]
    joined = []
    for kind in dict.fromkeys([block.kind for block in blocks]):
        indices = torch.cat([block.indices for block in blocks if block.kind == kind])
        if masked is not None:
            indices = indices[~torch.from_numpy(masked).to(indices.device)[indices].any(1)]
        if len(indices) > 0:
            joined.append(Block(kind, blocks[0].dimension, _distinct(indices)))
    if not joined:
        raise ValueError("cells has no cell whose corners are all unmasked. Check the masks.")
    return joined


def _of_highest_dimension(cells: Mapping[Any, Any]) -> dict[str, Any]:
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
    return {kind: cells[kind] for kind, own in dimensions.items() if own == highest}


def _has_any(indices: Any) -> bool:
    return not hasattr(indices, "__len__") or len(indices) > 0


def _dimension_of(kind: str) -> int:
    return min([3, *[own for own, starts in _DIMENSIONS.items() if kind.startswith(starts)]])


def _is_masked(given: Any) -> bool:
    return not torch.compiler.is_compiling() and np.ma.is_masked(given) and given.ndim == 2


def _whole_rows(name: str, given: Any) -> Tensor:
    if not _is_masked(given):
        return index_tensor(name, given)
    if (is_partial := given.mask.any(1) & ~given.mask.all(1)).any():
        raise ValueError(
            f"{name}[{is_partial.argmax()}] has some masked indices, which only a face can have. "
            "Mask the whole cell, or pass faces with fewer corners as {'polygon': cells}."
        )
    return index_tensor(name, given.data[~given.mask.any(1)])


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
    corners, indices = indices.shape[1], _placed("cells", indices, vertices)
    if corners == 4 and holds(indices[:1] >= 0) and _are_quadrilaterals(indices):
        raise ValueError(
            f"cells has shape {tuple(indices.shape)}, which means tetrahedra, but its cells meet "
            "as quadrilaterals do. Pass {'quad': cells}, or else {'tetra': cells}."
        )
    return Block(_SIMPLICES.get(corners, "simplex"), corners - 1, indices)


def _are_quadrilaterals(indices: Tensor) -> bool:
    """Those share their sides but not their diagonals, and at most four meet at a usual vertex."""
    if indices.numel() > 9 * int(indices.max() + 1):
        return False
    indices = _distinct(indices)
    pairs = indices[:, [[0, 1], [1, 2], [2, 3], [3, 0], [0, 2], [1, 3]]].sort(2).values
    firsts = first_equal(pairs.flatten(0, 1))
    is_shared = firsts.bincount()[firsts].view(-1, 6) > 1
    return bool(is_shared[:, :4].sum() > 10 * is_shared[:, 4:].sum())


def _named(kind: str, given: Any, vertices: Tensor) -> Iterator[Block]:
    name = f"cells[{kind!r}]"
    if _dimension_of(kind) > vertices.shape[-1]:
        raise ValueError(
            f"{name} has {_dimension_of(kind)} dimensions but vertices has shape "
            f"{tuple(vertices.shape)}. Pass all coordinates."
        )
    if kind.startswith("polygon") or (kind in ("triangle", "quad") and _is_masked(given)):
        yield from _faces(name, given, vertices)
        return
    if kind not in ELEMENTS and kind not in _LAGRANGE and kind not in _BOXES:
        raise ValueError(
            f"cells has the type {kind!r}, but it must be one of "
            f"{', '.join([*ELEMENTS, 'polygon', *_BOXES, *_LAGRANGE])}. Split such cells, or pass "
            "your own weights to fh.Points."
        )
    indices = _whole_rows(name, given)
    own, order = _BOXES.get(kind, (_LAGRANGE.get(kind, kind), None))
    forms = [k for k in ELEMENTS if k == own or (kind in _LAGRANGE and k.startswith(own))]
    fitting = [k for k in forms if indices.shape[1:] == (ELEMENTS[k].nodes,)]
    if not fitting:
        counts = " or ".join([f"(count, {ELEMENTS[k].nodes})" for k in forms])
        raise ValueError(
            f"{name} has shape {tuple(indices.shape)}, but it must be {counts}. Give one row of "
            "indices per cell."
        )
    own, indices = fitting[0], _placed(name, indices, vertices)
    if order is not None:
        indices = indices[:, order]
    elif ELEMENTS[own].order > (1 if kind in _LAGRANGE else 2):
        indices = indices[:, _order_of_nodes(name, own, indices, vertices)]
    elif own in FROM_GMSH_ORDER:
        reordered = indices[:, FROM_GMSH_ORDER[own]]
        bends = [_bend(own, one, vertices) for one in (reordered, indices)]
        indices = torch.where(bends[0] < bends[1], reordered, indices)
    yield Block(own, ELEMENTS[own].dimension, indices)


def _faces(name: str, given: Any, vertices: Tensor) -> Iterator[Block]:
    """Faces with any number of corners: an array, which may be masked, or a list of rows."""
    if isinstance(given, list | tuple):
        sizes = sorted({len(row) for row in given})
        arrays = [np.array([row for row in given if len(row) == size]) for size in sizes]
    elif _is_masked(given):
        counts = given.count(1)
        arrays = [given[counts == k].compressed().reshape(-1, k) for k in set(counts) - {0}]
    else:
        arrays = [given]
    for array in arrays:
        indices = index_tensor(name, array)
        if indices.dim() != 2 or indices.shape[1] < 3 or vertices.shape[-1] > 3:
            raise ValueError(
                f"{name} has faces of shape {tuple(indices.shape)} in {vertices.shape[-1]} "
                "dimensions. Give rows of at least 3 corners, in the plane or in space."
            )
        indices = _distinct(_placed(name, indices, vertices))
        if indices.shape[1] == 4:
            yield Block("quad", 2, indices)
        else:
            yield Block("triangle", 2, triangulated(indices, _first_mesh(vertices)))


def _first_mesh(vertices: Tensor) -> Tensor:
    return vertices.detach() if vertices.dim() == 2 else vertices.detach()[0]


def _placed(name: str, indices: Tensor, vertices: Tensor) -> Tensor:
    count = vertices.shape[-2]
    if holds((indices >= 0) & (indices < count)) is False:
        raise ValueError(
            f"{name} has indices from {int(indices.min())} to {int(indices.max())}, but there are "
            f"{count} vertices. Indices count from 0, and vertices is (n, d)."
        )
    return indices.to(vertices.device)


def _distinct(indices: Tensor) -> Tensor:
    """Where they cannot be read, a repeated cell shrinks to a point instead."""
    firsts = first_equal(indices.sort(1).values)
    is_first = firsts == torch.arange(len(firsts), device=firsts.device)
    if (are_all := holds(is_first)) is None:
        return torch.where(is_first[:, None], indices, indices[:, :1])
    return indices if are_all else indices[is_first]


def _bend(kind: str, indices: Tensor, vertices: Tensor) -> Tensor:
    """How far the nodes lie from those of straight cells, which is far in the wrong order."""
    element, nodes = ELEMENTS[kind], vertices.detach()[..., indices, :]
    nodes = nodes - nodes[..., :1, :]
    return (nodes - element.straight.to(nodes) @ nodes[..., : element.corners, :]).abs().sum()


def _order_of_nodes(name: str, kind: str, indices: Tensor, vertices: Tensor) -> list[int]:
    """Every format starts with the corners. The other nodes go to the places that they are near."""
    from scipy.optimize import linear_sum_assignment  # which takes a while to import

    element = ELEMENTS[kind]
    some = _first_mesh(vertices)[indices[:: len(indices) // _SAMPLE + 1]]
    if holds(some.isfinite()) is None:
        raise ValueError(
            f"{name} has nodes whose order is read from the vertices, which a compiled or mapped "
            "function cannot do. Build the mesh outside that function."
        )
    nodes = np.nan_to_num(on_host(some).astype(float))
    nodes = nodes - nodes[:, :1]
    nodes = nodes / np.abs(nodes).max((1, 2), keepdims=True).clip(min=1e-300)
    # In coordinates that make each straight cell round, a thin direction counts like the others.
    corners = nodes[:, : element.corners]
    inverse = np.linalg.pinv(corners, 1e-2 if element.dimension < nodes.shape[2] else 1e-7)
    found = nodes[:, element.corners :] @ inverse
    straight = element.straight.numpy()[element.corners :] @ corners @ inverse
    _, order = linear_sum_assignment(np.einsum("cia,cja->ij", straight, found), maximize=True)
    return [*range(element.corners), *(order + element.corners).tolist()]

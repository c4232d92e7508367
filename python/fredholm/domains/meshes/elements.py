"""Reference cells, with meshio's names and order of nodes, and tables of their shape functions."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Element(NamedTuple):
    """The tables are in float64 on the CPU, and q counts the points of a Gauss rule."""

    dimension: int
    corners: int
    nodes: int
    order: int
    weights: Tensor  # (q,) of the rule
    slopes: Tensor  # (q, dimension, nodes) of the shape functions
    claims: Tensor  # (q, nodes), never negative: how a cell's volume is divided among its nodes
    node_slopes: Tensor  # (nodes, dimension, nodes), where each node takes its normal
    middle_slopes: Tensor  # (1, dimension, nodes)
    straight: Tensor  # (nodes, corners), which places the nodes of a cell with straight edges
    places: Tensor  # (nodes, dimension)
    exponents: Tensor  # (nodes, dimension), of the monomials that span the shape functions
    coefficients: Tensor  # (monomials, nodes), of the shape functions


# Each shape has its corners, and then the corners between which each further node lies. The third
# coordinate of the pyramid is the depth below its apex.
_SHAPES: dict[str, tuple[list[tuple[int, ...]], str]] = {
    "line": ([(0,), (1,)], "01"),
    "triangle": ([(0, 0), (1, 0), (0, 1)], "01 12 20"),
    "quad": ([(0, 0), (1, 0), (1, 1), (0, 1)], "01 12 23 30 0123"),
    "tetra": ([(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)], "01 12 20 03 13 23"),
    "hexahedron": (
        [(x, y, z) for z in (0, 1) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))],
        "01 12 23 30 45 56 67 74 04 15 26 37 0374 1265 0154 3267 0123 4567 01234567",
    ),
    "wedge": (
        [(x, y, z) for z in (0, 1) for x, y in ((0, 0), (1, 0), (0, 1))],
        "01 12 20 34 45 53 03 14 25 0143 1254 2035",
    ),
    "pyramid": (
        [(-1, -1, 1), (1, -1, 1), (1, 1, 1), (-1, 1, 1), (0, 0, 0)],
        "01 12 23 30 04 14 24 34 0123",
    ),
}
_SECOND_ORDER = {
    "line": (3,),
    "triangle": (6,),
    "quad": (8, 9),
    "tetra": (10,),
    "hexahedron": (20, 27),
    "wedge": (15, 18),
    "pyramid": (13, 14),
}
# Formats order these nodes differently, so a mesh's own order is read from its vertices.
_THIRD_ORDER = {"line": 4, "triangle": 10, "quad": 16, "tetra": 20, "hexahedron": 64, "wedge": 40}
# meshio leaves these two in Gmsh's order when it reads a Gmsh file, and in VTK's otherwise.
FROM_GMSH_ORDER = {
    "wedge18": [0, 1, 2, 3, 4, 5, 6, 9, 7, 12, 14, 13, 8, 10, 11, 15, 17, 16],
    "pyramid14": [0, 1, 2, 3, 4, 5, 8, 10, 6, 7, 9, 11, 12, 13],
}


def _exponents(shape: str, dimension: int, order: int, count: int) -> np.ndarray:
    """Of the monomials that span the shape functions: (count, dimension)."""
    powers: list[tuple[int, ...]] = list(itertools.product(range(order + 1), repeat=dimension))
    if shape in ("triangle", "tetra"):
        powers = [p for p in powers if sum(p) <= order]
    elif shape == "wedge":
        powers = [p for p in powers if p[0] + p[1] <= order]
    elif shape == "pyramid":  # only rational functions fit both its triangles and its square
        powers = [(i, j, k - min(i, j)) for i, j, k in powers if max(i, j) + k <= order]
    if len(powers) > count:  # a cell without nodes inside its faces lacks the highest terms
        if shape == "wedge":
            powers = [p for p in powers if sum(p) < 4]
        else:
            powers = [p for p in powers if p.count(2) < 2]
    return np.array(powers)


def gauss_rule(shape: str, dimension: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The product rule of the unit cube, collapsed onto the shape."""
    nodes, own = np.polynomial.legendre.leggauss(count)
    places = np.indices([count] * dimension).reshape(dimension, -1).T
    x, weights = (nodes[places] + 1) / 2, (own[places] / 2).prod(1)
    if shape == "pyramid":
        x[:, :2] = (2 * x[:, :2] - 1) * x[:, 2:]
        return x, weights * 4 * x[:, 2] ** 2
    for axis in range(1, {"triangle": 2, "wedge": 2, "tetra": 3}.get(shape, 1)):
        room = 1 - x[:, :axis].sum(1)
        x[:, axis] *= room
        weights = weights * room
    return x, weights


def _monomials(x: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """At the apex of a pyramid, 0 / 0 has the limit 0."""
    is_pole = (x[:, None] == 0) & (exponents < 0)
    return (np.where(is_pole, 1, x[:, None]) ** exponents).prod(2)


def _claims(values: np.ndarray, weights: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """For higher orders, whose shape functions integrate to 0 or less at some nodes.

    Their squares take their place, which gives Simpson's rule on lines, squares and cubes. A tilt
    then keeps linear functions exact on the pyramid, which has no symmetry that would.
    """
    claims = weights[:, None] * values**2
    if (integrals := weights @ values).min() > 1e-9:
        return claims * (integrals / claims.sum(0))
    offsets = nodes - weights @ values @ nodes / weights.sum()
    moments = claims.sum(0) * offsets.T
    return claims * (1 - offsets @ np.linalg.solve(moments @ offsets, moments.sum(1)))


def _straight(shape: str, corners: np.ndarray, order: int, count: int) -> np.ndarray:
    if order == 3:  # the corners' shape functions at the other places of a lattice
        linear = _exponents(shape, corners.shape[1], 1, len(corners))
        lattice = _exponents(shape, corners.shape[1], order, count) / order
        rows = _monomials(lattice, linear) @ np.linalg.inv(_monomials(corners, linear))
        return np.r_[np.eye(len(corners)), rows[rows.max(1) < 0.9]]
    straight = np.eye(count, len(corners))
    for row, ends in zip(straight[len(corners) :], _SHAPES[shape][1].split(), strict=False):
        row[[int(end) for end in ends]] = 1 / len(ends)
    return straight


def _element(shape: str, order: int, count: int) -> Element:
    corners = np.array(_SHAPES[shape][0], dtype=float)
    dimension, straight = corners.shape[1], _straight(shape, corners, order, count)
    nodes, exponents = straight @ corners, _exponents(shape, dimension, order, count)
    coefficients = np.linalg.inv(_monomials(nodes, exponents))

    def slopes(x: np.ndarray) -> np.ndarray:
        steps = np.eye(dimension, dtype=int)
        lowered = [_monomials(x, exponents - step) * (exponents @ step) for step in steps]
        return np.stack(lowered, 1) @ coefficients

    # The rule is exact for every volume, and fine enough for lengths and areas, which have roots.
    x, weights = gauss_rule(shape, dimension, {1: 4, 2: 3, 3: 2}[dimension] * order)
    values, middle = _monomials(x, exponents) @ coefficients, corners.mean(0, keepdims=True)
    claims = weights[:, None] * values if order == 1 else _claims(values, weights, nodes)
    own_places = middle.repeat(count, 0) if order == 1 else nodes
    tables = (weights, slopes(x), claims, slopes(own_places), slopes(middle), straight)
    arrays = (*tables, nodes, exponents, coefficients)
    tensors = [torch.from_numpy(np.ascontiguousarray(t)) for t in arrays]
    return Element(dimension, len(corners), count, order, *tensors)


ELEMENTS = {
    f"{shape}{count if order > 1 else ''}": _element(shape, order, count)
    for shape, (corners, _) in _SHAPES.items()
    for order, counts in enumerate(
        ([len(corners)], _SECOND_ORDER[shape], [_THIRD_ORDER.get(shape)]), 1
    )
    for count in counts
    if count is not None
}

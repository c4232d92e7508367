"""Plates with a void, solved by linear finite elements, for plates.py.

Each is the unit square. Its lower edge is clamped, and its upper edge is pulled.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import spsolve
from torch import Tensor

import fredholm as fh

Array = NDArray[np.float64]

RAYS, RINGS = 64, 10
POISSON = 0.3
STIFFNESS = np.array([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]])


def triangles() -> NDArray[np.int64]:
    nodes = np.arange(RINGS * RAYS).reshape(RINGS, RAYS)
    following = np.roll(nodes, -1, 1)
    corners = (nodes[:-1], nodes[1:], following[1:], following[:-1])
    return np.stack(corners, -1).reshape(-1, 4)[:, [[0, 1, 2], [0, 2, 3]]].reshape(-1, 3)


def vertices(draws: np.random.Generator) -> Array:
    """Rings from the rim of a random void out to the square."""
    angles, waves = 2 * np.pi * np.arange(RAYS) / RAYS, np.arange(1, 5)[:, None]
    sizes, phases = draws.normal(size=(4, 1)) / waves, draws.uniform(0, 2 * np.pi, (4, 1))
    rim = 0.28 + 0.08 * np.tanh((sizes * np.cos(waves * angles + phases)).sum(0) / 2)
    directions = np.stack([np.cos(angles), np.sin(angles)], 1)
    edge, shares = 0.5 / np.abs(directions).max(1), np.linspace(0, 1, RINGS)[:, None] ** 1.5
    radii = rim + shares * (edge - rim)
    return (0.5 + radii[..., None] * directions).reshape(-1, 2).clip(0, 1)


def stress(points: Array, cells: NDArray[np.int64]) -> Array:
    """Von Mises's, at the nodes."""
    corners = np.concatenate([np.ones((len(cells), 3, 1)), points[cells]], 2)
    areas, slopes = np.linalg.det(corners) / 2, np.linalg.inv(corners)[:, 1:]
    strains = np.zeros((len(cells), 3, 3, 2))  # of each corner's two displacements
    strains[:, 0, :, 0] = strains[:, 2, :, 1] = slopes[:, 0]
    strains[:, 1, :, 1] = strains[:, 2, :, 0] = slopes[:, 1]
    by_unknown, unknowns = (
        strains.reshape(-1, 3, 6),
        np.stack([2 * cells, 2 * cells + 1], 2).reshape(-1, 6),
    )
    entries = areas[:, None, None] * by_unknown.transpose(0, 2, 1) @ STIFFNESS @ by_unknown
    places = (np.repeat(unknowns, 6, 1).ravel(), np.tile(unknowns, 6).ravel())
    matrix = sparse.csr_matrix((entries.ravel(), places))

    top = np.flatnonzero(points[:, 1] > 1 - 1e-9)
    top = top[points[top, 0].argsort()]
    lengths, forces = np.diff(points[top, 0]), np.zeros(points.size)
    forces[2 * top + 1] = (np.append(lengths, 0) + np.append(0, lengths)) / 2
    is_free, moves = np.repeat(points[:, 1] > 1e-9, 2), np.zeros(points.size)
    moves[is_free] = spsolve(matrix[is_free][:, is_free].tocsc(), forces[is_free])

    xx, yy, xy = (STIFFNESS @ by_unknown @ moves[unknowns][..., None])[..., 0].T
    in_cells = np.sqrt(xx**2 - xx * yy + yy**2 + 3 * xy**2)
    totals, volumes = (np.bincount(cells.ravel(), t.repeat(3)) for t in (areas * in_cells, areas))
    return totals / volumes


def generated(count: int) -> dict[str, Tensor]:
    """The points (count, n, 2), and the weights and the stress (count, n)."""
    draws, cells = np.random.default_rng(0), triangles()
    points = np.stack([vertices(draws) for _ in range(count)])
    mesh = fh.Points.from_mesh(points, cells).to(torch.float32)
    stresses = np.stack([stress(one, cells) for one in points])
    return {
        "points": mesh.points,
        "weights": mesh.weights,
        "stress": torch.tensor(stresses).float(),
    }

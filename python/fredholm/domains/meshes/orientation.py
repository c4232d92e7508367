"""Which side of a curve or a surface is the outside.

A border is an end of a line or an edge of a face. A part is a set of cells that are joined across
borders that have exactly two cells. It is closed if it passes each border equally often both ways.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._common.checks import WAITING
from ..._common.groups import components, first_equal


class _Borders(NamedTuple):
    cells: np.ndarray
    keys: np.ndarray  # equal for the same border of different cells, and ascending
    directions: np.ndarray  # 1 or -1
    ends: np.ndarray  # (count, 1 or 2) vertices


@torch.library.custom_op("fredholm::orientation", mutates_args=(), tags=WAITING)
def orientation(vertices: Tensor, outlines: Tensor) -> tuple[Tensor, Tensor]:
    """For each vertex, one that stands for all at its place. For each cell, -1 to turn it, else 1.

    `vertices` is (..., n, d), and `outlines` is (count, 2) for lines or (count, 4) for faces. It is
    an op so that compiled and vmapped functions can call it.
    """
    places, signs = _results(vertices, outlines)
    meshes = vertices.reshape(-1, *vertices.shape[-2:]).cpu().double().numpy()
    for index, mesh in enumerate(meshes):
        own = _places(mesh, outlines.cpu().numpy())
        places.view(len(meshes), -1)[index] = torch.from_numpy(own)
        signs.view(len(meshes), -1)[index] = torch.from_numpy(
            _signs(mesh, own[outlines.cpu().numpy()])
        )
    return places, signs


def _results(vertices: Tensor, outlines: Tensor) -> tuple[Tensor, Tensor]:
    shapes = (vertices.shape[:-1], (*vertices.shape[:-2], outlines.shape[0]))
    places, signs = (vertices.new_empty(shape, dtype=torch.int64) for shape in shapes)
    return places, signs


def _mapped(info: Any, axes: tuple[int | None, ...], *tensors: Tensor) -> Any:
    batches = [
        t.expand(info.batch_size, *t.shape) if axis is None else t.movedim(axis, 0)
        for t, axis in zip(tensors, axes, strict=True)
    ]
    results = [orientation(*own) for own in zip(*batches, strict=True)]
    return tuple(torch.stack(column) for column in zip(*results, strict=True)), (0, 0)


orientation.register_fake(_results)
orientation.register_vmap(_mapped)


def _places(vertices: np.ndarray, outlines: np.ndarray) -> np.ndarray:
    """Joins the vertices on open borders that are equal, or differ only by rounding.

    Closed bodies that touch stay apart.
    """
    from scipy.spatial import KDTree  # which takes a while to import

    places, borders = np.arange(len(vertices)), _borders(outlines, len(vertices))
    rim = np.unique(borders.ends[np.bincount(borders.keys)[borders.keys] == 1])
    if len(rim) > 0:
        places[rim] = rim[first_equal(torch.from_numpy(vertices[rim] + 0.0).view(torch.int64))]
        borders = _borders(places[outlines], len(vertices))
    rim = np.unique(borders.ends[np.bincount(borders.keys)[borders.keys] == 1])
    if len(rim) == 0 or not np.isfinite(vertices[outlines]).all():
        return places
    spacing = np.median(np.linalg.norm(vertices[outlines[:, 1]] - vertices[outlines[:, 0]], axis=1))
    gap = min(1e-6 * np.abs(vertices[rim]).max(), 1e-2 * spacing)
    groups = _components(len(rim), *KDTree(vertices[rim]).query_pairs(gap, output_type="ndarray").T)
    joined = np.arange(len(vertices))
    joined[rim] = rim[groups]
    return joined[places]


def _borders(outlines: np.ndarray, vertices: int) -> _Borders:
    """Those of the cells that have not collapsed."""
    following = np.roll(outlines, -1, axis=1)
    is_kept = outlines != following
    is_kept &= is_kept.sum(1, keepdims=True) >= min(outlines.shape[1], 3)
    cells, sides = is_kept.nonzero()
    start, end = outlines[is_kept], following[is_kept]
    if outlines.shape[1] == 2:
        keys, directions, ends = start, 2 * sides - 1, start[:, None]
    else:
        keys = np.minimum(start, end) * vertices + np.maximum(start, end)
        directions, ends = np.sign(end - start), np.stack([start, end], 1)
    order = keys.argsort()
    ranks = (np.diff(keys[order], prepend=-1) != 0).cumsum() - 1
    return _Borders(cells[order], ranks, directions[order], ends[order])


def _components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return components(count, torch.from_numpy(first), torch.from_numpy(second)).numpy()


def _signs(vertices: np.ndarray, outlines: np.ndarray) -> np.ndarray:
    borders = _borders(outlines, len(vertices))
    parts, signs = _consistent(borders, len(outlines))
    # An open part keeps the side that most of its cells have.
    signs *= np.where(np.bincount(parts, signs) < 0, -1, 1)[parts]
    owners = parts[borders.cells]
    passes = np.unique(owners * len(borders.keys) + borders.keys, return_inverse=True)[1]
    is_left_open = np.bincount(passes, borders.directions * signs[borders.cells])[passes] != 0
    is_closed = np.isin(parts, np.setdiff1d(owners, owners[is_left_open]))
    if is_closed.any():
        corners = vertices[outlines[is_closed]]
        signs[is_closed] = _outward(corners, parts[is_closed], signs[is_closed])
    return signs


def _consistent(borders: _Borders, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The part of each cell, and signs with which neighbours agree.

    Both sides of every cell are nodes of a graph. A part has two components in it, unless it has
    only one side, like a Möbius strip. Such a part stays as it is.
    """
    pairs = np.flatnonzero(np.bincount(borders.keys)[borders.keys] == 2)
    first, second = borders.cells[pairs[::2]], borders.cells[pairs[1::2]]
    turn = count * (borders.directions[pairs[::2]] == borders.directions[pairs[1::2]])
    sides = _components(
        2 * count, np.r_[first, first + count], np.r_[second + turn, second + count - turn]
    )
    front, back = sides[:count], sides[count:]
    return np.minimum(front, back), np.where(front <= back, 1, -1)


def _outward(corners: np.ndarray, parts: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """The signs that turn closed parts away from the solid that they bound together.

    A part that lies inside an odd number of others is the wall of a hole, and faces into it.
    """
    _, first, parts, counts = np.unique(
        parts, return_index=True, return_inverse=True, return_counts=True
    )
    probes = corners[first].mean(1)
    volumes = sum(_determinants(s) for s in _simplices(corners - probes[parts, None]))
    signs = signs * np.where(np.bincount(parts, signs * volumes) < 0, -1, 1)[parts]
    order, starts = parts.argsort(), counts.cumsum() - counts
    low = np.minimum.reduceat(corners.min(1)[order], starts)
    high = np.maximum.reduceat(corners.max(1)[order], starts)
    turns = np.ones(len(first), dtype=np.int64)
    for outer, own in enumerate(np.split(order, starts[1:])):
        for inner in np.flatnonzero(((low > low[outer]) & (high < high[outer])).all(1)):
            if signs[own] @ _windings(corners[own] - probes[inner]) > 0.5:
                turns[inner] *= -1
    return signs * turns[parts]


def _simplices(corners: np.ndarray) -> list[np.ndarray]:
    return [corners] if corners.shape[1] == 2 else [corners[:, :3], corners[:, [0, 2, 3]]]


def _determinants(rows: np.ndarray) -> np.ndarray:
    if rows.shape[1] == 2:
        return rows[:, 0, 0] * rows[:, 1, 1] - rows[:, 0, 1] * rows[:, 1, 0]
    return (np.cross(rows[:, 0], rows[:, 1]) * rows[:, 2]).sum(1)


def _windings(corners: np.ndarray) -> np.ndarray:
    """The signed share of all directions in which each cell is seen from the origin."""
    angles = np.zeros(len(corners))
    lengths = np.linalg.norm(corners, axis=2, keepdims=True)
    for rays in _simplices(corners / np.where(lengths > 0, lengths, 1)):
        cosines = (rays * np.roll(rays, 1, axis=1)).sum(2)
        # The angle of a line, or half the solid angle of a triangle.
        along = cosines[:, 0] if rays.shape[1] == 2 else 1 + cosines.sum(1)
        angles += np.arctan2(_determinants(rays), along)
    return angles / (2 * np.pi)

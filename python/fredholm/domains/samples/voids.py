"""The parts of a box that samples leave empty, such as the hole in a plate.

A cell reaches into a void if it is much longer than is usual around it. Lengths are compared, and
not volumes or gaps, so that stretched and graded samples have no voids.
"""

import numpy as np

from .polytopes import Polytopes
from .voronoi import Voronoi

_VOID = 2.0  # times the usual reach, beyond which a cell is cut
_CLEAR_VOID = 3.0  # the same for a warning, which chance must not raise
_LEAST_RIM = 12  # cells; where samples thin out gradually, only a few are long
_GAPS_AROUND = 16  # on each side of a gap on a line
_VOID_GAP = 20.0  # times their mean; random points have one in about a million gaps


def void_share(diagram: Voronoi) -> float:
    """The share of the box in cells that clearly reach into a void."""
    usual = _usual_reaches(diagram)
    # Between clusters, chance leaves spaces as large as the cells that make up most of the box.
    order = usual.argsort()
    middle = np.searchsorted(diagram.volumes[order].cumsum(), diagram.volumes.sum() / 2)
    is_long = diagram.reaches > _CLEAR_VOID * np.maximum(usual, usual[order[middle]])
    if is_long.sum() < _LEAST_RIM:
        return 0.0
    return float(diagram.volumes[is_long].sum() / diagram.volumes.sum())


def volumes_without_voids(sites: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """The Voronoi volumes in the box from 0 to `extent`. A cell at a void ends at its site."""
    # In a wider box, the outside is a void even where the samples come near a face.
    diagram = Voronoi(sites, -extent / 2, 1.5 * extent)
    usual, volumes = _usual_reaches(diagram), diagram.volumes.copy()
    room = np.minimum(sites, extent - sites).min(1)
    for own, cells in diagram.cells(
        np.flatnonzero(diagram.reaches > np.minimum(_VOID * usual, room))
    ):
        heights = np.concatenate([extent - sites[own], sites[own]], 1)
        is_near = heights <= usual[own, None]  # there the samples do fill the box
        _cut_by_faces(cells, heights, is_near)
        _cut_off_voids(cells, usual[own])
        _cut_by_faces(cells, heights, ~is_near)
        volumes[own] = cells.volumes()
    return volumes


def void_share_on_line(gaps: np.ndarray) -> float:
    """`void_share` for the lengths into which sites divide an interval."""
    is_long = gaps > _VOID_GAP * gaps[~_is_void_gap(gaps)].max()
    return float(gaps[is_long].sum() / gaps.sum())


def lengths_without_voids(gaps: np.ndarray) -> np.ndarray:
    """`volumes_without_voids` for the lengths into which sites divide an interval."""
    shares = np.where(_is_void_gap(gaps), 0, gaps / 2)
    ends = gaps[[0, -1]]
    shares[[0, -1]] = np.where(ends <= gaps[[1, -2]], ends, 0)
    lengths = shares[:-1] + shares[1:]
    return np.where(lengths > 0, lengths, lengths[lengths > 0].min())  # a lone site stays present


def _is_void_gap(gaps: np.ndarray) -> np.ndarray:
    places, total = np.arange(len(gaps)), np.r_[0, gaps.cumsum()]
    first, last = (
        np.maximum(places - _GAPS_AROUND, 0),
        np.minimum(places + _GAPS_AROUND + 1, len(gaps)),
    )
    before = (total[places] - total[first]) / np.maximum(places - first, 1)
    after = (total[last] - total[places + 1]) / np.maximum(last - places - 1, 1)
    return (gaps > _VOID_GAP * np.maximum(before, after)) & (len(gaps) > _GAPS_AROUND)


def _usual_reaches(diagram: Voronoi) -> np.ndarray:
    """The reach that each cell would have if there were no void beside it."""
    own = np.arange(len(diagram.sites)).repeat(np.diff(diagram.graph.indptr))

    def around(extreme: np.ufunc, values: np.ndarray) -> np.ndarray:
        extremes = values.copy()
        extreme.at(extremes, own, values[diagram.graph.indices])
        return extremes

    # Two steps lead from any rim, even from a corner, to a cell that is enclosed.
    enclosed = around(np.minimum, around(np.minimum, diagram.reaches))
    # The space beside a cluster is no void if sparser samples lie beyond it.
    return around(np.maximum, np.maximum(enclosed, diagram.distances[:, -1]))


def _cut_by_faces(cells: Polytopes, heights: np.ndarray, is_chosen: np.ndarray) -> None:
    """Both are (cells, 2 d), for the box's high faces and then its low ones."""
    axes = np.eye(heights.shape[1] // 2)
    owners, faces = is_chosen.nonzero()
    cells.cut(owners, np.concatenate([axes, -axes])[faces], heights[is_chosen])


def _cut_off_voids(cells: Polytopes, usual: np.ndarray) -> None:
    """A site beside a void lies on the region's boundary, so the first cut passes through it."""
    owners, directions = _far_corners(cells, usual)
    towards = np.zeros((cells.count, directions.shape[1]))
    np.add.at(towards, owners, directions)
    cut = np.flatnonzero(towards.any(1))
    normals = towards[cut] / np.linalg.norm(towards[cut], axis=1, keepdims=True)
    cells.cut(cut, normals, 1e-9 * usual[cut])  # not 0, so that something is always left
    # A site may have voids on several sides, as at a tip.
    while len((far := _far_corners(cells, usual))[0]) > 0:
        cut, first = np.unique(far[0], return_index=True)
        cells.cut(cut, far[1][first], usual[cut] / 2)


def _far_corners(cells: Polytopes, usual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their owners, and unit vectors towards them."""
    owners, corners = cells.corners()
    lengths = np.linalg.norm(corners, axis=1)
    is_far = lengths > _VOID * usual[owners] + 2 * cells.slack(np.ones(corners.shape[1]))
    return owners[is_far], corners[is_far] / lengths[is_far, None]

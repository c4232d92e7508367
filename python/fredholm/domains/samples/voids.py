"""The parts of a box that samples leave empty, such as the hole in a plate.

A cell reaches into a void if it is much longer than is usual around it. Lengths are compared, and
not volumes or gaps, so that stretched and graded samples have no voids.
"""

import copy

import numpy as np

from .polytopes import Polytopes
from .voronoi import Voronoi

VOID = 1.6  # times the usual reach, beyond which a cell is cut
_CLEAR_VOID = 3.0  # the same for a void that chance does not explain
_LEAST_RIM = 12  # cells; where samples thin out gradually, only a few are long
_SLIGHT_VOID = 1.5
# In cells of the usual size, and as a share of the box. Random samples lose up to half as much.
_LEAST_LOST, _LEAST_SHARE = 7, 0.005
_GAPS_AROUND = 16  # on each side of a gap on a line
_CLEAR_GAP = 5.0  # times the longest gap that is no void
_VOID_GAP = 20.0  # times their mean; random points have one in about a million gaps


def covered_volumes(sites: np.ndarray, extent: np.ndarray, *, is_sure: bool) -> np.ndarray:
    """The Voronoi volumes in the box from 0 to `extent`. A cell at a void ends at its site.

    Unless the caller `is_sure` that there are voids, none is left out if all may be chance.
    """
    # In a wider box, the outside is a void even where the samples come near a face.
    diagram = Voronoi(sites, -extent / 2, 1.5 * extent)
    graph = (np.arange(len(sites)).repeat(np.diff(diagram.graph.indptr)), diagram.graph.indices)
    usual = usual_reaches(graph, diagram.reaches, diagram.distances[:, -1])
    covered, filled, reaches = (
        t.copy() for t in (diagram.volumes, diagram.volumes, diagram.reaches)
    )
    room = np.minimum(sites, extent - sites).min(1)
    for own, cells in diagram.cells(np.flatnonzero(reaches > np.minimum(VOID * usual, room))):
        heights = np.concatenate([extent - sites[own], sites[own]], 1)
        is_near = heights <= usual[own, None]  # there the samples do fill the box
        _cut_by_faces(cells, heights, is_near)
        whole = copy.deepcopy(cells)
        _cut_by_faces(whole, heights, ~is_near)
        filled[own], reaches[own] = whole.volumes(), whole.reaches()
        cut_off_voids(cells, usual[own])
        _cut_by_faces(cells, heights, ~is_near)
        covered[own] = cells.volumes()
    return (
        covered if is_sure or _are_clear(covered, filled, reaches, usual, len(extent)) else filled
    )


def _are_clear(
    covered: np.ndarray, filled: np.ndarray, reaches: np.ndarray, usual: np.ndarray, dimension: int
) -> bool:
    """Whether some void has many cells that reach far into it, or all together are large."""
    # Between clusters, chance leaves spaces as large as the cells that make up most of the box.
    order = usual.argsort()
    typical = usual[order[np.searchsorted(filled[order].cumsum(), filled.sum() / 2)]]
    ratios = reaches / np.maximum(usual, typical)
    lost = (filled - covered)[ratios > _SLIGHT_VOID].sum()
    is_large = lost > max(_LEAST_LOST * typical**dimension, _LEAST_SHARE * filled.sum())
    return bool(is_large or (ratios > _CLEAR_VOID).sum() >= _LEAST_RIM)


def covered_lengths(gaps: np.ndarray, *, is_sure: bool) -> np.ndarray:
    """`covered_volumes` for the lengths into which sites divide an interval."""
    if len(gaps) == 2 or not (is_sure or gaps.max() > _CLEAR_GAP * gaps[~_is_void_gap(gaps)].max()):
        return filled_lengths(gaps)
    shares = np.where(_is_void_gap(gaps), 0, gaps / 2)
    ends = gaps[[0, -1]]
    shares[[0, -1]] = np.where(ends <= gaps[[1, -2]], ends, 0)
    lengths = shares[:-1] + shares[1:]
    return np.where(lengths > 0, lengths, lengths[lengths > 0].min())  # a lone site stays present


def filled_lengths(gaps: np.ndarray) -> np.ndarray:
    shares = np.r_[gaps[0], gaps[1:-1] / 2, gaps[-1]]
    return shares[:-1] + shares[1:]


def _is_void_gap(gaps: np.ndarray) -> np.ndarray:
    places, total = np.arange(len(gaps)), np.r_[0, gaps.cumsum()]
    first, last = (
        np.maximum(places - _GAPS_AROUND, 0),
        np.minimum(places + _GAPS_AROUND + 1, len(gaps)),
    )
    before = (total[places] - total[first]) / np.maximum(places - first, 1)
    after = (total[last] - total[places + 1]) / np.maximum(last - places - 1, 1)
    return (gaps > _VOID_GAP * np.maximum(before, after)) & (len(gaps) > _GAPS_AROUND)


def usual_reaches(
    graph: tuple[np.ndarray, np.ndarray], reaches: np.ndarray, distances: np.ndarray
) -> np.ndarray:
    """The reach that each cell would have without a void beside it, from the pairs of neighbours
    and each site's distance to its last near one.
    """
    own, others = graph

    def around(extreme: np.ufunc, values: np.ndarray) -> np.ndarray:
        extremes = values.copy()
        extreme.at(extremes, own, values[others])
        return extremes

    # Two steps lead from any rim, even from a corner, to a cell that is enclosed.
    enclosed = around(np.minimum, around(np.minimum, reaches))
    # The space beside a cluster is no void if sparser samples lie beyond it.
    return around(np.maximum, np.maximum(enclosed, distances))


def _cut_by_faces(cells: Polytopes, heights: np.ndarray, is_chosen: np.ndarray) -> None:
    """Both are (cells, 2 d), for the box's high faces and then its low ones."""
    axes = np.eye(heights.shape[1] // 2)
    owners, faces = is_chosen.nonzero()
    cells.cut(owners, np.concatenate([axes, -axes])[faces], heights[is_chosen])


def cut_off_voids(cells: Polytopes, usual: np.ndarray) -> None:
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
    is_far = lengths > VOID * usual[owners] + 2 * cells.slack(np.ones(corners.shape[1]))
    return owners[is_far], corners[is_far] / lengths[is_far, None]

"""Voronoi cells within a box, in two and three dimensions.

A cell is the box, cut by the bisectors between its site and some others. Too many others do no
harm, so ties and sites on the box's faces are no special cases. Qhull's triangulation proposes the
others. Where it lacks the precision, a tree looks for sites that are nearer to the cell's corners.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse, spatial

from .polytopes import Polytopes

_CELLS_AT_ONCE = {2: 4096, 3: 1024}  # so that their edges stay in the cache
_RESOLVED = 1e-5  # of the box's diagonal; Qhull sees only the squares of distances
_JOGGLE = 1e-5  # of the gap to the nearest site; it breaks the ties that make Qhull slow
_MOST_ASPECT = 1e3  # of a cell whose neighbours the joggle cannot change
_LONG_OVERLAP = 1e-4  # of longer ones. Near a circle's middle, the tree would take quadratic time.
_SUSPECT_OVERLAP = 1e-9  # of the box's volume
_MOST_OVERLAP = 1e-5


class Voronoi:
    """The cells of distinct (n, d) sites. It is fastest if near sites have near indices.

    Attributes:
        graph: a sparse (n, n) matrix whose rows hold the sites around each one.
        distances: (n, d + 1) to the nearest other sites, or infinity where there are none.
        volumes: (n,)
        reaches: (n,) from each site to the farthest corner of its cell.
    """

    def __init__(self, sites: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        self.sites, self._low, self._high = sites, low, high
        self._tree = spatial.KDTree(sites, balanced_tree=False)
        self.distances = self._tree.query(sites, range(2, sites.shape[1] + 3))[0]
        diagonal = float(np.linalg.norm(high - low))
        self._gaps = np.minimum(self.distances[:, 0], diagonal)
        is_crowded = self._gaps < _RESOLVED * diagonal
        self.graph = self._triangulated(diagonal, is_crowded)
        is_crowded |= np.diff(self.graph.indptr) == 0
        self._is_unsure = is_crowded | (self.graph @ is_crowded)
        self.graph += self._nearest(np.flatnonzero(is_crowded))
        self._measure()
        # A missed neighbour makes a cell too large, and nothing makes one too small.
        box, is_long = (high - low).prod(), self.reaches > _MOST_ASPECT * self._gaps
        excess, long = self.volumes.sum() - box, self.volumes[is_long].sum()
        if excess > _SUSPECT_OVERLAP * box + _LONG_OVERLAP * long:
            self._is_unsure[:] = True
            self._measure()
        elif excess > _SUSPECT_OVERLAP * box:
            self.volumes[is_long] *= 1 - excess / long
        if self.volumes.sum() > (1 + _MOST_OVERLAP) * box:
            raise ValueError(
                f"points has cells that are up to {(self.reaches / self._gaps).max():.0e} times as "
                "long as wide, which float64 cannot measure. Rescale the axes to like units."
            )

    def cells(self, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, Polytopes]]:
        """Yields some of the chosen indices at a time, with their cells."""
        size = _CELLS_AT_ONCE[self.sites.shape[1]]
        # Each neighbour takes a turn of all cells at hand, so those with very many go together.
        chosen = chosen[(np.diff(self.graph.indptr)[chosen] // 32).argsort(kind="stable")]
        for start in range(0, len(chosen), size):
            own = chosen[start : start + size]
            cells, around = Polytopes(self.sites[own], self._low, self._high), self.graph[own]
            owners = np.arange(len(own)).repeat(np.diff(around.indptr))
            cells.cut(owners, *self._bisectors(own[owners], around.indices))
            is_open = self._is_unsure[own]
            while is_open.any():
                is_open = self._cut_by_nearer_sites(cells, own, is_open)
            yield own, cells

    def _measure(self) -> None:
        self.volumes, self.reaches = np.empty((2, len(self.sites)))
        for own, cells in self.cells(np.arange(len(self.sites))):
            self.volumes[own], self.reaches[own] = cells.volumes(), cells.reaches()

    def _bisectors(self, own: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        normals = self.sites[others] - self.sites[own]
        return normals, np.square(normals).sum(1) / 2

    def _cut_by_nearer_sites(
        self, cells: Polytopes, own: np.ndarray, is_open: np.ndarray
    ) -> np.ndarray:
        """Gives the cells that changed. One is right once its site is nearest to its corners."""
        owners, corners = cells.corners()
        owners, corners = owners[is_open[owners]], corners[is_open[owners]]
        nearest = self._tree.query(self.sites[own[owners]] + corners)[1]
        normals, heights = self._bisectors(own[owners], nearest)
        is_nearer = (corners * normals).sum(1) - heights > 2 * cells.slack(normals)
        pairs = np.unique(owners[is_nearer] * len(self.sites) + nearest[is_nearer])
        owners, nearest = np.divmod(pairs, len(self.sites))
        cells.cut(owners, *self._bisectors(own[owners], nearest))
        return np.bincount(owners, minlength=len(own)) > 0

    def _triangulated(self, diagonal: float, is_crowded: np.ndarray) -> sparse.csr_matrix:
        """The edges of the Delaunay triangulation, in which one site stands for a tight crowd."""
        count, dimension = self.sites.shape
        crowded = np.flatnonzero(is_crowded)
        lattice = np.floor(self.sites[crowded] / (_RESOLVED * diagonal))
        is_kept = ~is_crowded
        is_kept[crowded[np.unique(lattice, axis=0, return_index=True)[1]]] = True
        kept = np.flatnonzero(is_kept)
        joggle = np.random.default_rng(0).uniform(-_JOGGLE, _JOGGLE, (len(kept), dimension))
        places = self.sites[kept] - (self._low + self._high) / 2 + joggle * self._gaps[kept, None]
        # With these, even two sites span the space. They are too far to own any of the box.
        frame = 1.6 * np.concatenate([np.eye(dimension), -np.eye(dimension)])
        try:
            triangulation = spatial.Delaunay(np.concatenate([places / diagonal, frame]))
        except spatial.QhullError:  # which leaves every site to the tree
            return sparse.csr_matrix((count, count), dtype=bool)
        starts, others = triangulation.vertex_neighbor_vertices
        del triangulation
        own = np.arange(len(starts) - 1).repeat(np.diff(starts))
        is_real = (own < len(kept)) & (others < len(kept))
        return self._matrix(kept[own[is_real]], kept[others[is_real]])

    def _nearest(self, own: np.ndarray) -> sparse.csr_matrix:
        """A first guess at the neighbours of the sites that Qhull cannot tell apart."""
        count = min(4 * self.sites.shape[1], len(self.sites))
        others = self._tree.query(self.sites[own], range(1, count + 1))[1]
        return self._matrix(own.repeat(count - 1), others[:, 1:].ravel())

    def _matrix(self, own: np.ndarray, others: np.ndarray) -> sparse.csr_matrix:
        shape = (len(self.sites), len(self.sites))
        return sparse.csr_matrix((np.ones(len(own), dtype=bool), (own, others)), shape=shape)

"""Which points lie around a point: the nearest ones, or the rings of a graph.

In a boundary layer, thousands of the nearest points may lie on one line. A mesh's cells say where
the next lines are. For bare points, probes look for them: the nearest point to a place that moves
outwards, until one is found off the line.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse, spatial

from ..meshes.cells import Cells

Array = Any
MISSING = -1
_CONE = 0.65  # the least cosine between a probe's direction and that of the point it finds
_CLOSE = 2  # the nearest points that are a step of the graph, besides those that probes find
_PATIENCE = 4  # how much farther a probe goes than those that have found something


class Sites:
    """The distinct present points of one mesh.

    Attributes:
        firsts: for each site, the first of the mesh's points that lies there.
        owners: for each of the mesh's points, its site, or MISSING if it is absent.
        rounding: the relative error of a coordinate.
        extent: a power of two near the size of the mesh.
    """

    def __init__(self, points: Array, present: Array, cells: Cells | None) -> None:
        self.cells, self.rounding = cells, np.finfo(points.dtype).eps / 2
        places = np.flatnonzero(present)
        x = points[places].astype(np.float64) + 0.0  # without -0
        order = np.lexsort(x.T)
        is_new = np.ones(len(x), bool)
        is_new[1:] = (x[order[1:]] != x[order[:-1]]).any(1)
        self.firsts, self.owners = places[order[is_new]], np.full(len(points), MISSING)
        self.owners[places[order]] = np.cumsum(is_new) - 1
        self.points = x[order[is_new]]
        self.extent = 2.0 ** np.frexp(np.ptp(x, axis=0).max() if len(x) else 1)[1]
        self._edges: Array = None

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def _tree(self) -> Any:
        return spatial.cKDTree(self.points / self.extent, balanced_tree=False)

    def nearest(self, places: Array, count: int = 1) -> Array:
        """(places, count), or fewer if there are fewer sites."""
        ranks = range(1, min(count, len(self)) + 1)
        workers = torch.get_num_threads() if len(places) > 1000 else 1
        scaled = np.nan_to_num(places / self.extent).clip(-1e100, 1e100)
        return self._tree.query(scaled, list(ranks), workers=workers)[1]

    def around(self, sites: Array, count: int) -> Array:
        """Each site's nearest other sites."""
        return self.nearest(self.points[sites], count + 1)[:, 1:]

    def offsets(self, sites: Array, others: Array) -> Array:
        """(sites, others, d), with 0 for those that are MISSING."""
        return (self.points[others] - self.points[sites, None]) * (others != MISSING)[..., None]

    def axes(self, sites: Array, others: Array) -> Array:
        """(sites, d, d): the directions in which the others lie, the most common first.

        Near ones count as much as far ones, or a long cell's curvature would outweigh its width.
        """
        directions = unit(self.offsets(sites, others) / self.extent)
        return np.linalg.eigh(directions.transpose(0, 2, 1) @ directions)[1][..., ::-1].copy()

    def probe(self, sites: Array, axes: Array, enough: int) -> Array:
        """(sites, 2, axes): a near site along each axis and against it, or MISSING.

        The search ends soon after `enough` axes have one. Soon after one way has, the other ends.
        """
        x, directions = self.points[sites], np.stack([axes, -axes], 1).transpose(0, 1, 3, 2)
        step = np.linalg.norm(
            self.offsets(sites, self.around(sites, 1))[:, 0] / self.extent, axis=1
        )
        found, when = np.full(directions.shape[:3], MISSING), np.full(directions.shape[:3], np.inf)
        while True:
            first = when.min(1)
            last = _PATIENCE * np.minimum(first, np.sort(first)[:, enough - 1, None]).clip(max=1)
            is_open = (found == MISSING) & (step[:, None] <= last)[:, None]
            if not is_open.any():
                return found
            row, direction = is_open.nonzero()[0], directions[is_open]
            near = self.nearest(x[row] + direction * (step[row, None] * self.extent))[:, 0]
            is_hit = (unit((self.points[near] - x[row]) / self.extent) * direction).sum(1) > _CONE
            found[is_open] = np.where(is_hit, near, MISSING)
            when[is_open] = np.where(is_hit, step[row], np.inf)
            step = np.maximum(2 * step, 1e-15)

    def rings(self, sites: Array, dimension: int) -> Iterator[Any]:
        """Yields the sites within one more step of the graph each time, as a sparse matrix."""
        reached = self._matrix(sites[:, None])
        while True:
            columns, places = np.unique(reached.indices, return_inverse=True)
            shape = (len(sites), len(columns))
            compact = sparse.csr_array((reached.data, places, reached.indptr), shape=shape)
            reached = compact @ self._adjacent(columns, dimension)
            yield reached

    def _adjacent(self, sites: Array, dimension: int) -> Any:
        """One row for each site, which holds that site too."""
        if self.cells is not None:
            return self._cell_graph[sites]
        count = min(2 * dimension + 2, len(self) - 1)
        if self._edges is None:
            self._edges = np.full(
                (len(self), 1 + min(count, _CLOSE) + 2 * self.points.shape[1]), MISSING, np.int32
            )
        if len(new := sites[self._edges[sites, 0] == MISSING]) > 0:
            near = self.around(new, count)
            probed = self.probe(new, self.axes(new, near), dimension).reshape(len(new), -1)
            self._edges[new] = np.concatenate([new[:, None], near[:, :_CLOSE], probed], 1)
        return self._matrix(self._edges[sites])

    @cached_property
    def _cell_graph(self) -> Any:
        assert self.cells is not None
        incidence = sparse.vstack([self._matrix(self.owners[block]) for block in self.cells.blocks])
        return (incidence.T @ incidence + self._matrix(np.arange(len(self))[:, None])).tocsr()

    def _matrix(self, table: Array) -> Any:
        is_given = table != MISSING
        ends = np.concatenate([[0], is_given.sum(1).cumsum()])
        entries = (np.ones(ends[-1], bool), table[is_given], ends)
        return sparse.csr_array(entries, shape=(len(table), len(self)))


def padded(rows: Any, own: Array) -> Array:
    """A sparse matrix's rows as a table, with MISSING in place of each row's `own` site."""
    counts = np.diff(rows.indptr)
    table = np.full((len(counts), counts.max()), MISSING)
    table[np.arange(counts.max()) < counts[:, None]] = rows.indices
    return np.where(table == own[:, None], MISSING, table)


def unit(vectors: Array) -> Array:
    """0 stays 0."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-300)

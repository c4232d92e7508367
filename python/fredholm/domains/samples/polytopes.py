"""Many convex polygons or polyhedra, cut by planes all at once."""

import itertools

import numpy as np

_ROUNDING = 32 * np.finfo(float).eps


class Polytopes:
    """One for each site. It starts as the box from `low` to `high`, with its site as its origin.

    All directed edges lie in flat arrays. An edge has a face on its left, around which it runs
    anticlockwise, and in three dimensions one on its right. A polygon is a single face. Rounding
    cannot open a face, since a corner has the same bits in all its edges.

    Attributes:
        owners: (edges,) the polytope of each edge.
        ends: (2, d, edges) where it starts and where it ends.
    """

    def __init__(self, sites: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        self.count, dimension = sites.shape
        is_high, sides = _BOXES[dimension]
        corners = np.where(is_high, high[:, None], low[:, None])
        self.owners = np.arange(self.count).repeat(sides.shape[1])
        self.ends = np.tile(corners, self.count) - sites.T[:, self.owners]
        self._face_count = (sides.max() + 1) * self.count
        self._sides = np.tile(sides, self.count) * self.count + self.owners
        self._noise = _ROUNDING * (high - low)

    def cut(self, owners: np.ndarray, normals: np.ndarray, heights: np.ndarray) -> None:
        """Keeps normal . x <= height for each of these planes, whose `owners` ascend."""
        counts = np.bincount(owners, minlength=self.count)
        firsts, finished = counts.cumsum() - counts, []
        axes, slack = np.ascontiguousarray(normals.T), self.slack(normals)
        for turn in range(counts.max(initial=0)):
            is_done = counts[self.owners] == turn
            if is_done.any():
                finished.append(self._edges(is_done))
                self.owners, self.ends, self._sides = self._edges(~is_done)
            planes = firsts[self.owners] + turn
            excess = sum(self.ends[:, k] * axis[planes] for k, axis in enumerate(axes))
            excess -= heights[planes]
            self._cut_once(excess, excess > slack[planes])
        self._append(finished)

    def slack(self, normals: np.ndarray) -> np.ndarray:
        """How far a corner may lie beyond each plane through rounding alone."""
        return np.abs(normals) @ self._noise

    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """The owners and the (count, d) places of all corners, some of them repeated."""
        if len(self._sides) == 1:
            return self.owners, self.ends[0].T
        return np.tile(self.owners, 2), np.concatenate(self.ends, 1).T

    def reaches(self) -> np.ndarray:
        """The distance from each site to its farthest corner."""
        squares = np.zeros(self.count)
        np.maximum.at(squares, self.owners, np.square(self.ends).sum(1).max(0))
        return np.sqrt(squares)

    def volumes(self) -> np.ndarray:
        start, step = self.ends[0], self.ends[1] - self.ends[0]
        if len(self._sides) == 1:
            cones = (start[0] * step[1] - start[1] * step[0]) / 2
        else:
            anchors = np.zeros((3, self._face_count))  # any corner of each face
            for faces in self._sides:
                anchors[:, faces] = start
            lever = anchors[:, self._sides[0]] - anchors[:, self._sides[1]]
            cones = (lever * np.cross(start, step, axis=0)).sum(0) / 6
        return np.bincount(self.owners, cones, minlength=self.count)

    def _edges(self, is_chosen: np.ndarray) -> tuple[np.ndarray, ...]:
        chosen = np.flatnonzero(is_chosen)
        return tuple(a.take(chosen, -1) for a in (self.owners, self.ends, self._sides))

    def _append(self, edges: list[tuple[np.ndarray, ...]]) -> None:
        columns = zip((self.owners, self.ends, self._sides), *edges, strict=True)
        self.owners, self.ends, self._sides = (np.concatenate(own, -1) for own in columns)

    def _cut_once(self, excess: np.ndarray, is_out: np.ndarray) -> None:
        """Both are (2, edges), for the ends of each edge and the plane of its polytope."""
        crossing = np.flatnonzero(is_out[0] != is_out[1])
        if len(crossing) == 0:
            return
        outer = is_out[1, crossing].astype(np.intp)  # 1 where the edge leaves the half space
        inside, outside = (self.ends[end, :, crossing] for end in (1 - outer, outer))
        depth = np.maximum(-excess[1 - outer, crossing], 0)
        met = inside + (depth / (depth + excess[outer, crossing]))[:, None] * (outside - inside)
        self.ends[outer, :, crossing] = met
        # A new edge joins the place where a face leaves the half space to that where it returns.
        if len(self._sides) == 1:
            faces = self._sides[0, crossing]
            order = (2 * faces + outer).argsort()
            entries, exits = order[::2], order[1::2]
            sides = faces[None, exits]
        else:
            faces = self._sides[1 - outer, crossing]
            entries, exits = self._sides[outer, crossing].argsort(), faces.argsort()
            sides = np.stack([faces[exits], self._face_count + self.owners[crossing[exits]]])
            self._face_count += self.count
        new = (self.owners[crossing[exits]], np.stack([met[exits].T, met[entries].T]), sides)
        self.owners, self.ends, self._sides = self._edges(~(is_out[0] & is_out[1]))
        self._append([new])


def _cube() -> tuple[np.ndarray, np.ndarray]:
    """Face 2 k is the low one across axis k, and face 2 k + 1 is the high one."""
    ends, sides = [], []
    for axis, a, b in itertools.product(range(3), (0, 1), (0, 1)):
        ends.append(np.roll([[0, a, b], [1, a, b]], axis, 1))
        faces = [2 * ((axis + 2) % 3) + b, 2 * ((axis + 1) % 3) + a]
        sides.append(faces[::-1] if a == b else faces)
    return np.stack(ends, 2), np.array(sides).T


_SQUARE = np.array([[[0, 1, 1, 0], [0, 0, 1, 1]], [[1, 1, 0, 0], [0, 1, 1, 0]]])
# Which coordinates of the edges' ends are high, and the faces beside the edges.
_BOXES = {2: (_SQUARE, np.zeros((1, 4), dtype=np.intp)), 3: _cube()}

"""The result of a search for neighbours, for reuse."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._common.checks import check_count, check_positive
from ..._torch_private import register_pytree
from ...domains import Domain
from ...domains.domain import check_domain, check_same_space
from ..search.nearest import nearest
from ..search.radius import search
from .sides import Side, count_samples, side_of

_MOST_COUNT = 1 << 62  # an op's integers have 64 bits


class Neighbors:
    """The pairs that `find_neighbors` found. It is a pytree.

    Query i has the sources `indices[offsets[i] : offsets[i + 1]]`, both int64 and for reading only.
    With a mesh per sample, queries and sources count through all meshes. For the nearest points,
    weights per sample count as a mesh per sample.
    """

    offsets: Tensor
    indices: Tensor
    _sources: int  # in all meshes
    _symmetric: bool

    def __init__(self) -> None:
        raise TypeError("Neighbors come from fh.find_neighbors(domain, radius).")

    def to(self, device: torch.device | str) -> "Neighbors":
        """The same pairs on another device."""
        moved = [t.to(device=device) for t in (self.offsets, self.indices)]
        return _unflatten(moved, [self._sources, self._symmetric])

    def __repr__(self) -> str:
        return f"Neighbors({len(self.offsets) - 1} queries, {len(self.indices)} pairs)"


def find_neighbors(
    domain: Domain,
    radius: float | None = None,
    *,
    query: Domain | None = None,
    count: int | None = None,
) -> Neighbors:
    """The domain's points near each query point, for `kernel_integral(neighbors=)`.

    With `radius`, they are all points within that distance, in no particular order. With `count`,
    they are that many nearest ones, or fewer if there are fewer, and within `radius` if both are
    given. Those come nearest first, and of two at the same distance the earlier comes first.

    A point counts as its own neighbour. Absent points have no neighbours and are nobody's. The time
    is about linear in the points and the pairs, however the points cluster. The result lies on the
    points' device.

    >>> fh.find_neighbors(fh.Grid(4, rule="left"), 0.25).offsets
    tensor([ 0,  2,  5,  8, 10])
    >>> fh.find_neighbors(fh.Grid(4, rule="left"), count=2).indices
    tensor([0, 1, 1, 0, 2, 1, 3, 2])
    """
    check_domain("domain", domain)
    if query is not None:
        check_same_space(domain, query)
    if radius is None and count is None:
        raise ValueError("radius and count are both None. Give one of them, or both.")
    radius = None if radius is None else check_positive("radius", radius)
    given = [d.points for d in (domain, query) if d is not None and not d._is_fixed]
    meshes = {t.shape[0] for t in given if t.dim() == 3} - {1}
    if len({t.device for t in given}) > 1 or len(meshes) > 1:
        raise ValueError(
            f"domain and query have {[(tuple(t.shape), str(t.device)) for t in given]}, but they "
            "must be on one device, with one mesh or the same number."
        )
    like = given[0] if given else torch.empty(0, device="cpu")
    sources = side_of(domain, like)
    queries = sources if query is None or query is domain else side_of(query, like)
    if count is not None:
        return _nearest_of(queries, sources, check_count("count", count), radius)
    assert radius is not None
    return neighbors_of(queries, sources, radius)


def neighbors_of(queries: Side, sources: Side, radius: float) -> Neighbors:
    x, y, x_present, y_present = _searched(queries, sources)
    graph = search(x, y, x_present, y_present, radius)
    return _unflatten(graph, [y.shape[0] * y.shape[1], queries is sources])


def _nearest_of(queries: Side, sources: Side, count: int, radius: float | None) -> Neighbors:
    own, other = (count_samples(side.points, side.weights) for side in (queries, sources))
    if own != other and 1 not in (own, other):
        raise ValueError(
            f"domain has weights for {other} samples and query for {own}, but each must have one "
            "or the same number."
        )
    x, y, x_present, y_present = _searched(*_for_each_sample(queries, sources))
    graph = nearest(x, y, x_present, y_present, min(count, _MOST_COUNT), radius)
    is_symmetric = False  # a point need not be among the nearest of its own nearest
    return _unflatten(graph, [y.shape[0] * y.shape[1], is_symmetric])


def _searched(queries: Side, sources: Side) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The points of both sides, and then their masks."""
    meshes = count_samples(queries.points, sources.points)

    def cloud(side: Side) -> tuple[Tensor, Tensor]:
        x, present = side.points.detach().expand(meshes, -1, -1), side.anywhere
        x = x if x.device.type == "mps" else x.double()
        if present is None:
            return x, torch.ones_like(x[..., 0], dtype=torch.bool)
        return x, present[..., 0].expand(meshes, -1)

    y, y_present = cloud(sources)
    x, x_present = (y, y_present) if queries is sources else cloud(queries)
    return x, y, x_present, y_present


def _count_samples(queries: Side, sources: Side) -> int:
    return count_samples(sources.present, queries.points, sources.points)


def _for_each_sample(queries: Side, sources: Side) -> tuple[Side, Side]:
    """With a mesh for each sample that has weights of its own. The sources that it lacks would
    otherwise take places among its nearest.
    """
    samples = _count_samples(queries, sources)
    own, other = (Side(s.points.expand(samples, -1, -1), *s[1:]) for s in (queries, sources))
    return other if queries is sources else own, other


def sides_for(neighbors: Neighbors, queries: Side, sources: Side) -> tuple[Side, Side]:
    """Both sides with as many meshes as `neighbors` counts through. Raises if it does not suit."""
    found = (neighbors.offsets.shape[0] - 1, neighbors._sources)
    samples = _count_samples(queries, sources)
    shares_points = samples != count_samples(queries.points, sources.points)
    if shares_points and found[1] == samples * sources.points.shape[1]:
        queries, sources = _for_each_sample(queries, sources)
    meshes = count_samples(queries.points, sources.points)
    needed = (meshes * queries.points.shape[1], meshes * sources.points.shape[1])
    if found != needed:
        raise ValueError(
            f"neighbors joins {found[0]} queries to {found[1]} points, but this call has "
            f"{needed[0]} and {needed[1]}. Call fh.find_neighbors on the same domain and query."
        )
    if neighbors.offsets.device != sources.points.device:
        raise ValueError(
            f"neighbors is on {neighbors.offsets.device} but u is on {sources.points.device}. Use "
            "neighbors.to(u.device)."
        )
    return queries, sources


def as_mask(neighbors: Neighbors, rows: slice, queries: Side, sources: Side) -> Tensor:
    """(meshes, rows, sources)"""
    meshes, offsets = count_samples(queries.points, sources.points), neighbors.offsets
    n = sources.points.shape[1]
    starts, ends = (t.view(meshes, -1)[:, rows] for t in (offsets[:-1], offsets[1:]))
    counts = (ends - starts).flatten()
    own = torch.repeat_interleave(counts)
    edges = torch.arange(len(own), device=own.device) + (ends.flatten() - counts.cumsum(0))[own]
    mask = offsets.new_zeros(len(counts), n, dtype=torch.bool)
    mask[own, neighbors.indices[edges] % n] = True
    return mask.view(*starts.shape, n)


def _unflatten(leaves: Iterable[Any], context: list[Any]) -> Neighbors:
    neighbors = Neighbors.__new__(Neighbors)
    neighbors.offsets, neighbors.indices = leaves
    neighbors._sources, neighbors._symmetric = context
    return neighbors


register_pytree(
    Neighbors,
    lambda n: ({"offsets": n.offsets, "indices": n.indices}, [n._sources, n._symmetric]),
    _unflatten,
)

"""The result of a radius search, for reuse."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ...domains import Domain, Points
from ...domains.checks import check_positive
from ...domains.domain import check_domain, check_same_space
from .search import search
from .sides import Side, count_samples, side_of


class Neighbors:
    """The pairs that `find_neighbors` found. It is a pytree.

    Query i has the sources `indices[offsets[i] : offsets[i + 1]]`, both int64 and for reading only.
    With a mesh per sample, queries and sources count through all meshes.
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


def find_neighbors(domain: Domain, radius: float, *, query: Domain | None = None) -> Neighbors:
    """The domain's points within `radius` of each query point, for `kernel_integral(neighbors=)`.

    A point is its own neighbour, and absent points have none. The search uses a cell list, so its
    time is about linear in the points and the pairs. The result lies on the points' device.

    >>> fh.find_neighbors(fh.Grid(4, rule="left"), 0.25).offsets
    tensor([ 0,  2,  5,  8, 10])
    """
    check_domain("domain", domain)
    if query is not None:
        check_same_space(domain, query)
    given = [d.points for d in (domain, query) if isinstance(d, Points)]
    meshes = {t.shape[0] for t in given if t.dim() == 3} - {1}
    if len({t.device for t in given}) > 1 or len(meshes) > 1:
        raise ValueError(
            f"domain and query have {[(tuple(t.shape), str(t.device)) for t in given]}, but they "
            "must be on one device, with one mesh or the same number."
        )
    like = given[0] if given else torch.empty(0, device="cpu")
    sources = side_of(domain, like)
    queries = sources if query is None or query is domain else side_of(query, like)
    return neighbors_of(queries, sources, check_positive("radius", radius))


def neighbors_of(queries: Side, sources: Side, radius: float) -> Neighbors:
    meshes = count_samples(queries.points, sources.points)
    points, masks = [], []
    for side in (queries, sources):
        x = side.points.detach().expand(meshes, -1, -1)
        present = side.anywhere
        points.append(x if x.device.type == "mps" else x.double())
        masks.append(
            torch.ones_like(x[..., 0], dtype=torch.bool)
            if present is None
            else present[..., 0].expand(meshes, -1)
        )
    graph = search(*points, *masks, radius)
    return _unflatten(graph, [meshes * sources.points.shape[1], queries is sources])


def check_neighbors(neighbors: Any, queries: Side, sources: Side) -> None:
    if not isinstance(neighbors, Neighbors):
        raise TypeError(
            f"neighbors is a {type(neighbors).__name__}, but it must come from fh.find_neighbors."
        )
    meshes = count_samples(queries.points, sources.points)
    found = (neighbors.offsets.shape[0] - 1, neighbors._sources)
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


def _unflatten(leaves: Iterable[Any], context: list[Any]) -> Neighbors:
    neighbors = Neighbors.__new__(Neighbors)
    neighbors.offsets, neighbors.indices = leaves
    neighbors._sources, neighbors._symmetric = context
    return neighbors


pytree.register_pytree_node(
    Neighbors,
    lambda n: ([n.offsets, n.indices], [n._sources, n._symmetric]),
    _unflatten,
    flatten_with_keys_fn=lambda n: (
        [(pytree.GetAttrKey(name), getattr(n, name)) for name in ("offsets", "indices")],
        [n._sources, n._symmetric],
    ),
    serialized_type_name="fredholm.Neighbors",
)

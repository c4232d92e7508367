"""The pairs that a sum runs over, from a search or from a user's edges."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.checks import check_real, holds
from ..._torch_private import register_pytree
from ...domains import Domain
from ..pairs import Pairs
from .edge_lists import checked_edges, like_points, sorted_edges
from .sides import Side, count_samples, side_of


class Facts(NamedTuple):
    """All that a `Neighbors` knows beside its tensors."""

    sources: int  # in all meshes
    meshes: int = 1
    is_symmetric: bool = False  # whether the graph is its own reverse
    periodic: tuple[bool, ...] = ()  # for each axis, whether its search wrapped around
    # If edge values come in a row for each mesh, or in another order: the length of a row.
    width: int | None = None


class Neighbors:
    """The pairs that `find_neighbors` found, or the edges of a graph. It is a pytree.

    Query i has the sources `indices[offsets[i] : offsets[i + 1]]`, both int64 and for reading only.
    With a mesh per sample, queries and sources count through all meshes. For the nearest points,
    weights per sample count as a mesh per sample. `fh.collate` joins those of several samples.
    """

    offsets: Tensor
    indices: Tensor
    _columns: Tensor | None  # each edge's place in those rows, if that is not its own number
    _facts: Facts

    def __init__(self) -> None:
        raise TypeError("Neighbors come from fh.find_neighbors or fh.Neighbors.from_edges.")

    @staticmethod
    def from_edges(
        edges: Tensor | np.ndarray, domain: Domain, query: Domain | None = None
    ) -> "Neighbors":
        """The pairs of a graph, for `kernel_integral(neighbors=)`.

        Args:
            edges: (2, count) integers, as in PyG: the domain's points, and then the query points
                that they reach. An edge has one direction, and a repeated one counts each time. A
                batch of meshes shares the edges.

        >>> line, edges = fh.Grid(3, rule="left"), torch.tensor([[0, 2, 1], [1, 1, 0]])
        >>> one, graph = fh.kernels.Linear(lambda x, y: 3), fh.Neighbors.from_edges(edges, line)
        >>> fh.kernel_integral(one, torch.tensor([[[1.0, 2.0, 4.0]]]), line, neighbors=graph)
        tensor([[[2., 5., 0.]]])
        """
        like = like_points(domain, query, edges)
        sides = [side_of(one, like).points for one in (domain if query is None else query, domain)]
        (m, n), meshes = (t.shape[1] for t in sides), count_samples(*sides)
        edges = checked_edges(edges).to(like.device)
        offsets, indices, order = sorted_edges(edges, m, n)
        is_sorted = holds(order.diff() > 0)
        one = built(offsets, indices, Facts(n, width=edges.shape[1]), None if is_sorted else order)
        return one if meshes == 1 else Neighbors._joined([one] * meshes)

    @property
    def edges(self) -> Tensor:
        """(2, count): each pair's source and query, in the order of `edge_values`."""
        edges = torch.stack([self.indices, self._pairs.rows()])
        return edges if self._columns is None else edges[:, self._columns.argsort()]

    def to(self, device: torch.device | str) -> "Neighbors":
        """The same pairs on another device."""
        return _unflatten([t.to(device=device) for t in self._leaves().values()], self._facts)

    def pin_memory(self) -> "Neighbors":
        """These pairs in page-locked memory. A DataLoader calls it if it has pin_memory=True."""
        return _unflatten([t.pin_memory() for t in self._leaves().values()], self._facts)

    def __repr__(self) -> str:
        return f"Neighbors({len(self.offsets) - 1} queries, {len(self.indices)} pairs)"

    @property
    def _pairs(self) -> Pairs:
        return Pairs(offsets=self.offsets, indices=self.indices)

    def _leaves(self) -> dict[str, Tensor]:
        columns = {} if self._columns is None else {"_columns": self._columns}
        return {"offsets": self.offsets, "indices": self.indices} | columns

    @staticmethod
    def _joined(parts: Sequence["Neighbors"]) -> "Neighbors":
        """For meshes that are padded to one size, as are the rows of their edge values."""
        facts = [one._facts for one in parts]
        if any(own.meshes != 1 or own.periodic != facts[0].periodic for own in facts):
            raise ValueError(
                f"the samples' neighbors are for {[own.meshes for own in facts]} meshes, with the "
                f"periodic axes {[own.periodic for own in facts]}. Give each sample those of its "
                "own mesh, and search all alike."
            )
        m, n = max([len(one.offsets) - 1 for one in parts]), max([own.sources for own in facts])
        width = max([len(one.indices) for one in parts])
        counts, indices, columns = [], [], []
        for k, one in enumerate(parts):
            counts.append(pad(one.offsets.diff(), (0, m + 1 - len(one.offsets))))
            indices.append(one.indices + k * n)
            own = torch.arange(len(one.indices), device=one.indices.device)
            columns.append((own if one._columns is None else one._columns) + k * width)
        is_symmetric = all([own.is_symmetric for own in facts])
        whole = Facts(len(parts) * n, len(parts), is_symmetric, facts[0].periodic, width)
        offsets = pad(torch.cat(counts).cumsum(0), (1, 0))
        return built(offsets, torch.cat(indices), whole, torch.cat(columns))


def built(
    offsets: Tensor, indices: Tensor, facts: Facts, columns: Tensor | None = None
) -> Neighbors:
    neighbors = Neighbors.__new__(Neighbors)
    neighbors.offsets, neighbors.indices = offsets, indices
    neighbors._columns, neighbors._facts = columns, facts
    return neighbors


def on_edges(neighbors: Neighbors, values: Tensor, u: Tensor) -> Tensor:
    """From `edge_values` to (1 or batch, edges, features), in the order of `indices`."""
    check_real("edge_values", values)
    _, meshes, _, _, width = neighbors._facts
    batches = (1,) if meshes > 1 and width is None else (1, len(u))
    width = neighbors.indices.shape[0] if width is None else width
    if values.dim() != 3 or values.shape[2] != width or values.shape[0] not in batches:
        raise ValueError(
            f"edge_values has shape {tuple(values.shape)}, but neighbors has {width} edges, so it "
            f"must be ({' or '.join(map(str, dict.fromkeys(batches)))}, features, {width}). Give "
            "one value for each edge, in their order; from (edges, features), that is .T[None]."
        )
    if values.device != u.device:
        raise ValueError(
            f"edge_values is on {values.device} but u is on {u.device}. Use "
            "edge_values.to(u.device)."
        )
    values = values.mT.to(u.dtype)
    if neighbors._columns is None:
        return values
    if meshes > 1:
        values = values.expand(meshes, -1, -1).flatten(0, 1)[None]
    return values.index_select(1, neighbors._columns)


def sides_for(neighbors: Neighbors, queries: Side, sources: Side, batch: int) -> tuple[Side, Side]:
    """Both sides with as many meshes as `neighbors` counts through. Raises if it does not suit."""
    found = (neighbors.offsets.shape[0] - 1, neighbors._facts.sources)
    if 1 != neighbors._facts.meshes == batch != count_samples(queries.points, sources.points):
        queries, sources = for_each_sample(queries, sources, batch)
    meshes = count_samples(queries.points, sources.points)
    needed = (meshes * queries.points.shape[1], meshes * sources.points.shape[1])
    if found != needed or neighbors._facts.meshes != meshes:
        raise ValueError(
            f"neighbors joins {found[0]} queries to {found[1]} points, but this call has "
            f"{needed[0]} and {needed[1]}, in {meshes} meshes. Make it for the same domain "
            "and query."
        )
    if neighbors.offsets.device != sources.points.device:
        raise ValueError(
            f"neighbors is on {neighbors.offsets.device} but u is on {sources.points.device}. Use "
            "neighbors.to(u.device)."
        )
    return queries, sources


def for_each_sample(queries: Side, sources: Side, samples: int) -> tuple[Side, Side]:
    own, other = (Side(s.points.expand(samples, -1, -1), *s[1:]) for s in (queries, sources))
    return other if queries is sources else own, other


def restricted(
    neighbors: Neighbors, rows: slice | Tensor, columns: slice | Tensor, meshes: slice
) -> Neighbors:
    """From some sources to some queries of some meshes. Indices are (1 or meshes, count)."""
    facts, offsets = neighbors._facts, neighbors.offsets

    def numbers(count: int, index: slice | Tensor) -> Tensor:
        every = torch.arange(count, device=offsets.device).view(facts.meshes, -1)
        every = every if facts.meshes == 1 else every[meshes]
        return every[:, index] if isinstance(index, slice) else every.take_along_dim(index, 1)

    queries, sources = numbers(len(offsets) - 1, rows).flatten(), numbers(facts.sources, columns)
    counts = offsets[queries + 1] - offsets[queries]
    starts = pad(counts.cumsum(0), (1, 0))
    shifts = torch.repeat_interleave(offsets[queries] - starts[:-1], counts)
    places = torch.arange(max(len(shifts), sources.numel()), device=offsets.device)
    renamed = offsets.new_full((facts.sources,), -1)
    renamed[sources.flatten()] = places[: sources.numel()]
    indices = renamed[neighbors.indices[places[: len(shifts)] + shifts]]
    offsets = pad((indices >= 0).cumsum(0), (1, 0))[starts]
    return built(offsets, indices[indices >= 0], Facts(sources.numel(), len(sources)))


def as_counts(neighbors: Neighbors, rows: slice) -> Tensor:
    """How often each pair is listed, as (meshes, rows, sources)."""
    some = restricted(neighbors, rows, slice(None), slice(None))
    n, shape = some._facts.sources // some._facts.meshes, (len(some.offsets) - 1,)
    counts = torch.bincount(some._pairs.rows() * n + some.indices % n, minlength=shape[0] * n)
    return counts.view(some._facts.meshes, -1, n)


def _unflatten(leaves: Iterable[Any], context: Sequence[Any]) -> Neighbors:
    (offsets, indices, *columns), facts = leaves, Facts(*context)
    return built(offsets, indices, facts._replace(periodic=tuple(facts.periodic)), *columns)


register_pytree(
    Neighbors,
    lambda n: (n._leaves(), [list(one) if type(one) is tuple else one for one in n._facts]),
    _unflatten,
)

"""Which pairs of a query and a source a sum runs over, and tiles of them for plain torch."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.checks import is_readable
from .._common.tiles import tiles
from .dispatch.probe import fitting_pairs
from .dispatch.registration import expect

MOST_IN_TILE = 1 << 25  # numbers, even where a smaller tile costs time


class Pairs(NamedTuple):
    """All pairs, or with `offsets` the edges of one graph that every sample shares.

    Keys make the sum causal. They are (1 or samples, points, 2 * rank): each axis's key, and then
    its share. An axis contributes the factor 1 if the source's key is below the query's, 0 if it is
    above, and the product of both shares on a tie. `factors` holds one more for each edge.
    With the `places` of the queries and of the sources, pairs that coincide have the factor 0.
    """

    query_keys: Tensor | None = None
    source_keys: Tensor | None = None
    offsets: Tensor | None = None
    indices: Tensor | None = None
    factors: Tensor | None = None
    places: tuple[Tensor, Tensor] | None = None  # which no native op but `formula` takes
    values: Tensor | None = None  # (1 or samples, edges, features), for a kernel that reads them

    @property
    def is_masked(self) -> bool:
        """Whether some pairs have the factor 0."""
        return self.query_keys is not None or self.places is not None

    def check(self, samples: int, queries: int, sources: int) -> None:
        if (self.query_keys is None) != (self.source_keys is None) or (self.offsets is None) != (
            self.indices is None
        ):
            raise ValueError("keys, and offsets with indices, must come in pairs.")
        if self.query_keys is not None and self.source_keys is not None:
            meshes = 1 if self.query_keys.shape[0] == 1 else samples
            width = self.query_keys.shape[-1] // 2 * 2
            expect("query_keys", self.query_keys, (meshes, queries, width))
            expect("source_keys", self.source_keys, (meshes, sources, width))
        if self.offsets is not None and self.indices is not None:
            expect("offsets", self.offsets, (queries + 1,))
            if self.indices.dim() != 1:
                raise ValueError(f"indices has shape {tuple(self.indices.shape)}, not (edges,).")
        if self.factors is not None:
            expect("factors", self.factors, (-1,) if self.indices is None else self.indices.shape)

    @property
    def is_differentiable(self) -> bool:
        """Whether its factors need gradients, which the kernels do not give."""
        floats = (self.query_keys, self.source_keys, self.factors)
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in floats)

    def fields(self, queries: int, sources: int) -> tuple[Any, ...]:
        """The fields of Pairs in csrc/integral/args.h."""
        keys = [None if t is None else t.mT.contiguous() for t in self[:2]]
        graph = [None if t is None else t.contiguous() for t in self[2:5]]
        meshes, width = (0, 0) if keys[0] is None else keys[0].shape[:2]
        edges = 0 if self.indices is None else len(self.indices)
        return (queries, sources, *keys, meshes, width // 2, *graph, edges)

    def leading(self, queries: int, sources: int, most: int) -> tuple["Pairs", int, int]:
        """About `most` of the pairs, and how many of the first queries and sources they join."""
        graph: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)
        if self.offsets is None or self.indices is None:
            queries, sources = fitting_pairs(queries, sources, most)
        else:
            queries = min(queries, max(1, int((self.offsets < most).sum())))
            edges = slice(int(self.offsets[queries]))
            factors = None if self.factors is None else self.factors[edges]
            graph = (self.offsets[: queries + 1], self.indices[edges], factors)
        if self.query_keys is None or self.source_keys is None:
            return Pairs(None, None, *graph), queries, sources
        keys = (self.query_keys[:, :queries], self.source_keys[:, :sources])
        return Pairs(*keys, *graph), queries, sources

    def pieces(self, queries: int, sources: int, entries_each: int) -> list[slice]:
        """Ranges of queries or of edges. Each costs a pass over the points, so none is tiny."""
        if self.indices is None:
            return tiles(queries, sources * entries_each)
        least = min(max(queries, sources) // 4, MOST_IN_TILE // max(1, entries_each))
        return tiles(self.indices.shape[0], entries_each, least)

    def whole_pieces(self, queries: int, sources: int, entries_each: int) -> list[slice]:
        """The same, where none parts the edges of a query. Several take a wait."""
        pieces = self.pieces(queries, sources, entries_each)
        if self.offsets is None or len(pieces) == 1:
            return pieces
        if not is_readable(self.offsets):
            return [slice(None)]
        starts = torch.arange(len(pieces) + 1, device=self.offsets.device) * pieces[0].stop
        ends = self.offsets[torch.searchsorted(self.offsets, starts).clamp(max=queries)].tolist()
        return [slice(*two) for two in itertools.pairwise(dict.fromkeys(ends))]

    def rows(self) -> Tensor:
        """The query of each edge."""
        assert self.offsets is not None and self.indices is not None
        return torch.repeat_interleave(self.offsets.diff(), output_size=self.indices.shape[0])

    def tile(self, piece: slice, queries: int, device: torch.device) -> "Tile":
        if self.offsets is None or self.indices is None:
            rows = (
                torch.arange(*piece.indices(queries), device=device)
                if piece.stop
                else torch.arange(queries, device=device)
            )
            return self.with_factor(Tile(rows, None, None))
        columns = self.indices[piece]
        edges = torch.arange(columns.shape[0], device=device) + (piece.start or 0)
        rows = torch.searchsorted(self.offsets, edges, right=True) - 1
        factor = None if self.factors is None else self.factors[None, piece, None]
        values = None if self.values is None else self.values[:, piece, None]
        return self.with_factor(Tile(rows, columns, factor, None, edges, values))

    def tiles(self, queries: Tensor, sources: Tensor, entries_each: int) -> Iterator["Tile"]:
        """Tiles whose temporaries hold `entries_each` numbers per pair and sample."""
        samples, count = queries.shape[:2]
        for piece in self.pieces(count, sources.shape[1], samples * entries_each):
            yield self.tile(piece, count, queries.device)

    def with_factor(self, tile: "Tile") -> "Tile":
        if self.places is not None:
            x, y = self.places
            is_apart = (tile.at_queries(x) != tile.at_sources(y)).any(3).float()
            apart = is_apart if tile.factor is None else tile.factor * is_apart
            tile = tile._replace(factor=apart)
        if self.query_keys is None or self.source_keys is None:
            return tile
        own, own_shares = tile.at_queries(self.query_keys).chunk(2, -1)
        other, other_shares = tile.at_sources(self.source_keys).chunk(2, -1)
        per_axis = torch.where(
            other < own, 1, torch.where(other > own, 0, own_shares * other_shares)
        )
        factor = tile.factor
        for one in per_axis.unbind(-1):
            factor = one if factor is None else factor * one
        return tile._replace(factor=factor)


class Substitute(NamedTuple):
    """A pair of the sum, whose arguments take the place of those of a tile's pairs that are not."""

    row: Tensor  # (1,), like the column
    column: Tensor
    kept: Tensor  # (rows, sources): the tile's pairs that stay as they are

    def where_kept(self, t: Tensor, otherwise: Tensor | float) -> Tensor:
        """For (samples, rows, sources, *features)."""
        return torch.where(self.kept.view(*self.kept.shape, *[1] * (t.dim() - 3)), t, otherwise)


class Tile(NamedTuple):
    """Some queries with all sources, (samples, rows, sources), or edges, (samples, edges, 1)."""

    rows: Tensor
    columns: Tensor | None
    factor: Tensor | None
    substitute: Substitute | None = None
    edges: Tensor | None = None  # their numbers in the graph
    values: Tensor | None = None  # theirs among those of `Pairs`

    def at_queries(self, t: Tensor) -> Tensor:
        own = t.index_select(1, self.rows)[:, :, None]
        if self.substitute is None:
            return own
        return self.substitute.where_kept(own, _at(t, self.substitute.row))

    def at_sources(self, t: Tensor) -> Tensor:
        own = t[:, None] if self.columns is None else t.index_select(1, self.columns)[:, :, None]
        if self.substitute is None:
            return own
        return self.substitute.where_kept(own, _at(t, self.substitute.column))

    def weighted(self, t: Tensor) -> Tensor:
        """Applies the factor to (samples, rows, sources, features)."""
        return t if self.factor is None else t * self.factor[..., None]

    def add_to_queries(self, total: Tensor, sums: Tensor) -> Tensor:
        """`sums` has lost the sources' axis."""
        return total.index_add(1, self.rows, sums)

    def raise_queries(self, peaks: Tensor, own: Tensor) -> Tensor:
        """The same with the larger one in place of the sum."""
        return peaks.scatter_reduce(1, self.rows[None, :, None].expand_as(own), own, "amax")

    def add_to_sources(self, total: Tensor, terms: Tensor) -> Tensor:
        if self.columns is None:
            return total + terms.sum(1)
        return total.index_add(1, self.columns, terms[:, :, 0])


def _at(t: Tensor, point: Tensor) -> Tensor:
    """One point's features as a finite constant, so that its NaN reaches no other point."""
    return t.detach().index_select(1, point).nan_to_num(0, 0, 0)[:, :, None]

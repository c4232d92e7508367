"""Sums over pairs of any formula, in tiles that backward computes again.

The formula never sees a pair that is left out of a causal sum or a graph. There it may well be
infinite, and 0 times that would reach the gradients. On the CPU a tile lists the pairs that it
keeps. On CUDA the length of that list would be a wait, so one kept pair stands in for the others.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...domains.padding import filled
from ..dispatch.torch_state import is_eager
from ..pairs import Pairs, Substitute, Tile
from .recompute import recomputed_sum
from .sides import Side, count_samples

# From a tile and both sides to its sums over the sources' axis, (1 or samples, rows, features).
TileSum = Callable[[Tile, Side, Side], Tensor]
# From the same to the kernel's values, the pairs' weights, and u(y) if the kernel multiplies it.
Integrand = Callable[[Tile, Side, Side], tuple[Tensor, Tensor, Tensor | None]]


def tiled_sum(
    tile_sum: TileSum,
    queries: Side,
    sources: Side,
    pairs: Pairs,
    width: int,
    *,
    is_additive: bool = True,
) -> Tensor:
    """(1 or batch, queries, features). `width` is about the numbers that one pair takes.

    Unless it `is_additive`, each query has all its pairs in one tile, and on a list of pairs
    `tile_sum` gives the results of all queries, with 0 for the others.
    """
    is_dense = pairs.offsets is None and not pairs.is_masked
    own = count_samples(queries.present, sources.present, pairs.query_keys, *(pairs.places or ()))
    if is_dense:
        queries, sources = (
            Side(filled(side.points, side.present), *side[1:]) for side in (queries, sources)
        )
    elif own > 1:  # each sample lists its own pairs
        results = []
        for sample in range(own):
            x, y = (Side._make(_pick(side, sample)) for side in (queries, sources))
            places = None if pairs.places is None else tuple(_pick(pairs.places, sample))
            some = Pairs._make(
                [*_pick(pairs[:2], sample), *pairs[2:5], places, *_pick([pairs.values], sample)]
            )
            results.append(tiled_sum(tile_sum, x, y, some, width, is_additive=is_additive))
        return torch.cat(results)

    m, n, device = queries.points.shape[1], sources.points.shape[1], queries.points.device
    samples = count_samples(*queries, *sources)
    cut = pairs.pieces if is_additive else pairs.whole_pieces
    pieces = cut(m, n, samples * width // (8 if device.type == "cuda" else 1))
    rows = m if pairs.offsets is None else None
    may_split = is_eager()

    def dense(piece: slice) -> Tensor:
        tile = pairs.tile(piece, m, device)
        return tile_sum(tile, queries, sources).expand(-1, tile.rows.shape[0], -1)

    def listing(piece: slice) -> Tensor:
        tile = pairs.tile(piece, m, device)
        kept, whole = _kept(tile, queries, sources), None
        if tile.columns is None and len(pieces) > 1 and may_split and is_additive:
            # Most sources of a causal tile reach all its queries, and are far cheaper unlisted.
            (columns,) = kept.all(0).nonzero(as_tuple=True)
            if len(columns) > 0 and tile.factor is not None:
                kept = kept.index_fill(1, columns, False)
                some = Side._make(None if t is None else t[:, columns] for t in sources)
                whole = tile_sum(Tile(tile.rows, None, tile.factor[..., columns]), queries, some)
        listed = _listed(tile, kept)
        if not is_additive:
            return tile_sum(listed, queries, sources)[:, slice(None) if rows is None else piece]
        first, count = (
            (0, m) if tile.columns is not None else (piece.start or 0, tile.rows.shape[0])
        )
        total = added(tile_sum(listed, queries, sources), listed.rows - first, count)
        return total if whole is None else total + whole

    if is_dense:
        return recomputed_sum(dense, pieces, rows, device)
    listed_pairs = m * n if pairs.indices is None else pairs.indices.shape[0]
    if device.type != "cuda" or not may_split or listed_pairs == 0:
        return recomputed_sum(listing, pieces, rows, device)
    is_empty, row, column = _a_kept_pair(queries, sources, pairs, pieces)
    dtype = sources.weights.dtype

    def substituting(piece: slice) -> Tensor:
        tile = pairs.tile(piece, m, device)
        kept = _kept(tile, queries, sources)
        factor = kept[None].to(dtype) if tile.factor is None else tile.factor.where(kept, 0)
        tile = tile._replace(factor=factor, substitute=Substitute(row, column, kept))
        sums = tile_sum(tile, queries, sources)
        return sums if tile.columns is None or not is_additive else added(sums, tile.rows, m)

    return recomputed_sum(substituting, pieces, rows, device, is_empty).masked_fill(is_empty, 0)


def added(terms: Tensor, rows: Tensor, count: int) -> Tensor:
    """Adds each listed pair's term to its row."""
    total = terms.new_zeros(terms.shape[0], count, terms.shape[2], dtype=_widest(terms))
    terms_each = terms.expand(-1, rows.shape[0], -1).to(total.dtype)
    return total.index_add(1, rows, terms_each).to(terms.dtype)


def _widest(t: Tensor) -> torch.dtype:
    """index_add sums one term after another, which float32 is too short for."""
    return t.dtype if t.device.type == "mps" else torch.promote_types(t.dtype, torch.float64)


def _pick(tensors: Any, sample: int) -> list[Any]:
    return [t if t is None or t.shape[0] == 1 else t[sample : sample + 1] for t in tensors]


def _kept(tile: Tile, queries: Side, sources: Side) -> Tensor:
    """Which of the tile's pairs join present points, with a factor that is not 0."""
    columns = sources.points.shape[1] if tile.columns is None else 1
    kept = tile.rows.new_ones(1, tile.rows.shape[0], columns, dtype=torch.bool)
    if tile.factor is not None:
        kept = kept & (tile.factor != 0)
    if queries.present is not None:
        kept = kept & tile.at_queries(queries.present)[..., 0]
    if sources.present is not None:
        kept = kept & tile.at_sources(sources.present)[..., 0]
    return kept.any(0)


def _a_kept_pair(
    queries: Side, sources: Side, pairs: Pairs, pieces: list[slice]
) -> tuple[Tensor, Tensor, Tensor]:
    """Whether the sum has no pair at all, and otherwise the row and the column of one."""
    found = []
    for piece in pieces:
        tile = pairs.tile(piece, queries.points.shape[1], queries.points.device)
        kept = _kept(tile, queries, sources)
        is_kept, place = kept.flatten().to(torch.uint8).max(0, keepdim=True)
        column = place % kept.shape[1] if tile.columns is None else tile.columns[place]
        found.append(torch.cat([is_kept.long(), tile.rows[place // kept.shape[1]], column]))
    table = torch.stack(found, 1)
    is_kept, row, column = table[:, table[0].argmax(0, keepdim=True)]
    return is_kept[0] == 0, row, column


def _listed(tile: Tile, kept: Tensor) -> Tile:
    row, column = kept.nonzero().unbind(1)
    factor = None if tile.factor is None else tile.factor[:, row, column, None]
    columns = column if tile.columns is None else tile.columns[row]
    return Tile(
        tile.rows[row], columns, factor, values=None if tile.values is None else tile.values[:, row]
    )


def integrand_of(function: Callable[..., Tensor], multiplies: bool) -> Integrand:
    """For function(x, y, u_x, u_y): the integrand, or with `multiplies` a factor of u(y)."""

    def integrand(tile: Tile, queries: Side, sources: Side) -> tuple[Tensor, Tensor, Tensor | None]:
        x, y = tile.at_queries(queries.points), tile.at_sources(sources.points)
        u_x = None if queries.u is None else tile.at_queries(queries.u)
        u_y = None if sources.u is None else tile.at_sources(sources.u)
        edge, substitute = tile.values, tile.substitute
        if edge is None:
            k = function(x, y, u_x, u_y)
        else:
            k = function(
                x, y, u_x, u_y, edge=edge if substitute is None else substitute.where_kept(edge, 0)
            )
        weights = tile.weighted(tile.at_sources(sources.weights))
        pairs = (count_samples(x, weights, u_x, u_y), x.shape[1], y.shape[2])
        factor = u_y if multiplies else None
        k = check_features(
            k, x, y, pairs, 1 if factor is None else factor.shape[3], multiplies=multiplies
        )
        return k if substitute is None else substitute.where_kept(k, 0), weights, factor

    return integrand


def summed_tile(integrand: Integrand) -> TileSum:
    def tile_sum(tile: Tile, queries: Side, sources: Side) -> Tensor:
        k, weights, u_y = integrand(tile, queries, sources)
        values = weights if u_y is None else weights * u_y
        if k.is_complex() != values.is_complex():
            dtype = torch.promote_types(k.dtype, values.dtype)
            k, values = k.to(dtype), values.to(dtype)
        # A product of single terms is no matrix product.
        if tile.columns is not None and k.dim() == 4:
            return (k * values)[:, :, 0]
        return torch.einsum("sijc,sijc->sic" if k.dim() == 4 else "sijoc,sijc->sio", k, values)

    return tile_sum


def check_features(
    k: Tensor, x: Tensor, y: Tensor, pairs: tuple[int, ...], channels: int, *, multiplies: bool
) -> Tensor:
    """Gives the kernel's value k at x and y with the three axes of the `pairs` first."""
    k = k[(None,) * (4 - k.dim())] if k.dim() < 3 else k
    if (
        k.dim() not in ((4, 5) if multiplies else (4,))
        or any(size not in (1, wanted) for size, wanted in zip(k.shape, pairs, strict=False))
        or (k.shape[-1] != channels and (k.dim() == 5 or 1 not in (k.shape[-1], channels)))
    ):
        forms = (
            f"1 or {channels} features, or an (out, {channels}) matrix"
            if multiplies
            else "the output's channels"
        )
        raise ValueError(
            f"the kernel gave shape {tuple(k.shape)} for x of shape {tuple(x.shape)} and y of "
            f"shape {tuple(y.shape)}. It must broadcast to {pairs}, followed by {forms}."
        )
    return k

"""A network's sum by torch's products, a chunk of pairs at a time. Backward recomputes each chunk.

At half precision the hidden layers are stored in it, as under autocast. The sum of the two parts,
the values and every sum over points stay in float32.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..pairs import Tile
from ..pointwise.activation import pulled_back
from ..pointwise.products import chunks, factor_dtype, long_product
from .arguments import NetworkSum
from .stages import DENSE, NORM, Stage


class _Chunk(NamedTuple):
    tile: Tile
    before: list[Tensor]  # each stage's values before and after its activation
    after: list[Tensor]
    k: Tensor  # (samples, rows, sources, features), times the pairs' factors


def _chunks(s: NetworkSum, dtype: torch.dtype) -> Iterator[_Chunk]:
    later = s.later_stages(dtype)
    (samples, queries), pairs = s.query_part.shape[:2], s.pairs
    each = samples * (max(s.widths) + s.shape[2] * s.shape[3])
    if pairs.indices is None:
        pieces = chunks(queries, each * s.values.shape[1], s.values)
    else:
        pieces = chunks(len(pairs.indices), each, s.values)
    for piece in pieces:
        tile = pairs.tile(piece, queries, s.values.device)
        before, after = s.stages(tile, later)
        k = after[-1].to(s.values.dtype)
        k = k if s.per_feature else functional.pad(k, (0, 1), value=1)
        yield _Chunk(tile, before, after, tile.weighted(k))


def _values(s: NetworkSum, tile: Tile) -> Tensor:
    """(samples, rows or 1, sources, groups, features or 1)"""
    values = tile.at_sources(s.values)
    return values if s.per_feature else values[..., None]


def forward(s: NetworkSum) -> Tensor:
    out = s.values.new_zeros(s.shape)
    for tile, _, _, k in _chunks(s, factor_dtype(s.values, s.precision)):
        values = _values(s, tile)
        if _is_shared(s, tile):
            sums = torch.einsum("sijo,sijgo->sigo", k, values)
        else:
            sums = (k[:, :, :, None] * values).sum(2)
        out.index_add_(1, tile.rows, sums)
    return out


def _is_shared(s: NetworkSum, tile: Tile) -> bool:
    """Whether several groups meet all pairs, so that the sums over them are matrix products."""
    return tile.columns is None and s.shape[2] > 1


def _add_to_sources(total: Tensor, tile: Tile, terms: Tensor) -> None:
    if tile.columns is None:
        total += terms.sum(1, dtype=total.dtype)
    else:
        total.index_add_(1, tile.columns, terms[:, :, 0].to(total.dtype))


def _add_value_gradient(total: Tensor, s: NetworkSum, chunk: _Chunk, upstream: Tensor) -> None:
    if _is_shared(s, chunk.tile):
        total += torch.einsum(f"sijo,sijgo->sjg{'o' * s.per_feature}", chunk.k, upstream)
    else:
        terms = chunk.k[:, :, :, None] * upstream
        _add_to_sources(total, chunk.tile, terms if s.per_feature else terms.sum(4))


def _output_gradient(s: NetworkSum, tile: Tile, upstream: Tensor) -> Tensor:
    upstream, values = upstream[..., : s.widths[-1]], _values(s, tile)
    if _is_shared(s, tile):
        return tile.weighted(torch.einsum("sijgo,sijgo->sijo", upstream, values))
    terms = upstream * values
    return tile.weighted(terms[:, :, :, 0] if s.shape[2] == 1 else terms.sum(3))


def _size(t: Tensor) -> Tensor:
    largest = t.nan_to_num(0, 0, 0).abs().amax()
    return torch.where(largest > 0, largest, 1)


def backward(
    grad: Tensor, s: NetworkSum, *, need_values: bool, need_edges: bool = False
) -> tuple[Tensor, ...]:
    """The gradients of the tensors in `STEPPED`."""
    dtype = factor_dtype(grad, s.precision)
    shapes = s.gradient_shapes(need_values=need_values, need_edges=need_edges)
    of_queries, of_sources, of_values, of_weights, of_edges = map(grad.new_zeros, shapes)
    later, of_matrices = s.later_stages(dtype), s.unpacked(of_weights, s.widths) if s.kinds else []
    # The values hold quadrature weights, which float16 would round to 0.
    unit = _size(grad) * _size(s.values) if dtype == torch.float16 else None
    for chunk in _chunks(s, dtype):
        tile, upstream = chunk.tile, chunk.tile.at_queries(grad)
        if need_values:
            _add_value_gradient(of_values, s, chunk, upstream)
        delta = _output_gradient(s, tile, upstream)
        delta = (delta if unit is None else delta / unit).to(chunk.after[-1].dtype)
        for at in reversed(range(len(s.widths))):
            delta = pulled_back(delta, chunk.before[at], s.activations[at], s.slopes[at])
            if at == s.entry:
                of_queries.index_add_(1, tile.rows, delta.sum(2, dtype=grad.dtype))
                _add_to_sources(of_sources, tile, delta)
            if at > 0:
                _add_weight_gradient(of_matrices[at - 1], later[at - 1], chunk.after[at - 1], delta)
            if at > s.entry or (at > 0 and need_edges):
                delta = later[at - 1].pulled(chunk.after[at - 1], delta)
        if tile.edges is not None and s.entry and need_edges:
            own = delta[:, :, 0].to(grad.dtype).sum_to_size(len(of_edges), *delta.shape[1::2])
            of_edges.index_copy_(1, tile.edges, own)
    if unit is not None:
        for t in (of_queries, of_sources, of_weights, of_edges):
            t.mul_(unit)
    return of_queries, of_sources, of_values, of_weights, of_edges


def _add_weight_gradient(total: Tensor, stage: Stage, inputs: Tensor, delta: Tensor) -> None:
    if stage.map == NORM:
        return
    inputs, delta = inputs.flatten(0, 2), delta.flatten(0, 2)
    if stage.map == DENSE:
        total[:-1].add_(long_product(inputs.T[None], delta.T[None])[0])
    else:
        total[0].add_((inputs * delta).sum(0, dtype=total.dtype))
    total[-1].add_(delta.sum(0, dtype=total.dtype))

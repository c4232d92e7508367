"""Keeps a value that is not finite from the earlier queries of a causal sum.

The fused sums multiply a later source by 0, and 0 times NaN is NaN. So they get 0 in its place, and
the queries that it does reach are marked afterwards.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._common.checks import holds_without_waiting, working_dtype
from ..pairs import Pairs
from ..radial.op import radial
from .sides import Side, count_samples


def contained(
    fused_sum: Callable[[Side, Side], Tensor],
    queries: Side,
    sources: Side,
    pairs: Pairs,
    *,
    mixes_channels: bool,
) -> Tensor:
    """fused_sum(queries, sources), which is (1 or batch, queries, channels)."""
    given = [side.u for side in (queries, sources) if side.u is not None]
    if pairs.query_keys is None or all(holds_without_waiting(u.sum().isfinite()) for u in given):
        return fused_sum(queries, sources)

    def cleaned(side: Side) -> Side:
        return side if side.u is None else side._replace(u=side.u.where(side.u.isfinite(), 0))

    out = fused_sum(cleaned(queries), cleaned(sources))
    assert sources.u is not None
    is_bad = ~sources.u.isfinite() & (sources.weights != 0)
    is_bad = is_bad.any(2, keepdim=True) if mixes_channels else is_bad
    is_reached = _reached(is_bad, queries.points.shape[1], pairs, working_dtype(out.dtype))
    if queries.u is not None:
        is_reached = is_reached | ~queries.u.isfinite().all(2, keepdim=True)
    return out + torch.where(is_reached, torch.nan, 0.0)  # a sum, so that gradients pass


def _reached(is_bad: Tensor, queries: int, pairs: Pairs, dtype: torch.dtype) -> Tensor:
    """From (batch, sources, channels) to the same for the queries, by a sum of the kernel 1."""
    assert pairs.query_keys is not None and pairs.source_keys is not None
    meshes, (batch, sources, channels) = count_samples(pairs.source_keys), is_bad.shape
    rows = is_bad
    if meshes == 1:  # a copy, since torch 2.11 cannot export the view with dynamic sizes
        rows = is_bad.transpose(0, 1).contiguous().view(1, sources, batch * channels)
    # The other sources move past all queries, where the kernels skip whole tiles.
    order, shares = pairs.source_keys.detach().chunk(2, 2)
    keys = torch.cat([order.where(rows.any(2, keepdim=True), torch.inf), shares], 2).to(dtype)
    x, y = (keys.new_zeros(meshes, count, 1) for count in (queries, sources))
    own = pairs.query_keys.detach().to(dtype)
    graph = (pairs.offsets, pairs.indices)
    counts = radial(x, y, x.new_ones(1), rows.to(dtype), own, keys, *graph, "cauchy")
    if meshes == 1:
        counts = counts[0].unflatten(1, (batch, channels)).transpose(0, 1)
    return counts != 0

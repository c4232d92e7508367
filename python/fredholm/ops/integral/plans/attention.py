"""The integral softmax, on torch's fused attention, or over a graph on our own."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ...._common.checks import is_fixed
from ....kernels.description import Projections
from ...attention import attention
from ...dispatch import paths
from ...dispatch.precision import HALVES
from ...dispatch.torch_state import is_transformed
from ...modules import pinned
from ...pairs import Pairs, Tile
from ..containment import contained
from ..recompute import recomputed_sum
from ..reductions import Scored, reduced_tile
from ..sides import Side, count_samples
from ..tiled import tiled_sum
from .base import Course, ForwardMode, Plan

# The logarithm of 0: so low that no score makes up for it, yet finite, since gradients multiply it
# by 0. A weight's and a mask's together still fit float16.
_FLOOR = -1e30
_HALF_FLOOR = -3e4


class AttentionPlan(Plan):
    usual = Course("attention", forward_mode=ForwardMode.SLOW)

    def course(self, u: Tensor, u_query: Tensor | None = None) -> Course:
        return self.usual if self.geometry.neighbors is None else self.usual._replace(path="native")

    def _sum(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        assert self.description.attention is not None
        grid = self.geometry.grid
        is_even = grid is not None and set(grid._rules) <= {"left", "midpoint"}
        fused = partial(
            _attend,
            self.description.attention,
            pairs=pairs,
            precision=self.precision,
            is_even=is_even,
        )
        if pairs.offsets is not None:  # whose op reads no pair that is left out
            return fused(queries, sources)
        return contained(fused, queries, sources, pairs, mixes_channels=True)


def _attend(
    softmax: Projections, queries: Side, sources: Side, pairs: Pairs, precision: str, is_even: bool
) -> Tensor:
    """The weights `is_even` if they are known to be equal."""
    # torch's fused attention has no forward mode.
    is_fused = pairs.offsets is not None or (paths.forced != "reference" and not is_transformed())
    half = HALVES.get(precision) if is_fused else None
    with nullcontext() if half is None else torch.autocast("cuda", half):
        q, k, v = [
            _by_head(pinned(layer)(u), softmax.heads)
            for layer, u in zip(softmax.layers, (queries.u, sources.u, sources.u), strict=True)
        ]
    if pairs.offsets is not None:
        return _on_graph(q, k, v, sources.weights, pairs, precision)
    if q.numel() == 0 or k.numel() == 0:  # zeros, which still depend on the inputs
        return (
            (q.sum(3, keepdim=True) + k.sum(1, keepdim=True).sum(3, keepdim=True))
            .mul(v.sum(1, keepdim=True))
            .flatten(2)
        )
    if not is_fused:
        paths.record("kernel_integral", "tiled")
        return _in_tiles(q * q.shape[3] ** -0.5, k, v, queries, sources, pairs)
    paths.record("kernel_integral", "attention")
    return _fused(q, k, v, sources.weights, pairs, is_even=is_even).to(sources.weights.dtype)


def _by_head(t: Tensor, heads: int) -> Tensor:
    return t.unflatten(2, (heads, t.shape[2] // heads))


def _log(weights: Tensor, floor: float = _FLOOR) -> Tensor:
    absent = weights == 0
    return torch.where(absent, floor, torch.where(absent, 1, weights).log())


def _log_features(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Numbers in `dtype` whose sum is log w, up to a constant for each sample.

    One bfloat16 number would miss a weight by 6%, so a second holds what rounding took.
    """
    if dtype not in HALVES.values():
        return _log(weights)
    logs = _log(weights, _HALF_FLOOR)
    logs = logs - logs.detach().amax(1, keepdim=True)
    # By arithmetic, since a compiler may skip a cast there and back. Its 7 bits fit either dtype.
    step = torch.exp2(logs.detach().abs().clamp(min=1).log2().ceil() - 7)
    coarse = (logs.detach() / step).round() * step
    return torch.cat([coarse, torch.where(weights == 0, 0, logs - coarse)], 2).to(dtype)


def _fused(
    q: Tensor, k: Tensor, v: Tensor, weights: Tensor, pairs: Pairs, *, is_even: bool
) -> Tensor:
    channels, floor = v.shape[3], _HALF_FLOOR if q.dtype in HALVES.values() else _FLOOR
    scale, mask = q.shape[3] ** -0.5, None
    if not pairs.is_masked and (is_even or (q.is_cpu and is_fixed(weights))):
        mask = None if is_even else _log(weights).mT[:, None].to(q.dtype)
    else:
        # log w joins the keys' features. As a mask, it would rule out a card's flash kernel, and
        # its gradient would store every pair.
        logs = _log_features(weights, q.dtype)[:, :, None].expand(*k.shape[:3], -1)
        q, k = functional.pad(q * scale, (0, logs.shape[3]), value=1), torch.cat([k, logs], 3)
        scale = 1
    width = max(q.shape[3], channels)  # the fused kernels want one width
    width += -width % 8 * q.is_cuda
    q, k, v = (
        (t if t.shape[3] == width else functional.pad(t, (0, width - t.shape[3]))).transpose(1, 2)
        for t in (q, k, v)
    )

    def masked(piece: slice) -> Tensor:
        factor = pairs.tile(piece, q.shape[2], q.device).factor
        assert factor is not None
        out = functional.scaled_dot_product_attention(
            q[:, :, piece], k, v, _log(factor, floor)[:, None].to(q.dtype), scale=1
        )
        reached = ((factor != 0) & (weights.mT != 0)).any(2)
        return torch.where(reached[:, None, :, None], out, 0).transpose(1, 2)

    if not pairs.is_masked:
        out = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2)
    else:
        meshes = count_samples(pairs.query_keys, *(pairs.places or ()))
        pieces = pairs.pieces(q.shape[2], k.shape[2], 4 * meshes)
        out = recomputed_sum(masked, pieces, q.shape[2], q.device)
    return out[..., :channels].flatten(2)


def _on_graph(
    q: Tensor, k: Tensor, v: Tensor, weights: Tensor, pairs: Pairs, precision: str
) -> Tensor:
    q, k, v = (t.to(weights.dtype) for t in (q, k, v))
    factors = None
    if pairs.places is not None and pairs.indices is not None:
        x, y = pairs.places
        factors = (
            (x[0].index_select(0, pairs.rows()) != y[0].index_select(0, pairs.indices))
            .any(1)
            .to(q.dtype)
        )
    weights = weights[..., 0].expand(len(q), -1)
    return attention(q, k, v, weights, *pairs[:4], factors, precision)[0].flatten(2)


def _in_tiles(
    q: Tensor, k: Tensor, v: Tensor, queries: Side, sources: Side, pairs: Pairs
) -> Tensor:
    width = q.shape[3]

    def scored(tile: Tile, own: Side, other: Side) -> Scored:
        assert own.u is not None and other.u is not None
        keys, values = (tile.at_sources(t) for t in other.u.tensor_split([width], 3))
        scores = torch.einsum("sijhc,sijhc->sijh", tile.at_queries(own.u), keys)
        return Scored(scores, tile.weighted(tile.at_sources(other.weights)), values.flatten(3))

    own, other = Side(*queries[:3], q), Side(*sources[:3], torch.cat([k, v], 3))
    numbers = 4 * q.shape[2] * width
    return tiled_sum(reduced_tile(scored, "softmax"), own, other, pairs, numbers, is_additive=False)

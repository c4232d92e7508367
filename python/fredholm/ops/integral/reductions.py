"""What takes the place of a sum over pairs: on a tile in plain torch, and the last step of all.

Each keeps a query's highest score, its *peak*, apart from the sum of the weights times
exp(score - peak), its *total*. Folded into one number, large scores would swallow the total.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.checks import is_readable
from ..dispatch import backend, paths
from ..dispatch.choice import takes_cpu_kernels
from ..formula.graph import below
from ..pairs import Tile
from .sides import Side
from .tiled import Integrand, TileSum, added


class Scored(NamedTuple):
    """A tile's pairs, as (samples, rows, sources, features). A pair of weight 0 takes no part."""

    scores: Tensor
    weights: Tensor
    values: Tensor | None = None  # of a softmax, whose channels divide evenly among the scores


Scoring = Callable[[Tile, Side, Side], Scored]


def log_total(peaks: Tensor, totals: Tensor) -> Tensor:
    is_empty = _is_empty(peaks, totals)
    return torch.where(is_empty, -math.inf, peaks + torch.where(is_empty, 1, totals).log())


def weighted_mean(peaks: Tensor, totals: Tensor, sums: Tensor) -> Tensor:
    is_empty = _is_empty(peaks, totals)[..., None]
    by_score = sums.unflatten(2, (peaks.shape[2], sums.shape[2] // max(1, peaks.shape[2])))
    return torch.where(is_empty, 0, by_score / torch.where(is_empty, 1, totals[..., None])).flatten(
        2
    )


def _is_empty(peaks: Tensor, totals: Tensor) -> Tensor:
    return (totals == 0) | ((peaks == -math.inf) & ~totals.isnan())


def rank_dtype(sources: int, dtype: torch.dtype) -> torch.dtype:
    """A source's rank is their count less its number. The first is the highest, and 0 is none."""
    return dtype if sources <= 1 << 24 else torch.float64


def with_slope(peaks: Tensor, sums: Tensor, counts: Tensor) -> Tensor:
    """The peaks, with the derivatives of the mean of the terms that have won."""
    is_plain = peaks.isfinite() & sums.isfinite()
    sums = torch.where(is_plain, sums, 0)
    return peaks + (sums - sums.detach()) / counts.clamp(min=1)


def check_real_scores(reduction: str, *are_complex: bool) -> None:
    if any(are_complex):
        raise TypeError(
            f"the terms of a {reduction} are complex, but only real numbers have a largest. Take "
            "their real part or their modulus inside the kernel."
        )


def scoring(integrand: Integrand, reduction: str) -> Scoring:
    def scored(tile: Tile, queries: Side, sources: Side) -> Scored:
        k, weights, u_y = integrand(tile, queries, sources)
        if reduction == "softmax":
            assert u_y is not None
            check_real_scores(reduction, k.is_complex())
            if k.dim() == 5:
                raise ValueError(
                    f"the score has the shape {tuple(k.shape[3:])} at a pair, but it must be one "
                    "number, or one for each channel."
                )
            return Scored(
                k, weights, u_y.expand(-1, -1, -1, k.shape[3]) if u_y.shape[3] == 1 else u_y
            )
        check_real_scores(reduction, k.is_complex(), u_y is not None and u_y.is_complex())
        if u_y is not None:
            k = k * u_y if k.dim() == 4 else (k @ u_y[..., None])[..., 0]
        return Scored(k, weights)

    return scored


def reduced_tile(scored: Scoring, reduction: str) -> TileSum:
    """For `tiled_sum(is_additive=False)`. The result is 0 without pairs, and goes to `finished`."""

    def tile_sum(tile: Tile, queries: Side, sources: Side) -> Tensor:
        scores, weights, values = scored(tile, queries, sources)
        n, over = sources.points.shape[1], _Over(tile, queries.points.shape[1])
        weights = weights.expand(-1, tile.rows.shape[0], -1, -1)
        if reduction in ("logsumexp", "softmax"):
            scores = torch.where(weights != 0, scores, -math.inf)
            peaks = over.largest(scores.detach(), -math.inf)
            shares = below(scores, over.back(peaks)).exp() * weights
            totals = over.total(shares)
            parts = [peaks.where(totals != 0, 0), totals]
            return (
                torch.cat(parts, 2) if values is None else _with_means(parts, shares, values, over)
            )
        scores = torch.broadcast_tensors(scores, weights)[0]
        winners = over.winners(scores.detach(), weights.detach(), n)
        if reduction == "argmax":
            ranks = over.at(over.ranks(n, scores.device).expand(scores.shape), winners)
            return ranks.to(rank_dtype(n, scores.dtype))
        found, counts = over.at(scores, winners), (winners != 0).to(scores.dtype)
        return torch.cat([with_slope(found.detach(), found, counts), counts], 2)

    return tile_sum


def _with_means(parts: list[Tensor], shares: Tensor, values: Tensor, over: "_Over") -> Tensor:
    by_score = values.unflatten(3, (shares.shape[3], values.shape[3] // max(1, shares.shape[3])))
    shares = shares.to(values.dtype)
    if over.tile.columns is None:
        sums = torch.einsum("sijh,sijhc->sihc", shares, by_score).flatten(2)
    else:
        sums = over.total((shares[..., None] * by_score).flatten(3))
    return weighted_mean(parts[0], parts[1], sums)


def finished(reduction: str, out: Tensor) -> Tensor:
    """From the sum of the results of `reduced_tile`. An argmax stays a rank."""
    if reduction in ("softmax", "argmax"):
        return out
    first, second = out.tensor_split(2, 2)
    return (
        log_total(first, second)
        if reduction == "logsumexp"
        else first.where(second != 0, -math.inf)
    )


class _Over(NamedTuple):
    """Reduces a tile's pairs for each of its rows, or if it is a list for all queries."""

    tile: Tile
    queries: int

    def largest(self, t: Tensor, least: float) -> Tensor:
        if self.tile.columns is not None:
            return self.tile.raise_queries(
                t.new_full((len(t), self.queries, t.shape[3]), least), t[:, :, 0]
            )
        return t.amax(2) if t.shape[2] > 0 else t.new_full((*t.shape[:2], t.shape[3]), least)

    def total(self, t: Tensor) -> Tensor:
        if self.tile.columns is None:
            return t.sum(2)
        return added(t[:, :, 0], self.tile.rows, self.queries)

    def ranks(self, sources: int, device: torch.device) -> Tensor:
        if self.tile.columns is None:
            return sources - torch.arange(sources, device=device)[:, None]
        return sources - self.tile.columns[:, None, None]

    def winners(self, scores: Tensor, weights: Tensor, sources: int) -> Tensor:
        """The places of the highest scores along the reduced axis, counted from 1, or else 0."""
        rows, columns = self.tile[:2]
        is_plain = columns is not None and scores.numel() > 0 and is_readable(scores, weights, rows)
        if is_plain and sources < 1 << 31 and takes_cpu_kernels("winners", scores):
            paths.record("winners", "native")
            out = rows.new_zeros(len(scores), self.queries, scores.shape[3])
            kept = (weights != 0).to(scores.dtype).expand(len(scores), -1, -1, -1)
            arrays = [t.contiguous() for t in (scores, kept, *self.tile[:2]) if t is not None]
            sizes = (*scores.shape[:2], scores.shape[3], self.queries)
            backend.call("winners", scores, (*arrays, out, *sizes))
            return out
        scores = torch.where(weights != 0, scores, -math.inf)
        is_at_peak = (scores >= self.back(self.largest(scores, -math.inf))) | scores.isnan()
        ranks = torch.where(is_at_peak & (weights != 0), self.ranks(sources, scores.device), 0)
        is_first = (ranks != 0) & (ranks == self.back(self.largest(ranks, 0)))
        axis = 2 if columns is None else 1
        places = torch.arange(1, 1 + scores.shape[axis], device=scores.device)
        return self.largest(is_first * places.view(-1, *[1] * (3 - axis)), 0)

    def at(self, t: Tensor, winners: Tensor) -> Tensor:
        """0 where there is none."""
        t, spare = (t, 2) if self.tile.columns is None else (t.transpose(1, 2), 1)
        places = (winners - 1).clamp(min=0).unsqueeze(spare)
        found = t.gather(2, places) if t.shape[2] > 0 else t.sum(2, keepdim=True)
        return found.squeeze(spare).where(winners != 0, 0)

    def back(self, t: Tensor) -> Tensor:
        return (
            t[:, :, None]
            if self.tile.columns is None
            else t.index_select(1, self.tile.rows)[:, :, None]
        )

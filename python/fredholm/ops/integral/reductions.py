"""What takes the place of a sum over pairs: on a tile in plain torch, and the last step of all.

Each keeps a query's highest score, its *peak*, apart from the sum of the weights times
exp(score - peak), its *total*. Folded into one number, large scores would swallow the total.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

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
        is_kept = (weights != 0).expand(-1, tile.rows.shape[0], -1, -1)
        scores = torch.where(is_kept, scores, -math.inf)
        peaks = over.largest(scores.detach(), -math.inf)
        if reduction in ("logsumexp", "softmax"):
            shares = below(scores, over.back(peaks)).exp() * weights
            totals = over.total(shares)
            parts = [peaks.where(totals != 0, 0), totals]
            return (
                torch.cat(parts, 2) if values is None else _with_means(parts, shares, values, over)
            )
        places = (
            torch.arange(n, device=scores.device) if tile.columns is None else tile.columns[:, None]
        )
        is_at_peak = is_kept & ((scores >= over.back(peaks)) | scores.isnan())
        ranks = torch.where(is_at_peak, n - places[..., None], 0)
        first = over.largest(ranks, 0)
        if reduction == "argmax":
            return first.to(rank_dtype(n, scores.dtype))
        is_first = is_at_peak & (ranks == over.back(first))
        counts = over.total(is_first.to(scores.dtype))
        found = with_slope(peaks, over.total(torch.where(is_first, scores, 0)), counts)
        return torch.cat([found.where(counts != 0, 0), counts], 2)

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

    def back(self, t: Tensor) -> Tensor:
        return (
            t[:, :, None]
            if self.tile.columns is None
            else t.index_select(1, self.tile.rows)[:, :, None]
        )

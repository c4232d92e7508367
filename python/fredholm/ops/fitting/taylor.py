"""The weights of the derivatives at the centres of patches, and their check.

A patch's polynomial is fitted in coordinates of its own. Where those are not simply turned, as on a
surface or in a bent layer, the points are fitted too, and the chain rule gives the derivatives.
Linear functions are then exact, and the trace of the second derivatives is Laplace-Beltrami's.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...domains.samples.probes import unit
from .least_squares import fit
from .polynomials import monomials, powers, terms_of

_LEAST_PIVOT = 1e-12
_FLAT_PIVOT = 1e-4  # up to which a power of a flat axis is left out
_GOOD, _GOOD_PER_ORDER = 4, 6  # for the absolute sum of weights, in units of the patch's size
_SOFTENING = 0.05  # of a round patch, as a share of its squared radius
_GOOD_MISFIT, _GOOD_LEAK = 0.1, 2  # for monomials up to the order, and for higher ones
_LEAST_SINE = 0.2
_MOST_ROUNDING = 0.05  # of a point's place, as a share of its patch's width


class Patches(NamedTuple):
    """What was chosen for some sites. Nothing in it changes with a small move of the points."""

    indices: Tensor  # (rows, 1 + width): the centre and its neighbours, padded with the centre
    frames: Tensor | None = None  # (rows, d, m) orthonormal, or None for the axes themselves
    is_flat: Tensor | None = None  # (rows, m): whether an axis may lack its powers. None if round.
    feet: Tensor | None = None  # in a bent layer, where each point's column meets the centre's
    signs: Tensor | None = None  # layer, and on which side of that the point lies

    def of(self, rows: Tensor) -> "Patches":
        return Patches(self.indices[rows], *[t if t is None else t[rows] for t in self[1:]])


class Chart(NamedTuple):
    offsets: Tensor  # (rows, 1 + width, d)
    frames: Tensor | None
    local: Tensor  # (rows, 1 + width, m)
    options: Tensor  # for `fit`


def chart_of(x: Tensor, patches: Patches, degree: int) -> Chart:
    near = x.index_select(0, patches.indices.flatten()).view(*patches.indices.shape, x.shape[1])
    frames = patches.frames
    local = offsets = near - near[:, :1]
    if frames is not None and patches.feet is not None and patches.signs is not None:
        along = x[patches.feet] - near[:, :1]
        heights = patches.signs * (offsets - along).square().sum(2).clamp(min=1e-200).sqrt()
        local = torch.cat([along @ _followed(along, frames[..., :-1]), heights[..., None]], 2)
    elif frames is not None:
        local = offsets @ (frames := _followed(offsets, frames))
    is_used, m = patches.indices != patches.indices[:, :1], local.shape[2]
    squares = _greatest(_squares(local)).clamp(min=1e-100)
    if patches.is_flat is None:
        # Influence ends at the farthest, so it does not matter which of several such was chosen.
        softening, inverse = (
            _SOFTENING * squares,
            torch.where(is_used[:, -1], 1 - 2.0**-20, 0.5) / squares,
        )
        tolerance = torch.full_like(squares, _LEAST_PIVOT)
    else:
        # It falls with the plain distance. Otherwise the fit's error along a thin cell, divided by
        # that cell's height, would reach the slope across it.
        spread = local.mT @ local / is_used.sum(1).clamp(min=1)[:, None, None]
        spread = spread + (1e-14 * spread.diagonal(0, 1, 2) + 1e-100).diag_embed()
        softening = 0.4 / torch.linalg.inv_ex(spread)[0].diagonal(0, 1, 2).sum(1).abs()
        inverse, tolerance = 0.8 / squares, torch.full_like(squares, _LEAST_PIVOT)
        tolerance = tolerance.masked_fill(patches.is_flat.any(1), _FLAT_PIVOT)
    terms = torch.full_like(inverse, len(terms_of(m, degree)))
    options = pad(torch.stack([softening, inverse, tolerance, terms], 1), (0, m))
    return Chart(offsets, frames, local, options)


class Taylor:
    """The terms up to `order` of the polynomials of `degree` on some patches."""

    def __init__(self, x: Tensor, patches: Patches, degree: int, order: int) -> None:
        self.chart, self._patches = chart_of(x, patches, degree), patches
        self._degree, self._order, local = degree, order, self.chart.local
        m, d = local.shape[2], x.shape[1]
        wanted = torch.eye(len(terms_of(m, order)), len(terms_of(m, degree)), device=x.device)
        found = fit(*in_rows(local), self.chart.options, degree, wanted.double()[None])
        self._weights, self._pivots, _ = found
        self._frames, self._unbent = self.chart.frames, None
        if m < d or patches.feet is not None:
            series = self._weights.mT @ self.chart.offsets[:, 1:]
            self._frames = _orthonormal(series[:, :m].mT)
            self._unbent = torch.linalg.inv_ex(powers(series @ self._frames, m, order))[0]

    def weights(self, combinations: Tensor) -> Tensor:
        """(rows, width, outputs), for (terms, outputs) combinations of the terms in space."""
        if self._frames is not None:
            d = self._frames.shape[1]
            linear = pad(self._frames, (0, 0, 0, len(combinations) - d))
            combinations = powers(linear, d, self._order).mT @ combinations
        if self._unbent is not None:
            combinations = self._unbent.mT @ combinations
        return self._weights @ combinations

    def scores(self) -> Tensor:
        """About the factor by which each patch is worse than a good one. Up to 1 is good."""
        (offsets, frames, local, options), is_flat = self.chart, self._patches.is_flat
        m, radii = local.shape[2], (options[:, :1] / _SOFTENING).sqrt()
        sizes = radii.expand(-1, m) if is_flat is None else _widths(local)
        sums = torch.stack([own.abs().sum(1) for own in self._weights.unbind(2)], 1)
        growth = sums * monomials(sizes / _GOOD_PER_ORDER, self._order)
        scores, is_missing = growth.amax(1) / _GOOD, ~(self._pivots > options[:, 2:3])
        if is_flat is None and m > 1:  # or the ball holds many layers, which may differ a lot
            scores = scores.where(spreads(local[:, 1 : 4 * m - 3]), scores.clamp(min=2))
        if self._unbent is not None and self._frames is not None:
            stretch = self._unbent[:, :m, :m].square().sum((1, 2)) / m
            scores = scores * stretch.sqrt().clamp(min=1)
        if is_flat is not None:
            is_missing &= ~_flat_powers(is_flat, self._degree)
            scores = scores.maximum(self._misfit(is_flat))
        if frames is not None and m < offsets.shape[2]:  # a surface must not turn too far
            along = _squares(offsets @ frames)
            tangents = (_squares(offsets) - along) / (along + options[:, :1])
            scores = scores.maximum((3 * tangents.amax(1)).square())
        return scores.nan_to_num(math.inf, math.inf).masked_fill(is_missing.any(1), math.inf)

    def _misfit(self, is_flat: Tensor) -> Tensor:
        """The errors for monomials in space, in units of the radius. A rough chart misses the
        lowest, and a lopsided thin patch takes a high one along it for a low one across.
        """
        frames = self.chart.frames if self._patches.feet is None else self._frames
        assert frames is not None
        y, degree = self.chart.offsets[:, 1:] @ frames, self._degree + 1
        found = self._weights.mT @ monomials(y, degree)
        found = (
            found if self._unbent is None or self._patches.feet is None else self._unbent @ found
        )
        sizes = monomials(_squares(y).amax(1, keepdim=True).sqrt().expand_as(y[:, 0]), degree)
        count = found.shape[1]
        errors = found - torch.eye(*found.shape[1:], device=y.device)
        errors = errors.abs() * sizes[:, :count, None] / sizes[:, None]
        errors = errors * ~_flat_powers(is_flat, degree)[:, None]
        low, high = errors[..., :count].amax((1, 2)), errors[..., count:].amax((1, 2))
        return (low / _GOOD_MISFIT).maximum(high / _GOOD_LEAK)

    def are_resolved(self, centres: Tensor, rounding: float) -> Tensor:
        """Whether the patches are wider than the points' rounding, and so more than copies."""
        _, frames, local, _ = self.chart
        noise, widths = rounding * centres.abs(), _widths(local)
        noise = noise if frames is None else (noise[:, None] @ frames.abs())[:, 0]
        is_resolved = (noise.clamp(min=rounding / 2) < _MOST_ROUNDING * widths).all(1)
        return is_resolved & (_MOST_ROUNDING**2 * widths.amax(1) > rounding)


def in_rows(local: Tensor) -> tuple[Tensor, Tensor]:
    """(rows, lines, m) as the points and the indices of `fit`."""
    numbers = torch.arange(local.shape[0] * local.shape[1], device=local.device)
    return local.flatten(0, 1), numbers.view(local.shape[:2])


def _flat_powers(is_flat: Tensor, degree: int) -> Tensor:
    is_power = is_flat.new_tensor(terms_of(is_flat.shape[1], degree), dtype=torch.int64) > 1
    return (is_flat[:, None] & is_power).any(2)


def _squares(vectors: Tensor) -> Tensor:
    """A sum over a short last axis is slow in torch."""
    first, *others = vectors.unbind(-1)
    total = first * first
    for other in others:
        total = total.addcmul(other, other)
    return total


def _widths(local: Tensor) -> Tensor:
    return torch.stack([own.abs().amax(1) for own in local.unbind(2)], 1)


def spreads(local: Tensor) -> Tensor:
    """Whether those neighbours lie in all directions."""
    left = local * _squares(local).clamp(min=1e-100).rsqrt()[..., None]
    way = left[:, :1]
    for later in reversed(range(local.shape[2] - 1)):
        left = left - (left @ way.mT) * way
        if later:
            way = unit(left.take_along_dim(_squares(left).argmax(1)[:, None, None], 1))
    return _squares(left).amax(1) > _LEAST_SINE**2


def _greatest(values: Tensor) -> Tensor:
    """Of each row. Those that tie up to rounding share the gradient, as on a symmetric mesh."""
    if not values.requires_grad:
        return values.amax(1)
    is_top = values >= values.detach().amax(1, keepdim=True) * (1 - 1e-12)
    return (values * is_top).sum(1) / is_top.sum(1)


def _followed(offsets: Tensor, frames: Tensor) -> Tensor:
    """Frames that span the commonest directions, with the derivative that those have."""
    if not offsets.requires_grad or frames.shape[1] == frames.shape[2]:
        return frames
    directions, basis = unit(offsets), frames
    spread = directions.mT @ directions
    for _ in range(4):
        basis = _orthonormal(spread @ (spread @ basis))
    moved = _orthonormal(basis @ (basis.mT @ frames))
    return frames + (moved - moved.detach())


def _orthonormal(vectors: Tensor) -> Tensor:
    """Gram-Schmidt on the columns."""
    done: list[Tensor] = []
    for column in vectors.unbind(2):
        for other in done:
            column = column - other * (other * column).sum(1, keepdim=True)
        done.append(unit(column))
    return torch.stack(done, 2)

"""Weighted least-squares fits of polynomials, as weights on the differences from a centre's value.

A point at the distance r from the fit's place has the influence (1 - r² / reach²)² / (r² + s), with
a softening s. The centre has none of the latter, so the fit passes through its value once the place
reaches it. Gram-Schmidt takes one term after the other, so that lower degrees come for free, and a
term that the points cannot tell from earlier ones is left out.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.tiles import map_tiles
from ..dispatch import backend
from ..dispatch.choice import takes_cpu_kernels

Exponents = list[tuple[int, ...]]

SAFE, UNSAFE = 4.0, 6.0  # the absolute sums of weights between which a degree fades out
_TINY = 1e-300
_LEAST_PIVOT = 1e-8  # near which a fit that moves with its place fades out


def multi_indices(dimension: int, degree: int) -> Exponents:
    """The exponents of all monomials up to `degree`, by increasing degree."""
    exponents, level = [], [(0,) * dimension]
    for _ in range(degree + 1):
        exponents += level
        level = [
            (*e[:axis], e[axis] + 1, *e[axis + 1 :])
            for e in level
            for axis in range(max([0, *[a for a, power in enumerate(e) if power]]), dimension)
        ]
    return exponents


@functools.cache
def terms_of(dimension: int, degree: int) -> Exponents:
    """Without the constant."""
    return multi_indices(dimension, degree)[1:]


@functools.cache
def _factors(dimension: int, degree: int) -> list[tuple[int, int]]:
    """Each term is an axis times an earlier term, or times 1, which has the number -1."""
    numbers, factors = {e: t for t, e in enumerate(terms_of(dimension, degree))}, []
    for e in numbers:
        axis = next(a for a, power in enumerate(e) if power)
        factors.append((axis, numbers.get((*e[:axis], e[axis] - 1, *e[axis + 1 :]), -1)))
    return factors


def monomials(x: Tensor, degree: int) -> Tensor:
    """From (..., m) to (..., terms)."""
    terms = list(x.unbind(-1))
    for axis, earlier in _factors(x.shape[-1], degree)[x.shape[-1] :]:
        terms.append(terms[axis] * terms[earlier])
    return torch.stack(terms, -1)


def powers(series: Tensor, dimension: int, degree: int) -> Tensor:
    """`monomials` of m truncated series in `dimension` variables, given as (rows, terms, m)."""
    left, right, target = series.new_tensor(_products(dimension, degree)).long().view(-1, 3).T
    terms = list(series.unbind(2))
    for axis, earlier in _factors(series.shape[2], degree)[series.shape[2] :]:
        parts = terms[axis][:, left] * terms[earlier][:, right]
        terms.append(torch.zeros_like(terms[0]).index_add(1, target, parts))
    return torch.stack(terms, 2)


@functools.cache
def _products(dimension: int, degree: int) -> list[tuple[int, int, int]]:
    numbers = {e: t for t, e in enumerate(terms_of(dimension, degree))}
    return [
        (numbers[a], numbers[b], numbers[tuple(map(sum, zip(a, b, strict=True)))])
        for a, b in itertools.product(terms_of(dimension, degree - 1), repeat=2)
        if sum(a) + sum(b) <= degree
    ]


class Fit(NamedTuple):
    weights: Tensor  # (rows, width, outputs)
    pivots: Tensor  # (rows, terms): the squared share of each term that the earlier ones leave
    rest: Tensor  # (rows,): the share that no degree has taken


def fit(
    points: Tensor,
    indices: Tensor,
    options: Tensor,
    degree: int,
    wanted: Tensor | None = None,
    checked: Sequence[int] = (),
) -> Fit:
    """All numbers are float64.

    Args:
        indices: (rows, 1 + width) into the points, with the centre first.
        options: (rows, 4 + m): the softening, one over the squared reach, the pivot up to which a
            term is left out, the number of terms to take, and the place as seen from the centre.
        wanted: (rows or 1, outputs, terms), combinations of the coefficients of a fit whose place
            is its centre. Without them, the one output is the value at the place.
        checked: degrees that each take the share of the result that is safe for them, the highest
            first. Without them all terms count.
    """
    given = (points, options) if wanted is None else (points, options, wanted)
    is_moving = torch.is_grad_enabled() and any(t.requires_grad for t in given)
    (rows, lines), m = indices.shape, points.shape[1]
    degrees = [sum(e) for e in terms_of(m, degree)]
    ends = [own in checked and own != later for own, later in itertools.pairwise([*degrees, 0])]
    if is_moving or rows == 0 or not takes_cpu_kernels("fit", points):

        def some(piece: slice) -> tuple[Tensor, ...]:
            own = wanted if wanted is None or len(wanted) == 1 else wanted[piece]
            return tuple(_twin(points[indices[piece]], options[piece], degree, own, ends))

        parts = map_tiles(some, rows, lines * len(ends) * (len(ends) if is_moving else 1))
        return Fit(*[torch.cat(each) for each in zip(*parts, strict=True)])

    outputs = 1 if wanted is None else wanted.shape[1]
    out = Fit(*map(points.new_zeros, [(rows, lines - 1, outputs), (rows, len(ends)), (rows,)]))
    factors = indices.new_tensor(
        [(*f, end) for f, end in zip(_factors(m, degree), ends, strict=True)]
    )
    arrays = [
        t if t is None else t.contiguous() for t in (points, indices, options, factors, wanted)
    ]
    sizes = (rows, lines - 1, m, len(ends), outputs, wanted is not None and len(wanted) == 1)
    results = (out.weights, out.pivots, out.rest if checked else None)
    backend.call("fit", points, (*arrays, *results, *sizes, SAFE, UNSAFE))
    return out


def smooth_step(t: Tensor) -> Tensor:
    t = t.nan_to_num(0).clamp(0, 1)
    return t * t * (3 - 2 * t)


def _twin(
    near: Tensor, options: Tensor, degree: int, wanted: Tensor | None, ends: list[bool]
) -> Fit:
    """Of csrc/mesh/fit_cpu.cpp. `near` is (rows, 1 + width, m)."""
    offsets, place, lines = near - near[:, :1], options[:, None, 4:], near.shape[1]
    softening, inverse_reach, tolerance, count = options[:, :4, None].unbind(1)
    squares = (offsets - place).square().sum(2)
    tapers = (1 - squares * inverse_reach).square()
    influence = tapers[:, 1:] / (squares[:, 1:] + softening + _TINY)
    scale = 1 / (tapers[:, :1] + squares[:, :1] * influence.sum(1, keepdim=True))
    pull, design = squares[:, :1] * scale, monomials(offsets, degree)
    if wanted is None:  # the constant term is taken out of the others
        moments, weights = influence[:, None] @ design[:, 1:], (pull * influence)[..., None]
        others = torch.cat([design[:, 1:], monomials(place, degree)], 1)
        design = torch.cat([-moments, others - pull[..., None] * moments], 1)
    else:
        weights = offsets.new_zeros(())
        design = torch.cat([design, wanted.expand(len(near), -1, -1)], 1)
    influence = torch.cat([tapers[:, :1] * pull * scale, influence], 1)
    sizes = (influence[:, None] @ design[:, :lines].square())[:, 0]

    pivots, blend, rest = [], torch.zeros_like(weights), near.new_full((len(near),), any(ends))
    for t, is_end in enumerate(ends):
        own, design = design[..., 0], design[..., 1:]
        dual = influence * own[:, :lines]
        square = (dual * own[:, :lines]).sum(1, keepdim=True)
        pivots.append(square / sizes[:, t, None].clamp(min=1e-150))
        is_kept = (pivots[-1] > tolerance) & (t < count)
        dual = dual * (is_kept / square.where(is_kept, 1))
        weights = weights + dual[:, 1:, None] * own[:, None, lines:]
        design = design - own[..., None] * (dual[:, None] @ design[:, :lines])
        if is_end:
            total, bound = weights.sum((1, 2)), weights.abs().sum((1, 2))
            if wanted is None:
                least = torch.cat(pivots, 1).amin(1).clamp(min=1e-30)
                bound = bound + (1 - total).abs() + _LEAST_PIVOT / least
            else:
                bound = bound + 1 + total.abs()
            share = smooth_step((UNSAFE - bound) / (UNSAFE - SAFE))
            blend, rest = blend + share[:, None, None] * (weights - blend), rest * (1 - share)
    return Fit(blend if any(ends) else weights, torch.cat(pivots, 1).detach(), rest)

"""Weighted least-squares fits of polynomials, as weights on the differences from a centre's value.

A point at the distance r from the fit's place has the influence (1 - r² / reach²)² / (r² + s), with
a softening s. The centre has none of the latter, so the fit passes through its value once the place
reaches it. Gram-Schmidt takes one term after the other, so that lower degrees come for free, and a
term that the points cannot tell from earlier ones is left out.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._common.tiles import tiles
from ..dispatch import backend
from ..dispatch.choice import takes_cpu_kernels
from .polynomials import factors_of, monomials, terms_of

SAFE, UNSAFE = 4.0, 6.0  # the absolute sums of weights between which a degree fades out
_TINY = 1e-300
_LEAST_PIVOT = 1e-8  # near which a fit that moves with its place fades out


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
    degrees = [sum(e) for e in terms_of(points.shape[1], degree)]
    ends = [own in checked and own != later for own, later in itertools.pairwise([*degrees, 0])]

    def pieces() -> Iterator[tuple["_Problem", slice]]:
        for piece in tiles(len(indices), indices.shape[1] * len(ends)):
            own = wanted if wanted is None or len(wanted) == 1 else wanted[piece]
            yield _Problem(points[indices[piece]], options[piece], degree, own), piece

    with torch.no_grad():
        if len(indices) > 0 and takes_cpu_kernels("fit", points):
            out = _native(points, indices, options, degree, wanted, ends)
        else:
            out = _joined([problem.eliminated(ends) for problem, _ in pieces()])
    given = (points, options) if wanted is None else (points, options, wanted)
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in given)):
        return out
    moved = _joined([problem.solved(out.pivots[piece], ends) for problem, piece in pieces()])
    return Fit(*[own + (other - other.detach()) for own, other in zip(out, moved, strict=True)])


def smooth_step(t: Tensor) -> Tensor:
    t = t.nan_to_num(0).clamp(0, 1)
    return t * t * (3 - 2 * t)


def _joined(fits: list[Fit]) -> Fit:
    return fits[0] if len(fits) == 1 else Fit(*map(torch.cat, zip(*fits, strict=True)))


def _native(
    points: Tensor,
    indices: Tensor,
    options: Tensor,
    degree: int,
    wanted: Tensor | None,
    ends: list[bool],
) -> Fit:
    (rows, lines), m, outputs = (
        indices.shape,
        points.shape[1],
        1 if wanted is None else wanted.shape[1],
    )
    out = Fit(*map(points.new_zeros, [(rows, lines - 1, outputs), (rows, len(ends)), (rows,)]))
    factors = indices.new_tensor(
        [(*f, end) for f, end in zip(factors_of(m, degree), ends, strict=True)]
    )
    arrays = [
        t if t is None else t.contiguous() for t in (points, indices, options, factors, wanted)
    ]
    sizes = (rows, lines - 1, m, len(ends), outputs, wanted is not None and len(wanted) == 1)
    results = (out.weights, out.pivots, out.rest if any(ends) else None)
    backend.call("fit", points, (*arrays, *results, *sizes, SAFE, UNSAFE))
    return out


class _Problem:
    """Some rows of a fit in plain torch. `near` is (rows, 1 + width, m).

    The constant term gives each neighbour its influence times the `pull`, and leaves the other
    terms less that share of their `moments`.
    """

    def __init__(self, near: Tensor, options: Tensor, degree: int, wanted: Tensor | None) -> None:
        offsets, place = near - near[:, :1], options[:, None, 4:]
        softening, inverse_reach, self._tolerance, self._count = options[:, :4, None].unbind(1)
        squares = (offsets - place).square().sum(2)
        tapers = (1 - squares * inverse_reach).square()
        self._influence = tapers[:, 1:] / (squares[:, 1:] + softening + _TINY)
        self._design, self._is_moving = monomials(offsets[:, 1:], degree), wanted is None
        scale = 1 / (tapers[:, :1] + squares[:, :1] * self._influence.sum(1, keepdim=True))
        self._pull, self._own_share = squares[:, :1] * scale, tapers[:, :1] * scale
        if wanted is None:
            self._moments = self._influence[:, None] @ self._design
            wanted = monomials(place, degree) - self._pull[..., None] * self._moments
        self._wanted = wanted.expand(len(near), -1, -1)

    def eliminated(self, ends: list[bool]) -> Fit:
        """The twin of csrc/mesh/fit_cpu.cpp."""
        design, influence, pull = self._design, self._influence, self._pull
        width, weights = design.shape[1], (pull * influence)[..., None]
        if self._is_moving:
            design = torch.cat([design - pull[..., None] * self._moments, -self._moments], 1)
            influence = torch.cat([influence, self._own_share * pull], 1)
        lines, sizes = design.shape[1], (influence[:, None] @ design.square())[:, 0]
        design, pivots, each = torch.cat([design, self._wanted], 1), [], dict[int, Tensor]()
        for t, is_end in enumerate(ends):
            own, design = design[..., 0], design[..., 1:]
            dual = influence * own[:, :lines]
            square = (dual * own[:, :lines]).sum(1, keepdim=True)
            pivots.append(square / (sizes[:, t, None] + _TINY))
            is_kept = (pivots[-1] > self._tolerance) & (t < self._count)
            dual = dual * (is_kept / square.where(is_kept, 1))
            weights = weights + dual[:, :width, None] * own[:, None, lines:]
            design = design - own[..., None] * (dual[:, None] @ design[:, :lines])
            each |= {t + 1: weights} if is_end else {}
        return self._blended(each, torch.cat(pivots, 1)) if each else _unchecked(weights, pivots)

    def solved(self, pivots: Tensor, ends: list[bool]) -> Fit:
        """By the normal equations, which lose digits but are far cheaper to differentiate."""
        design, influence, pull = self._design, self._influence[..., None], self._pull[..., None]
        numbers = torch.arange(len(ends), device=pivots.device)
        factor = _inverse_factor(
            design, influence, (pivots > self._tolerance) & (numbers < self._count)
        )

        def weights(terms: int) -> Tensor:
            right = torch.cat([self._wanted, *([self._moments] if self._is_moving else [])], 1).mT
            y = _Solve.apply(design, influence, right, factor[..., :terms])
            if not self._is_moving:
                return influence * (design @ y)
            plain, turn = (self._moments @ y).chunk(2, 2)  # for Sherman and Morrison's formula
            lift = plain / (1 - pull * turn).clamp(min=1e-12)
            return influence * (
                design @ (y[..., :1] + pull * lift * y[..., 1:]) + pull * (1 - lift)
            )

        each = {t + 1: weights(t + 1) for t, is_end in enumerate(ends) if is_end}
        return self._blended(each, pivots) if each else _unchecked(weights(len(ends)), [pivots])

    def _blended(self, each: dict[int, Tensor], pivots: Tensor) -> Fit:
        """From the weights with each checked number of terms."""
        blend, rest = pivots.new_zeros(()), torch.ones_like(pivots[:, 0])
        for terms, weights in each.items():
            total, bound = weights.sum((1, 2)), weights.abs().sum((1, 2))
            if self._is_moving:
                bound = (
                    bound + (1 - total).abs() + _LEAST_PIVOT / (pivots[:, :terms].amin(1) + _TINY)
                )
            else:
                bound = bound + 1 + total.abs()
            share = smooth_step((UNSAFE - bound) / (UNSAFE - SAFE))
            blend, rest = blend + share[:, None, None] * (weights - blend), rest * (1 - share)
        return Fit(blend, pivots, rest)


def _unchecked(weights: Tensor, pivots: list[Tensor]) -> Fit:
    return Fit(weights, torch.cat(pivots, 1), weights.new_zeros(len(weights)))


@torch.no_grad()
def _inverse_factor(design: Tensor, influence: Tensor, is_kept: Tensor) -> Tensor:
    """An upper triangular R, where R Rᵀ inverts the Gram matrix of the terms that are kept."""
    gram = design.mT @ (influence * design)
    scales = (gram.diagonal(0, 1, 2) + _TINY).rsqrt() * is_kept
    eye = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device).expand_as(gram)
    gram = gram * scales[:, None] * scales[..., None] + eye * (~is_kept[:, None] + 1e-15)
    lower, failures = torch.linalg.cholesky_ex(gram)
    inverse = torch.linalg.solve_triangular(lower, eye, upper=False).mT
    return (scales[..., None] * inverse).where(failures[:, None, None] == 0, 0)


class _Solve(torch.autograd.Function):
    """The normal equations with a known `_inverse_factor`. Its backward is itself again."""

    @staticmethod
    def forward(
        ctx: Any, design: Tensor, influence: Tensor, right: Tensor, factor: Tensor
    ) -> Tensor:
        ctx.save_for_backward(design, influence, factor, y := factor @ (factor.mT @ right))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        design, influence, factor, y = ctx.saved_tensors
        z, of_design, of_influence = _Solve.apply(design, influence, grad, factor), None, None
        if any(ctx.needs_input_grad[:2]):
            own, other = design @ y, design @ z
            of_influence = -(own * other).sum(2, keepdim=True)
            if ctx.needs_input_grad[0]:
                of_design = -influence * (own @ z.mT + other @ y.mT)
        return of_design, of_influence, z, None

"""The polynomial that passes through a point's value and is nearest to its neighbours' values.

It is fitted in coordinates in which the neighbours spread equally in all directions, so a
stretched cell is as well conditioned as a square one. On a curve or a surface those coordinates
span the tangent space. Its derivatives are then the tangential ones, and the trace of the second is
the Laplace-Beltrami operator.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

Exponents = list[tuple[int, ...]]

_NEAR = 0.4  # the squared share of a patch's least width below which influence stops growing
_NOISE = 0.02  # as a share of that term, on a typical neighbour
_MOST_CONDITION = 1e10


def multi_indices(dimension: int, degree: int) -> Exponents:
    """The exponents of all monomials up to `degree`, by increasing degree."""
    return [
        tuple([axes.count(axis) for axis in range(dimension)])
        for order in range(degree + 1)
        for axes in itertools.product(*[range(dimension)] * order)
        if list(axes) == sorted(axes)  # torch.compile cannot trace combinations_with_replacement
    ]


def monomials(x: Tensor, degree: int) -> Tensor:
    """From (..., m) to (..., terms), without the constant."""
    axes = x.unbind(-1)
    found: dict[tuple[int, ...], Tensor] = {}
    for e in multi_indices(x.shape[-1], degree)[1:]:
        axis = next(a for a, power in enumerate(e) if power)
        lower = (*e[:axis], e[axis] - 1, *e[axis + 1 :])
        found[e] = found[lower] * axes[axis] if lower in found else axes[axis]
    return torch.stack(list(found.values()), -1)


class Shape(NamedTuple):
    """What was decided for each patch. Nothing in it changes with a small move of the points."""

    frames: Tensor | None  # (patches, d, m): roughly the tangents, padded with 0; None if m is d
    is_round: Tensor  # whether its points are the nearest ones, in the plain distance
    is_full: Tensor  # whether it has all the neighbours that it can hold
    degrees: Tensor

    def of(self, rows: Tensor | slice) -> "Shape":
        frames = None if self.frames is None else self.frames[rows]
        return Shape(frames, self.is_round[rows], self.is_full[rows], self.degrees[rows])


def whitening(offsets: Tensor, frames: Tensor | None) -> Tensor:
    """The (patches, d, m) map from an offset to coordinates of unit covariance. 0 pads offsets."""
    size = offsets.detach().abs().amax((1, 2), keepdim=True).clamp(min=1e-300)
    along = offsets / size if frames is None else offsets / size @ frames
    covariance = along.mT @ along / offsets.detach().any(2).sum(1).clamp(min=1)[:, None, None]
    spread = covariance.detach().diagonal(0, 1, 2)
    inverse = _inverse_factor(covariance + torch.where(spread == 0, 1, 1e-14 * spread).diag_embed())
    inverse = inverse.mT * (spread != 0)[:, None] / size
    return inverse if frames is None else frames @ inverse


def _inverse_factor(matrices: Tensor) -> Tensor:
    """The inverse of Cholesky's factor, without a wait for a GPU. It is NaN if there is none."""
    factor, failure = torch.linalg.cholesky_ex(matrices)
    eye = torch.eye(matrices.shape[1], dtype=matrices.dtype, device=matrices.device)
    inverse = torch.linalg.solve_triangular(factor, eye.expand_as(factor), upper=False)
    return torch.where(failure[:, None, None] == 0, inverse, torch.nan)


class Fit:
    """For (patches, neighbours, d) offsets in float64, where 0 pads.

    Attributes:
        axes: (patches, d, m), from an offset to the polynomial's coordinates.
        reach: the largest squared length of a neighbour in those coordinates.
    """

    def __init__(self, offsets: Tensor, shape: Shape, degree: int) -> None:
        self.degree, frames = degree, shape.frames
        if frames is not None:
            # A first fit of the offsets themselves gives the tangents to the order of the fit.
            self._solve(offsets, _principal(offsets, frames), shape)
            frames = _orthonormal(offsets.mT @ self.weights()[..., : frames.shape[2]])
        self._solve(offsets, frames, shape)

    def _solve(self, offsets: Tensor, frames: Tensor | None, shape: Shape) -> None:
        self.axes = whitening(offsets, frames)
        local, is_used = offsets @ self.axes, offsets.detach().any(2)
        squares = local.square().sum(2)
        self.reach, self._squares = squares.amax(1), squares
        size = offsets.detach().abs().amax((1, 2), keepdim=True).clamp(min=1e-300)
        distances = (offsets / size).square().sum(2)
        squares = torch.where(shape.is_round[:, None], distances, squares)
        # Influence ends at the farthest, so it does not matter which of several such was chosen.
        margin = torch.where(shape.is_full[:, None], 1 + 2.0**-20, 2)
        squares = squares / (margin * _greatest(squares)).clamp(min=1e-300)
        # It falls with the plain distance. Otherwise the fit's error along a thin cell, divided by
        # that cell's height, would reach the slope across it.
        least = 1 / (self.axes * size).square().sum((1, 2)).clamp(min=1e-100)
        least = torch.where(shape.is_round, _greatest(distances)[:, 0] / 8 + 1e-100, least)[:, None]
        influence = is_used * (1 - squares).square() / (distances + _NEAR * least)
        influence = influence / influence.sum(1, keepdim=True).clamp(min=1e-300)

        exponents = multi_indices(local.shape[2], self.degree)[1:]
        has_axis = self.axes.detach().any(1).to(local.dtype)
        is_term = monomials(has_axis, self.degree) != 0
        is_term = is_term & torch.stack([shape.degrees >= sum(e) for e in exponents], 1)
        terms = monomials(local, self.degree) * is_term[:, None]
        self._weighted = terms * influence[..., None]
        gram = self._weighted.mT @ terms + (~is_term).to(terms.dtype).diag_embed()
        self._inverse, self._sizes = _inverse_factor(gram), gram.diagonal(0, 1, 2)

    def magnification(self) -> Tensor:
        """About the factor by which the next term of the series, and noise, grow in the fit."""
        errors = (self._squares / 2) ** (self.degree + 1) + _NOISE**2
        growth = (errors.shape[1] * (self.weights().square().sum(2) * errors).sum(1)).sqrt()
        # Rounding can let a singular matrix be factored, with weights that look harmless.
        is_regular = (self._inverse.square().sum(1) * self._sizes).amax(1) < _MOST_CONDITION
        return growth.where(is_regular & growth.isfinite(), math.inf)

    def weights(self, combinations: Tensor | None = None) -> Tensor:
        """(patches, neighbours, terms): each coefficient as a sum of the values' differences from
        the centre's. With (patches, terms, outputs), those combinations of them instead.
        """
        right = self._inverse if combinations is None else self._inverse @ combinations
        return self._weighted @ (self._inverse.mT @ right)

    def derivatives(self, wanted: Exponents) -> Tensor:
        """(patches, terms, wanted): those partial derivatives of the monomials at the centre."""
        m = self.axes.shape[2]
        exponents, columns = multi_indices(m, self.degree)[1:], []
        for e in wanted:
            axes = [axis for axis, power in enumerate(e) for _ in range(power)]
            column = dict.fromkeys(exponents, torch.zeros_like(self.reach))
            for chosen in itertools.product(*[range(m)] * len(axes)):
                term = tuple([chosen.count(k) for k in range(m)])
                factor = math.prod([math.factorial(power) for power in term])
                slopes = [self.axes[:, axis, k] for axis, k in zip(axes, chosen, strict=True)]
                column[term] = column[term] + math.prod(slopes, start=factor)
            columns.append(torch.stack(list(column.values()), 1))
        return torch.stack(columns, 2)


def _greatest(values: Tensor) -> Tensor:
    """Of each row. Those that tie up to rounding share the gradient, as on a symmetric mesh."""
    is_top = values >= values.detach().amax(1, keepdim=True) * (1 - 1e-12)
    return (values * is_top).sum(1, keepdim=True) / is_top.sum(1, keepdim=True)


def _principal(offsets: Tensor, frames: Tensor) -> Tensor:
    """The commonest directions, by power steps from the frames, so that they follow the points."""
    scaled = offsets / offsets.detach().abs().amax(2, keepdim=True).clamp(min=1e-300)
    directions = scaled * scaled.square().sum(2, keepdim=True).clamp(min=1e-100).rsqrt()
    spread = directions.mT @ directions
    for _ in range(2):
        frames = _orthonormal(spread @ (spread @ frames))
    return frames


def _orthonormal(vectors: Tensor) -> Tensor:
    """Gram-Schmidt on the columns. Those that are 0 stay so."""
    done: list[Tensor] = []
    for column in vectors.unbind(2):
        column = column / column.detach().abs().amax(1, keepdim=True).clamp(min=1e-300)
        for other in done:
            column = column - other * (other * column).sum(1, keepdim=True)
        done.append(column * column.square().sum(1, keepdim=True).clamp(min=1e-100).rsqrt())
    return torch.stack(done, 2)


def terms_at(offsets: Tensor, axes: Tensor, reach: Tensor, degree: int) -> Tensor:
    """The monomials at one offset from each centre. Beyond a patch, the nonlinear ones fade."""
    local = (offsets[..., None] * axes).sum(-2)
    terms, m = monomials(local, degree), local.shape[-1]
    beyond = (local.square().sum(-1) / reach.clamp(min=1e-100) - 1).clamp(0, 1e30)
    return torch.cat([terms[..., :m], terms[..., m:] / (1 + beyond**3)[..., None]], -1)

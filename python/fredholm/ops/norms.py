"""Norms of functions: Lp, sup, Sobolev and Hölder."""

import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from .._common.checks import check_count, check_positive, check_real, widened
from .._common.tiles import exact_distances, tiles
from ..domains import Domain, Sharded
from ..domains.collectives import joined_norms
from ..domains.domain import check_function, rescaled
from .calculus import derivatives, meets_tf32
from .dispatch.precision import without_autocast
from .fitting.polynomials import multi_indices
from .integral.sides import extreme_volume
from .lengths import fused_lebesgue


@dataclass(frozen=True)
class Sobolev:
    """The Lp norm of a function and all its partial derivatives up to order k, taken together.

    A derivative of order j counts `length`^j times. So the box's own size as the length gives the
    same balance in any unit.
    """

    k: int
    p: float = 2
    length: float = 1.0

    def __post_init__(self) -> None:
        check_count("k", self.k, least=0)
        _check_exponent("p", self.p)
        check_positive("length", self.length)


@dataclass(frozen=True)
class Holder:
    """The largest derivative up to order k, plus the largest |D u(x) - D u(y)| / |x - y|^alpha.

    D runs over the derivatives of order k, and x and y over all pairs of points. So the cost is
    quadratic, and the result bounds the continuous norm from below.
    """

    k: int
    alpha: float

    def __post_init__(self) -> None:
        check_count("k", self.k, least=0)
        if not isinstance(self.alpha, Real) or not 0 < self.alpha <= 1:
            raise ValueError(f"alpha is {self.alpha!r}, but it must lie in (0, 1].")


Norm = float | Sobolev | Holder


def norm(u: Tensor, domain: Domain, norm: Norm = 2) -> Tensor:
    """The norm of each sample, from (batch, channels, *domain.shape) to (batch,).

    `norm` is p >= 1 for (sum over channels and points of w |u|^p)^(1/p), math.inf, `Sobolev` or
    `Holder`. Derivatives are taken as in `fh.gradient`.

    >>> grid = fh.Grid(9, rule="trapezoid")
    >>> fh.norm(grid.points.T[None] ** 2, grid, fh.Holder(1, 1.0))
    tensor([4.0000], dtype=torch.float64)
    """
    check_function(u, domain, sharded=True)
    return _of_any(u, domain, norm)


def _of_any(u: Tensor, domain: Domain, norm: Norm) -> Tensor:
    if isinstance(domain, Sharded):
        p = sharded_exponent(norm)
        return joined_norms(_norm(widened(u), domain.local, p), p, domain.group).to(u.dtype)
    return _norm(u, domain, norm)


def relative_error(found: Tensor, expected: Tensor, domain: Domain, norm: Norm = 2) -> Tensor:
    """The norm of found - expected over that of expected, as (batch,). It is 0 where both are 0.

    >>> ones = torch.ones(1, 1, 4)
    >>> fh.relative_error(3 * ones, 2 * ones, fh.Grid(4, rule="left"))
    tensor([0.5000])
    """
    check_function(found, domain, "found", sharded=True)
    check_real("expected", expected)
    if found.shape != expected.shape or found.device != expected.device:
        raise ValueError(
            f"expected is {tuple(expected.shape)} on {expected.device}, but found is "
            f"{tuple(found.shape)} on {found.device}. Make them alike."
        )
    found, expected = widened(found), widened(expected)
    miss, size = (_of_any(u, domain, norm) for u in (found - expected, expected))
    return miss / size.where((size != 0) | (miss != 0), 1)


def norm_terms(u: Tensor, domain: Domain, norm: Norm) -> Tensor:
    """u and the derivatives that the norm counts, as (batch, channels, terms, n)."""
    terms = derivatives(u, domain, order_and_exponent(norm)[0])
    if not isinstance(norm, Sobolev) or norm.length == 1:
        return terms
    orders = map(sum, multi_indices(domain._dimension, norm.k))
    return torch.stack(
        [t * norm.length**j for t, j in zip(terms.unbind(2), orders, strict=True)], 2
    )


def sharded_exponent(norm: Norm) -> float:
    k, p = order_and_exponent(norm)
    if k > 0 or isinstance(norm, Holder):
        raise ValueError(
            f"norm is {norm}, which compares neighbouring points, but the domain is sharded. Use "
            "an Lp norm, or gather the points."
        )
    return p


def _norm(u: Tensor, domain: Domain, norm: Norm) -> Tensor:
    k, p = order_and_exponent(norm)
    if u.numel() == 0:
        return u.flatten(1).sum(1)
    with without_autocast(u.device):
        weights, root = domain._scaled_measure(u, p)
        # On a card, TF32 could round the products that differentiate. On a scaled domain, the
        # derivatives may leave the range of a precision in which their norm still fits.
        is_precise = k > 0 and (
            extreme_volume(domain, widened(u)) is not None or meets_tf32(u, domain)
        )
        terms = norm_terms(u.double() if is_precise else widened(u), domain, norm)
        sums = fused_lebesgue(terms.flatten(1, 2), weights.flatten(2), p)
        result = rescaled(sums[:, None], root)[:, 0]
        if isinstance(norm, Holder):
            result = result + _seminorm(highest_terms(terms, domain, k), domain, norm.alpha)
    return result.to(u.dtype)


def order_and_exponent(norm: Norm) -> tuple[int, float]:
    if isinstance(norm, Sobolev | Holder):
        return norm.k, norm.p if isinstance(norm, Sobolev) else math.inf
    _check_exponent("norm", norm, ", fh.Sobolev(k) or fh.Holder(k, alpha)")
    return 0, norm


def highest_terms(terms: Tensor, domain: Domain, order: int) -> Tensor:
    """Those of order exactly `order`, as (batch, rows, n)."""
    return terms[:, :, -math.comb(domain._dimension + order - 1, order) :].flatten(1, 2)


def _check_exponent(name: str, p: float, others: str = "") -> None:
    if not isinstance(p, int | float | Real) or isinstance(p, bool) or not p >= 1:
        raise ValueError(f"{name} is {p!r}, but it must be a number from 1 to math.inf{others}.")


def quotient_factors(domain: Domain, piece: slice, alpha: float, like: Tensor) -> Tensor:
    """|x - y|^-alpha for x in the piece, as (meshes, piece, n). It is 0 for what is no pair."""
    points = domain._precise_points(like.device).detach()
    distances = exact_distances(points[:, piece], points)
    counted = distances > 0
    if (present := domain._presence()) is not None:
        counted = counted & present[:, piece, None] & present[:, None]
    return torch.where(counted, distances**-alpha, 0).to(like.dtype)


def quotient(rise: Tensor, offset: Tensor, alpha: float) -> Tensor:
    """rise / |offset|^alpha, and 0 for the offset 0."""
    squared = offset.square().sum(-1)
    factor = torch.where(squared == 0, 1, squared) ** (-alpha / 2)
    return torch.where(squared == 0, 0, rise * factor.to(rise.dtype))


def _seminorm(values: Tensor, domain: Domain, alpha: float) -> Tensor:
    """Finds the steepest pair tile by tile, then differentiates through that pair alone."""
    batch, rows, count = values.shape
    v = values.detach()
    steepest, partners = [], []
    for piece in tiles(count, batch * rows * count):
        factors = quotient_factors(domain, piece, alpha, v)
        best = ((v[..., piece, None] - v[..., None, :]).abs().amax(1) * factors).max(2)
        steepest.append(best.values)
        partners.append(best.indices)
    slope, first = torch.cat(steepest, 1).max(1)
    second = torch.cat(partners, 1).gather(1, first[:, None])[:, 0]
    sample = torch.arange(batch, device=v.device)
    points = domain._precise_points(v.device).expand(batch, -1, -1)
    rise = (values[sample, :, first] - values[sample, :, second]).abs().amax(1)
    offset = points[sample, first] - points[sample, second]
    return torch.where(slope == 0, 0, quotient(rise, offset, alpha))

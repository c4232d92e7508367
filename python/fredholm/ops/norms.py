"""Norms of functions: Lp, sup, Sobolev and Hölder."""

import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from ..domains import Domain, Points
from ..domains.checks import check_count, widened
from ..domains.derivatives import derivatives
from ..domains.domain import check_function
from ..domains.interpolation import precise_points
from ..domains.tiles import exact_distances, tiles


@dataclass(frozen=True)
class Sobolev:
    """The Lp norm of a function and all its partial derivatives up to order k, taken together."""

    k: int
    p: float = 2

    def __post_init__(self) -> None:
        check_count("k", self.k, least=0)
        _check_exponent("p", self.p)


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


def norm(u: Tensor, domain: Domain, norm: float | Sobolev | Holder = 2) -> Tensor:
    """The norm of each sample, from (batch, channels, *domain.shape) to (batch,).

    `norm` is p >= 1 for (sum over channels and points of w |u|^p)^(1/p), math.inf, `Sobolev` or
    `Holder`. Derivatives are spectral on left, Gauss and Clenshaw-Curtis grids, fourth-order
    differences on the other grids, and local polynomial fits on `Points`.

    >>> grid = fh.Grid(9, rule="trapezoid")
    >>> fh.norm(grid.points.T[None] ** 2, grid, fh.Holder(1, 1.0))
    tensor([4.0000], dtype=torch.float64)
    """
    check_function(u, domain)
    if not isinstance(norm, Sobolev | Holder):
        _check_exponent("norm", norm, ", fh.Sobolev(k) or fh.Holder(k, alpha)")
        k, p = 0, norm
    else:
        k, p = norm.k, norm.p if isinstance(norm, Sobolev) else math.inf
    if u.numel() == 0:
        return u.flatten(1).sum(1)
    with torch.autocast(u.device.type, enabled=False):
        terms = derivatives(widened(domain._masked(u)), domain, k)
        if k > 0:
            terms = domain._masked(terms.flatten(1, 2)).view_as(terms)
        result = _lebesgue(terms.flatten(1, 2), domain._measure(u).flatten(2), p)
        if isinstance(norm, Holder):
            highest = math.comb(domain._dimension + k - 1, k)
            result = result + _seminorm(terms[:, :, -highest:].flatten(1, 2), domain, norm.alpha)
    return result.to(u.dtype)


def _check_exponent(name: str, p: float, others: str = "") -> None:
    if not isinstance(p, int | float | Real) or isinstance(p, bool) or not p >= 1:
        raise ValueError(f"{name} is {p!r}, but it must be a number from 1 to math.inf{others}.")


def _lebesgue(values: Tensor, weights: Tensor, p: float) -> Tensor:
    largest = values.abs().amax((1, 2))
    if p == math.inf:
        return largest
    # Scaled so that powers neither overflow nor vanish. The norm of 0 has the gradient 0.
    scale = torch.where(largest.isfinite() & (largest > 0), largest, 1).detach()
    scaled = values / scale[:, None, None]
    total = ((scaled.square() if p == 2 else scaled.abs() ** p).sum(1) * weights[:, 0]).sum(1)
    return torch.where(total == 0, 0, scale * torch.where(total == 0, 1, total) ** (1 / p))


def _seminorm(values: Tensor, domain: Domain, alpha: float) -> Tensor:
    """Finds the steepest pair tile by tile, then differentiates through that pair alone."""
    batch, rows, count = values.shape
    points = precise_points(domain, values.device)
    present = (
        domain._present()
        if isinstance(domain, Points)
        else torch.ones_like(points[..., 0], dtype=torch.bool)
    )
    x, v = points.detach(), values.detach()
    steepest, partners = [], []
    for piece in tiles(count, batch * rows * count):
        distances = exact_distances(x[:, piece], x)
        counted = (distances > 0) & present[:, piece, None] & present[:, None]
        factors = torch.where(counted, distances**-alpha, 0).to(v.dtype)
        best = ((v[..., piece, None] - v[..., None, :]).abs().amax(1) * factors).max(2)
        steepest.append(best.values)
        partners.append(best.indices)
    slope, first = torch.cat(steepest, 1).max(1)
    second = torch.cat(partners, 1).gather(1, first[:, None])[:, 0]
    sample = torch.arange(batch, device=v.device)
    points = points.expand(batch, -1, -1)
    squared = (points[sample, first] - points[sample, second]).square().sum(1)
    rise = (values[sample, :, first] - values[sample, :, second]).abs().amax(1)
    flat = (slope == 0) | (squared == 0)
    return torch.where(flat, 0, rise * (torch.where(flat, 1, squared) ** (-alpha / 2)).to(v.dtype))

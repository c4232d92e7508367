"""Gradients, divergences and Laplacians of sampled functions."""

import torch
from torch import Tensor

from .._common.checks import check_real, widened
from ..domains import Domain
from ..domains.domain import Sums, check_domain, check_function
from ..domains.fitting.polynomials import Exponents, multi_indices
from .dispatch.torch_state import outside_graph
from .stencil import stencil


def gradient(u: Tensor, domain: Domain) -> Tensor:
    """From (batch, channels, *domain.shape) to (batch, channels, d, *domain.shape).

    It is spectral on a `Sphere` and on left, Gauss and Clenshaw-Curtis grids, of fourth order on
    the other grids, and of second order on `Points`. On a curve or a surface it is tangential. It
    is 0 at absent points.

    >>> grid = fh.Grid(3, rule="trapezoid")
    >>> fh.gradient((grid.points.T[None] + 1) ** 2, grid)
    tensor([[[[2., 3., 4.]]]], dtype=torch.float64)
    """
    check_function(u, domain, sharded=True)
    return _as_function(u, domain, [[e] for e in _along_axes(domain, 1)])


def divergence(v: Tensor, domain: Domain) -> Tensor:
    """From (batch, channels, d, *domain.shape) to (batch, channels, *domain.shape).

    It is the trace of `fh.gradient` of the components.

    >>> grid = fh.Grid((2, 2), rule="gauss")
    >>> fh.divergence(grid.points.T.reshape(1, 1, 2, 2, 2), grid).flatten().float()
    tensor([2., 2., 2., 2.])
    """
    check_real("v", v)
    check_domain("domain", domain, sharded=True)
    d = domain._dimension
    if tuple(v.shape[2:]) != (d, *domain.shape):
        raise ValueError(
            f"v has shape {tuple(v.shape)}, but a vector field on this domain is (batch, channels, "
            f"{', '.join(map(str, (d, *domain.shape)))}). For one field, pass v[:, None]."
        )
    check_function(v[:, :, 0], domain, "v", sharded=True)
    wide, slopes = widened(v), [[e] for e in _along_axes(domain, 1)]
    if domain._rules:  # where each derivative takes a pass of its own
        terms = [_as_function(wide[:, :, k], domain, [e])[:, :, 0] for k, e in enumerate(slopes)]
        return sum(terms[1:], terms[0]).to(v.dtype)
    every = _as_function(wide.flatten(1, 2), domain, slopes).unflatten(1, v.shape[1:3])
    return every.diagonal(0, 2, 3).sum(-1).to(v.dtype)


def laplacian(u: Tensor, domain: Domain) -> Tensor:
    """The sum of the second derivatives along all axes, shaped like u.

    It has the order of `fh.gradient`. On a curve or a surface it is the Laplace-Beltrami operator.

    >>> points = torch.rand(50, 2, dtype=torch.float64)
    >>> u = points.square().sum(1)[None, None]
    >>> fh.laplacian(u, fh.Points(points, torch.ones(50)))[0, 0, :3].float()
    tensor([4., 4., 4.])
    """
    check_function(u, domain, sharded=True)
    return _as_function(u, domain, [_along_axes(domain, 2)])[:, :, 0]


def derivatives(u: Tensor, domain: Domain, order: int) -> Tensor:
    """All up to `order`, as (batch, channels, terms, n) in the order of `multi_indices`."""
    sums = [[e] for e in multi_indices(domain._dimension, order)[1:]]
    own = domain._masked(u).flatten(2)[:, :, None]
    return torch.cat([own, _sums(u, domain, sums)], 2) if sums else own


def _along_axes(domain: Domain, order: int) -> Exponents:
    axes = range(domain._dimension)
    return [tuple([order * (k == axis) for k in axes]) for axis in axes]


def _as_function(u: Tensor, domain: Domain, sums: Sums) -> Tensor:
    if u.numel() == 0:
        return u[:, :, None].expand(*u.shape[:2], len(sums), *domain.shape).clone()
    # On a card, TF32 could round the products with a grid's matrices.
    is_precise = u.is_cuda and not domain._is_fitted
    with torch.autocast(u.device.type, enabled=False):
        out = _sums(u.double() if is_precise else widened(u), domain, sums)
    return out.to(u.dtype).contiguous().unflatten(3, domain.shape)


def _sums(u: Tensor, domain: Domain, sums: Sums) -> Tensor:
    """Those sums of partial derivatives, as (batch, channels, sums, n)."""
    run = outside_graph(domain._differentiated) if domain._is_fitted else domain._differentiated
    return run(u, sums, stencil)

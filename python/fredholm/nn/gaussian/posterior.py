"""A Gaussian process that has seen data."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.checks import check_count
from ...domains import Domain
from ...domains.domain import check_query
from ...ops.dispatch.precision import without_autocast
from ...solvers.gaussian.covariance import Covariance, NotDefinite
from ...solvers.gaussian.observations import Observations, prior_samples, system_of
from ...solvers.setting import eager
from .meshes import meshes_of


class Prior(NamedTuple):
    covariance: Covariance
    mean: Tensor  # (1 or channels, 1)
    scale: Tensor
    tol: float

    def standard(self, u: Tensor) -> Tensor:
        """From (samples, channels, n) to columns."""
        return ((u - self.mean) / self.scale).flatten(0, 1)


class _Given:
    """The data of one mesh."""

    def __init__(self, prior: Prior, data: Observations) -> None:
        self.covariance, self.data, self._tol = prior.covariance, data, prior.tol
        self._system = system_of(prior.covariance, data.x, data.noises, prior.tol)
        self._tracks = torch.is_grad_enabled()

    def mean(self, x: Tensor) -> Tensor:
        return self._summed(self._weights, x)

    def variance(self, x: Tensor) -> Tensor:
        prior = self.covariance.variances(x)
        found = self._system.variances(x) if len(self.data.x) else prior
        if not (found >= -1e-4 * prior).all():
            raise NotDefinite("a variance is negative")
        return found.clamp(min=0).expand(len(self.data.values), -1)

    def deviations(self, count: int, x: Tensor) -> Tensor:
        """From the mean: a sample of the prior, less the mean that its own noisy values give."""
        (y, _, noises, *_), columns = self.data, count * len(self.data.values)
        both = prior_samples(self.covariance, torch.cat([y, x]), columns, noises)
        seen = both[:, : len(y)] + noises.sqrt() * torch.randn_like(both[:, : len(y)])
        return both[:, len(y) :] - self._summed(self._system.solve(seen, is_rough=True), x)

    @functools.cached_property
    def _weights(self) -> Tensor:
        with torch.set_grad_enabled(self._tracks):
            return self._system.solve(self.data.values)

    def _summed(self, weights: Tensor, x: Tensor) -> Tensor:
        return self.covariance.product(x, self.data.x, self._system.tolerance)(weights)


class Posterior:
    """What `GaussianProcess.posterior` gives. It keeps the data and the parameters as they were.

    Its methods take a query, by default the data's domain. They describe the function without the
    noise, also at points of the weight 0, which are the gaps. Coordinates that are NaN give 0.
    """

    def __init__(
        self, prior: Prior, data: list[Observations], like: Tensor, domain: Domain
    ) -> None:
        self._prior, self._given = prior, [_Given(prior, own) for own in data]
        self._like, self._domain = like.new_empty(*like.shape[:2], 0), domain

    @eager
    def mean(self, query: Domain | None = None) -> Tensor:
        """(batch, channels, *query.shape)"""
        prior = self._prior
        return self._on(query, _Given.mean, lambda t: prior.mean + prior.scale * t)

    @eager
    def variance(self, query: Domain | None = None) -> Tensor:
        """(batch, channels, *query.shape). Add (scale noise)² to predict new data."""
        return self._on(query, _Given.variance, lambda t: self._prior.scale.square() * t)

    @eager
    @torch.no_grad()
    def sample(self, count: int, query: Domain | None = None) -> Tensor:
        """(count * batch, channels, *query.shape), where the batch counts fastest."""
        count, prior = check_count("count", count), self._prior

        def drawn(given: _Given, x: Tensor) -> Tensor:
            return given.mean(x) + given.deviations(count, x).unflatten(0, (count, -1))

        return self._on(query, drawn, lambda t: prior.mean + prior.scale * t).flatten(0, 1)

    def _on(
        self,
        query: Domain | None,
        compute: Callable[[_Given, Tensor], Tensor],
        restore: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """`compute` gives (..., columns, points)."""
        like, query, parts = self._like, self._domain if query is None else query, []
        check_query(like, self._domain, query)
        for k, mesh in enumerate(meshes_of(query, like.device, len(self._given), is_query=True)):
            with without_autocast(like.device):
                own = compute(self._given[k % len(self._given)], mesh.x)
            own = own.unflatten(-2, (own.shape[-2] // max(1, like.shape[1]), like.shape[1]))
            own = own[..., mesh.rows, :, :] if len(self._given) == 1 else own
            parts.append(mesh.spread(restore(own), query))
        return torch.cat(parts, -2 - len(query.shape)).to(like.dtype)

"""`GaussianProcess`: its arguments, its density and its samples."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._common.arrays import real_tensor
from ..._common.checks import check_count, check_flag, holds
from ..._common.module import Module
from ...domains import Domain
from ...domains.domain import check_domain, check_one_mesh
from ...kernels.kernel import Kernel, check_kernel
from ...ops.dispatch.precision import without_autocast
from ...ops.frozen import frozen, frozen_domain
from ...ops.integral.matrices import implied
from ...ops.modules import doubled
from ...solvers.gaussian.covariance import Covariance, NotDefinite, may_be_covariance
from ...solvers.gaussian.observations import (
    Observations,
    floored,
    log_density,
    merged,
    prior_samples,
)
from ...solvers.options import checked_tolerance
from ...solvers.setting import eager
from .estimation import estimated
from .meshes import checked_values, meshes_of, noise_variances
from .posterior import Posterior, Prior

Numbers = float | Tensor | np.ndarray

_TOL = 1e-4


class GaussianProcess(Module):
    """Data are mean + scale (f + noise e), where f has the covariance `kernel` and e is standard.

    The samples and channels of a batch are independent. Quadrature weights play no part, except
    that absent points are absent. Up to 6,000 points its results are exact. Beyond, time and memory
    are about linear for kernels of x - y in up to three dimensions.

    Args:
        kernel: positive definite, with one number for each pair.
        noise: a standard deviation: one number, or one for each point.
        mean, scale: one number, or one for each channel.
        tol: the relative error of a posterior mean from many points, by default 1e-4.

    Each may be a tensor or a parameter, and is kept as an attribute.

    >>> grid = fh.Grid(2, rule="trapezoid")
    >>> process = fh.nn.GaussianProcess(fh.kernels.Gaussian(0.1), noise=1.0)
    >>> posterior = process.posterior(torch.tensor([[[2.0, 4.0]]]), grid)
    >>> posterior.mean(), posterior.variance(fh.Grid(3, rule="trapezoid"))
    (tensor([[[1., 2.]]]), tensor([[[0.5000, 1.0000, 0.5000]]]))
    """

    noise: float | Tensor
    mean: float | Tensor
    scale: float | Tensor

    def __init__(
        self,
        kernel: Kernel,
        noise: Numbers,
        mean: Numbers = 0.0,
        *,
        scale: Numbers = 1.0,
        tol: float | None = None,
    ) -> None:
        super().__init__()
        self.kernel, self.tol = _checked_kernel(kernel), checked_tolerance(tol)
        for name, given in (("noise", noise), ("mean", mean), ("scale", scale)):
            value = _checked_numbers(name, given)
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        """A number may replace a fitted tensor."""
        is_plain = isinstance(value, int | float | np.ndarray)
        if is_plain and name in dict(self.named_buffers(recurse=False)):
            value = _tensor(_checked_numbers(name, value))
        super().__setattr__(name, value)

    @classmethod
    @eager
    def from_data(
        cls,
        u: Tensor,
        domain: Domain,
        kernel: Kernel | None = None,
        *,
        noise: Numbers | None = None,
        tol: float | None = None,
        progress: bool = True,
    ) -> "GaussianProcess":
        """The process under which the data are about the most likely.

        Above 600 points the likelihood is Vecchia's approximation, and a weak prior holds the
        parameters that the data leave open.

        Args:
            kernel: a copy of it is fitted: its parameters, its lengthscales and a factor for each
                term. A parameter that needs no gradient stays fixed. The default is the sum of
                `Matern` kernels with nu = 1.5 and 0.5, each with a lengthscale for each axis.
            noise: if it is known.
            progress: show a bar, once the fit has taken a second.
        """
        check_flag("progress", progress)
        tol, values = checked_tolerance(tol), checked_values(u, domain)
        kernel = kernel if kernel is None else _checked_kernel(kernel)
        noise = noise if noise is None else _checked_numbers("noise", noise)
        variances = None if noise is None else noise_variances(_tensor(noise), u, domain)
        found = estimated(values, domain, kernel, variances, progress=progress)
        noise = found.noise if noise is None else noise
        return cls(found.kernel, noise, found.mean, scale=found.scale, tol=tol)

    def log_prob(self, u: Tensor, domain: Domain) -> Tensor:
        """The logarithm of each sample's density, (batch,), with gradients. A call is the same."""
        return self(u, domain)

    @eager
    def forward(self, u: Tensor, domain: Domain) -> Tensor:
        with without_autocast(checked_values(u, domain).device):
            prior, meshes = self._observed(self.kernel, u, domain)
            parts = []
            for data, count in meshes:
                own = log_density(prior.covariance, data, count, prior.tol)
                own = own.view(len(u) // len(meshes), u.shape[1]) - count * prior.scale.log().T
                parts.append(own.sum(1))
        return torch.cat(parts).to(torch.promote_types(u.dtype, torch.float32))

    @eager
    def posterior(self, u: Tensor, domain: Domain) -> Posterior:
        """Given the noisy values u. It has `mean`, `variance` and `sample`."""
        with without_autocast(checked_values(u, domain).device):
            prior, meshes = self._observed(frozen(self.kernel), u, domain)
        return Posterior(prior, [data for data, _ in meshes], u, frozen_domain(domain))

    @eager
    @torch.no_grad()
    def sample(self, count: int, domain: Domain) -> Tensor:
        """Of the prior without the noise, as (count, channels, *domain.shape)."""
        check_domain("domain", domain)
        check_one_mesh("the samples", domain)
        count, like = check_count("count", count), implied(self.kernel, domain, domain)
        channels = max(_tensor(own).numel() for own in (self.mean, self.scale))
        (mesh,), prior = meshes_of(domain, like.device), self._prior(self.kernel, channels, like)
        prior.covariance.check(mesh.x)
        with without_autocast(like.device):
            f = prior_samples(prior.covariance, mesh.x, count * channels)
        dtype = torch.get_default_dtype() if domain._is_fixed else domain.points.dtype
        f = prior.mean + prior.scale * f.view(count, channels, len(mesh.x))
        return mesh.spread(f, domain).to(dtype)

    def extra_repr(self) -> str:
        own = {name: _tensor(getattr(self, name)) for name in ("noise", "mean", "scale")}
        return ", ".join(f"{k}={t.tolist() if t.numel() < 9 else '...'}" for k, t in own.items())

    def _meaning(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("noise", "mean", "scale")}
        return {name: "a tensor" if isinstance(t, Tensor) else t for name, t in own.items()}

    def _prior(self, kernel: Kernel, channels: int, like: Tensor) -> Prior:
        own = []
        for name in ("mean", "scale"):
            value = _tensor(_checked_numbers(name, getattr(self, name)))
            if value.numel() not in (1, channels):
                raise ValueError(
                    f"{name} has shape {tuple(value.shape)}, but there are {channels} channels. "
                    "Give one number, or one for each. Subtract a trend from u yourself."
                )
            own.append(value.reshape(-1, 1).to(like.device, torch.float64, copy=True))
        return Prior(Covariance(doubled(kernel)), own[0], own[1], self.tol or _TOL)

    def _observed(
        self, kernel: Kernel, u: Tensor, domain: Domain
    ) -> tuple[Prior, list[tuple[Observations, int]]]:
        """Also counts each mesh's points."""
        prior, found = self._prior(kernel, u.shape[1], u), list[tuple[Observations, int]]()
        variances = noise_variances(_tensor(self.noise), u, domain)
        for mesh in meshes_of(domain, u.device, len(variances)):
            if not found:
                prior.covariance.check(mesh.x)
            noises = floored(mesh.taken(variances)[0], prior.covariance.variances(mesh.x))
            values = prior.standard(mesh.taken(u.flatten(2)))
            found.append((merged(mesh.x, values, noises), len(mesh.x)))
        return prior, found


def _tensor(value: float | Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def _checked_kernel(kernel: Kernel) -> Kernel:
    check_kernel(kernel)
    if not may_be_covariance(kernel._describe()):
        raise NotDefinite(f"this {type(kernel).__name__} is no finite function of x and y alone")
    return kernel


def _checked_numbers(name: str, value: Any) -> float | Tensor:
    """The noise of an absent point may be anything, so a noise for each is checked later."""
    if isinstance(value, int | float | np.number) and not isinstance(value, bool):
        value = float(value)
    else:
        value = real_tensor(name, value)
    least = {"noise": 0, "mean": -math.inf, "scale": math.ulp(0)}[name]
    own = _tensor(value).detach()
    if (name != "noise" or own.numel() == 1) and holds((own >= least) & own.isfinite()) is False:
        rule = {"noise": " and at least 0", "mean": "", "scale": " and above 0"}[name]
        raise ValueError(f"{name} is {own.tolist()}, but it must be finite{rule}.")
    return value

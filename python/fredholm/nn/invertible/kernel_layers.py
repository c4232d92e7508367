"""Bijective layers u + K(u) with a kernel integral, inverted by `fh.solve`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import check_count, check_positive, check_real, widened
from ..._common.module import kind_of
from ..._common.user_code import current
from ...domains import Domain
from ...kernels.algebra import Scaled
from ...kernels.kernel import Kernel, check_kernel
from ...ops import kernel_integral
from ...solvers import ConvergenceError, logdet, solve
from ...solvers.determinant import check_method
from ..certificates.certificate import Certificate, proved, times
from ..certificates.lipschitz import check_bounded, kernel_bound, steepest, volterra_bounds
from ..certificates.networks import Unbounded
from .activations import Activation
from .base import Invertible, Pushed
from .bounded import spread_for
from .pointwise import Pointwise


class _KernelLayer(Invertible):
    """activation(W (u + gain K(u)) + b). Without `channels` there is no W, b or activation."""

    _causal: bool | str
    logdet_method = "auto"

    def __init__(
        self,
        kernel: Kernel,
        channels: int | None,
        radius: float | None,
        activation: str,
        negative_slope: float,
        max_condition: float,
    ) -> None:
        super().__init__()
        self.kernel = kernel
        self.radius = None if radius is None else check_positive("radius", radius)
        self.gain = nn.Parameter(torch.ones(1))
        sigma = Activation.checked(activation, negative_slope)
        self.pointwise: Pointwise | None = None
        self._max_condition = (
            None if channels is None else check_positive("max_condition", max_condition)
        )
        if channels is not None:
            channels = self.in_channels = self.out_channels = check_count("channels", channels)
            spread = spread_for(max_condition, sigma.condition, 1)
            self.pointwise = Pointwise(channels, spread, sigma, weight=True, bias=True)
        elif activation != "identity":
            raise ValueError(f"activation is {activation!r}, which needs channels. Pass them.")

    def _meaning(self) -> dict[str, Any]:
        return {"layer": kind_of(self), "radius": self.radius, "max_condition": self._max_condition}

    def _gain(self, domain: Domain, like: Tensor) -> Tensor:
        return widened(current(self, "gain"))

    def _push(self, u: Tensor, domain: Domain, with_log: bool) -> Pushed:
        gain, causal, radius = self._gain(domain, u), self._causal, self.radius
        term = kernel_integral(self.kernel, u, domain, causal=causal, radius=radius)
        check_real("the kernel's integral", term)
        if term.shape != u.shape:
            raise ValueError(
                f"kernel maps {u.shape[1]} channels to {term.shape[1]}, but a bijective layer "
                "needs as many as it takes. Change the kernel's output."
            )
        v = u + gain.view(-1, *[1] * (u.dim() - 1)) * term
        log = u.new_zeros(1) if with_log else None
        if self.pointwise is not None:
            v, log = self.pointwise.push(v, domain, with_log)
        if log is not None and not causal:
            kernel = Scaled(self.kernel, -gain)
            log = log + logdet(kernel, domain, u, radius=radius, method=self.logdet_method)
        return v, log

    def _pull(self, v: Tensor, domain: Domain) -> Tensor:
        f = v if self.pointwise is None else self.pointwise.pull(v, domain)
        kernel = Scaled(self.kernel, -self._gain(domain, v))
        # Errors add up along a chain, so it aims near rounding, and settles for less if it must.
        tol = 1e-14 if v.dtype == torch.float64 else 5e-7
        try:
            return solve(kernel, f, domain, causal=self._causal, radius=self.radius, tol=tol).value
        except ConvergenceError:
            tol *= 100
        return solve(kernel, f, domain, causal=self._causal, radius=self.radius, tol=tol).value

    def _certificate(
        self, lower: float, upper: float, reason: str, domain: Domain, like: Tensor
    ) -> Certificate:
        low, high = (1, 1) if self.pointwise is None else self.pointwise.bounds(domain, like)
        return proved("bijective", lower * low, upper * high, reason, like)


class Contractive(_KernelLayer):
    """activation(W (u + g K(u)) + b), where a proved bound keeps Lip(g K) <= `contraction`.

    g is a trained gain. It starts at 1 if the kernel's bound on the given domain allows that, and
    else as large as it may be.

    Args:
        kernel: radial; `Linear`; an `MLP` of Linear layers and the usual activations that is linear
            in u or gives the integrand; `Ridge` in u_y; or `Hammerstein` with such a g.
        channels: without them there is no W, b or activation.
        lipschitz: for another formula G, your own bound on the sum of its slopes in u(x) and u(y).
            The guarantees then rest on it.
        radius: as in `fh.kernel_integral`.
        activation, negative_slope, max_condition: as in `BijectiveFiniteRank`, for all but u + g K.
        logdet_method: the `method` of `fh.logdet`, for `log_jacobian`.

    >>> layer = fh.nn.Contractive(fh.kernels.Linear(lambda x, y: 0.5))
    >>> layer.inverse(torch.full((1, 1, 2), 3.0), fh.Grid(2, rule="gauss")).detach()
    tensor([[[2., 2.]]])
    """

    _causal = False

    def __init__(
        self,
        kernel: Kernel,
        channels: int | None = None,
        *,
        contraction: float = 0.9,
        lipschitz: float | None = None,
        radius: float | None = None,
        activation: str = "identity",
        negative_slope: float = 0.5,
        max_condition: float = 10.0,
        logdet_method: str = "auto",
    ) -> None:
        check_kernel(kernel)
        check_method("logdet_method", logdet_method)
        if check_positive("contraction", contraction) >= 1:
            raise ValueError(f"contraction is {contraction}, but it must be below 1.")
        try:
            check_bounded(kernel, claimed=lipschitz is not None)
        except Unbounded as reason:
            raise _no_bound(kernel, reason) from None
        super().__init__(kernel, channels, radius, activation, negative_slope, max_condition)
        self.contraction, self.logdet_method = float(contraction), logdet_method
        self.lipschitz = None if lipschitz is None else check_positive("lipschitz", lipschitz)

    def _meaning(self) -> dict[str, Any]:
        return super()._meaning() | {"contraction": self.contraction, "lipschitz": self.lipschitz}

    @property
    def _condition(self) -> float:
        return (self._max_condition or 1) * (1 + self.contraction) / (1 - self.contraction)

    def _bound(self, domain: Domain, like: Tensor) -> Tensor:
        if self.lipschitz is not None:
            return self.lipschitz * domain._measure(like).flatten(1).sum(1)
        try:
            return kernel_bound(self.kernel, domain, like, self.radius)
        except Unbounded as reason:  # the kernel has got a hook or an adapter since
            raise _no_bound(self.kernel, reason) from None

    def _gain(self, domain: Domain, like: Tensor) -> Tensor:
        gain = widened(current(self, "gain"))
        share = self._bound(domain, like) / self.contraction
        # The rate over `contraction`. Past ±1 it folds back, since a clip would stop its gradient.
        rate = gain * share.clamp(max=1)
        phase, inside = (rate + 1) % 4, rate.abs() <= 1
        folded = torch.where(phase <= 2, phase - 1, 3 - phase) / share.where(~inside, 1)
        return torch.where(inside, gain / share.clamp(min=1), folded)

    def _certify(self, domain: Domain, like: Tensor) -> Certificate:
        rate = float((self._gain(domain, like).abs() * self._bound(domain, like)).max())
        rate *= 1 + 64 * torch.finfo(like.dtype).eps
        source = "" if self.lipschitz is None else ", if the given lipschitz holds"
        reason = f"a contraction at the rate {rate:.3g}{source}"
        return self._certificate(max(0, 1 - rate), 1 + rate, reason, domain, like)


def _no_bound(kernel: Kernel, reason: Unbounded) -> ValueError:
    return ValueError(
        f"kernel is this {type(kernel).__name__}, which has no Lipschitz bound: {reason} Choose "
        "another kernel, without hooks or adapters, or use Volterra or InverseAtlas."
    )


class Volterra(_KernelLayer):
    """activation(W (u + g K(u)) + b), where K sums over y < x and g is a trained gain.

    The Jacobian of u + g K(u) is triangular with a unit diagonal, so it is invertible however large
    the kernel is. Its inverse can magnify errors exponentially in that size.

    Args:
        kernel: any that reads u only at y. With u(x), two inputs can have the same image.
        channels, radius, activation, negative_slope, max_condition: as in `Contractive`.

    >>> layer = fh.nn.Volterra(fh.kernels.Linear(lambda x, y: -4))
    >>> layer.inverse(torch.ones(1, 1, 4), fh.Grid(4, rule="left")).detach()
    tensor([[[1., 2., 4., 8.]]])
    """

    _causal = "strict"

    def __init__(
        self,
        kernel: Kernel,
        channels: int | None = None,
        *,
        radius: float | None = None,
        activation: str = "identity",
        negative_slope: float = 0.5,
        max_condition: float = 10.0,
    ) -> None:
        check_kernel(kernel)
        if "u_x" in kernel._inputs:
            raise ValueError(
                f"kernel is this {type(kernel).__name__}, which reads u(x). Then causality does "
                "not make the layer injective. Use a kernel of x, y and u(y)."
            )
        if kernel._describe().is_singular:
            raise ValueError(
                "kernel has an Abel factor, whose weight at y = x can make a step singular. Use a "
                "smooth kernel, or fh.solve."
            )
        super().__init__(kernel, channels, radius, activation, negative_slope, max_condition)

    def _certify(self, domain: Domain, like: Tensor) -> Certificate:
        try:
            slope = steepest(self.kernel, domain, like)
        except Unbounded:
            slope = math.inf
        volume = float(domain._measure(like).flatten(1).sum(1).max())
        lower, upper = volterra_bounds(times(abs(float(self._gain(domain, like))), slope, volume))
        return self._certificate(lower, upper, "causality", domain, like)

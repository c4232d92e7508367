"""What all invertible layers have in common."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._common.checks import check_parameter, check_real, checked_finite, holds, widened
from ..._common.module import Module
from ..._common.user_code import is_exactly, overrides
from ...bases import Basis
from ...domains import Domain
from ...domains.domain import check_function
from ...ops import norm
from ...ops.dispatch import paths
from ...ops.dispatch.precision import full_precision
from ...ops.modules import snapshot
from ..certificates import Certificate, certify
from ..conditioning import checked_condition

Pushed = tuple[Tensor, Tensor | None]


class Invertible(Module):
    """A layer with an inverse. Its results are 0 at absent points.

    The methods that a layer defines get checked, finite functions in float32 or float64. They know
    nothing of hooks or of a subclass's `forward`, so other modules use `_pushed` and `_pulled`.
    """

    in_channels: int | None = None
    out_channels: int | None = None
    _is_square = True
    _takes_shards = False
    _when_to_project = "For noisy data"

    def forward(
        self, u: Tensor, domain: Domain | None = None, *, condition: Tensor | None = None
    ) -> Tensor:
        """`condition` is (batch, features). It goes to every `Coupling` in the layer."""
        if condition is not None:
            return Invertible.forward(self._given(condition, u), u, domain)
        x, domain = self._checked("u", u, domain, self.in_channels)
        with full_precision(u.device):
            return self._push(x, domain, with_log=False)[0].to(u.dtype)

    def inverse(
        self,
        v: Tensor,
        domain: Domain | None = None,
        *,
        project: bool = False,
        condition: Tensor | None = None,
    ) -> Tensor:
        """The u with `forward(u)` = v. It is differentiable.

        A v outside an injective layer's range is an error. With `project`, each layer instead takes
        the part of its output that it can explain. It is also an error if v is too coarsely rounded
        to determine u.
        """
        if condition is not None:
            return Invertible.inverse(self._given(condition, v), v, domain, project=project)
        y, domain = self._checked("v", v, domain, self.out_channels)
        with full_precision(v.device):
            u = self._pull(y, domain)
            if self._is_changed and not self._has_own("inverse"):
                u = self._confirmed_inverse(u, domain)
            if not self._is_square and not project:
                u = self._in_range("v", u, y, domain, v.dtype, self._push)
            u = self._unless_destroyed(u, y, domain, v.dtype)
        return u.to(v.dtype)

    def log_jacobian(
        self, u: Tensor, domain: Domain | None = None, *, condition: Tensor | None = None
    ) -> Tensor:
        """log |det| of the whole Jacobian on these points, as (batch,), in float32 or above.

        Its pointwise terms grow with the number of points. For a likelihood that does not, see
        `fh.nn.Flow`.
        """
        if condition is not None:
            return Invertible.log_jacobian(self._given(condition, u), u, domain)
        if not self._is_square:
            raise TypeError(
                f"this {type(self).__name__} is injective but not bijective, so it has no "
                "determinant. For a density on its range, pass it to fh.nn.Flow as the decoder."
            )
        x, domain = self._checked("u", u, domain, self.in_channels)
        with full_precision(u.device):
            v, log = self._push(x, domain, with_log=True)
            assert log is not None
            if self._is_changed and not self._has_own("log_jacobian"):
                log = self._confirmed("log_jacobian", log, self._called(x, domain), v, domain)
        return log.expand(len(u)).contiguous()

    def certify(self, domain: Domain) -> Certificate:
        """What is proved about the layer on this domain, with its present parameters."""
        return certify(self, domain)

    def _given(self, condition: Tensor, like: Tensor, *, may_ignore: bool = False) -> "Invertible":
        """A copy whose couplings hold the condition, as a buffer that a reversible chain sees."""
        check_real("u", like)
        copy, own = snapshot(self), checked_condition(condition, None, like)
        takers = [part for part in copy.modules() if getattr(part, "_takes_condition", False)]
        if not takers and not may_ignore:
            raise ValueError(
                f"condition is given, but this {type(self).__name__} has no Coupling to read it. "
                "Leave it out."
            )
        for part in takers:
            part.register_buffer("_bound_condition", own)
        return copy

    def _push(self, u: Tensor, domain: Domain, with_log: bool) -> Pushed:
        """The output, and if asked the log-determinant as (1 or batch,)."""
        raise NotImplementedError

    def _pull(self, v: Tensor, domain: Domain) -> Tensor:
        """A left inverse that is defined for every v."""
        raise NotImplementedError

    def _certify(self, domain: Domain, like: Tensor) -> Certificate:
        raise NotImplementedError

    def _certify_within(
        self, domain: Domain, like: Tensor, span: Basis | None, radius: float | None
    ) -> Certificate:
        """For some inputs only. A layer whose proof may fail defines this instead of `_certify`."""
        return self._certify(domain, like)

    def _range_tolerance(self, eps: float) -> float:
        return eps**0.5

    @property
    def _condition(self) -> float:
        """A bound on how the inverse magnifies relative errors, if one is known without work."""
        return math.inf

    @property
    def _is_changed(self) -> bool:
        """Whether calling the layer may give something else than `_push`."""
        return not is_exactly(self, Invertible)

    def _has_own(self, method: str) -> bool:
        return overrides(self, Invertible, (method,))

    def _called(self, u: Tensor, domain: Domain) -> Tensor:
        return self(u.clone(), domain)  # a hook or a subclass may work in place

    def _pushed(self, u: Tensor, domain: Domain, with_log: bool) -> Pushed:
        """`_push` of the layer as its user has written it."""
        if with_log and self._has_own("log_jacobian"):
            return self._called(u, domain), self.log_jacobian(u.clone(), domain)
        if not self._is_changed:
            return self._push(u, domain, with_log)
        called = self._called(u, domain)
        if not with_log:
            return called, None
        v, log = self._push(u, domain, with_log)
        assert log is not None
        return called, self._confirmed("log_jacobian", log, called, v, domain)

    def _pulled(self, v: Tensor, domain: Domain) -> Tensor:
        """`_pull` of the layer as its user has written it."""
        if self._has_own("inverse"):
            if self._is_square:
                return self.inverse(v.clone(), domain)
            return self.inverse(v.clone(), domain, project=True)
        u = self._pull(v, domain)
        return self._confirmed_inverse(u, domain) if self._is_changed else u

    def _confirmed_inverse(self, u: Tensor, domain: Domain) -> Tensor:
        with torch.no_grad():
            called, v = self._called(u, domain), self._push(u, domain, with_log=False)[0]
        return self._confirmed("inverse", u, called, v, domain)

    def _confirmed(
        self, method: str, result: Tensor, called: Tensor, v: Tensor, domain: Domain
    ) -> Tensor:
        """The `result` of `method`, if a call of the layer gave the v of its formula.

        So a hook that only watches is no obstacle. Where values cannot be read, others give NaN.
        """
        verdict: bool | None = False
        if called.shape == v.shape:
            miss, size = norm((called - v).detach(), domain), norm(v.detach(), domain)
            agrees = miss <= torch.finfo(v.dtype).eps ** (2 / 3) * size
            verdict = holds(agrees)
        if verdict is False:
            raise ValueError(
                f"this {type(self).__name__} has a hook or a forward of its own that changes its "
                f"output, and {method} does not know of that. Remove it, or define {method} too, "
                "in a subclass."
            )
        return result if verdict else _nan_unless(agrees, result)

    def _in_range(
        self,
        name: str,
        u: Tensor,
        v: Tensor,
        domain: Domain,
        given: torch.dtype,
        push: Callable[..., Pushed],
    ) -> Tensor:
        """u, if `push` takes it to v. Where values cannot be read, the others get NaN."""
        with torch.no_grad():
            miss = norm(push(u.detach(), domain, with_log=False)[0] - v.detach(), domain)
            size = norm(v.detach(), domain)
        inside = miss <= self._range_tolerance(torch.finfo(given).eps) * size
        verdict = holds(inside)
        if verdict is False:
            sample = int(inside.int().argmin())
            raise ValueError(
                f"{name}[{sample}] lies outside the range of this {type(self).__name__}: its norm "
                f"is {size[sample]:.3g}, and {miss[sample]:.3g} of that is left unexplained. "
                f"{self._when_to_project}, pass project=True."
            )
        return u if verdict else _nan_unless(inside, u)

    def _unless_destroyed(self, u: Tensor, v: Tensor, domain: Domain, given: torch.dtype) -> Tensor:
        """u, if another rounding of v gives about the same. Where values cannot be read, the
        others get NaN.
        """
        eps = torch.finfo(given).eps
        most = max(2e-3, 2 * eps**0.5)  # the forward pass has rounded several times as much
        if self._condition * eps <= most / 2 or v.numel() == 0:
            return u
        with torch.no_grad(), paths.unrecorded():
            turns = torch.arange(math.prod(v.shape[1:]), device=v.device).view(v.shape[1:]) % 4099
            signs = (turns * turns % 4099 % 2 * 2 - 1).to(v.dtype)
            other = self._pull(v.detach() * (1 + eps * signs), domain)
            change, size = norm(other - u.detach(), domain), norm(u.detach(), domain)
            if not holds(~(change > most * size)):  # a u near 0 is judged by the layer's offset
                offset = self._push(torch.zeros_like(other), domain, with_log=False)[0]
                size = size.maximum(eps ** (1 / 3) * norm(offset, domain))
        is_sound = ~(change > most * size)
        if (verdict := holds(is_sound)) is False:
            sample = int(is_sound.int().argmin())
            raise ValueError(
                f"v[{sample}] does not determine u in {given}: this {type(self).__name__} is so "
                f"ill-conditioned that rounding v moves u by {change[sample] / size[sample]:.2g} "
                "of its size. Compute v in float64, use fewer layers, or lower max_condition."
            )
        return u if verdict else _nan_unless(is_sound, u)

    def _checked(
        self, name: str, u: Tensor, domain: Domain | None, channels: int | None
    ) -> tuple[Tensor, Domain]:
        check_real(name, u)
        if domain is None:
            basis = next((part for part in self.modules() if isinstance(part, Basis)), None)
            if basis is None:
                raise ValueError(
                    f"domain is None, but this {type(self).__name__} has no grid of its own. Pass "
                    f"the domain of {name}, such as fh.Grid({name}.shape[2:], rule='midpoint')."
                )
            domain = basis._default_domain(u)
        check_function(u, domain, name, self._takes_shards)
        if channels is not None and u.shape[1] != channels:
            raise ValueError(
                f"{name} has shape {tuple(u.shape)}, but this {type(self).__name__} needs "
                f"{channels} channels there. Functions are (batch, channels, *domain.shape)."
            )
        if (parameter := next(self.parameters(), None)) is not None:
            check_parameter(u, parameter, "the layer", name)
        return checked_finite(name, widened(domain._masked(u))), domain


def _nan_unless(is_valid: Tensor, samples: Tensor) -> Tensor:
    return samples.where(is_valid.view(-1, *[1] * (samples.dim() - 1)), torch.nan)

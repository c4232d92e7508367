"""What all invertible layers have in common."""

import torch
from torch import Tensor, nn

from ...bases import Basis
from ...domains import Domain
from ...domains.checks import check_parameter, check_real, checked_finite, holds, widened
from ...domains.domain import check_function
from ...ops import norm
from ...ops.precision import full_precision
from ..certificates import Certificate, certify

Pushed = tuple[Tensor, Tensor | None]


class Invertible(nn.Module):
    """A layer with an inverse. Its results are 0 at absent points.

    `inverse` and `log_jacobian` run no forward hooks. The methods that a layer defines get checked,
    finite functions in float32 or float64.
    """

    in_channels: int | None = None
    out_channels: int | None = None
    _is_square = True
    _takes_shards = False
    _when_to_project = "For noisy data"

    def forward(self, u: Tensor, domain: Domain | None = None) -> Tensor:
        x, domain = self._checked("u", u, domain, self.in_channels)
        with full_precision(u.device):
            return self._push(x, domain, False)[0].to(u.dtype)

    def inverse(self, v: Tensor, domain: Domain | None = None, *, project: bool = False) -> Tensor:
        """The u with `forward(u)` = v. It is differentiable.

        A v outside an injective layer's range is an error. With `project`, each layer instead takes
        the part of its output that it can explain.
        """
        y, domain = self._checked("v", v, domain, self.out_channels)
        with full_precision(v.device):
            u = self._pull(y, domain)
            if not self._is_square and not project:
                u = self._in_range("v", u, y, domain, v.dtype)
        return u.to(v.dtype)

    def log_jacobian(self, u: Tensor, domain: Domain | None = None) -> Tensor:
        """log |det| of the whole Jacobian on these points, as (batch,), in float32 or above.

        Its pointwise terms grow with the number of points. For a likelihood that does not, see
        `fh.nn.Flow`.
        """
        if not self._is_square:
            raise TypeError(
                f"this {type(self).__name__} is injective but not bijective, so it has no "
                "determinant. For a density on its range, pass it to fh.nn.Flow as the decoder."
            )
        x, domain = self._checked("u", u, domain, self.in_channels)
        with full_precision(u.device):
            log = self._push(x, domain, True)[1]
        assert log is not None
        return log.expand(len(u)).contiguous()

    def certify(self, domain: Domain) -> Certificate:
        """What is proved about the layer on this domain, with its present parameters."""
        return certify(self, domain)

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

    def _in_range(
        self, name: str, u: Tensor, v: Tensor, domain: Domain, given: torch.dtype
    ) -> Tensor:
        """u, if it gives v. Where values cannot be read, as under compile, the others get NaN."""
        with torch.no_grad():
            miss = norm(self._push(u.detach(), domain, False)[0] - v.detach(), domain)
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
        return u if verdict else u.where(inside.view(-1, *[1] * (u.dim() - 1)), torch.nan)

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

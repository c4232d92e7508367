"""`analyze` and `synthesize`, and their forms for the layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..._common.checks import check_real, widened
from ...bases import Basis
from ...domains import Domain
from ...domains.domain import check_domain, check_function
from . import axes, harmonics, subclassed, values


class _Transforms(NamedTuple):
    project: Callable[[Tensor, Any, Domain], Tensor]  # (u, basis, domain)
    expand: Callable[[Tensor, Any, Domain, Domain], Tensor]  # (coefficients, basis, domain, query)


# By the basis's `_form`.
_FORMS = {
    "axes": _Transforms(axes.project_axes, axes.expand_axes),
    "subclassed": _Transforms(subclassed.project_subclassed, subclassed.expand_subclassed),
    "harmonics": _Transforms(harmonics.project_harmonics, harmonics.expand_harmonics),
    "values": _Transforms(values.project_values, values.expand_values),
}


def analyze(u: Tensor, basis: Basis, domain: Domain | None = None) -> Tensor:
    """The inner products sum_j w_j u_j phi_k(x_j).

    From (batch, channels, *domain.shape) to (batch, channels, *basis.shape). Without a domain, u
    lies on the basis's own uniform grid on the unit box. On an equispaced grid, trigonometric modes
    at or above the Nyquist frequency give 0, and so do such orders on a sphere.

    >>> fh.analyze(torch.full((1, 1, 5), 2.0), fh.bases.Cosine(3)).round().abs()
    tensor([[[2., 0., 0.]]])
    """
    domain = checked_domain(u, basis, domain)
    return to_coefficients(widened(u), basis, domain).to(u.dtype)


def synthesize(coefficients: Tensor, basis: Basis, domain: Domain) -> Tensor:
    """The function sum_k c_k phi_k(x) on the domain's points, and 0 at absent ones.

    From (batch, channels, *basis.shape) to (batch, channels, *domain.shape).

    >>> grid = fh.Grid(3, rule="trapezoid")
    >>> fh.synthesize(torch.tensor([[[2.0, 0.5**0.5]]]), fh.bases.Cosine(2), grid)
    tensor([[[3., 2., 1.]]])
    """
    check_real("coefficients", coefficients)
    check_basis(basis)
    check_domain("domain", domain, sharded=True)
    basis._check_suits(domain)
    if coefficients.dim() < 3 or tuple(coefficients.shape[2:]) != basis.shape:
        raise ValueError(
            f"coefficients has shape {tuple(coefficients.shape)} but the basis has shape "
            f"{basis.shape}. Coefficients are (batch, channels, *basis.shape)."
        )
    domain._check_serves(coefficients, "coefficients", "domain")
    return from_coefficients(widened(coefficients), basis, domain, domain).to(coefficients.dtype)


def check_basis(basis: Basis) -> None:
    if not (isinstance(basis, Basis) and basis._form):
        raise TypeError(
            f"basis is {basis!r}, but it must be one of fh.bases, such as fh.bases.Fourier(16)."
        )


def checked_domain(u: Tensor, basis: Basis, domain: Domain | None) -> Domain:
    """The domain on which `u` is analysed, after all checks."""
    check_real("u", u)
    check_basis(basis)
    if domain is None:
        domain = basis._default_domain(u)
    check_function(u, domain, sharded=True)
    basis._check_suits(domain)
    return domain


def to_coefficients(u: Tensor, basis: Basis, domain: Domain) -> Tensor:
    return domain._summed(_FORMS[basis._form].project(u, basis, domain._own()))


def from_coefficients(coefficients: Tensor, basis: Basis, domain: Domain, query: Domain) -> Tensor:
    """Evaluates on `query` the basis that lives on the box of `domain`."""
    return query._masked(_FORMS[basis._form].expand(coefficients, basis, domain, query._own()))

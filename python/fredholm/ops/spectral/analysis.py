"""`analyze` and `synthesize`, and their forms for the layers."""

import math

import torch
from torch import Tensor

from ...bases import Basis, Custom, Fourier
from ...bases.basis import ProductBasis
from ...bases.trigonometric import spectrum_key
from ...domains import Domain, Grid, Points
from ...domains.checks import check_real, widened
from ...domains.domain import check_domain, check_function
from ...domains.grid import unit_grid
from .custom import expand_custom, project_custom
from .sampling import grid_spec
from .scattered import expand_points, project_points
from .subclassed import expand_subclassed, project_subclassed
from .transform import expand, project


def analyze(u: Tensor, basis: Basis, domain: Domain | None = None) -> Tensor:
    """The inner products sum_j w_j u_j phi_k(x_j).

    From (batch, channels, *domain.shape) to (batch, channels, *basis.shape). Without a domain, u
    lies on the basis's own uniform grid on the unit box. On an equispaced grid, trigonometric modes
    at or above the Nyquist frequency give 0.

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
    _check_box(basis, domain)
    if coefficients.dim() < 3 or tuple(coefficients.shape[2:]) != basis.shape:
        raise ValueError(
            f"coefficients has shape {tuple(coefficients.shape)} but the basis has shape "
            f"{basis.shape}. Coefficients are (batch, channels, *basis.shape)."
        )
    domain._check_serves(coefficients, "coefficients", "domain")
    return from_coefficients(widened(coefficients), basis, domain, domain).to(coefficients.dtype)


def check_basis(basis: Basis) -> None:
    if not isinstance(basis, ProductBasis | Custom):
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
    _check_box(basis, domain)
    return domain


def _check_box(basis: Basis, domain: Domain) -> None:
    if isinstance(basis, Custom):
        return
    if len(basis.shape) != domain._dimension:
        raise ValueError(
            f"basis has shape {basis.shape} but the domain has {domain._dimension} dimensions. "
            "Give the basis one mode count per axis."
        )
    if not domain._box:
        raise ValueError(
            "domain has bounds=None, but a basis lives on a box. Use "
            "fh.Points(points, weights, bounds=(low, high))."
        )


def to_coefficients(u: Tensor, basis: Basis, domain: Domain) -> Tensor:
    if domain._is_sharded:
        return domain._summed(to_coefficients(u, basis, domain._own()))
    if isinstance(basis, Custom):
        return project_custom(u, basis, domain)
    assert isinstance(basis, ProductBasis)
    if not basis._key:
        return project_subclassed(u, basis, domain)
    if isinstance(domain, Grid):
        return project(u, grid_spec(basis._key, domain, domain._box, "measure"))
    points, scale = _in_unit_box(domain, domain, u)
    # Scaled before rounding, since the weights of a tiny box are below the range of float32.
    finest = u if u.dtype == torch.float64 else domain.weights
    weights = (domain._measure(finest) * scale).to(u.dtype)
    values = _by_mesh(domain._masked(u) * weights, points)
    return project_points(values, points, basis._key, [0] * len(basis.shape)).view(
        *u.shape[:2], *basis.shape
    )


def from_coefficients(coefficients: Tensor, basis: Basis, domain: Domain, query: Domain) -> Tensor:
    """Evaluates on `query` the basis that lives on the box of `domain`."""
    query = query._own()
    if isinstance(basis, Custom):
        return query._masked(expand_custom(coefficients, basis, query))
    assert isinstance(basis, ProductBasis)
    if not basis._key:
        assert domain.bounds is not None
        return expand_subclassed(coefficients, basis, domain.bounds, query)
    if isinstance(query, Grid):
        return expand(
            coefficients, grid_spec(basis._key, query, domain._box, "evaluate"), query.shape
        )
    points, scale = _in_unit_box(query, domain, coefficients)
    out = expand_points(
        _by_mesh(coefficients * scale, points), points, basis._key, [0] * len(basis.shape)
    )
    return query._masked(out.view(*coefficients.shape[:2], *query.shape))


def half_spectrum(basis: Fourier) -> tuple[tuple[int, ...], str]:
    """The shape and the key of the complex modes that span the same space as `basis`."""
    shape = (*basis.shape[:-1], basis.shape[-1] // 2 + 1)
    return shape, spectrum_key(shape, [*[-(n // 2) for n in basis.shape[:-1]], 0], "masked")


def to_spectrum(u: Tensor, basis: Fourier, key: str, domain: Domain) -> Tensor:
    if not (isinstance(domain, Grid) and basis._key):
        # The grid with one node per function converts exactly between the two forms.
        grid = unit_grid(basis.shape, "left")
        spec = grid_spec(_plain_key(basis), grid, grid._box, "evaluate")
        u, domain = expand(to_coefficients(u, basis, domain), spec, grid.shape), grid
    return project(u, grid_spec(key, domain, domain._box, "measure"))


def from_spectrum(
    spectrum: Tensor, basis: Fourier, key: str, domain: Domain, query: Domain
) -> Tensor:
    if isinstance(query, Grid) and basis._key:
        return expand(spectrum, grid_spec(key, query, domain._box, "evaluate"), query.shape)
    grid = unit_grid(basis.shape, "left")
    on_grid = expand(spectrum, grid_spec(key, grid, grid._box, "evaluate"), grid.shape)
    coefficients = project(on_grid, grid_spec(_plain_key(basis), grid, grid._box, "measure"))
    return from_coefficients(coefficients, basis, domain, query)


def _plain_key(basis: Fourier) -> str:
    """Whatever a subclass has changed."""
    return f"fourier {','.join([f'{size}' for size in basis.shape])}"


def _in_unit_box(where: Domain, owner: Domain, like: Tensor) -> tuple[Tensor, float]:
    """The points of `where` relative to the box of `owner`, and the basis's scale on that box."""
    assert isinstance(where, Points) and owner.bounds is not None
    points = where._finite_points()
    points = points.to(torch.promote_types(points.dtype, like.dtype))  # shifted before rounding
    unit = [(points[..., a] - low) / (high - low) for a, (low, high) in enumerate(owner.bounds)]
    volume = math.prod([high - low for low, high in owner.bounds])
    return torch.stack(unit, -1).to(like.dtype), volume**-0.5


def _by_mesh(x: Tensor, points: Tensor) -> Tensor:
    """On a shared mesh, all samples become rows of one product."""
    return x.flatten(0, 1)[None] if points.shape[0] == 1 else x

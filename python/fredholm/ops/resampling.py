"""Moving functions from one domain to another."""

from torch import Tensor

from .._common.checks import holds, is_fixed, widened
from .._torch_private import is_in_dual_level
from ..domains import Domain, Sphere
from ..domains.domain import check_function, check_query
from .dispatch.precision import without_autocast
from .dispatch.torch_state import outside_graph
from .fitting.opaque import interpolated
from .grids import torus
from .grids.cell_means import cell_means
from .grids.interpolation import grid_interpolated

_METHODS = ("auto", "linear", "nearest", "conservative")


def resample(u: Tensor, domain: Domain, query: Domain, *, method: str = "auto") -> Tensor:
    """Interpolates (batch, channels, *domain.shape) to (batch, channels, *query.shape).

    The result is linear in u, and 0 at absent query points. A left grid continues periodically, and
    a sphere along the rays from its centre. Other grids refuse a query far outside.

    Args:
        method: auto follows the domain. It is trigonometric on a left grid, the global polynomial
            on Gauss and Clenshaw-Curtis nodes, piecewise cubic on the other grids, and a double
            Fourier series on a `Sphere`. On `Points` it is a local cubic, or of a lower degree
            where that could amplify the data. It filters nothing on the way to a coarser domain.
            With linear, nearest and conservative, the result keeps to the data's bounds and a NaN
            stays local. The last one gives the mean over each cell of the query, and keeps the
            integral. It goes from a `Grid` to a `Grid`, or from a `Sphere` to a `Sphere`.

    >>> coarse, fine = fh.Grid(3, rule="gauss"), fh.Grid(3, rule="trapezoid")
    >>> fh.resample(coarse.points.T[None] ** 2 + 1, coarse, fine)
    tensor([[[1.0000, 1.2500, 2.0000]]], dtype=torch.float64)
    >>> rain, six = torch.tensor([[[0.0, 0, 9, 0, 0, 3]]]), fh.Grid(6, rule="midpoint")
    >>> fh.resample(rain, six, fh.Grid(2, rule="midpoint"), method="conservative")
    tensor([[[3., 1.]]])
    """
    run = outside_graph(_resampled) if getattr(domain, "_is_fitted", False) else _resampled
    return run(u, domain, query, method)


def _resampled(u: Tensor, domain: Domain, query: Domain, method: str) -> Tensor:
    check_function(u, domain)
    check_query(u, domain, query)
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"method is {method!r}, but it must be one of {', '.join(_METHODS)}.")
    if method == "conservative" and not (
        (domain._rules and query._rules) or (domain._has_circles and query._has_circles)
    ):
        raise ValueError(
            f"method is 'conservative', which needs two grids or two spheres, but domain is "
            f"{domain} and query is {query}. Use 'linear', which also keeps the data's bounds."
        )
    if query is domain or (query._is_fixed and query == domain):
        return u
    if 0 in u.shape[:2]:
        return u.reshape(*u.shape[:2], *query.shape)
    with without_autocast(u.device):
        out = _interpolated(widened(u), domain, query, method)
    return query._masked(out.reshape(*u.shape[:2], *query.shape)).to(u.dtype).contiguous()


def _interpolated(u: Tensor, domain: Domain, query: Domain, method: str) -> Tensor:
    if isinstance(domain, Sphere) and isinstance(query, Sphere) and method == "conservative":
        return query._closed(cell_means(domain._opened(u), domain._open(), query._open()))
    if isinstance(domain, Sphere) and method == "auto" and not query._has_circles:
        points = query._precise_points(u.device)
        # The angles have no derivatives at a pole.
        if is_fixed(points) and torus.pays(domain.shape, query):
            return torus.at_points(*domain._on_torus(u, points), query)
    if (out := domain._interpolated(u, query, method)) is not None:
        return out
    if domain._rules:
        return grid_interpolated(u, domain, query, method)
    return interpolated(u.flatten(2), domain._as_points(u.device), query, method)


def moved(u: Tensor, domain: Domain, query: Domain) -> Tensor:
    """`resample` with 0 at absent points, and without the fit if both have the same `Points`."""
    check_function(u, domain)
    check_query(u, domain, query)
    present, wanted = domain._presence(), query._presence()
    same = (
        present is not None
        and wanted is not None
        and domain.shape == query.shape
        and not (domain.points.requires_grad or query.points.requires_grad)
        and not is_in_dual_level()  # or the points may have a tangent
        and holds((domain.points == query.points).all(-1) & present | ~wanted)
    )
    return query._masked(u) if same or query is domain else resample(u, domain, query)

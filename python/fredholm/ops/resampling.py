"""Moving functions from one domain to another."""

from torch import Tensor

from .._common.checks import holds
from .._torch_private import is_in_dual_level
from ..domains import Domain
from ..domains.domain import check_function, check_query, interpolate
from .dispatch.torch_state import outside_graph
from .stencil import stencil


def resample(u: Tensor, domain: Domain, query: Domain) -> Tensor:
    """Interpolates (batch, channels, *domain.shape) to (batch, channels, *query.shape).

    The interpolant follows the domain: trigonometric on a left grid, the global polynomial on Gauss
    and Clenshaw-Curtis nodes, piecewise cubic on the other grids, a double Fourier series on a
    `Sphere`, and on `Points` the cubic that is fitted around the nearest one. Beyond the domain it
    continues: periodically on a left grid, and along the rays from a sphere's centre. Nothing is
    filtered on the way to a coarser domain. The result is 0 at absent query points.

    >>> coarse, fine = fh.Grid(3, rule="gauss"), fh.Grid(3, rule="trapezoid")
    >>> fh.resample(coarse.points.T[None] ** 2 + 1, coarse, fine)
    tensor([[[1.0000, 1.2500, 2.0000]]], dtype=torch.float64)
    """
    run = outside_graph(interpolate) if domain._is_fitted else interpolate
    return run(u, domain, query, stencil)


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

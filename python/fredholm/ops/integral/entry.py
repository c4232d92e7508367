"""`kernel_integral` and its checks."""

from typing import Any

import torch
from torch import Tensor

from ..._common.checks import check_flag, check_positive, real_part, widened, widened_dtype
from ...domains import Domain, Sharded
from ...domains.domain import check_function, check_query
from ...kernels.kernel import Kernel, check_kernel
from ..dispatch.precision import requested_precision, without_autocast
from ..modules import snapshot
from .geometry import Reach, Tolerance
from .neighbors import Neighbors
from .select import leaves_graph, prepare
from .sharded import sum_shards
from .sides import extreme_volume


def kernel_integral(
    kernel: Kernel,
    u: Tensor,
    domain: Domain,
    *,
    query: Domain | None = None,
    u_query: Tensor | None = None,
    radius: float | None = None,
    causal: bool | str = False,
    neighbors: Neighbors | None = None,
    tol: float | None = None,
    skip_self: bool = False,
) -> Tensor:
    """out(x) = sum_j w_j G(x, y_j, u(x), u(y_j)), without storing anything per pair.

    From (batch, channels, *domain.shape) to (batch, out_channels, *query.shape). The result is 0 at
    absent query points. It is complex if u is, or if the kernel's function gives complex values.

    Args:
        kernel: one of `fh.kernels`.
        query: where to evaluate; by default on the domain.
        u_query: u on the query, for kernels that read u(x).
        radius: sum only over |x - y| <= radius.
        causal: True sums over y <= x on every axis: to second order on a `Grid`, whose weights it
            replaces for each x, and on `Points` with half the weight for a tie. "strict" sums over
            y < x on every axis with the domain's weights, to first order.
        neighbors: the result of `find_neighbors`, in place of `radius`.
        tol: the relative L2 error that the result may have. Radial kernels, `Laplace` and linear
            formulas of x - y then take linear time in up to three dimensions. None is exact.
        skip_self: leave out the pairs with x = y, where the kernel may be infinite.

    >>> one, grid = fh.kernels.Linear(lambda x, y: 1), fh.Grid(5, rule="trapezoid")
    >>> fh.kernel_integral(one, 2 * grid.points.T[None].float(), grid, causal=True)
    tensor([[[0.0000, 0.0625, 0.2500, 0.5625, 1.0000]]])
    """
    check_kernel(kernel)
    check_function(like := real_part(u), domain, sharded=True)
    check_causal(causal)
    check_flag("skip_self", skip_self)
    tolerance = None if tol is None else Tolerance(checked_tolerance(tol))
    if radius is not None:
        radius = check_positive("radius", radius)
        if neighbors is not None:
            raise ValueError(f"radius is {radius}, and neighbors is given too. Pass only one.")
    target = domain if query is None else query
    check_query(u, domain, target, sharded=True)
    _check_u_query(kernel, u, target, u_query, target is domain or target == domain)
    precision, reach = requested_precision(like), Reach(causal, radius, neighbors, skip_self)
    values = widened(u).flatten(2)
    at_queries = values if u_query is None else widened(u_query).flatten(2)

    def integral(values: Tensor, sources: Domain) -> Tensor:
        with without_autocast(u.device):  # which would round coordinates and weights
            where, volume = (sources, target._own()), extreme_volume(sources, like)
            plan = prepare(
                kernel, *where, like, reach, precision=precision, volume=volume, tolerance=tolerance
            )
            return plan(values, at_queries)

    if leaves_graph(kernel, reach, has_tolerance=tol is not None):
        integral = torch.compiler.disable(integral)
    if not isinstance(domain, Sharded):
        out = integral(values, domain)
    elif neighbors is None:
        kernel = snapshot(kernel)  # backward calls it again
        out = sum_shards(integral, kernel, values, domain)
    else:
        raise ValueError("neighbors is given, but the domain is sharded. Pass radius instead.")
    return (out if out.is_complex() else out.to(like.dtype)).contiguous().unflatten(2, target.shape)


def checked_tolerance(tol: Any) -> float:
    if check_positive("tol", tol) >= 1:
        raise ValueError(f"tol is {tol}, but a relative error must be below 1.")
    return float(tol)


def check_causal(causal: Any) -> None:
    if not isinstance(causal, bool) and causal != "strict":
        raise ValueError(f"causal is {causal!r}, but it must be False, True or 'strict'.")


def _check_u_query(
    kernel: Kernel, u: Tensor, query: Domain, u_query: Tensor | None, on_domain: bool
) -> None:
    if u_query is None:
        if "u_x" in kernel._inputs and not on_domain:
            raise ValueError(
                f"u_query is None, but this {type(kernel).__name__} reads u(x) on a separate "
                "query. Pass u on the query's points, such as fh.resample(u, domain, query)."
            )
        return
    check_function(real_part(u_query), query, "u_query", sharded=True)
    own, other = [(t.shape[:2], widened_dtype(t.dtype), t.device) for t in (u, u_query)]
    if own != other:
        raise ValueError(
            f"u_query is {tuple(u_query.shape)} of {u_query.dtype} on {u_query.device}, but u is "
            f"{tuple(u.shape)} of {u.dtype} on {u.device}. They may differ only in their points."
        )

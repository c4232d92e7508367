"""`kernel_integral` and its checks."""

import torch
from torch import Tensor

from ..._common.checks import real_part, widened, widened_dtype
from ...domains import Domain, Sharded
from ...domains.domain import check_domain, check_function, check_query
from ...kernels.kernel import Kernel, check_kernel
from ..dispatch import paths
from ..dispatch.precision import requested_precision, without_autocast
from ..modules import snapshot
from .binding import Binding
from .geometry import Tolerance
from .neighbors import Neighbors, on_edges
from .options import checked_reach, checked_tolerance
from .searching import Periodic
from .select import leaves_graph
from .sharded import sum_shards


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
    reduce: str = "sum",
    periodic: Periodic = False,
    edge_values: Tensor | None = None,
    singular: bool = False,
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
        neighbors: from `find_neighbors` or `Neighbors.from_edges`, in place of `radius`.
        tol: the relative L2 error that the result may have. Radial kernels, `Laplace` and linear
            formulas of x - y then take linear time in up to three dimensions. None is exact.
        skip_self: leave out the pairs with x = y, where the kernel may be infinite.
        reduce: what is taken over a query's pairs, for each channel. "mean" divides the sum by
            that of their weights, "logsumexp" is log sum_j w_j exp(G), and "max" and "argmax"
            ignore the weights. Without pairs they give 0, -inf, -inf and -1.
        periodic: True, or a flag for each axis. y is then the image nearest to x, with the sides
            of the domain's bounds as periods.
        edge_values: (1 or batch, features, edges), in the order of `neighbors.edges`, for an `MLP`
            with the input "edge".
        singular: integrate a weakly singular linear kernel over the cells near each query, on a
            `Grid` or a mesh. `Laplace` does so by default, unless `skip_self` is set.

    >>> one, grid = fh.kernels.Linear(lambda x, y: 1), fh.Grid(5, rule="trapezoid")
    >>> fh.kernel_integral(one, 2 * grid.points.T[None].float(), grid, causal=True)
    tensor([[[0.0000, 0.0625, 0.2500, 0.5625, 1.0000]]])
    """
    check_kernel(kernel)
    reach = checked_reach(causal, radius, neighbors, skip_self, None, periodic, reduce, singular)
    binding = Binding(domain, domain if query is None else query, reach)
    return integral(kernel, u, u_query, binding, checked_tolerance(tol), edge_values)


def integral(
    kernel: Kernel,
    u: Tensor,
    u_query: Tensor | None,
    binding: Binding,
    tolerance: Tolerance | None,
    edge_values: Tensor | None = None,
) -> Tensor:
    """What `kernel_integral`, `IntegralOperator` and the layers share."""
    domain, query, reach = binding[:3]
    check_function(like := real_part(u), domain, sharded=True)
    if query is not domain:
        check_query(u, domain, query, sharded=True)
    _check_u_query(kernel, u, query, u_query, query is domain or query == domain)
    precision, values = requested_precision(like), widened(u).flatten(2)
    at_queries = values if u_query is None else widened(u_query).flatten(2)
    if edge_values is not None:
        if reach.neighbors is None:
            raise ValueError(
                "edge_values is given, but neighbors is None. Pass the edges that they belong to, "
                "from fh.Neighbors.from_edges or fh.find_neighbors."
            )
        edge_values = on_edges(reach.neighbors, edge_values, real_part(values))

    def summed(values: Tensor, binding: Binding) -> Tensor:
        with without_autocast(u.device):  # which would round coordinates and weights
            plan = binding.ready(kernel, like, tolerance, precision, edge_values)
            if plan.why_exact is not None and not torch.compiler.is_compiling():
                paths.record("summation", "exact", plan.why_exact)
            return plan(values, at_queries)

    if leaves_graph(kernel, domain, reach, has_tolerance=tolerance is not None):
        summed = torch.compiler.disable(summed)
    if reach.singular:
        check_domain("domain", domain)
    if not isinstance(domain, Sharded):
        out = summed(values, binding._replace(query=query._own()) if query._is_sharded else binding)
    elif reach.neighbors is None:
        kernel = snapshot(kernel)  # backward calls it again
        out = sum_shards(
            lambda part, sources: summed(part, Binding(sources, query._own(), reach)),
            kernel,
            values,
            domain,
            is_additive=reach.reduce == "sum" and reach.nearest is None,
        )
    else:
        raise ValueError("neighbors is given, but the domain is sharded. Pass radius instead.")
    if out.dtype != like.dtype and out.is_floating_point():
        out = out.to(like.dtype)
    return out.contiguous() if len(query.shape) == 1 else out.contiguous().unflatten(2, query.shape)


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

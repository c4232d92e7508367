"""`kernel_integral`: its checks, and the way from each kernel to its op."""

from typing import Any

import torch
from torch import Tensor

from ... import kernels
from ...domains import Domain, Grid
from ...domains.checks import check_parameter, check_positive, working_dtype
from ...domains.domain import check_function, check_query
from ...kernels.kernel import Kernel, check_kernel
from ...kernels.radial import Radial
from .attention import attention_sum
from .causal import causal_keys
from .fused_mlp import fusable_sequence, mlp_sum
from .neighbors import Neighbors, check_neighbors, neighbors_of
from .pairs import Pairs
from .radial import radial
from .sides import Side, centred, count_samples, side_of
from .tiled import integrand_sum, pinned, tiled_sum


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
) -> Tensor:
    """out(x) = sum_j w_j G(x, y_j, u(x), u(y_j)), without storing anything per pair.

    From (batch, channels, *domain.shape) to (batch, out_channels, *query.shape). The result is 0 at
    absent query points.

    Args:
        kernel: one of `fh.kernels`.
        query: where to evaluate; by default on the domain.
        u_query: u on the query, for kernels that read u(x).
        radius: sum only over |x - y| <= radius.
        causal: True sums over y <= x on every axis: to second order on a `Grid`, whose weights it
            replaces for each x, and on `Points` with half the weight for a tie. "strict" sums over
            y < x on every axis with the domain's weights, to first order.
        neighbors: the result of `find_neighbors`, in place of `radius`.

    >>> one, grid = fh.kernels.Linear(lambda x, y: 1), fh.Grid(5, rule="trapezoid")
    >>> fh.kernel_integral(one, 2 * grid.points.T[None].float(), grid, causal=True)
    tensor([[[0.0000, 0.0625, 0.2500, 0.5625, 1.0000]]])
    """
    check_kernel(kernel)
    check_function(u, domain)
    check_causal(causal)
    if radius is not None:
        radius = check_positive("radius", radius)
        if neighbors is not None:
            raise ValueError(f"radius is {radius}, and neighbors is given too. Pass only one.")
    target = domain if query is None else query
    check_query(u, domain, target)
    _check_u_query(kernel, u, target, u_query, target is domain or target == domain)
    if torch.is_autocast_enabled(u.device.type):
        with torch.autocast(u.device.type, enabled=False):
            return kernel_integral(
                kernel,
                u,
                domain,
                query=query,
                u_query=u_query,
                radius=radius,
                causal=causal,
                neighbors=neighbors,
            )

    sources = side_of(domain, u, u)
    queries = sources if target is domain else side_of(target, None, u)
    if radius is not None:
        neighbors = neighbors_of(queries, sources, radius)
    elif neighbors is not None:
        check_neighbors(neighbors, queries, sources)
    u_x = None
    if "u_x" in kernel._inputs:
        u_x = sources.u if u_query is None else side_of(target, u_query, u).u
    queries = Side(*queries[:3], u_x)
    if isinstance(kernel, kernels.Hammerstein):
        kernel, sources = kernel.kernel, Side(*sources[:3], _pointwise(kernel.g, sources))

    keys: tuple[Tensor | None, ...] = (None, None)
    if causal:
        own, other, weights = causal_keys(
            causal, domain, queries.points, sources.points, sources.weights
        )
        if isinstance(kernel, kernels.Attention) and causal is True and isinstance(domain, Grid):
            # A mean over a vanishing interval has a limit, which a tiny share gives.
            own = torch.cat(
                [own[..., : domain._dimension], own[..., domain._dimension :].clamp(min=1e-9)], 2
            )
        keys, sources = (own, other), Side(sources.points, weights, *sources[2:])

    if neighbors is None:
        out = _sum(kernel, queries, sources, Pairs(*keys), False)
    else:
        out = _sum_on_graph(kernel, queries, sources, keys, neighbors)
    if queries.present is not None:
        # The weights are NaN where a compiled function has built the query from bad points.
        out = torch.where(queries.present, out, 0) + 0 * queries.weights.detach()
    out = out.expand(u.shape[0], -1, -1).mT
    return out.to(u.dtype).contiguous().unflatten(2, target.shape)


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
    check_function(u_query, query, "u_query")
    if u_query.shape[:2] != u.shape[:2] or (u_query.dtype, u_query.device) != (u.dtype, u.device):
        raise ValueError(
            f"u_query is {tuple(u_query.shape)} of {u_query.dtype} on {u_query.device}, but u is "
            f"{tuple(u.shape)} of {u.dtype} on {u.device}. They may differ only in their points."
        )


def _pointwise(g: Any, sources: Side) -> Tensor:
    assert sources.u is not None
    values = (pinned(g) if isinstance(g, torch.nn.Module) else g)(sources.u)
    if (
        not isinstance(values, Tensor)
        or values.shape[:-1] != sources.u.shape[:-1]
        or values.is_complex()
    ):
        raise ValueError(
            f"g gave {getattr(values, 'shape', values)} for u of shape {tuple(sources.u.shape)}, "
            "but it must give a real tensor that differs at most in its last size."
        )
    return values.to(sources.u.dtype)


def _sum_on_graph(
    kernel: Kernel,
    queries: Side,
    sources: Side,
    keys: tuple[Tensor | None, ...],
    neighbors: Neighbors,
) -> Tensor:
    graph = (neighbors.offsets, neighbors.indices, None)
    meshes = count_samples(queries.points, sources.points)
    if meshes == 1:
        return _sum(kernel, queries, sources, Pairs(keys[0], keys[1], *graph), neighbors._symmetric)

    def joined(tensors: Any) -> list[Any]:
        """All meshes as one, as the graph counts them."""
        return [
            None if t is None else t.expand(meshes, -1, -1).flatten(0, 1)[None] for t in tensors
        ]

    own, other = joined(keys)
    out = _sum(
        kernel,
        Side(*joined(queries)),
        Side(*joined(sources)),
        Pairs(own, other, *graph),
        neighbors._symmetric,
    )
    return out[0].unflatten(0, (meshes, queries.points.shape[1]))


def _sum(kernel: Kernel, queries: Side, sources: Side, pairs: Pairs, symmetric: bool) -> Tensor:
    u = sources.u
    assert u is not None
    dtype = working_dtype(u.dtype)
    if isinstance(kernel, Radial):
        x, y = centred(queries.points, sources.points, dtype)
        if not pairs.is_differentiable:
            return _radial_sum(kernel, x, y, u * sources.weights, pairs, symmetric)
    else:
        x, y = queries.points.to(dtype), sources.points.to(dtype)
    queries, sources = Side(x, *queries[1:]), Side(y, *sources[1:])

    if isinstance(kernel, kernels.Attention):
        check_parameter(u, kernel.key.weight, "the kernel")
        if u.shape[2] != kernel.in_channels:
            raise ValueError(
                f"u has {u.shape[2]} channels but the kernel has in_channels={kernel.in_channels}."
            )
        return attention_sum(kernel, queries, sources, pairs)
    if isinstance(kernel, kernels.MLP):
        kernel._check_sizes(x.shape[2], u.shape[2])
        for parameter in kernel.parameters():
            check_parameter(u, parameter, "the kernel")
        layers = fusable_sequence(kernel.net)
        if layers is not None and not pairs.is_differentiable and u.shape[2] > 0:
            given: dict[str, Any] = {"x": x, "y": y, "u_x": queries.u, "u_y": u}
            inputs = [(name.endswith("x"), given[name]) for name in kernel.inputs]
            values = u * sources.weights if kernel._multiplies else sources.weights
            return mlp_sum(layers, inputs, kernel.output, values, x.shape[1], pairs)
    width = max([16, u.shape[2], *[size for p in kernel.parameters() for size in p.shape]])
    return tiled_sum(
        integrand_sum(pinned(kernel), kernel._multiplies), queries, sources, pairs, width
    )


def _radial_sum(
    kernel: Radial, x: Tensor, y: Tensor, values: Tensor, pairs: Pairs, symmetric: bool
) -> Tensor:
    rest = (*pairs[:4], kernel._profile, symmetric)
    meshes = count_samples(x, y)
    if meshes != 1:
        return radial(
            x.expand(meshes, -1, -1), y.expand(meshes, -1, -1), kernel._scale(x), values, *rest
        )
    # All samples' channels are rows of one sum, which evaluates the kernel once.
    out = radial(x, y, kernel._scale(x), values.mT.flatten(0, 1).T[None], *rest)
    return out[0].unflatten(1, (values.shape[0], values.shape[2])).transpose(0, 1)

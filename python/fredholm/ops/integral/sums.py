"""The way from each kernel to its op."""

from typing import Any

from torch import Tensor

from ... import kernels
from ...domains.checks import check_parameter, working_dtype
from ...kernels.kernel import Kernel
from ...kernels.radial import Radial
from ..modules import pinned
from .abel import abel_sum
from .attention import attention_sum
from .fused_mlp import fusable_sequence, mlp_sum
from .neighbors import Neighbors
from .pairs import Pairs
from .radial import radial
from .sides import Side, centred, count_samples
from .tiled import integrand_sum, tiled_sum


def sum_on_graph(
    kernel: Kernel,
    alpha: Tensor | None,
    queries: Side,
    sources: Side,
    keys: Pairs,
    neighbors: Neighbors,
    precision: str,
) -> Tensor:
    graph = (neighbors.offsets, neighbors.indices, None)
    meshes = count_samples(queries.points, sources.points)
    if meshes == 1:
        pairs = Pairs(keys.query_keys, keys.source_keys, *graph)
        return sum_pairs(
            kernel, alpha, queries, sources, pairs, precision, symmetric=neighbors._symmetric
        )

    def joined(tensors: Any) -> list[Any]:
        """All meshes as one, as the graph counts them."""
        return [
            None if t is None else t.expand(meshes, -1, -1).flatten(0, 1)[None] for t in tensors
        ]

    own, other = joined(keys[:2])
    out = sum_pairs(
        kernel,
        alpha,
        Side(*joined(queries)),
        Side(*joined(sources)),
        Pairs(own, other, *graph),
        precision,
        symmetric=neighbors._symmetric,
    )
    return out[0].unflatten(0, (meshes, queries.points.shape[1]))


def sum_pairs(
    kernel: Kernel,
    alpha: Tensor | None,
    queries: Side,
    sources: Side,
    pairs: Pairs,
    precision: str,
    *,
    symmetric: bool = False,
) -> Tensor:
    """With `alpha`, the kernel is the smooth part of an Abel kernel."""
    u = sources.u
    assert u is not None
    dtype = working_dtype(u.dtype)
    check_suits(kernel, u, queries.points.shape[2])
    if alpha is not None:
        tile_sum = abel_sum(integrand_sum(pinned(kernel), kernel._multiplies), alpha, dtype)
        return tiled_sum(tile_sum, queries, sources, pairs, 2 * pair_width(kernel, u))
    if isinstance(kernel, Radial):
        x, y = centred(queries.points, sources.points, dtype)
        if not pairs.is_differentiable:
            return _radial_sum(kernel, x, y, u * sources.weights, pairs, symmetric)
    else:
        x, y = queries.points.to(dtype), sources.points.to(dtype)
    queries, sources = Side(x, *queries[1:]), Side(y, *sources[1:])

    if isinstance(kernel, kernels.Attention):
        return attention_sum(kernel, queries, sources, pairs, precision)
    if isinstance(kernel, kernels.MLP):
        layers = fusable_sequence(kernel.net)
        if layers is not None and not pairs.is_differentiable and u.shape[2] > 0:
            given: dict[str, Any] = {"x": x, "y": y, "u_x": queries.u, "u_y": u}
            inputs = [(name.endswith("x"), given[name]) for name in kernel.inputs]
            values = u * sources.weights if kernel._multiplies else sources.weights
            return mlp_sum(layers, inputs, kernel.output, values, x.shape[1], pairs, precision)
    tile_sum = integrand_sum(pinned(kernel), kernel._multiplies)
    return tiled_sum(tile_sum, queries, sources, pairs, pair_width(kernel, u))


def check_suits(kernel: Kernel, u: Tensor, dimension: int) -> None:
    if isinstance(kernel, kernels.Attention):
        check_parameter(u, kernel.key.weight, "the kernel")
        if u.shape[2] != kernel.in_channels:
            raise ValueError(
                f"u has {u.shape[2]} channels but the kernel has in_channels={kernel.in_channels}."
            )
    if isinstance(kernel, kernels.MLP):
        kernel._check_sizes(dimension, u.shape[2])
        for parameter in kernel.parameters():
            check_parameter(u, parameter, "the kernel")


def pair_width(kernel: Kernel, u: Tensor) -> int:
    """About the numbers that plain torch holds per pair."""
    return max([16, u.shape[2], *[size for p in kernel.parameters() for size in p.shape]])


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
    batch, count, channels = values.shape
    rows = values.mT.flatten().view(
        batch * channels, count
    )  # in one step, torch 2.11 cannot export
    out = radial(x, y, kernel._scale(x), rows.T[None], *rest)
    return out[0].unflatten(1, (batch, channels)).transpose(0, 1)

"""The way from each kernel to its op."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from ... import kernels
from ..._user_code import call_at_coordinates, is_exactly, overrides
from ...domains.checks import check_parameter, working_dtype
from ...kernels.kernel import Kernel
from ...kernels.radial import Radial
from ..modules import pinned
from .abel import abel_sum
from .attention import attention_sum
from .containment import contained
from .fused_mlp import Layers, fusable_sequence, mlp_sum
from .neighbors import Neighbors
from .pairs import Pairs
from .radial import radial
from .sides import Side, centred, count_samples
from .tiled import integrand_sum, tiled_sum


class Summand(NamedTuple):
    kernel: Kernel
    alpha: Tensor | None  # with it, the kernel is the smooth part of an Abel kernel
    in_float64: bool  # whether it needs its coordinates so
    precision: str


def is_attention(kernel: Kernel) -> TypeGuard[kernels.Attention]:
    """It has no value on a pair for a hook to see, so only a `forward` can change it."""
    return isinstance(kernel, kernels.Attention) and not overrides(
        kernel, kernels.Attention, ["forward"]
    )


def on_pairs(kernel: Kernel, dtype: torch.dtype) -> Callable[..., Tensor]:
    """The kernel's `forward`, with its result in `dtype`."""
    function = pinned(kernel)

    def call(x: Tensor, y: Tensor, u_x: Any, u_y: Any) -> Tensor:
        return call_at_coordinates(kernel, function, (x, y), (u_x, u_y), dtype).to(dtype)

    return call


def sum_on_graph(
    summand: Summand, queries: Side, sources: Side, keys: Pairs, neighbors: Neighbors
) -> Tensor:
    graph = (neighbors.offsets, neighbors.indices, None)
    meshes = count_samples(queries.points, sources.points)
    if meshes == 1:
        pairs = Pairs(keys.query_keys, keys.source_keys, *graph)
        return sum_pairs(summand, queries, sources, pairs, symmetric=neighbors._symmetric)

    def joined(tensors: Any) -> list[Any]:
        """All meshes as one, as the graph counts them."""
        return [
            None if t is None else t.expand(meshes, -1, -1).flatten(0, 1)[None] for t in tensors
        ]

    own, other = joined(keys[:2])
    out = sum_pairs(
        summand,
        Side(*joined(queries)),
        Side(*joined(sources)),
        Pairs(own, other, *graph),
        symmetric=neighbors._symmetric,
    )
    return out[0].unflatten(0, (meshes, queries.points.shape[1]))


def sum_pairs(
    summand: Summand, queries: Side, sources: Side, pairs: Pairs, *, symmetric: bool = False
) -> Tensor:
    (kernel, alpha, in_float64, precision), u = summand, sources.u
    assert u is not None
    dtype = working_dtype(u.dtype)
    placed = torch.float64 if in_float64 else dtype
    check_suits(kernel, u, queries.points.shape[2])
    tile_sum = integrand_sum(on_pairs(kernel, dtype), kernel._multiplies)
    if alpha is not None:
        tile_sum = abel_sum(tile_sum, alpha, dtype, placed)
        return tiled_sum(tile_sum, queries, sources, pairs, 2 * pair_width(kernel, u))
    if kernel._is(Radial):
        x, y = centred(queries.points, sources.points, placed)
    else:
        x, y = queries.points.to(placed), sources.points.to(placed)
    queries, sources = Side(x, *queries[1:]), Side(y, *sources[1:])

    if is_attention(kernel):
        attention = partial(attention_sum, kernel, pairs=pairs, precision=precision)
        return contained(attention, queries, sources, pairs, mixes_channels=True)
    if is_exactly(kernel, Radial) and not pairs.is_differentiable:
        fused = partial(_radial_sum, kernel, pairs=pairs, symmetric=symmetric)
        return contained(fused, queries, sources, pairs, mixes_channels=False)
    if is_exactly(kernel, kernels.MLP):
        layers = fusable_sequence(kernel.net)
        if layers is not None and not pairs.is_differentiable and u.shape[2] > 0:
            fused = partial(_network_sum, kernel, layers, pairs=pairs, precision=precision)
            mixes = not kernel._is_linear or kernel.output == "matrix"
            return contained(fused, queries, sources, pairs, mixes_channels=mixes)
    return tiled_sum(tile_sum, queries, sources, pairs, pair_width(kernel, u))


def _network_sum(
    kernel: kernels.MLP, layers: Layers, queries: Side, sources: Side, pairs: Pairs, precision: str
) -> Tensor:
    x, u = queries.points, sources.u
    assert u is not None
    given: dict[str, Any] = {"x": x, "y": sources.points, "u_x": queries.u, "u_y": u}
    inputs = [(name.endswith("x"), given[name]) for name in kernel.inputs]
    values = u * sources.weights if kernel._multiplies else sources.weights
    return mlp_sum(layers, inputs, kernel.output, values, x.shape[1], pairs, precision)


def check_suits(kernel: Kernel, u: Tensor, dimension: int) -> None:
    if is_attention(kernel):
        if u.shape[2] != kernel.in_channels:
            raise ValueError(
                f"u has {u.shape[2]} channels but the kernel has in_channels={kernel.in_channels}."
            )
    elif is_exactly(kernel, kernels.MLP):
        kernel._check_sizes(dimension, u.shape[2])
    else:
        return
    for parameter in kernel.parameters():
        if parameter.is_floating_point():
            check_parameter(u, parameter, "the kernel")


def pair_width(kernel: Kernel, u: Tensor) -> int:
    """About the numbers that plain torch holds per pair."""
    return max([16, u.shape[2], *[size for p in kernel.parameters() for size in p.shape]])


def _radial_sum(
    kernel: Radial, queries: Side, sources: Side, pairs: Pairs, symmetric: bool
) -> Tensor:
    assert sources.u is not None
    x, y, scale = kernel._in_units(queries.points, sources.points)
    dtype, values = sources.u.dtype, (sources.u * sources.weights).to(x.dtype)
    keys = [None if t is None else t.to(x.dtype) for t in pairs[:2]]
    rest = (*keys, pairs.offsets, pairs.indices, kernel._profile, symmetric)
    meshes = count_samples(x, y)
    if meshes != 1:
        x, y = x.expand(meshes, -1, -1), y.expand(meshes, -1, -1)
        return radial(x, y, scale, values, *rest).to(dtype)
    # All samples' channels are rows of one sum, which evaluates the kernel once.
    batch, count, channels = values.shape
    rows = values.mT.flatten().view(
        batch * channels, count
    )  # in one step, torch 2.11 cannot export
    out = radial(x, y, scale, rows.T[None], *rest).to(dtype)
    return out[0].unflatten(1, (batch, channels)).transpose(0, 1)

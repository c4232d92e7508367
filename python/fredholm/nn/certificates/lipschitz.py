"""Proved Lipschitz bounds of kernel integrals in weighted L2, on a given domain."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import kernels
from ..._common.tiles import tiles
from ..._common.user_code import call_at_coordinates
from ...domains import Domain
from ...kernels.description import Description, Network, Ridges
from ...kernels.kernel import Kernel
from ...ops import kernel_integral
from ...ops.modules import pinned
from .certificate import times
from .networks import Unbounded, network_bound, stages

# A bound on the integrand's slope in u: one number, or one per pair and maybe per channel.
Slopes = Tensor | Callable[[Tensor, Tensor], Tensor]


def check_bounded(kernel: Kernel, claimed: bool = False) -> None:
    """Raises `Unbounded`. A bound that the user has `claimed` replaces a missing proof."""
    description = kernel._describe()
    if description.is_singular:
        raise Unbounded("its Abel factor is infinite at x = y.")
    if description.attention is not None:
        raise Unbounded("its derivative grows with the variance of the values.")
    if description.is_score or description.reads_edges:
        raise Unbounded("its value at a pair depends on more than that pair's points.")
    if description.ridges is not None and description.reads_queries:
        raise Unbounded("with argument='u_x', its derivative grows with u.")
    if claimed:
        return
    if description.g is not None:
        stages(description.g)
    if (network := description.network) is not None and not description.is_linear_after_g:
        if network.output != "integrand":
            raise Unbounded("it multiplies u by a network of u. Use output='integrand'.")
        stages(network.net)
    elif not description.is_ours:
        raise Unbounded(
            "nothing is known of its formula, or a hook or a subclass may change it. If you have a "
            "bound, pass lipschitz."
        )


def kernel_bound(
    kernel: Kernel, domain: Domain, like: Tensor, radius: float | None, spreads: bool = False
) -> Tensor:
    """One per mesh, and differentiable. It holds also for any subset of the pairs.

    A radial kernel gets Schur's test, and any other the Hilbert-Schmidt norm of its slopes. With
    `spreads`, u may have one channel from which the kernel makes several.
    """
    check_bounded(kernel)
    description = kernel._describe()
    factor = _gain(description, like)
    if (g := description.g) is not None:
        factor, spreads = factor * network_bound(g, like), _gives_one_channel(g, spreads)
    ones, weights = like.new_ones(domain._meshes(), 1, *domain.shape), domain._measure(like)
    if description.profile is not None and description.profile.is_bump:
        rows = kernel_integral(description.kernel, ones, domain, radius=radius)
        return factor * rows.flatten(1).amax(1)
    slopes = _slopes(description, domain, like, spreads)
    if isinstance(slopes, Tensor):
        return factor * slopes * weights.flatten(1).sum(1)
    squared = kernels.Linear(lambda x, y: slopes(x, y).square())
    rows = kernel_integral(squared, ones, domain, radius=radius)
    total = (rows * weights).flatten(2).sum(2).amax(1)
    return factor * total.clamp(min=torch.finfo(total.dtype).tiny).sqrt()


def steepest(kernel: Kernel, domain: Domain, like: Tensor, spreads: bool = False) -> float:
    """The largest slope on any pair of points."""
    check_bounded(kernel)
    description = kernel._describe()
    factor = float(_gain(description, like))
    if (g := description.g) is not None:
        factor, spreads = (
            times(factor, float(network_bound(g, like))),
            _gives_one_channel(g, spreads),
        )
    slopes = _slopes(description, domain, like, spreads)
    return times(
        factor, float(slopes) if isinstance(slopes, Tensor) else largest(slopes, domain, like)
    )


def _gain(description: Description, like: Tensor) -> Tensor:
    if isinstance(gain := description.gain, Tensor):
        return gain.to(like).abs().max()
    return like.new_full((), 1 if gain is None else abs(gain))


def largest(function: Callable[[Tensor, Tensor], Tensor], domain: Domain, like: Tensor) -> float:
    """Over all pairs of points, where NaN counts as infinity."""
    x = domain._coordinates_for_users(like)
    peaks = [
        function(x[:, piece, None], x[:, None]).nan_to_num(math.inf, math.inf).max()
        for piece in tiles(x.shape[1], 64 * x.shape[0] * x.shape[1])
    ]
    return float(torch.stack(peaks).max())


def volterra_bounds(reach: float) -> tuple[float, float]:
    """Of u + K(u) for a strictly causal K, where `reach` is its steepest slope times the volume.

    The lower one is Gronwall's.
    """
    return math.exp(-reach), 1 + reach / math.sqrt(2)


def _gives_one_channel(g: Any, otherwise: bool) -> bool:
    layers = [stage for stage in stages(g) if isinstance(stage, nn.Linear)]
    return layers[-1].out_features == 1 if layers else otherwise


def _slopes(description: Description, domain: Domain, like: Tensor, spreads: bool) -> Slopes:
    kernel, network = description.kernel, description.network
    if description.profile is not None and description.profile.is_bump:
        return like.new_ones(())
    if network is not None and not description.is_linear_after_g:
        return network_bound(network.net, like, _columns_of_u(network, domain._dimension))
    if description.ridges is not None:
        return _ridge_slopes(kernel, description.ridges, like, spreads)
    formula, is_flat = pinned(kernel), network is not None and network.output == "matrix"

    def sizes(x: Tensor, y: Tensor) -> Tensor:
        k = formula(x, y)
        if k.dim() > x.dim() or is_flat or spreads:  # the Frobenius norm of a matrix
            return torch.linalg.vector_norm(k.flatten(x.dim() - 1), dim=-1, keepdim=True)
        return k.abs()

    return lambda x, y: call_at_coordinates(kernel, sizes, (x, y), (), like.dtype)


def _columns_of_u(network: Network, dimension: int) -> list[slice]:
    count = sum(name.startswith("u") for name in network.inputs)
    first = next((stage for stage in stages(network.net) if isinstance(stage, nn.Linear)), None)
    if first is None or count == 0:
        return [slice(None)] * count
    channels = (first.in_features - dimension * (len(network.inputs) - count)) // count
    columns, start = [], 0
    for name in network.inputs:
        if name.startswith("u"):
            columns.append(slice(start, start + channels))
        start += channels if name.startswith("u") else dimension
    return columns


def _ridge_slopes(kernel: Kernel, ridges: Ridges, like: Tensor, spreads: bool) -> Slopes:
    """The slope of t act(z) is act(z) + (z - b) act'(z), whatever a is."""
    base, rate = (1.1, 0.25)
    if ridges.activation == "wire":
        base, rate = 1.74 + 0.43 * ridges.omega, ridges.omega

    def sizes(x: Tensor, y: Tensor) -> Tensor:
        c, a, b = ridges.coefficients(x, y)
        each = (c.abs() * (base + rate * b.abs()) * torch.ones_like(a)).sum(-1)
        return torch.linalg.vector_norm(each, dim=-1, keepdim=True) if spreads else each

    if not ridges.are_constant:
        return lambda x, y: call_at_coordinates(kernel, sizes, (x, y), (), like.dtype)
    point = like.new_zeros(1, 1, 1, 1)
    return sizes(point, point).max()

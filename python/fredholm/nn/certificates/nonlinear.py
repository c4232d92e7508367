"""Proofs for W u + K(u) + b without its matrix: by contraction, causality or coercivity."""

import math

import torch
from torch import Tensor

from ...domains import Domain
from ...ops.pointwise.activation import recognized
from ..kernel_integral import KernelIntegral
from ..operator_layer import OperatorLayer
from .certificate import Certificate, proved
from .linear import singular_bounds
from .lipschitz import largest, steepest, volterra_bounds
from .networks import Unbounded
from .operators import (
    causal_geometry,
    is_plain_sum,
    may_spread,
    operator_bound,
    weight_of,
    weight_ratio,
)


def proof(layer: OperatorLayer, domain: Domain, like: Tensor) -> Certificate | None:
    low, high = singular_bounds([weight_of(layer, domain, like)])
    slope = operator_bound(layer.integral, domain, like)
    verdict = "bijective" if layer.in_channels == layer.out_channels else "injective"
    if slope < low * (1 - 1e-9):
        reason = f"a contraction at the rate {slope / low:.3g}"
        return proved(verdict, low - slope, high + slope, reason, like)
    integral = layer.integral
    if low == 0 or not is_plain_sum(integral) or not _is_causal(integral):
        return None
    try:
        rate = steepest(integral.kernel, domain, like, may_spread(integral)) / low
    except Unbounded:
        rate = math.inf
    rest = 1.0  # what a point's own term leaves of W
    if integral.causal is True:
        rest = 1 - rate * _own_weight(integral, domain, like)
        if not rest > 1e-9:
            return None
    volume = float(domain._measure(like).sum()) * weight_ratio(integral, domain, like)
    lower = low * rest * volterra_bounds(rate * volume / rest)[0]
    return proved(verdict, lower, high + slope, "causality", like)


def _is_causal(integral: KernelIntegral) -> bool:
    """With u(x) in the kernel, two inputs can have the same image."""
    description = integral.kernel._describe()
    return bool(integral.causal) and not (description.reads_queries or description.is_singular)


def _own_weight(integral: KernelIntegral, domain: Domain, like: Tensor) -> float:
    """The largest that a point and its duplicates have in its own sum."""
    geometry = causal_geometry(integral, domain, like)
    own, other = geometry.keys.query_keys, geometry.keys.source_keys
    assert own is not None and other is not None
    weights = own[0].chunk(2, 1)[1].prod(1) * geometry.sources.weights[0, :, 0]
    groups = other[0].nan_to_num().unique(dim=0, return_inverse=True)[1]
    return float(torch.zeros_like(weights).index_add(0, groups, weights).max())


def is_coercive(layer: OperatorLayer, domain: Domain, like: Tensor) -> bool:
    """Whether K grows more slowly than W u, which makes the layer onto but not injective."""
    low = singular_bounds([weight_of(layer, domain, like)])[0]
    integral = layer.integral
    if layer.in_channels != layer.out_channels or low == 0 or not is_plain_sum(integral):
        return False
    description = integral.kernel._describe()
    if description.g is not None:
        return (recognized(description.g) or [None])[0] in ("tanh", "sigmoid") and math.isfinite(
            operator_bound(integral, domain, like)
        )
    if (ridges := description.ridges) is None or description.is_singular:
        return False

    def total(x: Tensor, y: Tensor) -> Tensor:
        c, a, b = ridges.coefficients(x, y)
        return (c.abs() * torch.ones_like(a) * torch.ones_like(b)).sum(-1)

    def widest(x: Tensor, y: Tensor) -> Tensor:
        _, a, _ = ridges.coefficients(x, y)
        return 1 / a.abs()

    size = largest(total, domain, like)
    is_wire = ridges.activation == "wire" and not description.reads_queries
    if is_wire and math.isfinite(size + largest(widest, domain, like)):
        return True  # since K is bounded
    return size * float(domain._measure(like).sum()) * weight_ratio(integral, domain, like) < low

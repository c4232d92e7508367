"""Proved Lipschitz bounds of layers and models in weighted L2."""

import math
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ..._common.user_code import is_exactly
from ...domains import Domain
from ...ops.coefficients.groups import groups_of
from ...ops.coefficients.modes import gram_bound
from ...ops.integral.geometry import Demands, Geometry, Reach, geometry_of
from ...ops.pointwise.activation import recognized
from ..fields import field
from ..finite_rank import FiniteRank
from ..kernel_integral import KernelIntegral
from ..lifting import PointwiseNetwork
from ..neural_operator import NeuralOperator
from ..operator_layer import OperatorLayer
from .certificate import times
from .lipschitz import kernel_bound
from .networks import Unbounded, activation_bound, matrix_bound, unwrapped


@torch.no_grad()
def operator_bound(module: Any, domain: Domain, like: Tensor) -> float:
    """For a module of (u, domain). It is infinite if none is known."""
    module = unwrapped(module)
    if getattr(module, "condition_features", 0):
        return math.inf
    if is_exactly(module, FiniteRank) and not module.padding:
        return _coupling_bound(module) * gram_bound(module.basis, domain, like)
    if is_plain_sum(module):
        try:
            bound = kernel_bound(
                module.kernel, domain, like, module.radius, may_spread(module)
            ).max()
        except Unbounded:
            return math.inf
        return float(bound.nan_to_num(math.inf, math.inf)) * weight_ratio(module, domain, like)
    if is_exactly(module, OperatorLayer) and (activation := activation_of(module)):
        linear = float(matrix_bound(weight_of(module, domain, like)))
        inner = linear + operator_bound(module.integral, domain, like)
        return times(activation_bound(*activation), inner)
    if is_exactly(module, PointwiseNetwork):
        linears = (module.first, module.second)
        if not all(is_exactly(part, nn.Linear) for part in linears):
            return math.inf
        norms = [float(matrix_bound(part.weight)) for part in linears]
        return times(activation_bound("gelu", 0), *norms)
    if is_exactly(module, NeuralOperator):
        parts = (module.lifting, *module.layers, module.projection)
        return times(*[operator_bound(part, domain, like) for part in parts])
    if certifies_itself(module):
        return module._certify_within(domain, like, None, None).upper
    return math.inf


def is_plain_sum(module: Any) -> TypeGuard[KernelIntegral]:
    """Whether it sums its kernel over some of the pairs of points, as the bounds assume."""
    if not is_exactly(module, KernelIntegral):
        return False
    return module.reduce == "sum" and not (module.periodic or module.singular)


def may_spread(integral: KernelIntegral) -> bool:
    return integral.in_channels is None or integral.in_channels == 1 != integral.out_channels


def certifies_itself(module: nn.Module) -> bool:
    """Whether it is an invertible layer that computes what its certificate speaks of."""
    for kind in type(module).__mro__:
        if "_certify" in vars(kind) or "_certify_within" in vars(kind):
            return is_exactly(module, kind, ("forward", "_push"))
    return False


def activation_of(layer: OperatorLayer) -> tuple[str, float] | None:
    """Its name and slope, if it is a known one."""
    given = layer.activation
    known = (given, layer.negative_slope) if isinstance(given, str) else recognized(given)
    return ("relu", 0.0) if known == ("leaky_relu", 0) else known


def weight_of(layer: OperatorLayer, domain: Domain, like: Tensor) -> Tensor:
    """W as (out, in), or at the present points as (points, out, in)."""
    if isinstance(layer.weight, Tensor):
        return layer.weight.to(like.dtype)
    shape = (layer.out_channels, layer.in_channels)
    matrices = field("weight", layer.weight, domain, like, shape).flatten(3).movedim(3, 1)
    matrices, weights = torch.broadcast_tensors(
        matrices, domain._measure(like).flatten(1)[..., None, None]
    )
    return matrices[weights[..., 0, 0] != 0]


def causal_geometry(integral: KernelIntegral, domain: Domain, like: Tensor) -> Geometry:
    return geometry_of(
        Demands.of(integral.kernel._describe()), domain, domain, like, Reach(causal=True)
    )


def weight_ratio(integral: KernelIntegral, domain: Domain, like: Tensor) -> float:
    """How far a causal rule's weights exceed the domain's."""
    if integral.causal is not True:
        return 1.0
    used = causal_geometry(integral, domain, like).sources.weights[..., 0]
    return float((used / domain._measure(like).flatten(1)).nan_to_num(0).max())


def _coupling_bound(layer: FiniteRank) -> float:
    if layer.coupling == "low_rank":
        return float(matrix_bound(layer.left.flatten(0, 1)) * matrix_bound(layer.right.flatten(1)))
    if layer.coupling == "dense":
        return float(matrix_bound(layer.weight.flatten(2).flatten(0, 1)))
    return float(matrix_bound(mode_blocks(layer)))


def mode_blocks(layer: FiniteRank) -> Tensor:
    """A diagonal or convolution coupling as (*groups, out, in), in float64."""
    groups = groups_of(layer.basis, layer.coupling)
    rank = len(groups.shape)
    return groups.acting(layer.weight.double().movedim((1, 0), (rank, rank + 1)))

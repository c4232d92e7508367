"""The fused layer: activation(weight u + term + bias), forward and backward in one pass each.

With a spec, `term` holds coefficients that are expanded on the way. With the spec "", it already
has the shape of the output. Backward recomputes the pre-activation, so only the inputs are saved.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import backend
from ..activation import activate, activation_code, activation_slope
from ..pointwise import input_gradient, linear, linear_gradients
from ..registration import Shape, define, expect
from .plan import Plan, plan_for
from .plan_direct import DirectPlan
from .transform import check_coefficients, expand, project


def _shape(
    u: Tensor, weight: Tensor, bias: Tensor, term: Tensor, spec: str, activation: str, _: float
) -> Shape:
    activation_code(activation)
    if u.dim() < 3 or weight.dim() != 2:
        raise ValueError(
            f"u has shape {tuple(u.shape)} and weight {tuple(weight.shape)}, not (batch, in, ...) "
            "and (out, in)."
        )
    shape = (u.shape[0], weight.shape[0], *u.shape[2:])
    expect("weight", weight, (shape[1], u.shape[1]))
    expect("bias", bias, shape[1:2])
    expect("the integral's result", term, (*shape[:2], *term.shape[2:]) if spec else shape)
    if spec:
        check_coefficients(term, spec, shape[2:])
    return shape


def _backward_shapes(grad: Tensor, *args: Any) -> list[Shape]:
    expect("grad", grad, _shape(*args[:-1]))
    return [args[0].shape if args[-1] else (0,), *[t.shape for t in args[1:4]]]


def _fields(
    plan: Plan | None,
    out: Tensor,
    u: Tensor,
    weight: Tensor,
    bias: Tensor,
    term: Tensor,
    activation: str,
    slope: float,
) -> tuple[Any, ...]:
    """The fields of Layer in csrc/spectral/args.h, for a `term` that `_prepared` gave."""
    if isinstance(plan, DirectPlan):
        axis, rows = plan.axes[-1], math.prod(u.shape[2:-1])
    else:
        axis, rows = (None, 0, math.prod(u.shape[2:]), 0, 0, False), 1
    arrays = (t.contiguous() for t in (u, weight, bias, term, out))
    return (*arrays, axis, *u.shape[:2], len(weight), rows, activation_code(activation), slope)


def _prepared(plan: Plan | None, term: Tensor) -> Tensor:
    if plan is None:
        return term
    return plan.expand_leading(term) if isinstance(plan, DirectPlan) else plan.expand(term)


def _native(
    shape: Shape,
    u: Tensor,
    weight: Tensor,
    bias: Tensor,
    term: Tensor,
    spec: str,
    activation: str,
    slope: float,
) -> tuple[Tensor, str] | None:
    if not backend.takes_channels(u, *weight.shape):
        return None
    plan = plan_for(spec, u.shape[2:], u) if spec else None
    term, out = _prepared(plan, term), u.new_empty(shape)
    backend.call("layer", u, _fields(plan, out, u, weight, bias, term, activation, slope))
    return out, plan.path if plan else "native"


def _backward_native(
    shapes: list[Shape],
    grad: Tensor,
    u: Tensor,
    weight: Tensor,
    bias: Tensor,
    term: Tensor,
    spec: str,
    activation: str,
    slope: float,
    need_u: bool,
) -> tuple[tuple[Tensor, ...], str] | None:
    if not backend.takes_channels(u, *weight.shape):
        return None
    plan = plan_for(spec, u.shape[2:], u) if spec else None
    term = _prepared(plan, term)
    grad_u, grad_weight, grad_bias, grad_term = (u.new_empty(s) for s in (*shapes[:3], term.shape))
    fields = _fields(plan, grad, u, weight, bias, term, activation, slope)
    backend.call(
        "layer_backward", u, fields, grad_u if need_u else None, grad_weight, grad_bias, grad_term
    )
    if plan is not None:
        grad_term = (
            plan.project_leading(grad_term)
            if isinstance(plan, DirectPlan)
            else plan.project(grad_term)
        )
    return (grad_u, grad_weight, grad_bias, grad_term), plan.path if plan else "native"


def _preactivation(u: Tensor, weight: Tensor, bias: Tensor, term: Tensor, spec: str) -> Tensor:
    return linear(u, weight, bias) + (expand(term, spec, u.shape[2:]) if spec else term)


def _reference(
    u: Tensor, weight: Tensor, bias: Tensor, term: Tensor, spec: str, activation: str, slope: float
) -> Tensor:
    return activate(_preactivation(u, weight, bias, term, spec), activation, slope)


def _backward_reference(
    grad: Tensor,
    u: Tensor,
    weight: Tensor,
    bias: Tensor,
    term: Tensor,
    spec: str,
    activation: str,
    slope: float,
    need_u: bool,
) -> tuple[Tensor, ...]:
    dz = grad * activation_slope(_preactivation(u, weight, bias, term, spec), activation, slope)
    return (
        input_gradient(dz, weight, need_u),
        *linear_gradients(dz, u),
        project(dz, spec) if spec else dz,
    )


def _vjp(needs: Sequence[bool], *args: Any) -> tuple[Tensor | None, ...]:
    grad_u, *others = _layer_backward(*args, needs[0])
    return (grad_u if needs[0] else None, *others)


_ARGUMENTS = (
    "Tensor u, Tensor weight, Tensor bias, Tensor term, str spec, str activation, float slope"
)

layer = define(
    f"layer({_ARGUMENTS}) -> Tensor",
    shapes=_shape,
    native=_native,
    reference=_reference,
    vjp=_vjp,
    batched=(0, 3),
)
_layer_backward = define(
    f"layer_backward(Tensor grad, {_ARGUMENTS}, bool need_u) -> (Tensor, Tensor, Tensor, Tensor)",
    shapes=_backward_shapes,
    native=_backward_native,
    reference=_backward_reference,
)

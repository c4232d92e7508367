"""The fused layer: activation(weight u + term + bias), forward and backward in one pass each.

With a spec, `term` holds coefficients that are expanded on the way. With the spec "", it already
has the shape of the output. Backward recomputes the pre-activation, so only the inputs are saved.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...domains.axes.rules import coarser_count
from ..dispatch import backend
from ..dispatch.autograd import Gradients, Needs
from ..dispatch.choice import Choice
from ..dispatch.narrow import is_narrow
from ..dispatch.precision import check_precision
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Shape, define, expect, expect_shape
from ..pointwise.activation import (
    activate,
    activation_code,
    activation_slope,
    has_kink,
    pulled_back,
)
from ..pointwise.linear import affine, input_gradient, linear, linear_gradients, weight_gradient
from ..pointwise.products import factor_dtype, product
from .plan import PLAN_PATHS, Plan, paths_for, plan_for
from .plan_direct import DirectPlan
from .sampling import parse
from .transform import check_coefficients, expand, project


class Layer(NamedTuple):
    u: Tensor
    weight: Tensor
    bias: Tensor
    term: Tensor
    spec: str
    activation: str
    slope: float
    precision: str


class _Backward(NamedTuple):
    grad: Tensor
    of: Layer
    need_u: bool


def layer_shape(
    u: Tensor, weight: Tensor, bias: Tensor, term_shape: Sequence[int], spec: str
) -> Shape:
    if u.dim() < 3 or weight.dim() != 2:
        raise ValueError(
            f"u has shape {tuple(u.shape)} and weight {tuple(weight.shape)}, not (batch, in, ...) "
            "and (out, in)."
        )
    shape = (u.shape[0], weight.shape[0], *u.shape[2:])
    expect("weight", weight, (shape[1], u.shape[1]))
    expect("bias", bias, shape[1:2])
    expect_shape(
        "the integral's result", term_shape, (*shape[:2], *term_shape[2:]) if spec else shape
    )
    if spec:
        check_coefficients(term_shape, spec, shape[2:])
    return shape


def _shape(a: Layer) -> Shape:
    activation_code(a.activation)
    check_precision(a.precision)
    return layer_shape(a.u, a.weight, a.bias, a.term.shape, a.spec)


def _backward_shapes(b: _Backward) -> list[Shape]:
    grad, a, need_u = b
    expect("grad", grad, _shape(a))
    return [a.u.shape if need_u else (0,), a.weight.shape, a.bias.shape, a.term.shape]


def fields_of(plan: Plan | None, a: Layer, term: Tensor, out: Tensor) -> tuple[Any, ...]:
    """The fields of Layer in csrc/spectral/args.h, for a `term` that `prepared` gave."""
    batch, channels, *nodes = a.u.shape
    if isinstance(plan, DirectPlan):
        axis, rows = plan.axes[-1], math.prod(nodes[:-1])
    else:
        axis, rows = (None, 0, math.prod(nodes), 0, 0, False), 1
    arrays = [t.contiguous() for t in (a.u, a.weight, a.bias, term, out)]
    sizes = (batch, channels, a.weight.shape[0], rows)
    return (*arrays, axis, *sizes, activation_code(a.activation), a.slope)


def prepared(path: str, a: Layer) -> tuple[Plan | None, Tensor] | None:
    """The plan, and the term as the kernel takes it. None if there is no such path."""
    if not backend.takes_channels(a.u, *a.weight.shape):
        return None
    if not a.spec:
        return (None, a.term) if path == "native" else None
    if (plan := plan_for(path, a.spec, a.u.shape[2:], a.u)) is None:
        return None
    if isinstance(plan, DirectPlan):
        return plan, plan.expand_leading(a.term)
    return plan, plan.expand(a.term)


def _native(path: str, a: Layer) -> Tensor | None:
    if (found := prepared(path, a)) is None:
        return None
    (plan, term), u = found, a.u
    out = u.new_empty((u.shape[0], a.weight.shape[0], *u.shape[2:]))
    precision = backend.precision_for(u, a.precision)
    backend.call("layer", u, fields_of(plan, a, term, out), precision=precision)
    return out


def _backward_native(path: str, b: _Backward) -> tuple[Tensor, ...] | None:
    grad, a, need_u = b
    if (found := prepared(path, a)) is None:
        return None
    (plan, term), u = found, a.u
    grad_u = u.new_empty(u.shape if need_u else 0)
    grad_weight, grad_bias, grad_term = [t.new_empty(t.shape) for t in (a.weight, a.bias, term)]
    backend.call(
        "layer_backward",
        u,
        fields_of(plan, a, term, grad),
        grad_u if need_u else None,
        grad_weight,
        grad_bias,
        grad_term,
        precision=backend.precision_for(u, a.precision),
    )
    return grad_u, grad_weight, grad_bias, term_gradient(plan, grad_term)


def term_gradient(plan: Plan | None, grad: Tensor) -> Tensor:
    """From that of the term that `prepared` gave."""
    if isinstance(plan, DirectPlan):
        return plan.project_leading(grad)
    return grad if plan is None else plan.project(grad)


def _factors(a: Layer) -> tuple[Tensor, Tensor]:
    dtype = factor_dtype(a.u, a.precision)
    return a.u.flatten(2).to(dtype), a.weight.to(dtype)


def _summed(a: Layer, u: Tensor, weight: Tensor) -> Tensor:
    """The pre-activation by torch's product. The expansion takes its own best path."""
    term = expand.direct(a.term, a.spec, list(a.u.shape[2:])) if a.spec else a.term
    return affine(u, weight, a.bias).view(term.shape).add_(term)


def _matmul(a: Layer) -> Tensor:
    return activate(_summed(a, *_factors(a)), a.activation, a.slope)


def _backward_matmul(b: _Backward) -> tuple[Tensor, ...]:
    grad, a, need_u = b
    u, weight = _factors(a)
    if a.activation != "identity":
        grad = pulled_back(grad, _summed(a, u, weight), a.activation, a.slope)
    elif not a.spec:
        grad = grad.clone()  # it becomes an output
    rounded = grad.flatten(2).to(u.dtype)
    return (
        product(weight.T, rounded).view(a.u.shape) if need_u else grad.new_empty(0),
        weight_gradient(rounded, u),
        grad.flatten(2).sum((0, 2)),
        project.direct(grad, a.spec) if a.spec else grad,
    )


def _preactivation(a: Layer) -> Tensor:
    term = expand(a.term, a.spec, a.u.shape[2:]) if a.spec else a.term
    return linear(a.u, a.weight, a.bias) + term


def _reference(a: Layer) -> Tensor:
    return activate(_preactivation(a), a.activation, a.slope)


def _backward_reference(b: _Backward) -> tuple[Tensor, ...]:
    grad, a, need_u = b
    dz = grad * activation_slope(_preactivation(a), a.activation, a.slope)
    return (
        input_gradient(dz, a.weight, need_u),
        *linear_gradients(dz, a.u),
        project(dz, a.spec) if a.spec else dz,
    )


def _order(a: Layer) -> Sequence[str]:
    if not a.spec:
        return ("native", "matmul")
    order = paths_for(a.spec, a.u.shape[2:])
    return order if "matmul" in order else (*order, "matmul")


def _window(a: Layer) -> tuple[slice, ...]:
    """Some samples, and if one is too much, a coarser first axis."""
    batch, _, first, *others = a.u.shape
    each = max(a.weight.shape) * math.prod(others)
    kept = fitting(first, each)
    if a.spec and kept < first:
        kept = min(first, coarser_count(parse(a.spec).rules[0], kept))
    return slice(fitting(batch, each * first)), slice(None), slice(kept)


def _cut(a: Layer) -> Layer:
    window = _window(a)
    return a._replace(u=a.u[window], term=a.term[window[0] if a.spec else window])


def _vjp(a: Layer, needs: Needs, grad: Tensor) -> Gradients:
    return dict(zip(_TENSORS, layer_backward(grad, a, needs.u), strict=True))


def _candidates(native: Callable[..., Any], matmul: Callable[..., Any]) -> dict[str, Any]:
    return {path: functools.partial(native, path) for path in PLAN_PATHS} | {"matmul": matmul}


def _grid(a: Layer) -> tuple[int, ...]:
    return tuple(a.u.shape[2:]) if a.spec else ()


_TENSORS = ("u", "weight", "bias", "term")

layer = define(
    "layer",
    Layer,
    shapes=_shape,
    compute=Choice(
        "layer",
        _reference,
        _candidates(_native, _matmul),
        Probe(_cut, data=_TENSORS, exact=_grid),
        order=_order,
        narrow=lambda a: is_narrow(a.u),
    ),
    vjp=_vjp,
    batched=("u", "term"),
)
layer_backward = define(
    "layer_backward",
    _Backward,
    outputs=len(_TENSORS),
    shapes=_backward_shapes,
    compute=Choice(
        "layer_backward",
        _backward_reference,
        _candidates(_backward_native, _backward_matmul),
        Probe(
            lambda b: b._replace(grad=b.grad[_window(b.of)], of=_cut(b.of)),
            data=("grad", *_TENSORS),
            exact=lambda b: _grid(b.of),
            jumps=lambda b: has_kink(b.of.activation),
        ),
        order=lambda b: _order(b.of),
        narrow=lambda b: is_narrow(b.of.u),
    ),
)

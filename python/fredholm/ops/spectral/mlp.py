"""The pointwise network weight2 activation(weight1 u + bias1) + bias2: lifting and projection.

Its hidden layer is never stored; backward recomputes it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activation import activate, activation_code, activation_slope, has_kink, pulled_back
from ..dispatch import backend
from ..dispatch.choice import Choice
from ..dispatch.precision import check_precision
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Needs, Shape, define, expect
from ..pointwise import affine, input_gradient, linear, linear_gradients, weight_gradient
from ..products import chunks, factor_dtype, product

Block = tuple[slice, slice, slice]


class _Network(NamedTuple):
    """The op's arguments."""

    u: Tensor
    weight1: Tensor
    bias1: Tensor
    weight2: Tensor
    bias2: Tensor
    activation: str
    slope: float
    precision: str

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        return self.weight1, self.bias1, self.weight2, self.bias2

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.u.shape[1], self.bias1.shape[0], self.bias2.shape[0]

    @property
    def shape(self) -> Shape:
        return (self.u.shape[0], self.bias2.shape[0], *self.u.shape[2:])


def _parse_backward(args: Sequence[Any]) -> tuple[_Network, bool]:
    *others, need_u, precision = args
    return _Network._make((*others, precision)), need_u


def _shape(*args: Any) -> Shape:
    a = _Network(*args)
    activation_code(a.activation)
    check_precision(a.precision)
    if a.u.dim() < 3 or a.bias1.dim() != 1 or a.bias2.dim() != 1:
        raise ValueError(
            f"u has shape {tuple(a.u.shape)}, but it must be (batch, in, ...), with vectors as "
            "biases."
        )
    expect("weight1", a.weight1, (*a.bias1.shape, a.u.shape[1]))
    expect("weight2", a.weight2, (*a.bias2.shape, *a.bias1.shape))
    return a.shape


def _backward_shapes(grad: Tensor, *args: Any) -> list[Shape]:
    a, need_u = _parse_backward(args)
    expect("grad", grad, _shape(*a))
    return [a.u.shape if need_u else (0,), *[t.shape for t in a.parameters]]


def _fields(a: _Network, out: Tensor) -> tuple[Any, ...]:
    """The fields of Mlp in csrc/spectral/args.h."""
    arrays = [t.contiguous() for t in (a.u, *a.parameters, out)]
    sizes = (a.u.shape[0], *a.channels, math.prod(a.u.shape[2:]))
    return (*arrays, *sizes, activation_code(a.activation), a.slope)


def _native(*args: Any) -> Tensor | None:
    a = _Network(*args)
    if not backend.takes_channels(a.u, *a.channels):
        return None
    out = a.u.new_empty(a.shape)
    backend.call("mlp", out, _fields(a, out), precision=backend.precision_for(out, a.precision))
    return out


def _backward_native(grad: Tensor, *args: Any) -> tuple[Tensor, ...] | None:
    a, need_u = _parse_backward(args)
    if not backend.takes_channels(a.u, *a.channels):
        return None
    grad_u = grad.new_empty(a.u.shape if need_u else 0)
    grads = [grad.new_empty(t.shape) for t in a.parameters]
    backend.call(
        "mlp_backward",
        grad,
        _fields(a, grad),
        grad_u if need_u else None,
        *grads,
        precision=backend.precision_for(grad, a.precision),
    )
    return (grad_u, *grads)


def _blocks(a: _Network) -> Iterator[Block]:
    """Chunks of (batch, channels, points): several samples, or a part of one."""
    points, widest = math.prod(a.u.shape[2:]), max(a.channels)
    for samples in chunks(len(a.u), widest * points, a.u):
        for piece in chunks(points, widest, a.u):
            yield samples, slice(None), piece


def _matmul(*args: Any) -> Tensor:
    a = _Network(*args)
    dtype, flat = factor_dtype(a.u, a.precision), a.u.flatten(2)
    first, second, out = a.weight1.to(dtype), a.weight2.to(dtype), flat.new_empty(a.shape)
    for block in _blocks(a):
        hidden = activate(affine(flat[block].to(dtype), first, a.bias1), a.activation, a.slope)
        torch.add(product(second, hidden.to(dtype)), a.bias2[:, None], out=out.flatten(2)[block])
    return out


def _backward_matmul(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    a, need_u = _parse_backward(args)
    dtype, flat, grad = factor_dtype(a.u, a.precision), a.u.flatten(2), grad.flatten(2)
    first, second = a.weight1.to(dtype), a.weight2.to(dtype)
    grad_u = grad.new_empty(a.u.shape if need_u else 0)
    of_first, of_bias, of_second = (t.new_zeros(t.shape) for t in (a.weight1, a.bias1, a.weight2))
    for block in _blocks(a):
        u, upstream = flat[block].to(dtype), grad[block].to(dtype)
        z = affine(u, first, a.bias1)
        of_second += weight_gradient(upstream, activate(z, a.activation, a.slope).to(dtype))
        dz = pulled_back(product(second.T, upstream), z, a.activation, a.slope)
        of_bias += dz.sum((0, 2))
        dz = dz.to(dtype)
        of_first += weight_gradient(dz, u)
        if need_u:
            grad_u.flatten(2)[block] = product(first.T, dz)
    return grad_u, of_first, of_bias, of_second, grad.sum((0, 2))


def _reference(*args: Any) -> Tensor:
    a = _Network(*args)
    hidden = activate(linear(a.u, a.weight1, a.bias1), a.activation, a.slope)
    return linear(hidden, a.weight2, a.bias2)


def _backward_reference(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    a, need_u = _parse_backward(args)
    z = linear(a.u, a.weight1, a.bias1)
    dz = linear(grad, a.weight2.T) * activation_slope(z, a.activation, a.slope)
    return (
        input_gradient(dz, a.weight1, need_u),
        *linear_gradients(dz, a.u),
        *linear_gradients(grad, activate(z, a.activation, a.slope)),
    )


def _window(a: _Network) -> Block:
    batch, _, first, *others = a.u.shape
    each = max(a.channels) * math.prod(others)
    return slice(fitting(batch, each * first)), slice(None), slice(fitting(first, each))


def _cut(u: Tensor, *others: Any) -> tuple[Any, ...]:
    return (u[_window(_Network(u, *others))], *others)


def _cut_backward(grad: Tensor, u: Tensor, *others: Any) -> tuple[Any, ...]:
    window = _window(_parse_backward((u, *others))[0])
    return (grad[window], u[window], *others)


def _vjp(needs: Needs, *args: Any) -> tuple[Tensor | None, ...]:
    *given, precision = args
    grad_u, *others = _mlp_backward(*given, needs.u, precision)
    return (grad_u if needs.u else None, *others)


_ARGUMENTS = "Tensor u, Tensor w1, Tensor b1, Tensor w2, Tensor b2, str activation, float slope"

mlp = define(
    f"mlp({_ARGUMENTS}, str precision) -> Tensor",
    shapes=_shape,
    compute=Choice(
        "mlp", _reference, {"native": _native, "matmul": _matmul}, Probe(_cut, data=range(5))
    ),
    vjp=_vjp,
    batched=(0,),
    replays=True,
)
_mlp_backward = define(
    f"mlp_backward(Tensor grad, {_ARGUMENTS}, bool need_u, str precision) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    shapes=_backward_shapes,
    compute=Choice(
        "mlp_backward",
        _backward_reference,
        {"native": _backward_native, "matmul": _backward_matmul},
        Probe(
            _cut_backward,
            data=range(6),
            jumps=lambda _, *args: has_kink(_parse_backward(args)[0].activation),
        ),
    ),
    replays=True,
)

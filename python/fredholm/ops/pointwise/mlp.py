"""The pointwise network weight2 activation(weight1 u + bias1) + bias2: lifting and projection.

Its hidden layer is never stored; backward recomputes it.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import backend
from ..dispatch.autograd import Gradients, Needs
from ..dispatch.choice import Choice
from ..dispatch.narrow import is_narrow
from ..dispatch.precision import check_precision
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Shape, define, expect
from .activation import activate, activation_code, activation_slope, has_kink, pulled_back
from .linear import affine, input_gradient, linear, linear_gradients, weight_gradient
from .products import chunks, factor_dtype, product

Block = tuple[slice, slice, slice]


class _Network(NamedTuple):
    u: Tensor
    weight1: Tensor
    bias1: Tensor
    weight2: Tensor
    bias2: Tensor
    activation: str
    slope: float
    precision: str
    narrows: bool = False  # its output

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        return self.weight1, self.bias1, self.weight2, self.bias2

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.u.shape[1], self.bias1.shape[0], self.bias2.shape[0]

    @property
    def shape(self) -> Shape:
        return (self.u.shape[0], self.bias2.shape[0], *self.u.shape[2:])


class _Backward(NamedTuple):
    grad: Tensor
    of: _Network
    need_u: bool


def _shape(a: _Network) -> Shape:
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


def _backward_shapes(b: _Backward) -> list[Shape]:
    grad, a, need_u = b
    expect("grad", grad, _shape(a))
    return [a.u.shape if need_u else (0,), *[t.shape for t in a.parameters]]


def _fields(a: _Network, out: Tensor) -> tuple[Any, ...]:
    """The fields of Mlp in csrc/spectral/args.h."""
    arrays = [t.contiguous() for t in (a.u, *a.parameters, out)]
    sizes = (a.u.shape[0], *a.channels, math.prod(a.u.shape[2:]))
    return (*arrays, *sizes, activation_code(a.activation), a.slope)


def _native(a: _Network) -> Tensor | None:
    if not backend.takes_channels(a.u, *a.channels):
        return None
    is_direct = a.narrows and backend.takes_narrow(a.u, a.precision)
    out = a.bias2.new_empty(a.shape, dtype=torch.bfloat16 if is_direct else None)
    backend.call("mlp", out, _fields(a, out), precision=backend.precision_for(out, a.precision))
    return out


def _backward_native(b: _Backward) -> tuple[Tensor, ...] | None:
    grad, a, need_u = b
    if not backend.takes_channels(a.u, *a.channels):
        return None
    grad_u = a.u.new_empty(a.u.shape if need_u else 0)
    grads = [t.new_empty(t.shape) for t in a.parameters]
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


def _matmul(a: _Network) -> Tensor:
    dtype, flat = factor_dtype(a.u, a.precision), a.u.flatten(2)
    first, second, out = a.weight1.to(dtype), a.weight2.to(dtype), flat.new_empty(a.shape)
    for block in _blocks(a):
        hidden = activate(affine(flat[block].to(dtype), first, a.bias1), a.activation, a.slope)
        torch.add(product(second, hidden.to(dtype)), a.bias2[:, None], out=out.flatten(2)[block])
    return out


def _backward_matmul(b: _Backward) -> tuple[Tensor, ...]:
    grad, a, need_u = b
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


def _reference(a: _Network) -> Tensor:
    hidden = activate(linear(a.u, a.weight1, a.bias1), a.activation, a.slope)
    return linear(hidden, a.weight2, a.bias2)


def _backward_reference(b: _Backward) -> tuple[Tensor, ...]:
    grad, a, need_u = b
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


def _cut(a: _Network) -> _Network:
    return a._replace(u=a.u[_window(a)])


def _vjp(a: _Network, needs: Needs, grad: Tensor) -> Gradients:
    return dict(zip(_TENSORS, _backward(grad, a, needs.u), strict=True))


_TENSORS = ("u", "weight1", "bias1", "weight2", "bias2")

mlp = define(
    "mlp",
    _Network,
    shapes=_shape,
    compute=Choice(
        "mlp",
        _reference,
        {"native": _native, "matmul": _matmul},
        Probe(_cut, data=_TENSORS),
        narrow=lambda a: a.narrows,
    ),
    vjp=_vjp,
    batched=("u",),
    replays=True,
)
_backward = define(
    "mlp_backward",
    _Backward,
    outputs=len(_TENSORS),
    shapes=_backward_shapes,
    compute=Choice(
        "mlp_backward",
        _backward_reference,
        {"native": _backward_native, "matmul": _backward_matmul},
        Probe(
            lambda b: b._replace(grad=b.grad[_window(b.of)], of=_cut(b.of)),
            data=("grad", *_TENSORS),
            jumps=lambda b: has_kink(b.of.activation),
        ),
        narrow=lambda b: is_narrow(b.of.u),
    ),
    replays=True,
)

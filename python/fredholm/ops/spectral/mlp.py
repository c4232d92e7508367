"""The pointwise network weight2 activation(weight1 u + bias1) + bias2: lifting and projection.

Its hidden layer is never stored; backward recomputes it.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import backend
from ..activation import activate, activation_code, activation_slope
from ..pointwise import input_gradient, linear, linear_gradients
from ..registration import Shape, define, expect


def _shape(
    u: Tensor,
    weight1: Tensor,
    bias1: Tensor,
    weight2: Tensor,
    bias2: Tensor,
    activation: str,
    _: float,
) -> Shape:
    activation_code(activation)
    if u.dim() < 3 or bias1.dim() != 1 or bias2.dim() != 1:
        raise ValueError(
            f"u has shape {tuple(u.shape)}, but it must be (batch, in, ...), with vectors as "
            "biases."
        )
    expect("weight1", weight1, (*bias1.shape, u.shape[1]))
    expect("weight2", weight2, (*bias2.shape, *bias1.shape))
    return (u.shape[0], *bias2.shape, *u.shape[2:])


def _backward_shapes(grad: Tensor, *args: Any) -> list[Shape]:
    expect("grad", grad, _shape(*args[:-1]))
    return [args[0].shape if args[-1] else (0,), *[t.shape for t in args[1:5]]]


def _fields(out: Tensor, *args: Any) -> tuple[Any, ...] | None:
    """The fields of Mlp in csrc/spectral/args.h, if the kernels take that many channels."""
    u, _, bias1, _, bias2, activation, slope = args
    channels = (u.shape[1], len(bias1), len(bias2))
    if not backend.takes_channels(u, *channels):
        return None
    arrays = (t.contiguous() for t in (*args[:5], out))
    return (*arrays, len(u), *channels, math.prod(u.shape[2:]), activation_code(activation), slope)


def _native(shape: Shape, u: Tensor, *args: Any) -> tuple[Tensor, str] | None:
    out = u.new_empty(shape)
    if (fields := _fields(out, u, *args)) is None:
        return None
    backend.call("mlp", u, fields)
    return out, "native"


def _backward_native(
    shapes: list[Shape], grad: Tensor, *args: Any
) -> tuple[tuple[Tensor, ...], str] | None:
    if (fields := _fields(grad, *args[:-1])) is None:
        return None
    grads = tuple(grad.new_empty(shape) for shape in shapes)
    backend.call("mlp_backward", grad, fields, grads[0] if args[-1] else None, *grads[1:])
    return grads, "native"


def _reference(
    u: Tensor,
    weight1: Tensor,
    bias1: Tensor,
    weight2: Tensor,
    bias2: Tensor,
    activation: str,
    slope: float,
) -> Tensor:
    return linear(activate(linear(u, weight1, bias1), activation, slope), weight2, bias2)


def _backward_reference(
    grad: Tensor,
    u: Tensor,
    weight1: Tensor,
    bias1: Tensor,
    weight2: Tensor,
    _: Tensor,
    activation: str,
    slope: float,
    need_u: bool,
) -> tuple[Tensor, ...]:
    z = linear(u, weight1, bias1)
    dz = linear(grad, weight2.T) * activation_slope(z, activation, slope)
    return (
        input_gradient(dz, weight1, need_u),
        *linear_gradients(dz, u),
        *linear_gradients(grad, activate(z, activation, slope)),
    )


def _vjp(needs: Sequence[bool], *args: Any) -> tuple[Tensor | None, ...]:
    grad_u, *others = _mlp_backward(*args, needs[0])
    return (grad_u if needs[0] else None, *others)


_ARGUMENTS = "Tensor u, Tensor w1, Tensor b1, Tensor w2, Tensor b2, str activation, float slope"

mlp = define(
    f"mlp({_ARGUMENTS}) -> Tensor",
    shapes=_shape,
    native=_native,
    reference=_reference,
    vjp=_vjp,
    batched=(0,),
)
_mlp_backward = define(
    f"mlp_backward(Tensor grad, {_ARGUMENTS}, bool need_u) -> (Tensor, Tensor, Tensor, Tensor, "
    "Tensor)",
    shapes=_backward_shapes,
    native=_backward_native,
    reference=_backward_reference,
)

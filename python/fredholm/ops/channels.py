"""Two ops over the channels of (batch, channels, points): a normalisation, and a linear map."""

from typing import Any

import torch
from torch import Tensor

from .dispatch import backend
from .dispatch.choice import Choice
from .dispatch.precision import check_precision
from .dispatch.probe import Probe, fitting
from .dispatch.registration import Needs, Op, Shape, define, expect
from .pointwise import weight_gradient
from .products import factor_dtype, product

EPSILON = 1e-5  # as in torch's LayerNorm


def _shape(u: Tensor, *others: Tensor) -> Shape:
    if u.dim() != 3:
        raise ValueError(f"u has shape {tuple(u.shape)}, not (batch, channels, points).")
    for other in others:
        expect("grad", other, u.shape)
    return tuple(u.shape)


def _cut(*tensors: Tensor) -> list[Tensor]:
    batch, channels, points = tensors[0].shape
    return [t[: fitting(batch, channels * points), :, : fitting(points, channels)] for t in tensors]


def _native(u: Tensor, grad: Tensor | None = None) -> Tensor:
    out, upstream = u.new_empty(u.shape), None if grad is None else grad.contiguous()
    backend.call("normalisation", u, u.contiguous(), upstream, out, *u.shape, EPSILON)
    return out


def _reference(u: Tensor, grad: Tensor | None = None) -> Tensor:
    centred = u - u.mean(1, keepdim=True)
    scale = (centred.square().mean(1, keepdim=True) + EPSILON).rsqrt()
    out = centred * scale
    if grad is None:
        return out
    return scale * (grad - grad.mean(1, keepdim=True) - out * (grad * out).mean(1, keepdim=True))


normalised: Op = define(
    "normalised(Tensor u) -> Tensor",  # to the mean 0 and the variance 1 at each point
    shapes=_shape,
    compute=Choice("normalised", _reference, {"native": _native}, Probe(_cut, data=(0,))),
    vjp=lambda needs, grad, u: (_normalised_backward(u, grad),),
    jvp=lambda tangents, u: _normalised_backward(u, tangents.u),  # the derivative is symmetric
    batched=(0,),
)
_normalised_backward: Op = define(
    "normalised_backward(Tensor u, Tensor grad) -> Tensor",
    shapes=_shape,
    compute=Choice(
        "normalised_backward", _reference, {"native": _native}, Probe(_cut, data=(0, 1))
    ),
    batched=(0, 1),
)


def _mapped_shape(u: Tensor, weight: Tensor, precision: str) -> Shape:
    check_precision(precision)
    batch, channels, points = _shape(u)
    expect("weight", weight, (weight.shape[0], channels))
    return batch, weight.shape[0], points


def _mapped(u: Tensor, weight: Tensor, precision: str) -> Tensor:
    dtype = factor_dtype(u, precision)
    return product(weight.to(dtype), u.to(dtype))


def _mapped_vjp(needs: Needs, grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    (u, weight, precision), (need_u, need_weight, *_) = args, needs
    dtype = u.dtype if torch.is_grad_enabled() else factor_dtype(u, precision)
    return (
        mapped(grad, weight.T, precision) if need_u else None,
        weight_gradient(grad.to(dtype), u.to(dtype)) if need_weight else None,
    )


# torch's own product would keep a rounded copy of u under autocast, and round its result.
mapped: Op = define(
    "mapped(Tensor u, Tensor weight, str precision) -> Tensor",
    shapes=_mapped_shape,
    compute=Choice(
        "mapped",
        lambda u, weight, precision: weight @ u,
        {"matmul": _mapped},
        Probe(lambda u, *rest: (*_cut(u), *rest), data=(0, 1)),
    ),
    vjp=_mapped_vjp,
    batched=(0,),
)

"""Two ops over the channels of (batch, channels, points): a normalisation, and a linear map."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import backend
from ..dispatch.autograd import Gradients, Needs
from ..dispatch.choice import Choice
from ..dispatch.precision import check_precision
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Op, Shape, define, expect
from .linear import weight_gradient
from .products import factor_dtype, product

EPSILON = 1e-5  # as in torch's LayerNorm


class _Normalisation(NamedTuple):
    u: Tensor


class _NormalisationBackward(NamedTuple):
    u: Tensor
    grad: Tensor


class _Map(NamedTuple):
    u: Tensor
    weight: Tensor
    precision: str


def _shape(u: Tensor, grad: Tensor | None = None) -> Shape:
    if u.dim() != 3:
        raise ValueError(f"u has shape {tuple(u.shape)}, not (batch, channels, points).")
    if grad is not None:
        expect("grad", grad, u.shape)
    return tuple(u.shape)


def _cut(u: Tensor) -> Tensor:
    batch, channels, points = u.shape
    return u[: fitting(batch, channels * points), :, : fitting(points, channels)]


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


def _choice(name: str) -> Choice[Any]:
    probe = Probe(lambda a: a._make(map(_cut, a)), data=("u", "grad"))
    return Choice(name, lambda a: _reference(*a), {"native": lambda a: _native(*a)}, probe)


# To the mean 0 and the variance 1 at each point. Its derivative is symmetric.
normalised = define(
    "normalised",
    _Normalisation,
    shapes=lambda a: _shape(a.u),
    compute=_choice("normalised"),
    vjp=lambda a, needs, grad: {"u": _normalised_backward(a.u, grad)},
    jvp=lambda a, tangents: _normalised_backward(a.u, tangents.u),
    batched=("u",),
)
_normalised_backward: Op[[Tensor, Tensor]] = define(
    "normalised_backward",
    _NormalisationBackward,
    shapes=lambda a: _shape(a.u, a.grad),
    compute=_choice("normalised_backward"),
    batched=("u", "grad"),
)


def _mapped_shape(a: _Map) -> Shape:
    check_precision(a.precision)
    batch, channels, points = _shape(a.u)
    expect("weight", a.weight, (a.weight.shape[0], channels))
    return batch, a.weight.shape[0], points


def _mapped(a: _Map) -> Tensor:
    dtype = factor_dtype(a.u, a.precision)
    return product(a.weight.to(dtype), a.u.to(dtype))


def _mapped_vjp(a: _Map, needs: Needs, grad: Tensor) -> Gradients:
    dtype = a.u.dtype if torch.is_grad_enabled() else factor_dtype(a.u, a.precision)
    return {
        "u": mapped(grad, a.weight.T, a.precision) if needs.u else None,
        "weight": weight_gradient(grad.to(dtype), a.u.to(dtype)) if needs.weight else None,
    }


# torch's own product would keep a rounded copy of u under autocast, and round its result.
mapped = define(
    "mapped",
    _Map,
    shapes=_mapped_shape,
    compute=Choice(
        "mapped",
        lambda a: a.weight @ a.u,
        {"matmul": _mapped},
        Probe(lambda a: a._replace(u=_cut(a.u)), data=("u", "weight")),
    ),
    vjp=_mapped_vjp,
    batched=("u",),
)

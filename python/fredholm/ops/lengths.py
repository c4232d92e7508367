"""Weighted Lp norms of (batch, rows, points), and one pass for the usual case."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .dispatch import backend
from .dispatch.autograd import Gradients, Needs
from .dispatch.choice import Choice, takes_cpu_kernels
from .dispatch.registration import Shape, define, expect
from .dispatch.torch_state import is_plain_backward


def lebesgue(values: Tensor, weights: Tensor, p: float) -> Tensor:
    largest = values.abs().amax((1, 2))
    if p == math.inf:
        return largest
    # Scaled so that powers neither overflow nor vanish. The norm of 0 has the gradient 0.
    scale = torch.where(largest.isfinite() & (largest > 0), largest, 1).detach()
    scaled = values / scale[:, None, None]
    total = ((scaled.square() if p == 2 else scaled.abs() ** p).sum(1) * weights[:, 0]).sum(1)
    return torch.where(total == 0, 0, scale * torch.where(total == 0, 1, total) ** (1 / p))


def fused_lebesgue(values: Tensor, weights: Tensor, p: float) -> Tensor:
    if p == 2 and values.dtype == torch.float32 and takes_cpu_kernels("lengths", values):
        return _lengths(values, weights)
    return lebesgue(values, weights, p)


class _Lengths(NamedTuple):
    values: Tensor
    weights: Tensor  # (1 or batch, 1, points)


def _shape(a: _Lengths) -> Shape:
    batch, points = a.values.shape[0], a.values.shape[-1]
    expect("values", a.values, (batch, a.values.shape[1], points))
    expect("weights", a.weights, (1 if a.weights.shape[0] == 1 else batch, 1, points))
    return (batch,)


def _native(a: _Lengths) -> Tensor | None:
    values, weights = (t.contiguous() for t in a)
    if values.dtype != torch.float32 or backend.name_for(values) == "cuda":
        return None
    out = values.new_empty(len(values))
    backend.call("lengths", values, values, weights, out, *values.shape, len(weights))
    return out


def _vjp(a: _Lengths, needs: Needs, grad: Tensor, out: Tensor) -> Gradients | None:
    if needs.weights:
        return None
    is_zero = out == 0
    grad, out = (t.masked_fill(is_zero, k)[:, None, None] for t, k in ((grad, 0), (out, 1)))
    unit = a.values / out
    if not is_plain_backward():
        return {"values": unit * (a.weights * grad)}
    return {"values": unit.mul_(a.weights * grad)}


_lengths = define(
    "lengths",
    _Lengths,
    shapes=_shape,
    compute=Choice("lengths", lambda a: lebesgue(*a, 2), {"native": _native}),
    vjp=_vjp,
    kept=(0,),
)

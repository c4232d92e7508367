"""Weighted sums and Lp norms of (batch, rows, points), and one pass for the usual cases."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .dispatch import backend
from .dispatch.autograd import Gradients, Needs
from .dispatch.choice import Choice, takes_cpu_kernels
from .dispatch.registration import Shape, define, expect
from .dispatch.torch_state import is_plain_backward

_SIGNED = 0  # in the place of p: the plain sum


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
    if p in (1, 2) and _is_fused(values):
        return _lengths(values, weights, int(p))
    return lebesgue(values, weights, p)


def weighted_sums(values: Tensor, weights: Tensor) -> Tensor:
    """Of each row, as (batch, rows)."""
    if not _is_fused(values):
        return (values * weights).sum(2)
    rows = values.flatten(0, 1)[:, None]
    return _lengths(rows, weights, _SIGNED).view(values.shape[:2])


def _is_fused(values: Tensor) -> bool:
    return values.dtype == torch.float32 and takes_cpu_kernels("lengths", values)


class _Lengths(NamedTuple):
    values: Tensor
    weights: Tensor  # (meshes, 1, points). The samples of a mesh follow each other.
    p: int

    def spread_weights(self) -> Tensor:
        meshes, batch = self.weights.shape[0], self.values.shape[0]
        return self.weights if meshes == 1 else self.weights.repeat_interleave(batch // meshes, 0)


def _shape(a: _Lengths) -> Shape:
    batch, points = a.values.shape[0], a.values.shape[-1]
    expect("values", a.values, (batch, a.values.shape[1], points))
    meshes = a.weights.shape[0]
    expect("weights", a.weights, (meshes if meshes and batch % meshes == 0 else batch, 1, points))
    return (batch,)


def _native(a: _Lengths) -> Tensor | None:
    values, weights = (t.contiguous() for t in a[:2])
    if values.dtype != torch.float32 or backend.name_for(values) == "cuda":
        return None
    out = values.new_empty(len(values))
    backend.call("lengths", values, values, weights, out, *values.shape, len(weights), a.p)
    return out


def _vjp(a: _Lengths, needs: Needs, grad: Tensor, out: Tensor) -> Gradients | None:
    if needs.weights:
        return None
    if a.p != 2:
        slopes = a.spread_weights() * grad[:, None, None]
        return {
            "values": slopes.expand_as(a.values) if a.p == _SIGNED else a.values.sign() * slopes
        }
    is_zero = out == 0
    grad, out = (t.masked_fill(is_zero, k)[:, None, None] for t, k in ((grad, 0), (out, 1)))
    unit = a.values / out
    if not is_plain_backward():
        return {"values": unit * (a.spread_weights() * grad)}
    return {"values": unit.mul_(a.spread_weights() * grad)}


def _reference(a: _Lengths) -> Tensor:
    weights = a.spread_weights()
    return (a.values * weights).sum((1, 2)) if a.p == _SIGNED else lebesgue(a.values, weights, a.p)


_lengths = define(
    "lengths",
    _Lengths,
    shapes=_shape,
    compute=Choice("lengths", _reference, {"native": _native}),
    vjp=_vjp,
    kept=(0,),
)

"""out[i, j] = m[i, j] / sum_l m[i, l], for m = max(radii[j] - distances[i, j], 0).

A row without a positive hat is NaN throughout.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch import backend
from ..dispatch.autograd import Gradients, Needs
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Shape, define, expect


class _Hats(NamedTuple):
    distances: Tensor
    radii: Tensor


class _Backward(NamedTuple):
    grad: Tensor
    of: _Hats


def _shape(a: _Hats) -> Shape:
    if a.distances.dim() != 2:
        raise ValueError(f"distances has shape {tuple(a.distances.shape)}, not (rows, count).")
    expect("radii", a.radii, a.distances.shape[1:])
    return tuple(a.distances.shape)


def _backward_shape(b: _Backward) -> Shape:
    expect("grad", b.grad, _shape(b.of))
    return tuple(b.grad.shape)


def _native(a: _Hats, grad: Tensor | None = None) -> Tensor:
    out = a.distances.new_empty(a.distances.shape)
    arrays = [None if t is None else t.contiguous() for t in (*a, grad)]
    backend.call("hats", out, *arrays, out, *out.shape)
    return out


def _reference(a: _Hats) -> Tensor:
    heights = (a.radii - a.distances).relu()
    return heights / heights.sum(1, keepdim=True)


def _backward_reference(b: _Backward) -> Tensor:
    grad, (distances, radii) = b
    inside, heights = distances < radii, (radii - distances).relu()
    total, grad = heights.sum(1, keepdim=True), torch.where(inside, grad, 0)
    return torch.where(inside, (grad - (grad * heights / total).sum(1, keepdim=True)) / total, 0)


def _cut(a: _Hats) -> _Hats:
    return a._replace(distances=a.distances[: fitting(*a.distances.shape)])


def _vjp(a: _Hats, needs: Needs, grad: Tensor) -> Gradients:
    of_heights = _backward(grad, a)
    return {"distances": -of_heights, "radii": of_heights.sum(0) if needs.radii else None}


hats = define(
    "hats",
    _Hats,
    shapes=_shape,
    compute=Choice("hats", _reference, {"native": _native}, Probe(_cut)),
    vjp=_vjp,
    batched=("distances",),
)
_backward = define(
    "hats_backward",
    _Backward,
    shapes=_backward_shape,
    compute=Choice(
        "hats_backward",
        _backward_reference,
        {"native": lambda b: _native(b.of, b.grad)},
        Probe(lambda b: _Backward(b.grad[: fitting(*b.grad.shape)], _cut(b.of)), data=("grad",)),
    ),
    batched=("grad", "distances"),
)

"""out[i, j] = m[i, j] / sum_l m[i, l], for m = max(radii[j] - distances[i, j], 0).

A row without a positive hat is NaN throughout.
"""

from functools import partial

import torch
from torch import Tensor

from ..dispatch import backend
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Needs, Op, Shape, define, expect


def _shape(distances: Tensor, radii: Tensor) -> Shape:
    if distances.dim() != 2:
        raise ValueError(f"distances has shape {tuple(distances.shape)}, not (rows, count).")
    expect("radii", radii, distances.shape[1:])
    return tuple(distances.shape)


def _backward_shape(grad: Tensor, distances: Tensor, radii: Tensor) -> Shape:
    expect("grad", grad, _shape(distances, radii))
    return tuple(grad.shape)


def _native(grad: Tensor | None, distances: Tensor, radii: Tensor) -> Tensor:
    out = distances.new_empty(distances.shape)
    arrays = [None if t is None else t.contiguous() for t in (distances, radii, grad)]
    backend.call("hats", distances, *arrays, out, *out.shape)
    return out


def _reference(distances: Tensor, radii: Tensor) -> Tensor:
    heights = (radii - distances).relu()
    return heights / heights.sum(1, keepdim=True)


def _backward_reference(grad: Tensor, distances: Tensor, radii: Tensor) -> Tensor:
    inside, heights = distances < radii, (radii - distances).relu()
    total, grad = heights.sum(1, keepdim=True), torch.where(inside, grad, 0)
    return torch.where(inside, (grad - (grad * heights / total).sum(1, keepdim=True)) / total, 0)


def _cut(*args: Tensor) -> tuple[Tensor, ...]:
    *matrices, radii = args
    return (*[t[: fitting(*t.shape)] for t in matrices], radii)


def _vjp(needs: Needs, *args: Tensor) -> tuple[Tensor | None, ...]:
    of_heights = _backward(*args)
    return -of_heights if needs.distances else None, of_heights.sum(0) if needs.radii else None


hats: Op = define(
    "hats(Tensor distances, Tensor radii) -> Tensor",
    shapes=_shape,
    compute=Choice("hats", _reference, {"native": partial(_native, None)}, Probe(_cut, data=())),
    vjp=_vjp,
    batched=(0,),
)
_backward: Op = define(
    "hats_backward(Tensor grad, Tensor distances, Tensor radii) -> Tensor",
    shapes=_backward_shape,
    compute=Choice(
        "hats_backward", _backward_reference, {"native": _native}, Probe(_cut, data=(0,))
    ),
    batched=(0, 1),
)

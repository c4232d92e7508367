"""A band matrix along one axis: out[p, i, c] = sum_k weights[i, k] x[p, indices[i] + k, c].

The band is a constant, which gets no gradient. A weight of 0 reads nothing, so a NaN stays local.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch import backend
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Op, Shape, define, expect
from ..dispatch.signature import Size


class _Band(NamedTuple):
    x: Tensor
    indices: Tensor
    weights: Tensor
    nodes: Size
    is_transposed: bool


def along(u: Tensor, place: int, indices: Tensor, weights: Tensor) -> Tensor:
    """Applies the band to that axis of u."""
    before, nodes, after = u.shape[:place], u.shape[place], u.shape[place + 1 :]
    x = u.reshape(math.prod(before), nodes, math.prod(after))
    return _band(x, indices, weights, nodes, False).view(*before, len(indices), *after)


def _shape(a: _Band) -> Shape:
    if a.x.dim() != 3 or a.weights.dim() != 2 or a.weights.shape[1] > a.nodes:
        raise ValueError(
            f"x has shape {tuple(a.x.shape)} and weights {tuple(a.weights.shape)}, which is no "
            f"band on {a.nodes} nodes."
        )
    (outer, _, inner), outputs = a.x.shape, a.weights.shape[0]
    expect("indices", a.indices, (outputs,))
    expect("x", a.x, (outer, outputs if a.is_transposed else a.nodes, inner))
    return (outer, a.nodes if a.is_transposed else outputs, inner)


def _reference(a: _Band) -> Tensor:
    out = a.x.new_zeros(_shape(a))
    for k, weights in enumerate(a.weights.detach()[..., None].unbind(1)):
        if a.is_transposed:
            out = out.index_add(1, a.indices + k, a.x.where(weights != 0, 0) * weights)
        else:
            out = out + a.x.index_select(1, a.indices + k).where(weights != 0, 0) * weights
    return out


def _native(a: _Band) -> Tensor | None:
    adds_atomically = a.is_transposed and backend.name_for(a.x) == "cuda"
    if adds_atomically and torch.are_deterministic_algorithms_enabled():
        return None
    x, out = a.x.contiguous(), (a.x.new_zeros if adds_atomically else a.x.new_empty)(_shape(a))
    values, sums = (out, x) if a.is_transposed else (x, out)
    arrays = (values, sums, a.indices.contiguous(), a.weights.contiguous())
    backend.call("band", x, (*arrays, *values.shape, *a.weights.shape, a.is_transposed))
    return out


def _cut(a: _Band) -> _Band:
    length = max(a.nodes, len(a.indices))
    inner = fitting(a.x.shape[2], length)
    return a._replace(x=a.x[: fitting(len(a.x), length * inner), :, :inner])


_band: Op[[Tensor, Tensor, Tensor, int, bool]] = define(
    "band",
    _Band,
    shapes=_shape,
    compute=Choice("band", _reference, {"native": _native}, Probe(_cut, data=("x",))),
    vjp=lambda a, _, grad: {"x": _band(grad, a.indices, a.weights, a.nodes, not a.is_transposed)},
    jvp=lambda a, tangents: _band(tangents.x, *a[1:]),
    batched=("x",),
    unsaved=("x",),
)

"""out[i] = sum_j weights[i, j] values[i or 0, j], over the weights that are not 0."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.checks import check_real, holds, widened, working_dtype
from ..._common.tiles import tiles
from ..dispatch.autograd import Gradients, Needs, Tangents
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Shape, define, expect
from ..distance import native


def blend(weights: Tensor, values: Tensor) -> Tensor:
    """sum_j weights[i, j] values[i, j], from (batch, count) and (batch or 1, count, ...) to
    (batch, ...).

    The cost follows the number of weights that are not 0. A weight of 0 means absent: its value is
    not read, even if it is NaN, and the gradients of both are 0.

    >>> fh.blend(torch.tensor([[0.25, 0.0, 0.75]]), torch.tensor([[4.0, torch.nan, 8.0]]))
    tensor([7.])
    """
    check_real("weights", weights)
    check_real("values", values)
    if (
        weights.dim() != 2
        or values.dim() < 2
        or values.shape[1] != weights.shape[1]
        or 1 != values.shape[0] != weights.shape[0]
    ):
        raise ValueError(
            f"weights has shape {tuple(weights.shape)} and values {tuple(values.shape)}, but they "
            "must be (batch, count) and (batch or 1, count, ...). For values that all samples "
            "share, pass values[None]."
        )
    if weights.device != values.device:
        raise ValueError(
            f"weights is on {weights.device} but values is on {values.device}. Move one of them."
        )
    if working_dtype(weights.dtype) != working_dtype(values.dtype):
        raise TypeError(
            f"weights is {weights.dtype} but values is {values.dtype}. Use "
            "weights.to(values.dtype)."
        )
    rows = widened(values).reshape(*values.shape[:2], math.prod(values.shape[2:]))
    out = _blend(widened(weights), rows).view(weights.shape[0], *values.shape[2:])
    return out.to(values.dtype)


class _Blend(NamedTuple):
    weights: Tensor
    values: Tensor


class _Dots(NamedTuple):
    """For the gradient of the weights."""

    grad: Tensor
    of: _Blend


def _shape(a: _Blend) -> Shape:
    weights, values = a
    if weights.dim() != 2 or values.dim() != 3:
        raise ValueError(
            f"weights and values have shapes {tuple(weights.shape)} and {tuple(values.shape)}, "
            "not (rows, count) and (rows or 1, count, length)."
        )
    rows = 1 if values.shape[0] == 1 else weights.shape[0]
    expect("values", values, (rows, weights.shape[1], values.shape[2]))
    return (weights.shape[0], values.shape[2])


def _dots_shape(b: _Dots) -> Shape:
    expect("grad", b.grad, _shape(b.of))
    return tuple(b.of.weights.shape)


def _by_rows(
    weights: Tensor, values: Tensor, function: Callable[[slice, Tensor], Tensor]
) -> Tensor:
    """Joins function(rows, their values with 0 for the absent ones)."""
    batch, count = weights.shape
    values = values.expand(batch, -1, -1)
    return torch.cat(
        [
            function(rows, torch.where(weights[rows, :, None] != 0, values[rows], 0))
            for rows in tiles(batch, count * values.shape[2])
        ]
    )


def _reference(a: _Blend) -> Tensor:
    weights, values = a
    return _by_rows(weights, values, lambda rows, v: (weights[rows, :, None] * v).sum(1))


def _dots_reference(b: _Dots) -> Tensor:
    grad, (weights, values) = b
    dots = _by_rows(weights, values, lambda rows, v: (grad[rows, None] * v).sum(2))
    return torch.where(weights != 0, dots, 0)


def _matmul(a: _Blend) -> Tensor | None:
    """A product would spread an absent NaN, so it takes only finite values. Looking waits."""
    weights, values = a
    if not holds(values.sum().isfinite()):
        return None
    return weights @ values[0] if len(values) == 1 else (weights[:, None] @ values)[:, 0]


def _dots_matmul(b: _Dots) -> Tensor:
    grad, (weights, values) = b
    dots = grad @ values[0].T if len(values) == 1 else (values @ grad[..., None])[..., 0]
    return torch.where(weights != 0, dots, 0)


def _cut(a: _Blend) -> _Blend:
    count, length = a.values.shape[1:]
    length = fitting(length, count)
    rows = fitting(len(a.weights), max(count, length) if len(a.values) == 1 else count * length)
    return _Blend(a.weights[:rows], a.values[:rows, :, :length])


def _cut_dots(b: _Dots) -> _Dots:
    some = _cut(b.of)
    return _Dots(b.grad[: len(some.weights), : some.values.shape[2]], some)


def _vjp(a: _Blend, needs: Needs, grad: Tensor) -> Gradients:
    weights, of_values = a.weights, None
    if needs.values and a.values.shape[0] == 1:
        of_values = _blend(weights.T, grad[None])[None]
    elif needs.values:
        of_values = torch.where(weights[..., None] != 0, grad[:, None], 0) * weights[..., None]
    return {"weights": _dots(grad, a) if needs.weights else None, "values": of_values}


def _jvp(a: _Blend, tangents: Tangents) -> Tensor | None:
    # A tangent cannot stand in for the weights: its zeros would count as absent.
    return _blend(a.weights, tangents.values) if tangents.weights is None else None


_blend = define(
    "blend",
    _Blend,
    shapes=_shape,
    compute=Choice(
        "blend",
        _reference,
        {"native": lambda a: native.gather(*a), "matmul": _matmul},
        Probe(_cut, data=_Blend._fields),
    ),
    vjp=_vjp,
    jvp=_jvp,
)
_dots = define(
    "blend_dots",
    _Dots,
    shapes=_dots_shape,
    compute=Choice(
        "blend_dots",
        _dots_reference,
        {
            "native": lambda b: native.pair_sums("dot", b.of.weights, b.grad, b.of.values, None),
            "matmul": _dots_matmul,
        },
        Probe(_cut_dots, data=("grad", *_Blend._fields)),
    ),
)

"""out[i] = sum_j weights[i, j] values[i or 0, j], over the weights that are not 0."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._common.checks import check_real, holds, widened, working_dtype
from ..._common.tiles import tiles
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Needs, Op, Shape, Tangents, define, expect
from . import native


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


def _shape(weights: Tensor, values: Tensor) -> Shape:
    if weights.dim() != 2 or values.dim() != 3:
        raise ValueError(
            f"weights and values have shapes {tuple(weights.shape)} and {tuple(values.shape)}, "
            "not (rows, count) and (rows or 1, count, length)."
        )
    rows = 1 if values.shape[0] == 1 else weights.shape[0]
    expect("values", values, (rows, weights.shape[1], values.shape[2]))
    return (weights.shape[0], values.shape[2])


def _dots_shape(grad: Tensor, weights: Tensor, values: Tensor) -> Shape:
    expect("grad", grad, _shape(weights, values))
    return tuple(weights.shape)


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


def _reference(weights: Tensor, values: Tensor) -> Tensor:
    return _by_rows(weights, values, lambda rows, v: (weights[rows, :, None] * v).sum(1))


def _dots_reference(grad: Tensor, weights: Tensor, values: Tensor) -> Tensor:
    dots = _by_rows(weights, values, lambda rows, v: (grad[rows, None] * v).sum(2))
    return torch.where(weights != 0, dots, 0)


def _matmul(weights: Tensor, values: Tensor) -> Tensor | None:
    """A product would spread an absent NaN, so it takes only finite values. Looking waits."""
    if not holds(values.sum().isfinite()):
        return None
    return weights @ values[0] if len(values) == 1 else (weights[:, None] @ values)[:, 0]


def _dots_matmul(grad: Tensor, weights: Tensor, values: Tensor) -> Tensor:
    dots = grad @ values[0].T if len(values) == 1 else (values @ grad[..., None])[..., 0]
    return torch.where(weights != 0, dots, 0)


def _cut(*args: Tensor) -> tuple[Tensor, ...]:
    *grad, weights, values = args
    count, length = values.shape[1:]
    length = fitting(length, count)
    rows = fitting(len(weights), max(count, length) if len(values) == 1 else count * length)
    return (*[t[:rows, :length] for t in grad], weights[:rows], values[:rows, :, :length])


def _vjp(needs: Needs, grad: Tensor, weights: Tensor, values: Tensor) -> tuple[Tensor | None, ...]:
    of_values = None
    if needs.values and values.shape[0] == 1:
        of_values = _blend(weights.T, grad[None])[None]
    elif needs.values:
        of_values = torch.where(weights[..., None] != 0, grad[:, None], 0) * weights[..., None]
    return _dots(grad, weights, values) if needs.weights else None, of_values


def _jvp(tangents: Tangents, weights: Tensor, _: Tensor) -> Tensor | None:
    # A tangent cannot stand in for the weights: its zeros would count as absent.
    return _blend(weights, tangents.values) if tangents.weights is None else None


_blend: Op = define(
    "blend(Tensor weights, Tensor values) -> Tensor",
    shapes=_shape,
    compute=Choice(
        "blend", _reference, {"native": native.gather, "matmul": _matmul}, Probe(_cut, data=(0, 1))
    ),
    vjp=_vjp,
    jvp=_jvp,
)
_dots: Op = define(
    "blend_dots(Tensor grad, Tensor weights, Tensor values) -> Tensor",
    shapes=_dots_shape,
    compute=Choice(
        "blend_dots",
        _dots_reference,
        {
            "native": lambda grad, w, values: native.pair_sums("dot", w, grad, values, None),
            "matmul": _dots_matmul,
        },
        Probe(_cut, data=(0, 1, 2)),
    ),
)

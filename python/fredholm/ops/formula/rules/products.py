"""Products with small matrices."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from .table import POINT_AXES, Context, Pairwise, common_dtype, rule, typed


def _constant(trace: Context, t: Tensor) -> Any:
    """A tensor that is the same for all pairs, as an array of its own shape."""
    return trace.nodes(t, POINT_AXES + t.dim())[0, 0, 0, ...]


@rule("matmul")
def _matmul(trace: Context, a: Any, other: Any) -> Pairwise:
    dtype, rank = common_dtype([a, other]), max(a.dim(), other.dim())
    if other.dim() <= 2 and a.dim() > POINT_AXES:
        left, right = trace.nodes(a, rank), _constant(trace, other)
    elif rank >= POINT_AXES + 2 and a.dim() >= 1:
        left = _constant(trace, a) if a.dim() == 1 else trace.nodes(a, rank)
        right = trace.nodes(other, rank)
    else:
        raise ValueError("it runs over points")
    trace.spend(left.size * (right.shape[-1] if right.ndim > 1 else 1))
    return typed(np.matmul(left, right), dtype)


@rule("linear")
def _linear(trace: Context, input: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
    product = input @ (weight.mT if weight.dim() > 1 else weight)
    return product if bias is None else product + bias


@rule("einsum")
def _einsum(trace: Context, equation: str, *operands: Any) -> Pairwise:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    inputs, output = equation.replace(" ", "").split("->")
    points = output[:3]  # three letters, or an ellipsis
    arrays = []
    sizes: dict[str, int] = {}
    for letters, t in zip(inputs.split(","), operands, strict=True):
        own = letters.removeprefix(points)
        if set(own + output[3:]) & set(points) or t.dim() - len(own) not in (0, POINT_AXES):
            raise ValueError("it runs over points")
        arrays.append(_constant(trace, t) if t.dim() == len(own) else trace.nodes(t, t.dim()))
        sizes.update(zip(own[::-1], arrays[-1].shape[::-1], strict=False))
    trace.spend(math.prod(sizes.values()) * len(operands))
    return typed(np.einsum(equation, *arrays), common_dtype(operands))

"""The table of rules, and what they share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .. import scalars
from ..columns import Columns
from ..graph import Node
from ..scalars import Complex, as_complex

POINT_AXES = 3
Rule = Callable[..., Any]
Dims = int | Sequence[int]


class Pairwise(NamedTuple):
    nodes: Any  # an array of `Node`, or of `Complex` for such a dtype
    dtype: torch.dtype


class Context(Protocol):
    """What a rule needs of the trace."""

    columns: Columns

    def nodes(self, operand: Any, rank: int) -> Any: ...

    def spend(self, operations: int) -> None: ...


RULES: dict[Any, Rule] = {}
IN_PLACE: dict[Any, Any] = {}  # each with its form that makes a new tensor
POINTWISE: set[Any] = set()  # which treat each number by itself
VIEWS: set[Any] = set()  # whose result may share memory with an argument


def named(names: str) -> list[Any]:
    """torch's functions, methods and properties of those names."""
    owners = (torch, Tensor, functional, torch.special, torch.linalg)
    found: list[Any] = [getattr(owner, name, None) for name in names.split() for owner in owners]
    return [f if callable(f) else f.__get__ for f in found if callable(f) or hasattr(f, "__get__")]


def register(names: str, rule: Rule) -> None:
    for name in names.split():
        for function in named(name):
            RULES[function] = rule
            IN_PLACE.update(dict.fromkeys(named(f"{name}_ __i{name.strip('_')}__"), function))


def rule(names: str) -> Callable[[Rule], Rule]:
    def decorate(function: Rule) -> Rule:
        register(names, function)
        return function

    return decorate


def each(function: Callable[..., Any], *arrays: Any) -> Any:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def typed(nodes: Any, dtype: torch.dtype) -> Pairwise:
    """With `dtype` made real or complex, as the nodes are."""
    if any(isinstance(node, Complex) for node in nodes.flat):
        return Pairwise(each(as_complex, nodes), torch.promote_types(dtype, torch.complex64))
    return Pairwise(nodes, dtype.to_real())


def common_dtype(operands: Sequence[Any]) -> torch.dtype:
    """By torch's promotion, in which a number or a tensor without axes counts by its kind alone."""
    arrays = [t.dtype for t in operands if isinstance(t, Tensor) and t.dim() > 0]
    dtype = functools.reduce(torch.promote_types, arrays)
    for one in operands:
        if not isinstance(one, Tensor) or one.dim() == 0:
            kind: Any = one.dtype if isinstance(one, Tensor) else type(one)
            dtype = _with_scalar(dtype, kind)
    return dtype


@functools.cache
def _with_scalar(dtype: torch.dtype, kind: Any) -> torch.dtype:
    scalar = torch.empty((), dtype=kind) if isinstance(kind, torch.dtype) else kind(1)
    return torch.result_type(torch.empty(1, dtype=dtype), scalar)


def aligned(trace: Context, operands: Sequence[Any]) -> list[Any]:
    rank = max(t.dim() for t in operands if isinstance(t, Tensor))
    return [trace.nodes(operand, rank) for operand in operands]


def feature_axes(dim: Dims, rank: int) -> tuple[int, ...]:
    axes = tuple(range(rank)[one] for one in ([dim] if isinstance(dim, int) else dim))
    if min(axes) < POINT_AXES:
        raise ValueError("it runs over points")
    return axes


def truth(node: Node) -> Node:
    return scalars.unequal(node, 0)


def is_of_features(a: Tensor, index: Any) -> bool:
    """Whether `a[index]` only picks one feature, or adds an axis for one."""
    is_last = type(index) is tuple and len(index) == 2 and index[0] is ...
    return is_last and (index[1] is None or (type(index[1]) is int and a.dim() > POINT_AXES))

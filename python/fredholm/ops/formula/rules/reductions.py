"""Functions over axes of features."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .. import scalars
from ..graph import ONE, ZERO, Node, select, total
from ..scalars import Complex, detach, equal, exp, less, log, modulus, power, root
from .table import (
    RULES,
    Context,
    Dims,
    Pairwise,
    aligned,
    common_dtype,
    each,
    feature_axes,
    register,
    rule,
    truth,
    typed,
)


def _reduced(trace: Context, a: Any, dim: Dims, function: Any, *, keepdim: bool) -> Any:
    """function(list of nodes) over those axes of an array."""
    axes = feature_axes(dim, a.ndim)
    trace.spend(a.size)
    moved = np.moveaxis(a, axes, range(-len(axes), 0))
    out = np.empty(moved.shape[: -len(axes)], dtype=object)
    for place in np.ndindex(out.shape):
        out[place] = function(list(moved[place].flat))
    return np.expand_dims(out, axes) if keepdim else out


def _greatest(nodes: list[Node]) -> Node:
    """As in torch, those that tie share the gradient equally."""
    top = functools.reduce(scalars.larger, nodes)
    if len(nodes) <= 2:
        return top
    ties = [equal(node, top) for node in nodes]
    change = total(
        select(tie, node - detach(node), 0) for tie, node in zip(ties, nodes, strict=True)
    )
    return select(less(scalars.absolute(top), math.inf), detach(top) + change / total(ties), top)


def _logsumexp(nodes: list[Node]) -> Node:
    top = detach(functools.reduce(scalars.larger, nodes))
    top = select(less(scalars.absolute(top), math.inf), top, 0)
    return log(total(exp(node - top) for node in nodes)) + top


def _length(nodes: list[Any], order: Node) -> Node:
    if order.op == "constant" and order.value == 2:
        parts = [p for z in nodes for p in ((z.real, z.imag) if isinstance(z, Complex) else (z,))]
        return root(total(part * part for part in parts))
    sizes = [modulus(node) for node in nodes]
    if order.op == "constant" and order.value == math.inf:
        return _greatest(sizes)
    powers = total(power(size, order) for size in sizes)
    return powers if order is ONE else select(equal(powers, 0), 0, power(powers, 1 / order))


_REDUCTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "sum": total,
    "mean": lambda nodes: total(nodes) / len(nodes),
    "prod": lambda nodes: math.prod(nodes, start=ONE),
    "amax": _greatest,
    "amin": lambda nodes: -_greatest([-node for node in nodes]),
    "logsumexp": _logsumexp,
    "all": lambda nodes: math.prod(map(truth, nodes), start=ONE),
    "any": lambda nodes: functools.reduce(scalars.larger, map(truth, nodes)),
}


def _reduction(
    name: str, trace: Context, a: Tensor, dim: Any = None, keepdim: bool = False, **numpy_names: Any
) -> Pairwise:
    dim, keepdim = numpy_names.pop("axis", dim), numpy_names.pop("keepdims", keepdim)
    if numpy_names:
        raise TypeError(numpy_names)
    nodes = _reduced(trace, trace.nodes(a, a.dim()), dim, _REDUCTIONS[name], keepdim=keepdim)
    if name in ("all", "any"):
        return Pairwise(nodes, torch.bool)
    return typed(nodes, torch.int64 if a.dtype == torch.bool else a.dtype)


def _extreme(name: str, trace: Context, a: Tensor, dim: Any, keepdim: bool = False) -> Any:
    """`max` or `min`. Over an axis, the first of those that tie has the gradient."""
    if isinstance(dim, Tensor):
        return RULES[getattr(torch, f"{name}imum")](trace, a, dim)

    def first_best(nodes: list[Node]) -> list[Node]:
        best, place = nodes[0], ZERO
        for index, node in enumerate(nodes[1:], 1):
            is_better = less(best, node) if name == "max" else less(node, best)
            is_better = scalars.larger(is_better, scalars.unequal(node, node))
            best, place = select(is_better, node, best), select(is_better, index, place)
        return [best, place]

    both = _reduced(trace, trace.nodes(a, a.dim()), dim, first_best, keepdim=keepdim)
    values, places = (each(operator.itemgetter(k), both) for k in range(2))
    results = (Pairwise(values, a.dtype), Pairwise(places, torch.int64))
    return getattr(torch.return_types, name)(results)


for _name in _REDUCTIONS:
    register(_name, functools.partial(_reduction, _name))
for _name in ("max", "min"):
    register(_name, functools.partial(_extreme, _name))


@rule("vector_norm")
def _vector_norm(
    trace: Context, a: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False
) -> Pairwise:
    if not ord > 0:
        raise ValueError("it is no norm")
    length = functools.partial(_length, order=trace.columns.number(ord))  # type: ignore[arg-type]
    nodes = _reduced(trace, trace.nodes(a, a.dim()), dim, length, keepdim=keepdim)
    return typed(nodes, a.dtype)


@rule("norm")
def _norm(
    trace: Context, a: Any, p: Any = None, dim: Any = None, keepdim: bool = False, **others: Any
) -> Pairwise:
    p = others.pop("ord", p)
    is_flat = p in (None, "fro")
    if any(others.values()) or not (is_flat or len(feature_axes(dim, a.dim())) == 1):
        raise ValueError("it is a norm of matrices")
    return _vector_norm(trace, a, 2 if is_flat else p, dim, keepdim)


def _softmax(
    name: str, trace: Context, a: Any, dim: int, dtype: None = None, _stacklevel: int = 0
) -> Pairwise:
    nodes = trace.nodes(a, a.dim())
    top = _reduced(
        trace, nodes, dim, lambda row: detach(functools.reduce(scalars.larger, row)), keepdim=True
    )
    terms = each(exp, nodes - top)
    sums = _reduced(trace, terms, dim, total, keepdim=True)
    return Pairwise(
        terms / sums if name == "softmax" else nodes - top - each(log, sums), dtype or a.dtype
    )


for _name in ("softmax", "log_softmax"):
    register(_name, functools.partial(_softmax, _name))


@rule("normalize")
def _normalize(trace: Context, a: Any, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Any:
    return a / torch.linalg.vector_norm(a, p, dim, keepdim=True).clamp(min=eps)


@rule("cosine_similarity")
def _cosine(trace: Context, x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    one, other = (functional.normalize(t, dim=dim, eps=eps) for t in (x1, x2))
    return (one * other).sum(dim)


@rule("pairwise_distance")
def _distance(
    trace: Context, x1: Any, x2: Any, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    return torch.linalg.vector_norm(x1 - x2 + eps, p, -1, keepdim)


@rule("layer_norm")
def _layer_norm(
    trace: Context, a: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    axes = tuple(range(-len(shape), 0))
    if trace.nodes(a, a.dim()).shape[axes[0] :] != tuple(shape):
        raise ValueError("it has another shape")
    a = a - a.mean(axes, keepdim=True)
    a = a * (a.square().mean(axes, keepdim=True) + eps).rsqrt()
    a = a if weight is None else a * weight
    return a if bias is None else a + bias


@rule("vecdot")
def _vecdot(trace: Context, x: Any, y: Any, *, dim: int = -1) -> Any:
    return (x.conj() * y).sum(dim)


@rule("cross")
def _cross(trace: Context, a: Any, other: Any, dim: int = -1) -> Pairwise:
    one, two = aligned(trace, [a, other])
    (axis,) = feature_axes(dim, one.ndim)
    if not one.shape[axis] == two.shape[axis] == 3:
        raise ValueError("it needs three components")
    terms = one * np.roll(two, -1, axis) - np.roll(one, -1, axis) * two
    return typed(np.roll(terms, -1, axis), common_dtype([a, other]))


# Without `dim`, torch.cross takes the first axis of size 3, which may be one of points.
RULES[torch.cross] = RULES[Tensor.cross] = lambda trace, a, other, dim: _cross(trace, a, other, dim)

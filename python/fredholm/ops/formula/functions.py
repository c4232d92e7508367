"""What torch's functions do to a formula for the pairs, by acting on an array of its nodes.

The array's first three axes stand for the samples, the queries and the sources, and have the size
1. A rule takes the trace and then the function's own arguments. It raises on any that it does not
know, and the kernel then runs in tiles.
"""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from . import scalars
from .graph import ONE, ZERO, Node, select, total
from .scalars import Complex, as_complex, detach, equal, exp, less, log, modulus, power, root

if TYPE_CHECKING:
    from .tracing import Trace

POINT_AXES = 3
Rule = Callable[..., Any]
Dims = int | Sequence[int]


class Pairwise(NamedTuple):
    nodes: Any  # an array of `Node`, or of `Complex` for such a dtype
    dtype: torch.dtype


RULES: dict[Any, Rule] = {}
IN_PLACE: dict[Any, Any] = {}  # each with its form that makes a new tensor
VIEWS: set[Any] = set()  # whose result may share memory with an argument


def _named(names: str) -> list[Any]:
    """torch's functions, methods and properties of those names."""
    owners = (torch, Tensor, functional, torch.special, torch.linalg)
    found = [getattr(owner, name, None) for name in names.split() for owner in owners]
    return [f if callable(f) else f.__get__ for f in found if callable(f) or hasattr(f, "__get__")]


def _register(names: str, rule: Rule) -> None:
    for name in names.split():
        for function in _named(name):
            RULES[function] = rule
            IN_PLACE.update(dict.fromkeys(_named(f"{name}_ __i{name.strip('_')}__"), function))


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _register(names, rule)
        return rule

    return register


def _each(function: Callable[..., Any], *arrays: Any) -> Any:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def _typed(nodes: Any, dtype: torch.dtype) -> Pairwise:
    """With `dtype` made real or complex, as the nodes are."""
    if any(isinstance(node, Complex) for node in nodes.flat):
        return Pairwise(_each(as_complex, nodes), torch.promote_types(dtype, torch.complex64))
    return Pairwise(nodes, dtype.to_real())


def _common_dtype(operands: Sequence[Any]) -> torch.dtype:
    """By torch's promotion, in which a number or a tensor without axes counts by its kind alone."""
    arrays = [t.dtype for t in operands if isinstance(t, Tensor) and t.dim() > 0]
    dtype = functools.reduce(torch.promote_types, arrays)
    for one in operands:
        if not isinstance(one, Tensor) or one.dim() == 0:
            dtype = _with_scalar(dtype, one.dtype if isinstance(one, Tensor) else type(one))
    return dtype


@functools.cache
def _with_scalar(dtype: torch.dtype, kind: Any) -> torch.dtype:
    scalar = torch.empty((), dtype=kind) if isinstance(kind, torch.dtype) else kind(1)
    return torch.result_type(torch.empty(1, dtype=dtype), scalar)


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()


def _aligned(trace: "Trace", operands: Sequence[Any]) -> list[Any]:
    rank = max(t.dim() for t in operands if isinstance(t, Tensor))
    return [trace.nodes(operand, rank) for operand in operands]


# ---- Functions of each number by itself

_COMPLEX = {
    name: f
    for table in (scalars.ARITHMETIC, scalars.COMPLEX)
    for names, f in table.items()
    for name in names.split()
}


def _elementwise(name: str, function: Any, table: dict[str, Any]) -> Rule:
    def rule(trace: "Trace", *args: Any, **kwargs: Any) -> Pairwise:
        given = dict(enumerate(args)) | kwargs
        operands = {k: v for k, v in given.items() if isinstance(v, Tensor | numbers.Complex)}
        dtype, arrays = _common_dtype([*operands.values()]), _aligned(trace, [*operands.values()])
        if table is scalars.BITWISE and dtype != torch.bool:
            raise TypeError("it needs truth values")
        chosen = _COMPLEX[name] if dtype.is_complex else function
        trace.spend(np.broadcast(*arrays).size)

        def on_numbers(*nodes: Any) -> Any:
            nodes = tuple(map(as_complex, nodes)) if dtype.is_complex else nodes
            own = given | dict(zip(operands, nodes, strict=True))
            return chosen(*[own[i] for i in range(len(args))], **{key: own[key] for key in kwargs})

        nodes = _each(on_numbers, *arrays)
        if table is scalars.TESTS or table is scalars.BITWISE:
            return Pairwise(nodes, torch.bool)
        if table is scalars.ELEMENTARY:
            return _typed(nodes, _floating(dtype))
        if dtype == torch.bool:
            return Pairwise(_each(_truth, nodes), dtype)
        return _typed(
            _each(as_complex, nodes) if name.endswith("like") and dtype.is_complex else nodes, dtype
        )

    return rule


def _truth(node: Node) -> Node:
    return scalars.unequal(node, 0)


for _table in (
    scalars.COMPLEX,
    scalars.ARITHMETIC,
    scalars.PIECEWISE,
    scalars.ELEMENTARY,
    scalars.TESTS,
    scalars.BITWISE,
):
    for _names, _function in _table.items():
        for _name in _names.split():
            _real_form = None if _table is scalars.COMPLEX else _function
            _register(_name, _elementwise(_name, _real_form, _table))

RULES[Tensor.where] = lambda trace, a, condition, other: RULES[torch.where](
    trace, condition, a, other
)


@_rule("to type type_as")
def _converted(trace: "Trace", a: Tensor, *args: Any, **kwargs: Any) -> Pairwise:
    given = [*args, *kwargs.values()]
    dtype = next(
        (getattr(v, "dtype", v) for v in given if isinstance(v, Tensor | torch.dtype)), None
    )
    places = [getattr(v, "device", v) for v in given if isinstance(v, Tensor | torch.device | str)]
    if not given or any(torch.device(place) != a.device for place in places):
        raise ValueError("it leaves the device")
    nodes, dtype = trace.nodes(a, a.dim()), dtype or a.dtype
    if dtype.is_complex:
        return Pairwise(_each(as_complex, nodes), dtype)
    if a.is_complex():
        raise TypeError("it drops an imaginary part")
    if dtype.is_floating_point:
        return Pairwise(nodes, dtype)
    whole = _truth if dtype == torch.bool else scalars.PIECEWISE["trunc fix"]
    return Pairwise(_each(whole, nodes), dtype)


for _name in ("float", "double", "cfloat", "cdouble", "bool", "int", "long"):
    RULES[getattr(Tensor, _name)] = functools.partial(_converted, dtype=getattr(torch, _name))
    VIEWS.add(getattr(Tensor, _name))


# ---- Functions over axes of features


def _axes(dim: Dims, rank: int) -> tuple[int, ...]:
    axes = tuple(range(rank)[one] for one in ([dim] if isinstance(dim, int) else dim))
    if min(axes) < POINT_AXES:
        raise ValueError("it runs over points")
    return axes


def _reduced(trace: "Trace", a: Any, dim: Dims, function: Any, *, keepdim: bool) -> Any:
    """function(list of nodes) over those axes of an array."""
    axes = _axes(dim, a.ndim)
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
    "all": lambda nodes: math.prod(map(_truth, nodes), start=ONE),
    "any": lambda nodes: functools.reduce(scalars.larger, map(_truth, nodes)),
}


def _reduction(
    name: str, trace: "Trace", a: Tensor, dim: Any = None, keepdim: bool = False, **numpy_names: Any
) -> Pairwise:
    dim, keepdim = numpy_names.pop("axis", dim), numpy_names.pop("keepdims", keepdim)
    if numpy_names:
        raise TypeError(numpy_names)
    nodes = _reduced(trace, trace.nodes(a, a.dim()), dim, _REDUCTIONS[name], keepdim=keepdim)
    if name in ("all", "any"):
        return Pairwise(nodes, torch.bool)
    return _typed(nodes, torch.int64 if a.dtype == torch.bool else a.dtype)


def _extreme(name: str, trace: "Trace", a: Tensor, dim: Any, keepdim: bool = False) -> Any:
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
    values, places = (_each(operator.itemgetter(k), both) for k in range(2))
    results = (Pairwise(values, a.dtype), Pairwise(places, torch.int64))
    return getattr(torch.return_types, name)(results)


for _name in _REDUCTIONS:
    _register(_name, functools.partial(_reduction, _name))
for _name in ("max", "min"):
    _register(_name, functools.partial(_extreme, _name))


@_rule("vector_norm")
def _vector_norm(
    trace: "Trace", a: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False
) -> Pairwise:
    if not ord > 0:
        raise ValueError("it is no norm")
    length = functools.partial(_length, order=trace.columns.number(ord))  # type: ignore[arg-type]
    nodes = _reduced(trace, trace.nodes(a, a.dim()), dim, length, keepdim=keepdim)
    return _typed(nodes, a.dtype)


@_rule("norm")
def _norm(
    trace: "Trace", a: Any, p: Any = None, dim: Any = None, keepdim: bool = False, **others: Any
) -> Pairwise:
    p = others.pop("ord", p)
    is_flat = p in (None, "fro")
    if any(others.values()) or not (is_flat or len(_axes(dim, a.dim())) == 1):
        raise ValueError("it is a norm of matrices")
    return _vector_norm(trace, a, 2 if is_flat else p, dim, keepdim)


def _softmax(
    name: str, trace: "Trace", a: Any, dim: int, dtype: None = None, _stacklevel: int = 0
) -> Pairwise:
    nodes = trace.nodes(a, a.dim())
    top = _reduced(
        trace, nodes, dim, lambda row: detach(functools.reduce(scalars.larger, row)), keepdim=True
    )
    terms = _each(exp, nodes - top)
    sums = _reduced(trace, terms, dim, total, keepdim=True)
    return Pairwise(
        terms / sums if name == "softmax" else nodes - top - _each(log, sums), dtype or a.dtype
    )


for _name in ("softmax", "log_softmax"):
    _register(_name, functools.partial(_softmax, _name))


@_rule("normalize")
def _normalize(trace: "Trace", a: Any, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Any:
    return a / torch.linalg.vector_norm(a, p, dim, keepdim=True).clamp(min=eps)


@_rule("cosine_similarity")
def _cosine(trace: "Trace", x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    one, other = (functional.normalize(t, dim=dim, eps=eps) for t in (x1, x2))
    return (one * other).sum(dim)


@_rule("vecdot")
def _vecdot(trace: "Trace", x: Any, y: Any, *, dim: int = -1) -> Any:
    return (x.conj() * y).sum(dim)


@_rule("cross")
def _cross(trace: "Trace", a: Any, other: Any, dim: int = -1) -> Pairwise:
    one, two = _aligned(trace, [a, other])
    (axis,) = _axes(dim, one.ndim)
    if not one.shape[axis] == two.shape[axis] == 3:
        raise ValueError("it needs three components")
    terms = one * np.roll(two, -1, axis) - np.roll(one, -1, axis) * two
    return _typed(np.roll(terms, -1, axis), _common_dtype([a, other]))


# Without `dim`, torch.cross takes the first axis of size 3, which may be one of points.
RULES[torch.cross] = RULES[Tensor.cross] = lambda trace, a, other, dim: _cross(trace, a, other, dim)


# ---- Products with matrices


def _constant(trace: "Trace", t: Tensor) -> Any:
    """A tensor that is the same for all pairs, as an array of its own shape."""
    return trace.nodes(t, POINT_AXES + t.dim())[0, 0, 0, ...]


@_rule("matmul")
def _matmul(trace: "Trace", a: Any, other: Any) -> Pairwise:
    dtype, rank = _common_dtype([a, other]), max(a.dim(), other.dim())
    if other.dim() <= 2 and a.dim() > POINT_AXES:
        left, right = trace.nodes(a, rank), _constant(trace, other)
    elif rank >= POINT_AXES + 2 and a.dim() >= 1:
        left = _constant(trace, a) if a.dim() == 1 else trace.nodes(a, rank)
        right = trace.nodes(other, rank)
    else:
        raise ValueError("it runs over points")
    trace.spend(left.size * (right.shape[-1] if right.ndim > 1 else 1))
    return _typed(np.matmul(left, right), dtype)


@_rule("linear")
def _linear(trace: "Trace", input: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
    product = input @ (weight.mT if weight.dim() > 1 else weight)
    return product if bias is None else product + bias


@_rule("einsum")
def _einsum(trace: "Trace", equation: str, *operands: Any) -> Pairwise:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    inputs, output = equation.replace(" ", "").split("->")
    points = output[:3]  # three letters, or an ellipsis
    arrays, sizes = [], {}
    for letters, t in zip(inputs.split(","), operands, strict=True):
        own = letters.removeprefix(points)
        if set(own + output[3:]) & set(points) or t.dim() - len(own) not in (0, POINT_AXES):
            raise ValueError("it runs over points")
        arrays.append(_constant(trace, t) if t.dim() == len(own) else trace.nodes(t, t.dim()))
        sizes.update(zip(own[::-1], arrays[-1].shape[::-1], strict=False))
    trace.spend(math.prod(sizes.values()) * len(operands))
    return _typed(np.einsum(equation, *arrays), _common_dtype(operands))


# ---- Functions that only move numbers

_MARKS = (2, 2, 2)  # sizes for the axes of points, on which a move along them shows


def _moved(function: Any, trace: "Trace", *args: Any, **kwargs: Any) -> Any:
    """Runs the function on the numbers of the nodes. It may fill places with 0."""
    places = torch.arange(math.prod(_MARKS), device="cpu").view(_MARKS)
    table = [ZERO]

    def numbered(t: Tensor) -> Tensor:
        nodes = trace.nodes(t, t.dim())
        ids = torch.arange(len(table), len(table) + nodes.size, device="cpu").view(nodes.shape)
        table.extend(nodes.flat)
        return ids * places.numel() + places.view(*_MARKS, *[1] * (t.dim() - POINT_AXES))

    def looked_up(ids: Tensor) -> Pairwise:
        found = ids.numpy()
        marks = places.numpy().reshape(*_MARKS, *[1] * (found.ndim - POINT_AXES))
        if (
            found.shape[:POINT_AXES] != _MARKS
            or ((found % marks.size != marks) & (found != 0)).any()
        ):
            raise ValueError("it moves numbers between points")
        nodes = np.array(table, dtype=object)[found[:1, :1, :1] // marks.size]
        return _typed(nodes, _common_dtype(parts))

    parts = list(args[0]) if isinstance(args[0], list | tuple) else [args[0]]
    first = [numbered(t) for t in parts]
    out = function(first if isinstance(args[0], list | tuple) else first[0], *args[1:], **kwargs)
    return looked_up(out) if isinstance(out, Tensor) else tuple(map(looked_up, out))


def _indexed(trace: "Trace", a: Any, index: Any) -> Any:
    """Most functions only pick a feature or add an axis for one, which numpy does sooner."""
    is_last = type(index) is tuple and len(index) == 2 and index[0] is ...
    if is_last and (index[1] is None or (type(index[1]) is int and a.dim() > POINT_AXES)):
        return Pairwise(trace.nodes(a, a.dim())[index], a.dtype)
    return _moved(Tensor.__getitem__, trace, a, index)


def _reshaped(function: Any, trace: "Trace", a: Any, *args: Any, **kwargs: Any) -> Pairwise:
    """For a function whose arguments name the sizes of the points' axes."""
    blank = [
        torch.empty(t.shape, device="meta") if isinstance(t, Tensor) else t for t in (a, *args)
    ]
    shape, nodes = function(*blank, **kwargs).shape, trace.nodes(a, a.dim())
    features = (1,) * POINT_AXES + shape[POINT_AXES:]
    if function in _EXPANDING:
        return Pairwise(np.broadcast_to(trace.nodes(a, len(shape)), features), a.dtype)
    if shape[:POINT_AXES] != a.shape[:POINT_AXES] or any(isinstance(v, torch.dtype) for v in args):
        raise ValueError("it moves numbers between points")
    return Pairwise(nodes.reshape(features), a.dtype)


@_rule("squeeze")
def _squeeze(trace: "Trace", a: Any, dim: Dims) -> Pairwise:
    nodes = trace.nodes(a, a.dim())
    axes = tuple(axis for axis in _axes(dim, a.dim()) if nodes.shape[axis] == 1)
    return Pairwise(nodes.squeeze(axes), a.dtype)


@_rule("broadcast_tensors")
def _broadcast(trace: "Trace", *tensors: Any) -> tuple[Pairwise, ...]:
    arrays = np.broadcast_arrays(*_aligned(trace, tensors))
    return tuple(Pairwise(nodes, t.dtype) for nodes, t in zip(arrays, tensors, strict=True))


_VIEWING = (
    "select narrow unsqueeze unbind split chunk tensor_split transpose swapaxes mT "
    "permute movedim moveaxis diagonal flatten unflatten contiguous"
)
_COPYING = "cat concat concatenate stack flip roll repeat tile index_select diag_embed tril triu"
_EXPANDING = _named("expand expand_as broadcast_to")
_RESHAPING = [*_EXPANDING, *_named("reshape reshape_as view view_as")]
RULES.update({f: functools.partial(_moved, f) for f in _named(f"{_VIEWING} {_COPYING}")})
RULES.update({f: functools.partial(_reshaped, f) for f in _RESHAPING})
RULES[Tensor.__getitem__] = _indexed
VIEWS.update(_RESHAPING, _named(f"{_VIEWING} __getitem__ squeeze broadcast_tensors"))
VIEWS.update(_named("to type type_as detach real imag conj positive"))

"""Expressions of one pair of points, simplified as they are built. Equal ones are the same object.

A truth value is the number 0 or 1.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._common.bessel import bessel_of_tensor
from ..._torch_private import untraced


class Scope:
    """The points on which a value depends, as bits. An enum would slow every trace."""

    NEITHER = 0
    QUERY = 1
    SOURCE = 2
    PAIR = 3


# A leaf's value is a number, or says which of the call's numbers, features or blocks it reads.
LEAVES = {
    "constant": Scope.NEITHER,
    "number": Scope.NEITHER,
    "query": Scope.QUERY,
    "source": Scope.SOURCE,
    "dot": Scope.PAIR,  # of a block of the query's and a block of the source's
}


def below(score: Tensor, peak: Tensor) -> Tensor:
    """Their difference, which is 0 also where both are the same infinity."""
    return torch.where((score == peak) & peak.isinf(), 0, score - peak)


# What each operation means. The order of a Bessel function is a constant, and comes as an integer.
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "quotient": torch.div,  # which no rule turns into a product with a rounded reciprocal
    "neg": torch.neg,
    "abs": torch.abs,
    "max": torch.maximum,
    "min": torch.minimum,
    "fmod": torch.fmod,
    "floor": torch.floor,
    "round": torch.round,
    "sqrt": torch.sqrt,
    "root": torch.sqrt,  # with the slope 0 at 0, as in torch's norms
    "inverse_root": lambda a: torch.where(a == 0, 0, torch.where(a == 0, 1, a).rsqrt()),
    "pow": torch.pow,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "log": torch.log,
    "log1p": torch.log1p,
    "sin": torch.sin,
    "cos": torch.cos,
    "atan2": torch.atan2,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "erf": torch.erf,
    "erfc": torch.erfc,
    "lt": lambda a, b: (a < b).to(a.dtype),
    "le": lambda a, b: (a <= b).to(a.dtype),
    "eq": lambda a, b: (a == b).to(a.dtype),
    "ne": lambda a, b: (a != b).to(a.dtype),
    "select": lambda condition, a, b: torch.where(condition != 0, a, b),
    "below": below,
    "detach": Tensor.detach,
    # Quotients in derivatives. Further factors join the dividend, which keeps them in range.
    "ratio": torch.div,
    "over_root": lambda a, b: torch.where(b == 0, 0, a / torch.where(b == 0, 1, b)),
    **{f"bessel_{kind}": functools.partial(bessel_of_tensor, kind) for kind in "jyk"},
}
_COMMUTATIVE = ("add", "mul", "max", "min", "eq", "ne")
# For the interpreter, "spread" copies a value to every pair, and "peak" gives a score's shares.
_SCOPES = {
    **LEAVES,
    **dict.fromkeys(OPERATIONS, Scope.NEITHER),
    **dict.fromkeys(("spread", "peak"), Scope.PAIR),
}
_CODES = {name: code for code, name in enumerate(_SCOPES)}


class Node:
    """Build one with `leaf`, `apply` or an operator."""

    __slots__ = ("__weakref__", "args", "op", "rank", "scope", "value")

    def __init__(self, op: str, args: tuple["Node", ...], value: Any) -> None:
        self.op, self.args, self.value = op, args, value
        self.scope = _SCOPES[op]
        for arg in args:
            self.scope |= arg.scope
        # The same in every process, so that the order of operands and the rounding are too.
        number = 0 if value is None or value != value else value
        self.rank: int = hash((_CODES[op], number, *[arg.rank for arg in args]))

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other) if _is_real(other) else NotImplemented

    def __sub__(self, other: "Operand") -> "Node":
        return apply("sub", self, other) if _is_real(other) else NotImplemented

    def __mul__(self, other: "Operand") -> "Node":
        return apply("mul", self, other) if _is_real(other) else NotImplemented

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("div", self, other) if _is_real(other) else NotImplemented

    def __rsub__(self, other: float) -> "Node":
        return apply("sub", other, self)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("div", other, self)

    def __neg__(self) -> "Node":
        return apply("neg", self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Node | float

_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _is_real(value: Any) -> bool:
    return isinstance(value, Node | int | float)


def exactly(op: str, args: Sequence[Node] = (), value: Any = None) -> Node:
    """The node as it is given, without simplifying it."""
    key = (op, repr(value), *args)  # by its text, NaN equals itself
    with _lock:
        if (node := _nodes.get(key)) is None:
            node = _nodes[key] = Node(op, tuple(args), value)
    return node


def leaf(kind: str, index: int | tuple[int, int]) -> Node:
    return exactly(kind, value=index)


def constant(value: float) -> Node:
    return exactly("constant", value=float(value) + 0.0)  # without -0


ZERO, ONE, _MINUS_ONE = constant(0), constant(1), constant(-1)


@functools.lru_cache(1 << 14)  # every call of a kernel builds its graph again
def apply(op: str, *operands: Operand) -> Node:
    args = [each if isinstance(each, Node) else constant(each) for each in operands]
    if all(arg.op == "constant" for arg in args):
        return _folded(op, *args)
    if op in _COMMUTATIVE:  # the operand that varies least comes last, and a constant after all
        args.sort(key=lambda arg: (arg.op == "constant", -arg.scope, arg.rank))
    rule = _RULES.get(op)
    return (rule and rule(*args)) or exactly(op, args)


def _folded(op: str, *args: Node) -> Node:
    with untraced():
        values = [torch.tensor(arg.value, dtype=torch.float64, device="cpu") for arg in args]
        return constant(float(computed(op, args, values)))


def computed(op: str, args: Sequence[Node], values: Sequence[Tensor]) -> Tensor:
    """The operation on the values of those nodes."""
    if op.startswith("bessel"):
        return OPERATIONS[op](values[0], int(args[1].value))
    return OPERATIONS[op](*values)


def total(terms: Iterable[Node]) -> Node:
    return sum(terms, ZERO)


def select(condition: Node, a: Operand, b: Operand) -> Node:
    return apply("select", condition, a, b)


def in_order(roots: Iterable[Node]) -> list[Node]:
    """All the nodes that the roots need, each after its operands."""
    done: dict[Node, None] = {}
    for root in roots:
        pending = [root]
        while pending:
            missing = [arg for arg in pending[-1].args if arg not in done]
            if missing:
                pending.append(missing[0])
            else:
                done[pending.pop()] = None
    return list(done)


def scores_in(nodes: Iterable[Node]) -> list[Node]:
    """Every program must round these alike, since one unit of a large score is a large factor."""
    return [node.args[0] for node in nodes if node.op == "below"]


def substituted(roots: Sequence[Node], replacement: Callable[[Node], Node]) -> list[Node]:
    """The roots with replacement(leaf) for every leaf."""
    new: dict[Node, Node] = {}
    nodes = in_order(roots)
    fixed = set(in_order(scores_in(nodes)))
    for node in nodes:
        if not (args := [new[arg] for arg in node.args]):
            new[node] = replacement(node)
        else:
            new[node] = exactly(node.op, args) if node in fixed else apply(node.op, *args)
    return [new[root] for root in roots]


def _add(a: Node, b: Node) -> Node | None:
    if b is ZERO:
        return a
    if b.op == "neg":
        return a - b.args[0]
    return b - a.args[0] if a.op == "neg" else None


def _sub(a: Node, b: Node) -> Node | None:
    if b is ZERO:
        return a
    if a is ZERO:
        return -b
    return a + b.args[0] if b.op == "neg" else None


def _mul(a: Node, b: Node) -> Node | None:
    if b is ZERO or b is ONE:
        return a if b is ONE else ZERO
    if b is _MINUS_ONE:
        return -a
    if a is b and a.op == "root":
        return a.args[0]
    if a is b and a.op == "mul" and a.args[0].op == "root" and a.args[1].scope != Scope.PAIR:
        return a.args[0].args[0] * a.args[1] * a.args[1]
    if a.op == "neg" and b.op == "neg":
        return a.args[0] * b.args[0]
    if a.op == "neg" and b.scope != a.scope:  # the sign joins the cheaper factor
        return a.args[0] * -b
    # The product of two factors leaves the loop over the pairs, unless it might leave the range.
    is_outer = a.op == "mul" and a.scope == Scope.PAIR != a.args[1].scope | b.scope
    if is_outer and (_is_modest(a.args[1]) or _is_modest(b)):
        return a.args[0] * (a.args[1] * b)
    return None


def _is_modest(a: Node) -> bool:
    return a.op == "constant" and 1 / 16 <= abs(a.value) <= 16


def _div(a: Node, b: Node) -> Node | None:
    if a is ZERO or b is ONE:
        return a
    return a * (1 / b) if a.scope == Scope.PAIR != b.scope else None


def _neg(a: Node) -> Node | None:
    if a.op == "neg":
        return a.args[0]
    if a.op == "mul" and (a.args[1].scope != a.scope or a.args[1].op == "constant"):
        return a.args[0] * -a.args[1]
    return None


def is_half_power(exponent: Node) -> bool:
    return exponent.op == "constant" and abs(exponent.value) <= 16 and exponent.value % 0.5 == 0


@functools.lru_cache(1 << 12)
def is_flat_at_zero(root: Node) -> bool:
    """Whether it is of second order in the gaps between both points, as a squared distance is."""
    orders: dict[Node, float] = {}
    for node in in_order([root]):
        op, own = node.op, [orders[arg] for arg in node.args]
        order = math.inf if node is ZERO else 0.0
        if node.scope == Scope.NEITHER:
            pass
        elif op in ("add", "sub", "max", "min"):
            is_gap = op == "sub" and {arg.scope for arg in node.args} <= {Scope.QUERY, Scope.SOURCE}
            order = max(is_gap, min(own))
        elif op == "mul":
            order = max(2, sum(own)) if node.args[0] is node.args[1] else sum(own)
        elif op == "select":
            order = min(own[1:])
        elif op in ("neg", "abs", "sin", "tanh", "log1p", "expm1") or (op == "div" and not own[1]):
            order = own[0]
        elif op == "root":
            order = own[0] / 2
        orders[node] = order
    return orders[root] >= 2


def _sqrt(a: Node) -> Node | None:
    return apply("root", a) if is_flat_at_zero(a) else None


def _pow(a: Node, b: Node) -> Node | None:
    """Whole and half powers become products. Negative ones do so in `lowering`."""
    if b is _MINUS_ONE:
        return 1 / a
    if not is_half_power(b) or b.value < 0:
        return None
    if b.value % 1:  # above 1, the slope at 0 is 0
        return apply("pow", a, b.value - 0.5) * apply("sqrt" if b.value < 1 else "root", a)
    if b.value < 2:
        return a if b.value == 1 else ONE
    half = apply("pow", a, b.value // 2)
    return half * half * (a if b.value % 2 else ONE)


def _select(condition: Node, a: Node, b: Node) -> Node | None:
    if condition.op == "constant":
        return b if condition is ZERO else a
    return a if a is b else None


_RULES: dict[str, Callable[..., Node | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": _div,
    "neg": _neg,
    "sqrt": _sqrt,
    "pow": _pow,
    "select": _select,
}

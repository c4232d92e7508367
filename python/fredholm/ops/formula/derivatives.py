"""The gradient of an expression, in reverse mode.

Each term carries a guard, the condition under which its branch of a `select` is taken. A branch
that is not taken may be infinite, and the guard keeps 0 times that from the result.
"""

import functools
import math
from collections.abc import Callable

from .graph import ONE, ZERO, Node, Scope, apply, exactly, in_order, is_flat_at_zero, select, total

Rules = dict[str, Callable[..., tuple[Node | None, ...]]]

_BELL = 2 / math.sqrt(math.pi)
_QUOTIENTS = ("ratio", "over_root")


def _times(g: Node, a: Node) -> Node:
    """The slope in a squared distance may be out of range where that in a coordinate is not."""
    return apply(g.op, _times(g.args[0], a), g.args[1]) if g.op in _QUOTIENTS else g * a


def _of_mul(g: Node, f: Node, a: Node, b: Node) -> tuple[Node, Node | None]:
    if a is b:
        return _times(_times(g, ONE * 2), a), None
    return g * b if b.scope == Scope.PAIR else _times(g, b), g * a


def _of_pow(g: Node, f: Node, a: Node, b: Node, *, is_plain: bool = False) -> tuple[Node, Node]:
    if b.op == "constant" and b.value < 0:
        slope = apply("ratio", g * f * b, a)
    elif is_flat_at_zero(a) and not is_plain:  # a power of a norm
        slope = apply("over_root", g * f * b, a)
    else:
        slope = g * b * apply("pow", a, b - 1)
    return slope, g * f * apply("log", a)


def _of_bessel(op: str, g: Node, f: Node, a: Node, order: Node) -> tuple[Node, None]:
    if op == "bessel_j":
        return -(g * a * apply(op, a, order + 1)), None
    other = apply(op, a, 1 - order)
    if order is ZERO:
        return -(g * other), None
    return g * ((other if op == "bessel_y" else -other) - f / a), None


# From the adjoint g, the result f and the operands, to each operand's adjoint.
_RULES: Rules = {
    "add": lambda g, f, a, b: (g, g),
    "sub": lambda g, f, a, b: (g, -g),
    "below": lambda g, f, a, b: (g, -g),
    "mul": _of_mul,
    "ratio": lambda g, f, a, b: (apply("ratio", g, b), apply("ratio", -(g * f), b)),
    "over_root": lambda g, f, a, b: (apply("over_root", g, b), apply("over_root", -(g * f), b)),
    "fmod": lambda g, f, a, b: (g, -(g * apply("round", (a - f) / b))),
    "div": lambda g, f, a, b: (g / b, -(g / b) * f),
    "quotient": lambda g, f, a, b: (g / b, -(g / b) * f),
    "neg": lambda g, f, a: (-g,),
    "abs": lambda g, f, a: (select(apply("eq", a, 0), 0, select(apply("lt", a, 0), -g, g)),),
    "max": lambda g, f, a, b: (select(apply("eq", a, b), g * 0.5, g),) * 2,
    "min": lambda g, f, a, b: (select(apply("eq", a, b), g * 0.5, g),) * 2,
    "sqrt": lambda g, f, a: (g / f * 0.5,),
    "root": lambda g, f, a: (apply("over_root", g * 0.5, f),),
    "inverse_root": lambda g, f, a: (g * (f * f * f * -0.5),),
    "pow": _of_pow,
    "exp": lambda g, f, a: (g * f,),
    "expm1": lambda g, f, a: (g * (f + 1),),
    "log": lambda g, f, a: (g / a,),
    "log1p": lambda g, f, a: (g / (a + 1),),
    "sin": lambda g, f, a: (g * apply("cos", a),),
    "cos": lambda g, f, a: (-(g * apply("sin", a)),),
    "atan2": lambda g, f, a, b: (g / (a * a + b * b) * b, -(g / (a * a + b * b) * a)),
    "tanh": lambda g, f, a: (g * (1 - f * f),),
    "sigmoid": lambda g, f, a: (g * (f * (1 - f)),),
    "erf": lambda g, f, a: (g * apply("exp", -(a * a)) * _BELL,),
    "erfc": lambda g, f, a: (g * apply("exp", -(a * a)) * -_BELL,),
    "select": lambda g, f, condition, a, b: (None, g, g),
    **{op: functools.partial(_of_bessel, op) for op in ("bessel_j", "bessel_y", "bessel_k")},
}

# From the operands to the condition under which each one has an adjoint, where that is not always.
_GUARDS: dict[str, Callable[..., tuple[Node, ...]]] = {
    "max": lambda a, b: (apply("le", b, a), apply("le", a, b)),
    "min": lambda a, b: (apply("le", a, b), apply("le", b, a)),
    "pow": lambda a, b: (apply("ne", b, 0), apply("ne", a, 0)),
    "atan2": lambda a, b: (apply("ne", a * a + b * b, 0),) * 2,
    "select": lambda condition, a, b: (ONE, condition, apply("eq", condition, 0)),
}


def gradient(root: Node, is_wanted: Callable[[Node], bool]) -> dict[Node, Node]:
    """The derivative of the root in each wanted leaf on which it depends."""

    def is_variable(node: Node) -> bool:
        return not node.args and is_wanted(node)

    return _adjoints(_with_limits(root, _varying(root, is_variable)), is_variable, _RULES)


def _varying(root: Node, is_wanted: Callable[[Node], bool]) -> dict[Node, None]:
    found: dict[Node, None] = {}
    for node in in_order([root]):
        if is_wanted(node) or (node.op in _RULES and any(arg in found for arg in node.args)):
            found[node] = None
    return found


def _with_limits(root: Node, varying: dict[Node, None]) -> Node:
    """A first derivative multiplies g / r by a gap, so it needs no value at r = 0. A second does:
    the slope of g in r, by l'Hôpital's rule. That makes an even function of a norm smooth.
    """
    new: dict[Node, Node] = {}
    for node in in_order([root]):
        args = [new[arg] for arg in node.args]
        new[node] = exactly(node.op, args, node.value)
        if node.op == "over_root" and node.args[1] in varying:
            g, r = args
            limit = _slope(g, r)
            limit = select(apply("lt", apply("abs", limit), math.inf), limit, 0)
            new[node] = select(apply("eq", r, 0), limit, apply("ratio", g, r))
    return new[root]


def _slope(g: Node, r: Node) -> Node:
    """With the last factors left out of the work, so that all axes share it."""
    for a, b in (g.args, g.args[::-1]) if g.op == "mul" else ():
        if r not in in_order([b]):
            return _slope(a, r) * b
    rules = _RULES | {"pow": functools.partial(_of_pow, is_plain=True)}
    return _adjoints(g, lambda node: node is r, rules).get(r, ZERO)


def _adjoints(root: Node, is_wanted: Callable[[Node], bool], rules: Rules) -> dict[Node, Node]:
    varying = _varying(root, is_wanted)
    found: dict[Node, Node] = {}
    pending: dict[Node, dict[Node, Node]] = {root: {ONE: ONE}}  # per node, guard: adjoint
    for node in reversed(varying):
        if node not in pending:
            continue
        guard, adjoint = _merged(pending.pop(node))
        if is_wanted(node):
            found[node] = select(guard, adjoint, 0)
            continue
        guards = _GUARDS[node.op](*node.args) if node.op in _GUARDS else (ONE,) * len(node.args)
        adjoints = rules[node.op](adjoint, node, *node.args)
        for arg, own, term in zip(node.args, guards, adjoints, strict=True):
            if term is not None and arg in varying:
                terms, both = pending.setdefault(arg, {}), guard if own is guard else guard * own
                terms[both] = terms.get(both, ZERO) + term
    return found


def _merged(terms: dict[Node, Node]) -> tuple[Node, Node]:
    if len(terms) == 1:
        return next(iter(terms.items()))
    either = ONE if ONE in terms else functools.reduce(functools.partial(apply, "max"), terms)
    return either, total(select(guard, adjoint, 0) for guard, adjoint in terms.items())

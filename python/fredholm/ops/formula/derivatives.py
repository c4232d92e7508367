"""The gradient of an expression, in reverse mode.

Each term carries a guard, the condition under which its branch of a `select` is taken. A branch
that is not taken may be infinite, and the guard keeps 0 times that from the result.
"""

import functools
import math
from collections.abc import Callable

from .graph import ONE, ZERO, Node, apply, in_order, select, total

_BELL = 2 / math.sqrt(math.pi)

# From the adjoint g, the result f and the operands, to each operand's adjoint.
_RULES: dict[str, Callable[..., tuple[Node | None, ...]]] = {
    "add": lambda g, f, a, b: (g, g),
    "sub": lambda g, f, a, b: (g, -g),
    "mul": lambda g, f, a, b: (g * 2 * a, None) if a is b else (g * b, g * a),
    "div": lambda g, f, a, b: (g / b, -(g / b) * f),
    "quotient": lambda g, f, a, b: (g / b, -(g / b) * f),
    "neg": lambda g, f, a: (-g,),
    "abs": lambda g, f, a: (g * (apply("lt", 0, a) - apply("lt", a, 0)),),
    "max": lambda g, f, a, b: (select(apply("eq", a, b), g * 0.5, g),) * 2,
    "min": lambda g, f, a, b: (select(apply("eq", a, b), g * 0.5, g),) * 2,
    "sqrt": lambda g, f, a: (g / f * 0.5,),
    "root": lambda g, f, a: (g / f * 0.5,),
    "inverse_root": lambda g, f, a: (g * (f * f * f * -0.5),),
    "pow": lambda g, f, a, b: (g * b * apply("pow", a, b - 1), g * f * apply("log", a)),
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
}

# From the operands to the condition under which each one has an adjoint, where that is not always.
_GUARDS: dict[str, Callable[..., tuple[Node, ...]]] = {
    "max": lambda a, b: (apply("le", b, a), apply("le", a, b)),
    "min": lambda a, b: (apply("le", a, b), apply("le", b, a)),
    "root": lambda a: (apply("ne", a, 0),),
    "pow": lambda a, b: (apply("ne", b, 0), apply("ne", a, 0)),
    "atan2": lambda a, b: (apply("ne", a * a + b * b, 0),) * 2,
    "select": lambda condition, a, b: (ONE, condition, apply("eq", condition, 0)),
}


def gradient(root: Node, is_wanted: Callable[[Node], bool]) -> dict[Node, Node]:
    """The derivative of the root in each wanted leaf on which it depends."""
    varying: dict[Node, None] = {}
    for node in in_order([root]):
        if (node.op in _RULES and any(arg in varying for arg in node.args)) or (
            not node.args and is_wanted(node)
        ):
            varying[node] = None
    found: dict[Node, Node] = {}
    pending: dict[Node, dict[Node, Node]] = {root: {ONE: ONE}}  # per node, guard: adjoint
    for node in reversed(varying):
        if node not in pending:
            continue
        guard, adjoint = _merged(pending.pop(node))
        if not node.args:
            found[node] = select(guard, adjoint, 0)
            continue
        guards = _GUARDS[node.op](*node.args) if node.op in _GUARDS else (ONE,) * len(node.args)
        adjoints = _RULES[node.op](adjoint, node, *node.args)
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

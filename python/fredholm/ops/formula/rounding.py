"""Which values of a formula must be rounded exactly as torch rounds them.

A fused multiply-add, or a quotient that is 2 ulps off, changes a smooth result by rounding alone.
Before a jump or the edge of a domain it changes everything: floor(6 / 3) must be 2, and a pair on
the rim of a radius must be inside both forward and backward. Often only a sign matters, as under
the root of a sum of squares. The quicker arithmetic keeps signs and zeros unless terms can cancel.
"""

from collections.abc import Sequence

from .graph import ZERO, Node, in_order

_COMPARISONS = ("lt", "le", "eq", "ne")
_JUMP_ANYWHERE = ("floor", "round", "fmod", "log1p", "below", *_COMPARISONS)
_JUMP_AT_ZERO = ("sqrt", "root", "inverse_root", "log", "atan2")
_KEEP_SIGNS = ("mul", "div", "neg", "abs", "sqrt", "root", "exp", "detach")
_NEVER_NEGATIVE = ("abs", "sqrt", "root", "exp", "sigmoid", *_COMPARISONS)


def exact_nodes(mask: Node, values: Sequence[Node], scores: Sequence[Node] = ()) -> set[Node]:
    nodes = in_order([mask, *values])
    never_negative = _never_negative(nodes)
    exact = set(scores)
    signed = {mask}  # of which the sign, or being 0, decides something
    for node in reversed(nodes):
        op, args = node.op, node.args
        if node in signed:
            if op in _KEEP_SIGNS or (op == "add" and node in never_negative):
                signed.update(args)
            elif op not in _COMPARISONS:
                exact.add(node)
        if node in exact:
            exact.update(args)
        elif op in _JUMP_AT_ZERO or (op in _COMPARISONS and ZERO in args):
            signed.update(args)
        elif op in _JUMP_ANYWHERE:
            exact.update(args)
        elif op == "select":
            signed.add(args[0])
        elif op == "pow":  # a negative base needs a whole exponent
            signed.add(args[0])
            exact.add(args[1])
    return exact


def _never_negative(nodes: list[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        if (
            node.op in _NEVER_NEGATIVE
            or (node.op == "constant" and node.value >= 0)
            or (node.op == "mul" and node.args[0] is node.args[1])
            or (node.op in ("add", "mul", "div") and found.issuperset(node.args))
        ):
            found.add(node)
    return found

"""The operations that no back end has, in terms of those that all have.

They stay whole until a program runs, since their derivatives and bounds are better that way.
"""

import functools

from ..._common.bessel import bessel
from .graph import Node, apply, exactly, in_order, is_half_power, select
from .program import parsed, text_of

# With the number of their operands.
COMPOSITE = {"ratio": 2, "over_root": 2, "bessel_j": 2, "bessel_y": 2, "bessel_k": 2}


@functools.lru_cache(256)
def lowered(text: str, *, is_double: bool) -> str:
    program, new = parsed(text), dict[Node, Node]()
    for node in in_order(program.roots):
        args = [new[arg] for arg in node.args]
        new[node] = _lowered(node.op, args, is_double) or exactly(node.op, args, node.value)
    products = tuple(tuple((new[n], block) for n, block in terms) for terms in program.products)
    sums = tuple(new[node] for node in program.sums)
    return text_of(program._replace(mask=new[program.mask], sums=sums, products=products))


def _lowered(op: str, args: list[Node], is_double: bool) -> Node | None:
    if op == "pow" and is_half_power(args[1]) and args[1].value < 0:
        return 1 / apply("pow", args[0], -args[1])
    if op not in COMPOSITE:
        return None
    a, b = args
    if op.startswith("bessel"):
        return bessel(apply, op[-1], int(b.value), a, is_double=is_double)
    return a * (1 / b) if op == "ratio" else select(apply("eq", b, 0), 0, a * (1 / b))

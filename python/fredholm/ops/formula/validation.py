"""Checks a program whose text may come from a file, such as an exported graph.

Afterwards every operation is a known one with all its operands, every constant is a float, and
every index is an integer within its row.
"""

import functools
from typing import Any

from .cuda_source import OPERAND_COUNTS
from .graph import LEAVES, Node, in_order
from .lowering import COMPOSITE
from .program import Program, parsed

MOST_NUMBERS = 1 << 16
_MOST_ORDERS = 16


@functools.lru_cache(256)
def validate(text: str) -> int:
    """Gives how many of the call's numbers it needs."""
    program = parsed(text)
    nodes = in_order(program.roots)
    for node in nodes:
        if node.op in LEAVES:
            is_valid = not node.args and _is_valid_leaf(node, program)
        else:
            is_valid = (OPERAND_COUNTS | COMPOSITE).get(node.op) == len(node.args)
        if is_valid and node.op.startswith("bessel"):
            order = node.args[1]
            is_valid = order.op == "constant" and order.value in range(_MOST_ORDERS)
        if not is_valid:
            raise _damaged(f"{node.op} of {len(node.args)} operands with the value {node.value!r}")
    for terms in program.products:
        for _, block in terms:
            if not _is_index(block, len(program.sources.blocks)):
                raise _damaged(f"product with the block {block!r}")
    if program.scores != 0 and not _are_valid_scores(program):
        raise _damaged(f"count of {program.scores!r} scores")
    return max([node.value + 1 for node in nodes if node.op == "number"], default=0)


def _are_valid_scores(program: Program) -> bool:
    if not _is_index(program.scores, len(program.sums) + 1) or type(program.is_hard) is not bool:
        return False
    are_even = len(program.sums) % program.scores == len(program.products) % program.scores == 0
    return are_even and not program.queries.blocks and not (program.is_hard and program.products)


def _is_valid_leaf(node: Node, program: Program) -> bool:
    if node.op == "constant":
        return type(node.value) is float
    if node.op == "dot":
        counts = (len(program.queries.blocks), len(program.sources.blocks))
        return len(node.value) == len(counts) and all(map(_is_index, node.value, counts))
    rows = {"query": program.queries, "source": program.sources}
    return _is_index(node.value, len(rows[node.op].features) if node.op in rows else MOST_NUMBERS)


def _is_index(value: Any, count: int) -> bool:
    return type(value) is int and 0 <= value < count


def _damaged(part: str) -> ValueError:
    return ValueError(
        f"The formula's program has an invalid {part}. If it comes from an exported graph, export "
        "the model again with this version of fredholm."
    )

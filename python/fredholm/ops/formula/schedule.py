"""A program as instructions for the CPU's interpreter. csrc/integral/formula_args.h defines them.

The interpreter works on a block of pairs: a few sources by four vectors of queries, or as many
edges of a graph. Each value has a register in scratch memory, whose size follows the value's scope.
So what depends on the query alone is computed once, and what depends on the source alone at a
quarter of the cost.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .graph import ONE, OPERATIONS, ZERO, Node, Scope, exactly, in_order, scores_in, select
from .lowering import COMPOSITE
from .program import Program, parsed

# In the order of the enum Opcode.
OPCODES = (
    *("constant", "query", "source", "dot", "skip", "sum", "product", "peak"),
    *("products", "gaps", "term", "decay", "share", "copy"),
    *(name for name in OPERATIONS if name not in ("root", "detach", "quotient", *COMPOSITE)),
)
_SAME = {
    "quotient": "div",
    "root": "sqrt",
    "detach": "copy",
    "spread": "copy",
    "number": "constant",
}
_VECTORS = 4  # in a row of a block
_CACHED_VECTORS = 384  # of 64 bytes, which leave a quarter of the first-level cache free
_GAP = 5
_MOST_TERMS = 8  # of one sum of products, whose operands all need registers at once
_FIELDS = 14  # of an Instruction


class Schedule(NamedTuple):
    code: Tensor  # (instructions, fields)
    prologue: int  # how many of them run once for each tile of queries
    rows: int  # of a block
    vectors: int  # of all registers
    constants: list[float]  # they come before the call's numbers


class _Step(NamedTuple):
    op: str
    operands: tuple[Node, ...] = ()
    result: Node | None = None
    places: tuple[int, ...] = ()  # the features, blocks or constant that it reads or adds to


@functools.lru_cache(256)
def schedule_of(text: str, *, on_graph: bool, has_long_blocks: bool) -> Schedule:
    steps = list(_steps(parsed(text)))

    def scope(node: Node) -> int:
        return Scope.PAIR if on_graph and node.scope else node.scope

    def is_early(step: _Step) -> bool:
        return step.result is not None and not scope(step.result) & Scope.SOURCE

    steps.sort(key=lambda step: not is_early(step))
    slots, counts = _slots(steps, {s.result: scope(s.result) for s in steps if s.result})
    per_row = _VECTORS * counts[Scope.PAIR] + counts[Scope.SOURCE]
    rows = next((r for r in (16, 12, 8) if r * per_row <= _CACHED_VECTORS), _VECTORS)
    rows = 32 if has_long_blocks else rows  # the matrix products then matter more
    sizes = [_VECTORS, _VECTORS, rows, _VECTORS * rows]  # in vectors, by scope
    # Registers that lie a multiple of 4 KB apart would share sets of the cache.
    pitches = [*sizes[: Scope.PAIR], sizes[Scope.PAIR] + _GAP]
    starts = np.cumsum([0, *(counts[kind] * pitch for kind, pitch in enumerate(pitches))])

    def address(node: Node) -> int:
        return int(starts[scope(node)]) + slots[node] * pitches[scope(node)]

    def operand(node: Node, within: int) -> tuple[int, int, int]:
        """The address, and the strides of a row and of a vector in it."""
        strides = [(0, 0), (0, 1), (1, 0), (_VECTORS, 1)]
        return address(node), *strides[Scope.PAIR if scope(node) == within else scope(node)]

    literals = [s.result for s in steps if s.result and s.result.op == "constant"]
    code = []
    for step in steps:
        within = scope(step.result) if step.result else Scope.PAIR
        places = step.places
        if step.result and step.op == "constant":
            is_literal = step.result.op == "constant"
            places = (literals.index(step.result) if is_literal else len(literals) + places[0],)
        lines = [(step.op, step.operands)]
        if step.op in ("products", "gaps"):
            addend, *factors = step.operands
            terms = list(zip(factors[::2], factors[1::2], strict=True))
            lines, places = [(step.op, (addend,)), *[("term", two) for two in terms]], (len(terms),)
        target = address(step.result) if step.result else 0
        for op, operands in lines:
            header = [OPCODES.index(op), sizes[within] // _VECTORS, target, *(*places, 0, 0)[:2]]
            fields = header + [number for node in operands for number in operand(node, within)]
            code.append(fields + [0] * (_FIELDS - len(fields)))
    return Schedule(
        torch.tensor(code, dtype=torch.int32, device="cpu"),
        sum(map(is_early, steps)),
        rows,
        int(starts[-1]),
        [node.value for node in literals],
    )


def _steps(program: Program) -> Iterator[_Step]:
    """Each result is added as soon as it exists, which frees its register."""

    def masked(node: Node, otherwise: float = 0) -> Node:
        node = select(program.mask, node, otherwise)
        return node if node.scope == Scope.PAIR else exactly("spread", [node])

    def factors(node: Node) -> tuple[Node, ...]:
        is_product = node.op == "mul" and node.args[0].scope == node.args[1].scope == Scope.PAIR
        return node.args if is_product else (node, ONE)

    def term(node: Node, o: int) -> tuple[Node, ...]:
        if not shares:
            return factors(masked(node))
        return shares[program.score_of_sum(o)], select(program.mask, node, ZERO)

    def coefficient(node: Node, w: int) -> Node:
        if not shares:
            return masked(node)
        return shares[program.score_of_product(w)] * select(program.mask, node, ZERO)

    scores = program.sums[: program.scores]
    shares = [exactly("peak", [masked(node, -math.inf)], k) for k, node in enumerate(scores)]
    ends = [] if program.mask is ONE else [_Step("skip", (program.mask,))]
    ends += [
        _Step("sum", term(node, o), places=(o,))
        for o, node in enumerate(program.sums)
        if node is not ZERO and o >= program.scores
    ]
    ends += [
        _Step("product", (coefficient(node, w),), places=(w, block))
        for w, terms in enumerate(program.products)
        for node, block in terms
    ]
    roots = [node for end in ends for node in end.operands]
    uses = _uses(roots)
    # What else reads a score's parts must not decide how they are fused, and so rounded.
    in_scores = _uses([*dict.fromkeys([*scores, *scores_in(in_order(roots))])])
    done: set[Node | None] = set()
    for end in ends:
        pending = [end]
        while pending:
            missing = [node for node in pending[-1].operands if node not in done]
            if missing:
                pending.append(
                    _step_for(missing[0], in_scores if missing[0] in in_scores else uses)
                )
            else:
                done.add(pending[-1].result)
                yield pending.pop()


def _uses(roots: list[Node]) -> Counter[Node]:
    return Counter([*roots, *(arg for node in in_order(roots) for arg in set(node.args))])


def _step_for(node: Node, uses: Counter[Node]) -> _Step:
    """With products, squared differences or a sign folded in, if nothing else needs them."""

    def is_private(part: Node, op: str) -> bool:
        return part.op == op and uses[part] == 1 and part.scope == node.scope

    def is_gap(product: Node) -> bool:
        return product.args[0] is product.args[1] and is_private(product.args[0], "sub")

    if not node.args:
        places = () if node.op == "constant" else node.value if node.op == "dot" else (node.value,)
        return _Step(_SAME.get(node.op, node.op), (), node, places)
    if node.op == "exp" and is_private(node.args[0], "neg"):
        return _Step("decay", node.args[0].args, node)
    if node.op == "exp" and node.args[0].op == "below":
        return _Step("share", node.args[0].args, node)
    if node.op == "peak":
        return _Step("peak", node.args, node, (node.value,))
    terms: list[Node] = []
    rest = node
    while node.scope == Scope.PAIR and len(terms) < _MOST_TERMS:
        if rest is not node and not (is_private(rest, "add") or is_private(rest, "mul")):
            break
        ways: list[tuple[Node, ...]] = [(rest, ZERO)] if rest.op == "mul" else []
        ways += [rest.args, rest.args[::-1]] if rest.op == "add" else []
        ways = [
            (term, other)
            for term, other in ways
            if (term is rest or (is_private(term, "mul") and term is not other))
            and (not terms or is_gap(term) == is_gap(terms[0]))
        ]
        if not ways:
            break
        term, rest = ways[0]
        terms.append(term)
    if terms and is_gap(terms[0]):
        return _Step("gaps", (rest, *[one for t in terms for one in t.args[0].args]), node)
    if terms and node.op == "add":
        return _Step("products", (rest, *[one for t in terms for one in t.args]), node)
    return _Step(_SAME.get(node.op, node.op), node.args, node)


def _slots(steps: list[_Step], scopes: dict[Node, int]) -> tuple[dict[Node, int], list[int]]:
    """Each value's register among those of its scope, and how many each scope has."""
    last_use = {node: index for index, step in enumerate(steps) for node in step.operands}
    slots: dict[Node, int] = {}
    counts, free = [0] * 4, []
    for index, step in enumerate(steps):
        for node in dict.fromkeys(step.operands):
            if scopes[node] == Scope.PAIR and last_use[node] == index:
                free.append(slots[node])
        if step.result is not None:
            scope = scopes[step.result]
            if scope == Scope.PAIR and free:
                slots[step.result] = free.pop()
            else:
                slots[step.result], counts[scope] = counts[scope], counts[scope] + 1
    return slots, counts

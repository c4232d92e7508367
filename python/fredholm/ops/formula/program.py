"""What the `formula` op sums, and the programs that give its derivatives.

Each point has a row of numbers: single features, and then blocks that all have one length. A block
holds what shares one evaluation of the formula, such as a batch of values. The result has the same
form for each query i. With the sums over the sources j where the mask holds,

    feature o = sum_j sums[o],    block w = sum_j sum_t coefficient_t * (block t of source j).

A formula reads blocks only through their dot products. That closes the family under derivatives.

With `scores`, that many of the first features are instead the largest of their terms, or *peaks*.
The other features, and the blocks, divide evenly among the scores, and each of their terms is
multiplied by its score's *share*, exp(score - peak). Derivatives hold the peaks fixed, which
changes nothing in peak + log(feature) or in a quotient of two results. If the program `is_hard`,
the share is 1 at the peak and 0 below it, and a feature is the largest of its terms and 0.
"""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

from .derivatives import gradient
from .graph import ZERO, Node, apply, exactly, in_order, leaf, substituted, total

Terms = tuple[tuple[Node, int], ...]  # coefficients, each with its block of the source's


class Row(NamedTuple):
    """For each feature and each block of one side, whether derivatives in it can be asked for."""

    features: tuple[bool, ...]
    blocks: tuple[bool, ...]

    @property
    def is_live(self) -> bool:
        return any(self.features) or any(self.blocks)

    def followed_by(self, other: "Row") -> "Row":
        return Row(self.features + other.features, self.blocks + other.blocks)

    def all_set_to(self, is_live: bool) -> "Row":
        return Row((is_live,) * len(self.features), (is_live,) * len(self.blocks))


class Program(NamedTuple):
    queries: Row
    sources: Row
    mask: Node
    sums: tuple[Node, ...]
    products: tuple[Terms, ...]
    scores: int = 0
    is_hard: bool = False

    @property
    def peaks(self) -> Row:
        return Row((False,) * self.scores, ())

    def score_of_sum(self, o: int) -> int:
        return o if o < self.scores else (o - self.scores) // (len(self.sums) // self.scores - 1)

    def score_of_product(self, w: int) -> int:
        return w * self.scores // len(self.products)

    def weighed(self, shares: Sequence[Node]) -> "Program":
        """The plain sums with these shares, and with 0 for the peaks."""
        sums = [shares[self.score_of_sum(o)] * node for o, node in enumerate(self.sums)]
        products = [
            tuple((shares[self.score_of_product(w)] * node, block) for node, block in terms)
            for w, terms in enumerate(self.products)
        ]
        sums[: self.scores] = [ZERO] * self.scores
        return Program(self.queries, self.sources, self.mask, tuple(sums), tuple(products))

    @property
    def results(self) -> Row:
        return Row((True,) * len(self.sums), (True,) * len(self.products))

    @property
    def roots(self) -> list[Node]:
        return [self.mask, *self.sums, *[node for terms in self.products for node, _ in terms]]

    def block_length(self, query_width: int, source_width: int) -> int:
        """From the lengths of both sides' rows."""
        features = len(self.queries.features) + len(self.sources.features)
        blocks = len(self.queries.blocks) + len(self.sources.blocks)
        return (query_width + source_width - features) // blocks if blocks else 0


@functools.lru_cache(256)
def text_of(program: Program) -> str:
    """For the op, which takes no Python objects."""
    place = {node: index for index, node in enumerate(in_order(program.roots))}
    nodes = [(n.op, [place[arg] for arg in n.args], n.value) for n in place]
    sums = [place[node] for node in program.sums]
    products = [[(place[node], block) for node, block in terms] for terms in program.products]
    fields = (program.queries, program.sources, nodes, place[program.mask], sums, products)
    reduction = (program.scores, program.is_hard) if program.scores else ()
    return json.dumps((*fields, *reduction), separators=(",", ":"))


@functools.lru_cache(256)
def parsed(text: str) -> Program:
    queries, sources, listed, mask, sums, products, *reduction = json.loads(text)
    nodes: list[Node] = []
    for op, args, value in listed:
        value = tuple(value) if op == "dot" else value
        nodes.append(exactly(op, [nodes[arg] for arg in args], value))
    return Program(
        Row(*map(tuple, queries)),
        Row(*map(tuple, sources)),
        nodes[mask],
        tuple(nodes[index] for index in sums),
        tuple(tuple((nodes[index], block) for index, block in terms) for terms in products),
        *reduction,
    )


@functools.lru_cache(256)
def at_peaks(text: str) -> str:
    """Gives the same sums without scores, if the peaks follow the queries' rows."""
    program, shares = parsed(text), []
    for k, score in enumerate(program.sums[: program.scores]):
        peak = leaf("query", len(program.queries.features) + k)
        is_at_peak = apply("max", apply("le", peak, score), apply("ne", score, score))
        shares.append(is_at_peak if program.is_hard else apply("exp", apply("below", score, peak)))
    queries = program.queries.followed_by(program.peaks)
    return text_of(program.weighed(shares)._replace(queries=queries))


@functools.lru_cache(256)
def query_gradient(text: str, *, is_grad_live: bool) -> str:
    """Gives the gradient of the queries' rows, if the result's gradient follows them."""
    program = parsed(text)
    queries = program.queries.followed_by(program.results.all_set_to(is_grad_live))
    sums, products = _pulled(_pairing(program, program.queries), program.queries, first=Row((), ()))
    return text_of(Program(queries, program.sources, program.mask, sums, products))


@functools.lru_cache(256)
def source_gradient(text: str, *, is_grad_live: bool) -> str:
    """The same for the sources' rows. It sums over the queries, so the two sides change places."""
    program = parsed(text)
    queries = program.queries.followed_by(program.results.all_set_to(is_grad_live))
    pairing, mask = substituted([_pairing(program, program.queries), program.mask], _exchanged)
    sums, products = _pulled(pairing, program.sources, first=Row((), ()))
    return text_of(Program(program.sources, queries, mask, sums, products))


@functools.lru_cache(256)
def exchanged(text: str) -> str:
    """For a program without blocks: the same terms, summed over the queries for each source."""
    program = parsed(text)
    mask, *sums = substituted(program.roots, _exchanged)
    return text_of(Program(program.sources, program.queries, mask, tuple(sums), ()))


@functools.lru_cache(256)
def tangent(text: str, *, of_queries: bool, of_sources: bool) -> str:
    """Gives the result's tangent, if each of those sides is followed by its own."""
    program = parsed(text)
    own, other = (
        row if is_moved else row.all_set_to(is_live=False)
        for row, is_moved in ((program.queries, of_queries), (program.sources, of_sources))
    )
    queries = program.queries.followed_by(own) if of_queries else program.queries
    sources = program.sources.followed_by(other) if of_sources else program.sources

    def change(node: Node) -> Node:
        if node.op == "dot":
            a, b = node.value
            moves_a = a < len(own.blocks) and own.blocks[a]
            return (leaf("dot", (a + len(own.blocks), b)) if moves_a else ZERO) + (
                leaf("dot", (a, b + len(other.blocks))) if other.blocks[b] else ZERO
            )
        features = {"query": own.features, "source": other.features}.get(node.op, ())
        is_moved = bool(features) and node.value < len(features) and features[node.value]
        return leaf(node.op, node.value + len(features)) if is_moved else ZERO

    # The change of the pairing is linear in the cotangent, and the factors are the tangents.
    slopes = gradient(_pairing(program, queries), lambda node: change(node) is not ZERO)
    moved = total(slope * change(node) for node, slope in slopes.items())
    sums, products = _pulled(moved, program.results, first=queries)
    return text_of(Program(queries, sources, program.mask, sums, products))


def _pairing(program: Program, first: Row) -> Node:
    """One pair's share of the result's product with a cotangent that follows the row `first`."""
    terms = [node * leaf("query", len(first.features) + o) for o, node in enumerate(program.sums)]
    for w, products in enumerate(program.products):
        terms += [node * leaf("dot", (len(first.blocks) + w, block)) for node, block in products]
    return total(terms)


def _pulled(root: Node, row: Row, first: Row) -> tuple[tuple[Node, ...], tuple[Terms, ...]]:
    """The root's derivatives in the live parts of `row`, which follows `first` in a query's row."""
    features = {len(first.features) + k for k, is_live in enumerate(row.features) if is_live}
    blocks = {len(first.blocks) + k for k, is_live in enumerate(row.blocks) if is_live}

    def is_wanted(node: Node) -> bool:
        if node.op == "dot":
            return node.value[0] in blocks
        return node.op == "query" and node.value in features

    found = gradient(root, is_wanted)
    dots = [(node.value, slope) for node, slope in found.items() if node.op == "dot"]
    return (
        tuple(
            found.get(leaf("query", len(first.features) + k), ZERO)
            for k in range(len(row.features))
        ),
        tuple(
            tuple((slope, b) for (a, b), slope in dots if a == len(first.blocks) + k)
            for k in range(len(row.blocks))
        ),
    )


def _exchanged(node: Node) -> Node:
    if node.op == "dot":
        return leaf("dot", node.value[::-1])
    other = {"query": "source", "source": "query"}.get(node.op)
    return node if other is None else leaf(other, node.value)

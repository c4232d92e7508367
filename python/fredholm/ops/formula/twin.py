"""The `formula` op in plain torch."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..pairs import Pairs, Tile
from .graph import Node, computed, in_order
from .program import Program, Row, at_peaks, parsed, text_of


def evaluated(roots: Sequence[Node], read: Callable[[Node], Tensor]) -> list[Tensor]:
    """read(leaf) gives a leaf's values. They must broadcast against each other."""
    values: dict[Node, Tensor] = {}
    for node in in_order(roots):
        operands = [values[arg] for arg in node.args]
        values[node] = computed(node.op, node.args, operands) if operands else read(node)
    return [values[root] for root in roots]


def formula_twin(
    program: Program, x: Tensor, y: Tensor, pairs: Pairs, numbers: Sequence[float]
) -> Tensor:
    if not program.scores:
        return _twin(program, x, y, pairs, numbers, least=None)
    scores = program._replace(sums=program.sums[: program.scores], products=())
    features = y[..., : len(program.sources.features)]
    scores = scores._replace(sources=Row(program.sources.features, ()))
    peaks = _twin(scores, x.detach(), features.detach(), pairs, numbers, least=-math.inf)
    least = 0 if program.is_hard else None
    out = _twin(
        parsed(at_peaks(text_of(program))), torch.cat([x, peaks], 2), y, pairs, numbers, least
    )
    return torch.cat([peaks, out[..., program.scores :]], 2)


def _twin(
    program: Program,
    x: Tensor,
    y: Tensor,
    pairs: Pairs,
    numbers: Sequence[float],
    least: float | None,
) -> Tensor:
    """With `least`, the largest of that and the terms takes the place of their sum."""
    length = program.block_length(x.shape[2], y.shape[2])
    out = x.new_full((*x.shape[:2], len(program.sums) + len(program.products) * length), least or 0)
    gathered = 0 if pairs.offsets is None else x.shape[2] + y.shape[2] + out.shape[2]
    for tile in pairs.tiles(x, y, len(in_order(program.roots)) + gathered):
        own = _tile_sums(program, tile, x, y, length, numbers, least)
        out = tile.add_to_queries(out, own) if least is None else tile.raise_queries(out, own)
    return out


def _tile_sums(
    program: Program,
    tile: Tile,
    x: Tensor,
    y: Tensor,
    length: int,
    numbers: Sequence[float],
    least: float | None,
) -> Tensor:
    own, other = tile.at_queries(x), tile.at_sources(y)
    shape = (*own.shape[:2], other.shape[2])
    own_blocks, other_blocks = (
        t[..., len(row.features) :].unflatten(3, (len(row.blocks), length))
        for t, row in ((own, program.queries), (other, program.sources))
    )

    def read(node: Node) -> Tensor:
        if node.op == "dot":
            a, b = node.value
            return torch.einsum("sijr,sijr->sij", own_blocks[..., a, :], other_blocks[..., b, :])
        if node.op in ("query", "source"):
            return (own if node.op == "query" else other)[..., node.value]
        value = numbers[node.value] if node.op == "number" else node.value
        return x.new_ones(()) * value

    mask, *values = evaluated(program.roots, read)
    kept = iter([torch.where(mask != 0, value, least or 0).expand(shape) for value in values])
    reduce = torch.sum if least is None else torch.amax
    columns = [reduce(next(kept), 2, keepdim=True) for _ in program.sums]
    for terms in program.products:
        columns.append(x.new_zeros(*shape[:2], length))
        for _, block in terms:
            term = torch.einsum("sij,sijr->sir", next(kept), other_blocks[..., block, :])
            columns[-1] = columns[-1] + term
    return torch.cat(columns, 2)

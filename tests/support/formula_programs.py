"""Programs for the `formula` op, built by hand, and rows to run them on."""

import torch

from fredholm.ops.formula.graph import ONE, ZERO, apply, leaf, total
from fredholm.ops.formula.program import (
    Program,
    Row,
    parsed,
    query_gradient,
    source_gradient,
    text_of,
)


def query(k):
    return leaf("query", k)


def source(k):
    return leaf("source", k)


def number(k):
    return leaf("number", k)


def dot(a, b):
    return leaf("dot", (a, b))


def program(own, other, *, mask=ONE, sums=(), products=()):
    """Each side is its numbers of features and of blocks."""
    rows = [Row((True,) * features, (True,) * blocks) for features, blocks in (own, other)]
    return text_of(Program(*rows, mask, tuple(sums), tuple(map(tuple, products))))


GAPS = [query(k) - source(k) for k in range(3)]
SQUARE = total(gap * gap for gap in GAPS)
DISTANCE = apply("root", SQUARE)
CAUSAL = apply("le", source(0), query(0))
NUMBERS = [0.7, 1.3, 0.4]


def linear(kernel, mask=ONE):
    """A kernel in three dimensions, applied to one block."""
    return program((3, 0), (3, 1), mask=mask, products=[[(kernel, 0)]])


_SCALED = [gap * number(k) for k, gap in enumerate(GAPS)]
KERNELS = {
    "yukawa": linear(apply("exp", -number(0) * DISTANCE) / DISTANCE, apply("ne", SQUARE, 0)),
    "multiquadric": linear(apply("sqrt", SQUARE + number(1) * number(1))),
    "anisotropic": linear(apply("exp", -total(gap * gap for gap in _SCALED))),
}

# It has a value of every scope, parts that are 0 or never read, and blocks that serve twice.
_WAVE = apply("sin", query(0) * number(2)) * apply("exp", source(2) * 0.3) / (1 + SQUARE)
MIXED = program(
    (3, 3),
    (4, 3),
    mask=CAUSAL,
    sums=[_WAVE * dot(2, 0), ZERO, apply("cos", query(1)), source(1) * source(1), number(0) * 2],
    products=[[(_WAVE, 2), (dot(0, 2) * query(1), 0)], [], [(ONE, 0)]],
)
WITHOUT_BLOCKS = program((3, 0), (3, 0), sums=[apply("tanh", SQUARE), GAPS[0] * source(1)])


def with_gradients(text):
    pulled = [pull(text, is_grad_live=False) for pull in (query_gradient, source_gradient)]
    return [text, *pulled]


def rows(text, *, queries, sources, length=0, samples=1):
    """Random x and y, in float64 but with the digits of float32."""
    sides = ((queries, parsed(text).queries), (sources, parsed(text).sources))
    return [
        torch.randn(samples, count, len(row.features) + len(row.blocks) * length).double()
        for count, row in sides
    ]


def graph(degrees, sources):
    """Offsets and indices."""
    offsets = torch.tensor([0, *degrees]).cumsum(0)
    return offsets, torch.randint(sources, (int(offsets[-1]),))

"""Which pairs take part in a sum, as formulas of their features."""

import functools
import math
from collections.abc import Sequence

from .graph import ONE, Node, apply, select


def causal_factor(own: Sequence[Node], other: Sequence[Node]) -> Node:
    """From a query's keys and a source's. `Pairs` says what they mean."""
    rank = len(own) // 2

    def on_axis(k: int) -> Node:
        on_tie = own[rank + k] * other[rank + k]
        return select(apply("eq", other[k], own[k]), on_tie, apply("lt", other[k], own[k]))

    return math.prod(map(on_axis, range(rank)), start=ONE)


def is_apart(x: Sequence[Node], y: Sequence[Node]) -> Node:
    differences = (apply("ne", a, b) for a, b in zip(x, y, strict=True))
    return functools.reduce(lambda a, b: select(a, ONE, b), differences)

"""Runs a program on a card."""

from collections.abc import Sequence

from torch import Tensor

from ..integral.pairs import Pairs


def is_available(like: Tensor) -> bool:
    return False


def run(text: str, x: Tensor, y: Tensor, pairs: Pairs, numbers: Sequence[float]) -> Tensor | None:
    return None

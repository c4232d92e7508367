"""The tensors and numbers that a formula reads, as the leaves of its graph."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dispatch.torch_state import may_vary
from .graph import Node, constant, leaf
from .scalars import Complex

MOST_FEATURES = 256  # of one side
_LARGEST_LITERAL = 16


class Untraceable(Exception):
    """Its text says what keeps a function from being fused."""


class Columns:
    """Gathers a row of features for each query and for each source.

    What is the same at all points, such as a parameter, joins the sources. The gradient of u needs
    a sum for each source anyway, so the parameter's costs no further pass over the pairs.
    """

    def __init__(self, queries: int, sources: int, like: Tensor) -> None:
        self.counts, self.like = {"query": queries, "source": sources}, like
        self.dtype = like.dtype
        self.numbers: dict[float, int] = {}
        self.tensors: dict[str, list[Tensor]] = {"query": [], "source": []}
        self.live: dict[str, list[bool]] = {"query": [], "source": []}

    @property
    def samples(self) -> int:
        return max([1, *[len(t) for side in self.tensors.values() for t in side]])

    def number(self, value: complex) -> Node | Complex:
        """Only small halves enter the program, so that it serves every other value too."""
        if isinstance(value, complex):
            return Complex(self._real_number(value.real), self._real_number(value.imag))
        return self._real_number(float(value))

    def add(self, side: str, t: Tensor) -> Any:
        """The leaves for (1 or samples, 1 or points, features), as an array."""
        if t.is_complex():
            pairs = self.add(side, torch.view_as_real(t.resolve_conj()).flatten(2))
            return np.frompyfunc(Complex, 2, 1)(pairs[::2], pairs[1::2])
        live = self.live[side]
        if len(live) + t.shape[2] > MOST_FEATURES:
            raise Untraceable(f"it reads more than {MOST_FEATURES} numbers at each {side}")
        leaves = [leaf(side, len(live) + k) for k in range(t.shape[2])]
        live += [t.is_floating_point() and may_vary(t)] * t.shape[2]
        self.tensors[side].append(t)
        return np.array(leaves, dtype=object)

    def rows(self, side: str, blocks: Tensor | None = None) -> Tensor:
        """(samples, points, numbers)"""
        parts = [*self.tensors[side], *([] if blocks is None else [blocks])]
        shape = (self.samples, self.counts[side], -1)
        return torch.cat([t.to(self.like.device, self.dtype).expand(shape) for t in parts], 2)

    def _real_number(self, value: float) -> Node:
        if not math.isfinite(value) or (abs(value) <= _LARGEST_LITERAL and value % 0.5 == 0):
            return constant(value)
        return leaf("number", self.numbers.setdefault(value, len(self.numbers)))

"""The arguments on which a trial runs: a slice of the real ones, and which calls count as alike."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# The numbers in a slice's largest tensor: more than a card's cache holds, yet quick to move.
MOST_NUMBERS = 1 << 25
_NOISE_PERIOD = 65521  # a prime, so that no stride meets it


class Probe(NamedTuple):
    """What a trial must know of an op.

    Attributes:
        cut: (*args) gives the arguments of a smaller call of the same character.
        data: the arguments that may take any values, unlike points or radii.
        exact: (*args) gives the sizes that must not be rounded, such as the length of an FFT.
        jumps: (*args) says whether rounding can flip a term, as in the slope of a ReLU.
        free: the arguments whose values say nothing about which path is best.
        formula: (*args) gives the user's formula, if the kernel is generated from one. Such a
            kernel is judged on its own, and its formula may be ill-conditioned.
    """

    cut: Callable[..., Sequence[Any]]
    data: Sequence[int]
    exact: Callable[..., tuple[int, ...]] = lambda *_: ()
    jumps: Callable[..., bool] = lambda *_: False
    free: Sequence[int] = ()
    formula: Callable[..., str | None] = lambda *_: None

    def kind(self, args: Sequence[Any]) -> tuple[Hashable, ...]:
        """Equal for calls that one trial serves."""
        described = [
            _size_class(a.shape) if isinstance(a, Tensor) else tuple(a) if type(a) is list else a
            for i, a in enumerate(args)
            if i not in self.free
        ]
        return (*self.exact(*args), *described)

    def sliced(self, args: Sequence[Any]) -> list[Any]:
        """Copies, in which NaN and infinity are 0."""
        return [
            a.nan_to_num(0, 0, 0) if isinstance(a, Tensor) and a.is_floating_point() else a
            for a in self.cut(*args)
        ]

    def stirred(self, args: Sequence[Any], seed: int) -> list[Any]:
        """The data times noise, which keeps its size and its zeros but lets no sum cancel.

        Data that are all 0, as the first gradient often is, would prove nothing. They become noise.
        """
        draws = np.random.default_rng(seed)
        stirred = list(args)
        for i in self.data:
            if (t := args[i]) is not None:
                period = torch.from_numpy(draws.standard_normal(_NOISE_PERIOD)).to(t)
                noise = period.repeat(t.numel() // _NOISE_PERIOD + 1)[: t.numel()]
                stirred[i] = (t + ~t.any()).mul_(noise.view(t.shape))
        return stirred

    def nudged(self, args: Sequence[Any], change: float) -> list[Any]:
        """All numbers times 1 + change, which keeps zeros and leaves equal points equal."""
        return [
            a * (1 + change) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args
        ]


@functools.lru_cache(1024)
def _size_class(shape: torch.Size) -> tuple[int, ...]:
    """Each size rounded up to a power of 2, or above 256 to a power of 4."""
    bits = [(size - 1).bit_length() for size in shape]
    return tuple(1 << (b if b <= 8 else b + b % 2) for b in bits)


def fitting(count: int, numbers_each: int) -> int:
    """How many of `count` items go into a slice. It is at least one."""
    return max(1, min(count, MOST_NUMBERS // max(1, numbers_each)))


def fitting_pairs(rows: int, columns: int, most: int) -> tuple[int, int]:
    """Halves the larger of two counts until their product is at most `most`."""
    while rows * columns > max(1, most):
        rows, columns = (-(-rows // 2), columns) if rows > columns else (rows, -(-columns // 2))
    return rows, columns

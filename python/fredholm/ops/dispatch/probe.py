"""The arguments on which a trial runs: a slice of the real ones, and which calls count as alike."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .signature import Arguments, leaves, with_leaves

# The numbers in a slice's largest tensor: more than a card's cache holds, yet quick to move.
MOST_NUMBERS = 1 << 25
_NOISE_PERIOD = 65521  # a prime, so that no stride meets it


class Probe(NamedTuple):
    """What a trial must know of an op. Each function takes its arguments.

    Attributes:
        cut: it gives the arguments of a smaller call of the same character.
        data: the tensors that may take any values, unlike points or radii.
        exact: it gives the sizes that must not be rounded, such as the length of an FFT.
        jumps: it says whether rounding can flip a term, as in the slope of a ReLU.
        free: the arguments whose values say nothing about which path is best.
        formula: it gives the user's formula, if the kernel is generated from one. Such a kernel is
            judged on its own, and its formula may be ill-conditioned.
    """

    cut: Callable[[Any], Any]
    data: Sequence[str] = ()
    exact: Callable[[Any], tuple[int, ...]] = lambda _: ()
    jumps: Callable[[Any], bool] = lambda _: False
    free: Sequence[str] = ()
    formula: Callable[[Any], str | None] = lambda _: None

    def kind(self, a: NamedTuple) -> tuple[Hashable, ...]:
        """Equal for calls that one trial serves."""
        described = [
            (_size_class(v.shape), v.dtype)
            if isinstance(v, Tensor)
            else tuple(v)
            if type(v) is list
            else v
            for name, v in leaves(a)
            if name not in self.free
        ]
        return (*self.exact(a), *described)

    def sliced(self, a: Arguments) -> Arguments:
        """Copies, in which NaN and infinity are 0."""
        return _with_floats(self.cut(a), lambda t: t.nan_to_num(0, 0, 0))

    def stirred(self, a: Arguments, seed: int) -> Arguments:
        """The data times noise, which keeps its size and its zeros but lets no sum cancel.

        Data that are all 0, as the first gradient often is, would prove nothing. They become noise.
        """
        draws = np.random.default_rng(seed)

        def stir(name: str, t: Any) -> Any:
            if t is None or name not in self.data:
                return t
            period = torch.from_numpy(draws.standard_normal(_NOISE_PERIOD)).to(t)
            noise = period.repeat(t.numel() // _NOISE_PERIOD + 1)[: t.numel()]
            return (t + ~t.any()).mul_(noise.view(t.shape))

        return with_leaves(a, stir)

    def nudged(self, a: Arguments, change: float) -> Arguments:
        """All numbers times 1 + change, which keeps zeros and leaves equal points equal."""
        return _with_floats(a, lambda t: t * (1 + change))


def _with_floats(a: Arguments, change: Callable[[Tensor], Tensor]) -> Arguments:
    return with_leaves(
        a, lambda _, t: change(t) if isinstance(t, Tensor) and t.is_floating_point() else t
    )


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

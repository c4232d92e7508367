"""A kernel's values at all gaps of a lattice, in the order that a convolution needs."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.checks import holds, in_precision
from .gap_forms import GapForm
from .lattices import Lattice

_TIE = 1e-9  # relative, between a period and a number of steps


class Axis(NamedTuple):
    step: float
    shift: float
    queries: int
    sources: int
    period: float  # or 0
    tie: float | None  # in a causal sum, the share of a source at the gap 0

    def gaps(self, device: torch.device, *, is_even: bool) -> tuple[Tensor, Tensor]:
        """In steps, for each entry of the table; and whether any pair has it."""
        m, n, turn = self.queries, self.sources, round(period := self.period / self.step)
        period = turn if abs(period - turn) <= _TIE * period else period
        # Half a period away, a source stays where it is, so the two signs may differ there.
        has_tie = (2 * self.shift + turn) % 2 == 0 and not is_even
        wraps = period == turn >= max(m, n) and not has_tie
        places = torch.arange(turn if wraps else quick_length(m + n - 1), device=device)
        whole = places if wraps else places.where(places < m, places - len(places))
        is_used, gaps = whole > -n, whole.double() + self.shift
        if self.tie is not None:
            is_used &= gaps >= 0 if self.tie else gaps > 0
        return gaps - (gaps / period * (1 - _TIE)).round() * period if period else gaps, is_used


def axes_of(
    lattice: Lattice, periods: Sequence[float] | None, tie: float | None
) -> tuple[Axis, ...]:
    (steps, shifts, queries, sources), periods = lattice, periods or [0.0] * len(lattice.steps)
    each = zip(steps, shifts, queries.shape, sources.shape, periods, strict=True)
    return tuple(Axis(*own, tie) for own in each)


class Table(NamedTuple):
    """A complex entry is a real 2 x 2 matrix, whose `parts` come before the outputs and inputs."""

    values: Tensor  # (samples * groups, outputs, inputs, *lengths)
    samples: int
    groups: int
    parts: int

    @staticmethod
    def of(k: Tensor, dtype: torch.dtype) -> "Table | None":
        """From values as `GapForm.at` gives them. It is None unless they are all finite."""
        k = in_precision(k, dtype).flatten(4, 5).flatten(2, 3)
        if holds(k.detach().sum().isfinite()) is False:
            return None
        if parts := k.is_complex():
            k = torch.cat([torch.cat([k.real, -k.imag], 3), torch.cat([k.imag, k.real], 3)], 2)
        return Table(k.flatten(0, 1), len(k), k.shape[1], 1 + parts)


def values_on(
    form: GapForm, axes: Sequence[Axis], stencil: Tensor | None, device: torch.device
) -> Tensor:
    """The kernel is evaluated once at each distinct gap. `stencil` is added around the gap 0."""
    d, distinct, places, near = len(axes), [], [], []
    for number, axis in enumerate(axes):
        gaps, is_used = axis.gaps(device, is_even=number in form.even)
        shape = [-1 if other == number else 1 for other in range(d)]
        if stencil is not None:
            reach = stencil.shape[6 + number] // 2
            own = (is_used & (gaps.abs() <= reach)).nonzero().flatten()
            stencil = stencil.index_select(6 + number, gaps[own].long() + reach)
            near.append(own.view(shape))
        gaps = gaps.abs() if number in form.even else gaps
        own, inverse = _distinct(gaps[is_used] if is_used.any() else gaps[:1])
        places.append(inverse.new_full(gaps.shape, len(own)).masked_scatter(is_used, inverse))
        distinct.append((own * axis.step).view(shape))
    k = form.at(distinct)
    if axes[0].tie is not None:
        k = k * math.prod([torch.where(t == 0, 0.5, 1.0).to(k.real.dtype) for t in distinct])
    k = pad(k, [0, 1] * d)
    for number, own in reversed(list(enumerate(places))):
        is_last = number == d - 1  # where torch's gather is the faster
        k = (
            k.gather(-1, own.expand(*k.shape[:-1], -1))
            if is_last
            else k.index_select(6 + number, own)
        )
    if stencil is not None:
        index: Any = (..., *near)
        k[index] += stencil.to(k.dtype)
    return k


def _distinct(gaps: Tensor) -> tuple[Tensor, Tensor]:
    """They nearly always lie whole steps apart, and then need no sort."""
    least = gaps.min()
    if not torch.equal(whole := (gaps - least).round(), gaps - least):
        return gaps.unique(return_inverse=True)
    return least + torch.arange(int(whole.max()) + 1, device=gaps.device), whole.long()


@functools.lru_cache(256)
def quick_length(least: int) -> int:
    """An even length of small factors."""
    odd = [3**a * 5**b for a in range(3) for b in range(3)]
    return min(k << max(1, (-(-least // k) - 1).bit_length()) for k in odd)

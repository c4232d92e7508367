"""The Fourier, cosine and sine bases, and the complex half spectrum of the convolution coupling."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..domains.axes.rules import POLYNOMIAL_RULES, cell_count
from .basis import ProductBasis


class Waves(NamedTuple):
    """Function functions[t] has the term amplitudes[t] * exp(i pi half_cycles[t] x)."""

    functions: np.ndarray
    half_cycles: np.ndarray
    amplitudes: np.ndarray


class Trigonometric(ProductBasis):
    """Function k is a cosine or a sine of pi * half_cycles[k] * x, of unit norm on [0, 1]."""

    def _frequencies(self, k: Tensor) -> tuple[Tensor, Tensor]:
        """Each function's half cycles, and whether it is a sine."""
        raise NotImplementedError

    def _values(self, axis: int, x: Tensor, order: int = 0) -> Tensor:
        half_cycles, sine = self._frequencies(torch.arange(self.shape[axis], device=x.device))
        half_cycles = half_cycles.to(x.dtype)
        amplitude = (1 + half_cycles.sign()).sqrt() * (math.pi * half_cycles) ** order
        phase = (x[..., None] * half_cycles).remainder(2) + (order - sine.to(x.dtype)) / 2
        return amplitude * torch.cos(math.pi * phase)

    def _gains(self, axis: int, rule: str | None, nodes: int, measuring: bool) -> Tensor:
        """Analysis on an equispaced grid drops the modes at or above its Nyquist frequency."""
        half_cycles = self._frequencies(torch.arange(self.shape[axis], device="cpu"))[0]
        if not measuring or rule is None or rule in POLYNOMIAL_RULES:
            return torch.ones_like(half_cycles, dtype=torch.float64)
        return (half_cycles < cell_count(rule, nodes)).double()

    def _on_grid(self, axis: int, x: Tensor, rule: str | None, measuring: bool) -> Tensor:
        return self._values(axis, x) * self._gains(axis, rule, len(x), measuring)

    def _waves(self, axis: int) -> Waves:
        k = torch.arange(self.shape[axis], device="cpu")
        half_cycles, sine = (t.numpy() for t in self._frequencies(k))
        amplitude = np.where(half_cycles == 0, 0.5, math.sqrt(0.5)) * np.where(sine, -1j, 1)
        return Waves(
            np.tile(k.numpy(), 2),
            np.r_[half_cycles, -half_cycles],
            np.r_[amplitude, amplitude.conj()],
        )


class Fourier(Trigonometric):
    """Per axis 1, cos(2 pi x), sin(2 pi x), cos(4 pi x), ...: 2 * (modes // 2) + 1 functions.

    >>> fh.bases.Fourier((12, 5)).shape
    (13, 5)
    """

    _name, _code, _rule = "fourier", 0, "left"
    _is_periodic = True

    def _functions(self, modes: int) -> int:
        return 2 * (modes // 2) + 1

    def _frequencies(self, k: Tensor) -> tuple[Tensor, Tensor]:
        return k + k % 2, (k > 0) & (k % 2 == 0)


class Cosine(Trigonometric):
    """Per axis cos(k pi x) for 0 <= k < modes: slope 0 at both ends.

    >>> fh.bases.Cosine((12, 5)).shape
    (12, 5)
    """

    _name, _code, _rule = "cosine", 1, "midpoint"

    def _frequencies(self, k: Tensor) -> tuple[Tensor, Tensor]:
        return k, k < 0


class Sine(Trigonometric):
    """Per axis sin(k pi x) for 1 <= k <= modes: value 0 at both ends.

    >>> fh.bases.Sine(8).shape
    (8,)
    """

    _name, _code, _rule = "sine", 2, "midpoint"
    _is_square = False  # its last function is at the Nyquist frequency

    def _frequencies(self, k: Tensor) -> tuple[Tensor, Tensor]:
        return k + 1, k >= 0


def spectrum_key(
    sizes: Sequence[int], lowest: Sequence[int], variant: str, periods: Sequence[int] = ()
) -> str:
    listed = [",".join([f"{n}" for n in numbers]) for numbers in (sizes, lowest, periods)]
    return " ".join(["spectrum", *listed[:2], variant, listed[2]]).rstrip()


class Spectrum(Trigonometric):
    """exp(-2 pi i k x) for consecutive k from `lowest` on each axis. Not a public basis.

    Coefficients get a last axis for their real and imaginary parts. The last grid axis starts at
    k = 0, and synthesis doubles its other modes, which stand for their conjugates too.

    Args:
        variant: "masked" drops modes at the Nyquist frequency as real bases do. "leading" does so
            too but doubles none, for axes before the last. "whole" drops none. "edge" drops none
            and counts the last mode once, being a grid's Nyquist mode.
        periods: of the leading axes, if k is taken modulo those. A mode is then dropped if that
            leaves it beyond the grid, as when an FFT of that length is cut off.
    """

    _name = "spectrum"
    _is_complex = True

    def __init__(self, sizes: Sequence[int], lowest: str, variant: str, periods: str = "") -> None:
        super().__init__(sizes)
        self.lowest = [int(k) for k in lowest.split(",")]
        self.variant = variant
        self.periods = [int(n) for n in periods.split(",") if n]

    def _cycles(self, axis: int) -> Tensor:
        cycles = torch.arange(self.shape[axis], device="cpu") + self.lowest[axis]
        return cycles % self.periods[axis] if axis < len(self.periods) else cycles

    def _values(self, axis: int, x: Tensor, order: int = 0) -> Tensor:
        return torch.exp(-2j * math.pi * (x[..., None] * self._cycles(axis)).remainder(1))

    def _gains(self, axis: int, rule: str | None, nodes: int, measuring: bool) -> Tensor:
        gains = torch.ones(self.shape[axis], dtype=torch.float64, device="cpu")
        if axis < len(self.periods):
            gains *= self._cycles(axis) < nodes
        if not measuring and axis == len(self.shape) - 1 and self.variant != "leading":
            gains[1 : -1 if self.variant == "edge" else None] = 2
        is_masked = self.variant in ("masked", "leading")
        if measuring and is_masked and rule not in (None, *POLYNOMIAL_RULES):
            gains *= 2 * self._cycles(axis).abs() < cell_count(str(rule), nodes)
        return gains

    def _waves(self, axis: int) -> Waves:
        count = self.shape[axis]
        return Waves(np.arange(count), -2 * self._cycles(axis).numpy(), np.ones(count, complex))

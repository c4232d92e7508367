"""Periodic orthogonal wavelets: a filter bank on dyadic grids, and their continuous limit."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._common.constants import cached_constants
from .basis import ProductBasis

RESOLUTION = 1 << 12  # cells per unit length in the table of a mother wavelet

_ORDERS = {"db": range(1, 39), "sym": range(2, 21), "coif": range(1, 18)}
_NAMES = ("haar", *(f"{family}{order}" for family, orders in _ORDERS.items() for order in orders))


class Wavelet(ProductBasis):
    """Per axis the constant, then 2^(l/2) psi(2^l x - s) with period 1, coarsest level l first.

    `wavelet` is PyWavelets' name of an orthogonal wavelet. On a left grid of 2^J nodes, the
    coefficients are the periodised discrete transform divided by sqrt(n), and 0 beyond n. On other
    domains the functions are the limits of those as J grows.

    >>> fh.analyze(torch.tensor([[[3.0, 1.0]]]), fh.bases.Wavelet(2, "haar"))
    tensor([[[2., 1.]]])
    """

    _name, _code, _rule = "wavelet", 4, "left"

    def __init__(self, modes: int | Sequence[int], wavelet: str = "db2") -> None:
        if wavelet not in _NAMES:
            raise ValueError(
                f"wavelet is {wavelet!r}, but it must name an orthogonal wavelet: 'haar', 'db1' to "
                "'db38', 'sym2' to 'sym20' or 'coif1' to 'coif17'."
            )
        self.wavelet = wavelet
        super().__init__(modes)

    def _meaning(self) -> dict[str, Any]:
        wavelet = "db1" if self.wavelet == "haar" else self.wavelet
        return super()._meaning() | {"wavelet": wavelet}

    def extra_repr(self) -> str:
        return f"{self.modes}, wavelet={self.wavelet!r}"

    @property
    def _filter(self) -> str:  # type: ignore[override]
        return self.wavelet

    def _key_for(self, sizes: Sequence[int]) -> str:
        return f"{super()._key_for(sizes)} {self.wavelet}"

    def _values(self, axis: int, x: Tensor, order: int = 0) -> Tensor:
        count = self.shape[axis]
        if order > 1:
            return x.new_zeros(*x.shape, count)
        cells, start, _ = mother_wavelet(self.wavelet, x.dtype, x.device)
        columns = [torch.full_like(x, 1 - order)[..., None]]
        for level in range((count - 1).bit_length()):
            shifts, period = 1 << level, RESOLUTION << level
            position = x.remainder(1)[..., None] * period
            whole = position.nan_to_num().floor()
            shift = torch.arange(min(shifts, count - shifts), device=x.device)
            first = (whole.long() - (shift + start) * RESOLUTION).remainder(period)
            total = x.new_zeros(first.shape)
            for lap in range(0, len(cells), period):
                value, slope = cells[(first + lap).clamp_max(len(cells) - 1)].unbind(-1)
                term = slope * shifts if order else value + slope * (position - whole) / RESOLUTION
                total += term * (first + lap < len(cells))
            columns.append(total * math.sqrt(shifts))
        return torch.cat(columns, -1)

    def _on_grid(self, axis: int, x: Tensor, rule: str | None, measuring: bool) -> Tensor:
        if not is_dyadic(rule, len(x)):
            return self._values(axis, x)
        return reconstruct(
            torch.eye(self.shape[axis], dtype=x.dtype, device=x.device), self.wavelet, len(x)
        ).T * math.sqrt(len(x))


def is_dyadic(rule: str | None, nodes: int) -> bool:
    return rule == "left" and nodes & (nodes - 1) == 0


def _filters(name: str) -> np.ndarray:
    """The low and the high pass of the reconstruction, as (2, taps)."""
    try:
        import pywt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"fh.bases.Wavelet takes the filters of {name!r} from PyWavelets, which is not "
            "installed. Run `pip install PyWavelets`, or use another basis.",
            name="pywt",
        ) from error
    wavelet = pywt.Wavelet(name)
    return np.array([wavelet.rec_lo, wavelet.rec_hi])


@cached_constants
def _band(name: str, block: int, inverse: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One level of the transform as a matrix, from a block and its margins to that block.

    Coarse and detail coefficients alternate. Tap m of pair i reads node 2 i + m + 1 - taps / 2.
    """
    filters = _filters(name)
    taps = filters.shape[1]
    inputs, outputs = np.ogrid[-taps // 2 : block + taps // 2, :block]
    coefficient, node = (inputs, outputs) if inverse else (outputs, inputs)
    tap = node - coefficient // 2 * 2 - 1 + taps // 2
    band = np.where((tap >= 0) & (tap < taps), filters[coefficient % 2, tap % taps], 0)
    return torch.from_numpy(band).to(device, dtype)


def _level(x: Tensor, name: str, *, inverse: bool) -> Tensor:
    """Blocks of nodes make the short filter a product wide enough to run at full speed."""
    count = x.shape[-1]
    band = _band(name, min(count, 32), inverse, x.dtype, x.device)
    width, block = band.shape
    margin = torch.arange((width - block) // 2, device=x.device)
    padded = torch.cat([x[..., (margin - len(margin)) % count], x, x[..., margin % count]], -1)
    return (padded.unfold(-1, width, block).contiguous() @ band).flatten(-2)


def decompose(x: Tensor, name: str, modes: int) -> Tensor:
    """The first `modes` coefficients of the orthogonal transform along the last axis."""
    levels = [x.new_zeros(*x.shape[:-1], max(0, modes - x.shape[-1]))]
    while x.shape[-1] > 1:
        x, detail = _level(x, name, inverse=False).unflatten(-1, (-1, 2)).unbind(-1)
        levels.append(detail[..., : max(0, modes - x.shape[-1])])
    return torch.cat([x, *reversed(levels)], -1)


def reconstruct(coefficients: Tensor, name: str, nodes: int) -> Tensor:
    """The transpose of `decompose`."""
    x = coefficients[..., :1]
    while (count := x.shape[-1]) < nodes:
        detail = coefficients[..., count : 2 * count]
        pairs = x.new_zeros(*x.shape, 2)
        pairs[..., 0], pairs[..., : detail.shape[-1], 1] = x, detail
        x = _level(pairs.flatten(-2), name, inverse=True)
    return x


@cached_constants
def mother_wavelet(name: str, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, int, int]:
    """Each cell's left value and slope as (cells, 2), and the start and length of the support.

    The values are exact: the scaling function at the integers is an eigenvector of the refinement
    equation, which then gives every dyadic point.
    """
    low, high = math.sqrt(2) * _filters(name)
    support = len(low) - 1

    def refine(values: np.ndarray, taps: np.ndarray) -> np.ndarray:
        finer = np.zeros(2 * len(values))
        for m, tap in enumerate(taps):
            finer[m * len(values) // support :][: len(values)] += tap * values
        return finer

    identity = np.eye(support)
    equations = np.stack([refine(unit, low)[::2] for unit in identity], 1) - identity
    values = np.linalg.lstsq(
        np.vstack([equations, np.ones(support)]), np.eye(support + 1)[-1], rcond=None
    )[0]
    while 2 * len(values) < support * RESOLUTION:
        values = refine(values, low)
    values = refine(values, high)
    slopes = np.diff(values, append=0) * (RESOLUTION if support > 1 else 0)  # Haar's is a step
    return (
        torch.from_numpy(np.stack([values, slopes], 1)).to(device, dtype),
        (1 - support) // 2,
        support,
    )

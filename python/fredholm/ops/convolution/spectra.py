"""A convolution by FFT, with a bound on its error."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.constants import cached_constants

_EPS = torch.finfo(torch.float64).eps
# In roundings: of the result's largest entry, and of the noise that the two spectra leave.
_OF_PEAK, _OF_NOISE = 4, 16
_FEW_INPUTS = 4
_LONG = 1 << 14


class Spectrum(NamedTuple):
    bins: Tensor
    norms: Tensor  # without the last axes

    @staticmethod
    def of(t: Tensor, lengths: Sequence[int]) -> "Spectrum":
        axes = list(range(-len(lengths), 0))
        return Spectrum(transformed(t, lengths), torch.linalg.vector_norm(t, dim=axes))


def transformed(t: Tensor, lengths: Sequence[int]) -> Tensor:
    """The bins are in any order."""
    if (rows := _rows(t, lengths)) == 1:
        return torch.fft.rfftn(t, lengths)
    folded = pad(t, (0, lengths[0] - t.shape[-1])).unflatten(-1, (rows, -1))
    half = torch.fft.rfft(folded, dim=-2)
    return torch.fft.fft(half * _turns(rows, lengths[0], half.dtype, t.device)).flatten(-2)


def restored(bins: Tensor, lengths: Sequence[int]) -> Tensor:
    if (rows := _rows(bins, lengths)) == 1:
        return torch.fft.irfftn(bins, lengths)
    half = torch.fft.ifft(bins.unflatten(-1, (rows // 2 + 1, -1)))
    half = half * _turns(rows, lengths[0], half.dtype, bins.device).conj()
    return torch.fft.irfft(half, rows, dim=-2).flatten(-2)


def _rows(like: Tensor, lengths: Sequence[int]) -> int:
    """On the CPU, torch plans each FFT anew, which for a long one takes most of its time. So a long
    line is folded into a matrix, by one step of Cooley and Tukey.
    """
    is_long = like.is_cpu and len(lengths) == 1 and lengths[0] >= _LONG
    return math.gcd(lengths[0], 256) if is_long and lengths[0] % 32 == 0 else 1


@cached_constants
def _turns(rows: int, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    steps = torch.arange(rows // 2 + 1)[:, None] * torch.arange(length // rows)
    return (steps.double() * (-2j * math.pi / length)).exp().to(device, dtype)


def within(t: Tensor, pieces: Iterable[slice]) -> Tensor:
    """A view of those pieces of its last axes."""
    index: Any = (..., *pieces)
    return t[index]


def contracted(table: Tensor, values: Tensor) -> Tensor:
    """From (samples, outputs, inputs, ...) and (samples, inputs, channels, ...)."""
    if table.shape[2] > _FEW_INPUTS:
        return torch.einsum("sob...,sbc...->soc...", table, values)
    out = table[:, :, 0, None] * values[:, None, 0]
    for b in range(1, table.shape[2]):
        out = out.addcmul(table[:, :, b, None], values[:, None, b])
    return out


def by_fft(table: Spectrum, values: Spectrum, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    whole = restored(contracted(table.bins, values.bins), lengths)
    return whole, doubt_of(whole, contracted(table.norms, values.norms))


def doubt_of(whole: Tensor, norms: Tensor) -> Tensor:
    """`norms` holds the products of both factors' norms. The result broadcasts against `whole`."""
    flat = whole.flatten(norms.dim())
    peak = flat.amax(-1).maximum(-flat.amin(-1))
    doubt = _EPS * (_OF_PEAK * peak + _OF_NOISE / math.sqrt(flat.shape[-1]) * norms)
    return doubt[(..., *[None] * (whole.dim() - norms.dim()))]

"""The sparse map between the modes that a transform computes and a basis's coefficients."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dispatch import backend, trial

_MAX_ENTRIES = 1 << 28


class Sparse(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    shape: tuple[int, int]

    def transposed(self) -> "Sparse":
        return Sparse(self.columns, self.rows, self.values, self.shape[::-1])

    def merged(self) -> "Sparse":
        """In row order, with repeated entries added and those that cancel removed."""
        places, owner = np.unique(self.rows * self.shape[1] + self.columns, return_inverse=True)
        values = np.zeros(len(places), self.values.dtype)
        np.add.at(values, owner, self.values)
        kept = np.abs(values) > 1e-15 * np.abs(self.values).max(initial=0)
        rows, columns = np.divmod(places[kept], self.shape[1])
        return Sparse(rows, columns, values[kept], self.shape)


def kronecker(factors: Sequence[Sparse]) -> Sparse:
    entries = math.prod(len(factor.values) for factor in factors)
    if entries > _MAX_ENTRIES:
        raise ValueError(
            f"the basis has shape {tuple(f.shape[0] for f in factors)}, whose transform needs an "
            f"index of {entries} entries; the limit is 2**28. Keep fewer modes."
        )

    def product(a: Sparse, b: Sparse) -> Sparse:
        return Sparse(
            np.add.outer(a.rows * b.shape[0], b.rows).ravel(),
            np.add.outer(a.columns * b.shape[1], b.columns).ravel(),
            np.multiply.outer(a.values, b.values).ravel(),
            (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]),
        )

    return functools.reduce(product, factors)


def real_rows(m: Sparse, keep_imaginary: bool) -> Sparse:
    """The real part of each output, followed by its imaginary part if that is kept."""
    if not keep_imaginary:
        return m._replace(values=m.values.real)
    return Sparse(
        np.r_[2 * m.rows, 2 * m.rows + 1],
        np.tile(m.columns, 2),
        np.r_[m.values.real, m.values.imag],
        (2 * m.shape[0], m.shape[1]),
    )


class Remap:
    """A real sparse matrix on a device, applied to each channel's vector of modes."""

    def __init__(self, matrix: Sparse, dtype: torch.dtype, device: torch.device) -> None:
        rows, columns, values, (self.out_size, self.in_size) = matrix.merged()
        starts = np.searchsorted(rows, np.arange(self.out_size + 1))
        self.csr = (
            torch.from_numpy(starts).to(device, torch.int32),
            torch.from_numpy(columns).to(device, torch.int32),
            torch.from_numpy(values).to(device, dtype),
        )

    def __call__(
        self, x: Tensor, shape: Sequence[int], *, from_last: bool = False, to_last: bool = False
    ) -> Tensor:
        """The result in `shape`. Channels are axis 1, or the last axis on the side so marked."""
        x, out = x.contiguous(), x.new_empty(shape)
        channels = x.shape[-1 if from_last else 1]
        backend.call(
            "remap",
            x,
            x,
            out,
            *self.csr,
            len(x),
            channels,
            self.in_size,
            self.out_size,
            from_last,
            to_last,
        )
        return out

    def checked(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """The same, by a kernel that was compared with torch first. The FFT path uses this form,
        since it must be right where it is the only one that a trial could try.
        """

        def agrees() -> bool:
            waves = torch.arange(3 * self.in_size, device=x.device).cos().to(x.dtype)
            given, small = waves.view(1, 3, -1), (1, 3, self.out_size)
            expected = self._in_torch(given, small)
            return bool((self(given, small) - expected).norm() <= 1e-5 * expected.norm())

        return self(x, shape) if trial.verified("remap", x, agrees) else self._in_torch(x, shape)

    def _in_torch(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        starts, columns, values = self.csr
        rows = torch.repeat_interleave(starts.diff(), output_size=len(columns))
        out = x.new_zeros(shape)
        out.flatten(2).index_add_(2, rows, x.flatten(2).index_select(2, columns) * values)
        return out

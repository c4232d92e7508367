"""Trigonometric bases through torch's FFT, for many modes on equispaced grids."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...bases.trigonometric import Trigonometric
from ...domains.axes.rules import POLYNOMIAL_RULES, cell_count
from .remap import Remap, Sparse, kronecker, real_rows
from .sampling import Sampling


def fft_lengths(sampling: Sampling, nodes: Sequence[int]) -> list[int] | None:
    """The length of the FFT on each axis, or None if no FFT computes these modes.

    Half cycles, and a node at both ends of a period, need the grid padded to twice its length.
    """
    if sampling.bounds != sampling.box:
        return None
    lengths = []
    for (family, own), rule, count in zip(
        sampling.basis._families(), sampling.rules, nodes, strict=True
    ):
        if not isinstance(family, Trigonometric) or rule in POLYNOMIAL_RULES:
            return None
        cells = cell_count(rule, count)
        periodic = cells == count and not (family._waves(own).half_cycles % 2).any()
        lengths.append(cells if periodic else 2 * cells)
    return lengths


class FftPlan:
    def __init__(
        self,
        sampling: Sampling,
        nodes: Sequence[int],
        lengths: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.nodes = tuple(nodes)
        self.lengths = tuple(lengths)
        self.dims = tuple(range(2, 2 + len(nodes)))
        self.coefficient_shape = sampling.coefficient_shape
        self.spectrum_shape = (*lengths[:-1], lengths[-1] // 2 + 1, 2)
        # A factor common to all nodes goes into the matrix; unequal weights take their own pass.
        self.weights: Tensor | None = None
        weights, scale = torch.ones((), dtype=torch.float64), 1.0
        for axis, count in enumerate(nodes):
            factors = sampling.nodes(axis, count)[1]
            scale *= float(factors[0])
            weights = weights[..., None] * (factors / factors[0] if factors.diff().any() else 1)
        if weights.numel() > 1:
            self.weights = weights.to(device, dtype)
        axes = [_bins(sampling, axis, count, lengths[axis]) for axis, count in enumerate(nodes)]
        matrix = real_rows(_on_half_spectrum(kronecker(axes), lengths), sampling.is_complex)
        matrix = matrix._replace(values=matrix.values * scale)
        self.to_basis = Remap(matrix, dtype, device)
        # irfftn counts every bin twice but those that are their own mirror image on the last axis.
        single = 2 * (matrix.columns // 2 % self.spectrum_shape[-2]) % lengths[-1] == 0
        self.from_basis = Remap(
            matrix._replace(values=matrix.values * np.where(single, 1, 0.5)).transposed(),
            dtype,
            device,
        )

    def project(self, u: Tensor) -> Tensor:
        weighted = u if self.weights is None else u * self.weights
        spectrum = torch.view_as_real(torch.fft.rfftn(weighted, self.lengths, self.dims))
        return self.to_basis.checked(spectrum, (*u.shape[:2], *self.coefficient_shape))

    def expand(self, coefficients: Tensor) -> Tensor:
        spectrum = self.from_basis.checked(
            coefficients, (*coefficients.shape[:2], *self.spectrum_shape)
        )
        out = torch.fft.irfftn(
            torch.view_as_complex(spectrum), self.lengths, self.dims, norm="forward"
        )
        if self.lengths != self.nodes:
            out = out[(..., *map(slice, self.nodes))]
        return (out if self.weights is None else out * self.weights).contiguous()


def _bins(sampling: Sampling, axis: int, count: int, length: int) -> Sparse:
    """Each function of one axis as a combination of the FFT's waves exp(-2 pi i bin j / length)."""
    (family, own), rule = sampling.basis._families()[axis], sampling.rules[axis]
    assert isinstance(family, Trigonometric)
    cells = cell_count(rule, count)
    functions, half_cycles, amplitudes = family._waves(own)
    values = amplitudes * family._gains(own, rule, count, sampling.measuring).numpy()[functions]
    if rule == "midpoint":
        values = values * np.exp(1j * np.pi * (half_cycles % (4 * cells)) / (2 * cells))
    bins = -half_cycles * length // (2 * cells) % length
    return Sparse(functions, bins, values, (family.shape[own], length)).merged()


def _on_half_spectrum(m: Sparse, lengths: Sequence[int]) -> Sparse:
    """The same map, reading the real and imaginary parts that rfftn gives.

    A bin equals the conjugate of its mirror image. Where rfftn has both, each gives half, so that
    the transpose is Hermitian: cuFFT's inverse is undefined otherwise.
    """
    half = (*lengths[:-1], lengths[-1] // 2 + 1)
    bins = np.stack(np.unravel_index(m.columns, lengths))
    images = -bins % np.array(lengths)[:, None]
    values = m.values * np.where(bins[-1] == images[-1], 0.5, 1)
    parts = []
    for source, sign in ((bins, 1j), (images, -1j)):
        stored = source[-1] < half[-1]
        column = 2 * np.ravel_multi_index(tuple(source[:, stored]), half)
        parts += [
            (m.rows[stored], column, values[stored]),
            (m.rows[stored], column + 1, sign * values[stored]),
        ]
    rows, columns, entries = map(np.concatenate, zip(*parts, strict=True))
    return Sparse(rows, columns, entries, (m.shape[0], 2 * math.prod(half)))

"""The steps of the transforms on a sphere, with their tables.

Between the two steps, a function is its waves: (planes, latitudes, orders, 2).
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...bases.harmonics import by_degree
from ...bases.trigonometric import spectrum_key
from ...domains import Sphere
from ...domains.grid import unit_grid
from ..dispatch import backend, paths
from . import transform
from .plan import paths_for
from .sampling import grid_spec

_MOST_TABLE = 1 << 26
_LEAST_SEED = 1e-290  # below it, the recurrence would meet slow subnormal numbers


class SphereSampling:
    """What a spec and a shape stand for."""

    def __init__(self, spec: str, nodes: tuple[int, ...]) -> None:
        degree, options, role = spec.split("|")
        self.degree, self.sphere = int(degree), Sphere._described(nodes, options)
        self.heights, self.radii, weights = self.sphere._circles()
        self.half, is_measuring = (nodes[0] + 1) // 2, role == "measure"
        self.weights = weights if is_measuring else np.ones_like(weights)
        # As on any equispaced grid, analysis drops the orders at or above the Nyquist frequency.
        self.is_kept = (2 * np.arange(self.degree) < nodes[1]) | (not is_measuring)

    def meridian(self) -> Tensor:
        return torch.from_numpy(np.stack([self.radii, 0 * self.radii, self.heights], 1))


class Circles:
    """The Fourier transform around each circle.

    Attributes:
        analysis, synthesis: (degree, 2, 2), from each wave to the cosine and the sine of its order.
            Synthesis applies its transpose.
    """

    def __init__(self, sampling: SphereSampling, dtype: torch.dtype, device: torch.device) -> None:
        sphere, degree = sampling.sphere, sampling.degree
        self._count, grid = sphere.shape[1], unit_grid(sphere.shape[1:], "left")
        self._spec = grid_spec(spectrum_key([degree], [0], "whole"), grid, grid._box, "measure")
        # torch's own layout spares the pass that the grid's transform takes to rearrange it.
        self._is_fft = (
            2 * degree - 2 < self._count and paths_for(self._spec, grid.shape)[0] == "fft"
        )
        self.orders = self._count // 2 + 1 if self._is_fft else degree

        angles = np.arange(degree) * math.radians(sphere._start)
        way = -1 if sphere._runs_west else 1
        cos, sin = np.cos(angles), np.sin(angles)
        turns = np.stack([cos, way * sin, sin, -way * cos], 1) * sampling.is_kept[:, None]
        turns = torch.from_numpy(turns * (1 if self._is_fft else self._count)).view(-1, 2, 2)
        halved = torch.cat([turns[:1], turns[1:] / 2])  # irfft counts the other waves twice
        self.analysis = turns.to(device, dtype)
        self.synthesis = halved.to(device, dtype) if self._is_fft else self.analysis

    def waves_of(self, u: Tensor) -> Tensor:
        if self._is_fft:
            return torch.view_as_real(torch.fft.rfft(u.flatten(0, 1).contiguous())).contiguous()
        with paths.unrecorded():
            return transform.project.direct(u.flatten(0, 1), self._spec)

    def values_of(self, waves: Tensor, shape: Sequence[int]) -> Tensor:
        if self._is_fft:
            out = torch.fft.irfft(torch.view_as_complex(waves), self._count, norm="forward")
        else:
            with paths.unrecorded():
                out = transform.expand.direct(waves, self._spec, [self._count])
        return out.contiguous().view(shape).detach()


class NativeMeridians:
    """The tables are those of csrc/spectral/sphere_args.h."""

    def __init__(self, sampling: SphereSampling, dtype: torch.dtype, device: torch.device) -> None:
        self.circles = Circles(sampling, dtype, device)
        self.degree, self._latitudes = sampling.degree, len(sampling.heights)
        half, orders = slice(sampling.half), np.arange(1, self.degree)[:, None]
        growth = np.sqrt((1 + 0.5 / orders) * np.where(orders == 1, 2, 1)) * sampling.radii[half]
        first = np.full((1, sampling.half), (4 * math.pi) ** -0.5)
        with np.errstate(under="ignore"):
            seeds = np.cumprod(np.concatenate([first, growth]), 0)
        seeds = np.where(seeds < _LEAST_SEED, 0, seeds) * sampling.weights[half]

        m, n = (index.astype(float) for index in np.triu_indices(self.degree))
        room = (n + 1) ** 2 - m**2
        forward = np.sqrt((2 * n + 1) * (2 * n + 3) / room)
        backward = np.sqrt((n**2 - m**2) * (2 * n + 3) / (room * np.abs(2 * n - 1)))

        padding = (0, -sampling.half % 32)
        self._tables = [
            *[
                pad(torch.from_numpy(t), padding).to(device)
                for t in (sampling.heights[half], seeds)
            ],
            torch.from_numpy(np.stack([forward, backward], 1)).to(device),
        ]

    def project(self, waves: Tensor, shape: Sequence[int]) -> Tensor:
        out = waves.new_empty(shape)
        self._run(waves, out, self.circles.analysis, is_expanding=False)
        return out

    def expand(self, coefficients: Tensor) -> Tensor:
        planes = math.prod(coefficients.shape[:2])
        waves = coefficients.new_empty(planes, self._latitudes, self.circles.orders, 2)
        self._run(waves, coefficients.contiguous(), self.circles.synthesis, is_expanding=True)
        return waves

    def _run(self, waves: Tensor, sums: Tensor, turns: Tensor, *, is_expanding: bool) -> None:
        fields = (waves, sums, *self._tables, turns, *waves.shape[:3], self.degree, is_expanding)
        backend.call("meridians", waves, fields)


class MatmulMeridians:
    """One batched product, over the orders and the two parities. Its table is padded with zeros."""

    @staticmethod
    def fits(sampling: SphereSampling) -> bool:
        return sampling.degree**2 * sampling.half <= _MOST_TABLE

    def __init__(self, sampling: SphereSampling, dtype: torch.dtype, device: torch.device) -> None:
        self.circles = Circles(sampling, dtype, device)
        self.degree, self._latitudes = sampling.degree, len(sampling.heights)
        half, depth = sampling.half, (self.degree + 1) // 2
        weights = torch.from_numpy(sampling.weights[:half])
        table, places = torch.zeros(self.degree, 2, depth, half, dtype=dtype), []
        for n, row in enumerate(by_degree(sampling.meridian()[:half], self.degree)):
            m, signed = torch.arange(n + 1), torch.arange(-n, n + 1)
            values = row[:, n:].T * weights
            table[m, (n - m) % 2, (n - m) // 2] = values.where(values.abs() > 1e-30, 0).to(dtype)
            rise = n - signed.abs()
            places.append(((2 * signed.abs() + rise % 2) * depth + rise // 2) * 2 + (signed < 0))
        self._table, self._places = table.to(device), torch.cat(places).to(device)

    def project(self, waves: Tensor, shape: Sequence[int]) -> Tensor:
        half = self._table.shape[3]
        turned = torch.einsum("mkc,pjmc->mjkp", self.circles.analysis, waves[:, :, : self.degree])
        north = turned[:, :half]
        south = pad(turned[:, half:].flip(1), (0, 0, 0, 0, 0, self._latitudes % 2))
        sums = self._table @ torch.stack([north + south, north - south], 1).flatten(3)
        return sums.view(-1, len(waves)).index_select(0, self._places).T.reshape(shape)

    def expand(self, coefficients: Tensor) -> Tensor:
        rows = coefficients.flatten(0, 1).T
        sums = rows.new_zeros(*self._table.shape[:3], 2 * rows.shape[1])
        sums.view(-1, rows.shape[1])[self._places] = rows
        even, odd = (self._table.mT @ sums).unflatten(3, (2, -1)).unbind(1)
        both = torch.cat([even + odd, (even - odd)[:, : self._latitudes // 2].flip(1)], 1)
        waves = torch.einsum("mkc,mjkp->pjmc", self.circles.synthesis, both)
        return pad(waves, (0, 0, 0, self.circles.orders - self.degree)).contiguous()

"""A sphere's interpolant.

A meridian continues over the pole, on the opposite longitude. So a function's waves of even order
in the longitude are cosine series in the colatitude, and those of odd order are sine series. Every
harmonic of a degree below the number of latitudes is such a double series.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._common.checks import holds_without_waiting, is_fixed
from .._common.tiles import cat_tiles
from .axes.stencils import periodic_weights

_MOST_GROWTH = 8  # of the data's range, between irregular latitudes
_EXACT_SHARES = (1, 0.9, 0.8, 0.65, 0.5, 0.3, 0.1, 0)
_CAP, _CAP_DEGREE = 0.5, 8  # the radius in units of the finest wave, and its polynomial's degree


def coefficient_matrices(colatitudes: np.ndarray, is_pole: np.ndarray, terms: int) -> np.ndarray:
    """From values to the coefficients of cos(k theta), and to those of sin((k + 1) theta)."""
    matrices, k = np.zeros((2, terms, len(colatitudes))), np.arange(terms)
    fine = np.linspace(0, np.pi, 2 * terms)[:, None]
    for matrix, wave, speeds, own in zip(
        matrices, (np.cos, np.sin), (k, k + 1), (is_pole | True, ~is_pole), strict=True
    ):
        design, count = wave(colatitudes[own, None] * speeds), own.sum()
        if terms == len(colatitudes):
            matrix[:count, own] = np.linalg.inv(design[:, :count])
            continue
        for share in _EXACT_SHARES:
            matrix[:, own] = _smoothest(design, max(1, int(share * count)))
            if np.abs(wave(fine * speeds) @ matrix).sum(1).max() <= _MOST_GROWTH:
                break
    return matrices


def _smoothest(design: np.ndarray, exact: int) -> np.ndarray:
    """The interpolant that is exact for the first terms, and least curved in the rest."""
    (count, terms), low, high = design.shape, design[:, :exact], design[:, exact:]
    spread = high.T * (exact / np.arange(exact, terms))[:, None] ** 4
    system = np.block([[high @ spread, low], [low.T, np.zeros((exact, exact))]])
    solution = np.linalg.solve(system, np.eye(count + exact, count))
    return np.r_[solution[count:], spread @ solution[:count]]


def angles_of(points: Tensor) -> tuple[Tensor, Tensor]:
    """The colatitudes and the longitudes. At a pole their derivatives are 0."""
    x, y, z = points.unbind(2)
    is_pole = (x == 0) & (y == 0)
    x = x.masked_fill(is_pole, 1)
    return torch.atan2(torch.hypot(x, y).masked_fill(is_pole, 0), z), torch.atan2(y, x)


def along_meridians(u: Tensor, down: Tensor) -> Tensor:
    """With the matrices of `Series.down_to`."""
    return (down.to(u.dtype) @ _even_and_odd(u)).sum(2)


class Series(NamedTuple):
    """For functions (batch, channels, latitudes, longitudes). Angles are float64."""

    matrices: Tensor  # from `coefficient_matrices`
    start: float  # the first longitude, in turns
    direction: int  # 1 if longitudes run east, or else -1

    def down_to(self, colatitudes: Tensor, order: int = 0) -> Tensor:
        return self._functions(colatitudes, order) @ self.matrices

    def around(self, u: Tensor, longitudes: Tensor) -> Tensor:
        return cat_tiles(
            lambda piece: u @ self.circle_weights(longitudes[piece], u).T,
            len(longitudes),
            u.shape[3],
            3,
        )

    def at_points(self, u: Tensor, points: Tensor) -> Tensor:
        """In the directions of (1 or batch, q, 3)."""
        if is_fixed(points) or (torch.compiler.is_compiling() and not points.requires_grad):
            return self._at_points(u, points)
        radius = _CAP / max(2, self.matrices.shape[1], u.shape[3] // 2)
        is_near = points[..., :2].norm(dim=2) < radius / 2 * points[..., 2].abs()
        out = self._at_points(u.double(), points.where(~is_near[..., None], points.detach()))
        if not holds_without_waiting(~is_near):
            out = out + self._around_poles(u.double(), points, is_near, radius)
        return out.to(u.dtype)

    def _around_poles(self, u: Tensor, points: Tensor, is_near: Tensor, radius: float) -> Tensor:
        """0, with the derivatives of a polynomial in the tangent plane. Angles have none there."""

        def terms(plane: Tensor) -> Tensor:
            rising = [torch.ones_like(plane)]
            for _ in range(_CAP_DEGREE):
                rising.append(rising[-1] * plane)
            pairs = [(a, b) for a in range(_CAP_DEGREE + 1) for b in range(_CAP_DEGREE + 1 - a)]
            return torch.stack([rising[a][..., 0] * rising[b][..., 1] for a, b in pairs], -1)

        steps = torch.arange(12 * _CAP_DEGREE, dtype=points.dtype, device=points.device)
        turns, lengths = steps * (math.pi * (3 - 5**0.5)), ((steps + 0.5) / len(steps)) ** 0.4
        disc = torch.stack([turns.cos(), turns.sin()], 1) * lengths[:, None]
        heights = points[..., 2:].where(is_near[..., None], 1)
        plane = (points[..., :2] / (radius * heights.abs())).where(is_near[..., None], 0)
        change, fit = terms(plane) - terms(plane.detach()), torch.linalg.pinv(terms(disc))
        out = torch.zeros((), dtype=u.dtype, device=u.device)
        for side in (1, -1):
            values = self._at_points(u, pad(radius * disc, (0, 1), value=side)[None])
            out = out + values @ fit.T @ (change * (side * heights > 0)).mT
        return out

    def _at_points(self, u: Tensor, points: Tensor) -> Tensor:
        colatitudes, longitudes = angles_of(points)
        rows = (self.matrices.to(u.dtype) @ _even_and_odd(u)).flatten(1, 3)

        def some(piece: slice) -> Tensor:
            circles = (rows @ self.circle_weights(longitudes[:, piece], u).mT).unflatten(
                1, (u.shape[1], -1)
            )
            down = self._functions(colatitudes[:, piece]).permute(1, 0, 3, 2).flatten(1, 2)
            return (circles * down[:, None].to(u.dtype)).sum(2)

        entries = len(u) * (rows.shape[1] + u.shape[3])
        return cat_tiles(some, points.shape[1], entries, 2)

    def _functions(self, colatitudes: Tensor, order: int = 0) -> Tensor:
        """The cosines and the sines, or a derivative of them, as (2, *colatitudes.shape, k)."""
        k = torch.arange(self.matrices.shape[1], dtype=torch.float64, device=colatitudes.device)
        angles, phase = colatitudes[..., None], order * math.pi / 2
        cosines = k**order * torch.cos(k * angles + phase)
        return torch.stack([cosines, (k + 1) ** order * torch.sin((k + 1) * angles + phase)])

    def circle_weights(self, longitudes: Tensor, like: Tensor) -> Tensor:
        turns = self.direction * (longitudes / (2 * math.pi) - self.start)
        return periodic_weights(turns, like.shape[3]).to(like.dtype)


def _even_and_odd(u: Tensor) -> Tensor:
    """The waves of even and of odd order, on a new axis before the latitudes."""
    count = u.shape[-1]
    if count % 2 == 1:
        return _parts_of_waves(torch.fft.rfft(u), count)
    opposite = u.roll(count // 2, -1)
    return torch.stack([u + opposite, u - opposite], -3) / 2


def _parts_of_waves(waves: Tensor, count: int) -> Tensor:
    is_odd = torch.arange(waves.shape[-1], device=waves.device) % 2 == 1
    return torch.fft.irfft(torch.stack([waves * ~is_odd, waves * is_odd], -3), count)

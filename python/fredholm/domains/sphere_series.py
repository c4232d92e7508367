"""A sphere's interpolant, and its derivatives.

A meridian continues over the pole, on the opposite longitude. So a function's waves of even order
in the longitude are cosine series in the colatitude, and those of odd order are sine series. Every
harmonic of a degree below the number of latitudes is such a double series.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._common.tiles import cat_tiles, map_tiles
from .axes.stencils import periodic_weights
from .domain import Sums
from .fitting.meshes import is_fixed

_NEGLIGIBLE = 1e-13
_OFF_POLE = 1e-8  # where angles have derivatives, and the value is still the pole's


def coefficient_matrices(colatitudes: np.ndarray, *, is_pole: np.ndarray) -> np.ndarray:
    """From values to the coefficients of cos(k theta), and to those of sin((k + 1) theta)."""
    angles, inner = colatitudes[:, None], np.flatnonzero(~is_pole)
    matrices = np.zeros((2, len(angles), len(angles)))
    matrices[0] = np.linalg.inv(np.cos(angles * np.arange(len(angles))))
    sines = np.sin(angles[inner] * np.arange(1, len(inner) + 1))
    matrices[1][: len(inner), inner] = np.linalg.inv(sines)
    return matrices


class Series(NamedTuple):
    """For functions (batch, channels, latitudes, longitudes). Angles are float64."""

    matrices: Tensor  # from `coefficient_matrices`
    start: float  # the first longitude, in turns
    direction: int  # 1 if longitudes run east, or else -1

    def on_circles(self, u: Tensor, colatitudes: Tensor, longitudes: Tensor) -> Tensor:
        down = (self._functions(colatitudes) @ self.matrices).to(u.dtype)
        rows = (down @ _even_and_odd(u)).sum(2)
        pieces = map_tiles(
            lambda piece: rows @ self._around(longitudes[piece], u).T, len(longitudes), u.shape[3]
        )
        return torch.cat(list(pieces), 3)

    def at_points(self, u: Tensor, points: Tensor) -> Tensor:
        """In the directions of (1 or batch, q, 3)."""
        given, (x, y, z) = u.dtype, points.unbind(2)
        if not is_fixed(points) and (points.requires_grad or not torch.compiler.is_compiling()):
            near = _OFF_POLE * z.detach().abs()
            u, x = u.double(), x + torch.where(x * x + y * y <= near * near, 2 * near, 0)
        colatitudes, longitudes = torch.atan2(torch.hypot(x, y), z), torch.atan2(y, x)
        rows = (self.matrices.to(u.dtype) @ _even_and_odd(u)).flatten(1, 3)

        def some(piece: slice) -> Tensor:
            circles = (rows @ self._around(longitudes[:, piece], u).mT).unflatten(
                1, (u.shape[1], -1)
            )
            down = self._functions(colatitudes[:, piece]).permute(1, 0, 3, 2).flatten(1, 2)
            return (circles * down[:, None].to(u.dtype)).sum(2)

        entries = len(u) * (rows.shape[1] + u.shape[3])
        return cat_tiles(some, points.shape[1], entries, 2).to(given)

    def derivatives(self, u: Tensor, sums: Sums, colatitudes: Tensor, longitudes: Tensor) -> Tensor:
        """Of a tangent tensor's components, as (batch, channels, sums, latitudes, longitudes).

        The sphere has no poles, and its longitudes run east.
        """
        sine, cosine = colatitudes.sin()[:, None], colatitudes.cos()[:, None]
        x, y = longitudes.cos(), longitudes.sin()
        normal, south, east = (
            torch.stack(torch.broadcast_tensors(*parts))
            for parts in (
                (sine * x, sine * y, cosine),
                (cosine * x, cosine * y, -sine),
                (-y / sine, x / sine, 0 * sine),  # over the circle's radius
            )
        )
        slopes = self._functions(colatitudes, order=1) @ self.matrices
        orders = torch.arange(u.shape[3] // 2 + 1, dtype=u.dtype, device=u.device)
        # Near a pole, high orders hold nothing but rounding, which 1 / sine would magnify.
        reach = max(u.shape[2], u.shape[3] // 2) * sine / 2
        is_kept = orders * reach.log() - (orders + 1).lgamma() > math.log(_NEGLIGIBLE)
        is_kept = is_kept & (2 * orders < u.shape[3])

        def gradient(t: Tensor) -> Tensor:
            """With its components on a new axis 2."""
            waves = torch.fft.rfft(t) * is_kept
            across = torch.fft.irfft(waves * (1j * orders), u.shape[3])
            down = (slopes @ _parts_of_waves(waves, u.shape[3])).sum(-3)
            return (down[..., None, :, :] * south + across[..., None, :, :] * east).movedim(-3, 2)

        tensors = [u]
        for order in range(max([sum(e) for exponents in sums for e in exponents])):
            t = gradient(tensors[-1])
            for axis in range(3, 3 + order):  # the older components become tangent again
                t = t.movedim(axis, -3)
                t = (t - normal * (t * normal).sum(-3, keepdim=True)).movedim(-3, axis)
            tensors.append(t)

        def component(exponent: tuple[int, ...]) -> Tensor:
            axes = [axis for axis, power in enumerate(exponent) for _ in range(power)]
            every = sorted(set(itertools.permutations(axes)))
            by_component = tensors[len(axes)].movedim((0, 1), (-4, -3))
            terms = [by_component[one] for one in every]
            return sum(terms[1:], terms[0]) / len(terms)

        each = [[component(e) for e in exponents] for exponents in sums]
        return torch.stack([sum(terms[1:], terms[0]) for terms in each], 2)

    def _functions(self, colatitudes: Tensor, order: int = 0) -> Tensor:
        """The cosines and the sines, or a derivative of them, as (2, *colatitudes.shape, k)."""
        k = torch.arange(self.matrices.shape[1], dtype=torch.float64, device=colatitudes.device)
        angles, phase = colatitudes[..., None], order * math.pi / 2
        cosines = k**order * torch.cos(k * angles + phase)
        return torch.stack([cosines, (k + 1) ** order * torch.sin((k + 1) * angles + phase)])

    def _around(self, longitudes: Tensor, like: Tensor) -> Tensor:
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

"""Grids of latitudes and longitudes on the unit sphere."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from .._common.arrays import on_host, real_tensor
from .._common.checks import Bounds, check_counts
from . import sphere_series
from .axes.rules import nodes_and_weights
from .domain import Domain, Gather, Sums
from .fixed import FixedDomain

_RULES = ("gauss", "clenshaw_curtis", "midpoint")
_MOST = (1 << 12, 1 << 14)  # latitudes and longitudes
_SLACK = 0.02  # how far a file's coordinates may be off, as a share of their spacing


class Sphere(FixedDomain):
    """Circles of latitude on the unit sphere, each with equally spaced longitudes.

    Latitudes run from north to south, and longitudes east from 0. For a file's own order, use
    `from_coordinates`. `points` and `normals` are unit vectors, and the `weights` sum to 4 pi.

    Args:
        shape: (latitudes, longitudes).
        rule: gauss; clenshaw_curtis, for equal steps from pole to pole; or midpoint, for equal
            steps that stop half a step short of the poles.

    Attributes:
        latitudes, longitudes: in degrees, as float64 tensors.

    >>> sphere = fh.Sphere((8, 16), rule="gauss")
    >>> fh.integrate(sphere.points.T.view(1, 3, 8, 16) ** 2, sphere) / torch.pi
    tensor([[1.3333, 1.3333, 1.3333]], dtype=torch.float64)
    """

    _name = "sphere"
    _is_fitted = False
    _has_circles = True
    _dimension = 3
    bounds: Bounds = ((-1.0, 1.0),) * 3

    def __init__(self, shape: Sequence[int], *, rule: str) -> None:
        sizes = check_counts("shape", shape)
        if not isinstance(rule, str) or rule not in _RULES:
            raise ValueError(f"rule is {rule!r}, but on a sphere it is one of {', '.join(_RULES)}.")
        least = 2 if rule == "clenshaw_curtis" else 1
        if len(sizes) != 2 or not least <= sizes[0] <= _MOST[0] or sizes[1] > _MOST[1]:
            raise ValueError(
                f"shape is {shape!r}, but it must be (latitudes, longitudes), with {least} to "
                f"{_MOST[0]} latitudes and at most {_MOST[1]} longitudes."
            )
        self._fill(sizes, rule, runs_north=False, start=0.0, runs_west=False)

    @classmethod
    def from_coordinates(
        cls, lat: Tensor | np.ndarray | Sequence[float], lon: Tensor | np.ndarray | Sequence[float]
    ) -> "Sphere":
        """The sphere with these latitudes and longitudes, in degrees and in the file's own order.

        It recognises the rule, or raises. Both may run either way, and be rounded. The longitudes
        may start anywhere.

        >>> fh.Sphere.from_coordinates([-90, -45, 0, 45, 90], [-180, -90, 0, 90]).rule
        'clenshaw_curtis'
        """
        latitudes, longitudes = _degrees("lat", lat, _MOST[0]), _degrees("lon", lon, _MOST[1])
        runs_north = bool(latitudes[0] < latitudes[-1])
        rule = _rule_of(latitudes[::-1] if runs_north else latitudes)
        start, runs_west = _start_and_direction(longitudes)
        sphere, shape = cls.__new__(cls), (len(latitudes), len(longitudes))
        sphere._fill(shape, rule, runs_north=runs_north, start=start, runs_west=runs_west)
        return sphere

    def _fill(
        self, shape: tuple[int, ...], rule: str, *, runs_north: bool, start: float, runs_west: bool
    ) -> None:
        self.shape, self.rule = shape, rule
        self._runs_north, self._start, self._runs_west = runs_north, start, runs_west
        directions = ("north" if runs_north else "south", "west" if runs_west else "east")
        self._options = f"{rule} {directions[0]} {directions[1]} {start!r}"
        self._freeze()

    @classmethod
    def _described(cls, shape: tuple[int, ...], options: str) -> "Sphere":
        rule, down, across, start = options.split()
        sphere, runs_north, runs_west = cls.__new__(cls), down == "north", across == "west"
        sphere._fill(shape, rule, runs_north=runs_north, start=float(start), runs_west=runs_west)
        return sphere

    @property
    def latitudes(self) -> Tensor:
        return 90 - self._colatitudes(torch.device("cpu")).rad2deg()

    @property
    def longitudes(self) -> Tensor:
        return self._longitudes(torch.device("cpu")).rad2deg()

    @property
    def normals(self) -> Tensor:
        return self.points

    def __repr__(self) -> str:
        turns = ", south to north" * self._runs_north + ", westward" * self._runs_west
        start = f", from the longitude {self._start:g}" if self._start else ""
        return f"Sphere({self.shape}, rule={self.rule!r}{turns}{start})"

    def _normals(self, device: torch.device) -> Tensor:
        return self._own_points(device)

    def _circles(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The height and the radius of each circle of latitude, and the weight of its points."""
        heights, radii, weights = _circles(self.rule, self.shape[0])
        return -heights if self._runs_north else heights, radii, weights / self.shape[1]

    def _colatitudes(self, device: torch.device) -> Tensor:
        return self._table("colatitudes", torch.float64, device, self.shape[:1])

    def _longitudes(self, device: torch.device) -> Tensor:
        steps = torch.arange(self.shape[1], dtype=torch.float64, device=device) / self.shape[1]
        return (self._start / 360 + (-steps if self._runs_west else steps)) * (2 * math.pi)

    def _tabulated(self, kind: str) -> np.ndarray:
        heights, radii, weights = self._circles()
        if kind == "weights":
            return weights.repeat(self.shape[1])
        if kind == "points":
            phi, radii = self._longitudes(torch.device("cpu")).numpy(), radii[:, None]
            each = np.broadcast_arrays(radii * np.cos(phi), radii * np.sin(phi), heights[:, None])
            return np.stack(each, 2).reshape(-1, 3)
        colatitudes = np.arctan2(radii, heights)
        if kind == "colatitudes":
            return colatitudes
        return sphere_series.coefficient_matrices(colatitudes, is_pole=radii == 0)

    def _series(self, device: torch.device) -> sphere_series.Series:
        count = self.shape[0]
        matrices = self._table("series", torch.float64, device, (2, count, count))
        return sphere_series.Series(matrices, self._start / 360, -1 if self._runs_west else 1)

    def _interpolated(self, u: Tensor, query: Domain, gather: Gather) -> Tensor:
        series = self._series(u.device)
        if isinstance(query, Sphere):
            return series.on_circles(u, query._colatitudes(u.device), query._longitudes(u.device))
        return series.at_points(u, query._precise_points(u.device))

    def _differentiated(self, u: Tensor, sums: Sums, gather: Gather) -> Tensor:
        """On a sphere without poles, which has room for the degree that each derivative adds."""
        order = max([sum(e) for exponents in sums for e in exponents])
        finer = usual_sphere((self.shape[0] + order, self.shape[1] + 2 * order + 2), "midpoint")
        angles = (finer._colatitudes(u.device), finer._longitudes(u.device))
        found = finer._series(u.device).derivatives(
            self._interpolated(u.double(), finer, gather), sums, *angles
        )
        out = finer._interpolated(found.flatten(1, 2), self, gather)
        return out.unflatten(1, found.shape[1:3]).flatten(3).to(u.dtype)


def usual_sphere(shape: tuple[int, ...], rule: str) -> Sphere:
    """`Sphere(shape, rule=rule)` without checks or limits."""
    return Sphere._described(shape, f"{rule} south east 0.0")


def _circles(rule: str, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From north to south, and exactly symmetric. The weights are those of whole circles."""
    if rule == "midpoint":  # Fejér's rule, from the means of the Chebyshev polynomials
        moments = np.zeros(count)
        moments[::2] = 1 / (1 - np.arange(0, count, 2.0) ** 2)
        shares = fft.dct(moments, 3) / count
    else:
        nodes, shares = nodes_and_weights(rule, count)
    if rule == "gauss":
        heights, radii = 1 - 2 * nodes, 2 * np.sqrt(nodes * (1 - nodes))
    else:
        places = np.arange(count) + 0.5 * (rule == "midpoint")
        angles = np.pi * places / (count - (rule == "clenshaw_curtis"))
        heights, radii = np.cos(angles), np.sin(angles)
    own = np.minimum(np.arange(count), np.arange(count)[::-1])
    signs = np.sign(count - 1 - 2 * np.arange(count))
    return signs * heights[own], radii[own], 4 * np.pi * shares[own]


def _degrees(name: str, given: Any, most: int) -> np.ndarray:
    given = given if isinstance(given, Tensor | np.ndarray) else np.asarray(given)
    values = on_host((given if isinstance(given, Tensor) else real_tensor(name, given)).double())
    if values.ndim != 1 or not 1 <= len(values) <= most or not np.isfinite(values).all():
        raise ValueError(
            f"{name} has shape {values.shape}, but it must be one row of 1 to {most} finite "
            "numbers. Of a table of coordinates, pass one column or row."
        )
    return values


def _rule_of(latitudes: np.ndarray) -> str:
    """For degrees from north to south."""
    count, errors = len(latitudes), {}
    for rule in _RULES if count > 1 else _RULES[:1]:
        heights, radii, _ = _circles(rule, count)
        errors[rule] = np.abs(np.degrees(np.arctan2(heights, radii)) - latitudes).max()
    best = min(errors, key=errors.__getitem__)
    if errors[best] > _SLACK * 180 / count:
        hint = " If they are radians, convert them." if np.abs(latitudes).max() < 1.6 else ""
        raise ValueError(
            f"lat has {count} values between {latitudes.min():g} and {latitudes.max():g}, which "
            f"are no latitudes of the whole sphere: the nearest rule, {best}, differs by "
            f"{errors[best]:.3g} degrees.{hint} For a region or other latitudes, use fh.Points."
        )
    return best


def _start_and_direction(longitudes: np.ndarray) -> tuple[float, bool]:
    step = 360 / len(longitudes)
    for runs_west in (False, True):
        steps = np.arange(len(longitudes)) * (-step if runs_west else step)
        errors = (longitudes - longitudes[0] - steps + 180) % 360 - 180
        if np.abs(errors).max() <= _SLACK * step:
            start = float(longitudes[0] + errors.mean())
            tidy = round(2 * start / step) * step / 2  # what a rounded start stands for
            is_rounded = abs(tidy - start) <= 2 * np.abs(errors).max() + 1e-5
            return tidy if is_rounded else start, runs_west
    is_closed = abs((longitudes[-1] - longitudes[0] + 180) % 360 - 180) < _SLACK * step
    remedy = "Its last one repeats its first, so drop that column"
    raise ValueError(
        f"lon has {len(longitudes)} values from {longitudes[0]:g} to {longitudes[-1]:g}, but they "
        f"must go once around the sphere in equal steps, in degrees. "
        f"{remedy if is_closed else 'For a region, use fh.Points'}."
    )

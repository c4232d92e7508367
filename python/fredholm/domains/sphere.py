"""Grids of latitudes and longitudes on the unit sphere."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._common.checks import Bounds, check_counts
from . import sphere_calculus, sphere_series
from .axes import bounded
from .domain import Domain, Sums, check_function
from .fixed import FixedDomain
from .latitudes import RULES, chebyshev_means, checked_degrees, circles_of, course_of, rule_of

_MOST = (1 << 12, 1 << 14)  # latitudes and longitudes
_MOST_AROUND = 1 << 22  # entries of a kept matrix between two spheres' longitudes


class Sphere(FixedDomain):
    """Circles of latitude on the unit sphere, each with equally spaced longitudes.

    Latitudes run from north to south, and longitudes east from 0. For a file's own order, use
    `from_coordinates`. `points` and `normals` are unit vectors, and the `weights` sum to 4 pi.

    Args:
        shape: (latitudes, longitudes).
        rule: gauss; clenshaw_curtis, for equal steps from pole to pole; or midpoint, for equal
            steps that stop half a step short of the poles.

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
        if not isinstance(rule, str) or rule not in RULES:
            raise ValueError(f"rule is {rule!r}, but on a sphere it is one of {', '.join(RULES)}.")
        least = 2 if rule == "clenshaw_curtis" else 1
        if len(sizes) != 2 or not least <= sizes[0] <= _MOST[0] or sizes[1] > _MOST[1]:
            raise ValueError(
                f"shape is {shape!r}, but it must be (latitudes, longitudes), with {least} to "
                f"{_MOST[0]} latitudes and at most {_MOST[1]} longitudes."
            )
        self._fill(sizes, f"{rule} south east 0.0")

    @classmethod
    def from_coordinates(
        cls, lat: Tensor | np.ndarray | Sequence[float], lon: Tensor | np.ndarray | Sequence[float]
    ) -> "Sphere":
        """The sphere with these latitudes and longitudes, in degrees and in the file's own order.

        Both may run either way, and be rounded. The longitudes may start anywhere, and the last
        may repeat the first. Latitudes that follow no rule must reach to about one step from each
        pole; the rule is then "irregular".

        >>> fh.Sphere.from_coordinates([-90, -45, 0, 45, 90], [-180, -90, 0, 90]).rule
        'clenshaw_curtis'
        """
        latitudes = checked_degrees("lat", lat, _MOST[0])
        longitudes = checked_degrees("lon", lon, _MOST[1])
        runs_north = bool(latitudes[0] < latitudes[-1])
        rule = rule_of(latitudes[::-1] if runs_north else latitudes)
        start, runs_west, is_closed = course_of(longitudes)
        directions = f"{'north' if runs_north else 'south'} {'west' if runs_west else 'east'}"
        options = f"{rule} {directions} {start!r}{' closed' * is_closed}"
        return cls._described((len(latitudes), len(longitudes)), options)

    def _fill(self, shape: tuple[int, ...], options: str) -> None:
        rule, down, across, start, *closed = options.split()
        self.rule, _, self._given = rule.partition(":")
        self._runs_north, self._runs_west = down == "north", across == "west"
        self.shape, self._options, self._start = shape, options, float(start)
        self._is_closed = bool(closed)  # then its last longitude repeats its first
        self._freeze()

    @classmethod
    def _described(cls, shape: tuple[int, ...], options: str) -> "Sphere":
        sphere = cls.__new__(cls)
        sphere._fill(shape, options)
        return sphere

    @property
    def latitudes(self) -> Tensor:
        """In degrees, as float64."""
        return 90 - self._colatitudes(torch.device("cpu")).rad2deg()

    @property
    def longitudes(self) -> Tensor:
        """In degrees east, as float64."""
        return self._longitudes(torch.device("cpu")).rad2deg()

    @property
    def normals(self) -> Tensor:
        """The same as `points`."""
        return self.points

    def tangent(self, east: Tensor, north: Tensor) -> Tensor:
        """Two components, such as winds, as (batch, channels, 3, *shape) Cartesian vectors.

        That is what `fh.divergence` and `fh.curl` take. At a pole, east and north are those of
        each longitude's own meridian.

        >>> sphere = fh.Sphere((4, 8), rule="gauss")
        >>> east = sphere.latitudes.deg2rad().cos()[:, None].expand(1, 1, 4, 8)  # a rigid rotation
        >>> vorticity = fh.curl(sphere.tangent(east, 0 * east), sphere)
        >>> torch.allclose(vorticity.flatten(), 2 * sphere.points[:, 2])
        True
        """
        check_function(east, self, "east")
        check_function(north, self, "north")
        if (east.shape, east.device) != (north.shape, north.device):
            raise ValueError(
                f"east has shape {tuple(east.shape)} on {east.device}, but north has "
                f"{tuple(north.shape)} on {north.device}. Give both alike."
            )
        theta, phi = self._colatitudes(east.device)[:, None], self._longitudes(east.device)
        ways = (
            -phi.sin(),
            phi.cos(),
            -theta.cos() * phi.cos(),
            -theta.cos() * phi.sin(),
            theta.sin(),
        )
        a, b, c, d, e = (t.to(torch.promote_types(east.dtype, north.dtype)) for t in ways)
        return torch.stack([a * east + c * north, b * east + d * north, e * north], 2)

    def __repr__(self) -> str:
        turns = ", south to north" * self._runs_north + ", westward" * self._runs_west
        start = f", from the longitude {self._start:g}" if self._start else ""
        return f"Sphere({self.shape}, rule={self.rule!r}{turns}{start})"

    def _normals(self, device: torch.device) -> Tensor:
        return self._own_points(device)

    def _open(self) -> "Sphere":
        """Without a longitude that repeats another. `_opened` and `_closed` move functions."""
        shape = (self.shape[0], self.shape[1] - 1)
        return (
            self._described(shape, self._options.removesuffix(" closed"))
            if self._is_closed
            else self
        )

    def _opened(self, u: Tensor) -> Tensor:
        if not self._is_closed:
            return u
        return torch.cat([u[..., :1] / 2 + u[..., -1:] / 2, u[..., 1:-1]], -1)

    def _closed(self, u: Tensor) -> Tensor:
        return torch.cat([u, u[..., :1]], -1) if self._is_closed else u

    def _circles(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The height and the radius of each circle of latitude, and the weight of its points."""
        if self._given:
            heights, radii = self._irregular_circles()
            weights = self._irregular_weights(heights, radii)
        else:
            heights, radii, weights = circles_of(self.rule, self.shape[0])
            heights = -heights if self._runs_north else heights
        return heights, radii, weights / (self.shape[1] - self._is_closed)

    def _irregular_circles(self) -> tuple[np.ndarray, np.ndarray]:
        degrees = np.array(self._given.split(","), float)[:: -1 if self._runs_north else 1]
        return np.sin(np.radians(degrees)), np.sin(np.radians(90 - np.abs(degrees)))

    def _irregular_weights(self, heights: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """The integrals of the interpolant if those are positive, or else the areas of bands."""
        cosines = self._series(torch.device("cpu")).matrices[0].numpy()
        weights, angles = (
            4 * np.pi * chebyshev_means(len(cosines)) @ cosines,
            np.arctan2(radii, heights),
        )
        first = np.pi * self._runs_north
        walls = np.cos(np.r_[first, (angles[1:] + angles[:-1]) / 2, np.pi - first])
        bands = 2 * np.pi * np.abs(np.diff(walls))
        return weights if (weights > bands / 100).all() else bands

    def _colatitudes(self, device: torch.device) -> Tensor:
        return self._table("colatitudes", torch.float64, device, self.shape[:1])

    def _longitudes(self, device: torch.device) -> Tensor:
        steps = torch.arange(self.shape[1], dtype=torch.float64, device=device)
        steps = steps / (self.shape[1] - self._is_closed)
        return (self._start / 360 + (-steps if self._runs_west else steps)) * (2 * math.pi)

    def _tabulated(self, kind: str) -> np.ndarray:
        cpu = torch.device("cpu")
        if kind == "weights":
            shares = np.ones(self.shape[1])
            shares[[0, -1]] /= 1 + self._is_closed
            return np.outer(self._circles()[2], shares).ravel()
        if kind == "edges":  # in height, ascending, of cells whose areas are the weights
            weights = self._circles()[2][:: 1 if self._runs_north else -1]
            return np.r_[0, weights.cumsum()] / weights.sum()
        if kind.startswith("torus"):
            turns = torch.arange(count := int(kind.split()[1]), dtype=torch.float64) / count
            return self._series(cpu).down_to(2 * math.pi * turns).numpy()
        if kind.startswith(("down", "around")):  # to the sphere that the kind describes
            way, rings, size, options = kind.split(" ", 3)
            other, series = self._described((int(rings), int(size)), options), self._series(cpu)
            if way == "down":
                return series.down_to(other._colatitudes(cpu)).numpy()
            like = torch.empty(0, 0, 0, self.shape[1], dtype=torch.float64)
            return series.circle_weights(other._longitudes(cpu), like).numpy()
        heights, radii = self._irregular_circles() if self._given else self._circles()[:2]
        if kind == "points":
            phi = self._closed(self._open()._longitudes(cpu)).numpy()
            each = (radii[:, None] * np.cos(phi), radii[:, None] * np.sin(phi), heights[:, None])
            return np.stack(np.broadcast_arrays(*each), 2).reshape(-1, 3)
        if kind == "frame":
            z, r, phi = heights[:, None], radii[:, None], self._longitudes(cpu).numpy()
            ways = (z * np.cos(phi), z * np.sin(phi), -r, -np.sin(phi), np.cos(phi), 0 * r)
            return np.stack(np.broadcast_arrays(*ways)).reshape(2, 3, *self.shape)
        if kind == "meridians":
            return sphere_calculus.meridian_matrices(self._series(cpu), heights, radii)
        if kind == "waves":
            return sphere_calculus.wave_factors(self._series(cpu), heights, radii, self.shape[1])
        colatitudes = np.arctan2(radii, heights)
        if kind == "colatitudes":
            return colatitudes
        return sphere_series.coefficient_matrices(colatitudes, radii == 0, self._terms())

    def _terms(self) -> int:
        """Of its series along a meridian."""
        return self.shape[0] * (2 if self._given else 1)

    def _series(self, device: torch.device) -> sphere_series.Series:
        """For opened functions."""
        matrices = self._table("series", torch.float64, device, (2, self._terms(), self.shape[0]))
        return sphere_series.Series(matrices, self._start / 360, -1 if self._runs_west else 1)

    def _for_analysis(self, u: Tensor, degree: int) -> tuple[Tensor, "Sphere", int]:
        """The function on an open sphere that integrates it exactly against the harmonics below a
        degree, and that degree: the given one, if the latitudes resolve it.
        """
        u, count = self._opened(u), self.shape[0]
        degree = min(degree, count - (self.rule == "clenshaw_curtis"))
        if self.rule == "gauss" or (2 * degree - 1 <= count and not self._given):
            return u, self._open(), degree
        enough = (self._terms() + degree + 1) // 2
        options = f"gauss south {'west' if self._runs_west else 'east'} {self._start!r}"
        gauss = self._described((enough, u.shape[3]), options)
        return self._down_to(gauss, u), gauss, degree

    def _down_to(self, other: "Sphere", u: Tensor) -> Tensor:
        """An opened function at its latitudes."""
        kind = f"down {other.shape[0]} 1 {other._open()._options}"
        sizes = (2, other.shape[0], self.shape[0])
        return sphere_series.along_meridians(u, self._table(kind, u.dtype, u.device, sizes))

    def _around_to(self, other: "Sphere", u: Tensor) -> Tensor:
        """The same at its longitudes."""
        if other.shape[1] * self.shape[1] > _MOST_AROUND:
            return self._series(u.device).around(u, other._longitudes(u.device))
        kind = f"around 1 {other.shape[1]} {other._options}"
        return u @ self._table(kind, u.dtype, u.device, (other.shape[1], self.shape[1])).T

    def _interpolated(self, u: Tensor, query: Domain, method: str) -> Tensor:
        own, u, device = self._open(), self._opened(u), u.device
        if isinstance(query, Sphere):
            if method == "auto":
                return own._around_to(query, own._down_to(query, u))
            angles = (query._colatitudes(device), query._longitudes(device))
            return bounded.on_products(*own._as_product(u, *angles, method), method)
        points = query._precise_points(device)
        if method == "auto":
            return own._series(device).at_points(u, points)
        return bounded.at_points(
            *own._as_product(u, *sphere_series.angles_of(points), method), method
        )

    def _on_torus(self, u: Tensor, points: Tensor) -> tuple[Tensor, list[Tensor]]:
        """u on a periodic grid whose meridians go over both poles, and the points' turns on it."""
        series, count = self._open()._series(u.device), 2 * self._terms() + 2
        down = self._table(f"torus {count}", u.dtype, u.device, (2, count, self.shape[0]))
        colatitudes, longitudes = (t / (2 * math.pi) for t in sphere_series.angles_of(points))
        turns = [colatitudes, series.direction * (longitudes - series.start)]
        return sphere_series.along_meridians(self._opened(u), down), turns

    def _as_product(
        self, u: Tensor, colatitudes: Tensor, longitudes: Tensor, method: str
    ) -> tuple[Tensor, list[bounded.Line], list[Tensor]]:
        """The arguments of `bounded`. For a linear one, a pole has the mean of the last circle."""
        nodes, way = self._colatitudes(u.device), -1 if self._runs_west else 1
        if self._runs_north:
            nodes, colatitudes = math.pi - nodes, math.pi - colatitudes
        if method == "linear" and self.rule != "clenshaw_curtis":
            first, last = (u[:, :, k, None].double().mean(3, keepdim=True) for k in (0, -1))
            first, last = (t.to(u.dtype).expand(-1, -1, -1, u.shape[3]) for t in (first, last))
            u, nodes = (
                torch.cat([first, u, last], 2),
                pad(pad(nodes, (1, 0)), (0, 1), value=math.pi),
            )
        around = bounded.periodic_line(self.shape[1], 0, self.shape[1], u.device, edges=False)
        turns = way * (longitudes / (2 * math.pi) - self._start / 360)
        at = [colatitudes, turns - turns.detach().floor()]
        return u, [bounded.line_of(nodes, u.shape[2]), around], at

    def _cells_beside(
        self, query: "Sphere", axis: int, device: torch.device
    ) -> tuple[bounded.Line, bounded.Line]:
        """Its own cells and the query's, along the meridians or around the circles."""

        def bands(sphere: Sphere) -> bounded.Line:
            count = sphere.shape[0]
            line = bounded.line_of(
                sphere._table("edges", torch.float64, device, (count + 1,)), count
            )
            return line if sphere._runs_north else bounded.Line(line.places, line.owners.flip(0))

        if axis == 0:
            return bands(self), bands(query)
        way, count = -1 if self._runs_west else 1, query.shape[1]
        start = way * (query._start - self._start) / 360
        places, owners = bounded.periodic_line(count, 0, count - 1, device, edges=True)
        owners = owners if query._runs_west == self._runs_west else -owners % count
        cells = bounded.periodic_edges(self.shape[1], start - 1 / count, start + 1, device)
        return cells, bounded.Line(start + places, owners)

    def _calculus(self, like: Tensor) -> sphere_calculus.Calculus:
        """For opened functions."""
        own = self._open()
        rings, count = own.shape
        kinds = {
            "meridians": (2, 2, rings, rings),
            "frame": (2, 3, rings, count),
            "waves": (5, rings, count // 2 + 1),
        }
        matrices, frame, waves = [
            own._table(k, like.dtype, like.device, s) for k, s in kinds.items()
        ]
        has_poles = self.rule not in ("gauss", "midpoint")
        return sphere_calculus.Calculus(matrices, frame, has_poles, *waves)

    def _differentiated(self, u: Tensor, sums: Sums) -> Tensor:
        if sums == sphere_calculus.LAPLACIAN:
            values = self._opened(u).double()  # second derivatives magnify rounding
            out = self._closed(self._calculus(values).laplacian(values))[:, :, None]
        elif (order := sphere_calculus.highest_order(sums)) == 1:
            out = self._closed(self._calculus(u).derivatives(self._opened(u), sums))
        else:  # on a sphere that has room for the degree that each derivative adds
            finer = usual_sphere((self._terms() + order, self.shape[1] + 2 * order + 2), "midpoint")
            values = self._interpolated(u.double(), finer, "auto")
            found = finer._calculus(values).derivatives(values, sums)
            out = finer._interpolated(found.flatten(1, 2), self, "auto")
            out = out.unflatten(1, found.shape[1:3])
        return out.flatten(3).to(u.dtype)


def usual_sphere(shape: tuple[int, ...], rule: str) -> Sphere:
    """`Sphere(shape, rule=rule)` without checks or limits."""
    return Sphere._described(shape, f"{rule} south east 0.0")

"""Many trigonometric modes on scattered points: the non-uniform fast Fourier transform.

Each value is spread to the nearest nodes of a grid with twice the nodes that the modes need. The
grid's transform follows, and a division by the transform of the window. That is Kaiser and
Bessel's, and so wide that aliasing stays at the level of rounding.
"""

import functools
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from scipy import fft, special
from torch import Tensor

from ..._common.constants import cached_constants
from ...bases.trigonometric import Trigonometric
from ...domains.grid import unit_grid
from ..dispatch import backend, paths
from . import transform
from .sampling import from_key, grid_spec

_SHARPNESS = 2.33  # the window's parameter, per tap
# Costs in multiply-adds of the direct sum: of a call, of sorting and weighing a point, of one tap
# for 16 rows, and of a node of one row.
_CALL_COST, _POINT_COST, _TAP_COST, _NODE_COST = 4e7, 5000.0, 50.0, 150.0


class Ends(IntEnum):
    """As in csrc/spectral/gridding_args.h."""

    PERIODIC = 0
    EVEN = 1
    ODD = 2


_CARRIERS = {Ends.PERIODIC: "fourier", Ends.EVEN: "cosine", Ends.ODD: "sine"}


class _Axis(NamedTuple):
    """Function k, differentiated, is gains[k] times the function places[k] of a carrier basis."""

    ends: Ends
    size: int  # of the carrier
    nodes: int
    places: np.ndarray
    gains: np.ndarray  # with the division by the window's transform


def _taps(dtype: torch.dtype) -> int:
    return 2 * dtype.itemsize


def _axis(family: Trigonometric, axis: int, order: int, taps: int) -> _Axis | None:
    h, was_sine = (t.numpy() for t in family._frequencies(torch.arange(family.shape[axis])))
    quarters = (order + 3 * was_sine) % 4  # the function is cos(pi h x + quarters pi / 2)
    is_sine, top = quarters % 2 == 1, int(h.max())
    if not (h % 2).any():
        ends, size, places = Ends.PERIODIC, top + 1, np.where(h > 0, h - 1 + is_sine, 0)
    elif not is_sine.any():
        ends, size, places = Ends.EVEN, top + 1, h
    elif is_sine.all():
        ends, size, places = Ends.ODD, top, np.maximum(h - 1, 0)
    else:
        return None
    nodes = fft.next_fast_len(max(2 * top, taps), real=True)
    root = taps * np.sqrt(_SHARPNESS**2 - (np.pi * h / (2 * nodes)) ** 2)
    transform = taps * np.sinh(root) / root / special.i0(_SHARPNESS * taps)
    gains = np.where(quarters % 3 == 0, 1, -1) * (np.pi * h) ** order / transform
    return _Axis(ends, size, nodes, places, gains)


def _window(taps: int) -> np.ndarray:
    """(terms, taps), as that header defines it."""

    def on_tap(tap: int) -> np.ndarray:
        def value(x: Any) -> Any:
            across = (tap - taps / 2 + (1 - x) / 2) / (taps / 2)
            return special.i0(_SHARPNESS * taps * np.sqrt(1 - across**2))

        return chebyshev.cheb2poly(chebyshev.chebinterpolate(value, taps + 1))[::-1]

    return np.stack([on_tap(tap) for tap in range(taps)], 1) / special.i0(_SHARPNESS * taps)


@cached_constants
def _axes(key: str, orders: tuple[int, ...], taps: int, _: torch.device) -> list[_Axis] | None:
    axes = []
    for (family, own), order in zip(from_key(key)._families(), orders, strict=True):
        axis = _axis(family, own, order, taps) if isinstance(family, Trigonometric) else None
        if axis is None:
            return None
        axes.append(axis)
    return axes


def speedup(x: Tensor, points: Tensor, key: str, orders: Sequence[int]) -> float:
    """Over the direct sum, by the count of operations. It is 0 if there is no such path."""
    taps, rows, (meshes, count, rank) = _taps(x.dtype), x.shape[1], points.shape
    if (axes := _axes(key, tuple(orders), taps, torch.device("cpu"))) is None:
        return 0
    each = _POINT_COST + _TAP_COST * -(-rows // 16) * taps**rank
    on_grid = _NODE_COST * max(rows, 4) * math.prod([axis.nodes for axis in axes])
    direct = count * math.prod([len(axis.places) for axis in axes]) * (rows + 8)
    return direct / (_CALL_COST / meshes + count * each + on_grid)


class GriddingPlan:
    def __init__(self, axes: list[_Axis], dtype: torch.dtype, device: torch.device) -> None:
        self._ends, self._nodes = [a.ends for a in axes], [a.nodes for a in axes]
        self._sizes = [a.size for a in axes]
        grid = unit_grid(self._nodes, "midpoint")
        carrier = "*".join(f"{_CARRIERS[a.ends]} {a.size}" for a in axes)
        self._spec = grid_spec(carrier, grid, grid._box, "evaluate")
        gains = functools.reduce(np.multiply.outer, [a.gains for a in axes])
        self._gains = torch.from_numpy(gains).to(device, dtype)
        self._places = [
            None
            if np.array_equal(a.places, range(a.size))
            else torch.from_numpy(a.places).to(device)
            for a in axes
        ]
        self._window = torch.from_numpy(_window(_taps(dtype))).contiguous().to(device, dtype)

    def project(self, values: Tensor, points: Tensor) -> Tensor:
        places, signs = self._folded(points)
        grid = values.new_empty(*values.shape[:2], *self._nodes)
        signed = values if signs is None else values * signs.to(values.dtype)
        self._run(signed.contiguous(), grid, places, is_interpolating=False)
        with paths.unrecorded():
            out = transform.project.direct(grid, self._spec)
        for axis, chosen in enumerate(self._places, 2):
            out = out if chosen is None else out.index_select(axis, chosen)
        return out.mul_(self._gains)

    def expand(self, coefficients: Tensor, points: Tensor) -> Tensor:
        x = coefficients * self._gains
        for axis, (chosen, size) in enumerate(zip(self._places, self._sizes, strict=True), 2):
            if chosen is not None:
                shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
                x = x.new_zeros(shape).index_add_(axis, chosen, x)
        with paths.unrecorded():
            grid = transform.expand.direct(x, self._spec, self._nodes)
        places, signs = self._folded(points)
        out = x.new_empty(*x.shape[:2], points.shape[1])
        self._run(out, grid, places, is_interpolating=True)
        return out if signs is None else out.mul_(signs.to(out.dtype))

    def _folded(self, points: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Each axis's places, for the points' images in the box, and the functions' signs there."""
        places, signs = [], None
        for x, ends, nodes in zip(points.unbind(2), self._ends, self._nodes, strict=True):
            x = x.double()
            if ends == Ends.PERIODIC:
                x = x - x.floor()
            else:
                x = x - 2 * (x / 2).round()
                if ends == Ends.ODD:
                    signs = x.sign()[:, None] * (1 if signs is None else signs)
                x = x.abs_()
            places.append(x.mul_(nodes).add_(0.5))
        return places, signs

    def _run(
        self, values: Tensor, grid: Tensor, places: list[Tensor], *, is_interpolating: bool
    ) -> None:
        order, starts = self._sorted(places) if backend.name_for(values) == "cuda" else (None, None)
        arrays = (values, grid, torch.stack(places, 2), order, starts, self._window)
        axes = list(zip(self._nodes, self._ends, strict=True))
        sizes = (*values.shape, len(self._window))
        backend.call("gridding", values, *arrays, *sizes, is_interpolating, axes)

    def _sorted(self, places: list[Tensor]) -> tuple[Tensor, Tensor]:
        meshes, device = len(places[0]), places[0].device
        keys = torch.arange(meshes, device=device)[:, None]
        for place, nodes in zip(places, self._nodes, strict=True):
            keys = place.nan_to_num(0).long().add_(keys, alpha=nodes + 1)
        keys, order = keys.flatten().sort(stable=True)
        line, lines = self._nodes[-1] + 1, meshes * math.prod([n + 1 for n in self._nodes[:-1]])
        return order, torch.searchsorted(keys, torch.arange(lines + 1, device=device) * line)


@cached_constants
def gridding_plan(
    key: str, orders: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> GriddingPlan | None:
    axes = _axes(key, orders, _taps(dtype), torch.device("cpu"))
    return None if axes is None else GriddingPlan(axes, dtype, device)

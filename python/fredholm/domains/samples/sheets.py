"""The lengths and areas of samples that lie on a curve or a surface."""

import numpy as np
import torch
from torch import Tensor

from .polytopes import Polytopes
from .probes import Nearest, common_directions, curve_segments, probed, unit
from .voids import VOID, cut_off_voids, usual_reaches

_AROUND = 24
_STEEPEST = 0.75  # the sine of the rise to a point that can be on the same sheet
_AT_ONCE = 4096


def curve_lengths(x: Tensor, nearest: Nearest) -> np.ndarray:
    first, second = curve_segments(x, nearest).numpy().T
    halves = np.linalg.norm(x.numpy()[first] - x.numpy()[second], axis=1) / 2
    return np.bincount(first, halves, len(x)) + np.bincount(second, halves, len(x))


def surface_areas(x: Tensor, nearest: Nearest) -> np.ndarray:
    """Of each point's Voronoi cell among its neighbours, which are unfolded into its plane."""
    pieces = torch.arange(len(x), device=x.device).split(_AT_ONCE)
    lists, planes = zip(*[_unfolded(x, nearest, own) for own in pieces], strict=True)
    reaches, areas = np.empty((2, len(x)))
    for own, plane in zip(pieces, planes, strict=True):
        cells = _cells(plane)
        reaches[own], areas[own] = cells.reaches(), cells.volumes()
    near, plane = np.concatenate(lists), np.concatenate(planes)
    graph = (np.arange(len(x)).repeat(near.shape[1]), near.ravel())
    usual = usual_reaches(graph, reaches, (x[near[:, 2]] - x).norm(dim=1).numpy())
    if len(rim := np.flatnonzero(reaches > VOID * usual)) > 0:
        cells = _cells(plane[rim])
        cut_off_voids(cells, usual[rim])
        areas[rim] = cells.volumes()
    return areas


def _unfolded(x: Tensor, nearest: Nearest, own: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The nearest neighbours and the probed ones, and the places of all in the plane, or 0."""
    near = nearest(x[own], _AROUND + 1)[:, 1:]
    axes = common_directions(x[near[:, : _AROUND // 2]] - x[own, None])
    ways = unit(x[near] - x[own, None]) @ axes[..., :2]
    is_open = torch.cat([ways, -ways], 2).amax(1).amin(1) < 0.5
    found = own[:, None].repeat(1, 2 * x.shape[1])
    found[is_open] = probed(x, nearest, own[is_open], axes[is_open], 2).flatten(1)
    offsets = x[torch.cat([near, found], 1)] - x[own, None]
    chosen = torch.cat([offsets[:, :4], offsets[:, near.shape[1] :]], 1)
    axes[is_open] = common_directions(chosen[is_open])
    lengths, plane = offsets.norm(dim=2, keepdim=True), offsets @ axes[..., :2]
    is_level = plane.square().sum(2, keepdim=True) > (1 - _STEEPEST**2) * lengths**2
    return torch.cat([near[:, :8], found], 1).numpy(), (unit(plane) * lengths * is_level).numpy()


def _cells(plane: np.ndarray) -> Polytopes:
    cells = Polytopes(np.zeros((len(plane), 2)), np.full(2, -2.0), np.full(2, 2.0))
    squares = np.square(plane).sum(2)
    for some in (slice(8), slice(8, None)):  # most of the later ones are too far to cut
        is_near = (squares[:, some] > 0) & (squares[:, some] < 4 * cells.reaches()[:, None] ** 2)
        cells.cut(is_near.nonzero()[0], plane[:, some][is_near], squares[:, some][is_near] / 2)
    return cells

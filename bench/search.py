"""The cases for the searches for neighbours, and for a compact kernel among outliers."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import fredholm as fh

from .case import Baseline, Case, Cases, Forward, Mode, Options, Source, forward_only
from .precision import FLOAT32

_COUNT = 16  # neighbours of each point, exactly or on average
_CLUSTERS = 50
_CHUNK_PAIRS = 1 << 24


def _even(count: int, dimension: int) -> Tensor:
    """In float64, so that no two distances tie and all contestants give the same lists."""
    return torch.rand(count, dimension, dtype=torch.float64)


def _clustered(count: int, dimension: int) -> Tensor:
    """Normal clusters with widths from 1e-4 to 0.1."""
    centres, widths = _even(_CLUSTERS, dimension), 10 ** (-1 - 3 * _even(_CLUSTERS, 1))
    owners = torch.randint(_CLUSTERS, (count,))
    return centres[owners] + widths[owners] * torch.randn(count, dimension, dtype=torch.float64)


def _mesh(points: Tensor, options: Options) -> fh.Points:
    return fh.Points(points, torch.full_like(points[:, 0], 1 / len(points))).to(options.device)


def _nearest(mesh: fh.Points, baselines: list[Baseline]) -> Case:
    def ours() -> Tensor:
        return fh.find_neighbors(mesh, count=_COUNT).indices.view(-1, _COUNT)

    return Case(ours, forward_only, baselines, precisions=[FLOAT32])


def _against_scipy(
    draw: Callable[[int, int], Tensor], count: int, dimension: int, options: Options
) -> Case:
    from scipy.spatial import cKDTree

    mesh = _mesh(draw(count, dimension), options)

    def by_scipy() -> Tensor:
        points = mesh.points.cpu().numpy()
        _, indices = cKDTree(points).query(points, _COUNT, workers=torch.get_num_threads())
        return torch.from_numpy(indices).to(options.device)

    scipy = Baseline("cKDTree", by_scipy, source=Source.PEER, modes=Mode.EAGER)
    return _nearest(mesh, [scipy])


def _against_torch(count: int, options: Options) -> Case:
    mesh = _mesh(_even(count, 3), options)

    def by_torch() -> Tensor:
        chunks = mesh.points.split(max(1, _CHUNK_PAIRS // count))
        distances = (torch.cdist(chunk, mesh.points) for chunk in chunks)
        return torch.cat([each.topk(_COUNT, largest=False).indices for each in distances])

    return _nearest(mesh, [Baseline("cdist and topk in chunks", by_torch, modes=Mode.EAGER)])


def _within(mesh: fh.Points, radius: float) -> Forward:
    return lambda: fh.find_neighbors(mesh, radius).indices


def _wendland(mesh: fh.Points, radius: float) -> Forward:
    u = torch.ones_like(mesh.weights).expand(1, 4, -1)
    return partial(fh.kernel_integral, fh.kernels.Wendland(radius), u, mesh)


def _with_outlier(
    work: Callable[[fh.Points, float], Forward], count: int, place: float, options: Options
) -> Case:
    points = torch.rand(count, 3)
    moved = torch.cat([points[1:], torch.full((1, 3), place)])
    radius = (_COUNT / count / (4 / 3 * math.pi)) ** (1 / 3)
    without = Baseline(
        "ours without the outlier",
        work(_mesh(points, options), radius),
        source=Source.FREDHOLM,
        modes=Mode.EAGER,
        compared=False,
    )
    return Case(work(_mesh(moved, options), radius), forward_only, [without], precisions=[FLOAT32])


def search(options: Options) -> Cases:
    """Searches for 16 neighbours of each point, with their set-up"""
    many, some, few = options.sized(
        quick=(300, 200, 100), cpu=(1_000_000, 50_000, 16_384), gpu=(1_000_000, 50_000, 16_384)
    )
    for name, draw in (("even", _even), ("clustered", _clustered)):
        for dimension in (2, 3):
            build = partial(_against_scipy, draw, many, dimension, options)
            yield f"nearest, {many} {name} points in {dimension}-D", build
    yield f"nearest, {few} points", partial(_against_torch, few, options)
    for name, work in (("radius", _within), ("Wendland", _wendland)):
        for place in (1e6, 1e12):
            build = partial(_with_outlier, work, some, place, options)
            yield f"{name}, {some} points, one at {place:.0e}", build


GROUPS = {"search": search}

"""Everyday calls, each beside the best thing that a user could call instead.

A size is drawn from a seed around its nominal value, so that nothing can be tuned to it.
"""

import math
import random
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import fredholm as fh

from .case import Baseline, Case, Cases, Forward, Mode, Options, Source, both_ways, forward_only
from .precision import FLOAT32

_LESS = 0.7  # the target against an alternative that does less


def _case(ours: Forward, name: str, other: Forward, *, same: bool = True, **more: Any) -> Case:
    own: Any = {"source": Source.PEER, "modes": Mode.EAGER, "compared": same}
    baseline = Baseline(name, other, more.get("target", 1.0), **own)
    return Case(ours, more.get("use", forward_only), [baseline], precisions=[FLOAT32])


def _at(x: Tensor) -> fh.Points:
    return fh.Points(x, torch.ones_like(x[:, 0]), bounds=(-1, 1) if x.min() < 0 else (0, 1))


def _gradient(n: int, channels: int) -> Case:
    u, grid = torch.randn(4, channels, n, n), fh.Grid((n, n), rule="trapezoid")
    other = partial(torch.gradient, u, spacing=1 / (n - 1), dim=(2, 3), edge_order=2)
    ours = partial(fh.gradient, u, grid)
    return _case(ours, "torch.gradient", lambda: torch.stack(other(), 2), same=False, target=_LESS)


def _laplacian(n: int, channels: int) -> Case:
    u, grid = torch.randn(4, channels, n, n), fh.Grid((n, n), rule="left")
    k = 2 * math.pi * n * torch.fft.fftfreq(n)
    symbol = -(k[:, None] ** 2 + k[: n // 2 + 1] ** 2)

    def other() -> Tensor:
        out: Tensor = torch.fft.irfft2(torch.fft.rfft2(u) * symbol, (n, n))
        return out

    return _case(partial(fh.laplacian, u, grid), "torch.fft", other)


def _between_grids(n: int, channels: int) -> Case:
    u, wanted = torch.randn(4, channels, n, n), (n * 8 // 5,) * 2
    grids = [fh.Grid(shape, rule="midpoint") for shape in ((n, n), wanted)]
    other = partial(functional.interpolate, u, wanted, mode="bicubic")
    return _case(partial(fh.resample, u, *grids), "bicubic interpolate", other, same=False)


def _from_periodic(n: int, channels: int) -> Case:
    import finufft

    n |= 1  # so that both have the same modes
    u, x = torch.randn(1, channels, n, n), torch.rand(2 * n * n, 2)
    angles, grid = (2 * math.pi * x.T).contiguous().numpy(), fh.Grid((n, n), rule="left")

    def other() -> Tensor:
        modes = torch.fft.fft2(u[0], norm="forward").numpy()
        options = {
            "eps": 2e-7 * max(n, 10),
            "isign": 1,
            "modeord": 1,
            "nthreads": torch.get_num_threads(),
        }
        return torch.from_numpy(finufft.nufft2d2(*angles, modes, **options)).real[None]

    return _case(partial(fh.resample, u, grid, _at(x)), "an FFT and FINUFFT", other)


def _from_sphere(n: int, channels: int) -> Case:
    sphere, basis = fh.Sphere((n, 2 * n), rule="gauss"), fh.bases.Harmonics(n)
    u = fh.synthesize(torch.randn(1, channels, *basis.shape), basis, sphere)
    query = _at(functional.normalize(torch.randn(4 * n * n, 3)))

    def other() -> Tensor:
        return fh.synthesize(fh.analyze(u, basis, sphere), basis, query)

    return _case(partial(fh.resample, u, sphere, query), "analyze and synthesize", other)


def _cosines(n: int, channels: int) -> Case:
    from scipy.fft import dctn

    u, basis = torch.randn(4, channels, n, n), fh.bases.Cosine((n, n))
    other = partial(dctn, u.numpy(), axes=(2, 3), norm="ortho", workers=torch.get_num_threads())
    return _case(partial(fh.analyze, u, basis), "dctn", lambda: torch.from_numpy(other()) / n)


def _norm(n: int, channels: int) -> Case:
    u, grid = torch.randn(4, channels, n, n, requires_grad=True), fh.Grid((n, n), rule="trapezoid")
    options: Any = {"use": both_ways([u], torch.randn(4)), "same": False, "target": _LESS}
    return _case(
        partial(fh.norm, u, grid), "Tensor.norm", lambda: u.flatten(1).norm(dim=1), **options
    )


def _nearest(count: int, dimension: int) -> Case:
    x = torch.rand(count, dimension)

    def other() -> Tensor:
        return torch.cat([torch.cdist(own, x).topk(10, largest=False)[1] for own in x.split(512)])

    ours = partial(fh.find_neighbors, _at(x), count=10)
    return _case(lambda: ours().indices.view(-1, 10), "cdist and topk", other, same=False)


def _within(count: int, dimension: int) -> Case:
    from scipy.spatial import cKDTree

    x, radius = torch.rand(count, dimension), (6 / count) ** (1 / dimension)
    ours = partial(fh.find_neighbors, _at(x), radius)

    def other() -> Tensor:
        return torch.from_numpy(cKDTree(x.numpy()).query_pairs(radius, output_type="ndarray"))

    return _case(lambda: ours().indices, "cKDTree", other, same=False)


def _net(count: int, dimension: int) -> Case:
    x, centers = torch.rand(count, dimension), min(200, count // 4)

    def other() -> Tensor:
        chosen, nearest = [0], torch.full((count,), torch.inf)
        for _ in range(centers - 1):
            nearest = nearest.minimum((x - x[chosen[-1]]).norm(dim=1))
            chosen.append(int(nearest.argmax()))
        return torch.tensor(chosen)

    return _case(partial(fh.epsilon_net, x, None, count=centers), "a torch loop", other, same=False)


def _wide_formula(count: int, dimension: int) -> Case:
    x, u = torch.rand(count, dimension), torch.randn(1, 2, count)
    kernel = fh.kernels.Linear(lambda x, y: (-(x - y).square().sum(-1) / dimension).exp())

    def other() -> Tensor:
        return u @ (-torch.cdist(x, x).square() / dimension).exp()

    return _case(partial(fh.kernel_integral, kernel, u, _at(x)), "cdist", other)


def _volterra(n: int, channels: int) -> Case:
    grid, f = fh.Grid(n, rule="left"), torch.randn(1, channels, n)
    kernel = fh.kernels.Linear(lambda x, y: torch.exp(-x * y))
    t, given = grid.points[:, 0].float().numpy(), f[0].T.numpy()

    def other() -> Tensor:
        u = given.copy()
        for i in range(1, n):
            u[i] += np.exp(-t[i] * t[:i]) @ u[:i] / n
        return torch.from_numpy(u).T[None]

    ours = partial(fh.solve, kernel, f, grid, causal="strict")
    return _case(lambda: ours().value, "marching in numpy", other)


# Each with the nominal small and large size, and the values of its second argument.
_ROWS: dict[str, tuple[Callable[[int, int], Case], int, int, tuple[int, ...]]] = {
    "gradient, {}^2 x {}": (_gradient, 16, 400, (1, 16)),
    "periodic laplacian, {}^2 x {}": (_laplacian, 16, 400, (1, 16)),
    "resample between grids, {}^2 x {}": (_between_grids, 16, 300, (1, 16)),
    "resample a periodic grid, {}^2 x {}": (_from_periodic, 16, 250, (1, 16)),
    "resample a sphere, degree {} x {}": (_from_sphere, 12, 150, (1, 16)),
    "all cosines, {}^2 x {}": (_cosines, 16, 600, (1, 16)),
    "norm and backward, {}^2 x {}": (_norm, 16, 400, (1, 16)),
    "nearest of {} in {}-D": (_nearest, 200, 8000, (24, 784)),
    "radius search, {} in {}-D": (_within, 200, 200_000, (2, 3)),
    "epsilon_net, {} in {}-D": (_net, 200, 100_000, (3, 40)),
    "formula, {} in {}-D": (_wide_formula, 60, 1500, (300,)),
    "Volterra, {} nodes x {}": (_volterra, 100, 8000, (1, 16)),
}


def everyday(options: Options) -> Cases:
    """Calls on the CPU, small and large. The second number counts channels or dimensions"""
    draws = random.Random(0)
    for name, (build, small, large, seconds) in _ROWS.items() if options.on_cpu else ():
        if build is _from_periodic and not find_spec("finufft"):
            continue
        sizes = [(small, seconds[0])] + [(large, own) for own in seconds if not options.quick]
        for nominal, second in sizes:
            size = round(nominal * 1.3 ** draws.uniform(-1, 1))
            yield name.format(size, second), partial(build, size, second)


GROUPS = {"everyday": everyday}

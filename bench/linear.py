"""The cases for Gaussian processes, sums by the FFT and singular kernels. All run in float32."""

import math
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fredholm as fh

from .case import Baseline, Case, Cases, Mode, Options, Source, forward_only
from .precision import FLOAT32

_WAVE, _CONTRAST, _DISC = 12.0, 0.3, 0.9


def _peer(name: str, forward: Any, *, compared: bool = True) -> Baseline:
    own: Any = {"source": Source.PEER, "modes": Mode.EAGER, "precisions": [FLOAT32]}
    return Baseline(name, forward, compared=compared, **own)


def _at(x: Tensor) -> fh.Points:
    return fh.Points(x, torch.ones_like(x[:, 0]))


def _gaps(count: int, options: Options) -> Case:
    x = torch.rand(2 * count, 2, device=options.device)
    x = x[((x - 0.3).norm(dim=1) > 0.18) & ((x - 0.75).norm(dim=1) > 0.1)][:count]
    queries = torch.rand(2 * count // 5, 2, device=options.device)
    field = fh.nn.GaussianProcess(4 * fh.kernels.Matern(0.05, 1.5), 0, 3).sample(1, _at(x))
    u = field + 0.2 * torch.randn_like(field)

    def ours() -> Tensor:
        posterior = fh.nn.GaussianProcess.from_data(u, _at(x), progress=False).posterior(u, _at(x))
        return torch.cat([posterior.mean(_at(queries)), posterior.variance(_at(queries))], 1)

    def boosted() -> Tensor:
        import gpboost

        known, asked = x.double().cpu().numpy(), queries.double().cpu().numpy()
        model = gpboost.GPModel(
            gp_coords=known, cov_function="matern", cov_fct_shape=1.5, gp_approx="vecchia"
        )
        model.fit(y=u.double().flatten().cpu().numpy(), X=np.ones((len(known), 1)))
        found = model.predict(
            gp_coords_pred=asked, X_pred=np.ones((len(asked), 1)), predict_var=True
        )
        return torch.from_numpy(np.stack([found["mu"], found["var"]]))[None]

    others = [_peer("GPBoost", boosted, compared=False)] if find_spec("gpboost") else []
    return Case(ours, forward_only, others, precisions=[FLOAT32])


def processes(options: Options) -> Cases:
    """`from_data`, and then the mean and the variance at 2 queries for every 5 noisy points"""
    count = options.sized(quick=200, cpu=100_000, gpu=100_000)
    yield f"{count} points in 2-D", partial(_gaps, count, options)


def _convolution(shape: tuple[int, ...], options: Options) -> Case:
    """A line is causal. SciPy gets its table for free."""
    from scipy.signal import fftconvolve

    grid, is_causal = fh.Grid(shape, rule="left"), len(shape) == 1
    kernel = fh.kernels.Linear(lambda x, y: (-3 * (x - y).norm(dim=-1)).exp())
    u = torch.randn(1, 1, *shape, device=options.device)
    steps = [np.arange(0 if is_causal else 1 - n, n) / n for n in shape]
    table = np.exp(-3 * np.linalg.norm(np.meshgrid(*steps, indexing="ij"), axis=0))
    table, values = (table / math.prod(shape)).astype(np.float32), u[0, 0].cpu().numpy()
    table[0] *= not is_causal

    def scipy() -> Tensor:
        out = (
            fftconvolve(values, table)[: len(values)]
            if is_causal
            else fftconvolve(table, values, "valid")
        )
        return torch.from_numpy(out.copy())[None, None]

    ours = partial(fh.kernel_integral, kernel, u, grid, causal=is_causal and "strict")
    return Case(ours, forward_only, [_peer("fftconvolve", scipy)], precisions=[FLOAT32])


def _hankel(x: Tensor, y: Tensor) -> Tensor:
    t = _WAVE * (x - y).norm(dim=-1)
    wave = torch.complex(torch.special.bessel_j0(t), torch.special.bessel_y0(t))
    return 0.25j * _WAVE**2 * _CONTRAST * wave * (y.norm(dim=-1) < _DISC)


def _scattering(n: int, options: Options) -> Case:
    """SciPy's version corrects the diagonal alone, so it solves a slightly different equation."""
    from scipy import fft
    from scipy.sparse.linalg import LinearOperator, gmres
    from scipy.special import hankel1

    grid, kernel = fh.Grid((n, n), rule="midpoint", bounds=(-1, 1)), fh.kernels.Linear(_hankel)
    f = (1j * _WAVE * grid.points[:, 0]).exp().view(1, 1, n, n).to(options.device, torch.complex64)
    is_inside, step = (grid.points.norm(dim=1) < _DISC).view(n, n).numpy(), 2 / n

    def scipy() -> Tensor:
        gaps = fft.fftfreq(2 * n) * 2 * n * step
        r = np.hypot(gaps[:, None], gaps).clip(0.346 * step)
        table = 0.25j * (_WAVE * step) ** 2 * _CONTRAST * hankel1(0, _WAVE * r)
        bins = fft.fft2(table.astype(np.complex64))

        def apply(v: Any) -> Any:
            return (
                v - fft.ifft2(bins * fft.fft2(v.reshape(n, n) * is_inside, r.shape))[:n, :n].ravel()
            )

        matrix = LinearOperator((n * n, n * n), apply, dtype=np.complex64)
        return torch.from_numpy(gmres(matrix, f.flatten().cpu().numpy(), restart=100)[0])

    def ours() -> Tensor:
        return fh.solve(kernel, f, grid, singular=True).value

    others = [_peer("FFT and SciPy's GMRES", scipy, compared=False)]
    return Case(ours, forward_only, others, precisions=[FLOAT32])


def convolutions(options: Options) -> Cases:
    """Formulas of x - y on grids, forward"""
    n, length, side = options.sized(
        quick=(12, 99, 12), cpu=(1024, 10**5, 114), gpu=(4096, 10**6, 512)
    )
    yield f"{n} x {n} nodes", partial(_convolution, (n, n), options)
    yield f"causal, {length} nodes", partial(_convolution, (length,), options)
    yield f"scattering by a disc, {side**2} unknowns", partial(_scattering, side, options)


GROUPS = {"processes": processes, "convolutions": convolutions}

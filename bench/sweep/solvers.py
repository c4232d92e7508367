"""Equations, spectra, determinants and Gaussian processes. The alternatives build a matrix."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

import fredholm as fh

from ..case import Case, Forward
from .rows import Draw, Rows, versus

rows = Rows()
_DENSE, _LENGTH, _NOISE = (60, 1500), 0.2, 0.3


def _kernel() -> fh.kernels.Kernel:
    return fh.kernels.Matern(_LENGTH, 0.5)


def _matrix(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist").div_(-_LENGTH).exp_()


def _iterated(g: str, f: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    matrix, u, limit = _matrix(x, x).mul_(weights).T, f, 1e-5 * f.norm()
    while True:
        u, last = f + (u.tanh() if g == "nonlinear" else u) @ matrix, u
        if (u - last).norm() < limit:
            return u


@rows.add("solve, {} on points", _DENSE, each=("linear", "nonlinear"))
def _solve(kind: str, d: Draw) -> Case:
    f = d.function(mesh := d.cloud(), 1)
    kernel = _kernel() if kind == "linear" else fh.kernels.Hammerstein(_kernel(), torch.tanh)
    other = partial(_iterated, kind, f, mesh.points, mesh.weights)
    return versus(lambda: fh.solve(kernel, f, mesh).value, "Picard's iteration", other)


@rows.add("IntegralEquation on {}", _DENSE, each=("midpoint", "sphere"))
def _equation(kind: str, d: Draw) -> Case:
    f = d.function(domain := d.domain(kind), 1)
    layer = fh.nn.IntegralEquation(fh.kernels.Hammerstein(_kernel(), torch.tanh))
    x, weights = d.here(domain.points), d.here(domain.weights).flatten()
    return versus(
        partial(layer, f, domain),
        "Picard's iteration",
        lambda: _iterated("nonlinear", f.flatten(2), x, weights).view(f.shape),
    )


@rows.add("solve, a Volterra equation", (100, 8000), peer="numpy")
def _volterra(d: Draw) -> Case:
    f, n = d.function(grid := fh.Grid(d.nodes, rule="left"), 1), d.nodes
    kernel = fh.kernels.Linear(lambda x, y: torch.exp(-x * y))
    t, given = grid.points[:, 0].float().numpy(), f[0].T.numpy()

    def other() -> Tensor:
        u = given.copy()
        for i in range(1, n):
            u[i] += np.exp(-t[i] * t[:i]) @ u[:i] / n
        return torch.from_numpy(u).T[None]

    return versus(
        lambda: fh.solve(kernel, f, grid, causal="strict").value, "marching in numpy", other
    )


@rows.add("eigen, that many values", _DENSE, channels=(4, 32), peer="scipy")
def _eigen(d: Draw) -> Case:
    from scipy.sparse.linalg import eigsh

    roots = (mesh := d.cloud()).weights.sqrt()

    def other() -> Tensor:
        matrix = _matrix(mesh.points, mesh.points).mul_(roots).mul_(roots[:, None])
        return torch.from_numpy(eigsh(matrix.numpy(), d.channels, tol=1e-5)[0]).flip(0)

    return versus(lambda: fh.eigen(_kernel(), mesh, d.channels)[0], "SciPy's eigsh", other)


@rows.add("tikhonov", _DENSE)
def _tikhonov(d: Draw) -> Case:
    data, ridge = d.function(mesh := d.cloud(), 1), 1e-3
    roots = mesh.weights.sqrt()

    def other() -> Tensor:
        matrix = _matrix(mesh.points, mesh.points).mul_(roots).mul_(roots[:, None])
        (normal := matrix @ matrix).diagonal().add_(ridge)
        return (
            torch.cholesky_solve(matrix @ (data[0] * roots).T, torch.linalg.cholesky(normal)).T[
                None
            ]
            / roots
        )

    return versus(
        lambda: fh.tikhonov(_kernel(), data, mesh, ridge=ridge).value, "Cholesky", other, same=False
    )


@rows.add("logdet", _DENSE, channels=(1,))
def _logdet(d: Draw) -> Case:
    mesh = d.cloud()

    def other() -> Tensor:
        (matrix := _matrix(mesh.points, mesh.points).mul_(-mesh.weights)).diagonal().add_(1)
        out: Tensor = torch.linalg.slogdet(matrix)[1]
        return out

    return versus(partial(fh.logdet, _kernel(), mesh), "slogdet", other, same=False)


@rows.add("certify a linear kernel", (60, 600), channels=(1,))
def _certify(d: Draw) -> Case:
    layer, roots = fh.nn.KernelIntegral(_kernel(), 1), (mesh := d.cloud()).weights.double().sqrt()

    def other() -> Tensor:
        x = mesh.points.double()
        out: Tensor = torch.linalg.svdvals(_matrix(x, x) * roots * roots[:, None])[0]
        return out

    return versus(lambda: torch.tensor(fh.certify(layer, mesh).upper), "svdvals", other, same=False)


def _factor(x: Tensor, noise: float) -> Tensor:
    (matrix := _matrix(x, x)).diagonal().add_(noise**2)
    factor: Tensor = torch.linalg.cholesky(matrix)
    return factor


@rows.add(
    "GaussianProcess, its {}", _DENSE, covers="Posterior", each=("log_prob", "posterior", "sample")
)
def _process(method: str, d: Draw) -> Case:
    mesh, query, process = (
        d.cloud(),
        d.cloud(),
        fh.nn.GaussianProcess(_kernel(), _NOISE).to(d.device),
    )
    u, x = d.randn(d.channels, 1, d.nodes), mesh.points
    whitened = partial(torch.linalg.solve_triangular, upper=False)

    def log_prob() -> Tensor:
        factor = _factor(x, _NOISE)
        out: Tensor = (
            whitened(factor, u[:, 0].T).square().sum(0) / 2 + factor.diagonal().log().sum()
        )
        return out

    def moments() -> Tensor:
        factor = _factor(x, _NOISE)
        across = whitened(factor, _matrix(x, query.points))
        return torch.cat([whitened(factor, u[:, 0].T).T @ across, 1 - across.square().sum(0, True)])

    def our_moments() -> Tensor:
        posterior = process.posterior(u, mesh)
        return torch.cat([posterior.mean(query), posterior.variance(query)[:1]])[:, 0]

    forms: dict[str, tuple[Forward, Forward]] = {
        "log_prob": (partial(process.log_prob, u, mesh), log_prob),
        "posterior": (our_moments, moments),
        "sample": (partial(process.sample, d.channels, mesh), lambda: u @ _factor(x, 1e-2).T),
    }
    ours, other = forms[method]
    return versus(ours, "Cholesky", other, same=method == "posterior")

"""The cases for integral equations.

A residual of 1e-5 is beyond TF32 and bfloat16, so they run in float32 alone.
"""

import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fredholm as fh

from .case import Baseline, Case, Cases, Forward, Loop, Mode, Options, Source, as_written
from .integral import chunked_gaussian, gaussian_factors, gaussian_rows
from .precision import FLOAT32

_TOL = 1e-5
_WIDTH = 0.1
_MANY = 50_000
_METHODS = ("df-sane", "anderson", "broyden1", "krylov")  # SciPy's fastest here


def _scipy(method: str, matrix: Tensor, f: Tensor, sizes: Tensor) -> Forward:
    """Stops at our residual, and gets a stored float32 matrix and the norms for free."""
    from scipy.optimize import root

    warnings.filterwarnings("ignore", module="scipy")
    k, rows = matrix.numpy(), f[:, 0].numpy()

    def residual(u: Any, row: Any) -> Any:
        return u - row - k @ np.tanh(u, dtype=np.float32)

    def settings(size: float) -> dict[str, Any]:
        if method == "df-sane":
            return {"fatol": _TOL * size, "ftol": 0, "sigma_0": 1}
        # A difference step that suits float32, or a Picard step first.
        first = {"rdiff": 1e-3} if method == "krylov" else {"alpha": -1}
        return {"fatol": _TOL * size, "tol_norm": np.linalg.norm, "jac_options": first}

    def work() -> list[Tensor]:
        found = [
            root(residual, row, (row,), method, options=settings(size)).x
            for row, size in zip(rows, sizes.tolist(), strict=True)
        ]
        return [torch.from_numpy(np.stack(found))[:, None].float()]

    return work


def stored_gaussian(gain: float, grid: fh.Grid, like: Tensor) -> Tensor:
    x = grid.points.to(like)
    matrix = gain * torch.exp(-(((x - x.T) / _WIDTH) ** 2) / 2) / len(x)
    return matrix.where(matrix.abs() >= 1e-20, 0)  # subnormal products would slow the baselines


def picard(
    matrix: Tensor, g: Callable[[Tensor], Tensor], f: Tensor, sizes: Tensor, damping: float
) -> Baseline:
    """Solves u = f + matrix g(u), until each residual is at most 1e-5 of its `sizes`."""

    def step(u: Tensor) -> tuple[Tensor, Tensor]:
        residual = f + g(u) @ matrix.T - u
        return u.add(residual, alpha=damping), (residual.norm(dim=(1, 2)) <= _TOL * sizes).all()

    def drive(body: Forward) -> list[Tensor]:
        u = f
        for _ in range(1000):
            following, is_solved = body(u)
            if is_solved:
                break
            u = following
        return [u]

    return Baseline("batched torch, Picard", Loop(drive, step))


def _batch(gain: float, grid: fh.Grid, batch: int, options: Options) -> Case:
    f = fh.synthesize(torch.randn(batch, 1, 8, device=options.device) / 2, fh.bases.Cosine(8), grid)
    g: Callable[[Tensor], Tensor] = torch.tanh if gain == 1 else lambda u: gain * u.tanh()
    kernel = fh.kernels.Hammerstein(fh.kernels.Gaussian(_WIDTH), g)

    def ours() -> list[Tensor]:
        return [fh.solve(kernel, f, grid, tol=_TOL).value]

    matrix = stored_gaussian(gain, grid, f)
    sizes = f.norm(dim=(1, 2)).maximum(ours()[0].norm(dim=(1, 2)))
    reach = float(torch.linalg.matrix_norm(matrix, 2))
    damping = 1 if gain > 0 else 2 / (2 + reach)  # the best for this spectrum
    others = [picard(matrix, torch.tanh, f, sizes, damping)]
    if find_spec("scipy") and options.on_cpu:
        others += [
            Baseline(
                f"SciPy {m}", _scipy(m, matrix, f, sizes), source=Source.PEER, modes=Mode.EAGER
            )
            for m in _METHODS
        ]
    return Case(ours, as_written, others, note=f", |K| = {reach:.2g}", precisions=[FLOAT32])


def _conjugate_gradients(matrix: Tensor, f: Tensor) -> Tensor:
    """Solves u = f + matrix u, for a symmetric contraction."""
    u, residual, direction = torch.zeros_like(f), f, f
    square = f @ f
    enough = _TOL**2 * square
    while square > enough:
        image = direction - matrix @ direction
        size = square / (direction @ image)
        u, residual = u + size * direction, residual - size * image
        before, square = square, residual @ residual
        direction = residual + square / before * direction
    return u


def _scattered(count: int, options: Options) -> Case:
    points = torch.rand(count, 2, device=options.device, requires_grad=True)
    lengthscale = points.new_tensor(_WIDTH).requires_grad_()
    f = torch.rand(1, 1, count, device=options.device, requires_grad=True)
    weight = 10 / count

    def ours() -> tuple[Tensor, ...]:
        mesh = fh.Points(points, points.new_full((count,), weight))
        u = fh.solve(fh.kernels.Gaussian(lengthscale), f, mesh).value
        return torch.autograd.grad(u.square().mean(), (f, lengthscale, points))

    def plain(body: Forward) -> tuple[Tensor, ...]:
        with torch.no_grad():
            left, right = gaussian_factors(points, points, lengthscale)
            # Subnormal products would slow it.
            matrix = (left @ right).clamp_(min=-40).exp_().mul_(weight)
            u = _conjugate_gradients(matrix, f[0, 0])
            adjoint = _conjugate_gradients(matrix, 2 / count * u)
            del matrix
        image = chunked_gaussian(body, points, points, lengthscale, weight * u[:, None])
        return adjoint.view_as(f), *torch.autograd.grad(image[:, 0], (lengthscale, points), adjoint)

    # The larger matrix takes 10 GB, so on a CPU that size is there for our memory alone.
    fits = count < _MANY or not options.on_cpu
    others = [Baseline("stored matrix, CG", Loop(plain, gaussian_rows))] if fits else []
    return Case(ours, as_written, others, precisions=[FLOAT32])


def equations(options: Options) -> Cases:
    """Hammerstein equations with a Gaussian kernel and tanh, to a residual of 1e-5"""
    batch, points = options.sized(quick=(4, 32), cpu=(64, 512), gpu=(4096, 2048))
    grid = fh.Grid(points, rule="midpoint")
    for gain in (1, 3.5, -20):
        yield f"{batch} on {points} nodes", partial(_batch, gain, grid, batch, options)
    for count in [300] if options.quick else [8192, _MANY]:
        yield f"linear, {count} points in 2-D, with gradients", partial(_scattered, count, options)


GROUPS = {"equations": equations}

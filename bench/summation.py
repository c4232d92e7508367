"""The cases for kernel integrals to a tolerance.

Each of our calls starts without a tree or a table, unless its name says that the mesh is fixed.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

import fredholm as fh

from .case import (
    Baseline,
    Case,
    Cases,
    Mode,
    Options,
    Source,
    as_written,
    forward_only,
    our_other_call,
)
from .precision import FLOAT32

_CHECKED = 1000  # queries, on which errors are measured
_SHARE = 100  # the direct sum is timed on one query in so many

Draw = Callable[[int], Tensor]
KernelOf = Callable[[Tensor], fh.kernels.Kernel]  # from a lengthscale


def _cube(count: int) -> Tensor:
    return torch.rand(count, 3, dtype=torch.float64)


def _sphere(count: int) -> Tensor:
    return torch.nn.functional.normalize(torch.randn(count, 3, dtype=torch.float64))


def _mesh(points: Tensor) -> fh.Points:
    return fh.Points(points, torch.ones_like(points[:, 0]))


def _afresh(kernel: fh.kernels.Kernel, u: Tensor, mesh: fh.Points, tol: float | None) -> Tensor:
    fh.clear_caches()
    return fh.kernel_integral(kernel, u, mesh, tol=tol)


def _by_fmm3d(points: Tensor, u: Tensor, eps: float) -> Tensor:
    import fmm3dpy

    x, charges = points.T.double().cpu().numpy(), u[0].double().cpu().numpy()
    given = charges if len(charges) > 1 else charges[0]
    found = fmm3dpy.lfmm3d(eps=eps, sources=x, charges=given, pg=1, nd=len(charges))
    return torch.from_numpy(found.pot).reshape(u.shape).to(u.device)


def _error(out: Tensor, points: Tensor, u: Tensor) -> float:
    mesh, query = _mesh(points.double()), _mesh(points[:_CHECKED].double())
    exact = fh.kernel_integral(fh.kernels.Laplace(), u.double(), mesh, query=query)
    return float((out[..., :_CHECKED] - exact).norm() / exact.norm())


def _laplace(draw: Draw, count: int, channels: int, error: float, options: Options) -> Case:
    """The peer gets its loosest setting with that error. Ours then errs no more than it does."""
    dtype = torch.float32 if error >= 1e-4 else torch.float64
    points = draw(count).to(options.device, dtype)
    u, mesh = torch.randn(1, channels, count).to(points), _mesh(points)
    ours, others, note = partial(_afresh, fh.kernels.Laplace(), u, mesh), [], ""
    if find_spec("fmm3dpy") and options.on_cpu:
        few, some = points[:30_000], u[:, :1, :30_000]
        settings = (10.0**-digits for digits in range(2, 13))
        eps = next(e for e in settings if _error(_by_fmm3d(few, some, e), few, some) <= error)
        peer = partial(_by_fmm3d, points, u, eps)
        error = _error(peer(), points, u)
        others = [Baseline("fmm3dpy", peer, source=Source.PEER, modes=Mode.EAGER)]
        note = f" vs {error:.0e}"
    tol = max(4 * error, 1e-12)
    while (own := _error(ours(tol), points, u)) > error and tol > 1e-12:
        tol /= 2
    note = f", error {own:.0e}{note}"
    return Case(
        partial(ours, tol), forward_only, others, note=note, precisions=[FLOAT32], threads=1
    )


def _with_backward(kernel_of: KernelOf, length: float, count: int, options: Options) -> Case:
    points = _cube(count).to(options.device, torch.float32)
    mesh, query = _mesh(points), _mesh(points[: max(1, count // _SHARE)])
    u, grad = torch.randn(2, 1, 1, count, device=options.device)
    inputs = (u.requires_grad_(), points.new_tensor(length).requires_grad_())

    def ours() -> tuple[Tensor, ...]:
        return torch.autograd.grad(_afresh(kernel_of(inputs[1]), u, mesh, 1e-3), inputs, grad)

    def direct() -> tuple[Tensor, ...]:
        out = fh.kernel_integral(kernel_of(inputs[1]), u, mesh, query=query)
        return torch.autograd.grad(out, inputs, grad[..., : out.shape[2]])

    others = [our_other_call(f"exact, on 1 query in {_SHARE}", direct)]
    return Case(ours, as_written, others, precisions=[FLOAT32])


def _on_cube(
    kernel: fh.kernels.Kernel, count: int, options: Options
) -> tuple[fh.kernels.Kernel, Tensor, fh.Points]:
    points = _cube(count).to(options.device, torch.float32)
    return kernel, torch.randn(1, 1, count).to(points), _mesh(points)


def _growth(kernel: fh.kernels.Kernel, count: int, options: Options) -> Case:
    ours, tenth = (
        partial(_afresh, *_on_cube(kernel, n, options), 1e-3) for n in (count, count // 10)
    )
    others = [our_other_call("ours on a tenth of the points", tenth)]
    return Case(ours, forward_only, others, precisions=[FLOAT32])


def _fixed(kernel: fh.kernels.Kernel, count: int, options: Options) -> Case:
    given = _on_cube(kernel, count, options)
    return Case(
        partial(fh.kernel_integral, *given, tol=1e-4), forward_only, [], precisions=[FLOAT32]
    )


def _against_exact(kernel: fh.kernels.Kernel, count: int, options: Options) -> Case:
    given = _on_cube(kernel, count, options)
    ours = partial(_afresh, *given, 1e-4)
    others = [our_other_call("ours without tol", partial(_afresh, *given, tol=None))]
    return Case(ours, forward_only, others, precisions=[FLOAT32], least_seconds=0.05)


def _matern(lengthscale: Tensor | float) -> fh.kernels.Kernel:
    return fh.kernels.Matern(lengthscale, 1.5)


def multipole(options: Options) -> Cases:
    """Laplace's kernel in 3-D on one thread, at equal measured error"""
    many, some = options.sized(quick=(600, 300), cpu=(10**6, 10**5), gpu=(10**6, 10**5))
    for name, draw, count, channels, error in (
        (f"{many} in a cube", _cube, many, 1, 1e-4),
        (f"{many} on a sphere", _sphere, many, 1, 1e-4),
        (f"{some} x 32 channels", _cube, some, 32, 1e-4),
        (f"{many} in float64", _cube, many, 1, 1e-6),
    ):
        yield name, partial(_laplace, draw, count, channels, error, options)


def summation(options: Options) -> Cases:
    """Sums to a tolerance on random points in a cube"""
    many = options.sized(quick=600, cpu=10**6, gpu=10**6)
    for name, kernel_of, length in (
        ("Matern", _matern, 0.1),
        ("Gaussian", fh.kernels.Gaussian, 0.01),
    ):
        case = partial(_with_backward, kernel_of, length, many, options)
        yield f"{name}({length}), {many} points, with backward", case
    for name, kernel in (("Laplace", fh.kernels.Laplace()), ("Matern(0.1)", _matern(0.1))):
        yield f"{name}, {many} points", partial(_growth, kernel, many, options)
        yield f"{name}, {many} points of a fixed mesh", partial(_fixed, kernel, many, options)
        sizes = [300, 3000, 30_000, 50_000, 70_000, 100_000]
        for count in options.sized(quick=[300], cpu=sizes, gpu=[*sizes, 300_000, 600_000]):
            yield (
                f"{name}, {count} points, tol=1e-4",
                partial(_against_exact, kernel, count, options),
            )


GROUPS = {"multipole": multipole, "summation": summation}

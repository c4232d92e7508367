"""The cases for inverses.

An inverse promises a residual that is beyond TF32 and bfloat16, so they run in float32 alone.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fredholm as fh

from . import equations, plain_inverses, reaction
from .case import Baseline, Case, Cases, Mode, Options, Source, as_written, forward_only
from .precision import FLOAT32

_TOL = 1e-5

# Another way through fredholm, as its users call it.
_own = partial(Baseline, source=Source.FREDHOLM, modes=Mode.EAGER)


def _closed_form(build: Callable[[], Any], batch: int, domain: fh.Domain, options: Options) -> Case:
    layer = build().to(options.device).requires_grad_(False)
    u = torch.randn(batch, layer.in_channels, *domain.shape, device=options.device)
    v = layer(u, domain)

    def forward() -> Tensor:
        layer(u, domain)
        return u

    others = [
        _own("its forward pass", forward),
        Baseline("torch.matmul", partial(plain_inverses.inverse(layer, domain, v), v)),
    ]
    return Case(partial(layer.inverse, v, domain), forward_only, others, precisions=[FLOAT32])


def _closed_forms(options: Options) -> Cases:
    batch, width, n, modes = options.sized(
        quick=(2, 4, 16, 4), cpu=(16, 32, 64, 16), gpu=(256, 32, 64, 16)
    )
    grid, layer = fh.Grid((n, n), rule="left"), partial(fh.nn.BijectiveFiniteRank, width)
    convolution = partial(layer, fh.bases.Fourier((modes, modes)))
    low_rank = partial(convolution, "low_rank", activation="smooth_leaky_relu")

    def scattered() -> Case:
        mesh = fh.Points.from_samples(torch.rand(n * n, 2, device=options.device), bounds=(0, 1))
        diagonal = partial(layer, fh.bases.Cosine((modes // 2,) * 2))
        return _closed_form(diagonal, batch, mesh, options)

    for name, build in (
        (f"{width} channels, {n}², convolution", convolution),
        ("the same, low rank and smooth", low_rank),
    ):
        yield name, partial(_closed_form, build, batch, grid, options)
    yield f"{n * n} scattered points, diagonal", scattered


def _descent(model: nn.Module, v: Tensor, step: float, momentum: float) -> float:
    """The steps that it takes to a residual of 1e-5, though ours is smaller."""
    u, move = v, torch.zeros_like(v)
    for count in range(2000):
        u = u.detach().requires_grad_()
        residual = model(u) - v
        if (residual.norm(dim=2) <= _TOL * v.norm(dim=2)).all():
            return count
        move = momentum * move - step * torch.autograd.grad(residual, u, residual)[0]
        u = u + move
    return math.inf


def _example(batch: int, points: int, options: Options) -> Case:
    grid, steps = fh.Grid(points, rule="left"), 5 if options.quick else 1000
    states = reaction.initial_states(1024, grid)
    u, v = (reaction.standardised(t).to(options.device) for t in (states, reaction.evolve(states)))
    model = reaction.bijective_model().to(options.device)
    reaction.train(model, u, v, steps, 0.2)
    u, v = u[:batch], model(u[:batch])
    # Descent gets the step and the momentum that are best for the true spectrum for free.
    slopes = torch.func.vmap(torch.func.jacrev(lambda one: model(one[None])))(torch.cat([u, v]))
    values = torch.linalg.svdvals(slopes.view(-1, points, points))
    low, high = float(values.min()), 1.02 * float(values.max())
    momentum = ((high - low) / (high + low)) ** 2
    sizes = [share * 4 / (low + high) ** 2 for share in (1, 0.8, 0.6)]
    count, step = min((_descent(model, v, size, momentum), size) for size in sizes)
    if count == math.inf:
        raise ArithmeticError("gradient descent did not reach the residual.")

    def descent() -> list[Tensor]:
        _descent(model, v, step, momentum)
        return []

    layers = [part for part in model.modules() if isinstance(part, fh.nn.BijectiveFiniteRank)]
    pulls = [plain_inverses.inverse(layer, grid, v) for layer in reversed(layers)]

    def plain() -> Tensor:
        x = v
        for pull in pulls:
            x = pull(x)
        return x

    others = [
        _own(f"descent, {count} steps", descent, use=as_written),
        Baseline("torch.matmul", plain),
    ]
    return Case(partial(model.inverse, v), forward_only, others, precisions=[FLOAT32])


class _Hammerstein:
    """K with a sign, and the same as a stored matrix of a pointwise function."""

    steepest = 1.0  # of that function's slopes

    def kernel(self, sign: float) -> fh.kernels.Kernel:
        return fh.kernels.Hammerstein(fh.kernels.Gaussian(0.1), lambda u: 20 * sign * u.tanh())

    def matrix(self, grid: fh.Grid, like: Tensor) -> Tensor:
        return equations.stored_gaussian(20, grid, like)

    def pointwise(self, u: Tensor) -> Tensor:
        return u.tanh()


class _Ridge:
    steepest = 1.1

    def kernel(self, sign: float) -> fh.kernels.Kernel:
        return fh.kernels.Ridge(lambda x, y: 20 * sign / (1 + (10 * (x - y)) ** 2), 1.0, 1.0)

    def matrix(self, grid: fh.Grid, like: Tensor) -> Tensor:
        x = grid.points.to(like)
        return 20 / (1 + (10 * (x - x.T)) ** 2) / len(x)

    def pointwise(self, u: Tensor) -> Tensor:
        return (u + 1).sigmoid() * u


def _atlas(problem: _Hammerstein | _Ridge, batch: int, points: int, options: Options) -> Case:
    """F(u) = u + K(u)."""
    grid, basis = fh.Grid(points, rule="midpoint"), fh.bases.Cosine(8)
    waves = torch.randn(1024 + batch, 1, 8) / (2 + 2 * torch.arange(8))
    samples, u = fh.synthesize(waves.to(options.device), basis, grid).split([1024, batch])
    integral = fh.nn.KernelIntegral(problem.kernel(1), 1)
    layer = fh.nn.OperatorLayer(integral, activation="identity", bias=False).to(options.device)
    layer.requires_grad_(False).get_parameter("weight").fill_(1)
    atlas = fh.nn.InverseAtlas.from_data(layer, samples, grid, 32, tol=_TOL)
    v, negated = layer(u, grid), problem.kernel(-1)

    def solved(method: str) -> list[Tensor]:
        return [fh.solve(negated, v, grid, method=method, tol=_TOL).value]

    matrix = problem.matrix(grid, v)
    damping = 2 / (2 + problem.steepest * float(torch.linalg.matrix_norm(matrix, 2)))
    others = [
        _own("cold Newton", partial(solved, "newton")),
        _own("fh.solve", partial(solved, "auto")),
        equations.picard(-matrix, problem.pointwise, v, v.norm(dim=(1, 2)), damping),
    ]
    return Case(lambda: [atlas.inverse(v, grid)], as_written, others, precisions=[FLOAT32])


def inversion(options: Options) -> Cases:
    """Inverses, without gradients"""
    yield from _closed_forms(options)
    batch, points = (2, 32) if options.quick else (64, 128)
    yield (
        f"the example's model, {batch} on {points} nodes",
        partial(_example, batch, points, options),
    )
    for name, problem, sizes in (
        ("Hammerstein", _Hammerstein(), (256, 512)),
        ("Ridge", _Ridge(), (64, 128)),
    ):
        batch, points = (4, 16) if options.quick else sizes
        yield (
            f"atlas, {name}, {batch} on {points} nodes",
            partial(_atlas, problem, batch, points, options),
        )


GROUPS = {"inversion": inversion}

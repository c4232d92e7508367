"""The cases for the time that a call takes on the host, which bounds every eager run on a GPU."""

import dataclasses
from functools import partial

import torch
from torch import Tensor

import fredholm as fh

from .case import Baseline, Case, Cases, Mode, Options, both_ways, forward_only
from .precision import FLOAT32
from .spectral import FiniteRankProblem, Shape, operator_case

_TINY = Shape(1, 4, (16, 16), (4, 4))


def _steady(case: Case) -> Case:
    return dataclasses.replace(case, traffic=0, threads=1, least_seconds=0.1)


def _integral(options: Options, form: str, *, is_trained: bool) -> Case:
    x, weights = (torch.rand(shape, device=options.device) for shape in ((60, 2), (60,)))
    u = torch.randn(4, 3, 60, device=options.device, requires_grad=True)
    trained = [torch.tensor(0.3, device=options.device, requires_grad=True)] * is_trained
    length, mesh = next(iter(trained), 0.3), fh.Points(x, weights)

    def bump(x: Tensor, y: Tensor) -> Tensor:
        return torch.exp(-(x - y).square().sum(-1) / (2 * length**2))

    kernel = fh.kernels.Gaussian(length) if form == "Gaussian" else fh.kernels.Linear(bump)
    ours = partial(fh.kernel_integral, kernel, u, mesh)
    if form == "a bound formula":
        ours = partial(fh.IntegralOperator(kernel, mesh), u)
    dense = Baseline("dense torch", lambda: (u * weights) @ bump(x[:, None], x).T, modes=Mode.EAGER)
    use = both_ways([u, *trained], torch.rand_like(u))
    return _steady(Case(ours, use, [dense], precisions=[FLOAT32]))


def _equation(options: Options) -> Case:
    grid, f = fh.Grid(48, rule="gauss"), torch.randn(1, 1, 48, device=options.device)
    x, weights, eye = (t.to(f) for t in (grid.points, grid.weights, torch.eye(48)))

    def bump(x: Tensor, y: Tensor) -> Tensor:
        return torch.exp(-5 * (x - y).square().sum(-1)) / 2

    def dense() -> Tensor:
        return torch.linalg.solve(eye - bump(x[:, None], x) * weights, f[0].T).T[None]

    kernel, baseline = (
        fh.kernels.Linear(bump),
        Baseline("dense torch", dense, modes=Mode.EAGER),
    )
    case = Case(
        lambda: fh.solve(kernel, f, grid).value, forward_only, [baseline], precisions=[FLOAT32]
    )
    return _steady(case)


def host(options: Options) -> Cases:
    """Tiny tensors on one thread, forward and backward"""

    def finite_rank() -> Case:
        problem = FiniteRankProblem(_TINY, options)
        return _steady(problem.case([problem.matmul(), *problem.spectral_convs()]))

    def neural_operator() -> Case:
        u = torch.randn(_TINY.batch, 1, *_TINY.grid, device=options.device, requires_grad=True)
        grad = torch.rand_like(u)  # of one sign, or the few biases would get sums that cancel
        return _steady(
            operator_case(_TINY, u, lambda m: both_ways([u, *m.parameters()], grad), options)
        )

    yield f"FiniteRank, {_TINY}", finite_rank
    yield f"NeuralOperator, {_TINY}", neural_operator
    for form in ("a bound formula", "a formula", "Gaussian"):
        for is_trained in (False, True):
            name = f"{form} on 60 points{', trained' * is_trained}"
            yield name, partial(_integral, options, form, is_trained=is_trained)
    yield "a linear solve on 48 nodes", partial(_equation, options)


GROUPS = {"host": host}

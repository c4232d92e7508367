"""Small linear equations, which take one step unless they are hard."""

import pytest
import torch
from torch import nn

import fredholm as fh
from fredholm import kernels
from fredholm.solvers import entry
from oracles import assert_close, random_points

pytestmark = pytest.mark.dense

GRID = fh.Grid(24, rule="gauss")


def test_values_and_gradients_are_those_of_the_iteration(dtype, monkeypatch):
    scale, mesh = nn.Parameter(torch.tensor(0.8, dtype=dtype)), random_points(30, 2, dtype=dtype)
    kernel = kernels.Linear(lambda x, y: scale * torch.sin(3 * x - y).sum(-1))
    f, query = torch.randn(3, 2, 30, dtype=dtype, requires_grad=True), random_points(5, 2)
    inputs, found = [f, scale, mesh.points.requires_grad_(), mesh.weights.requires_grad_()], []
    for method in ("gmres", "auto"):
        solution = fh.solve(kernel, f, mesh, method=method)
        monkeypatch.setattr(entry, "_iterated", None)
        loss = solution.value.sin().sum() + solution.at(query, f[..., :5]).sum()
        found.append([solution.value, *torch.autograd.grad(loss, inputs)])
    assert solution.steps.tolist() == [1] * 3 and solution.converged.all()
    assert 0 < solution.residual.max() < 100 * torch.finfo(dtype).eps
    for one, other in zip(*found, strict=True):
        assert_close(one, other, 1e-4 if dtype == torch.float32 else 1e-10)


def test_an_ill_conditioned_equation_is_still_solved_finely():
    kernel, f = kernels.Linear(lambda x, y: 1 - 2.0**-16), torch.ones(1, 1, 24)
    assert_close(fh.solve(kernel, f, GRID).value, 2.0**16 * f, 1e-3)


def test_failures_keep_their_diagnosis():
    f = torch.ones(2, 1, 24, dtype=torch.float64)
    with pytest.raises(fh.ConvergenceError, match="singular"):
        fh.solve(kernels.Linear(lambda x, y: 1), f, GRID)
    with pytest.raises(ValueError, match="random"):
        fh.solve(kernels.Linear(lambda x, y: torch.rand_like(x - y) / 2), f, GRID)
    f[1, 0, 3] = torch.nan
    solution = fh.solve(kernels.Gaussian(0.1), f, GRID, throw=False)
    assert solution.converged.tolist() == [True, False]


def test_an_overflowed_gradient_marks_its_whole_sample():
    f, grad = torch.ones(2, 1, 24, requires_grad=True), torch.ones(2, 1, 24)
    grad[1, 0, 3] = torch.inf
    fh.solve(kernels.Gaussian(0.1), f, GRID).value.backward(grad)
    assert f.grad[0].isfinite().all() and f.grad[1].isnan().all()


def test_a_negative_multiple_and_a_sample_of_zeros_need_no_iteration(monkeypatch):
    monkeypatch.setattr(entry, "_iterated", None)
    kernel, f = -0.5 * kernels.Gaussian(0.2), torch.randn(2, 1, 24) * torch.arange(2).view(2, 1, 1)
    u = fh.solve(kernel, f, GRID).value
    assert_close(u, f + fh.kernel_integral(kernel, u, GRID))

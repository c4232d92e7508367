"""A solution is right although the equation magnifies errors, and stays that of its equation."""

import math
from types import SimpleNamespace

import pytest
import torch

import fredholm as fh
from equations import constant
from fredholm.kernels import Gaussian, Hammerstein, Linear, Urysohn
from oracles import assert_close

GRID, SOME = fh.Grid(16, rule="gauss"), fh.Grid(4, rule="midpoint")
ONES = torch.ones(1, 1, 16)


@pytest.mark.parametrize(("n", "method"), [(64, "auto"), (600, "auto"), (600, "gmres")])
@pytest.mark.parametrize("gap", [1e-3, 1e-5])
def test_near_an_eigenvalue_values_and_gradients_are_right(n, method, gap):
    grid, one = fh.Grid(n, rule="midpoint"), torch.ones(1, 1)  # a product needs equal dtypes
    kernel = Linear(lambda x, y: (1 - gap) * (torch.ones_like(x - y) @ one))
    f = grid.points.T[None].float().requires_grad_()
    solution = fh.solve(kernel, f, grid, method=method)
    assert solution.value.dtype == solution.residual.dtype == torch.float32
    assert_close(solution.value, f + (1 - gap) / gap / 2, 1e-3)
    assert_close(solution.at(SOME), SOME.points.T[None] + (1 - gap) / gap / 2, 1e-3)
    assert_close(torch.autograd.grad(solution.value.sum(), f)[0], torch.ones_like(f) / gap, 1e-3)


def test_a_nonlinear_equation_near_an_eigenvalue():
    kernel, f = Urysohn(lambda x, y, u: (1 - 1e-4) * u + 1e-3 * u.tanh()), ONES
    assert_close(fh.solve(kernel, f, GRID).value, 1.001e4 * f, 1e-3)


@pytest.mark.parametrize("height", [1e4, 1e8])
def test_a_stiff_equation_is_solved_as_in_float64(height):
    x = torch.rand(300, 2)
    mesh, f = fh.Points(x, torch.ones(300)), height * (6 * x[:, 0]).sin()[None, None]
    kernel = Linear(lambda x, y: -height * torch.exp(-(x - y).square().sum(-1) / 0.02))
    matrix = torch.eye(300) - kernel(x.double()[:, None], x.double()[None])[..., 0]
    assert_close(fh.solve(kernel, f, mesh).value[0, 0], matrix.inverse() @ f[0, 0].double(), 1e-3)


def test_a_condition_beyond_float64_is_named_as_the_cause():
    x = torch.rand(300, 1, dtype=torch.float64)
    kernel, mesh = Linear(lambda x, y: -1e18 * torch.exp(-(x - y).square())), fh.Points(x, x[:, 0])
    with pytest.raises(fh.ConvergenceError, match="ill-conditioned"):
        fh.solve(kernel, x.T[None].sin(), mesh)


def test_an_eigenvalue_within_the_rounding_of_the_data_is_singular():
    line = fh.Points(torch.rand(30, 1), torch.full((30,), 1 / 30))
    with pytest.raises(fh.ConvergenceError, match="eigenvalue at 1"):
        fh.solve(constant(1.0), torch.ones(1, 1, 30), line)


def test_running_out_of_steps_ends_the_solve():
    kernel = Linear(lambda x, y: -100 * torch.exp(-8 * (x - y).norm(dim=-1)))
    mesh, f = fh.Points(torch.rand(20000, 2), torch.ones(20000)), torch.randn(1, 1, 20000)
    with fh.record_paths() as taken:
        solution = fh.solve(kernel, f, mesh, tol=1e-3, max_steps=7, throw=False)
    assert "out of steps" in solution.failure and solution.steps == 7
    assert sum(op == "kernel_integral" for op, _ in taken) <= 4


def test_at_keeps_the_variables_and_tensors_that_a_function_read():
    t = torch.zeros((), requires_grad=True)
    kernel, solutions = Linear(lambda x, y: c + t), []
    for c in (0.2, 0.5):  # noqa: B007
        solutions.append(fh.solve(kernel, ONES, GRID))
    with torch.no_grad():
        t += 0.25
    for solution, value in zip(solutions, (1.25, 2.0), strict=True):
        assert_close(solution.at(SOME), torch.full((1, 1, 4), value), 1e-5)


@pytest.mark.parametrize("wrap", [lambda k: k, lambda k: Hammerstein(k, torch.tanh)])
def test_at_and_backward_keep_the_parameters_and_the_points(wrap):
    lengthscale, points = torch.nn.Parameter(torch.tensor(0.2)), torch.rand(50, 1)
    mesh, f = fh.Points(points, torch.full((50,), 1 / 50)), torch.randn(1, 1, 50)
    solution = fh.solve(wrap(Gaussian(lengthscale)), f, mesh)
    fixed = fh.solve(wrap(Gaussian(0.2)), f.requires_grad_(), mesh).value.square().sum()
    values, (grad,) = solution.at(SOME), torch.autograd.grad(fixed, f, retain_graph=True)
    with torch.no_grad():
        lengthscale *= 2
        points *= 0.5
    assert_close(solution.at(SOME), values, 1e-6)
    assert_close(torch.autograd.grad(fixed, f)[0], grad, 1e-6)


def test_at_refuses_a_kernel_that_has_changed_out_of_its_reach():
    settings = SimpleNamespace(c=0.2)
    solution = fh.solve(Linear(lambda x, y: settings.c), ONES, GRID)
    settings.c = 0.21
    with pytest.raises(RuntimeError, match="has changed"):
        solution.at(SOME)


@pytest.mark.parametrize("n", [40, 300])
def test_a_coefficient_for_each_source_stays_with_its_point(n):
    t, weights, c = torch.rand(3, n, dtype=torch.float64)
    kernel, f = Linear(lambda x, y: -c * torch.exp(-(x - y).norm(dim=-1))), t[None, None]
    line = fh.Points(t[:, None], weights / n)
    u = fh.solve(kernel, f, line, causal=True).value
    assert_close(f + fh.kernel_integral(kernel, u, line, causal=True), u, 1e-10)
    assert_close(fh.logdet(kernel, line, u, causal=True)[0], (c * weights / n / 2).log1p().sum())


def test_logdet_takes_a_large_batch_in_pieces(monkeypatch):
    mesh = fh.Points(torch.rand(5, 12, 2), torch.full((12,), 0.1))
    kernel, u = Hammerstein(Gaussian(0.3), torch.tanh), torch.randn(5, 1, 12, requires_grad=True)
    found = []
    for most in (1 << 28, 300):
        monkeypatch.setattr("fredholm.solvers.determinant.MOST_DENSE", most)
        value = fh.logdet(kernel, mesh, u)
        found.append(torch.cat([value, torch.autograd.grad(value.sum(), u)[0].flatten()]))
    assert_close(*found, 1e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_logdet_past_its_limit_is_estimated_only_on_request(causal):
    line = fh.Points(torch.zeros(20000, 1), torch.full((20000,), 1e-5))
    with pytest.raises(ValueError, match="method='stochastic'"):
        fh.logdet(Gaussian(0.1), line, causal=causal)
    if not causal:
        found = fh.logdet(Gaussian(0.1), line, method="stochastic", probes=2)
        assert float(found) == pytest.approx(math.log(0.8), abs=1e-3)


@pytest.mark.parametrize("gap", [1e-4, 1e-6])
def test_logdet_near_an_eigenvalue(gap):
    c, u = torch.ones((), requires_grad=True), torch.zeros(1, 1, 600)
    found = fh.logdet(
        Linear(lambda x, y: torch.ones_like(x - y) * c - gap), fh.Grid(600, rule="left"), u
    )
    assert found.dtype == torch.float32 and found.item() == pytest.approx(math.log(gap), abs=1e-4)
    assert torch.autograd.grad(found, c)[0].item() == pytest.approx(-1 / gap, rel=1e-4)


def test_sums_that_prove_too_rough_become_finer_before_they_become_exact():
    kernel = Linear(lambda x, y: -100 * torch.exp(-8 * (x - y).norm(dim=-1)))
    f, mesh = torch.randn(1, 1, 20000), fh.Points(torch.rand(20000, 2), torch.ones(20000))
    with fh.record_paths() as taken:
        u = fh.solve(kernel, f, mesh, tol=1e-3).value.double()
    assert sum(op == "kernel_integral" for op, _ in taken) <= 4
    assert (f + fh.kernel_integral(kernel, u, mesh) - u).norm() < 1e-3 * f.norm()

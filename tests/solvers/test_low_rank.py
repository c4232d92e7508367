"""The solver on a smooth radial kernel that it has compressed."""

import math

import pytest
import torch

import fredholm as fh
from equations import planted
from fredholm.kernels import Cauchy, Gaussian, Hammerstein, Matern
from fredholm.ops.dispatch import backend
from fredholm.ops.integral.plans.low_rank import ENTRY_ERROR, low_rank_factor
from oracles import assert_close

LINE = fh.Grid(400, rule="midpoint")


def factor_of(kernel, points, like):
    return low_rank_factor(points, kernel._scale(points), kernel._profile, like)


def solved(*args, **options):
    with fh.record_paths() as taken:
        solution = fh.solve(*args, **options)
    return solution, {op for op, _ in taken}


def true_residual(kernel, u, f, domain):
    u, f = u.double(), f.double()
    left = planted(kernel, u, domain) - domain._masked(f)
    return fh.norm(left, domain) / fh.norm(f, domain).maximum(fh.norm(u, domain))


@pytest.mark.parametrize("instruction_set", backend.module.instruction_sets())
@pytest.mark.parametrize(
    ("kernel", "dimension"), [(Gaussian(0.1), 1), (Cauchy(0.7), 1), (Gaussian((1.5, 3.0)), 2)]
)
def test_the_factor_gives_every_entry(kernel, dimension, dtype, instruction_set, monkeypatch):
    monkeypatch.setattr(backend, "instruction_set", instruction_set)
    points = 1000 + torch.rand(601, dimension, dtype=torch.float64)
    points[7] = points[3]
    factor = factor_of(kernel, points, torch.empty(100, 1, dtype=dtype)).double()
    error = factor.T @ factor - kernel(points[:, None], points)[..., 0]
    assert error.abs().max() <= ENTRY_ERROR[dtype] + 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("kernel", [Gaussian(0.003), Matern(1.0, 0.5), Gaussian(1e-320)], ids=str)
def test_a_kernel_of_high_rank_has_no_factor(kernel):
    assert factor_of(kernel, LINE.points, torch.empty(8, 1)) is None


@pytest.mark.parametrize("method", ["auto", "picard", "anderson", "newton"])
def test_no_pair_is_visited_and_the_residual_is_true(method, dtype):
    weights = torch.rand(16, 400, dtype=dtype) / 200 * (torch.rand(16, 400) > 0.1)
    domain = fh.Points(torch.rand(400, 1, dtype=dtype), weights)
    kernel = Hammerstein(Gaussian(0.15), lambda u: -2 * u.tanh())
    f = torch.randn(16, 2, 400, dtype=dtype).where(weights[:, None] > 0, math.nan)
    solution, ops = solved(kernel, f, domain, method=method)
    assert "cholesky" in ops and "radial" not in ops
    difference = true_residual(kernel, solution.value, f, domain) - solution.residual
    assert difference.abs().max() < (1e-5 if dtype == torch.float32 else 1e-12) / 16


@pytest.mark.parametrize("instruction_set", backend.module.instruction_sets())
@pytest.mark.parametrize("g", [torch.tanh, torch.nn.GELU(), torch.nn.LeakyReLU(0.3)])
def test_an_activation_is_fused_into_the_step(g, dtype, instruction_set, monkeypatch):
    monkeypatch.setattr(backend, "instruction_set", instruction_set)
    kernel, line = Hammerstein(Gaussian(0.15), g), fh.Grid(403, rule="gauss")
    f = torch.randn(29, 1, 403, dtype=dtype)
    solution, ops = solved(kernel, f, line)
    assert "radial" not in ops
    assert true_residual(kernel, solution.value, f, line).max() < (
        2e-5 if dtype == torch.float32 else 2e-12
    )


def test_gradients_match_those_of_the_twin():
    lengthscale = torch.tensor(0.2, dtype=torch.float64, requires_grad=True)
    f = torch.randn(8, 1, 400, dtype=torch.float64, requires_grad=True)

    def gradients():
        u = fh.solve(Hammerstein(Gaussian(lengthscale), torch.tanh), f, LINE).value
        return torch.autograd.grad(u.sin().sum(), (f, lengthscale))

    with fh.force_path("reference"):
        expected = gradients()
    for pair in zip(gradients(), expected, strict=True):
        assert_close(*pair, 1e-9)


def test_a_strong_kernel_is_confirmed_on_all_pairs():
    kernel = Hammerstein(Gaussian(0.2), lambda u: -300 * u)
    f = torch.randn(8, 1, 400, dtype=torch.float64)
    solution, ops = solved(kernel, f, LINE, method="newton")
    assert {"cholesky", "radial"} <= ops and solution.steps.min() > 0
    assert true_residual(kernel, solution.value, f, LINE).max() < 1.1e-12


def test_a_tail_that_rounding_makes_negative_does_not_fail_a_sample():
    f = (LINE.points.T < 0.02).float().expand(32, 1, -1)
    kernel = Hammerstein(Gaussian(0.07), torch.sqrt)
    solution, ops = solved(kernel, f, LINE, method="picard")
    assert {"cholesky", "radial"} <= ops
    assert true_residual(kernel, solution.value, f, LINE).max() < 1.1e-5


def test_a_tolerance_near_rounding_is_not_compressed():
    f = torch.randn(8, 1, 400, dtype=torch.float64)
    assert "cholesky" not in solved(Hammerstein(Gaussian(0.2), torch.tanh), f, LINE, tol=1e-14)[1]

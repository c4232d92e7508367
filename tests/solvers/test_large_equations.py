"""Equations too large to store at once: fast sums, and the turn from GMRES to a factored matrix."""

import pytest
import torch

import fredholm as fh
from fredholm.kernels import Gaussian, Hammerstein, Laplace, Linear, Matern
from fredholm.solvers import operator
from summation_cases import F64, mesh_of, plans_in, relative


def true_residual(kernel, u, f, mesh):
    left = u - f - fh.kernel_integral(kernel, u, mesh)
    return (fh.norm(left, mesh) / fh.norm(f, mesh).maximum(fh.norm(u, mesh))).max()


@pytest.mark.parametrize(
    "kernel_of",
    [
        lambda p: Laplace("double"),
        lambda p: Hammerstein(Matern(p, 0.5), lambda u: -20 * u.tanh()),
        lambda p: Linear(lambda x, y: -5 * torch.exp(-(x - y).norm(dim=-1) / p)),
    ],
    ids=["laplace", "hammerstein", "formula"],
)
def test_a_fast_solution_has_its_residual_and_its_gradients(kernel_of):
    own, f = mesh_of("sphere", 600, 2), torch.randn(2, 1, 600, dtype=F64, requires_grad=True)
    length, weights = torch.tensor(0.2, dtype=F64, requires_grad=True), own.weights.requires_grad_()
    query = fh.Points(own.points[:300] / 2, own.weights[:300].detach())

    def results():
        mesh = fh.Points(own.points, weights, normals=own.normals)
        solution = fh.solve(kernel_of(length), f, mesh, method="newton", tol=1e-6)
        inside = solution.at(query, f[..., :300])
        gradients = torch.autograd.grad(inside.sin().sum(), (f, weights, length), allow_unused=True)
        return solution.value, inside, *[t for t in gradients if t is not None]

    with fh.force_path("multipole"), fh.record_paths() as taken:
        found = results()
    assert set(plans_in(taken)) <= {"multipole", "low_rank"} and len(plans_in(taken)) > 5
    assert true_residual(kernel_of(length), found[0], f, own) <= 1.25e-6
    for one, other in zip(found, results(), strict=True):
        assert relative(one, other) <= 2e-5


def test_a_large_equation_takes_a_fast_plan_by_itself():
    mesh, f = mesh_of("cube", 20_000, 2).to(torch.float32), torch.randn(1, 1, 20_000)
    with fh.record_paths() as taken:
        u = fh.solve(Matern(0.1, 1.5), f, mesh).value
    assert plans_in(taken) and "exact" not in plans_in(taken) and ("radial", "native") not in taken
    assert true_residual(Matern(0.1, 1.5), u, f, mesh) <= 1.25e-5


def test_a_strong_kernel_is_finished_with_exact_sums():
    """Its sums cancel, so their error is large beside the solution."""
    mesh, f = mesh_of("cube", 500, 2), torch.randn(1, 1, 500, dtype=F64)
    kernel = Hammerstein(Matern(1.0, 0.5), lambda u: -1e6 * u)
    with fh.force_path("multipole"):
        u = fh.solve(kernel, f, mesh, method="newton", tol=1e-4).value
    assert true_residual(kernel, u, f, mesh) <= 1.25e-4


def test_the_adjoint_steps_do_not_differentiate_the_points():
    points, f = torch.rand(300, 2, requires_grad=True), torch.randn(1, 1, 300)
    mesh = fh.Points(points, torch.full((300,), 0.03))
    u = fh.solve(Gaussian(0.1), f, mesh, method="gmres").value
    with fh.record_paths() as taken:
        u.square().sum().backward()
    assert taken.count(("radial_moments", "native")) == 2 < taken.count(("radial", "native"))


LONG_LINE = fh.Grid(2100, rule="midpoint")


@pytest.mark.parametrize("max_steps", [None, 5000])
def test_gmres_gives_way_to_factors(max_steps):
    kernel, f = (
        Linear(lambda x, y: 500 * torch.sin(1000 * (x - y).abs())),
        torch.randn(1, 1, 2100, dtype=F64),
    )
    solution = fh.solve(kernel, f, LONG_LINE, tol=1e-10, max_steps=max_steps)
    assert solution.steps < 60 and true_residual(kernel, solution.value, f, LONG_LINE) <= 2e-10


@pytest.mark.parametrize(("function", "matrices"), [(torch.special.i0e, 1), (torch.cos, 0)])
def test_only_a_slow_kernel_is_stored_in_a_short_iteration(function, matrices, monkeypatch):
    built, original = [], operator.kernel_matrix
    monkeypatch.setattr(operator, "kernel_matrix", lambda *args: built.append(1) or original(*args))
    kernel, f = Linear(lambda x, y: function(9 * (x - y)) / 2), torch.randn(1, 1, 2100)
    u = fh.solve(kernel, f, LONG_LINE).value
    assert len(built) == matrices and true_residual(kernel, u, f, LONG_LINE) <= 1.1e-5

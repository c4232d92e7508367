"""A solver converges, or says why it did not."""

import math
import pickle

import pytest
import torch

import fredholm as fh
from equations import constant, nodes, number
from fredholm.kernels import Abel, Gaussian, Hammerstein, Linear, Urysohn
from oracles import assert_close

GRID = fh.Grid(30, rule="midpoint")
ITERATIONS = ["auto", "picard", "anderson", "newton"]


def test_picard_fails_where_the_others_do_not(dtype):
    f = torch.full((1, 1, 30), 2.5, dtype=dtype)
    for method in ("auto", "direct", "gmres", "anderson", "newton"):
        assert_close(fh.solve(constant(-1.5), f, GRID, method=method).value, f / 2.5, 1e-5)
    assert fh.solve(constant(-1.5), f, GRID, method="picard", damping=0.5).converged
    with pytest.raises(fh.ConvergenceError, match=r"no contraction.*newton") as caught:
        fh.solve(constant(-1.5), f, GRID, method="picard")
    assert not caught.value.solution.converged and caught.value.solution.value.isfinite().all()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("n", [1, 30, 700])
@pytest.mark.parametrize("method", [*ITERATIONS, "direct", "gmres"])
def test_a_singular_equation_is_never_solved(method, n, dtype):
    x = nodes(grid := fh.Grid(n, rule="gauss")).to(dtype)
    kernels = [constant(1.0)] + [Urysohn(lambda x, y, u: u)] * (method in ITERATIONS and n < 99)
    for kernel in kernels:
        solution = fh.solve(kernel, torch.cat([x, x**0, x.sin()]), grid, method=method, throw=False)
        assert not solution.converged.any()
        if method in ("auto", "direct", "gmres") and kernel is kernels[0]:
            assert "singular" in solution.failure


def test_a_singular_equation_with_many_solutions_is_reported_too():
    with pytest.raises(fh.ConvergenceError, match="singular"):
        fh.solve(constant(1.0), nodes(GRID) - 0.5, GRID)


@pytest.mark.parametrize("method", ["auto", "gmres", "newton", "anderson"])
def test_a_nearly_singular_equation_is_solved(method):
    f = nodes(GRID) ** 0
    assert_close(fh.solve(constant(1 - 1e-7), f, GRID, method=method).value, 1e7 * f, 1e-4)


@pytest.mark.parametrize("bad", [1.0, math.nan, math.inf])
@pytest.mark.parametrize("method", [*ITERATIONS, "marching"])
def test_one_bad_sample_spoils_neither_the_values_nor_the_gradients(method, bad):
    """u = f + integral of u² has no solution above f = 1/4. Causal, it blows up at x = 1/f."""
    causal = method == "marching"
    kernel = Hammerstein(Gaussian(number(50.0)), torch.square)
    f = torch.tensor([0.1, 3 * bad, 0.2], dtype=torch.float64).view(3, 1, 1).repeat(1, 1, 30)
    f.requires_grad_()
    solution = fh.solve(kernel, f, GRID, method=method, causal=causal, throw=False)
    assert solution.converged.tolist() == [True, False, True]
    assert "1 of 3 samples. Sample 1" in solution.failure
    assert solution.value[1].isfinite().all() == (bad == 1)
    assert solution.at(GRID)[:, 0, 0].isnan().tolist() == [False, True, False]
    alone = fh.solve(kernel, f[::2], GRID, method=method, causal=causal).value
    assert_close(solution.value[::2], alone, 1e-10)
    inputs = [f, kernel.kernel.lengthscale]
    expected = torch.autograd.grad(alone.sum(), inputs)
    found = torch.autograd.grad(solution.value[::2].sum(), inputs, retain_graph=True)
    warns = pytest.warns(RuntimeWarning, match=r"samples \[1\] were not solved")
    with warns:
        careless = torch.autograd.grad(solution.value.sum(), inputs)
    for a, b, c in zip(found, careless, expected, strict=True):
        assert_close(a, c, 1e-6)
        assert_close(b, c, 1e-6)


@pytest.mark.parametrize("method", ["auto", "direct", "gmres", "newton"])
def test_a_kernel_may_differ_between_samples(method):
    gains = torch.tensor([0.5, 1.0, -3.0]).view(3, 1, 1, 1)
    solution = fh.solve(constant(gains), torch.ones(3, 1, 30), GRID, method=method, throw=False)
    assert solution.converged.tolist() == [True, False, True]
    assert solution.value[::2, 0, 0].tolist() == pytest.approx([2, 0.25], rel=1e-4)


def test_marching_says_where_a_solution_blows_up():
    grid = fh.Grid(601, rule="trapezoid", bounds=(0, 2))
    with pytest.raises(fh.ConvergenceError, match=r"no value at \[0\.99") as caught:
        fh.solve(Urysohn(lambda x, y, u: u * u), nodes(grid) ** 0, grid, causal=True)
    assert caught.value.solution.value[0, 0, 150].item() == pytest.approx(2, abs=1e-3)
    with pytest.raises(fh.ConvergenceError, match="the step is singular"):
        fh.solve(constant(8.0), torch.ones(1, 1, 5), fh.Grid(5, rule="trapezoid"), causal=True)


@pytest.mark.parametrize("method", [*ITERATIONS, "marching"])
def test_steps_and_precision_run_out(method):
    kernel, f = Hammerstein(Gaussian(0.3), torch.sin), torch.randn(2, 1, 30)
    options = {"method": method, "causal": method == "marching"}
    with pytest.raises(fh.ConvergenceError, match="Raise max_steps") as caught:
        fh.solve(kernel, f.double(), GRID, max_steps=1, **options)
    assert caught.value.solution.steps.tolist() == [1, 1]
    rough = Hammerstein(Gaussian(0.3), lambda u: (u + 1e3).sin() / 2)
    solution = fh.solve(rough, f, GRID, tol=1e-12, throw=False, **options)
    assert solution.residual.max() < 1e-4
    assert (solution.converged == (solution.residual <= 1e-12)).all()
    assert solution.converged.all() or "float64" in solution.failure


def test_a_failed_adjoint_is_reported():
    """u = f + integral of u² at its fold, f = 1/4."""
    kernel, f = Hammerstein(constant(1.0), torch.square), nodes(GRID) ** 0 / 4
    f.requires_grad_()
    with pytest.raises(fh.ConvergenceError, match=r"adjoint.*singular"):
        fh.solve(kernel, f, GRID, initial=2 * f).value.sum().backward()
    with pytest.warns(RuntimeWarning, match="adjoint"):
        fh.solve(kernel, f, GRID, initial=2 * f, throw=False).value.sum().backward()
    assert not f.grad.any()
    with pytest.raises(fh.ConvergenceError, match="derivative is not finite"):
        fh.solve(Hammerstein(constant(1.0), torch.sqrt), 0 * f, GRID).value.sum().backward()


F = torch.ones(2, 1, 30)
SMOOTH = Hammerstein(Gaussian(0.1), torch.tanh)


@pytest.mark.parametrize(
    ("kernel", "f", "options", "error", "message"),
    [
        (torch.sin, F, {}, TypeError, "kernel is a"),
        (SMOOTH, F[0], {}, ValueError, r"f has shape \(1, 30\)"),
        (SMOOTH, F.long(), {}, TypeError, "f is a"),
        (SMOOTH, F / 0, {}, ValueError, r"f\[0\] is not finite"),
        (SMOOTH, F, {"initial": F * math.nan}, ValueError, r"initial\[0\] is not finite"),
        (SMOOTH, F, {"initial": F.double()}, ValueError, "initial is"),
        (SMOOTH, F, {"initial": 1.0}, TypeError, "initial must be"),
        (SMOOTH, F, {"method": "lu"}, ValueError, "method is 'lu'"),
        (SMOOTH, F, {"method": "direct"}, ValueError, "not linear"),
        (SMOOTH, F, {"method": "marching"}, ValueError, "causal is False"),
        (SMOOTH, F, {"tol": 0}, ValueError, "tol is 0"),
        (SMOOTH, F, {"tol": 2}, ValueError, "tol is 2"),
        (SMOOTH, F, {"max_steps": 0}, ValueError, "max_steps is 0"),
        (SMOOTH, F, {"damping": 1.5}, ValueError, "damping is 1.5"),
        (SMOOTH, F, {"radius": -1}, ValueError, "radius is -1"),
        (Abel(constant(1.0)), F, {}, ValueError, "needs causal=True"),
        (constant(torch.ones(3)), F.repeat(1, 2, 1), {}, ValueError, "the kernel gave shape"),
        (Urysohn(lambda x, y, u: u.repeat(1, 1, 1, 3)), F, {}, ValueError, "maps 1 channels to 3"),
        (Linear(lambda x, y: 1 / (x - y)), F, {}, fh.ConvergenceError, "kernel is not finite"),
        (constant(math.nan), F, {"causal": True}, fh.ConvergenceError, "kernel is not finite"),
    ],
)
def test_bad_input(kernel, f, options, error, message):
    with pytest.raises(error, match=message):
        fh.solve(kernel, f, GRID, **options)


def test_a_matrix_too_large_is_refused_at_once():
    grid = fh.Grid(10**6, rule="left")
    with pytest.raises(ValueError, match=r"more than 2\*\*28"):
        fh.solve(Gaussian(0.1), torch.ones(1, 1, 10**6), grid, method="direct")
    with pytest.raises(ValueError, match=r"more than 2\*\*28"):
        fh.logdet(Gaussian(0.1), grid, method="exact")

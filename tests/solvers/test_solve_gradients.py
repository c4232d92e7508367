"""Implicit gradients, and what they do under torch's transforms."""

import math
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fredholm as fh
from equations import KERNELS, LINEAR, constant, nodes, number, setting
from fredholm.kernels import Abel, Gaussian, Hammerstein, Urysohn
from fredholm.solvers import direct, marching
from oracles import assert_close, random_points


def check_gradients(kernel, domain, f, query=None, **options):
    """For f, the points, the weights and the parameters, which `functional_call` swaps in."""
    layer = fh.nn.IntegralEquation(kernel, **options)
    names, present = [name for name, _ in layer.named_parameters()], domain.weights != 0
    # A step in a duplicate's place would jump across a tie.
    points = domain.points.clone().requires_grad_(not options.get("causal"))

    def solution(f, points, weights, *parameters):
        mesh = fh.Points(points, weights * present)
        state = dict(zip(names, parameters, strict=True))
        return torch.func.functional_call(layer, state, (f, mesh, query))

    rest = [t.detach().clone().requires_grad_() for t in (domain.weights, *layer.parameters())]
    inputs = [f.requires_grad_(), points, *rest]
    assert torch.autograd.gradcheck(solution, inputs, eps=1e-5, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel(name, causal, monkeypatch):
    monkeypatch.setattr(marching, "BLOCK", 4)
    check_gradients(*setting(name, "meshes"), causal=causal)


@pytest.mark.parametrize("method", ["direct", "gmres", "picard", "anderson", "newton"])
@pytest.mark.parametrize("name", ["radial", "matrix"])
def test_every_method(name, method):
    check_gradients(*setting(name, "masks"), method=method, radius=0.5)


@pytest.mark.parametrize("name", ["radial", "urysohn", "network", "attention"])
def test_at_new_points(name):
    check_gradients(*setting(name, "line"), query=random_points(4, 1))


@pytest.mark.parametrize("name", ["radial", "hammerstein"])
def test_a_weakly_singular_kernel(name):
    kernel, domain, f = setting(name, "masks")
    check_gradients(Abel(kernel, number(0.2)).double(), domain, f, causal=True)


@pytest.mark.parametrize("name", LINEAR)
def test_factors_serve_the_adjoint(name, monkeypatch):
    kernel, domain, f = setting(name, "plane")
    value = fh.solve(kernel, f, domain, method="direct").value
    monkeypatch.setattr("fredholm.solvers.gmres.arnoldi", None)
    value.sin().sum().backward()
    assert all(parameter.grad.any() for parameter in kernel.parameters())


def test_what_a_kernel_closes_over_gets_the_known_gradient():
    """u = 1 + a b (the integral of u) is 1 / (1 - a b)."""
    a = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    b, grid = a * a, fh.Grid(4, rule="gauss")
    u = fh.solve(Hammerstein(constant(a), lambda u: b * u), nodes(grid) ** 0, grid).value
    assert torch.autograd.grad(u.mean(), a)[0].item() == pytest.approx(0.75 / 0.875**2, abs=1e-10)


def test_what_backward_keeps_does_not_grow_with_the_steps():
    def saved(tol):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()), lambda t: t
        ):
            steps = fh.solve(kernel, f, domain, method="picard", tol=tol).steps.max()
        return steps, sum(sizes)

    kernel, domain, f = setting("hammerstein", "line")
    (few, first), (many, second) = saved(1e-2), saved(1e-12)
    assert many > 3 * few and first == second > 0


def test_checkpoint_compile_and_edits_in_place():
    kernel, grid, f = setting("hammerstein", "line")

    def loss(f):
        return fh.solve(kernel, f.sin(), grid, method="newton").value.mul_(2).square().sum()

    (expected,) = torch.autograd.grad(loss(f.requires_grad_()), f)
    for out in (
        checkpoint(loss, f, use_reentrant=False),
        torch.compile(loss, backend="aot_eager")(f),
    ):
        assert_close(torch.autograd.grad(out, f)[0], expected, 1e-10)


def test_an_overflowed_gradient_passes_through():
    f, grad = torch.randn(2, 1, 5, requires_grad=True), torch.ones(2, 1, 5)
    grad[0, 0, 0] = math.inf
    fh.solve(Gaussian(0.1), f, fh.Grid(5, rule="gauss")).value.backward(grad)
    assert f.grad[0].isnan().all() and f.grad[1].isfinite().all()


def test_a_rebound_closure_does_not_count_or_raises():
    f, c = torch.ones(1, 1, 5, requires_grad=True), 0.2
    kernel, grid = Urysohn(lambda x, y, u: c * u), fh.Grid(5, rule="gauss")
    fused = fh.solve(kernel, f, grid).value
    with fh.force_path("reference"):
        tiled = fh.solve(kernel, f, grid).value
    c = 0.8
    assert_close(torch.autograd.grad(fused.mean(), f)[0].sum(), torch.tensor(1 / (1 - 0.2)), 1e-4)
    with pytest.raises(RuntimeError, match="gives other values in backward"):
        tiled.sum().backward()


def test_a_failed_sample_on_a_padded_mesh_spoils_no_gradient():
    a, weights = number(0.3), torch.full((2, 6), 1 / 6)
    weights[0, 3:] = 0
    kernel = Hammerstein(Gaussian(0.3), lambda u: a * u.log())
    f = torch.tensor([2, math.nan]).view(2, 1, 1).expand(2, 1, 6)
    solution = fh.solve(kernel, f, fh.Points(torch.rand(6, 1), weights), throw=False)
    assert torch.autograd.grad(solution.value[0].sum(), a)[0] > 0


def test_a_solution_keeps_its_own_f_and_a_loss_no_matrix(monkeypatch):
    made, make = [], direct.Factors
    monkeypatch.setattr(
        direct, "Factors", lambda k: made.append(weakref.ref(one := make(k))) or one
    )
    f, grid = torch.ones(1, 1, 5), fh.Grid(5, rule="gauss")
    solution = fh.solve(Gaussian(number(0.1)), f, grid)
    f.mul_(2)
    assert_close(solution.at(grid), solution.value)
    assert made[0]() is not None
    solution.value.sum().backward()
    assert made[0]() is None

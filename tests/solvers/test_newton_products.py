"""Newton's products with the derivative are exact, and differences only where they must be."""

import threading

import numpy as np
import pytest
import torch

import fredholm as fh
from fredholm.ops.integral.binding import Binding
from fredholm.ops.integral.geometry import Reach
from fredholm.solvers.operator import KernelOperator, Operator
from kernel_cases import build

GRID = fh.Grid(12, rule="gauss")


@pytest.mark.parametrize(
    "name", ["urysohn", "nonlinear", "ridge", "hammerstein", "network", "attention"]
)
def test_a_float32_product_has_all_its_digits(name):
    kernel, (u, v) = build(name)[0], torch.randn(2, 3, 2, 12)
    with torch.no_grad():
        operator = KernelOperator(Binding(GRID, GRID, Reach()).plan(kernel, u), u)
        found = operator.derivative(u, operator(u), at_any_cost=name in ("network", "attention"))(v)
        kernel.double()
        ends = [
            fh.kernel_integral(kernel, u.double() + h * v.double(), GRID) for h in (1e-6, -1e-6)
        ]
    expected = (ends[0] - ends[1]) / 2e-6
    assert (found - expected).norm() < 2e-6 * expected.norm()


def test_a_network_gets_exact_products_once_differences_fail(monkeypatch):
    monkeypatch.setattr(Operator, "_difference", lambda self, u, image: lambda v: 2 * v)
    kernel, f = build("network")[0], torch.randn(3, 2, 12)
    with fh.record_paths() as taken:
        assert fh.solve(kernel, f, GRID, method="newton").converged.all()
    assert ("network_tangent", "reference") in taken


@pytest.mark.parametrize(
    "function",
    [
        lambda u: torch.from_numpy(np.tanh(u.detach().numpy())),
        lambda u: u.abs().sqrt() * u.sign() + u,
    ],
    ids=["outside torch", "infinite slope"],
)
def test_differences_serve_where_forward_mode_cannot(function):
    kernel = fh.kernels.Urysohn(lambda x, y, u: -8 * (1 + x * y) * function(u))
    f = torch.ones(1, 1, 12).double()
    assert fh.solve(kernel, f, GRID, method="newton", initial=0 * f).converged.all()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        ctx.save_for_backward(u)
        return u * u

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@pytest.mark.parametrize("square", [Square.apply, lambda u: (u * u).detach(), lambda u: u * u.data])
def test_a_function_that_hides_its_slope_takes_as_many_steps(square):
    f = torch.ones(1, 1, 12).double()
    found, expected = (
        fh.solve(fh.kernels.Urysohn(g), f, GRID, method="newton").steps
        for g in (lambda x, y, u: -9 * (x + y) * square(u), lambda x, y, u: -9 * (x + y) * u * u)
    )
    assert found <= expected + 1


def test_threads_solve_at_once():
    kernel, f, results = build("urysohn")[0], torch.randn(3, 2, 12), []

    def run():
        results.extend(fh.solve(kernel, f, GRID, method="newton").value for _ in range(5))

    threads = [threading.Thread(target=run) for _ in range(3)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert len(results) == 15 and all(torch.equal(one, results[0]) for one in results)

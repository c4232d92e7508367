"""Kernels in many dimensions, whose distances and dot products are products of matrices."""

import pytest
import torch

import fredholm as fh
from oracles import assert_close, assert_matches

D = 260


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t.square().sum(-1)

    @staticmethod
    def backward(ctx, grad):
        return -grad[..., None].expand(*grad.shape, D)


RECOGNISED = {
    "square": lambda x, y, s: (-(x - y).square().sum(-1) * s[0] / D).exp(),
    "scaled": lambda x, y, s: (-(((y - x) / s) ** 2).mean(dim=-1, keepdim=True)).exp(),
    "weighted": lambda x, y, s: (-((x - y).square() * s / D).sum(-1)).exp(),
    "twice": lambda x, y, s: (lambda gap: 1 / (D + (gap * gap).sum(-1)))(2 * (x - y)) * s[0],
    "norm": lambda x, y, s: (-torch.linalg.vector_norm(s * (x - y), dim=-1) / 9).exp(),
    "dot": lambda x, y, s: ((x * y * s).sum(-1) / D) ** 3 + (x - y).norm(dim=-1),
}
AS_WRITTEN = {
    "sum of gaps": lambda x, y, s: ((x - y) * s).sum(-1),
    "first norm": lambda x, y, s: (x - y).norm(1, -1) * s[0],
    "a part": lambda x, y, s: ((x - y) * s)[..., :3].square().sum(-1),
    "signed weights": lambda x, y, s: ((x - y).square() * (s - 1.5)).sum(-1),
    "shifted": lambda x, y, s: (x - y + s).square().sum(-1),
    "own derivative": lambda x, y, s: Reversed.apply(x - y) * s[0],
}


def summed(function, x, y, s, u):
    domain, query = (fh.Points(t, torch.ones_like(t[:, 0])) for t in (y, x))
    return fh.IntegralOperator(
        fh.kernels.Linear(lambda a, b: function(a, b, s)), domain, query=query
    )


@pytest.mark.parametrize("name", RECOGNISED | AS_WRITTEN)
def test_values_and_gradients_equal_those_of_the_plain_function(name, where):
    function, y = (RECOGNISED | AS_WRITTEN)[name], torch.rand(23, D)
    x = torch.cat([y[:4], y[4:8] + 1e-3 * torch.randn(4, D), torch.rand(9, D)])
    inputs = [x, y, 1 + torch.rand(D), torch.randn(2, 3, 23)]

    def plain(x, y, s, u):
        return u @ function(x[:, None], y[None], s).view(len(x), -1).T

    assert_matches(lambda *a: summed(function, *a)(a[3]), plain, inputs, torch.float32, where)
    given = [t.to(where).requires_grad_() for t in inputs]
    (operator := summed(function, *given))(given[3])
    would_wait = name == "weighted" and given[0].is_cuda  # to read the weights' signs
    assert ("products" in operator.path.reason) == (name in RECOGNISED and not would_wait)


@pytest.mark.parametrize("kernel", [fh.kernels.Matern(1e-2, 0.5), fh.kernels.Gaussian((1e-2,) * D)])
def test_close_pairs_far_from_the_mean_keep_their_digits(kernel, dtype):
    x = (10 * torch.randn(30, 1, D) + 3e-4 * torch.randn(30, 2, D)).flatten(0, 1).to(dtype)
    u, mesh = torch.randn(1, 2, 60, dtype=dtype), fh.Points(x, torch.ones_like(x[:, 0]))
    with fh.record_paths() as taken:
        found = fh.kernel_integral(kernel, u, mesh)
    assert ("distances", "native") in taken
    assert_close(found, u.double() @ kernel(x.double()[:, None], x.double())[..., 0], 1e-3)


def test_second_derivatives_at_coincident_points():
    y, s, u = torch.rand(5, D), torch.ones(D), torch.rand(1, 1, 5)

    def bend(function):
        x = y[:3].clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope[:, 0].sum(), x)[0]

    square = RECOGNISED["square"]
    expected = bend(lambda x: u @ square(x[:, None], y, s).T)
    assert_close(bend(lambda x: summed(square, x, y, s, u)(u)), expected)


@pytest.mark.parametrize("absent", [0, 3])
@pytest.mark.parametrize("smoothness", [0.5, 2.5])
def test_the_matrix_of_a_trained_radial_kernel(smoothness, absent):
    x, weights = torch.rand(30, 60), (torch.arange(30) >= absent).float()

    def matrix(x, length):
        mesh = fh.Points(x, weights.to(x.dtype))
        return fh.IntegralOperator(fh.kernels.Matern(length, smoothness), mesh).matrix(x.dtype)

    with fh.record_paths() as taken:
        assert_matches(matrix, matrix, [x, 3 + torch.rand(60)], torch.float32, "cpu")
    assert absent or ("distances", "native") in taken


def test_a_strong_equation_probes_no_single_axis(monkeypatch):
    from fredholm.solvers.gaussian.covariance import Covariance

    monkeypatch.delattr(Covariance, "variances")
    mesh = fh.Points(torch.randn(600, 400), torch.ones(600) / 600)
    f, kernel = torch.randn(1, 1, 600), -1000 * fh.kernels.Gaussian(20.0)
    exact = fh.solve(kernel, f.double(), mesh, method="direct").value
    assert_close(fh.solve(kernel, f, mesh).value, exact, 1e-3)

"""Spectra and equations of the first kind, against closed forms and dense algebra."""

import math

import pytest
import torch

import fredholm as fh
from oracles import assert_close
from surfaces import sphere

K, F64 = fh.kernels, torch.float64


def test_brownian_motion_and_its_basis():
    line, k = fh.Grid(2000, rule="midpoint"), torch.arange(1, 7, dtype=F64) - 0.5
    values, functions = fh.eigen(K.Linear(torch.minimum), line, 6)
    torch.testing.assert_close(values, (k * math.pi) ** -2, rtol=1e-5, atol=0)
    assert_close(functions[:, 0], 2**0.5 * (k[:, None] * math.pi * line.points.T).sin(), 1e-6)
    basis = fh.bases.Custom.from_values(functions[:, 0], line)
    assert_close(fh.analyze(functions, basis, line)[:, 0], torch.eye(6, dtype=F64), 1e-9)


def test_repeated_eigenvalues_are_all_found():
    values, _ = fh.eigen(K.Laplace(), fh.Points.from_mesh(*sphere(800)), 9)
    assert_close(values, 1 / torch.tensor([1, 3, 3, 3, 5, 5, 5, 5, 5], dtype=F64), 6e-3)
    ring = fh.Grid(500, rule="left")
    values, _ = fh.eigen(K.Matern(0.05, 0.5), ring, 7, periodic=True)
    matrix = fh.IntegralOperator(K.Matern(0.05, 0.5), ring, periodic=True).matrix()
    assert_close(values, torch.linalg.eigvalsh(matrix).flip(0)[:7], 1e-10)


@pytest.mark.parametrize("count", [20, 300])
def test_gradients_with_absent_points(count):
    x, w = torch.rand(count, 2, dtype=F64), torch.rand(count, dtype=F64) + 0.1
    leaves = [t.requires_grad_() for t in (x, w, torch.tensor(0.3, dtype=F64))]
    kernel, mesh = (
        K.Matern(leaves[2], 1.5),
        fh.Points(torch.cat([x, x[:1]]), torch.cat([w, 0 * w[:1]])),
    )
    values, functions = fh.eigen(kernel, mesh, 3)
    assert not functions[..., -1].any()
    dense = torch.linalg.eigh(kernel(x[:, None], x)[..., 0] * w.sqrt() * w.sqrt()[:, None])
    both = (
        (values, functions[:, 0, :-1]),
        (dense[0].flip(0)[:3], dense[1].T.flip(0)[:3] / w.sqrt()),
    )
    losses = [(v.log() + (f.square() * x[:, 0].cos()).sum(1)).sum() for v, f in both]
    for found, expected in zip(*[torch.autograd.grad(own, leaves) for own in losses], strict=True):
        assert_close(found, expected, 1e-7)


@pytest.mark.parametrize(
    ("kernel", "count", "message"),
    [
        (K.Linear(lambda x, y: x * y**2), 2, "not symmetric"),
        (K.Linear(lambda x, y: 1j * x * y), 2, "real symmetric"),
        (K.Gaussian(0.1), 51, "count is 51"),
        (K.Hammerstein(K.Gaussian(0.1), torch.tanh), 2, "linear in u"),
    ],
)
def test_eigen_refuses(kernel, count, message):
    with pytest.raises(ValueError, match=message):
        fh.eigen(kernel, fh.Grid(50, rule="gauss"), count)


def dense_tikhonov(kernel, data, domain, query, ridge, **options):
    k = fh.IntegralOperator(kernel, domain, query=query, **options).matrix(F64)
    k = k.to(torch.promote_types(k.dtype, data.dtype))
    normal = k.mH @ (query.weights[:, None] * k) + ridge * domain.weights.diag()
    return torch.linalg.solve(normal, k.mH @ (data * query.weights).to(k.dtype).mT).mT


@pytest.mark.parametrize("ridge", [1e-2, 1e-8])
@pytest.mark.parametrize("name", ["radial", "complex", "causal"])
def test_tikhonov_with_its_gradients(name, ridge):
    a, ridge = torch.tensor(0.1, dtype=F64), torch.tensor(ridge, dtype=F64)
    x, data = torch.rand(60, 1, dtype=F64), torch.randn(2, 2, 60, dtype=F64)
    leaves = [t.requires_grad_() for t in (a, ridge, data, x)][: 3 if name == "causal" else 4]
    kernel = K.Linear(lambda x, y: (90j * a * x * y).exp()) if name == "complex" else K.Gaussian(a)
    domain, query = fh.Grid(80, rule="gauss"), fh.Points(x, torch.rand(60, dtype=F64) / 30)
    options = {"causal": name == "causal"}
    found = fh.tikhonov(kernel, data, domain, query=query, ridge=ridge, **options).value
    expected = dense_tikhonov(kernel, data, domain, query, ridge, **options)
    assert_close(found, expected, 1e-6)
    both = [torch.autograd.grad(u.abs().square().sum(), leaves) for u in (found, expected)]
    for own, other in zip(*both, strict=True):
        assert_close(own, other, 1e-5)


def test_deblurring_in_single_precision():
    grid, kernel = fh.Grid((96, 96), rule="left"), 400 * K.Gaussian(0.02)
    data = fh.kernel_integral(kernel, (torch.rand(1, 1, 96, 96) < 0.1).float(), grid, periodic=True)
    solution = fh.tikhonov(kernel, data, grid, ridge=1e-4, periodic=True)
    gaps = (grid.points + 0.5) % 1 - 0.5
    symbol = torch.fft.fft2(kernel(gaps, 0 * gaps).view(96, 96)).real / 96**2
    expected = torch.fft.ifft2(torch.fft.fft2(data.double()) * symbol / (symbol**2 + 1e-4)).real
    assert_close(solution.value, expected.float(), 2e-5)
    assert solution.converged.all() and solution.at(fh.Grid((5, 5), rule="left")).shape[2:] == (
        5,
        5,
    )


def test_tikhonov_fails_aloud():
    line, data = fh.Grid(90, rule="gauss"), torch.randn(2, 1, 90)
    with pytest.raises(fh.ConvergenceError, match="after 2 steps"):
        fh.tikhonov(K.Gaussian(0.1), data, line, ridge=1e-6, max_steps=2)
    with pytest.raises(ValueError, match="ridge is 0"):
        fh.tikhonov(K.Gaussian(0.1), data, line, ridge=0)
    data[0, 0, 0] = torch.nan
    assert fh.tikhonov(K.Gaussian(0.1), data, line, ridge=1, throw=False).converged.tolist() == [
        False,
        True,
    ]

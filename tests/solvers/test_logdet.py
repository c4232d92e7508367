"""The Fredholm determinant, against dense Jacobians and closed forms."""

import math

import pytest
import torch

import fredholm as fh
from equations import DOMAINS, KERNELS, LINEAR, constant, number, setting
from fredholm._common import tiles
from fredholm.kernels import Abel, Gaussian, Hammerstein, Linear, Matern, Urysohn
from fredholm.solvers import determinant
from integral_oracles import with_parameters
from oracles import assert_close

ALL_DIRECTIONS = {"method": "stochastic", "probes": 18}  # as many as there are unknowns


def dense(kernel, domain, u, **options):
    full = torch.autograd.functional.jacobian(
        lambda u: (u - fh.kernel_integral(kernel, u, domain, **options)).sum(0), u, vectorize=False
    )
    size = u[0].numel()
    return torch.linalg.slogdet(full.reshape(size, len(u), size).transpose(0, 1))[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "radius": 0.6}, {"causal": "strict"}], ids=str
)
@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.parametrize("name", KERNELS)
def test_it_matches_a_dense_jacobian(name, domain, options, monkeypatch):
    kernel, domain, u = setting(name, domain)
    expected = dense(kernel, domain, u, **options)
    monkeypatch.setattr(determinant, "BLOCK", 8)
    monkeypatch.setattr(tiles, "_TILE_ENTRIES", 4000)
    value, error = fh.logdet(kernel, domain, u, return_error=True, **options)
    assert (value - expected).abs().max() < 1e-12 and not error.any()
    if not options:  # 32 directions hold all the unknowns
        assert (fh.logdet(kernel, domain, u, method="stochastic") - expected).abs().max() < 1e-7


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"causal": True}, ALL_DIRECTIONS], ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_gradients(name, options, monkeypatch):
    monkeypatch.setattr(tiles, "_TILE_ENTRIES", 4000)
    kernel, domain, u = setting(name, "meshes")
    points = domain.points.clone().requires_grad_(not options.get("causal"))

    def value(u, points, weights, *parameters):
        mesh = fh.Points(points, weights * (domain.weights != 0))
        return fh.logdet(with_parameters(kernel, parameters), mesh, u, **options)

    rest = [t.detach().clone().requires_grad_() for t in (domain.weights, *kernel.parameters())]
    inputs = [u.requires_grad_(), points, *rest]
    assert torch.autograd.gradcheck(value, inputs, eps=1e-4, fast_mode=True)


@pytest.mark.parametrize("name", ["scalar", "hammerstein", "network"])
def test_a_weakly_singular_kernel(name):
    kernel, domain, u = setting(name, "masks")
    found = fh.logdet(Abel(kernel), domain, u, causal=True)
    assert_close(found, dense(Abel(kernel), domain, u, causal=True), 1e-12)


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_kernel_needs_no_u(name):
    kernel, domain, u = setting(name, "meshes", torch.float32)
    own = u if name in ("diagonal", "matrix") else u[:, :1]
    assert torch.equal(fh.logdet(kernel, domain), fh.logdet(kernel, domain, own))


@pytest.mark.parametrize("method", ["exact", "stochastic"])
def test_the_sign_and_what_is_no_contraction(method):
    gains = torch.tensor([-0.9, 3.0, -40.0], dtype=torch.float64)
    found = fh.logdet(constant(gains.view(3, 1, 1, 1)), fh.Grid(200, rule="gauss"), method=method)
    assert_close(found, (1 - gains).abs().log(), 1e-10)


def test_the_standard_error_is_honest_and_the_gradient_unbiased():
    kernel = Hammerstein(Matern(number(0.05), 0.5), lambda u: -60 * u.tanh())
    mesh, u = fh.Points(torch.rand(300, 2), torch.full((300,), 1 / 300)), torch.randn(1, 1, 300)
    exact = fh.logdet(kernel, mesh, u)
    options = {"method": "stochastic", "probes": 16, "return_error": True}
    values, errors = fh.logdet(kernel, mesh, u.expand(60, 1, -1), **options)
    scores = ((values - exact) / errors).detach()
    assert scores.mean().abs() < 0.45 and 0.75 < scores.std() < 1.4
    found, expected = (torch.autograd.grad(t.mean(), kernel.parameters()) for t in (values, exact))
    assert_close(found[0], expected[0], 0.05)  # three standard errors
    first, second = (
        fh.logdet(kernel, mesh, u, generator=torch.Generator().manual_seed(1), **options)[0]
        for _ in range(2)
    )
    assert torch.equal(first, second)


def test_a_large_determinant_is_estimated_on_the_fused_ops():
    u, expected = torch.zeros(1, 1, 5000), fh.logdet(Gaussian(0.1), fh.Grid(80, rule="gauss"))
    with fh.record_paths() as taken:
        found = fh.logdet(Gaussian(0.1), fh.Grid(5000, rule="midpoint"), u, method="stochastic")
    assert {path for _, path in taken} == {"fft"}
    assert found.item() == pytest.approx(expected.item(), abs=1e-4)


def test_a_large_volterra_determinant_is_exact():
    found = fh.logdet(constant(3.0), fh.Grid(10001, rule="trapezoid"), causal=True)
    assert found.item() == pytest.approx(1e4 * math.log1p(-1.5e-4), abs=1e-9)


@pytest.mark.parametrize("method", ["exact", "stochastic"])
@pytest.mark.parametrize("name", ["radial", "hammerstein", "urysohn"])
def test_without_gradients(name, method):
    kernel, domain, u = setting(name, "meshes")
    expected = fh.logdet(kernel, domain, u)
    with torch.inference_mode():
        mesh = fh.Points(domain.points.clone(), domain.weights.clone())
        assert_close(fh.logdet(kernel, mesh, u.clone(), method=method), expected, 1e-7)
    assert not fh.logdet(kernel.requires_grad_(False), domain, u, method=method).requires_grad
    assert fh.logdet(kernel, fh.Grid((3, 3), rule="left"), u[:0].view(0, 2, 3, 3)).shape == (0,)


def test_a_batch_of_large_matrices_after_setting_the_threads(threads):
    threads(2)
    u, grid = torch.randn(2, 1, 200, requires_grad=True), fh.Grid(200, rule="gauss")
    found = fh.logdet(Hammerstein(constant(-1.0), torch.tanh), grid, u)
    expected = fh.integrate(u.cosh() ** -2, grid)[:, 0].log1p()
    assert_close(found, expected, 1e-4)
    assert_close(*[torch.autograd.grad(t.sum(), u)[0] for t in (found, expected)], 1e-4)


def test_bad_input():
    grid = fh.Grid(2, rule="midpoint")
    assert fh.logdet(constant(1.0), grid).item() == -math.inf
    with pytest.raises(fh.ConvergenceError, match="singular"):
        fh.logdet(constant(1.0), grid, method="stochastic")
    for kernel, options, message in (
        (Hammerstein(Gaussian(1), torch.sin), {}, "u is None"),
        (Gaussian(1), {"u": torch.ones(1, 1, 2) / 0}, r"u\[0\] contains NaN"),
        (Gaussian(1), {"method": "lu"}, "method is 'lu'"),
        (Gaussian(1), {"probes": 1}, "probes is 1"),
        (Linear(lambda x, y: 1 / (x - y)), {}, "derivative that is not finite"),
    ):
        with pytest.raises(ValueError, match=message):
            fh.logdet(kernel, grid, **options)


@pytest.mark.parametrize("level", [0, 1e-7, 1e-4, 1, 300])
def test_the_estimate_holds_at_any_size_of_u(level):
    kernel, grid = Urysohn(lambda x, y, u: a * (u + x * y).sin() + 1), fh.Grid(50, rule="gauss")
    a, u = torch.tensor(0.5, requires_grad=True), level + torch.zeros(1, 1, 50)
    found, expected = (fh.logdet(kernel, grid, u, method=m) for m in ("stochastic", "exact"))
    assert_close(found, expected, 5e-3)
    assert_close(*[torch.autograd.grad(t, a)[0] for t in (found, expected)], 5e-3)


def test_a_singular_sample_spoils_no_gradient():
    a, u = torch.tensor(1.0, requires_grad=True), torch.tensor([0.1, 0.5]).view(2, 1, 1)
    logs = fh.logdet(Urysohn(lambda x, y, u: a * u * u), fh.Grid(1, rule="midpoint"), u)
    assert logs[1] == -math.inf
    assert torch.autograd.grad(logs[0], a)[0].item() == pytest.approx(-0.25)


@pytest.mark.parametrize("method", ["exact", "stochastic"])
def test_a_kernel_may_read_what_inference_mode_made(method):
    grid = fh.Grid(4, rule="gauss")
    with torch.inference_mode():
        c, u = torch.tensor(0.5), torch.zeros(1, 1, 4)
        for kernel in (Hammerstein(constant(1), lambda u: c * u), Urysohn(lambda x, y, u: c * u)):
            assert fh.logdet(kernel, grid, u, method=method).exp().item() == pytest.approx(
                0.5, 1e-3
            )
            assert_close(fh.solve(kernel, u + 1, grid, method="newton").value, u + 2, 1e-4)

"""Multiples, sums and products of kernels, and Matérn's of every order."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import special

import fredholm as fh
from fredholm import kernels
from fredholm.nn.certificates.lipschitz import kernel_bound, steepest
from mesh_cases import polygon
from oracles import assert_close, random_points

F64 = torch.float64
A, B = kernels.Gaussian(0.3), kernels.Matern((0.2, 0.5), 1.5)
MIXING = torch.tensor([[1.0, 2], [-3, 0.5]], dtype=F64)
MATRIX = kernels.Linear(lambda x, y: (x - y)[..., :1, None] * MIXING.to(x))
CHANNELS = kernels.Linear(lambda x, y: x * y)

# Each takes kernels or their dense values alike.
FORMS = {
    "multiple": (lambda a, b: 2 * a, "native"),
    "nested multiple": (lambda a, b: -(np.float32(0.5) * a) * torch.tensor(3), "native"),
    "zero": (lambda a, b: 0 * a + b, "formula"),
    "sum": (lambda a, b: sum([a, b, 3 * a]), "formula"),
    "difference": (lambda a, b: a - 0.5 * b, "formula"),
    "product": (lambda a, b: 2 * (a * b) * (a + b), "formula"),
    "complex": (lambda a, b: (1 + 2j) * a + b, "formula"),
}


def dense(kernel, mesh):
    return kernel(mesh.points[:, None], mesh.points)[..., 0]


def applied(matrix, u, mesh):
    return (u * mesh.weights).to(matrix.dtype) @ matrix.T


@pytest.mark.parametrize("name", FORMS)
def test_values_and_paths(name, dtype, device):
    (form, path), mesh, u = FORMS[name], random_points(40, 2), torch.randn(2, 3, 40, dtype=F64)
    expected = applied(form(dense(A, mesh), dense(B, mesh)), u, mesh)
    with fh.record_paths() as taken, fh.force_path("native" if path == "native" else None):
        found = fh.kernel_integral(form(A, B), u.to(device, dtype), mesh.to(device, dtype))
    assert taken[0][1] == path
    assert (found.cpu() - expected).abs().max() < (1e-5 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize("options", [{}, {"radius": 0.4}, {"causal": True}, {"skip_self": True}])
def test_a_sum_is_the_sum_of_the_operators(options):
    net = kernels.MLP(torch.nn.Linear(4, 4).double(), inputs=("x", "y"), output="matrix")
    mesh, u = random_points(30, 2), torch.randn(2, 2, 30, dtype=F64)
    parts = [A, MATRIX, CHANNELS, net, kernels.Linear(lambda x, y: 2), -2 * kernels.Wendland(0.5)]
    expected = sum(fh.kernel_integral(part, u, mesh, **options) for part in parts)
    assert_close(fh.kernel_integral(sum(parts), u, mesh, **options), expected)


def test_a_product_with_a_matrix():
    mesh, u = random_points(30, 2), torch.randn(2, 2, 30, dtype=F64)
    gaps = mesh.points[:, None, 0] - mesh.points[:, 0]
    expected = MIXING @ applied(dense(A, mesh) * gaps, u, mesh)
    assert_close(fh.kernel_integral(MATRIX * A, u, mesh), expected)


@pytest.mark.parametrize(
    "form", [lambda c, a: c * a, lambda c, a: c * a + B, lambda c, a: c * (a * B)]
)
@pytest.mark.parametrize("call", ["integral", "solve", "logdet"])
def test_gradients_of_a_factor_and_of_the_parts(form, call):
    mesh, u = random_points(20, 2), torch.randn(1, 1, 20, dtype=F64)

    def function(factor, length):
        kernel = form(-factor, kernels.Gaussian(length))
        if call == "solve":
            return fh.solve(kernel, u, mesh, tol=1e-13).value
        return fh.logdet(kernel, mesh) if call == "logdet" else fh.kernel_integral(kernel, u, mesh)

    inputs = [torch.tensor(value, dtype=F64, requires_grad=True) for value in (0.7, 0.3)]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


def test_a_parameter_is_trained_stored_and_read_at_each_call():
    def layer(factor):
        return fh.nn.KernelIntegral(torch.nn.Parameter(torch.tensor(1.0)) * A + factor * B)

    mesh, u, saved = random_points(20, 2, dtype=torch.float32), torch.randn(1, 1, 20), layer(2)
    before, (parameter,) = saved(u, mesh), saved.parameters()
    parameter.data += 1
    assert_close(saved(u, mesh), before + fh.kernel_integral(A, u, mesh))
    (loaded := layer(2)).load_state_dict(saved.state_dict())
    assert_close(copy.deepcopy(loaded)(u, mesh), saved(u, mesh))
    with pytest.raises(RuntimeError, match=r"factor is '2\.0'"):
        layer(3).load_state_dict(saved.state_dict())


def test_hooks_are_called():
    mesh, u = random_points(20, 2), torch.randn(1, 1, 20, dtype=F64)
    outer, inner = 2 * A, copy.deepcopy(A)
    for hooked in (outer, inner):
        hooked.register_forward_hook(lambda module, args, out: 3 * out)
    for kernel in (outer, 2 * inner):
        assert_close(fh.kernel_integral(kernel, u, mesh), 6 * fh.kernel_integral(A, u, mesh))


@pytest.mark.parametrize(
    "kernel", [-3 * A, A - 2 * B, kernels.Hammerstein(-3 * A, torch.tanh)], ids=str
)
def test_bounds_count_the_factor(kernel):
    mesh = random_points(30, 2)
    u = 1e-4 * torch.ones(1, 1, 30, dtype=F64)
    gain = fh.norm(fh.kernel_integral(kernel, u, mesh), mesh) / fh.norm(u, mesh)
    assert gain <= kernel_bound(kernel, mesh, u, None) < 4 * gain
    assert steepest(kernel, mesh, u) >= 1


def test_layer_potentials_of_a_curve_with_a_column_of_zeros():
    points, cells = polygon(40)
    mesh = fh.Points.from_mesh(torch.nn.functional.pad(2 * points, (0, 1)), cells)
    u, single, double = (
        torch.randn(1, 1, 40, dtype=F64),
        kernels.Laplace(),
        kernels.Laplace("double"),
    )
    for v, options, bound in ((u, {"skip_self": True}, 1e-12), (1 + 0 * u, {}, 1e-4)):
        both, first, second = (
            fh.kernel_integral(k, v, mesh, **options)
            for k in (double - 2j * single, double, single)
        )
        assert (both - first + 2j * second).abs().max() < bound


def test_a_multiple_of_an_abel_kernel():
    grid, u, abel = fh.Grid(9, rule="trapezoid"), torch.randn(1, 1, 9), kernels.Abel(A)
    plain = fh.kernel_integral(abel, u, grid, causal=True)
    for kernel in (-2 * abel, kernels.Abel(-2 * A), kernels.Abel(-A - A)):
        assert_close(fh.kernel_integral(kernel, u, grid, causal=True), -2 * plain)


@pytest.mark.parametrize("factor", [-30.0, 0.0, 0.5])
@pytest.mark.parametrize(("count", "causal"), [(40, False), (2500, False), (300, True)])
def test_equations_with_a_multiple(factor, count, causal):
    mesh, f = random_points(count, 1), torch.randn(1, 1, count, dtype=F64)
    formula = kernels.Linear(lambda x, y: factor * A(x, y))
    found, expected = (fh.solve(k, f, mesh, causal=causal, tol=1e-9) for k in (factor * A, formula))
    assert_close(found.value, expected.value, 1e-6)
    assert_close(found.at(mesh), expected.value, 1e-6)


@pytest.mark.parametrize(
    "kernel",
    [2 * A, A + 2 * kernels.Cauchy(0.2), A * B, kernels.Matern(0.3, 1), kernels.Matern(0.3, 3.5)],
    ids=str,
)
def test_fast_sums(kernel):
    mesh, u = random_points(3000, 2), torch.rand(1, 1, 3000, dtype=F64)
    with fh.force_path("multipole"), fh.record_paths() as taken:
        found = fh.kernel_integral(kernel, u, mesh, tol=1e-4)
    assert ("summation", "exact") not in taken
    expected = fh.kernel_integral(kernel, u, mesh)
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled(fullgraph):
    mesh, u = random_points(20, 2), torch.randn(1, 1, 20, dtype=F64)
    for kernel in (2 * A, A - B * kernels.Matern(0.3, 3.5)):
        torch.compiler.reset()
        compiled = torch.compile(fh.kernel_integral, fullgraph=fullgraph, backend="eager")
        assert_close(compiled(kernel, u, mesh), fh.kernel_integral(kernel, u, mesh))


def on_a_mesh(kernel):
    return fh.kernel_integral(kernel, torch.ones(1, 2, 9, dtype=F64), random_points(9, 2))


ERRORS = {
    "Hammerstein is not linear": lambda: 2 * kernels.Hammerstein(A, torch.tanh),
    "Urysohn is not linear": lambda: A + kernels.Urysohn(lambda x, y, u: u),
    "has an Abel factor": lambda: kernels.Abel(A) + A,
    r"factor has shape \(3,\)": lambda: torch.ones(3) * A,
    "factor is nan": lambda: math.nan * A,
    "unsupported operand": lambda: A + 1,
    r"shapes \(2, 2\) and \(2,\), which have no product": lambda: on_a_mesh(MATRIX * CHANNELS),
    "which have no sum": lambda: on_a_mesh(A + kernels.Linear(lambda x, y: (x - y)[..., None, :])),
}


@pytest.mark.parametrize("message", ERRORS)
def test_what_cannot_be_combined(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message]()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("nu", [1, 2, 3, 3.5, 4.5, 12, 40.5])
def test_matern_against_scipy(nu, fused, dtype):
    r = torch.cat([torch.zeros(1), torch.logspace(-6, 1, 200), torch.tensor([1e9])]).to(dtype)
    x, kernel, t = r[:, None].clone().requires_grad_(), kernels.Matern(1.0, nu), r[1:-1].double()
    source = fh.Points(x.new_zeros(1, 1), x.new_ones(1))
    if fused:
        found = fh.kernel_integral(kernel, x.new_ones(1, 1, 1), source, query=fh.Points(x, r**0))
    else:
        found = kernel(x, source.points)
    (slopes,) = torch.autograd.grad(found.sum(), x)
    t, scale = math.sqrt(2 * nu) * t.numpy(), 2 ** (1 - nu) / math.gamma(nu)
    values, rates = (
        np.r_[end, scale * t**nu * special.kv(nu - k, t), 0] for k, end in ((0, 1), (1, 0))
    )
    tolerance = 3e-6 if dtype == torch.float32 else 1e-13
    np.testing.assert_allclose(found.detach().flatten(), values, 0, tolerance)
    np.testing.assert_allclose(
        slopes[:, 0], -math.sqrt(2 * nu) * rates, 0, 2e3 * tolerance if dtype == F64 else 1e-4
    )


def test_a_divisor_stays_a_parameter():
    divisor, mesh = torch.nn.Parameter(torch.tensor(2.0, dtype=F64)), random_points(9, 2)
    u = torch.randn(1, 1, 9, dtype=F64)
    plain, kernel = fh.kernel_integral(A, u, mesh), A / divisor + A / 4
    assert list(kernel.parameters()) == [divisor]
    divisor.data.fill_(4)
    assert_close(fh.kernel_integral(kernel, u, mesh), plain / 2)
    assert_close(fh.kernel_integral(A / divisor, u, mesh), plain / 4)
    with pytest.raises(ValueError, match="divisor not 0"):
        A / 0


@pytest.mark.parametrize("nu", [22, 40.5, 100])
def test_a_smooth_matern_has_its_gradient_between_far_points(nu):
    mesh, u, found = random_points(200, 2), torch.rand(1, 1, 200), []
    for dtype in (torch.float32, F64):
        length = torch.tensor(0.007, dtype=dtype, requires_grad=True)
        out = fh.kernel_integral(kernels.Matern(length, nu), u.to(dtype), mesh)
        found += torch.autograd.grad(out.sum(), length)
    assert_close(*found, 1e-3)


def test_vmap_over_no_samples_gives_an_empty_result():
    grid, kernel = fh.Grid(9, rule="gauss"), fh.kernels.Gaussian(0.1)
    out = torch.vmap(lambda u: fh.kernel_integral(kernel, u, grid))(torch.randn(0, 2, 3, 9))
    assert out.shape == (0, 2, 3, 9)

"""`skip_self`, and complex functions and kernels."""

import math

import pytest
import torch
from torch.testing import assert_close

import fredholm as fh
from formula_oracles import assert_same, dense_sum, derivatives, fused_sum, inputs
from integral_oracles import PAIRS, dense
from kernel_cases import KERNELS, build

SMOOTH = [name for name in KERNELS if "abel" not in name]
LINEAR = ["gaussian", "wendland", "linear", "linear_network", "abel"]


@pytest.fixture(params=[None, "reference"], ids=["fused", "tiled"])
def path(request):
    with fh.force_path(request.param):
        yield


def coulomb(x, y, u):
    return u / (x - y).norm(dim=-1, keepdim=True)


def helmholtz(x, y):
    r = (x - y).norm(dim=-1)
    return torch.exp(3j * r) / (4 * math.pi * r)


@pytest.mark.parametrize("options", [{}, {"radius": 0.6}, {"causal": True}], ids=str)
def test_coinciding_points_are_left_out_of_values_and_gradients(options, path, where):
    x, y, weights, u = inputs()
    x[:4], y[8] = y[:4], y[0]  # the last source repeats the first
    x[5, :2] = y[5, :2]  # sharing some coordinates is not enough
    gaps = x[:, None] - y
    factors = (gaps != 0).any(2) * (gaps.norm(dim=2) <= options.get("radius", 9))
    if "causal" in options:
        factors = factors * ((gaps > 0) + (gaps == 0) / 2).prod(2)

    def oracle(*args):
        def safe(x, y, u):
            return factors[..., None] * coulomb(x + (factors == 0)[..., None], y, u)

        return dense_sum(safe, *args)

    tensors = [x, y, weights, u]
    found = derivatives(
        lambda *args: fused_sum(coulomb, *args, skip_self=True, **options),
        [t.to(where) for t in tensors],
        orders=2,
    )
    assert_same(found, derivatives(oracle, tensors, orders=2))


@pytest.mark.parametrize("options", PAIRS)
@pytest.mark.parametrize("name", SMOOTH)
def test_every_kernel_skips_itself_on_a_mesh_per_sample(name, options):
    kernel, x, u = (
        build(name)[0].double(),
        torch.rand(3, 8, 1).double(),
        torch.randn(3, 2, 8).double(),
    )
    weights = torch.rand(3, 8).double() * (torch.rand(3, 8) > 0.2)

    def integrand(x, y, u_x, u_y):
        k = kernel(x, y, u_x, u_y)
        if kernel._multiplies:
            k = (k @ u_y[..., None])[..., 0] if k.dim() == 5 else k * u_y
        return k * (x != y)

    layer = fh.nn.KernelIntegral(kernel, skip_self=True, **options)
    expected = dense(integrand, u, u, x, x, weights, **options) * (weights != 0)[:, None]
    assert_close(layer(u, fh.Points(x, weights)), expected)


@pytest.mark.parametrize("options", [{}, {"radius": 9.0}])
def test_attention_skips_itself(options):
    kernel, u, grid = fh.kernels.Attention(2), torch.randn(3, 2, 2), fh.Grid(2, rule="midpoint")
    found = fh.kernel_integral(kernel, u, grid, skip_self=True, **options)
    assert_close(found, kernel.value(u.flip(2).mT).mT)


def test_float64_points_far_away_are_told_apart():
    domain = fh.Points(1.7e9 + torch.arange(50).double()[:, None] / 50, torch.ones(50).double())
    for kernel in (fh.kernels.Gaussian(1e9), fh.kernels.Linear(lambda x, y: 1 + 0 * (x - y))):
        found = fh.kernel_integral(kernel, torch.ones(1, 1, 50), domain, skip_self=True)
        assert_close(found, torch.full((1, 1, 50), 49.0))


def test_skip_self_must_be_a_flag():
    with pytest.raises(TypeError, match="skip_self must be True or False, not 'yes'"):
        fh.kernel_integral(
            fh.kernels.Gaussian(1.0), torch.ones(1, 1, 2), fh.Grid(2, rule="left"), skip_self="yes"
        )


@pytest.mark.parametrize("name", LINEAR)
def test_a_real_kernel_acts_on_both_parts(name, path):
    (kernel, options), grid = build(name), fh.Grid(9, rule="gauss")
    u = torch.randn(3, 2, 9, dtype=torch.cfloat).conj()
    parts = [fh.kernel_integral(kernel, part, grid, **options) for part in (u.real, u.imag)]
    assert_close(fh.kernel_integral(kernel, u, grid, **options), torch.complex(*parts))


COMPLEX = {
    "number": lambda x, y, a: torch.exp(1j * a[0] * (x - y).sum(-1)),
    "diagonal": lambda x, y, a: torch.polar(x * a, x - y),
    "matrix": lambda x, y, a: (x[..., None] + 1j * y[..., None, :]) * a,
    "real": lambda x, y, a: (x - y) * a,
}


@pytest.mark.parametrize("is_complex", [False, True], ids=["real_u", "complex_u"])
@pytest.mark.parametrize("meshes", [(), (3,)], ids=["shared", "own"])
@pytest.mark.parametrize("options", [PAIRS[0], PAIRS[-1]], ids=["all", "causal_graph"])
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_linear_kernels(name, options, meshes, is_complex, path):
    def values(parts):
        return torch.view_as_complex(parts) if is_complex else parts[..., 0]

    def ours(parts, x, w, a):
        kernel = fh.kernels.Linear(lambda x, y: COMPLEX[name](x, y, a))
        return fh.kernel_integral(kernel, values(parts), fh.Points(x, w), **options)

    def oracle(parts, x, w, a):
        def integrand(x, y, _, u):
            k = COMPLEX[name](x, y, a)
            return (k * u[..., None, :]).sum(-1) if k.dim() == 5 else k.view(*x.shape[:3], -1) * u

        return dense(integrand, values(parts), values(parts), x, x, w, **options)

    tensors = [torch.rand(shape).double() for shape in ((3, 2, 8, 2), (*meshes, 8, 2), (8,), (2,))]
    assert_same(derivatives(ours, tensors, orders=2), derivatives(oracle, tensors, orders=2))


def test_nonlinear_kernels_of_a_complex_function(path, where):
    grid, u = fh.Grid(7, rule="gauss"), torch.randn(2, 1, 7, dtype=torch.cfloat)
    x, w, gaussian = grid.points.float(), grid.weights.float(), fh.kernels.Gaussian(0.3)

    def cubic(x, y, u_x, u_y):
        return gaussian(x, y) * u_y.abs().square() * u_y

    expected = dense(cubic, u, u, x, x, w)
    hammerstein = fh.kernels.Hammerstein(gaussian, lambda u: u.abs().square() * u)
    for kernel in (fh.kernels.Nonlinear(cubic), hammerstein):
        assert_close(fh.kernel_integral(kernel, u.to(where), grid).cpu(), expected)


@pytest.mark.parametrize("name", ["network", "attention"])
def test_real_layers_refuse_a_complex_function(name):
    with pytest.raises(TypeError, match=r"u is torch\.complex64.*as channels"):
        fh.kernel_integral(build(name)[0], torch.ones(1, 2, 3) * 1j, fh.Grid(3, rule="left"))


def test_what_needs_a_real_kernel_says_so():
    kernel, grid, u = (
        fh.kernels.Linear(lambda x, y: 0.1j * (x - y)),
        fh.Grid(3, rule="left"),
        torch.ones(1, 1, 3),
    )
    hammerstein = fh.kernels.Hammerstein(fh.kernels.Gaussian(0.1), lambda u: 1j * u)
    for call in (
        lambda: fh.nn.OperatorLayer(fh.nn.KernelIntegral(kernel, 1))(u, grid),
        lambda: fh.nn.Volterra(kernel)(u, grid),
        lambda: fh.nn.Contractive(kernel)(u, grid),
        lambda: fh.logdet(kernel, grid),
        lambda: fh.solve(hammerstein, u, grid),
        lambda: fh.solve(fh.kernels.Hammerstein(kernel, torch.tanh), u * 1j, grid),
    ):
        with pytest.raises(TypeError, match="complex"):
            call()


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("method", ["auto", "direct", "gmres", "anderson", "newton"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_scattering_problem(dtype, method, is_stored, monkeypatch):
    if not is_stored:
        monkeypatch.setattr(fh.ops.integral.select, "_MOST_STORED", 0)
    x, weights = torch.rand(20, 3).double(), torch.full((20,), 0.05).double()
    f, a = (
        torch.randn(2, 2, 20, dtype=dtype, requires_grad=True),
        torch.tensor(1 + 0.5j, dtype=torch.complex128, requires_grad=True),
    )
    kernel = fh.kernels.Linear(lambda x, y: a * helmholtz(x, y))
    solution = fh.solve(kernel, f, fh.Points(x, weights), skip_self=True, method=method)
    matrix = a * helmholtz(x[:, None], x).fill_diagonal_(0) * weights
    expected = torch.linalg.solve(torch.eye(20) - matrix, f.to(matrix.dtype).mT).mT
    assert_close(solution.value, expected)
    assert_close(
        *[
            torch.autograd.grad((u * (2 - 1j)).real.square().sum(), (f, a), retain_graph=True)
            for u in (solution.value, expected)
        ]
    )
    query, incident = torch.rand(4, 3).double(), torch.randn(2, 2, 4, dtype=dtype)
    scattered = expected @ (a * helmholtz(query[:, None], x) * weights).T
    assert_close(solution.at(fh.Points(query, weights[:4]), incident), incident + scattered)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", [*LINEAR[:-1], *COMPLEX])
def test_complex_equations_with_every_linear_kernel(name, causal):
    a, grid = torch.tensor([0.3, 0.2]), fh.Grid(11, rule="midpoint")
    two = lambda t: t.expand(*t.shape[:3], 2)  # noqa: E731
    kernel = (
        fh.kernels.Linear(lambda x, y: COMPLEX[name](two(x), two(y), a) / 3)
        if name in COMPLEX
        else build(name)[0]
    )
    u = torch.randn(3, 2, 11, dtype=torch.cfloat)
    f = u - fh.kernel_integral(kernel, u, grid, causal=causal)
    assert_close(fh.nn.IntegralEquation(kernel, 2, causal=causal)(f, grid), u, atol=2e-4, rtol=0)


def test_the_errors_for_an_infinite_kernel_name_skip_self():
    kernel, grid = (
        fh.kernels.Linear(lambda x, y: -0.1 * (x - y).abs().log()),
        fh.Grid(6, rule="gauss"),
    )
    with pytest.raises(fh.ConvergenceError, match="skip_self=True"):
        fh.solve(kernel, torch.ones(1, 1, 6), grid)
    with pytest.raises(ValueError, match="skip_self=True"):
        fh.logdet(kernel, grid)
    matrix = kernel(grid.points[:, None], grid.points)[..., 0].fill_diagonal_(0) * grid.weights
    assert_close(fh.logdet(kernel, grid, skip_self=True)[0], (torch.eye(6) - matrix).logdet())

"""Every method finds a planted solution, with every kernel and on every domain."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fredholm as fh
from equations import DOMAINS, KERNELS, LINEAR, constant, nodes, planted, setting
from fredholm.bench.timing import peak_megabytes
from fredholm.kernels import Gaussian, Hammerstein, Linear, Urysohn
from fredholm.ops.anderson import AndersonSteps
from fredholm.ops.integral import select
from fredholm.solvers import marching
from oracles import assert_close, random_points


@pytest.mark.slow
@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.parametrize("name", KERNELS)
def test_every_method(name, domain, dtype):
    kernel, domain, u = setting(name, domain, dtype)
    f = planted(kernel, u, domain)
    spoiled = f.where(domain._masked(torch.ones_like(f)) > 0, math.nan)
    tol = 1e-5 if dtype == torch.float32 else 1e-12
    for method in ["auto", "picard", "anderson", "newton"] + ["direct", "gmres"] * (name in LINEAR):
        solution = fh.solve(kernel, spoiled, domain, method=method)
        assert_close(solution.value, u, 30 * tol)
        assert solution.converged.all() and solution.failure is None and solution.steps.min() > 0
        left = planted(kernel, solution.value, domain) - f
        sizes = fh.norm(f, domain).maximum(fh.norm(solution.value, domain))
        assert (fh.norm(left, domain) / sizes - solution.residual).abs().max() < tol / 10
        assert solution.residual.max() <= tol


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"causal": "strict", "radius": 0.6}], ids=str
)
@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.parametrize("name", KERNELS)
def test_marching_in_several_blocks(name, domain, options, monkeypatch):
    monkeypatch.setattr(marching, "BLOCK", 4)
    kernel, domain, u = setting(name, domain)
    f = planted(kernel, u, domain, **options)
    for method in ["marching", "direct" if name in LINEAR else "newton"]:
        assert_close(fh.solve(kernel, f, domain, method=method, **options).value, u, 1e-10)


@pytest.mark.parametrize("name", ["scalar", "diagonal", "matrix", "mixing"])
def test_a_kernel_too_large_to_store(name, monkeypatch):
    monkeypatch.setattr(select, "_MOST_STORED", 0)
    kernel, domain, u = setting(name, "meshes")
    f = planted(kernel, u, domain, radius=0.5)
    assert_close(fh.solve(kernel, f, domain, method="newton", radius=0.5).value, u, 1e-10)


@pytest.mark.parametrize("name", ["radial", "hammerstein", "network"])
def test_newton_takes_only_the_fused_ops(name, device):
    kernel, domain, u = setting(name, "line", torch.float32)
    kernel, u = kernel.to(device), u.to(device)
    f = planted(kernel, u, domain)
    with fh.record_paths() as taken:
        value = fh.solve(kernel, f, domain, method="newton").value
        value.sum().backward()
    assert_close(value, u, 1e-4)
    assert {path for _, path in taken} == {"native"}


@given(
    st.integers(0, 3),
    st.integers(0, 3),
    st.integers(0, 9),
    st.sampled_from(["auto", "direct", "gmres", "picard", "anderson", "newton", "marching"]),
    st.permutations([0, 1, 2]),
)
def test_shapes_and_strides(batch, channels, n, method, layout):
    domain = fh.Points(torch.rand(n, 2), torch.full((n,), 0.05))
    sizes, causal = (batch, channels, n), method == "marching"
    f = torch.randn([2 * sizes[axis] for axis in layout])[::2, ::2, ::2]
    f = f.permute([layout.index(axis) for axis in range(3)]).requires_grad_()
    before = f.detach().clone()
    solution = fh.solve(Gaussian(0.3), f, domain, method=method, causal=causal)
    assert solution.residual.shape == solution.converged.shape == solution.steps.shape == (batch,)
    left = planted(Gaussian(0.3), solution.value, domain, causal=causal)
    torch.testing.assert_close(left, before, atol=1e-4, rtol=0)
    assert torch.autograd.grad(solution.value.sum(), f)[0].shape == sizes
    assert (
        solution.at(fh.Points(torch.rand(2, 2), torch.ones(2)), f.new_ones(*sizes[:2], 2)).shape[2]
        == 2
    )
    assert torch.equal(f, before)


@pytest.mark.parametrize("method", ["auto", "direct", "gmres", "anderson", "newton"])
def test_samples_of_any_size_meet_the_tolerance(method):
    grid = fh.Grid(20, rule="gauss")
    scales = torch.tensor([1e-28, 1e-10, 0, 1, 1e30]).view(5, 1, 1)
    f = torch.randn(1, 1, 20)
    found = fh.solve(Gaussian(0.1), f * scales, grid, method=method).value
    expected = fh.solve(Gaussian(0.1), f.double(), grid).value * scales
    assert ((found - expected).abs() <= 1e-4 * scales).all()


@pytest.mark.parametrize("method", ["auto", "picard", "anderson", "newton"])
def test_the_solution_zero_is_reached_from_elsewhere(method):
    grid, start = fh.Grid(20, rule="gauss"), torch.rand(2, 1, 20)
    kernel = Hammerstein(Gaussian(0.1), torch.tanh)
    assert not fh.solve(kernel, 0 * start, grid, initial=start, method=method).value.any()


def test_a_start_that_solves_takes_no_step_and_a_loose_tolerance_fewer():
    kernel, domain, u = setting("hammerstein", "line")
    f = planted(kernel, u, domain)
    start = torch.cat([u[:1], f[1:]])
    steps = fh.solve(kernel, f, domain, initial=start).steps
    assert steps[0] == 0 and steps[1:].min() > 0
    loose = fh.solve(kernel, f, domain, tol=1e-2)
    assert (loose.steps < fh.solve(kernel, f, domain).steps).all() and loose.residual.max() <= 1e-2


@pytest.mark.parametrize("gain", [-200.0, -8.0, 8.0, 40.0])
def test_auto_solves_what_is_far_from_a_contraction(gain, dtype):
    grid = fh.Grid(60, rule="midpoint")
    kernel = Hammerstein(Gaussian(0.1), lambda u: gain * u.tanh())
    f = fh.synthesize(torch.randn(16, 1, 6, dtype=dtype), fh.bases.Cosine(6), grid)
    u = fh.solve(kernel, f, grid).value
    assert_close(planted(kernel, u, grid), f, 3e-4)


def test_auto_factors_a_matrix_on_which_gmres_stalls(monkeypatch):
    monkeypatch.setattr("fredholm.solvers.gmres.most_vectors", lambda like: 3)
    x = nodes(grid := fh.Grid(500, rule="midpoint"))
    kernel = Linear(lambda x, y: 300 * torch.exp(-50 * (x - y).abs()))
    assert not fh.solve(kernel, x, grid, method="gmres", throw=False).converged
    assert fh.solve(kernel, x, grid).converged


def test_direct_factors_once_for_a_batch_and_each_mesh_by_itself(threads, monkeypatch):
    threads(2)
    shapes, factor = [], torch.linalg.lu_factor_ex
    monkeypatch.setattr(torch.linalg, "lu_factor_ex", lambda a: shapes.append(a.shape) or factor(a))
    f = torch.randn(3, 2, 200, dtype=torch.float64, requires_grad=True)
    fh.solve(Gaussian(0.1), f, fh.Grid(200, rule="gauss")).value.sum().backward()
    assert shapes == [(1, 1, 200, 200)]
    meshes = fh.Points.from_samples(torch.rand(3, 200, 1))
    assert fh.solve(Gaussian(0.1), f, meshes, method="direct").converged.all()


@pytest.mark.slow
@pytest.mark.parametrize("linear", [True, False])
@pytest.mark.parametrize("rate", [-2000.0, 40.0])
def test_marching_keeps_each_value_of_a_stiff_or_growing_solution(rate, linear):
    kernel = constant(rate) if linear else Urysohn(lambda x, y, u: rate * u)
    grid, f = fh.Grid(401, rule="trapezoid"), torch.ones(1, 1, 401, requires_grad=True)
    u = fh.solve(kernel, f, grid, causal=True).value
    exact = ((1 + rate / 800) / (1 - rate / 800)) ** torch.arange(401).double()
    assert ((u - exact).abs() <= 1e-3 * exact.abs().clamp(min=1)).all()
    # The equation is linear, so the gradient of u[k] sums to u[k].
    for k in (3, 400):
        (grad,) = torch.autograd.grad(u[0, 0, k], f, retain_graph=True)
        assert grad.sum().item() == pytest.approx(exact[k].item(), rel=2e-3, abs=1e-4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_interpolation_is_exact_for_a_point_without_weight(name, causal):
    kernel, grid, _ = setting(name, "line")
    query = random_points(5, 1)
    both = torch.cat([grid.points, query.points])
    f = torch.randn(3, 2, 16, dtype=torch.float64) / 2
    faint = fh.Points(both, torch.cat([grid.weights, torch.full((5,), 1e-30)]))
    domain = fh.Points(grid.points, grid.weights)
    solution = fh.solve(kernel, f[..., :11], domain, causal=causal)
    found = solution.at(query, f[..., 11:])
    whole = torch.cat([solution.value, found], 2)
    assert_close(planted(kernel, whole, faint, causal=causal), f, 1e-10)
    assert_close(solution.at(domain), solution.value, 1e-10)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_autocast_and_inference(half):
    kernel, grid, u = setting("mixing", "line", torch.float32)
    f = planted(kernel, u, grid)
    with torch.autocast("cpu", half):
        assert_close(fh.solve(kernel, f, grid, method="newton").value, u, 1e-4)
    with torch.inference_mode():
        mesh = fh.Points(grid.points.clone(), grid.weights.clone())
        solution = fh.solve(kernel.to(half), f.to(half), mesh, method="newton")
        assert solution.value.dtype == solution.at(mesh).dtype == half
    assert_close(solution.value.float(), u, 2e-2)


def test_memory_is_linear_in_the_points():
    def peak(n):
        mesh = fh.Points(torch.rand(n, 2), torch.full((n,), 1 / n))
        kernel, f = Hammerstein(Gaussian(0.2), torch.tanh), torch.randn(1, 1, n, requires_grad=True)
        return peak_megabytes(
            lambda: torch.autograd.grad(fh.solve(kernel, f, mesh, method="newton").value.sum(), f),
            f.device,
        )

    assert peak(4000) < 2.2 * peak(2000) < 4


def test_the_layer_solves_reloads_and_nests():
    kernel, grid, u = setting("network", "line")
    layer, f = fh.nn.IntegralEquation(kernel, 2, causal=True), planted(kernel, u, grid, causal=True)
    assert_close(layer(f, grid), u, 1e-10)
    other = fh.nn.IntegralEquation(setting("network", "line")[0], 2, causal=True)
    other.load_state_dict(layer.state_dict())
    query = fh.Grid(5, rule="midpoint")
    assert torch.equal(other(f, grid, query), layer.solve(f, grid).at(query))
    assert not layer.solve(f, grid, max_steps=1, throw=False).converged.any()
    assert fh.nn.OperatorLayer(layer).double()(f, grid).shape == f.shape
    with pytest.raises(ValueError, match="domain is None"):
        layer(f)
    with pytest.raises(ValueError, match="method is 'gmres'"):
        fh.nn.IntegralEquation(kernel, method="gmres")


@pytest.mark.parametrize("shape", [(1, 1, 30), (5, 2, 67), (3, 1, 2100)], ids=str)
def test_the_anderson_kernel_matches_its_twin(shape, dtype, device):
    f, roots = torch.randn(shape, dtype=dtype), torch.rand(shape[0], 1, shape[2], dtype=dtype)
    ours = AndersonSteps.on_best_path(f.to(device), roots.to(device), 0.7)
    twin = AndersonSteps(f, roots, 0.7, is_native=False)
    for step in range(20):  # the rings wrap twice
        if step != 3:  # a repeat gives differences of 0
            u, image = torch.randn(2, *shape, dtype=dtype)
        with fh.record_paths() as taken:
            found = ours(u.to(device), image.to(device))
        assert taken == [("anderson", "native")]
        for pair in zip(found, twin(u, image), strict=True):
            assert_close(*pair, 300 * torch.finfo(dtype).eps)

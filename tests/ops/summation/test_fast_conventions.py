"""Fast sums under the conventions of all integrals: gradients, queries, batches and transforms."""

import math

import pytest
import torch
from torch import func

import fredholm as fh
from fredholm.kernels import Cauchy, Gaussian, Hammerstein, Laplace, Linear, Matern
from summation_cases import F64, exact, fast, mesh_of, plans_in, points_of, relative

TOL = 1e-5


def stokes(scale):
    def k(x, y):
        gap = x - y
        square = gap.square().sum(-1)[..., None, None] + scale.square()
        identity = torch.eye(2, dtype=x.dtype, device=x.device)
        return gap[..., None] * gap[..., None, :] / square - identity * square.log() / 2

    return Linear(k)


# From a tensor of two positive numbers.
FAMILIES = {
    "single": lambda p: Laplace(),
    "double": lambda p: Laplace("double"),
    "gaussian": lambda p: Gaussian(p[0]),
    "anisotropic": lambda p: Matern(p * p.new_tensor([0.1, 3.0]), 1.5),
    "hammerstein": lambda p: Hammerstein(Cauchy(p[0]), lambda u: (p[1] * u).tanh()),
    "formula": lambda p: Linear(
        lambda x, y: torch.exp(p[0] * (x - y)[..., 0] - ((y - x) / p[1]).norm(dim=-1))
    ),
    "diagonal": lambda p: Linear(lambda x, y: 1 / (p + (x - y).square().sum(-1, keepdim=True))),
    "matrix": lambda p: stokes(p[0]),
    "complex": lambda p: Linear(lambda x, y: torch.exp((4j - 1 / p[0]) * (x - y).norm(dim=-1))),
    "one_axis": lambda p: Linear(lambda x, y: torch.exp(-(x[..., 1] - y[..., 1]).abs() / p[0])),
}


def integral_of(family, summed):
    def call(u, x, y, weights, normals, p):
        mesh = fh.Points(y, weights, normals=torch.nn.functional.normalize(normals, dim=-1))
        query = fh.Points(x, torch.ones_like(x[..., 0]))
        out = summed(FAMILIES[family](p), u, mesh, query=query)
        return torch.view_as_real(out) if out.is_complex() else out

    return call


def to_tolerance(tol):
    return lambda *args, **options: fh.kernel_integral(*args, tol=tol, **options)


def inputs(count=500, dimension=2):
    x, y, normals = torch.rand(3, count, dimension, dtype=F64)
    u, weights = torch.randn(2, 2, count, dtype=F64), 0.5 + torch.rand(count, dtype=F64)
    return u, x[50:] + 0.2, y, weights, normals - 0.5, torch.tensor([0.1, 0.3], dtype=F64)


def assert_gradients(family, given, tol, device="cpu", dtype=F64):
    ours = [t.to(device, dtype).detach().requires_grad_() for t in given]
    theirs = [t.detach().to("cpu", F64).requires_grad_() for t in ours]
    expected = integral_of(family, exact)(*theirs)
    cotangent = torch.randn_like(expected)
    with fh.force_path("multipole"), fh.record_paths() as taken:
        out = integral_of(family, to_tolerance(tol))(*ours)
        found = torch.autograd.grad(out, ours, cotangent.to(out), allow_unused=True)
    assert len(plans_in(taken)) >= 4 and "exact" not in plans_in(taken)
    assert relative(out, expected) <= tol
    wanted = torch.autograd.grad(expected, theirs, cotangent, allow_unused=True)
    for one, other in zip(found, wanted, strict=True):
        assert (
            one is other is None or relative(one, other) <= (10 if len(one.shape) == 1 else 2) * tol
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_gradient_is_fast_and_accurate(family):
    assert_gradients(family, inputs(), TOL)


@pytest.mark.parametrize(("family", "dimension"), [("single", 3), ("gaussian", 1), ("double", 2)])
def test_on_every_back_end(family, dimension, device, dtype):
    assert_gradients(
        family, inputs(200, dimension), 1e-2 if dimension == 3 else 1e-4, device, dtype
    )


@pytest.mark.parametrize("family", ["single", "gaussian", "formula"])
def test_forward_mode_and_second_derivatives(family):
    given = inputs(250)
    tangents = tuple(map(torch.randn_like, given))

    def results(summed):
        call = integral_of(family, summed)
        loss = func.grad(lambda *args: call(*args).square().sum(), (0, 1, 2))
        return [func.jvp(call, given, tangents)[1], *func.jvp(loss, given, tangents)[1]]

    with fh.force_path("multipole"):
        found = results(to_tolerance(1e-6))
    for one, other in zip(found, results(exact), strict=True):
        assert relative(one, other) <= 1e-5


@pytest.mark.parametrize("family", ["double", "gaussian", "formula"])
@pytest.mark.parametrize("meshes", [(), (3,)])
def test_absent_points_and_a_mesh_per_sample(family, meshes):
    y, normals = torch.rand(2, *meshes, 600, 2, dtype=F64)
    weights = torch.rand(3, 600, dtype=F64) * (torch.rand(3, 600) > 0.3)
    weights[:, :40] = 0
    is_absent = weights == 0 if meshes else (weights == 0).all(0)
    normals = torch.nn.functional.normalize(normals, dim=-1)
    y[is_absent], normals[is_absent] = math.nan, math.nan
    u = torch.randn(3, 2, 600, dtype=F64).where(weights[:, None] > 0, math.nan)
    mesh, kernel = fh.Points(y, weights, normals=normals), FAMILIES[family](inputs()[-1])
    out, plans = fast(kernel, u, mesh, TOL)
    assert "exact" not in plans and relative(out, exact(kernel, u, mesh), dim=(1, 2)) <= TOL
    assert not out.transpose(1, 2)[weights == 0].any()


def test_a_sample_with_nan_leaves_the_others_alone():
    mesh, u = mesh_of("cube", 600, 2), torch.randn(2, 1, 600, dtype=F64)
    u[0, 0, 5] = math.nan
    out, plans = fast(Laplace(), u, mesh, TOL)
    assert plans == ["multipole"] and out[0].isnan().sum() >= 599
    assert relative(out[1:], exact(Laplace(), u[1:], mesh)) <= TOL


@pytest.mark.parametrize("family", ["single", "gaussian", "complex", "matrix"])
def test_complex_values(family):
    mesh, u = mesh_of("cube", 500, 2), torch.randn(2, 2, 500, dtype=torch.complex128)
    kernel = FAMILIES[family](inputs()[-1])
    out, plans = fast(kernel, u, mesh, TOL)
    assert "exact" not in plans and relative(out, exact(kernel, u, mesh)) <= TOL


@pytest.mark.parametrize(("shift", "unit"), [(5e6, 1.0), (0.0, 1e-15), (0.0, 1e12)])
@pytest.mark.parametrize("layer", ["single", "double"])
def test_float32_values_in_any_place_and_unit(layer, shift, unit):
    mesh, u = mesh_of("sphere", 500, 3), torch.randn(1, 1, 500)
    mesh = fh.Points(shift + unit * mesh.points, unit**2 * mesh.weights, normals=mesh.normals)
    expected = exact(Laplace(layer), u.double(), mesh)
    assert relative(fh.kernel_integral(Laplace(layer), u, mesh), expected) <= 1e-3
    out, plans = fast(Laplace(layer), u, mesh, 1e-2)
    assert plans == ["multipole"] and relative(out, expected) <= 1e-2


def test_grids_and_the_layer():
    grid, u = fh.Grid((30, 20), rule="gauss"), torch.randn(2, 1, 30, 20, dtype=F64)
    layer = fh.nn.KernelIntegral(Matern(0.2, 0.5), tol=TOL)
    with fh.force_path("multipole"), fh.record_paths() as taken:
        out = layer(u, grid)
    assert "tol=1e-05" in repr(layer) and plans_in(taken) == ["multipole"]
    assert relative(out, exact(layer.kernel, u, grid)) <= TOL


@pytest.mark.parametrize(("queries", "sources"), [(0, 9), (9, 0), (1, 1), (1, 300), (300, 1)])
@pytest.mark.parametrize("family", ["single", "gaussian", "formula"])
def test_hardly_any_points(family, queries, sources):
    query, mesh = mesh_of("cube", queries, 2), mesh_of("cube", sources, 2)
    kernel, u = FAMILIES[family](inputs()[-1]), torch.randn(2, 1, sources, dtype=F64)
    expected = exact(kernel, u, mesh, query=query)
    out = fast(kernel, u, mesh, TOL, query=query)[0]
    assert out.shape == expected.shape and (out - expected).norm() <= TOL * expected.norm()


def test_one_point_a_million_times():
    mesh = fh.Points(torch.full((10**6, 3), 0.3), torch.full((10**6,), 1e-6))
    out = fh.kernel_integral(Matern(0.1, 0.5), torch.ones(1, 1, 10**6), mesh, tol=1e-4)
    assert (out - 1).abs().max() < 1e-4


def test_queries_that_mostly_lie_beyond_a_narrow_kernel():
    mesh, u = mesh_of("cube", 2000, 2), torch.randn(1, 1, 2000, dtype=F64)
    for shift in (0.9, 3.0):
        query = fh.Points(points_of("cube", 1500, 2) + shift, torch.ones(1500, dtype=F64))
        out, expected = (
            fast(Gaussian(0.01), u, mesh, TOL, query=query)[0],
            exact(Gaussian(0.01), u, mesh, query=query),
        )
        assert (out - expected).norm() <= TOL * expected.norm()


def test_vmap_over_values_and_points():
    u, y = torch.randn(2, 1, 1, 300, dtype=F64), torch.rand(2, 300, 2, dtype=F64)

    def mapped(summed):
        return func.vmap(lambda u, y: summed(Gaussian(0.1), u, fh.Points(y, y[:, 0])))(u, y)

    with fh.force_path("multipole"), fh.record_paths() as taken:
        out = mapped(to_tolerance(TOL))
    assert len(plans_in(taken)) == 2 and relative(out, mapped(exact)) <= TOL


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("kernel", [Laplace("double"), Gaussian(0.1)], ids=str)
def test_compiled(kernel, fullgraph):
    mesh, u = mesh_of("cube", 400, 2), torch.randn(2, 1, 400, dtype=F64, requires_grad=True)
    layer = fh.nn.KernelIntegral(kernel, tol=TOL)
    torch.compiler.reset()
    with fh.force_path("multipole"), fh.record_paths() as taken:
        out = torch.compile(layer, backend="aot_eager", fullgraph=fullgraph)(u, mesh)
        (gradient,) = torch.autograd.grad(out.square().sum(), u)
    expected = exact(kernel, u, mesh)
    assert len(plans_in(taken)) == 2 and "exact" not in plans_in(taken)
    assert relative(gradient, torch.autograd.grad(expected.square().sum(), u)[0]) <= 2 * TOL


def test_a_table_from_inference_mode_serves_training():
    mesh, u = mesh_of("cube", 400, 2), torch.randn(1, 1, 400, dtype=F64, requires_grad=True)
    with torch.inference_mode():
        expected = fast(Laplace(), u, mesh, TOL)[0]
    out = fast(Laplace(), u, mesh, TOL)[0]
    out.sum().backward()
    assert torch.equal(out, expected) and u.grad.isfinite().all()

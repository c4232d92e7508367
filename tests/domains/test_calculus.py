"""`gradient`, `divergence` and `laplacian` against closed forms, on every kind of domain."""

import math

import pytest
import torch
from scipy import spatial

import fredholm as fh
from fredholm.domains import kept
from fredholm.ops.dispatch import backend
from fredholm.ops.fitting import entry
from hard_meshes import angles, bare, error, exact, layers, triangles
from oracles import RULES, assert_close, random_points

TURN = torch.tensor([[0.8, 0.6], [-0.6, 0.8]], dtype=torch.float64)


def wave(x, y=0.1, z=0):
    return torch.sin(2 * math.pi * (x + y + z)) + torch.cos(2 * math.pi * x)


def errors(function, domain, dtype=torch.float64):
    u, slopes, laplacian = exact(function, domain.points)
    u = u.view(1, 1, *domain.shape).to(dtype)
    return error(fh.gradient(u, domain), slopes), error(fh.laplacian(u, domain), laplacian)


@pytest.mark.parametrize("rule", RULES)
def test_grids_are_spectral_or_of_fourth_order(rule):
    coarse, fine = (fh.Grid((n, n + 4), rule=rule, bounds=[(0, 1), (1, 3)]) for n in (29, 61))
    before, after = (max(errors(wave, grid)) for grid in (coarse, fine))
    assert before < 1e-9 if rule in ("left", "gauss", "clenshaw_curtis") else after < before / 10


@pytest.mark.parametrize(("dimension", "count"), [(1, 60), (2, 1500), (3, 1500)])
def test_random_points_are_of_second_order_up_to_the_boundary(dimension, count):
    def gentle(*x):
        return wave(*[t / 2 for t in x])

    clouds = [bare(torch.rand(n, dimension).double()) for n in (count, count * 2**dimension)]
    for before, after in zip(*[errors(gentle, cloud) for cloud in clouds], strict=True):
        assert after < before / 2.7


@pytest.mark.parametrize("has_cells", [False, True])
def test_the_worst_point_of_a_regular_mesh_is_of_second_order(has_cells):
    def worst(n):
        x = fh.Grid((n, n), rule="trapezoid").points
        mesh = fh.Points.from_mesh(x, triangles(n, n)) if has_cells else bare(x)
        u, *expected = exact(lambda x, y: (x + 2 * y).exp(), x)
        found = (fh.gradient(u, mesh), fh.laplacian(u, mesh))
        return torch.stack([(a - b).abs().max() for a, b in zip(found, expected, strict=True)])

    assert (worst(41) < worst(21) / 3.3).all()


def test_the_laplacian_on_thirty_thousand_random_points():
    assert errors(wave, bare(torch.rand(30000, 2)), torch.float32)[1] < 0.003


def profile(height):
    return 1 - torch.exp(-height / 2e-3)


def straight():
    points = torch.cartesian_prod(torch.linspace(0, 1, 51).double(), layers(45))
    return points, triangles(51, 45), lambda x, y: profile(y) * (2 + torch.sin(3 * x))


def smooth():
    return *straight()[:2], lambda x, y: torch.sin(3 * x + 2 * y)


def turned():
    points, cells, function = straight()
    return points @ TURN, cells, lambda x, y: function(0.8 * x + 0.6 * y, 0.8 * y - 0.6 * x)


def around_a_cylinder():
    t, height = torch.cartesian_prod(angles(300), layers(25)).T
    points = torch.stack([t.cos(), t.sin()], 1) * (1 + height[:, None])
    return points, triangles(300, 25, closed=True), lambda x, y: profile(x.hypot(y) - 1) * (2 + x)


def thin():
    points = fh.Grid((40, 40), rule="trapezoid", bounds=[(0, 1), (0, 1e-3)]).points
    return points, triangles(40, 40), lambda x, y: torch.sin(3 * x) * torch.cos(2000 * y)


@pytest.mark.parametrize("has_cells", [False, True], ids=["bare", "cells"])
@pytest.mark.parametrize("case", [straight, smooth, turned, around_a_cylinder, thin])
def test_cells_of_aspect_ratio_1000_in_float32(case, has_cells):
    points, cells, function = case()
    mesh = fh.Points.from_mesh(points.float(), cells) if has_cells else bare(points.float())
    u, slopes, _ = exact(function, mesh.points)
    assert error(fh.gradient(u.float(), mesh), slopes) < 0.01
    assert not fh.laplacian(torch.full_like(u, 0.3).float(), mesh).any()
    middles = bare(points[cells].mean(1))
    assert error(fh.resample(u.float(), mesh, middles), exact(function, middles.points)[0]) < 0.02


def test_a_boundary_layer_in_space():
    line = torch.linspace(0, 1, 9).double()
    mesh = bare(torch.cartesian_prod(line, layers(20), line).float())
    assert errors(lambda x, y, z: profile(y) * (2 + x * z), mesh, torch.float32)[0] < 0.01


def test_the_sobolev_norm_on_stretched_cells():
    grid = fh.Grid((160, 16), rule="midpoint")
    mesh = fh.Points(grid.points.float(), grid.weights.float())
    found = fh.norm(mesh.points[None, None, :, 1], mesh, fh.Sobolev(1))
    assert found.item() == pytest.approx(math.sqrt(4 / 3), 1e-3)


@pytest.mark.parametrize("has_cells", [False, True], ids=["bare", "cells"])
def test_a_polygon(has_cells):
    t, nodes = angles(200), torch.arange(200)
    mesh = fh.Points.from_mesh(
        torch.stack([t.cos(), t.sin()], 1).float(), torch.stack([nodes, nodes.roll(-1)], 1)
    )
    mesh, u = (
        mesh if has_cells else fh.Points(mesh.points, mesh.weights),
        (3 * t).sin().float()[None, None],
    )
    assert fh.norm(u, mesh, fh.Sobolev(1)).item() == pytest.approx(math.sqrt(10 * math.pi), 3e-3)
    assert error(fh.gradient(u, mesh), 3 * (3 * t).cos() * torch.stack([-t.sin(), t.cos()])) < 3e-3
    assert error(fh.laplacian(u, mesh), -9 * u.double()) < 3e-3


def test_an_open_curve_in_space():
    t = torch.rand(300).double() * 4
    mesh = bare(torch.stack([0.6 * t.cos(), 0.6 * t.sin(), 0.8 * t], 1))  # t is its length
    assert error(fh.laplacian(t.sin()[None, None], mesh), -t.sin()) < 2e-3


@pytest.mark.parametrize("has_cells", [False, True], ids=["bare", "cells"])
def test_a_harmonic_on_the_sphere(has_cells):
    x = torch.nn.functional.normalize(torch.randn(2000, 3).double())
    cells = torch.from_numpy(spatial.ConvexHull(x).simplices)
    mesh, u = fh.Points.from_mesh(x, cells) if has_cells else bare(x), x[:, :2].prod(1)[None, None]
    slopes = fh.gradient(u, mesh)
    assert error(slopes, torch.stack([x[:, 1], x[:, 0], 0 * x[:, 2]]) - 2 * u * x.T) < 0.01
    assert error(fh.laplacian(u, mesh), -6 * u) < 2e-3
    assert error(fh.divergence(x.T[None, None], mesh), torch.full((2000,), 2.0)) < 1e-3


@pytest.mark.parametrize("has_cells", [False, True], ids=["bare", "cells"])
def test_stretched_cells_on_a_surface(has_cells):
    t, z = torch.cartesian_prod(angles(60), 1e-4 * torch.arange(12).double()).T
    x, u = torch.stack([t.cos(), t.sin(), z], 1).float(), t.sin() * (500 * z).cos()
    mesh = fh.Points.from_mesh(x, triangles(60, 12, closed=True)) if has_cells else bare(x)
    assert error(fh.laplacian(u.float()[None, None], mesh), -250001 * u) < 0.01


def test_a_plane_in_space_has_no_slope_across():
    x = torch.rand(100, 2).double() @ torch.tensor([[1.0, 0, 0], [0, 0.6, 0.8]]).double()
    expected = torch.tensor([1, 0.6 * 1.4, 0.8 * 1.4]).double()[:, None].expand(1, 1, 3, 100)
    assert_close(fh.gradient(x.sum(1)[None, None], bare(x)), expected, 1e-6)


@pytest.mark.parametrize("jitter", [0, 1e-7])
def test_repeated_vertices(jitter):
    x = fh.Grid((12, 12), rule="trapezoid").points.repeat(6, 1)
    mesh, query = bare((x + jitter * torch.randn_like(x)).float()), bare(torch.rand(50, 2))
    found = fh.resample(mesh.points.sum(1)[None, None], mesh, query)
    assert_close(found, query.points.sum(1)[None, None], 1e-5)
    assert max(errors(lambda x, y: (x + y) ** 2, mesh, torch.float32)) < 1e-4


def test_the_values_at_a_repeated_vertex_count_by_their_mean():
    x, u = torch.rand(40, 2).double(), torch.randn(2, 3, 2, 40).double()
    found = fh.gradient(u.flatten(2), bare(x.repeat(2, 1)))
    assert_close(found, fh.gradient(u.mean(2), bare(x)).repeat(1, 1, 1, 2), 1e-10)


@pytest.mark.parametrize(
    ("points", "function"),
    [
        (torch.ones(5, 2), fh.gradient),
        (torch.tensor([[0.0, 0], [1, 0], [0, 1]]), fh.laplacian),
        (1 + torch.arange(8)[:, None] * 2.0**-23, fh.gradient),
    ],
    ids=["one place", "too few", "rounding"],
)
def test_points_that_cannot_support_a_fit(points, function):
    u, mesh = torch.full((1, 1, len(points)), 3.0), bare(points)
    with pytest.raises(ValueError, match=r"cannot support a derivative .* number \d+ at \["):
        function(u, mesh)
    assert_close(fh.resample(u, mesh, bare(points + 0.1)), u)


@pytest.mark.parametrize("function", [fh.gradient, fh.laplacian])
@pytest.mark.parametrize("least_apart", [1, 2048])
def test_a_mesh_per_sample_with_absent_points(function, where, least_apart, monkeypatch):
    monkeypatch.setattr(entry, "_LEAST_APART", least_apart)
    t = angles(37)
    own = [torch.rand(50, 2).double(), torch.stack([t.cos(), t.sin()], 1), torch.zeros(0, 2)]
    points, weights = torch.full((3, 50, 2), math.nan).double(), torch.zeros(3, 50).double()
    for k, x in enumerate(own):
        points[k, 50 - len(x) :], weights[k, 50 - len(x) :] = x, 1
    u = (
        torch.randn(3, 2, 50)
        .double()
        .where(weights[:, None] > 0, math.nan)
        .to(where)
        .requires_grad_()
    )
    found = function(u, fh.Points(points, weights).to(where))
    for k, x in enumerate(own[:2]):
        alone = function(u[k : k + 1, :, -len(x) :].cpu(), bare(x))
        assert_close(found[k : k + 1, ..., -len(x) :], alone, 1e-9)
    assert not found[1, ..., :13].any() and not found[2].any()
    (grad,) = torch.autograd.grad(found.square().sum(), u)
    assert grad.isfinite().all() and not grad[1, :, :13].any()


@pytest.mark.parametrize(
    "domain", [fh.Grid((9, 8), rule="gauss"), random_points(2, 40, 2)], ids=str
)
def test_the_divergence_is_the_trace_of_the_gradient(domain):
    v = torch.randn(2, 3, 2, *domain.shape).double()
    expected = sum(fh.gradient(v[:, :, k], domain)[:, :, k] for k in range(2))
    assert_close(fh.divergence(v, domain), expected)
    with pytest.raises(ValueError, match=r"v has shape .* pass v\[:, None\]"):
        fh.divergence(v[:, 0], domain)


@pytest.mark.parametrize("shape", ["cloud", "stretched", "curve"])
def test_derivatives_in_the_values_and_the_points(shape):
    t = angles(30) + 0.1 * torch.rand(30).double()
    x = torch.stack([t.cos(), t.sin()], 1) if shape == "curve" else torch.rand(30, 2).double()
    if shape == "stretched":
        x = (fh.Grid((5, 6), rule="trapezoid").points + 0.01 * x) * torch.tensor([1, 0.1])
    inputs = (torch.randn(1, 2, 30).double().requires_grad_(), x.requires_grad_())

    def function(u, x):
        return fh.gradient(
            u, fh.Points.from_mesh(x, triangles(5, 6)) if shape == "stretched" else bare(x)
        )

    assert torch.autograd.gradcheck(
        function, inputs, fast_mode=True, check_forward_ad=True, eps=1e-8
    )
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, eps=1e-8)


@pytest.mark.parametrize("rows", [(1, 1), (3, 7)])
@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_the_native_gather(dimension, rows, dtype, device):
    mesh = random_points(300, dimension).to(device)
    u = torch.randn(*rows, 300, dtype=dtype, device=device, requires_grad=True)

    def results():
        outputs = [fh.gradient(u, mesh), fh.norm(u, mesh, fh.Sobolev(2))]
        return [*outputs, *[torch.autograd.grad(t.square().sum(), u)[0] for t in outputs]]

    with fh.record_paths() as taken:
        found = results()
    expected = {("stencil", "native"), ("stencil_transposed", "native")}
    if dtype == torch.float32 and backend.name_for(u) != "cuda":
        expected.add(("lengths", "native"))
    assert set(taken) == expected
    with fh.force_path("reference"):
        for pair in zip(found, results(), strict=True):
            assert_close(*pair)


def test_a_fixed_mesh_is_fitted_once_and_a_moved_one_again(monkeypatch):
    calls, fit = [], entry.derivative_stencils
    monkeypatch.setattr(entry, "derivative_stencils", lambda *args: calls.append(1) or fit(*args))
    x, weights = torch.rand(50, 2).double(), torch.ones(50).double()
    u = x.sum(1)[None, None]
    with torch.inference_mode():
        fh.gradient(u, fh.Points(x, weights))
    fh.norm(u.clone().requires_grad_(), fh.Points(x, 2 * weights), fh.Sobolev(1)).backward()
    assert len(calls) == 1
    x.data.mul_(2)
    assert_close(
        fh.gradient(u, fh.Points(x, weights)), torch.full((1, 1, 2, 50), 0.5).double(), 1e-9
    )
    weights[0], u[..., 0] = 0, 100
    assert_close(
        fh.gradient(u, fh.Points(x, weights))[..., 1:],
        torch.full((1, 1, 2, 49), 0.5).double(),
        1e-9,
    )
    count = len(kept._kept)
    del x
    assert len(kept._kept) == count - 1


@pytest.mark.parametrize("scale", [1e-30, 1e20])
def test_any_scale_and_place(scale):
    x, u = torch.rand(60, 2).double(), torch.randn(1, 1, 60).double()
    assert_close(fh.gradient(u, bare((x + 1000) * scale)) * scale, fh.gradient(u, bare(x)), 1e-8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_empty_batches(dtype):
    for domain in (fh.Grid((6, 5), rule="midpoint"), random_points(30, 2)):
        u = torch.randn(2, 1, *domain.shape).to(dtype)
        assert torch.equal(fh.gradient(u, domain), fh.gradient(u.float(), domain).to(dtype))
        assert fh.gradient(u[:0], domain).shape == (0, 1, 2, *domain.shape)


def test_torchs_transforms():
    x, u = torch.rand(3, 40, 2).double(), torch.randn(3, 1, 1, 40).double()

    def size(u, x):
        return (
            fh.laplacian(u, bare(x)).sin().sum() + fh.resample(u, bare(x), bare(x[:5] + 0.01)).sum()
        )

    found = torch.func.vmap(torch.func.grad(size, (0, 1)))(u, x)
    for k in range(3):
        inputs = [t[k].clone().requires_grad_() for t in (u, x)]
        for ours, expected in zip(found, torch.autograd.grad(size(*inputs), inputs), strict=True):
            assert_close(ours[k], expected, 1e-7)
    mesh = bare(x[0])
    assert_close(
        torch.func.vmap(lambda u: fh.gradient(u, mesh))(u)[:, 0], fh.gradient(u[:, 0], mesh)
    )


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled(fullgraph):
    def loss(u, mesh, query):
        return fh.norm(u, mesh, fh.Sobolev(1)).sum() + fh.resample(u, mesh, query).sin().sum()

    torch.compiler.reset()
    u = torch.randn(2, 1, 40, requires_grad=True)
    domains = [random_points(n, 2, dtype=torch.float32) for n in (40, 9)]
    compiled = torch.compile(loss, fullgraph=fullgraph, backend="aot_eager")
    assert_close(*[torch.autograd.grad(f(u, *domains), u)[0] for f in (compiled, loss)])


@pytest.mark.parametrize("rule", ["clenshaw_curtis", "gauss"])
@pytest.mark.parametrize("count", [600, 3001])
def test_derivatives_on_a_long_polynomial_axis(rule, count):
    grid = fh.Grid(count, rule=rule, bounds=(1, 3))
    x = grid.points.T[None]
    found = fh.gradient((30 * x).sin() + x, grid)[:, :, 0]
    assert (found - 30 * (30 * x).cos() - 1).abs().max() < 1e-6


def test_a_fit_in_too_many_dimensions_is_refused():
    mesh = fh.Points(torch.rand(200, 40, dtype=torch.float64), torch.ones(200))
    with pytest.raises(ValueError, match="2048 for a point"):
        fh.laplacian(torch.ones(1, 1, 200), mesh)

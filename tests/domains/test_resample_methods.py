"""What `resample` promises for any data, and its methods that keep the bounds."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import interpolate, spatial

import fredholm as fh
from fredholm.ops.fitting import entry
from hard_meshes import bare
from oracles import RULES, assert_close

F64 = torch.float64


def with_a_gap(count, kind):
    x = torch.rand(count, 2, dtype=F64)
    x = x[(x - 0.5).norm(dim=1) > 0.25]
    if kind == "bare":
        return bare(x)
    if kind == "tilted":
        return bare(torch.cat([x, x[:, :1]], 1))
    cells = torch.from_numpy(spatial.Delaunay(x).simplices)
    return fh.Points.from_mesh(x, cells[(x[cells].mean(1) - 0.5).norm(dim=1) > 0.25])


def beside(mesh, x):
    return bare(x if mesh.points.shape[1] == 2 else torch.cat([x, x[:, :1]], 1))


@pytest.mark.parametrize("kind", ["bare", "cells", "tilted"])
def test_the_weights_are_bounded_and_pass_through_the_data(kind, where):
    mesh = with_a_gap(300, kind)
    query = beside(mesh, 1.4 * torch.rand(2000, 2, dtype=F64) - 0.2).to(where)
    mesh, each = mesh.to(where), torch.eye(mesh.shape[0], dtype=F64)[None].to(where)
    for method, most in (("auto", 6), ("linear", 1 + 1e-9), ("nearest", 1 + 1e-9)):
        weights = fh.resample(each, mesh, query, method=method)
        assert weights.abs().sum(1).max() < most and (weights.sum(1) - 1).abs().max() < 1e-9
        own = fh.Points(mesh.points.clone(), mesh.weights)
        assert_close(fh.resample(each, mesh, own, method=method), each * (mesh.weights != 0), 1e-6)


@pytest.mark.parametrize("kind", ["bare", "cells", "tilted"])
def test_it_is_continuous_in_the_query(kind):
    mesh, steps = with_a_gap(300, kind), []
    u = torch.rand(1, 1, mesh.shape[0], dtype=F64)
    for count in (2000, 20000):
        line = torch.linspace(0.1, 0.9, count, dtype=F64)[:, None] ** torch.tensor([1, 1.1])
        steps.append(fh.resample(u, mesh, beside(mesh, line)).diff().abs().max())
    assert steps[1] < 0.2 * steps[0]


@pytest.mark.parametrize("kind", ["bare", "cells", "tilted"])
def test_the_native_fit_agrees_with_its_twin(kind):
    mesh, x = with_a_gap(200, kind), 1.2 * torch.rand(300, 2, dtype=F64) - 0.1
    u = torch.randn(1, 2, mesh.shape[0], dtype=F64)
    with fh.force_path("reference"):
        twin = fh.resample(u, copy.deepcopy(mesh), beside(mesh, x.clone()))
    assert_close(fh.resample(u, mesh, beside(mesh, x)), twin, 1e-8)


@pytest.mark.parametrize("kind", ["bare", "cells", "tilted"])
def test_derivatives_in_the_query_where_degrees_fade(kind):
    mesh, x = with_a_gap(200, kind), 1.2 * torch.rand(40, 2, dtype=F64) - 0.1
    u = torch.randn(1, 1, mesh.shape[0], dtype=F64)

    def function(x):
        return fh.resample(u, mesh, beside(mesh, x))

    options = {"eps": 1e-8, "atol": 1e-4, "fast_mode": True}
    assert torch.autograd.gradcheck(function, x.requires_grad_(), **options)
    assert torch.autograd.gradgradcheck(function, x, **options)


def test_chunks_that_are_not_kept_give_the_same(monkeypatch):
    mesh, x = with_a_gap(200, "cells"), torch.rand(2, 90, 2, dtype=F64)
    u = torch.randn(2, 3, mesh.shape[0], dtype=F64)
    expected, query = fh.resample(u, mesh, bare(x.clone())), bare(x)
    monkeypatch.setattr(entry, "_LEAST_CHUNK", 20)
    monkeypatch.setattr(entry, "_MOST_KEPT", (0, 1 << 28))
    for _ in range(3):
        assert_close(fh.resample(u, mesh, query), expected, 1e-12)


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize("dimension", [2, 3])
def test_bare_points_agree_with_scipy(method, dimension):
    x, u = torch.rand(300, dimension, dtype=F64), torch.randn(300, dtype=F64)
    at, u[7] = 0.3 + 0.4 * torch.rand(200, dimension, dtype=F64), math.nan
    found = fh.resample(u[None, None], bare(x), bare(at), method=method)[0, 0]
    np.testing.assert_allclose(found, interpolate.griddata(x, u, at, method), atol=1e-9)


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "left"])
def test_grids_agree_with_scipy(rule, method, where):
    grid, u = fh.Grid((9, 5), rule=rule, bounds=[(1, 2), (-3, 0)]), torch.randn(9, 5, dtype=F64)
    theirs = interpolate.RegularGridInterpolator(
        [t.unique().numpy() for t in grid.points.T], u.numpy(), method
    )
    inner = fh.Grid((6, 8), rule="gauss", bounds=[(1.1, 1.9), (-2.6, -0.4)])
    for query in (inner, bare(inner.points).to(where)):
        found = fh.resample(u[None, None].to(where), grid, query, method=method)
        assert_close(found.flatten(), torch.from_numpy(theirs(inner.points)))


@pytest.mark.parametrize(("method", "most"), [("auto", 0.02), ("linear", 0.03)])
def test_along_a_bare_helix(method, most):
    t, at = 12 * torch.rand(400, dtype=F64), torch.linspace(0.3, 11.7, 999, dtype=F64)
    mesh, query = (bare(torch.stack([s.cos(), s.sin(), s / 5], 1)) for s in (t, at))
    found = fh.resample((2 * t).sin()[None, None], mesh, query, method=method)
    assert (found - (2 * at).sin()).abs().max() < most


def test_a_periodic_axis_wraps():
    grid, u = fh.Grid(4, rule="left"), torch.tensor([[[1.0, 2, 4, 8]]])
    query = bare(torch.tensor([[0.9375], [-0.125], [3.25]]))
    assert fh.resample(u, grid, query, method="linear").flatten().tolist() == [2.75, 4.5, 2]
    shifted = fh.Grid(2, rule="midpoint", bounds=(0.625, 1.625))
    assert fh.resample(u, grid, shifted, method="conservative").flatten().tolist() == [4.5, 3]


SPHERES = [
    fh.Sphere((37, 72), rule="clenshaw_curtis"),
    fh.Sphere((8, 15), rule="gauss"),
    fh.Sphere.from_coordinates(np.arange(-85, 90, 10), np.arange(180, -181, -20)),
    fh.Sphere.from_coordinates(np.arange(90, -90, -15), np.arange(7, 360, 12)),
]
GRIDS = [
    fh.Grid(shape, rule=rule)
    for shape, rule in [((33, 9), "simpson"), ((7, 12), "left"), ((5, 20), "gauss")]
]
PAIRS = [(a, b) for kinds in (SPHERES, GRIDS) for a in kinds for b in kinds if a != b]


@pytest.mark.parametrize(("domain", "query"), PAIRS, ids=str)
def test_bounds_mass_and_gaps(domain, query, where):
    rain = (torch.rand(2, 1, *domain.shape) ** 20).to(where)
    holed = rain.clone()
    holed[..., 2, 3] = math.nan
    for method in ("nearest", "linear", "conservative"):
        found = fh.resample(rain, domain, query, method=method)
        assert found.min() >= 0 and found.max() <= rain.max()
        assert fh.resample(holed, domain, query, method=method).isnan().float().mean() < 0.15
    assert_close(fh.integrate(found, query), fh.integrate(rain, domain), 1e-6)


@pytest.mark.parametrize("method", ["nearest", "linear", "conservative"])
@pytest.mark.parametrize("domain", SPHERES, ids=str)
def test_spheres_put_values_in_their_places(domain, method):
    u = domain.points.T.reshape(1, 3, *domain.shape)
    for query in (*SPHERES, *[bare(SPHERES[0].points)] * (method != "conservative")):
        found = fh.resample(u, domain, query, method=method).flatten(2)[0].T
        assert (found - query.points).abs().max() < (0.06 if method == "linear" else 0.3)


def test_a_nan_stays_at_its_node_of_a_finer_grid():
    u, coarse = torch.arange(11.0)[None, None], fh.Grid(11, rule="trapezoid", bounds=(0, 0.7))
    u[..., 4] = math.nan
    found = fh.resample(u, coarse, fh.Grid(21, rule="trapezoid", bounds=(0, 0.7)), method="linear")
    assert found.isnan().flatten().nonzero().flatten().tolist() == [7, 8, 9]


@pytest.mark.parametrize("rule", ["trapezoid", "gauss"])
def test_outside_a_grid(rule):
    grid, u = fh.Grid(40, rule=rule), torch.rand(1, 9, 40)
    assert fh.resample(u, grid, bare(torch.tensor([[-0.04], [1.04]]))).abs().max() < 15
    for query in (bare(torch.tensor([[1.1]])), fh.Grid(5, rule="gauss", bounds=(0, 100))):
        with pytest.raises(ValueError, match=r"axis 0, far outside the domain's bounds \(0, 1\)"):
            fh.resample(u, grid, query)


def test_bad_methods_are_named():
    mesh, u = bare(torch.rand(30, 4)), torch.ones(1, 1, 30)
    for method, message in (
        ("cubic", "one of auto"),
        ("conservative", "two grids"),
        ("linear", "3 dim"),
    ):
        with pytest.raises(ValueError, match=message):
            fh.resample(u, mesh, bare(torch.rand(2, 4)), method=method)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "domain",
    [
        fh.Grid((40, 33), rule="left", bounds=[(2, 5), (-1, 1)]),
        fh.Grid((12, 9, 14), rule="left"),
        fh.Sphere((24, 50), rule="gauss"),
        fh.Sphere((25, 47), rule="clenshaw_curtis"),
        fh.Sphere.from_coordinates(
            torch.linspace(-80, 85, 30) ** 3 / 7225, 100 - 9 * torch.arange(41.0)
        ),
    ],
)
def test_many_points_get_the_values_that_few_do(domain, dtype):
    u = torch.randn(2, 3, *domain.shape, dtype=dtype)
    x = torch.randn(2, 1500, domain.points.shape[1], dtype=dtype)

    def at(x):
        return fh.resample(u, domain, fh.Points(x, torch.ones(x.shape[1])))

    with fh.record_paths() as taken:
        found = at(x)[..., :100]
    assert "expand_points" in dict(taken)
    bound = 3e-5 if dtype == torch.float32 else 1e-11
    assert (found - at(x[:, :100])).norm() < bound * found.norm()


@pytest.mark.parametrize(
    "domain",
    [fh.Grid(10, rule="midpoint", bounds=(0, 10)), fh.Grid(10, rule="left", bounds=(0.5, 10.5))],
)
def test_the_first_cell_of_a_window_does_not_wrap_around(domain):
    u, window = torch.arange(10.0)[None, None], fh.Grid(3, rule="left", bounds=(2, 8))
    u[..., 7] = math.nan
    assert fh.resample(u, domain, window, method="conservative").tolist() == [[[1.5, 3.5, 5.5]]]


@pytest.mark.filterwarnings("error")
def test_onto_a_sphere_that_repeats_its_first_longitude():
    domain = fh.Sphere((8, 16), rule="gauss")
    query = fh.Sphere.from_coordinates(np.linspace(-90, 90, 37), np.linspace(0, 360, 73))
    u = domain.points[:, 0].view(1, 1, 8, 16)
    assert_close(fh.resample(u, domain, query), query.points[:, 0].view(1, 1, 37, 73))


@pytest.mark.parametrize("meshes", [(), (2,)])
@pytest.mark.parametrize("rule", [("midpoint", "trapezoid"), ("simpson", "midpoint", "boole")])
def test_linear_values_at_many_points_equal_those_in_float64(rule, meshes):
    grid = fh.Grid((9, 7, 5)[: len(rule)], rule=rule, bounds=(3, 5))
    x = 2.9 + 2.2 * torch.rand(*meshes, 1500, len(rule))
    u, query = torch.randn(2, 3, *grid.shape), fh.Points(x, torch.ones_like(x[..., 0]))
    u[0, 0] = 0.1
    for _ in range(2):
        found, exact = (fh.resample(t, grid, query, method="linear") for t in (u, u.double()))
        torch.testing.assert_close(found, exact.float(), equal_nan=True)
        assert (found[0, 0] == 0.1).all()
        u[1, 1, 4, 3] = math.nan

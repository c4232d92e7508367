"""The sphere's quadrature, coordinates from files, interpolation and derivatives."""

import math
import pickle

import numpy as np
import pytest
import torch

import fredholm as fh
from oracles import assert_close, harmonics

F64 = torch.float64
RULES = ["gauss", "clenshaw_curtis", "midpoint"]


def field(c, domain):
    return (c @ harmonics(math.isqrt(c.shape[2]), domain.points).T).unflatten(2, domain.shape)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("count", [6, 7])
def test_the_weights_integrate_harmonics_exactly(rule, count):
    sphere = fh.Sphere((count, 15), rule=rule)
    degree = 2 * count if rule == "gauss" else count
    expected = torch.eye(degree**2, dtype=F64)[0] * math.sqrt(4 * math.pi)
    assert_close(sphere.weights @ harmonics(degree, sphere.points), expected)
    assert_close(sphere.points.norm(dim=1), torch.ones(count * 15, dtype=F64))
    assert (sphere.latitudes.diff() < 0).all() and sphere.longitudes[:2].tolist() == [0, 24]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("stored", ["<f8", ">f4"])
@pytest.mark.parametrize(("down", "across"), [(1, 1), (-1, 1), (-1, -1)])
@pytest.mark.parametrize("start", [0, -180, 0.35, 200])
def test_a_files_coordinates_give_its_points(rule, stored, down, across, start):
    usual = fh.Sphere((181, 300), rule=rule)
    lat = usual.latitudes.numpy()[::down]
    lon = ((usual.longitudes.numpy() + start + 180) % 360 - 180)[::across]
    sphere = fh.Sphere.from_coordinates(lat.astype(stored), lon.astype(stored))
    lat, lon = np.meshgrid(np.radians(lat), np.radians(lon), indexing="ij")
    points = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], 2)
    assert sphere.rule == rule
    assert_close(sphere.points, torch.from_numpy(points).view(-1, 3), 1e-7)
    assert torch.equal(sphere.weights, usual.weights)
    assert pickle.loads(pickle.dumps(sphere)) == sphere
    assert (sphere == usual) == ((down, across, start) == (1, 1, 0))


LAT, LON = np.linspace(90, -90, 7), np.arange(0, 360, 30)


@pytest.mark.parametrize(
    ("lat", "lon", "message"),
    [
        (np.linspace(60, 30, 7), LON, "no latitudes of the whole sphere"),
        (np.radians(LAT), LON, "radians"),
        (LAT[[0, 2, 1, 3, 4, 5, 6]], LON, "rise or fall strictly"),
        (LAT, np.arange(12), "For a region"),
        (np.meshgrid(LAT, LON)[0], LON, "pass one column or row"),
        (LAT, LON * np.nan, "lon has shape"),
        ([], LON, "lat has shape"),
    ],
)
def test_other_coordinates_are_refused(lat, lon, message):
    with pytest.raises(ValueError, match=message):
        fh.Sphere.from_coordinates(lat, lon)


@pytest.mark.parametrize(
    ("shape", "rule", "message"),
    [((4, 8), "left", "rule is 'left'"), (8, "gauss", "shape is 8"), ((10**6, 4), "gauss", "4096")],
)
def test_bad_shapes_and_rules_are_refused(shape, rule, message):
    with pytest.raises(ValueError, match=message):
        fh.Sphere(shape, rule=rule)


def spheres():
    for rule, shape in zip(RULES, [(6, 11), (7, 12), (6, 14)], strict=True):
        usual = fh.Sphere(shape, rule=rule)
        yield usual
        yield fh.Sphere.from_coordinates(usual.latitudes.flip(0), 10 - usual.longitudes)


@pytest.mark.parametrize("sphere", list(spheres()), ids=str)
def test_resampling_is_exact_for_the_harmonics_that_it_resolves(sphere, where):
    c = torch.randn(2, 3, 36, dtype=F64)
    points = torch.nn.functional.normalize(torch.randn(20, 3, dtype=F64))
    points[0] = torch.tensor([0, 0, -1])
    for query in (*spheres(), fh.Points(points, torch.ones(20))):
        there = query.to(where) if isinstance(query, fh.Points) else query
        assert_close(fh.resample(field(c, sphere).to(where), sphere, there), field(c, query), 1e-11)


@pytest.mark.parametrize("sphere", list(spheres()), ids=str)
def test_derivatives_are_tangential_and_exact(sphere, where):
    c, degrees = torch.randn(2, 1, 25, dtype=F64), torch.arange(25).sqrt().long()
    u, expected = field(c, sphere).to(where), field(-degrees * (degrees + 1) * c, sphere)
    assert_close(fh.laplacian(u, sphere), expected, 1e-10)
    assert_close(fh.divergence(fh.gradient(u, sphere), sphere), expected, 1e-10)
    normals = sphere.normals.T.reshape(3, *sphere.shape)
    up = torch.tensor([0, 0, 1.0]).view(3, 1, 1)
    slopes = fh.gradient(normals[2][None, None].to(where), sphere)
    assert_close(slopes[0, 0], up - normals[2] * normals, 1e-11)


def test_derivatives_of_float32_data_stay_accurate_near_the_poles():
    sphere = fh.Sphere((181, 360), rule="clenshaw_curtis")
    x = sphere.points[:, 0].view(1, 1, *sphere.shape)
    assert_close(fh.laplacian(x.float(), sphere), -2 * x, 5e-3)


@pytest.mark.parametrize("lon", [np.arange(0, 360, 5.0), np.arange(180, -181, -8.0)], ids=len)
def test_a_small_change_on_a_large_constant_keeps_its_slope_at_the_poles_too(lon):
    sphere = fh.Sphere.from_coordinates(np.linspace(-90, 90, 37), lon)
    normals = sphere.points.T.reshape(3, *sphere.shape)
    pressure = (1e5 + 640 * normals[0]).float()[None, None]
    assert_close(fh.gradient(pressure, sphere), fh.gradient(pressure.double(), sphere), 1e-5)
    expected = 640 * (torch.eye(3)[0, :, None, None] - normals[0] * normals)
    assert_close(fh.gradient(pressure, sphere)[0, 0], expected, 5e-3)


IRREGULAR = {
    "without a pole": (np.arange(90, -90, -5.0), np.arange(0, 360, 5.0)),
    "half cells": (np.r_[-89, np.arange(-86, 87, 4.0), 89], np.arange(-180, 180, 5.0)),
    "repeated longitude": (np.linspace(-90, 90, 37), np.linspace(-180, 180, 73)),
}


@pytest.mark.parametrize("name", IRREGULAR)
def test_other_global_grids(name, where):
    sphere, c = fh.Sphere.from_coordinates(*IRREGULAR[name]), torch.randn(1, 2, 400, dtype=F64)
    u, basis, degrees = (
        field(c, sphere).to(where),
        fh.bases.Harmonics(20),
        torch.arange(400).sqrt().long(),
    )
    assert_close(sphere.latitudes, torch.from_numpy(IRREGULAR[name][0]), 1e-12)
    assert_close(fh.integrate(u, sphere), c[..., 0] * math.sqrt(4 * math.pi), 1e-10)
    assert_close(fh.analyze(u, basis, sphere), c, 1e-10)
    assert_close(fh.synthesize(c.to(where), basis, sphere), u, 1e-10)
    assert_close(fh.laplacian(u, sphere), field(-degrees * (degrees + 1) * c, sphere), 1e-9)
    noise = torch.rand(1, 1, *sphere.shape) - 0.5
    assert fh.resample(noise, sphere, fh.Sphere((99, 64), rule="clenshaw_curtis")).abs().max() < 4
    assert pickle.loads(pickle.dumps(sphere)) == sphere


@pytest.mark.parametrize("sphere", list(spheres()), ids=str)
def test_analysis_is_exact_up_to_the_resolved_degree_and_zero_above(sphere, where):
    c = torch.randn(2, 1, 36, dtype=F64)
    found = fh.analyze(field(c, sphere).to(where), fh.bases.Harmonics(9), sphere)
    assert_close(found, torch.nn.functional.pad(c, (0, 45)), 1e-11)


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("offset", [0, 1e-9, 1e-3, 0.05])
def test_derivatives_in_the_query_at_a_pole(side, offset):
    def function(p):
        x, y, z = torch.nn.functional.normalize(p, dim=-1).unbind(-1)
        return x + 2 * y * z + x * x

    sphere, pole = fh.Sphere((8, 16), rule="gauss"), torch.tensor([[offset, 0, side]], dtype=F64)
    u = function(sphere.points).float().view(1, 1, 8, 16)

    def ours(p):
        return fh.resample(u, sphere, fh.Points(p, torch.ones(1))).sum()

    for derivative in (torch.func.grad, torch.func.hessian):
        expected = derivative(lambda p: function(p).sum())(pole)
        assert_close(derivative(ours)(pole).double(), expected, 2e-4)


def test_the_vorticity_and_divergence_of_winds():
    sphere = fh.Sphere.from_coordinates(np.linspace(90, -90, 19), np.arange(0, 360, 10))
    lat, lon = torch.meshgrid(
        sphere.latitudes.deg2rad(), sphere.longitudes.deg2rad(), indexing="ij"
    )
    # A rotation about the first axis, which crosses the poles, and the gradient of the height.
    east, north = -lat.sin() * lon.cos(), lon.sin() + lat.cos()
    v, (x, _, z) = sphere.tangent(east[None, None], north[None, None]), sphere.points.T
    assert_close(fh.curl(v, sphere).flatten(), 2 * x, 1e-10)
    assert_close(fh.divergence(v, sphere).flatten(), -2 * z, 1e-10)


def test_norms_are_those_of_the_coefficients():
    sphere, c = fh.Sphere((9, 18), rule="gauss"), torch.randn(3, 1, 25, dtype=F64)
    degrees, u = torch.arange(25).sqrt().long(), field(c, sphere)
    assert_close(fh.norm(u, sphere), c.flatten(1).norm(dim=1))
    energy = (c.square() * (1 + degrees * (degrees + 1))).sum((1, 2))
    assert_close(fh.norm(u, sphere, fh.Sobolev(1)), energy.sqrt(), 1e-10)


def test_kernels_and_partitions_see_its_points():
    sphere = fh.Sphere((12, 24), rule="gauss")
    u, points = torch.randn(5, 1, 12, 24, dtype=F64), fh.Points(sphere.points, sphere.weights)
    for options in ({}, {"radius": 0.4}, {"tol": 1e-12}):
        on_sphere, on_points = (
            fh.kernel_integral(fh.kernels.Gaussian(0.3), x, domain, **options)
            for x, domain in ((u, sphere), (u.flatten(2), points))
        )
        assert_close(on_sphere.flatten(2), on_points, 1e-11)
    for norm in (2, fh.Holder(0, 0.5)):
        expected = fh.distances(u.flatten(2), u[:2].flatten(2), points, norm=norm)
        assert_close(fh.distances(u, u[:2], sphere, norm=norm), expected)


def test_a_checkpoint_keeps_its_sphere():
    sphere = list(spheres())[1]
    u = torch.randn(6, 1, *sphere.shape)
    basis, loaded = fh.bases.Custom.from_data(u, sphere, 3), fh.bases.Custom(3)
    loaded.load_state_dict(basis.state_dict())
    c, query = torch.randn(1, 1, 3), fh.Sphere((9, 9), rule="midpoint")
    assert torch.equal(fh.synthesize(c, loaded, query), fh.synthesize(c, basis, query))


@pytest.mark.slow
def test_vorticity_in_a_whole_graph():
    sphere, winds = fh.Sphere((6, 12), rule="gauss"), torch.randn(2, 1, 1, 6, 12)

    def vorticity(east, north):
        return fh.curl(sphere.tangent(east, north), sphere)

    compiled = torch.compile(vorticity, fullgraph=True, backend="eager")
    assert_close(compiled(*winds), vorticity(*winds))

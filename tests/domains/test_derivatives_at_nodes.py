"""Derivatives of any order in the query, on a node of the domain and next to one."""

import math

import pytest
import torch
from numpy.polynomial import Legendre, Polynomial

import fredholm as fh
from fredholm.domains.axes.rules import NODE_COUNTS
from fredholm.ops.resampling import moved
from oracles import assert_close

F64 = torch.float64
OFFSETS = torch.tensor([0, 1e-16, -1e-13, 1e-10, -1e-8, 1e-6, 1e-4, -1e-2], dtype=F64)


def near(nodes):
    return (nodes.view(-1, 1) + OFFSETS).flatten()


def at(x):
    return fh.Points(x.view(len(x), -1), torch.ones(len(x), dtype=x.dtype), (-1, 2))


def derivatives(function, x, count=4):
    """Of orders 0 to `count`, for a function whose value i depends on x[i] alone."""
    x = x.clone().requires_grad_()
    found = [function(at(x)).flatten()]
    for _ in range(count):
        total = found[-1].sum() + 0 * x.sin().sum()
        found.append(torch.autograd.grad(total, x, create_graph=True)[0])
    return found


def wave(x, speed, order, phase=0.0):
    return speed**order * torch.cos(speed * x + phase + order * math.pi / 2)


def polynomial(series, x, order):
    return torch.from_numpy(series.deriv(order)(x.numpy()))


def test_the_second_derivative_of_a_sine_at_a_node():
    grid = fh.Grid(16, rule="left")
    u = torch.sin(2 * math.pi * grid.points.T[None])
    found = derivatives(lambda query: fh.resample(u, grid, query), torch.tensor([0.25], dtype=F64))
    assert found[2].item() == pytest.approx(-4 * math.pi**2, 1e-12)


@pytest.mark.parametrize("nodes", [1, 2, 7, 16])
def test_waves_up_to_the_nyquist_frequency(nodes, where):
    grid, speeds = fh.Grid(nodes, rule="left"), (nodes // 2, (nodes - 1) // 2)

    def exact(x, order):
        highest, lower = (2 * math.pi * k for k in speeds)
        return wave(x, highest, order) + wave(x, lower, order, 0.7)

    u, x = exact(grid.points.T[None], 0).to(where), near(grid.points)

    def function(query):
        return fh.resample(u, grid, query.to(where))

    for order, found in enumerate(derivatives(function, x)):
        assert_close(found, exact(x, order), 1e-10)


@pytest.mark.parametrize("stored", [False, True], ids=["resample", "from_values"])
@pytest.mark.parametrize("rule", [rule for rule in NODE_COUNTS if rule != "left"])
def test_polynomials_on_the_other_rules(rule, stored):
    grid, is_global = fh.Grid(9, rule=rule), rule in ("gauss", "clenshaw_curtis")
    series = Polynomial([1, -2, 3, 1, -1, 2, 1, -3, 2][: 9 if is_global else 4])
    u, x = polynomial(series, grid.points.T[None], 0), near(grid.points)
    basis = fh.bases.Custom.from_values(u[0], grid, orthonormalize=False)

    def function(query):
        one = torch.ones(1, 1, 1, dtype=F64)
        return fh.synthesize(one, basis, query) if stored else fh.resample(u, grid, query)

    for order, found in enumerate(derivatives(function, x)):
        assert_close(found, polynomial(series, x, order), 1e-9)


@pytest.mark.parametrize("rule", ["left", "gauss"])
def test_mixed_derivatives_in_forward_mode(rule):
    grid = fh.Grid((24, 25), rule=rule)

    def exact(x):
        return torch.sin(2 * math.pi * (x[..., 0] + x[..., 1]) + 0.3)

    def interpolated(x):
        return fh.resample(exact(grid.points).view(1, 1, 24, 25), grid, at(x[None])).sum()

    found, expected = (torch.func.jacfwd(torch.func.hessian(f)) for f in (interpolated, exact))
    assert_close(found(grid.points[90]), expected(grid.points[90]), 1e-9)


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_plane_through_scattered_points(repeats):
    points = torch.rand(40, 2, dtype=F64).repeat(repeats, 1)
    cloud, slope = at(points), torch.tensor([3.0, -2.0], dtype=F64)
    x = (points[:6, None] + OFFSETS[:, None]).flatten(0, 1)
    found = derivatives(lambda q: fh.resample((5 + points @ slope)[None, None], cloud, q), x, 3)
    assert_close(found[1], slope.expand_as(x), 1e-9)
    assert found[2].abs().max() < 1e-6 and found[3].abs().max() < 1e-4


def test_forward_mode_moves_a_query_that_lies_on_the_points():
    points = torch.rand(20, 1, dtype=F64)
    tangent = torch.func.jvp(
        lambda x: moved(3 * points.T[None], at(points), at(x)),
        (points,),
        (torch.ones_like(points),),
    )[1]
    assert_close(tangent, torch.full_like(tangent, 3), 1e-9)


SQRT2 = math.sqrt(2)
FUNCTIONS = {  # function 3 of each basis
    "Fourier": lambda x, order: SQRT2 * wave(x, 4 * math.pi, order),
    "Cosine": lambda x, order: SQRT2 * wave(x, 3 * math.pi, order),
    "Sine": lambda x, order: SQRT2 * wave(x, 4 * math.pi, order, -math.pi / 2),
    "Legendre": lambda x, order: polynomial(7**0.5 * Legendre.basis(3, (0, 1)), x, order),
}


@pytest.mark.parametrize("path", ["native", "matmul", "reference"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_query_of_a_finite_rank_layer(name, path, device):
    grid = fh.Grid(8, rule="gauss" if name == "Legendre" else "midpoint")
    layer = fh.nn.FiniteRank(1, 1, getattr(fh.bases, name)(5), "diagonal").to(device, F64)
    torch.nn.init.ones_(layer.weight)
    u = FUNCTIONS[name](grid.points.T[None], 0).to(device)
    x = near(torch.cat([grid.points[:, 0], torch.tensor([0, 0.25, 1])]))
    with fh.force_path(path):
        found = derivatives(lambda query: layer(u, grid, query.to(device)), x, 3)
    for order, values in enumerate(found):
        assert_close(values, FUNCTIONS[name](x, order), 1e-10)


@pytest.mark.parametrize("path", ["native", "reference"])
def test_a_wavelet_has_the_slope_of_the_cell_to_the_right(path):
    basis, coefficients = fh.bases.Wavelet(8, "db4"), torch.randn(1, 1, 8, dtype=F64)
    x, step = torch.arange(16, dtype=F64) / 16, 2.0**-20

    def function(x):
        return fh.synthesize(coefficients, basis, fh.Points(x.view(-1, 1), x.new_ones(16), (0, 1)))

    with fh.force_path(path):
        found = derivatives(lambda query: function(query.points), x, 2)
    assert_close(found[1], (function(x + step) - function(x)).flatten() / step, 1e-8)
    assert not found[2].any()

"""Searches, sums and equations in a box whose opposite faces are joined."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fredholm as fh
from integral_oracles import mlp_integrand, radial_integrand, sequential, with_parameters
from oracles import assert_close
from reduction_oracles import check_pairs, counts_of, nearest_image

K, F64 = fh.kernels, torch.float64


@given(
    st.integers(0, 999),
    st.lists(st.booleans(), min_size=1, max_size=3),
    st.sampled_from([0.05, 0.4, 1.3, 9.0, None]),
    st.sampled_from([1, 4, 30, 99, None]),
    st.sampled_from([1, 6]),
)
def test_a_search_finds_each_source_once_at_its_nearest_image(seed, flags, radius, count, power):
    torch.manual_seed(seed)
    d, count = len(flags), count or (3 if radius is None else None)
    bounds = [(-1.0, 0.0), (10.0, 13.0), (0.0, 0.2)][:d]
    lows, highs = torch.tensor(bounds, dtype=F64).T
    x, y = (lows + torch.rand(2, n, d, dtype=F64) ** power * (highs - lows) for n in (15, 60))
    weights = 1.0 * (torch.rand(2, 60) > 0.2)
    domain, query = fh.Points(y, weights.double(), bounds), fh.Points(x, x.new_ones(2, 15), bounds)
    found = fh.find_neighbors(domain, radius, query=query, count=count, periodic=flags)
    periods = ((highs - lows) * torch.tensor(flags)).tolist()
    gaps = (x[:, :, None] - nearest_image(x[:, :, None], y[:, None], periods)).norm(dim=3)
    gaps = gaps.where((weights[:, None] > 0) & (gaps <= (radius or math.inf)), math.inf)
    expected = gaps.sort(2).values[..., :count].flatten(0, 1)
    assert counts_of(found.edges, 30, 120).max() <= 1
    for i, row in enumerate(expected):
        own = found.indices[found.offsets[i] : found.offsets[i + 1]] - 60 * (i // 15)
        own = gaps.flatten(0, 1)[i, own]
        torch.testing.assert_close(own if count else own.sort().values, row[row.isfinite()])


@pytest.mark.parametrize("options", [{}, {"radius": 0.3}, {"radius": 0.8, "meshes": "xy"}], ids=str)
@pytest.mark.parametrize("periodic", [True, (False, True)])
@pytest.mark.parametrize("kind", ["radial", "formula", "network"])
def test_sums(kind, periodic, options, dtype):
    net, inputs = sequential([7, 4, 3]), ("x", "y", "u_y")
    kernel_of, terms_of, parameters = {
        "radial": (K.Cauchy, lambda a: radial_integrand("cauchy", a), [torch.tensor(0.3)]),
        "formula": (
            lambda: K.Linear(lambda x, y: (x * y).sum(-1)),
            lambda: lambda x, y, _, u: (x * y).sum(3, True) * u,
            [],
        ),
        "network": (
            lambda *p: K.MLP(with_parameters(net, p), inputs),
            lambda *p: mlp_integrand(with_parameters(net, p), inputs, ""),
            list(net.parameters()),
        ),
    }[kind]
    taken = check_pairs(kernel_of, terms_of, parameters, dtype, "cpu", periodic=periodic, **options)
    assert (kind == "network" and not options) or "tiled" not in taken


@pytest.mark.parametrize("options", [{}, {"radius": 0.25}, {"skip_self": True}], ids=str)
@pytest.mark.parametrize("bounds", [(0, 1), (1000.1, 1001.1)])
def test_a_sum_on_a_grid_commutes_with_a_roll(bounds, options, device):
    grid, u = fh.Grid((12, 8), bounds=bounds, rule="left"), torch.randn(1, 2, 12, 8, device=device)

    def summed(v):
        return fh.kernel_integral(K.Matern(0.3, 0.5), v, grid, periodic=True, **options)

    assert_close(summed(u.roll((5, 3), (2, 3))), summed(u).roll((5, 3), (2, 3)), 2e-5)


def test_both_ends_of_a_closed_grid_are_one_point():
    grid, kernel = (
        fh.Grid(11, bounds=(0.1, 0.8), rule="trapezoid"),
        K.Linear(lambda x, y: 1 / (x - y).abs()),
    )
    out = fh.kernel_integral(kernel, torch.ones(1, 1, 11), grid, periodic=True, skip_self=True)
    assert_close(out, torch.full_like(out, 2 * (1 + 1 / 2 + 1 / 3 + 1 / 4) + 1 / 5), 1e-5)


def test_a_periodic_list_makes_the_sum_periodic():
    mesh, u = fh.Points(torch.rand(40, 2), torch.rand(40), (0, 1)), torch.randn(1, 1, 40)
    graph = fh.find_neighbors(mesh, 0.3, periodic=True)
    expected = fh.kernel_integral(K.Gaussian(0.2), u, mesh, radius=0.3, periodic=True)
    assert_close(fh.kernel_integral(K.Gaussian(0.2), u, mesh, neighbors=graph), expected, 1e-6)


@pytest.mark.parametrize("count", [48, 600])
@pytest.mark.parametrize("radius", [None, 0.45])
def test_an_equation_divides_a_wave_by_one_less_its_multiplier(radius, count):
    grid = fh.Grid(count, rule="left")
    f = (4 * math.pi * grid.points.T[None]).sin()
    factor = 1 - 0.05 * math.sqrt(2 * math.pi) * math.exp(-((4 * math.pi * 0.05) ** 2) / 2)
    found = fh.solve(K.Gaussian(0.05), f, grid, radius=radius, periodic=True, tol=1e-11)
    assert_close(found.value, f / factor, 1e-9)
    other = fh.Grid(7, rule="midpoint")
    wave = (4 * math.pi * other.points.T[None]).sin()
    assert_close(found.at(other, wave), wave / factor, 1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"periodic": (True,)}, ValueError, "has 2 axes"),
        ({"periodic": 1.0}, TypeError, "periodic is 1.0"),
        ({"periodic": True, "causal": True}, ValueError, "no point comes before"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        fh.kernel_integral(
            K.Gaussian(1), torch.ones(1, 1, 3, 3), fh.Grid((3, 3), rule="left"), **options
        )


def test_points_need_bounds():
    with pytest.raises(ValueError, match="has no bounds"):
        fh.find_neighbors(fh.Points(torch.rand(5, 2), torch.ones(5)), 0.1, periodic=True)


def test_what_would_silently_lose_the_periods_is_refused():
    x, ones, side = torch.rand(9, 1), torch.ones(9), torch.tensor(1.0, requires_grad=True)
    plain, learnt = fh.Points(x, ones, (0, 1)), fh.Points(x * side, ones, (0, side))
    near, u = fh.find_neighbors(plain, 0.2), ones[None, None]
    with pytest.raises(ValueError, match="lacks the pairs across the faces"):
        fh.kernel_integral(K.Gaussian(0.1), u, plain, neighbors=near, periodic=True)
    with pytest.raises(ValueError, match="bounds is a tensor that needs a gradient"):
        fh.kernel_integral(K.Gaussian(0.1), u, learnt.to(F64), periodic=True)

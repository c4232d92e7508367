"""Many trigonometric modes on scattered points, through a grid."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fredholm as fh
import oracles
from fredholm.bases import Cosine, Fourier, Legendre, Product, Sine
from oracles import assert_close, assert_matches, random_points


@st.composite
def problems(draw, ranks):
    rank = draw(st.sampled_from(ranks))
    families = [draw(st.sampled_from([Fourier, Cosine, Sine])) for _ in range(rank)]
    basis = Product(*[f(draw(st.integers(1, [70, 14, 5, 2][rank - 1]))) for f in families])
    batch = draw(st.integers(1, 2))
    meshes = draw(st.sampled_from([(), (batch,)]))
    rows, count = ([19, 19, 5, 2][rank - 1], [200, 200, 40, 4][rank - 1])
    leading = (batch, draw(st.integers(1, rows)))
    return basis, leading, (*meshes, draw(st.integers(1, count)), rank)


def assert_matches_the_formula(device, dtype, basis, leading, shape):
    points = torch.randint(0, 4097, shape) / 1024 - 1  # whose place in the box is exact in float32

    def on_points(op):
        return lambda x, p: op(x, basis, fh.Points(p, torch.ones_like(p[..., 0]), (-1, 3)))

    u, c = torch.randn(*leading, shape[-2]), torch.randn(*leading, *basis.shape)
    for op, oracle, x in ((fh.analyze, oracles.analyze, u), (fh.synthesize, oracles.synthesize, c)):
        with fh.force_path("fft"), fh.record_paths() as taken:
            assert_matches(on_points(op), on_points(oracle), [x, points], dtype, device)
        assert {path for _, path in taken} <= {"fft"}


@pytest.mark.slow
@given(problems(ranks=(1, 2)))
def test_matches_the_formula_in_values_and_points(device, dtype, problem):
    assert_matches_the_formula(device, dtype, *problem)


@pytest.mark.release
@given(problems(ranks=(3, 4)))
def test_matches_it_on_more_axes(device, dtype, problem):
    """In float64 this takes about a minute, so each commit runs only the next test's cases."""
    assert_matches_the_formula(device, dtype, *problem)


@pytest.mark.slow
def test_matches_it_on_three_and_four_axes_on_every_back_end(device):
    families = [Cosine(5), Fourier(2), Sine(3), Fourier(2)]
    assert_matches_the_formula(device, torch.float64, Product(*families[:3]), (2, 3), (2, 20, 3))
    assert_matches_the_formula(device, torch.float32, Product(*families), (1, 1), (3, 4))


@pytest.mark.parametrize("basis", [Fourier((64, 64)), Cosine((32, 32, 32)), Sine(3000)], ids=str)
def test_many_modes_take_it_and_are_accurate_to_rounding(dtype, basis):
    domain = random_points(20_000, len(basis.shape), dtype=dtype)
    some = fh.Points(domain.points[:200].double(), domain.weights[:200].double(), (0, 1))
    c = torch.randn(1, 8, *basis.shape, dtype=dtype)
    with fh.record_paths() as taken:
        out = fh.synthesize(c, basis, domain)
    assert taken == [("expand_points", "fft")]
    exact = oracles.synthesize(c.double(), basis, some)
    # In float64, rounding the points' phases costs the oracle as much as the highest frequency.
    allowed = 1e-6 if dtype == torch.float32 else 2e-15 * max(basis.shape)
    assert (out[..., :200] - exact).norm() < allowed * exact.norm()


def test_a_query_outside_the_box_continues_the_functions(device):
    basis, grid = Product(Fourier(6), Sine(5), Cosine(4)), fh.Grid((8, 8, 8), rule="midpoint")
    layer = fh.nn.FiniteRank(1, 2, basis, "diagonal").to(device, torch.float64)
    u = torch.randn(1, 1, *grid.shape, dtype=torch.float64, device=device)
    query = random_points(50, 3, bounds=(-3, 4)).to(device)
    expected = layer(u, grid, query)
    with fh.force_path("fft"):
        assert_close(layer(u, grid, query), expected, 1e-11)


def test_clusters_ends_and_absent_points(device):
    points = torch.cat([torch.full((700, 2), 0.3), torch.tensor([[0.0, 1], [1, 0], [1, 1]])])
    weights, u = torch.rand(703), torch.randn(1, 3, 703, dtype=torch.float64)
    weights[5] = 0
    expected = oracles.analyze(u, Fourier((9, 9)), fh.Points(points.double(), weights, (0, 1)))
    points[5], u[..., 5] = math.nan, math.nan
    with fh.force_path("fft"):
        domain = fh.Points(points, weights, (0, 1)).to(device)
        assert_close(fh.analyze(u.to(device), Fourier((9, 9)), domain), expected)


def test_results_repeat_with_any_number_of_threads(threads):
    domain, u = random_points(30_000, 2, dtype=torch.float32), torch.randn(1, 5, 30_000)
    results = []
    for count in (2, 2, 1):
        threads(count)
        results.append(fh.analyze(u, Fourier((64, 64)), domain))
    assert torch.equal(results[0], results[1])
    assert_close(results[2], results[0])


def test_other_bases_keep_the_direct_sum():
    basis, domain = Product(Fourier(8), Legendre(3)), random_points(20, 2)
    with fh.force_path("fft"), fh.record_paths() as taken:
        fh.analyze(torch.randn(1, 1, 20), basis, domain)
    assert taken == [("project_points", "native")]

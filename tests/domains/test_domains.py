import copy
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import spatial
from torch.utils import _pytree as pytree

import fredholm as fh
from oracles import RULES, assert_close, valid_count

EXACT_DEGREE = dict(zip(RULES, [0, 1, 1, 3, 3, 5, 17, 9], strict=True))  # with nine nodes


@pytest.mark.parametrize("rule", RULES)
def test_rules_are_exact_to_their_degree_and_no_further(rule):
    grid = fh.Grid(9, rule=rule, bounds=(-1, 2))
    powers = torch.arange(EXACT_DEGREE[rule] + 2)[:, None]
    exact = (2.0 ** (powers + 1) - (-1.0) ** (powers + 1)).double() / (powers + 1)
    errors = (fh.integrate((grid.points.T**powers)[None], grid)[0] / exact[:, 0] - 1).abs()
    assert errors[:-1].max() < 1e-13 < 1e-9 < errors[-1]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 6, 50, 1001])
def test_weights_are_positive_and_sum_to_the_volume(rule, count):
    grid = fh.Grid(valid_count(rule, count), rule=rule, bounds=(1, 4))
    assert grid.weights.min() > 0 and grid.weights.sum().item() == pytest.approx(3, rel=1e-13)
    assert (grid.points[:, 0].diff() > 0).all()


@pytest.mark.parametrize("count", [1, 2, 7, 100])
def test_gauss_matches_numpy(count):
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(count))
    grid = fh.Grid(count, rule="gauss", bounds=(-1, 1))
    assert_close(grid.points[:, 0], nodes, 1e-14)
    assert_close(grid.weights, weights, 1e-12)


def test_grid_points_are_row_major_in_any_dimension():
    grid = fh.Grid((2, 3), rule="left", bounds=[(0, 2), (0, 3)])
    assert grid.points.tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2]]
    five = fh.Grid([2] * 5, rule="gauss")
    assert fh.integrate(five.points.prod(1).view(1, 1, *five.shape), five).item() == pytest.approx(
        2**-5
    )


def test_domains_are_immutable_pytrees():
    grid, points = (
        fh.Grid(4, rule="left", bounds=(0.1, 0.3)),
        fh.Points(torch.rand(5, 2), torch.rand(5), (0, 1)),
    )
    grid.weights.zero_()
    assert grid.weights.sum().item() == pytest.approx(0.2)
    for domain in (grid, points):
        with pytest.raises(AttributeError, match="immutable"):
            domain.bounds = None
        for twin in (
            pytree.tree_map(torch.clone, domain),
            copy.deepcopy(domain),
            pickle.loads(pickle.dumps(domain)),
        ):
            assert torch.equal(twin.points, domain.points) and twin.bounds == domain.bounds


def test_quadrature_weights_and_a_mesh_per_sample():
    y = torch.tensor([0, 0.25, 1])
    assert (
        fh.integrate(y[None, None], fh.Points(y[:, None], torch.tensor([0.125, 0.5, 0.375]))) == 0.5
    )
    y = torch.tensor([[0, 1, math.nan], [0, 1, 2]])
    meshes = fh.Points(y[..., None], torch.tensor([[0.5, 0.5, 0], [0.5, 1, 0.5]]))
    assert fh.integrate(y[:, None], meshes).tolist() == [[0.5], [2]]


def test_half_precision_sums_in_float32():
    grid = fh.Grid(100_000, rule="left")
    total = fh.integrate(torch.ones(1, 1, 100_000, dtype=torch.float16), grid)
    assert total.dtype == torch.float16 and total == 1
    assert (
        fh.Points(torch.rand(3, 1).half(), torch.ones(3)).to(torch.bfloat16).points.dtype
        == torch.float32
    )


def test_bad_weights_give_nan_where_they_cannot_be_read():
    def total(weights):
        return fh.integrate(torch.ones(1, 1, 2), fh.Points(torch.rand(2, 1), weights))

    good, bad = torch.vmap(total, randomness="same")(torch.tensor([[1.0, 2.0], [1.0, -2.0]]))
    assert good == 3 and bad.isnan()


def test_from_samples_shares_cells_and_takes_batches():
    points = torch.tensor([[0.5, 0.0, 0.5, 1.0], [0.0, 1.0, 2.0, 4.0]])[..., None]
    assert fh.Points.from_samples(points).weights.tolist() == [[0.25] * 4, [0.5, 1, 1.5, 1]]


def test_from_mesh_integrates_linear_functions_exactly():
    corners = torch.cartesian_prod(*[torch.tensor([0.0, 2.0])] * 3).double()
    vertices = torch.cat([corners, 2 * torch.rand(30, 3).double()]).requires_grad_()
    solid = torch.from_numpy(spatial.Delaunay(vertices.detach()).simplices)
    surface = torch.from_numpy(spatial.ConvexHull(vertices.detach()).simplices)
    for cells, size in ((solid, 8), (surface, 24)):
        mesh = fh.Points.from_mesh(vertices, cells)
        assert_close(fh.integrate(vertices.T[None], mesh), torch.full((1, 3), size).double())
    assert torch.autograd.gradcheck(lambda v: fh.Points.from_mesh(v, surface).weights, vertices)


def test_quadrature_nodes_is_sharp_for_the_left_rule():
    assert fh.quadrature_nodes(0.15, 3, rule="left") == 11
    assert fh.quadrature_nodes(0.1501, 3, rule="left") == 10
    grid = fh.Grid(10, rule="left")
    assert 1.5 - fh.integrate(3 * grid.points.T[None], grid).item() == pytest.approx(0.15)


@pytest.mark.parametrize("rule", RULES)
def test_quadrature_nodes_covers_the_worst_integrand_and_is_least(rule):
    def worst_error(count):
        # The integrand whose slope has the sign of the rule's error kernel.
        grid = fh.Grid(count, rule=rule, bounds=(1, 3))
        t = torch.linspace(1, 3, 400_001, dtype=torch.float64)
        reached = torch.cat([torch.zeros(1), grid.weights.cumsum(0)])[
            torch.searchsorted(grid.points[:, 0].contiguous(), t)
        ]
        slope = 1.5 * (t - 1 - reached).sign()
        f = torch.cat([torch.zeros(1), torch.cumulative_trapezoid(slope, t)])
        return abs(
            torch.trapezoid(f, t)
            - grid.weights @ torch.from_numpy(np.interp(grid.points[:, 0], t, f))
        )

    count = fh.quadrature_nodes(0.047, 1.5, rule=rule, bounds=(1, 3))
    step = valid_count(rule, count + 1) - count
    assert worst_error(count) < 0.047 < worst_error(count - step)

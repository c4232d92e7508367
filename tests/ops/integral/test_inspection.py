"""What a user's function does with its pairs: mixing them, being wide, or meeting x = y."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fredholm as fh
from fredholm.kernels import MLP, Laplace, Linear
from oracles import assert_close


def cloud(points):
    return fh.Points(points, torch.full((len(points),), 1 / len(points), dtype=points.dtype))


def distance(x, y):
    return (x - y).norm(dim=-1)


MIXING = {
    "mean": lambda x, y: torch.exp(-distance(x, y) / distance(x, y).mean()),
    "max": lambda x, y: distance(x, y) / distance(x, y).max(),
    "softmax": lambda x, y: distance(x, y).softmax(-1),
    "tril": lambda x, y: distance(x, y).tril(),
    "roll": lambda x, y: distance(x, y).roll(2, -1),
    "queries": lambda x, y: distance(x - x.mean(1, keepdim=True), y),
    "sources": lambda x, y: distance(x, y - y.mean(2, keepdim=True)),
}


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"radius": 0.3}, {"skip_self": True}])
@pytest.mark.parametrize("name", MIXING)
def test_a_function_that_mixes_pairs_is_refused(name, options):
    mesh, u = cloud(torch.rand(60, 1)), torch.ones(1, 1, 60)
    for call in (fh.kernel_integral, fh.solve):
        with pytest.raises(ValueError, match="depends on the other pairs"):
            call(Linear(MIXING[name]), u, mesh, **options)


def test_batch_normalisation_is_refused_only_while_it_trains():
    class Normalised(nn.BatchNorm1d):
        def forward(self, t):
            return super().forward(t.flatten(0, -2)).view(t.shape)

    kernel, grid = MLP(nn.Sequential(nn.Linear(4, 1), Normalised(1))), fh.Grid(9, rule="gauss")
    assert fh.kernel_integral(kernel.eval(), torch.ones(1, 1, 9), grid).isfinite().all()
    with pytest.raises(ValueError, match="batch normalisation"):
        fh.kernel_integral(kernel.train(), torch.ones(1, 1, 9), grid)


@pytest.mark.parametrize("options", [{}, {"causal": True, "skip_self": True}, {"radius": 0.3}])
def test_tiles_shrink_for_a_wide_function(options, monkeypatch):
    waves, sizes = torch.randn(1, 4096), []

    def k(x, y):
        features = torch.special.i0e((x - y) @ waves)
        sizes.append(features.numel())
        return features.mean(-1)

    mesh, u = cloud(torch.rand(90, 1)), torch.randn(1, 1, 90)
    expected = fh.kernel_integral(Linear(k), u, mesh, **options)
    assert max(sizes) <= 1 << 22
    monkeypatch.setattr("fredholm.ops.integral.plans.tiled.MOST_IN_TILE", 1 << 17)
    assert_close(fh.kernel_integral(Linear(k), u, mesh, **options), expected)


@pytest.mark.parametrize("path", [None, "reference", "multipole"])
@pytest.mark.parametrize("kernel", [Laplace(), Linear(lambda x, y: 1 / distance(x, y))])
def test_points_that_differ_by_rounding_are_one(kernel, path, dtype):
    x = 2 * torch.rand(300, 3, dtype=dtype) - 1
    x[0] = 0
    noisy = x + torch.finfo(dtype).eps * (2 * torch.rand_like(x) - 1)
    u, found = torch.rand(1, 1, 600, dtype=dtype), []
    options = {"skip_self": True, "tol": 1e-5 if path == "multipole" else None}
    for copy in (x, noisy):
        mesh = cloud(torch.cat([x, copy]))
        with fh.force_path(path):
            sums = [
                fh.kernel_integral(kernel, u, mesh, query=q, **options) for q in (None, cloud(copy))
            ]
        found.append(torch.cat(sums, 2))
    assert_close(*found, 1e-4)


def test_a_singular_solution_on_its_own_nodes_up_to_rounding():
    kernel, f = Linear(lambda x, y: -(x - y).abs().rsqrt()), torch.ones(1, 1, 51).double()
    solution = fh.solve(kernel, f, fh.Grid(51, rule="trapezoid", bounds=(-1, 1)), skip_self=True)
    for dtype in (torch.float32, torch.float64):
        again = solution.at(cloud(torch.linspace(-1, 1, 51, dtype=dtype)[:, None]))
        assert_close(again, solution.value, 1e-6)


def test_the_nodes_of_a_graded_mesh_stay_apart():
    t = torch.linspace(0, 1, 200) ** 5
    mesh, kernel = fh.Points.from_samples(t[:, None]), Linear(lambda x, y: (x - y).abs().rsqrt())
    matrix = (t[:, None] - t).abs().rsqrt().nan_to_num(posinf=0)
    found = fh.kernel_integral(kernel, torch.ones(1, 1, 200), mesh, skip_self=True)
    assert_close(found[0, 0], matrix @ mesh.weights)
    assert float(found[0, 0, 0]) == pytest.approx(2, abs=math.sqrt(1e-3))


def test_a_random_kernel_has_integrals_but_no_equation():
    kernel = Linear(lambda x, y: nn.functional.dropout(distance(x, y), 0.3))
    grid, u = fh.Grid(20, rule="gauss"), torch.ones(1, 1, 20)
    assert fh.kernel_integral(kernel, u, grid).isfinite().all()
    with pytest.raises(ValueError, match="is random"):
        fh.solve(kernel, u, grid)


@pytest.mark.parametrize(
    "k",
    [
        lambda x, y: torch.cdist(x[:, :, 0], y[:, 0]),
        lambda x, y: torch.cdist(x.squeeze(2), y.squeeze(1)),
    ],
)
def test_a_function_that_needs_rows_and_columns_gets_no_list_of_pairs(k):
    mesh, u, kernel = cloud(torch.rand(30, 2)), torch.ones(1, 1, 30), Linear(k)
    assert_close(fh.kernel_integral(kernel, u, mesh), fh.kernel_integral(Linear(distance), u, mesh))
    with pytest.raises(ValueError, match="lists of pairs"):
        fh.kernel_integral(kernel, u, mesh, skip_self=True)


def test_a_rank_among_the_queries_is_refused():
    def k(x, y):
        r = distance(x, y)
        return r <= r.kthvalue(min(20, x.shape[1]), 1, keepdim=True).values

    with pytest.raises(ValueError, match="depends on the other pairs"):
        fh.kernel_integral(Linear(k), torch.ones(1, 1, 99), cloud(torch.rand(99, 2)))


def test_the_first_use_may_lie_in_a_checkpoint():
    a, mesh = torch.ones((), requires_grad=True), cloud(torch.rand(30, 2))
    kernel, grads = Linear(lambda x, y: torch.special.i0e(a * distance(x, y))), []
    for call in (functools.partial(checkpoint, use_reentrant=False), lambda f, *args: f(*args)):
        out = call(fh.kernel_integral, kernel, torch.ones(1, 1, 30), mesh)
        grads += torch.autograd.grad(out.sum(), a)
    assert_close(*grads)


@pytest.mark.parametrize("dimension", [2, 3])
def test_a_seam_in_a_large_mesh_is_joined(dimension, dtype):
    x, u = torch.rand(3000, dimension, dtype=dtype), torch.rand(1, 1, 6000, dtype=dtype)
    noisy, found = x + torch.finfo(dtype).eps * (2 * torch.rand_like(x) - 1), []
    for copy in (x, noisy):
        mesh = cloud(torch.cat([x, copy]))
        sums = [fh.kernel_integral(Laplace(), u, mesh, query=q) for q in (None, cloud(noisy))]
        found.append(torch.cat(sums, 2))
    assert_close(*found, 1e-4)


@pytest.mark.parametrize("count", [50, 3000])
def test_a_term_without_its_feature_axis_is_named(count):
    kernel = fh.kernels.Urysohn(lambda x, y, v: v - (x - y).square().sum(-1))
    with pytest.raises(ValueError, match="lost its last axis"):
        fh.kernel_integral(kernel, torch.ones(1, 1, count), fh.Grid(count, rule="left"))

"""Outliers and far clusters change neither the results of a search nor its counted work."""

import pytest
import torch

import fredholm as fh
from fredholm.ops.dispatch import backend
from fredholm.ops.pairs import Pairs
from fredholm.ops.radial.native import Layout
from fredholm.ops.search.cell_list import CellList, surely_near
from fredholm.ops.search.kd_tree import kd_order, kd_order_by_sorting
from oracles import assert_close

SHAPES = ["one at 1e6", "one at -1e12", "a hundred strays", "far clusters"]


def cloud(shape, count, dimension):
    """Most points have the density of `count` in the unit box, and lie in three axes at most."""
    points = torch.rand(count, dimension, dtype=torch.float64)
    points[:, :-3] = 0
    if shape.startswith("one at"):
        points[count // 2] = float(shape.split()[-1])
        points[count // 2, -3:] /= 2
    elif shape == "a hundred strays":
        points[:100] = 1e9 * torch.randn(100, dimension)
    elif shape == "far clusters":
        centres = torch.tensor([0, 1e3, -1e6, 1e9, 1e12], dtype=torch.float64)
        points = points * 5 ** (-1 / min(3, dimension)) + centres[torch.arange(count) % 5, None]
    return points


def even(points):
    return fh.Points(points, points.new_ones(len(points)))


def distances_taken(points, radius):
    """By the cell list, which compares each query with all sources in its runs of cells."""
    present = torch.ones(1, len(points), dtype=torch.bool)
    finder = CellList(points[None], points[None], present, present, points.new_full((1,), radius))
    cells, shifts = finder._arrays[2], finder._sizes[3]
    ends = [[torch.searchsorted(cells, cells + s + side) for side in (0, 3)] for s in shifts]
    return sum(int((end - begin).sum()) for begin, end in ends)


@pytest.mark.parametrize("dimension", [1, 2, 3, 5])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_work_of_a_radius_search(shape, dimension):
    radius = (4 / 20_000) ** (1 / min(3, dimension))
    usual, taken = (distances_taken(cloud(s, 20_000, dimension), radius) for s in ("even", shape))
    assert taken < 1.2 * usual < 20_000 * 150


@pytest.mark.parametrize("dimension", [1, 3, 5])
def test_pairs_are_found_across_every_fold_of_the_cells(dimension, device, monkeypatch):
    monkeypatch.setattr("fredholm.ops.search.cell_list._MAX_CELLS", 3)
    points = torch.randn(400, dimension).double() * 2
    points[:100] += 1e9
    points[100:120, 0] = 1e305
    found = fh.find_neighbors(even(points).to(device), 0.9).to("cpu")
    pairs = torch.repeat_interleave(found.offsets.diff()) * 400 + found.indices
    near = (points[:, None] - points).norm(dim=2) <= 0.9
    assert torch.equal(pairs.sort().values, near.flatten().nonzero()[:, 0])


def test_an_outlier_does_not_widen_the_radius():
    points = torch.arange(100.0).double()[:, None] * 1.001
    points[50] = 1e15
    assert len(fh.find_neighbors(even(points), 1).indices) == 100


def test_an_outlier_does_not_get_a_search_refused():
    points = torch.arange(100.0).double().view(1, 100, 1)
    points[0, 0] = -1e30
    present = torch.ones(1, 100, dtype=torch.bool)
    assert surely_near(points, points, present, present, points.new_full((1,), 0.5), 100) == 100


@pytest.mark.parametrize("order_of", [kd_order, kd_order_by_sorting])
@pytest.mark.parametrize("count", [1, 4, 5, 64, 333, 5000])
def test_a_plane_across_its_longest_axis_parts_each_run(order_of, count, dtype, threads):
    threads(2)
    points = torch.randn(2, count, 3, dtype=dtype) ** 3
    points[1, ::3] = torch.inf
    order = order_of(points, 4)
    assert torch.equal(order.sort().values, torch.arange(count).expand(2, -1))
    for mesh in points.take_along_dim(order[..., None], 1):
        is_present = mesh[:, 0].isfinite()
        assert is_present[: int(is_present.sum()) // 4 * 4].all()
        assert not is_present[-(-int(is_present.sum()) // 4) * 4 :].any()
        present = mesh[is_present]
        for length in (8, 16, 128, 4096, 8192):
            for run in (run for run in present.split(length) if len(run) > length // 2):
                keys = run[:, (run.amax(0) - run.amin(0)).argmax()]
                assert keys[: length // 2].max() <= keys[length // 2 :].min()


def layout_of(points, support):
    scale = points.new_full(points.shape[1:], 1 / support)
    return Layout(points[None], points[None], scale, Pairs(), "wendland")


def tiles_taken(layout, support):
    """For each tile of queries, on average: the boxes that it tests, and the tiles that it sums."""
    own, (boxes, leaves, top) = layout.query_boxes.boxes[0], layout.source_boxes
    levels = boxes[0].split([leaves >> level for level in range(top + 1)])
    tile, node, tests = torch.arange(len(own)), torch.zeros(len(own), dtype=torch.int64), 0
    for level in range(top, -1, -1):
        if level < top:
            tile, node = tile.repeat(2), torch.cat([2 * node, 2 * node + 1])
        tests += len(tile)
        a, b = own[tile], levels[level][node]
        is_near = (a[:, 0] - b[:, 1]).maximum(b[:, 0] - a[:, 1]).clamp(min=0).norm(dim=1) <= support
        tile, node = tile[is_near], node[is_near]
    return tests / len(own), len(tile) / len(own)


@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_work_of_wendland(shape, dimension):
    support = (4 / 50_000) ** (1 / dimension)
    layouts = (layout_of(cloud(s, 50_000, dimension), support) for s in ("even", shape))
    usual, taken = (tiles_taken(layout, support) for layout in layouts)
    assert usual[1] < 3**dimension
    assert taken[0] < 1.5 * usual[0] and taken[1] < 1.5 * usual[1]


def test_the_boxes_that_wendland_tests_grow_like_the_logarithm():
    few, many = (
        tiles_taken(layout_of(cloud("even", n, 2), 2 / n**0.5), 2 / n**0.5)[0]
        for n in (16_000, 256_000)
    )
    assert many < 1.5 * few


@pytest.mark.parametrize("call", ["integral", "solve"])
def test_padding_is_no_cluster_for_wendland(call, monkeypatch):
    def results(count):
        domain = fh.Points(points[:count], (torch.arange(count) < 3000) / 3000)
        function = fh.kernel_integral if call == "integral" else lambda *a: fh.solve(*a).value
        return function(fh.kernels.Wendland(0.02), u[..., :count], domain)[..., :3000]

    points, u, layouts, run = torch.rand(9000, 2), torch.randn(1, 1, 9000), [], Layout.run
    expected = results(3000)
    monkeypatch.setattr(Layout, "run", lambda own, *args: (layouts.append(own), run(own, *args))[1])
    assert_close(results(9000), expected)
    assert max(tiles_taken(layout, 0.02)[1] for layout in layouts) < 9


def test_wendland_never_looks_below_a_box_out_of_reach(device):
    points = torch.arange(512.0, device=device)[:, None]
    layout, values = layout_of(points, 0.5), torch.ones(1, 1, 512, device=device)
    assert layout.run(values).eq(1).all()
    layout.source_boxes.boxes[0, -2] += 1e6  # the upper half of the points, below the root
    assert layout.run(values).flatten().tolist() == [1] * 256 + [0] * 256


@pytest.mark.parametrize("causal", [False, "strict"])
@pytest.mark.parametrize("shape", SHAPES)
def test_wendland_and_its_gradients(shape, causal, device):
    leaves = cloud(shape, 700, 2).requires_grad_(), torch.randn(1, 2, 700).double().requires_grad_()
    results = []
    for path, place in (("native", device), ("reference", "cpu")):
        with fh.force_path(path):
            domain, u = even(leaves[0].to(place)), leaves[1].to(place)
            out = fh.kernel_integral(fh.kernels.Wendland(0.08), u, domain, causal=causal)
            results.append((out, *torch.autograd.grad(out.sin().sum(), leaves)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_wendland_orders_its_points_once_if_the_queries_are_the_sources(monkeypatch):
    call, called = backend.call, []
    monkeypatch.setattr(backend, "call", lambda *args: (called.append(args[0]), call(*args))[1])
    fh.kernel_integral(fh.kernels.Wendland(0.1), torch.ones(1, 1, 200), even(torch.rand(200, 2)))
    assert called == ["kd_order", "radial"]

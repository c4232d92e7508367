"""The parts of a fast sum, each against its twin or its definition."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fredholm as fh
from fredholm.kernels.profiles import PROFILES
from fredholm.ops.blocks import MOST_QUERIES, Blocks
from fredholm.ops.formula.cuda_source import OPERAND_COUNTS
from fredholm.ops.formula.graph import ONE, OPERATIONS, exactly, in_order
from fredholm.ops.formula.lowering import COMPOSITE
from fredholm.ops.summation import direct, passes, polynomials
from fredholm.ops.summation.gap_kernel import gap, kernel_of, reflected, values_at
from fredholm.ops.summation.roughness import _Cells
from fredholm.ops.summation.tree import DEEPEST, trees_of
from oracles import assert_close
from summation_cases import F64, KERNELS, SETS, exact, fast, mesh_of, points_of, relative

# Runs of queries with runs of sources. Some of those adjoin, and one is longer than a tile.
QUERIES = torch.tensor([[0, 1], [3, 200], [3, 200], [3, 200], [200, 233], [200, 233]])
SOURCES = torch.tensor([[5, 6], [140, 300], [0, 7], [7, 70], [299, 300], [2, 66]])


@pytest.mark.parametrize(
    ("recipe", "dimension", "parameters", "channels"),
    [
        *[(f"laplace{step}", d, 0, 1) for step in ("", "|G", "|G|T") for d in (2, 3)],
        *[(name, 1 + k % 3, 1, 1 + 3 * k) for k, name in enumerate(PROFILES)],
        ("matern32|G", 3, 3, 9),
        ("gaussian|T|G|T", 1, 1, 3),
        ("cauchy|P0", 3, 1, 2),
        ("wendland|P1", 2, 2, 5),
        ("laplace|G|T|G", 3, 0, 1),
        ("gaussian|A", 2, 1, 37),
    ],
)
def test_sums_over_blocks(recipe, dimension, parameters, channels, device, dtype):
    kernel = kernel_of(recipe, dimension, parameters, dtype)
    x, y = torch.rand(240, dimension, dtype=dtype), torch.rand(300, dimension, dtype=dtype)
    y[10] = x[5]
    scale = 1 + torch.rand(1, parameters, dtype=dtype) if parameters else None
    values, blocks = (
        torch.randn(300, kernel.inputs, channels, dtype=dtype),
        Blocks.of_rectangles(QUERIES, SOURCES),
    )
    expected = torch.ones(240, kernel.outputs, channels, dtype=F64)
    for rows, columns in blocks.listed():
        given = (x[None, rows], y[None, columns], scale, values[None, columns])
        expected[rows] += direct.twin_sum(*[t if t is None else t.double() for t in given], kernel)[
            0
        ]
    out = torch.ones_like(expected, dtype=dtype, device=device)
    moved = [t if t is None else t.to(device) for t in (x, y, scale, values, *blocks)]
    numbers = [] if moved[2] is None else moved[2][0].tolist()
    direct.add_blocks(kernel, *moved[:3], numbers, moved[3], [Blocks(*moved[4:])], out)
    assert_close(out, expected)


def test_blocks_cover_their_rectangles_once():
    covered, blocks = torch.zeros(240, 300), Blocks.of_rectangles(QUERIES, SOURCES)
    for rows, columns in blocks.listed():
        assert rows.stop - rows.start <= MOST_QUERIES
        covered[rows, columns] += 1
    for (top, bottom), (left, right) in zip(QUERIES.tolist(), SOURCES.tolist(), strict=True):
        covered[top:bottom, left:right] -= 1
    assert not covered.any() and len(blocks.runs) == 5


@pytest.mark.parametrize(
    ("dimension", "degree", "rows"), [(1, 0, 1), (1, 64, 2), (2, 17, 7), (3, 6, 5)]
)
def test_expansions(dimension, degree, rows, device, dtype):
    runs = torch.tensor([[2, 0, 1], [0, 1, 150], [3, 160, 193]], device=device)
    centres = torch.rand(3, dimension, dtype=F64, device=device) / 8
    leaves, terms = passes.Leaves(runs, centres, 1.0), polynomials.count_terms(dimension, degree)
    points = torch.rand(200, dimension, dtype=dtype).to(device)
    values, expansions = torch.randn(200, rows).to(points), torch.randn(4, rows, terms).to(points)

    def both_ways():
        moments, sums = torch.zeros_like(expansions), values.clone()
        passes.write_moments(leaves, degree, points, values, moments)
        passes.add_values(leaves, degree, points, expansions, sums)
        return moments, sums

    with fh.force_path("matmul"):
        expected = both_ways()
    for pair in zip(both_ways(), expected, strict=True):
        assert_close(*pair, tolerance=1e3 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_a_childs_polynomials_give_its_parents(dimension):
    inside = 2 * torch.rand(9, dimension, dtype=F64) - 1
    children = polynomials.lattice(dimension, 0, 1)
    for child, shift in zip(children, polynomials.shifts(dimension, 5), strict=True):
        parents = polynomials.basis_at((inside + 2 * child - 1) / 2, 5)
        assert_close(polynomials.basis_at(inside, 5) @ shift.T, parents)


@pytest.mark.parametrize("name", ["double", "skewed"])
def test_translation_by_products_matches_the_native_one(name, monkeypatch):
    mesh, u = mesh_of("clusters", 900, 2), torch.randn(2, 3, 900, dtype=F64)
    native, translated = fast(KERNELS[name][0], u, mesh, 1e-4)[0], passes.translated

    def by_products(*args):
        with fh.force_path("matmul"):
            return translated(*args)

    monkeypatch.setattr(passes, "translated", by_products)
    assert_close(fast(KERNELS[name][0], u, mesh, 1e-4)[0], native)


def test_channels_beyond_the_budget_go_in_turns(monkeypatch):
    monkeypatch.setattr("fredholm.ops.summation.far_field._MOST_NUMBERS", 1)
    kernel, mesh, u = (
        KERNELS["double"][0],
        mesh_of("cube", 500, 2),
        torch.randn(3, 1, 500, dtype=F64),
    )
    out, plans = fast(kernel, u, mesh, 1e-4)
    assert plans == ["multipole"] and relative(out, exact(kernel, u, mesh)) <= 1e-4


@given(st.sampled_from(SETS), st.integers(1, 3), st.integers(40, 300), st.sampled_from([0, -7e8]))
def test_boxes_hold_their_points_on_every_level(kind, dimension, count, shift):
    torch.manual_seed(count)
    points = points_of(kind, count, dimension) + shift
    (tree,), _ = trees_of(points, points, points.new_empty(0))
    assert torch.equal(tree.restored(tree.points), points)
    assert tree.summed(torch.ones(count, 1)).sum() == count
    boxes = tree.root()
    for level in range(1, DEEPEST + 1):
        boxes, _ = tree.children(boxes, level)
        centres = tree.centres(boxes.places, level).repeat_interleave(boxes.counts, 0)
        slack = 2 * torch.finfo(F64).eps * points.abs().max()
        assert (tree.points - centres).abs().max() <= tree.cube.side_at(level + 1) + slack
        assert len(boxes.places.unique(dim=0)) == len(boxes.places)


@pytest.mark.parametrize("recipe", ["laplace|G", "matern52|G|G", "cauchy|P1"])
def test_reflection(recipe):
    kernel = kernel_of(recipe, 2, 0 if "laplace" in recipe else 2, F64)
    gaps, nodes = torch.randn(2, 20, dtype=F64), kernel.components
    found = values_at([*map(reflected, nodes)], gaps.unbind(), (0.7, 1.3))
    assert_close(torch.stack(found), torch.stack(values_at(nodes, (-gaps).unbind(), (0.7, 1.3))))
    assert len(kernel.both_ways) == len(nodes)


@pytest.mark.parametrize("recipe", ["bessel", "gaussian|X", "gaussian|P3", "laplace"])
def test_a_damaged_recipe_is_refused(recipe):
    with pytest.raises(ValueError, match="kernel"):
        kernel_of(recipe, 2, 1, F64)


@pytest.mark.parametrize("op", sorted(OPERATIONS))
def test_the_range_of_each_operation_holds_its_values(op):
    a, b = gap(0) * 3 + gap(1), gap(1) * gap(0) - 0.3
    count = (OPERAND_COUNTS | COMPOSITE)[op]
    node = exactly(op, [a, ONE] if "bessel" in op else [a, b, -a][:count])
    corners, side = 4 * torch.rand(200, 2, dtype=torch.float64) - 2, 0.2
    with np.errstate(all="ignore"):
        found = _Cells(in_order([node]), (), corners.numpy(), side)._ranges()[node]
    gaps = corners + side * torch.rand(30, 200, 2)
    values = values_at([node], gaps.unbind(2), ())[0].numpy()
    slack = 1e-9 * (1 + np.abs(values))
    assert not ((values < found.low - slack) | (values > found.high + slack)).any()

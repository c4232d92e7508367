"""The weights of meshes with any cells, against closed forms."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fredholm as fh
from mesh_cases import KINDS, SQUARE, one_cell, shape_of

# The volume and the centroid of each shape in `one_cell`.
EXACT = {
    "line": (1, [1 / 2]),
    "triangle": (1 / 2, [1 / 3] * 2),
    "quad": (1, [1 / 2] * 2),
    "tetra": (1 / 6, [1 / 4] * 3),
    "hexahedron": (1, [1 / 2] * 3),
    "wedge": (1 / 2, [1 / 3, 1 / 3, 1 / 2]),
    "pyramid": (1 / 3, [1 / 2, 1 / 2, 1 / 4]),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("extra_axes", [0, 1])
def test_linear_functions_are_exact_on_a_sheared_cell(kind, extra_axes):
    nodes, cells = one_cell(kind)
    shear = torch.randn(nodes.shape[1], nodes.shape[1] + extra_axes).double()
    volume, centroid = EXACT[shape_of(kind)]
    volume *= (shear @ shear.T).det().sqrt()
    mesh = fh.Points.from_mesh(nodes @ shear + 5, cells)
    assert (mesh.weights > 0.01 * volume / len(nodes)).all()
    assert_close(mesh.weights.sum(), volume)
    assert_close(mesh.weights @ mesh.points / volume, shear.new_tensor(centroid) @ shear + 5)
    assert list(mesh.cells) == [kind]


@pytest.mark.parametrize("kind", [k for k in KINDS if k[-1].isdigit() and k != "line3"])
def test_weights_follow_a_curved_cell(kind):
    nodes, cells = one_cell(kind)
    volume, centroid = EXACT[shape_of(kind)]
    # The map has the determinant 1 + 0.6 x, and every second-order cell holds it exactly.
    bent = nodes.clone()
    bent[:, 0] += 0.3 * nodes[:, 0] ** 2
    bent[:, 1] += 0.5 * nodes[:, 0] ** 2
    weights = fh.Points.from_mesh(bent, cells).weights
    assert (weights > 0).all()
    assert weights.sum().item() == pytest.approx(volume * (1 + 0.6 * centroid[0]), rel=1e-12)


def test_a_parabola_has_its_length():
    nodes = torch.tensor([[0.0, 0.0], [1.0, 1.0], [0.5, 0.25]]).double()
    weights = fh.Points.from_mesh(nodes, one_cell("line3")[1]).weights
    assert weights.sum().item() == pytest.approx(5**0.5 / 2 + math.asinh(2) / 4, rel=1e-7)


@pytest.mark.parametrize("kind", ["line3", "quad9", "hexahedron27"])
def test_full_second_order_boxes_get_simpsons_rule(kind):
    nodes, cells = one_cell(kind)
    expected = torch.where(nodes == 0.5, 4, 1).double().div(6).prod(1)
    assert_close(fh.Points.from_mesh(nodes, cells).weights, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_differentiable(kind):
    nodes, cells = one_cell(kind)
    nodes = (nodes + 0.02 * torch.randn(2, *nodes.shape)).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda v: fh.Points.from_mesh(v, cells).weights, nodes, fast_mode=True
    )


@pytest.mark.parametrize(
    ("kind", "between"),
    [
        ("wedge18", "01 02 03 12 14 25 34 35 45 0143 0253 1254"),
        ("pyramid14", "01 03 04 12 14 23 24 34 0123"),
    ],
)
def test_the_cells_that_meshio_leaves_in_gmshs_order(kind, between):
    corners = one_cell(shape_of(kind))[0]
    others = [corners[[int(end) for end in ends]].mean(0) for ends in between.split()]
    nodes, cells = one_cell(kind)
    mesh = fh.Points.from_mesh(torch.cat([corners, torch.stack(others)]), cells)
    same = torch.cdist(mesh.points, nodes).argmin(1)
    assert_close(mesh.weights, fh.Points.from_mesh(nodes, cells).weights[same])


@pytest.mark.parametrize("axes", [2, 3])
def test_a_concave_quadrilateral_has_its_area(axes):
    dart = torch.tensor([[0.0, 0, 0], [4, 0, 0], [0.25, 0.25, 0], [0, 4, 0]])[:, :axes]
    weights = fh.Points.from_mesh(dart, one_cell("quad")[1]).weights
    assert (weights > 0).all() and weights.sum().item() == pytest.approx(1)


def test_only_the_highest_dimension_of_a_mixture_counts():
    vertices = torch.cat([one_cell("hexahedron")[0], torch.tensor([[0.5, 0.5, 4], [math.nan] * 3])])
    cells = {
        "vertex": np.array([[9]]),
        "line4": np.array([[0, 1, 2, 9]]),
        "quad": np.array([[0, 1, 2, 3]]),
        "wedge": np.array([[0, 1, 2, 4, 5, 6], [0, 3, 2, 4, 7, 6]]),
        "pyramid": torch.tensor([[4, 5, 6, 7, 8]]),
        "tetra": np.zeros((0, 4)),
    }
    mesh = fh.Points.from_mesh(vertices, cells)
    assert mesh.weights.sum().item() == pytest.approx(2) and mesh.weights[9] == 0
    assert [block.shape for block in mesh.cells.values()] == [(2, 6), (1, 5)]
    assert mesh.normals is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("indices", [">i4", "u1", ">u8", "i2", torch.uint8, torch.int32], ids=str)
def test_arrays_as_readers_give_them(indices):
    vertices = np.asfortranarray(SQUARE.numpy().astype(">f4"))
    vertices.flags.writeable = False
    cells = np.array([[3, 2, 1, 0]])[:, ::-1]
    cells = cells.astype(indices) if isinstance(indices, str) else torch.arange(4)[None].to(indices)
    mesh = fh.Points.from_mesh(vertices, {"quad": cells})
    assert_close(mesh.weights, torch.full((4,), 0.25))
    assert mesh.normals.tolist() == [[0, 0, 1]] * 4
    cells[0, 0] = 3
    assert mesh.cells["quad"].tolist() == [[0, 1, 2, 3]]


def test_many_cells_are_measured_in_pieces():
    grid = fh.Grid((42, 41, 40), rule="trapezoid", bounds=[(0, 1), (0, 1e-9), (5, 7)])
    numbers = torch.arange(len(grid.points)).view(grid.shape)
    corners = one_cell("hexahedron")[0].long().tolist()
    cells = torch.stack([numbers[i:, j:, k:][:41, :40, :39].flatten() for i, j, k in corners], 1)
    weights = fh.Points.from_mesh(grid.points, {"hexahedron": cells}).weights
    assert_close(weights, grid.weights, rtol=1e-10, atol=0)


def test_thin_and_far_cells_are_not_flat():
    for scale, shift in itertools.product((1, 1e-12), (0, 1e5)):
        vertices = SQUARE[:, :2].float() * torch.tensor([1, scale]) + torch.tensor([shift, 0])
        weights = fh.Points.from_mesh(vertices, one_cell("quad")[1]).weights
        assert weights.sum().item() == pytest.approx(scale, rel=1e-6, abs=0)


def test_a_flat_mesh_gives_nan_where_it_cannot_raise():
    meshes = torch.stack([SQUARE, 0 * SQUARE])
    good, flat = torch.vmap(lambda v: fh.Points.from_mesh(v, one_cell("quad")[1]).weights)(meshes)
    assert_close(good.sum().item(), 1.0)
    assert flat.isnan().all()


FOUR = torch.arange(4)[None]
TILTED = (
    SQUARE @ torch.tensor([[0.3, 0.7, 0.1], [0.9, -0.2, 0.6], [0, 0, 0]]).double() + 3
).float()
ERRORS = {
    r"tetra cells that all have no volume.*\{'quad': cells\}": (SQUARE, FOUR),
    "no volume.*quadrilaterals": (TILTED, FOUR),
    r"\(1, 4\).*\{'quad': cells\}": (SQUARE[:, :2], FOUR),
    r"\{'line3': cells\}": (one_cell("line3")[0].expand(3, 2), FOUR[:, :3]),
    "in order around": (SQUARE, {"quad": FOUR[:, [0, 1, 3, 2]]}),
    r"line cells that all have no volume.*\(2, 4, 3\)": (
        torch.stack([SQUARE, SQUARE * 0]),
        FOUR.view(2, 2),
    ),
    r"cells\['quad'\] has indices from 1 to 4": (SQUARE, {"quad": FOUR + 1}),
    r"cells\['quad'\] has shape \(4, 1\)": (SQUARE, {"quad": FOUR.T}),
    r"cells\['quad'\] is float64": (SQUARE, {"quad": FOUR.double().numpy()}),
    r"cells\['tetra'\] has 3 dimensions": (SQUARE[:, :2], {"tetra": FOUR}),
    "the type 'quad25'": (SQUARE, {"quad25": FOUR, "triangle": FOUR[:, :3]}),
    "the type 'quads'": (SQUARE, {"quads": FOUR}),
    "the key 9": (SQUARE, {9: FOUR}),
    "no lines, faces or solids": (SQUARE, {"vertex": FOUR.T}),
    r"cells has shape \(0, 3\)": (SQUARE, FOUR[:0, :3]),
    "cells is list.*cells_dict": (SQUARE, [("quad", FOUR)]),
    "vertices gives some cells the size nan": (SQUARE / 0, {"quad": FOUR}),
    r"Pass vertices\[..., :2\]": (SQUARE, {"quad": FOUR}, [(0, 1), (0, 1)]),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_meshes_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        fh.Points.from_mesh(*ERRORS[message])

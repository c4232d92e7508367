"""The normals of curves and surfaces."""

import math

import pytest
import torch
from torch.testing import assert_close

import fredholm as fh
from fredholm.domains.meshes.orientation import orientation
from mesh_cases import SQUARE, one_cell, polygon, sphere

ROUND = {"polygon": lambda: polygon(40), "sphere": lambda: sphere(200)}


def normals_of(vertices, cells):
    return fh.Points.from_mesh(vertices, cells).normals


def partly_turned(cells, share):
    return torch.where(torch.rand(len(cells), 1) < share, cells.flip(1), cells)


def sheet(points):
    """The vertices and quadrilaterals of an (m, n, 3) array."""
    k = torch.arange(points[..., 0].numel()).view(points.shape[:2])
    quads = torch.stack([k[:-1, :-1], k[1:, :-1], k[1:, 1:], k[:-1, 1:]], 2).flatten(0, 1)
    return points.flatten(0, 1), quads


def angles(first, second, dtype=torch.float64):
    axes = [torch.linspace(0, end, 25, dtype=dtype) for end in (first, second)]
    return torch.meshgrid(*axes, indexing="ij")


@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize("name", ROUND)
def test_closed_meshes_face_outward_in_any_order(name, share):
    vertices, cells = ROUND[name]()
    assert_close(
        normals_of(vertices + 100, partly_turned(cells, share)), vertices, atol=0.05, rtol=0
    )


@pytest.mark.parametrize("name", ROUND)
def test_repeated_vertices_change_nothing(name):
    vertices, cells = ROUND[name]()
    cells = partly_turned(cells, 0.7)
    clean = fh.Points.from_mesh(vertices, cells)
    soup = fh.Points.from_mesh(
        vertices[cells.flatten()], torch.arange(cells.numel()).view_as(cells)
    )
    assert_close(soup.normals, clean.normals[cells.flatten()])
    assert_close(cells.flatten().bincount(soup.weights), clean.weights)


@pytest.mark.parametrize("name", ROUND)
def test_the_wall_of_a_hole_faces_into_it(name):
    vertices, cells = ROUND[name]()
    # A shell, an island in its hole, a separate body, and one in the corner of the shell's box.
    bodies = [(1, 0, 1), (0.6, 0, -1), (0.2, 0.1, 1), (0.5, 3, 1), (0.05, 0.85, 1)]
    normals = normals_of(
        torch.cat([radius * vertices + shift for radius, shift, _ in bodies]),
        torch.cat([cells + index * len(vertices) for index in range(len(bodies))]),
    )
    assert_close(normals, torch.cat([side * vertices for *_, side in bodies]), atol=0.05, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_seams_and_poles_that_differ_by_rounding_are_closed(dtype):
    longitude, polar = angles(2 * math.pi, math.pi, dtype)
    points = [polar.sin() * longitude.cos(), polar.sin() * longitude.sin(), polar.cos()]
    vertices, quads = sheet(torch.stack(points, 2))
    circle, lines = vertices[12::25, :2], torch.arange(25).unfold(0, 2, 1)
    for turn in (torch.clone, torch.fliplr):
        assert_close(normals_of(vertices, {"quad": turn(quads)}), vertices, atol=0.05, rtol=0)
        assert_close(normals_of(circle, turn(lines)), circle, atol=1e-5, rtol=0)


def test_open_meshes_follow_most_of_their_cells():
    vertices, lines = polygon(40)
    for share, side in ((0, 1), (0.2, 1), (0.8, -1), (1, -1)):
        normals = normals_of(vertices, partly_turned(lines[:-1], share))
        assert_close(normals[1:-1], side * vertices[1:-1])
    assert normals_of(SQUARE, torch.tensor([[0, 2, 1], [0, 3, 2]])).tolist() == [[0, 0, -1]] * 4


def test_a_mixture_of_faces_closes_a_solid():
    vertices = one_cell("pyramid")[0]
    sides = torch.tensor([[0, 1, 4], [1, 2, 4], [4, 3, 2], [3, 0, 4], [0, 0, 1]])
    normals = normals_of(vertices, {"quad": torch.arange(4)[None], "triangle": sides})
    assert_close(normals[4], torch.tensor([0, 0, 1.0]).double())
    assert_close(normals[:4].sign(), (vertices[:4] - 0.5).sign())


@pytest.mark.parametrize("kind", ["line3", "triangle6", "quad8", "quad9"])
def test_second_order_cells_have_the_normals_of_a_paraboloid(kind):
    x, cells = one_cell(kind)
    normals = normals_of(torch.cat([x, x.square().sum(1, keepdim=True)], 1), cells)
    upward = torch.nn.functional.normalize(torch.cat([-2 * x, torch.ones(len(x), 1)], 1))
    assert_close(normals, -upward if kind == "line3" else upward)


def test_a_curve_has_normals_only_in_the_plane():
    vertices, lines = polygon(12)
    lifted = torch.nn.functional.pad(vertices, (0, 1))
    assert_close(normals_of(lifted, lines.flip(1)), lifted)
    assert normals_of(lifted + torch.rand(12, 3), lines) is None
    assert normals_of(SQUARE[:, :2], one_cell("quad")[1]) is None


def test_every_vertex_gets_a_unit_vector_where_no_side_is_the_outside():
    around, across = angles(2 * math.pi, 0.6)
    radius, height = 1 + (across - 0.3) * (around / 2).cos(), (across - 0.3) * (around / 2).sin()
    strip = sheet(torch.stack([radius * around.cos(), radius * around.sin(), height], 2))
    two_sided = torch.cat([SQUARE, SQUARE[:1] / 0]), torch.tensor([[0, 1, 2, 3], [3, 2, 1, 0]])
    for vertices, quads in (strip, two_sided):
        normals = normals_of(vertices, {"quad": quads})
        assert_close(normals.norm(dim=1), torch.ones(len(vertices)).double())
    tilted = normals_of(SQUARE.roll(1, 1), {"quad": two_sided[1]})
    assert tilted.abs().tolist() == [[1, 0, 0]] * 4


def test_normals_are_differentiable_and_right_under_transforms():
    vertices, cells = sphere(12)
    mirrored = torch.stack([vertices, -2 * vertices]) + 0.02 * torch.randn(2, 12, 3)

    def normals(v):
        return normals_of(v, cells)

    expected = torch.stack([normals(v) for v in mirrored])
    assert ((expected * mirrored).sum(2) > 0).all()
    for form in (
        normals,
        torch.vmap(normals),
        torch.compile(normals, backend="eager", fullgraph=True),
    ):
        assert_close(form(mirrored), expected)
    jacobian = torch.autograd.functional.jacobian(normals, vertices)
    assert_close(torch.func.jacrev(normals)(vertices), jacobian)
    assert_close(torch.func.jacfwd(normals)(vertices), jacobian)
    assert torch.autograd.gradcheck(normals, mirrored.requires_grad_(), fast_mode=True)
    assert torch.autograd.gradgradcheck(normals, mirrored, fast_mode=True)
    torch.library.opcheck(orientation, polygon(5))


def test_second_order_cells_compile_and_export():
    nodes, cells = one_cell("quad9")

    class Measure(torch.nn.Module):
        def forward(self, vertices):
            mesh = fh.Points.from_mesh(vertices, cells)
            return mesh.weights, mesh.normals

    vertices = torch.cat([nodes, nodes.prod(1, keepdim=True)], 1)
    compiled = torch.compile(Measure(), backend="aot_eager", fullgraph=True)
    for form in (compiled, torch.export.export(Measure(), (vertices,)).module()):
        assert_close(form(vertices), Measure()(vertices))

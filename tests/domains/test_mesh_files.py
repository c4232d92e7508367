"""Gmsh, VTK and STL files, read by meshio."""

import math
from pathlib import Path

import meshio
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fredholm as fh
from fredholm.domains.meshes.elements import ELEMENTS
from hard_meshes import quads
from mesh_cases import KINDS, one_cell, polygon, sphere

FILES = Path(__file__).parent / "meshes"


def shoelace(points, faces):
    x, y = points[faces, 0], points[faces, 1]
    return np.abs((x * np.roll(y, -1, 1) - y * np.roll(x, -1, 1)).sum(1)).sum() / 2


def test_triangles_and_quadrilaterals_with_z_0():
    file = meshio.read(FILES / "mixedtriquad.msh")
    mesh = fh.Points.from_mesh(file.points, file.cells_dict)
    area = sum(shoelace(file.points, file.cells_dict[kind]) for kind in ("triangle", "quad"))
    assert mesh.weights.sum().item() == pytest.approx(area) and (mesh.weights > 0).all()
    assert_close(mesh.weights, fh.Points.from_mesh(file.points[:, :2], file.cells_dict).weights)


def test_a_second_order_disc_and_its_circle():
    file = meshio.read(FILES / "quadratic_tri.msh")
    disc = fh.Points.from_mesh(file.points, file.cells_dict)
    assert disc.weights.sum().item() == pytest.approx(math.pi / 4, rel=1e-4)
    assert (disc.weights > 0).all()
    lines = file.cells_dict["line3"]
    circle = fh.Points.from_mesh(file.points, {"line3": lines})
    assert circle.weights.sum().item() == pytest.approx(math.pi, rel=1e-4)
    nodes = np.unique(lines)
    assert circle.weights.nonzero()[:, 0].tolist() == nodes.tolist()
    assert_close(circle.normals[nodes], 2 * circle.points[nodes], atol=1e-4, rtol=0)


def test_the_boundary_of_an_annulus_obeys_the_divergence_theorem():
    file = meshio.read(FILES / "annulus.msh")
    rim = fh.Points.from_mesh(file.points[:, :2], file.cells_dict["line"])
    radii = rim.points.norm(dim=1, keepdim=True)
    outward = torch.where(radii > 0.3, 1, -1) * rim.points / radii
    assert_close(rim.normals[rim.weights > 0], outward[rim.weights > 0], atol=1e-6, rtol=0)
    flux = rim.weights @ (rim.normals * rim.points).sum(1)
    area = shoelace(file.points, file.cells_dict["triangle"])
    assert flux.item() == pytest.approx(2 * area, rel=0.03)


@pytest.mark.parametrize("form", ["gmsh22", "gmsh", "vtk", "vtu"])
def test_every_cell_survives_a_file(form, tmp_path):
    # meshio 5.3 cannot hold wedge15 or pyramid13, and VTK has no pyramid14.
    for kind in KINDS.keys() - {"wedge15", "pyramid13", "pyramid14"}:
        nodes, cells = one_cell(kind)
        nodes = torch.nn.functional.pad(nodes, (0, 3 - nodes.shape[1]))
        nodes += 0.02 * torch.rand_like(nodes)
        path = tmp_path / f"{kind}.{'msh' if form.startswith('gmsh') else form}"
        meshio.write(path, meshio.Mesh(nodes.numpy(), {kind: cells[kind].numpy()}), form)
        file = meshio.read(path, "gmsh" if form.startswith("gmsh") else form)
        mesh = fh.Points.from_mesh(file.points, file.cells_dict)
        assert_close(mesh.weights, fh.Points.from_mesh(nodes, cells).weights)


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")  # meshio's test for a binary file
@pytest.mark.parametrize("binary", [True, False])
def test_a_sphere_in_an_stl_file(binary, tmp_path):
    vertices, triangles = sphere(500)
    path = tmp_path / "sphere.stl"
    meshio.write(
        path, meshio.Mesh(vertices.numpy(), {"triangle": triangles.numpy()}), binary=binary
    )
    file = meshio.read(path)
    mesh = fh.Points.from_mesh(file.points, file.cells_dict)
    assert mesh.weights.sum().item() == pytest.approx(4 * math.pi, rel=0.01)
    assert_close(mesh.normals, mesh.points, atol=0.05, rtol=0)


def test_repeated_and_masked_cells():
    points = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [2, 0.0], [9, 9]])
    twice = np.array([[0, 1, 2], [0, 2, 3], [2, 0, 1]])
    assert fh.Points.from_mesh(points, twice).weights.sum() == 1
    faces = np.ma.masked_equal([[0, 1, 2, 3], [1, 4, 2, -1]], -1)
    assert fh.Points.from_mesh(points, {"quad": faces}).weights.sum() == pytest.approx(1.5)
    land = np.ma.masked_equal(points, 9)
    assert fh.Points.from_mesh(land, np.r_[twice, [[2, 4, 5]]]).weights.sum() == 1


def test_polygons_pixels_and_voxels():
    corner = np.array([[2, 0], [2, 1], [1, 1], [1, 2], [0, 2], [0, 0], [3, 0.0]])
    mesh = fh.Points.from_mesh(corner, {"polygon": [[0, 1, 2, 3, 4, 5], [0, 6, 1]]})
    assert mesh.weights.sum() == pytest.approx(3.5) and (mesh.weights > 0).all()
    for kind, d in (("pixel", 2), ("voxel", 3)):
        box = 2 * fh.Grid([2] * d, rule="trapezoid").points.flip(1)
        assert_close(
            fh.Points.from_mesh(box, {kind: np.arange(2**d)[None]}).weights, box[:, 0] ** 0
        )


@pytest.mark.parametrize("kind", [kind for kind, own in ELEMENTS.items() if own.order == 3])
def test_third_order_cells_in_any_order_of_their_nodes(kind):
    element = ELEMENTS[kind]
    order = torch.cat(
        [
            torch.arange(element.corners),
            element.corners + torch.randperm(element.nodes - element.corners),
        ]
    )
    mesh = fh.Points.from_mesh(element.places, {kind: order[None]})
    assert mesh.weights.sum() == pytest.approx(element.weights.sum()) and (mesh.weights > 0).all()
    x = 0.3 * torch.rand(9, element.dimension).double()
    u = element.places.sum(1)[None, None] ** 3
    assert_close(fh.resample(u, mesh, fh.Points(x, torch.ones(9)))[0, 0], x.sum(1) ** 3)


def test_bare_quadrilaterals_are_not_taken_for_tetrahedra():
    plane = fh.Grid((6, 6), rule="trapezoid").points
    with pytest.raises(ValueError, match="'quad': cells"):
        fh.Points.from_mesh(torch.cat([plane, plane.prod(1, keepdim=True)], 1), quads(6, 6))


@pytest.mark.parametrize("layer", ["single", "double"])
def test_a_curve_with_a_column_of_zeros_keeps_the_kernel_of_the_plane(layer):
    (points, cells), found = polygon(50), []
    for x in (points, torch.nn.functional.pad(points, (0, 1))):
        mesh, u = fh.Points.from_mesh(2 * x, cells), 1 + points.T[None, :1]
        inside = fh.Points(x[:5], torch.ones(5))
        found.append(fh.kernel_integral(fh.kernels.Laplace(layer), u, mesh, query=inside))
    assert_close(*found)

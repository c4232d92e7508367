"""Derivatives and `resample` on meshes with edges, cracks, layers and slivers."""

import math

import pytest
import torch
from scipy import spatial
from torch.utils import _pytree as pytree

import fredholm as fh
from fredholm.ops.fitting import entry
from hard_meshes import angles, bare, error, exact, extruded, quads, triangles
from oracles import assert_close

F64 = torch.float64
SLOPE = torch.tensor([1, -2, 0.5], dtype=F64) / 5.25**0.5


def smooth(x, y, z=0):
    return torch.sin(2 * x + 1) * torch.cos(y) + 0 * z


def square(n):
    return fh.Grid((n, n), rule="trapezoid").points


def centres(mesh):
    blocks = mesh.cells.values() if isinstance(mesh.cells, dict) else [mesh.cells]
    return torch.cat([mesh.points[cells].mean(1) for cells in blocks])


def cube(n, *, is_soup=False):
    sides = [
        torch.cat([square(n), torch.full((n * n, 1), side)], 1).roll(axis, 1)
        for axis in range(3)
        for side in (0, 1)
    ]
    corners = torch.cat([side[triangles(n, n)] for side in sides]).flatten(0, 1)
    points, cells = corners.unique(dim=0, return_inverse=True)
    if is_soup:
        points, cells = corners, torch.arange(len(corners))
    return fh.Points.from_mesh(points, cells.view(-1, 3))


@pytest.mark.parametrize("is_soup", [False, True])
@pytest.mark.parametrize("n", [2, 7])
def test_a_cubes_surface_has_the_slopes_of_its_faces(n, is_soup, where):
    mesh = cube(n, is_soup=is_soup)
    u, on_faces = (mesh.points @ SLOPE)[None, None].to(where), mesh.points % 1 == 0
    found = fh.gradient(u, mesh.to(where))[0, 0].T.cpu()
    assert found.norm(dim=1).max() <= 1
    is_inner = on_faces.sum(1) == 1
    assert_close(found[is_inner], (SLOPE * ~on_faces)[is_inner], 1e-9)
    at_centres = fh.resample(u, mesh.to(where), bare(centres(mesh)).to(where))
    assert_close(at_centres[0, 0], centres(mesh) @ SLOPE, 1e-9)


def test_an_edge_has_the_mean_of_its_sides():
    mesh = cube(5)
    edge = (mesh.points == torch.tensor([0, 0, 0.5])).all(1)
    u = (mesh.points @ SLOPE + mesh.points[:, 2] ** 2)[None, None]
    found, both = fh.gradient(u, mesh)[0, 0, :, edge][:, 0], SLOPE / 2 + torch.tensor([0, 0, 1])
    assert_close(found, both + SLOPE * torch.tensor([0, 0, 0.5]), 1e-9)
    assert fh.laplacian(u, mesh)[0, 0, edge].item() == pytest.approx(2)
    with pytest.raises(ValueError, match="cannot support a derivative of order 2"):
        fh.laplacian(torch.ones(1, 1, 8), cube(2))


def cracked():
    """Two squares that touch, a function with a jump between them, and its gradient."""
    points = torch.cat([square(6), square(6) - torch.tensor([0, 1])])
    mesh = fh.Points.from_mesh(points, {"quad": torch.cat([quads(6, 6), quads(6, 6) + 36])})
    side = torch.tensor([1.0, -1.0], dtype=F64).repeat_interleave(36)
    return mesh, (side * (1 + points[:, 0]))[None, None], torch.stack([side, 0 * side])[None, None]


@pytest.mark.parametrize("method", ["auto", "linear", "nearest"])
def test_a_query_beside_a_crack_reads_its_own_side(method, where):
    mesh, u, _ = cracked()
    query = bare(torch.tensor([[0.4, 1e-6], [0.4, -1e-6]], dtype=F64))
    found = fh.resample(u.to(where), mesh.to(where), query.to(where), method=method)
    assert_close(found[0, 0], torch.tensor([1.4, -1.4], dtype=F64), 1e-5)


@pytest.mark.parametrize("method", ["auto", "linear", "nearest"])
@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_a_cracked_query_reads_the_sides_of_its_own_cells(method, dtype):
    (mesh, u, _), (other, *_) = cracked(), cracked()
    arguments = (u, mesh.to(dtype), other.to(dtype))
    whole = torch.compile(fh.resample, fullgraph=True, backend="eager")
    for function in (fh.resample, whole):
        assert_close(function(*arguments, method=method), u, 1e-6)


class Slopes(torch.nn.Module):
    def forward(self, u, mesh):
        return fh.gradient(u, mesh)


WAYS = {
    "pytree": lambda u, mesh: fh.gradient(u, pytree.tree_map(torch.clone, mesh)),
    "collate": lambda u, mesh: fh.gradient(
        *fh.collate([(u[0], mesh), (u[0, :, :9], bare(square(3)))])
    )[:1],
    "compile": lambda u, mesh: torch.compile(fh.gradient, fullgraph=True, backend="aot_eager")(
        u, mesh
    ),
    "export": lambda u, mesh: torch.export.export(Slopes(), (u, mesh)).module()(u, mesh),
    "vmap": lambda u, mesh: torch.func.vmap(fh.gradient)(u[None], fh.Points.stack([mesh]))[0],
    "grad": lambda u, mesh: torch.func.grad(
        lambda mesh: (fh.gradient(u, mesh).sum(), fh.gradient(u, mesh)), has_aux=True
    )(mesh)[1],
    "cells": lambda u, mesh: fh.gradient(u, fh.Points.from_mesh(mesh.points, mesh.cells)),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_cells_go_with_the_points(way):
    mesh, u, slopes = cracked()
    assert_close(WAYS[way](u, mesh), slopes, 1e-9)


def test_a_new_batch_of_old_meshes_fits_nothing(monkeypatch):
    calls, fit = [], entry.derivative_stencils
    monkeypatch.setattr(entry, "derivative_stencils", lambda *args: calls.append(1) or fit(*args))
    meshes = [fh.Points.from_mesh(square(n), triangles(n, n)) for n in (5, 7, 6)]
    for order in ([0, 1], [2, 0], [1, 2, 0]):
        u, batch = fh.collate([(meshes[k].points.T[:1], meshes[k]) for k in order])
        assert_close(fh.gradient(u, batch)[:, 0, 0], (batch.weights != 0).double(), 1e-9)
    assert len(calls) == 3
    meshes[0].points.mul_(2)
    assert_close(
        fh.gradient(*fh.collate([(square(5).T[:1], meshes[0])]))[0, 0, 0],
        torch.full((25,), 0.5).double(),
        1e-9,
    )


def around_a_cylinder(first, count):
    t, height = torch.cartesian_prod(
        angles(96), first * (1.3 ** torch.arange(count).double() - 1)
    ).T
    return torch.stack([t.cos(), t.sin()], 1) * (1 + height[:, None])


@pytest.mark.parametrize("kind", ["quad", "triangle", "bare", "one cell", "four cells"])
@pytest.mark.parametrize("first", [1e-4, 2e-7])
def test_a_curved_boundary_layer(kind, first):
    first *= 20 if kind == "bare" else 1  # or the columns would pass for copies of a point
    points, cells = around_a_cylinder(first, 10), quads(96, 10, closed=True)
    if kind == "triangle":
        mesh = fh.Points.from_mesh(points, triangles(96, 10, closed=True))
    elif kind in ("quad", "bare"):
        mesh = fh.Points.from_mesh(points, {"quad": cells}) if kind == "quad" else bare(points)
    else:
        mesh = extruded(points, cells, 0.1 * torch.arange(2 if kind == "one cell" else 5))
    for function in (smooth, lambda x, y, z=0: (x.hypot(y) - 1) ** 2 * (2 + x) + 0 * z):
        u, *expected = exact(function, mesh.points)
        for found, wanted in zip(
            (fh.gradient(u, mesh), fh.laplacian(u, mesh)), expected, strict=True
        ):
            rounding = 2e-14 * u.abs().max() / first**2 if found.dim() == 3 else 0
            assert (found - wanted).abs().max() < 0.02 * wanted.abs().max() + rounding


def test_a_turned_mesh_one_cell_thick():
    turn = torch.linalg.qr(torch.randn(3, 3, dtype=F64)).Q
    flat = extruded(square(8), quads(8, 8), torch.tensor([0, 0.1]))
    mesh, (x, y, z) = fh.Points.from_mesh(flat.points @ turn, flat.cells), flat.points.T
    u = (x * x + y * y + x * z)[None, None]
    assert_close(fh.gradient(u, mesh)[0, 0].T, torch.stack([2 * x + z, 2 * y, x], 1) @ turn, 1e-8)
    assert_close(fh.laplacian(u, mesh), torch.full_like(u, 4), 1e-8)


@pytest.mark.parametrize("dimension", [2, 3])
def test_slivers_cost_no_accuracy(dimension):
    x, query = (
        torch.rand(1500, dimension, dtype=F64),
        0.2 + 0.6 * torch.rand(200, dimension).double(),
    )
    u, _, laplacian = exact(smooth, x)
    errors = [
        (
            error(fh.laplacian(u, mesh), laplacian),
            error(fh.resample(u, mesh, bare(query)), exact(smooth, query)[0]),
        )
        for mesh in (fh.Points.from_mesh(x, spatial.Delaunay(x).simplices), bare(x))
    ]
    assert all(cells < 2 * points for cells, points in zip(*errors, strict=True))


def test_a_collapsed_edge_is_one_place():
    down, around = fh.Grid(
        (21, 41), rule="trapezoid", bounds=[(0, math.pi), (0, math.tau)]
    ).points.T
    x = torch.stack([down.sin() * around.cos(), down.sin() * around.sin(), down.cos()], 1)
    found = fh.gradient(x[None, None, :, 0], fh.Points.from_mesh(x, {"quad": quads(21, 41)}))
    assert (found[0, 0].T - (torch.eye(3)[0] - x * x[:, :1])).abs().max() < 0.05


@pytest.mark.parametrize("kind", ["triangle", "quad", "surface", "flat"])
def test_derivatives_in_the_vertices_and_the_query(kind):
    x, query = square(6) + 0.03 * torch.rand(36, 2).double(), 0.1 + 0.8 * torch.rand(4, 2).double()
    if kind in ("surface", "flat"):
        x, query = (
            torch.cat([t, 0.2 * t[:, :1] ** 2 * (kind == "surface")], 1) for t in (x, query)
        )
    cells, u = (
        {"quad": quads(6, 6)} if kind == "quad" else triangles(6, 6),
        torch.randn(1, 1, 36).double(),
    )

    def function(x, query):
        mesh = fh.Points.from_mesh(x, cells)
        return fh.resample(u, mesh, bare(query)), fh.gradient(u, mesh)

    inputs = (x.requires_grad_(), query.requires_grad_())
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, eps=1e-7, atol=1e-4)


def test_a_subset_has_the_weights_and_bounds_but_no_cells():
    mesh = fh.Points.from_mesh(square(4), triangles(4, 4), (0, 2))
    some = mesh.subset(torch.tensor([5, 0]))
    assert torch.equal(some.weights, mesh.weights[[5, 0]]) and some.bounds == mesh.bounds
    assert some.cells is None and torch.equal(mesh.cells, triangles(4, 4))


def test_curls():
    def turning(x):
        return torch.stack([-x[:, 1], x[:, 0], 0 * x[:, 0]][: x.shape[1]])[None, None]

    flat = torch.nn.functional.pad(square(6), (0, 1))
    for mesh in (bare(square(6)), bare(flat), fh.Points.from_mesh(flat, triangles(6, 6).flip(1))):
        assert_close(
            fh.curl(turning(mesh.points), mesh), torch.full((1, 1, 36), 2.0).double(), 1e-9
        )
    x = torch.rand(200, 3, dtype=F64)
    assert_close(
        fh.curl(turning(x), bare(x))[0, 0].T, 2 * torch.eye(3)[2].double().expand(200, 3), 1e-9
    )
    x = torch.nn.functional.normalize(torch.randn(1000, 3, dtype=F64))
    ball = fh.Points.from_mesh(x, spatial.ConvexHull(x).simplices)
    assert error(fh.curl(turning(x), ball), 2 * x[:, 2]) < 0.05
    with pytest.raises(ValueError, match="no normals"):
        fh.curl(turning(x), bare(x))

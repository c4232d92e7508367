"""Weakly singular kernels on grids and meshes, against closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial import Delaunay
from scipy.special import hankel1, jv
from torch.nn.functional import normalize

import fredholm as fh
from oracles import assert_close
from surfaces import at, circle, cube, sphere

K, F64 = fh.kernels, torch.float64
LOG = K.Linear(lambda x, y: -(x - y).norm(dim=-1).log() / (2 * math.pi))
DIPOLE = K.Linear(
    lambda x, y, n: (n * (x - y)).sum(-1) / (x - y).norm(dim=-1) ** 3 / (4 * math.pi), normals=True
)


def harmonics(points):
    x, y, z = points.T
    return torch.stack([z**0, z, 2 * x * y])


def on_sphere(layer, points):
    degree, r = torch.arange(3.0)[:, None], points.norm(dim=1)
    own = harmonics(points / r[:, None]) / (2 * degree + 1)
    inside, outside = (1, 1) if layer == "single" else (-degree - 1, degree)
    sides = torch.where(r < 1, inside * r**degree, outside * r ** (-degree - 1))
    return own * sides.where((r - 1).abs() > 1e-7, (inside + outside) / 2 + 0 * sides)


def error_on_sphere(count, layer, dtype, place):
    vertices, cells = sphere(count)
    mesh, x = fh.Points.from_mesh(vertices.to(dtype), cells), place(vertices)
    u, query = harmonics(vertices)[None].to(dtype), None if x is vertices else at(x.to(dtype))
    found = fh.kernel_integral(K.Laplace(layer), u, mesh, query=query)[0]
    return (found - on_sphere(layer, x)).abs().max()


PLACES = {
    "on": lambda v: v,
    "below": lambda v: v[::9] * (1 - 1e-5),
    "above": lambda v: v[::9] * 1.001,
    "between": lambda v: (
        normalize(torch.randn(200, 3, dtype=F64), dim=1)
        * torch.tensor([0.98, 1.003, 1.1, 0.5]).repeat(50)[:, None]
    ),
}


@pytest.mark.parametrize("layer", ["single", "double"])
@pytest.mark.parametrize("place", PLACES)
def test_layer_potentials_on_a_sphere_and_near_it(layer, place):
    coarse = error_on_sphere(400, layer, F64, PLACES[place])
    fine = error_on_sphere(1600, layer, torch.float32, PLACES[place])
    assert fine < 3.5e-3 and fine < coarse / 2


def test_the_double_layer_of_one_is_exact_at_corners_and_beside_them():
    mesh = fh.Points.from_mesh(*cube(6))
    ones, middle = torch.ones(1, 1, len(mesh.points), dtype=F64), 0.5
    for stretch, expected in ((1, -0.5), (1 - 1e-4, -1.0), (1.01, 0.0)):
        query = at(middle + stretch * (mesh.points - middle))
        for kernel, bound in ((K.Laplace("double"), 1e-9), (DIPOLE, 1e-2)):
            found = fh.kernel_integral(kernel, ones, mesh, query=query, singular=True)
            assert (found - expected).abs().max() < bound


def test_an_interior_problem_in_a_cube_is_solved_up_to_its_wall():
    mesh, layer = fh.Points.from_mesh(*cube(12)), K.Laplace("double")
    x = torch.rand(300, 3, dtype=F64)
    x[:100, 0] = 1e-4
    g, expected = ((p[:, 0].exp() * p[:, 1].cos() + p[:, 2])[None, None] for p in (mesh.points, x))
    density = fh.solve(2 * layer, -2 * g, mesh).value
    assert_close(fh.kernel_integral(layer, density, mesh, query=at(x)), expected, 1e-2)


@pytest.mark.parametrize("zeros", [0, 1])
def test_a_circle(zeros):
    vertices, cells = circle(200)
    mesh = fh.Points.from_mesh(torch.nn.functional.pad(vertices, (0, zeros)), cells)
    u = vertices[:, 0][None, None]
    assert_close(fh.kernel_integral(K.Laplace(), u, mesh), u / 2, 3e-4)
    found = fh.kernel_integral(K.Laplace("double"), u + 1, mesh, query=at(0.9999 * mesh.points))
    assert_close(found, -1 - u / 2, 3e-4)


@pytest.mark.parametrize("rule", ["left", "midpoint", "trapezoid", "simpson", "gauss"])
@pytest.mark.parametrize("alpha", [0.5, 0.9])
def test_a_power_on_a_line(rule, alpha):
    line, kernel = fh.Grid(101, rule=rule), K.Linear(lambda x, y: (x - y).abs() ** -alpha)
    for query in (line, at(torch.rand(20, 1, dtype=F64))):
        x = query.points.T[None]
        ones = (x ** (1 - alpha) + (1 - x) ** (1 - alpha)) / (1 - alpha)
        expected = x * ones + ((1 - x) ** (2 - alpha) - x ** (2 - alpha)) / (2 - alpha)
        found = fh.kernel_integral(kernel, line.points.T[None], line, query=query, singular=True)
        assert_close(found, expected, 1.5e-2 if rule == "left" else 1e-3)


def in_square(x):
    """The logarithmic potential of the density 1 on the unit square."""

    def corner(a, b):
        terms = torch.xlogy(a * b, a**2 + b**2) - 3 * a * b
        return terms + (a**2 * (b / a).atan() + b**2 * (a / b).atan()).nan_to_num()

    a, b = x.T
    signs = [(i, j, (-1) ** (i + j)) for i in (0, 1) for j in (0, 1)]
    return -sum(s * corner(i - a, j - b) for i, j, s in signs) / (4 * math.pi)


def squares(name):
    nodes = fh.Grid((21, 21), rule="trapezoid").points
    if name == "triangle":
        is_inner = ((nodes > 0) & (nodes < 1)).all(1, keepdim=True)
        nodes = nodes**1.5 + 0.002 * torch.randn_like(nodes) * is_inner
        return fh.Points.from_mesh(nodes, Delaunay(nodes).simplices)
    if name != "quad9":
        return fh.Grid((20, 31), rule=name)
    firsts = torch.arange(441).view(21, 21)[:-1:2, :-1:2].reshape(-1, 1)
    return fh.Points.from_mesh(
        nodes, {name: firsts + torch.tensor([0, 42, 44, 2, 21, 43, 23, 1, 22])}
    )


@pytest.mark.parametrize("name", ["midpoint", "trapezoid", "gauss", "triangle", "quad9"])
def test_a_volume_potential_and_its_gradient(name):
    domain = squares(name)
    ones = torch.ones(1, 1, *domain.shape, dtype=F64)
    assert_close(
        fh.kernel_integral(K.Laplace(), ones, domain).flatten(), in_square(domain.points), 4e-3
    )
    x = (1.2 * torch.rand(40, 2, dtype=F64) - 0.1).requires_grad_()
    found = fh.kernel_integral(LOG, ones, domain, query=at(x), singular=True).flatten()
    assert_close(found, in_square(x), 4e-3)
    assert_close(*[torch.autograd.grad(t.sum(), x)[0] for t in (found, in_square(x))], 4e-2)


@pytest.mark.parametrize("cells", ["grid", "tetra"])
def test_the_potential_in_the_middle_of_a_cube(cells):
    domain = fh.Grid((7, 7, 7), rule="trapezoid")
    if cells == "tetra":
        domain = fh.Points.from_mesh(domain.points, Delaunay(domain.points).simplices)
    query = at(torch.tensor([[0.5, 0.5, 0.5], [0, 0, 0]], dtype=F64))
    found = fh.kernel_integral(
        K.Laplace(), torch.ones(1, 1, *domain.shape, dtype=F64), domain, query=query
    )
    middle = (3 * math.log(2 + math.sqrt(3)) - math.pi / 2) / (4 * math.pi)
    assert_close(found.flatten(), torch.tensor([middle, middle / 2], dtype=F64), 6e-3)


@pytest.mark.parametrize("periodic", [False, (True, False)])
@pytest.mark.parametrize("rule", ["left", "midpoint"])
def test_the_stencil_the_matrix_and_the_cells_agree(rule, periodic):
    grid = fh.Grid((16, 13), rule=rule, bounds=((0, 1.2), (3, 4)))
    kernel, u = 3 * LOG, torch.randn(2, 3, 16, 13, dtype=F64)
    op = fh.IntegralOperator(kernel, grid, singular=True, periodic=periodic)
    by_cells = fh.kernel_integral(
        kernel, u, grid, query=at(grid.points), singular=True, periodic=periodic
    )
    with fh.force_path("fft"):
        assert_close(op(u).flatten(2), by_cells, 1e-4)
        assert op.path == "fft"
        assert_close(op(u).flatten(2), u.flatten(2) @ op.matrix().T, 1e-11)
    v = torch.randn_like(u)
    assert_close(*[fh.integrate(t, grid) for t in (v * op(u), op.adjoint(v) * u)], 1e-11)


def test_scattering_by_a_disc():
    wave, contrast, grid = 6.0, 0.5, fh.Grid((96, 96), rule="midpoint", bounds=(-1, 1))

    def hankel(x, y):
        t, is_inside = wave * (x - y).norm(dim=-1), y.norm(dim=-1) < 0.8
        h = torch.complex(torch.special.bessel_j0(t), torch.special.bessel_y0(t))
        return 0.25j * wave**2 * contrast * h * is_inside

    f = (1j * wave * grid.points[:, 0]).exp().view(1, 1, 96, 96).to(torch.complex64)
    with fh.record_paths() as taken:
        u = fh.solve(K.Linear(hankel), f, grid, singular=True).value.flatten()
    assert ("kernel_integral", "fft") in taken
    x, y = grid.points.numpy().T
    r, n, inner, a = np.hypot(x, y), np.arange(-25, 26)[:, None], wave * 1.5**0.5, 0.8

    def slope(function, k):
        return k * (function(n - 1, k * a) - function(n + 1, k * a)) / 2

    cross = jv(n, inner * a) * slope(hankel1, wave) - slope(jv, inner) * hankel1(n, wave * a)
    series = 1j**n * 2j / (np.pi * a) / cross * jv(n, inner * r) * np.exp(1j * n * np.arctan2(y, x))
    assert np.abs(u.numpy() - series.sum(0))[r < a].max() < 0.02


def test_gradients_in_the_shape_the_kernel_and_u():
    vertices, cells = circle(14)
    u, power = torch.randn(1, 2, 14, dtype=F64), torch.tensor(0.4, dtype=F64)

    def both(vertices, u, power):
        mesh, kernel = (
            fh.Points.from_mesh(vertices, cells),
            K.Linear(lambda x, y: (x - y).norm(dim=-1) ** -power),
        )
        own = fh.kernel_integral(kernel, u, mesh, singular=True)
        return own + fh.kernel_integral(K.Laplace("double"), u, mesh)

    moved = vertices * (1 + 0.1 * torch.rand(14, 1))
    inputs = [t.requires_grad_() for t in (moved, u, power)]
    assert torch.autograd.gradcheck(both, inputs, eps=1e-4, atol=2e-3, rtol=2e-3, fast_mode=True)


def test_each_sample_has_its_own_mesh_and_a_moved_mesh_is_noticed():
    meshes = [
        fh.Points.from_mesh(v * size, c) for (v, c), size in ((sphere(60), 1), (sphere(90), 2))
    ]
    stacked, u, layer = fh.Points.stack(meshes), torch.randn(2, 2, 90, dtype=F64), K.Laplace()
    found = fh.kernel_integral(layer, u, stacked)
    for k, mesh in enumerate(meshes):
        n = len(mesh.points)
        assert_close(found[k, :, :n], fh.kernel_integral(layer, u[k, None, :, :n], mesh)[0], 1e-12)
    assert_close(found, u @ fh.IntegralOperator(layer, stacked).matrix().mT, 1e-12)
    before = fh.kernel_integral(layer, u, meshes[1])
    meshes[1].points.mul_(2), meshes[1].weights.mul_(4)
    assert_close(fh.kernel_integral(layer, u, meshes[1]), 2 * before, 1e-9)


def test_skip_self_keeps_the_plain_sum_and_vmap_the_correction():
    mesh, u = fh.Points.from_mesh(*sphere(50)), torch.randn(3, 1, 1, 50, dtype=F64)
    plain = (u[0] * mesh.weights) @ K.Laplace()(mesh.points[:, None], mesh.points)[..., 0]
    assert_close(fh.kernel_integral(K.Laplace(), u[0], mesh, skip_self=True), plain, 1e-12)
    op = fh.IntegralOperator(K.Laplace(), mesh)
    assert_close(torch.vmap(op)(u)[:, 0], op(u[:, 0]), 1e-12)
    assert_close(torch.func.jvp(op, (u[0],), (u[1],))[1], op(u[1]), 1e-12)


@pytest.mark.parametrize(
    ("kernel", "domain", "options", "message"),
    [
        (K.Linear(lambda x, y: 1 / (x - y)), fh.Grid(9, rule="left"), {}, "grows too fast"),
        (LOG, at(torch.rand(9, 1)), {}, "has no cells"),
        (LOG, fh.Grid(9, rule="left"), {"causal": True}, "Abel"),
        (LOG, fh.Grid(9, rule="left"), {"skip_self": True}, "skip_self is given too"),
        (K.Urysohn(lambda x, y, v: v), fh.Grid(9, rule="left"), {}, "Hammerstein"),
    ],
)
def test_refusals(kernel, domain, options, message):
    with pytest.raises(ValueError, match=message):
        fh.kernel_integral(kernel, torch.ones(1, 1, 9), domain, singular=True, **options)


def helmholtz_combined(x, y, n):
    r = (x - y).norm(dim=-1)
    slope = (1 - 2j * r) * (n * (x - y)).sum(-1) / r**2
    return (2j * r).exp() / (4 * math.pi * r) * (slope - 3j)


@pytest.mark.parametrize("r", [1.0, 0.98])
def test_any_kernel_with_a_jump_is_of_second_order(r):
    """Flat cells would leave 1e-2, and half of that on four times as many."""
    vertices, cells = sphere(1600)
    mesh, u = fh.Points.from_mesh(vertices, cells), torch.ones(1, 1, 1600, dtype=F64)
    options = {"query": at(r * vertices[::20]), "singular": True}
    single = np.exp(2j) * np.sin(2 * r) / (2 * r)
    expected = single * (2j - 1) + (r == 1) / 2 - 3j * single
    found = fh.kernel_integral(K.Linear(helmholtz_combined, normals=True), u, mesh, **options)
    assert (found - expected).abs().max() < 5e-3
    found = fh.kernel_integral(K.Laplace("double") + 0 * K.Laplace(), u, mesh, **options)
    assert (found + 1 - (r == 1) / 2).abs().max() < 1e-6

"""Layer potentials against their closed forms, on every path."""

import math

import pytest
import torch

import fredholm as fh
from fredholm.kernels import Hammerstein, Laplace
from oracles import assert_close, assert_matches
from summation_cases import F64, mesh_of


def by_formula(layer, u, x, y, weights, normals):
    gaps, d = x[..., None, :] - y[..., None, :, :], x.shape[-1]
    is_apart = gaps.detach().norm(dim=-1) > 0
    r = gaps.where(is_apart[..., None], 1).norm(dim=-1)
    k = 1 / (4 * math.pi * r) if d == 3 else -r.log() / (2 * math.pi)
    if layer == "double":
        k = (gaps * normals[..., None, :, :]).sum(-1) / (2 * (d - 1) * math.pi * r**d)
    return u @ (k * is_apart * weights[..., None, :]).mT


def round_surface(dimension, count):
    steps = torch.arange(count, dtype=F64)
    if dimension == 2:
        points = torch.view_as_real(torch.exp(2j * math.pi * steps / count))
    else:
        z, angle = 1 - (2 * steps + 1) / count, math.pi * (3 - math.sqrt(5)) * steps
        ring = (1 - z**2).sqrt()
        points = torch.stack([ring * angle.cos(), ring * angle.sin(), z], 1)
    weights = torch.full_like(steps, 2 * (dimension - 1) * math.pi / count)
    return fh.Points(points, weights, normals=points)


def on_axis(dimension, *places):
    points = torch.tensor(places, dtype=F64)[:, None] * torch.eye(dimension)[0]
    return fh.Points(points, torch.ones(len(places), dtype=F64))


@pytest.mark.parametrize("dimension", [2, 3])
def test_the_double_layer_of_one_counts_the_solid_angle(dimension):
    surface, one = round_surface(dimension, 4000), torch.ones(1, 1, 4000, dtype=F64)
    off = fh.kernel_integral(Laplace("double"), one, surface, query=on_axis(dimension, 0.4, 1.7))
    assert_close(off.flatten(), torch.tensor([-1.0, 0.0]), 1e-4)
    assert_close(fh.kernel_integral(Laplace("double"), one, surface), -one / 2, 3e-2)


def test_the_single_layer_of_one_on_the_sphere():
    surface, one = round_surface(3, 4000), torch.ones(1, 1, 4000, dtype=F64)
    out = fh.kernel_integral(Laplace(), one, surface, query=on_axis(3, 0.4, 2.0))
    assert_close(out.flatten(), torch.tensor([1.0, 0.5]), 1e-4)


@pytest.mark.parametrize("layer", ["single", "double"])
@pytest.mark.parametrize(("dimension", "meshes", "sources"), [(2, (2,), 140), (3, (), 1100)])
def test_values_and_gradients(layer, dimension, meshes, sources, device, dtype):
    x, y = torch.rand(*meshes, 9, dimension), torch.rand(*meshes, sources, dimension)
    x[..., 0, :] = y[..., 3, :]
    inputs = [torch.randn(2, 2, sources), x, y, torch.rand(*meshes, sources) + 0.1]

    def ours(u, x, y, weights, directions):
        mesh = fh.Points(y, weights, normals=torch.nn.functional.normalize(directions, dim=-1))
        query = fh.Points(x, torch.ones_like(x[..., 0]))
        return fh.kernel_integral(Laplace(layer), u, mesh, query=query) + directions.mean()

    def oracle(*args):
        normals = torch.nn.functional.normalize(args[4], dim=-1)
        return by_formula(layer, *args[:4], normals) + args[4].mean()

    taken = assert_matches(ours, oracle, [*inputs, torch.randn_like(y)], dtype, device)
    assert "native" in taken and "reference" not in taken


class Doubled(Laplace):
    def forward(self, x, y, u_x=None, u_y=None, *, normals=None):
        return 2 * super().forward(x, y, normals=normals)


def hooked(kernel):
    kernel.register_forward_hook(lambda module, args, out: 2 * out)
    return kernel


@pytest.mark.parametrize(
    "kernel",
    [
        Doubled("double"),
        hooked(Laplace("double")),
        Hammerstein(Laplace("double"), lambda u: 2 * u),
        hooked(Hammerstein(Laplace("double"), lambda u: u)),
    ],
    ids=["subclass", "hook", "hammerstein", "hooked_hammerstein"],
)
@pytest.mark.parametrize(
    "options", [{}, {"radius": 9.0}, {"skip_self": True}, {"tol": 1e-9}], ids=str
)
def test_normals_reach_a_changed_kernel(kernel, options):
    mesh, u = mesh_of("cube", 30, 3), torch.randn(2, 2, 30, dtype=F64)
    expected = 2 * by_formula("double", u, mesh.points, mesh.points, mesh.weights, mesh.normals)
    assert_close(fh.kernel_integral(kernel, u, mesh, **options), expected)


@pytest.mark.parametrize("method", ["direct", "gmres"])
def test_the_interior_problem_on_a_circle(method):
    circle = round_surface(2, 400)
    g = circle.points.prod(1)[None, None]
    weights = 2 * circle.weights
    doubled = fh.Points(circle.points, weights, normals=circle.normals)
    density = fh.solve(Laplace("double"), -2 * g, doubled, method=method).value
    query = fh.Points(torch.tensor([[0.3, 0.5]], dtype=F64), torch.ones(1, dtype=F64))
    out = fh.kernel_integral(Laplace("double"), density, circle, query=query)
    assert abs(out.item() - 0.15) < 1e-3


def test_bad_input_is_named():
    u, grid = torch.ones(1, 1, 4, 4), fh.Grid((4, 4), rule="left")
    with pytest.raises(ValueError, match="layer is 'triple'"):
        Laplace("triple")
    with pytest.raises(ValueError, match=r"no normals.*from_mesh"):
        fh.kernel_integral(Laplace("double"), u, grid)
    with pytest.raises(ValueError, match="normals is None"):
        Laplace("double")(*torch.rand(2, 3))
    for dimension in (1, 4):
        with pytest.raises(ValueError, match=f"{dimension} coordinates"):
            fh.kernel_integral(
                Laplace(), u[..., 0], fh.Points(torch.rand(4, dimension), u[0, 0, 0]), tol=0.1
            )

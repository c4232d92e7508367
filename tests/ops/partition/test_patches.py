"""A partition of unity over the points of a domain."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fredholm as fh
from oracles import assert_close

F64 = torch.float64


def cloud(x):
    return fh.Points(x, torch.rand(x.shape[:-1], dtype=x.dtype) + 0.1)


CLOUDS = {
    "uniform": lambda n: torch.rand(n, 2),
    "line": lambda n: torch.randn(n, 1),
    "clustered": lambda n: torch.randn(n, 3) * torch.rand(n, 1) ** 2 + 9 * torch.randint(3, (n, 1)),
    "flat": lambda n: torch.rand(n, 3) * torch.tensor([1, 1e-3, 0]),
    "sphere": lambda n: torch.nn.functional.normalize(torch.randn(n, 3)),
    "far": lambda n: 6e6 + torch.rand(n, 2, dtype=F64),
}
TIED = {"lattice": lambda n: 1.0 * torch.randint(4, (n, 2)), "one": lambda n: torch.ones(n, 2)}


@given(
    st.sampled_from([*CLOUDS, *TIED]),
    st.integers(1, 40),
    st.sampled_from([1, 1.5, 4]),
    st.sampled_from([40, 333]),
)
def test_blend_undoes_split(name, count, growth, n):
    torch.manual_seed(count)
    mesh, u = cloud((CLOUDS | TIED)[name](n)), torch.randn(2, 3, n)
    patches = fh.Patches(mesh, count, growth)
    parts, meshes = patches.split(u)
    assert parts.shape[:2] == (2 * count, 3) and meshes.points.shape[:2] == parts.shape[::2]
    assert_close(patches.blend(parts.where(meshes.weights[:, None] > 0, math.nan)), u, 1e-6)


@pytest.mark.parametrize("growth", [1.2, 2.5])
@pytest.mark.parametrize("count", [7, 32])
@pytest.mark.parametrize("name", CLOUDS)
def test_patches_are_about_equal(name, count, growth):
    patches = fh.Patches(cloud(CLOUDS[name](8000)), count, growth)
    sizes = (patches.split(torch.ones(1, 1, 8000))[1].weights > 0).sum(1)
    assert (sizes / (growth * 8000 / count) - 1).abs().max() < 0.02


@pytest.mark.parametrize(
    "domain",
    [
        fh.Grid((9, 12), rule="gauss"),
        fh.Sphere((8, 16), rule="gauss"),
        fh.Points.stack([cloud(torch.linspace(0, 1, 2 * n).view(n, 2).cos()) for n in (30, 47)]),
    ],
    ids=["grid", "sphere", "padded"],
)
def test_a_part_lies_on_its_mesh(domain, where):
    domain = domain.to(where) if isinstance(domain, fh.Points) else domain
    x = domain.points.to(where).mT.expand(2, -1, -1).unflatten(2, domain.shape)
    patches = fh.Patches(domain, 5)
    parts, meshes = patches.split(x)
    assert_close(parts, meshes.points.mT * (meshes.weights > 0)[:, None], 1e-6)
    assert_close(patches.blend(parts), domain._masked(x), 1e-6)


def test_local_functions_glue_into_a_smooth_one():
    patches, levels = (
        fh.Patches(cloud(torch.rand(400, 2, dtype=F64)), 6, 2),
        torch.randn(6, 1, 1).double(),
    )

    def steepest(count):
        """The largest third difference along a line that also leaves the points' box."""
        t = torch.linspace(-0.2, 1.2, count, dtype=F64)
        line = patches.on(cloud(torch.stack([t, 0.3 + t / 3], 1)))
        ones, _ = line.split(torch.ones(1, 1, count, dtype=F64))
        assert_close(line.blend(ones), torch.ones(1, 1, count, dtype=F64))
        return float(line.blend(ones * levels).diff(3).abs().max()) * count**3

    assert steepest(8000) == pytest.approx(steepest(4000), rel=0.02)


def test_derivatives_in_the_points_are_those_of_the_glued_function():
    patches, slopes = (
        fh.Patches(cloud(torch.rand(200, 2, dtype=F64)), 5, 2),
        torch.randn(5, 1, 2).double(),
    )

    def glued(x):
        own = patches.on(fh.Points(x, torch.ones_like(x[:, 0])))
        _, meshes = own.split(torch.ones(1, 1, len(x), dtype=F64))
        return own.blend((slopes @ meshes.points.mT).sin())

    x = torch.rand(12, 2, dtype=F64, requires_grad=True)
    assert torch.autograd.gradcheck(glued, x) and torch.autograd.gradgradcheck(glued, x)


def test_a_model_trains_through_its_patches():
    mesh, u = (
        cloud(torch.rand(90, 2, dtype=F64)),
        torch.randn(2, 1, 90, dtype=F64, requires_grad=True),
    )
    patches, layer = fh.Patches(mesh, 4), fh.nn.KernelIntegral(fh.kernels.Gaussian(0.1), radius=0.2)
    assert torch.autograd.gradcheck(
        lambda v: patches.blend(layer(*patches.split(v))), u, fast_mode=True
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: fh.Patches(d, 0), "count is 0"),
        (lambda d: fh.Patches(d, 11), "count is 11"),
        (lambda d: fh.Patches(d, 2, 0.5), "growth is 0.5"),
        (lambda d: fh.Patches(d, 2).split(torch.ones(1, 1, 9)), "shape"),
        (lambda d: fh.Patches(d, 2).blend(torch.ones(3, 1, 8)), "parts has shape"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(fh.Grid(10, rule="left"))

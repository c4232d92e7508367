"""The path by torch's products against float64 formulas, whole and cut into small chunks."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import fredholm as fh
import oracles
import partition_oracles
from fredholm.ops.pointwise import products
from fredholm.ops.radial import matmul as radial_matmul
from integral_oracles import PAIRS, RADIAL, check_mlp, check_radial
from oracles import as_function, assert_close, assert_matches, random_points

INPUTS = ("x", "y", "u_x", "u_y")


@pytest.fixture(autouse=True, params=["whole", "in chunks"])
def _matmul(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setattr(products, "CHUNK_NUMBERS", {"cpu": 150, "cuda": 150})
        monkeypatch.setattr(products, "_LONGEST_SUM", 4)
        monkeypatch.setattr(radial_matmul, "_SOURCES", 4)
    with fh.force_path("matmul"):
        yield


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return torch.device(request.param)


@pytest.mark.parametrize("family", [fh.bases.Fourier, fh.bases.Sine, fh.bases.Legendre])
@pytest.mark.parametrize("shape", [(9,), (1, 7), (5, 8, 3)], ids=str)
def test_grid_transforms(device, dtype, family, shape):
    basis, grid = family([4, 3, 2][: len(shape)]), fh.Grid(shape, rule="midpoint", bounds=(-1, 2))
    for op, given in (("analyze", grid), ("synthesize", basis)):
        ours, oracle = (partial(getattr(m, op), basis=basis, domain=grid) for m in (fh, oracles))
        inputs = [torch.randn(3, 2, *given.shape).transpose(0, 1)]
        assert assert_matches(ours, oracle, inputs, dtype, device) == {"matmul"}


@pytest.mark.parametrize("family", [fh.bases.Fourier, fh.bases.Legendre])
@pytest.mark.parametrize("meshes", [(), (2,)], ids=str)
def test_scattered_transforms(device, dtype, family, meshes):
    basis = family((2, 3))

    def round_trip(module):
        def call(u, points):
            mesh = fh.Points(points, torch.ones_like(points[..., 0]) / 21, (0, 1))
            return module.synthesize(module.analyze(u, basis, mesh), basis, mesh)

        return call

    inputs = [torch.randn(2, 3, 21), torch.rand(*meshes, 21, 2)]
    assert assert_matches(round_trip(fh), round_trip(oracles), inputs, dtype, device) == {"matmul"}


@pytest.mark.parametrize(
    ("basis", "domain"),
    [
        (fh.bases.Fourier(6), fh.Grid(23, rule="left")),
        (fh.bases.Fourier((4, 2, 3)), fh.Grid((5, 6, 4), rule="left")),
        (fh.bases.Wavelet((4, 4)), fh.Grid((8, 8), rule="left")),
        (fh.bases.Wavelet((2, 4)), random_points(19, 2)),
    ],
    ids=str,
)
def test_a_whole_model(device, dtype, basis, domain):
    model = fh.nn.NeuralOperator(2, 3, 5, basis, n_layers=2)
    for layer in model.layers:
        nn.init.normal_(layer.integral.weight, std=0.3)
    placed = domain.to(device) if isinstance(domain, fh.Points) else domain
    (ours, parameters), (on_cpu, _) = (as_function(model, where) for where in (placed, domain))
    oracle = fh.force_path("reference")(on_cpu)
    inputs = [torch.randn(3, 2, *domain.shape), *parameters]
    assert assert_matches(ours, oracle, inputs, dtype, device) == {"matmul"}


def test_results_can_be_changed_in_place(device):
    u = torch.randn(2, 3, 8, device=device, requires_grad=True)
    layer = fh.nn.FiniteRank(3, 3, fh.bases.Fourier(4)).to(device)
    expected = torch.autograd.grad((2 * layer(u)).square().sum(), u)[0]
    assert_close(torch.autograd.grad(layer(u).mul_(2).square().sum(), u)[0], expected)


@pytest.mark.parametrize("name", RADIAL)
def test_radial_kernels(device, dtype, name):
    for options in PAIRS[:3]:
        assert check_radial(name, dtype, device, meshes="xyw", **options) == {"matmul"}
    scale = torch.tensor([0.3, 0.5, 0.8])
    assert check_radial(name, dtype, device, scale, sizes=(2, 3, None, 13, 3)) == {"matmul"}


def test_a_radial_sum_on_a_graph_is_no_matrix_product(device):
    assert check_radial("cauchy", torch.float32, device, radius=0.41) == {"native"}


@pytest.mark.parametrize("output", ["integrand", "diagonal", "matrix"])
@pytest.mark.parametrize("inputs", [INPUTS, ("x", "y")], ids=["own", "shared"])
@pytest.mark.parametrize("options", [PAIRS[0], PAIRS[1], PAIRS[4]], ids=str)
def test_network_kernels(device, dtype, output, inputs, options):
    for hidden, activation in (([5], nn.Tanh), ([7, 6], nn.GELU)):
        taken = check_mlp(hidden, inputs, output, dtype, device, activation, **options)
        assert taken == ({"matmul", "native"} if "radius" in options else {"matmul"})  # the search


def test_l2_distances_between_close_functions_far_from_the_origin(device, dtype):
    centers = 100 + torch.randn(9, 1, 40, dtype=dtype)
    gaps = torch.logspace(0, math.log10(300 * torch.finfo(dtype).eps), 9, dtype=dtype)
    u = torch.cat([centers + gaps[:, None, None] * torch.randn_like(centers), centers[:2]])
    grid = fh.Grid(40, rule="gauss")
    ours, exact = (
        [t.to(where, precision).requires_grad_() for t in (u.clone(), centers.clone())]
        for where, precision in ((device, dtype), ("cpu", torch.float64))
    )
    with fh.record_paths() as taken:
        found = fh.distances(*ours, grid)
        gradients = torch.autograd.grad(found.sum(), ours)
    with fh.force_path("reference"):
        expected = fh.distances(*exact, grid)
        wanted = torch.autograd.grad(expected.sum(), exact)
    assert {path for _, path in taken} == {"matmul"}
    rtol = 1e-6 if dtype == torch.float32 else 1e-12
    torch.testing.assert_close(found.cpu().double(), expected, rtol=rtol, atol=0)
    for pair in zip(gradients, wanted, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_l2_distances_neither_overflow_nor_vanish(device, dtype, size):
    size = size if dtype == torch.float32 else size**8
    u, centers = torch.randn(2, 6, 11, dtype=torch.float64)
    found = fh.distances((size * u).to(device, dtype), (size * centers).to(device, dtype), None)
    assert_close(found / size, (u[:, None] - centers).norm(dim=2))


def test_a_nan_sample_spoils_only_its_own_distances_and_gradients(device):
    u, centers = (t.requires_grad_() for t in torch.randn(2, 6, 11, device=device).clone().unbind())
    spoiled = u.detach().clone()
    spoiled[2, 3] = math.nan
    others = [0, 1, 3, 4, 5]
    found, expected = (fh.distances(x, centers, None) for x in (spoiled, u))
    assert found[2].isnan().all()
    assert_close(found[others], expected[others])
    assert_close(*(torch.autograd.grad(d[others].sum(), centers)[0] for d in (found, expected)))


def test_the_leray_schauder_map(device, dtype):
    grid = fh.Grid(12, rule="midpoint")
    ours, oracle = (
        lambda u, centers, module=module: module.leray_schauder(
            u, centers, grid, u.new_full((7,), 1.4), norm=2, outside="widen"
        )
        for module in (fh, partition_oracles)
    )
    with fh.record_paths() as taken:
        assert_matches(ours, oracle, [torch.randn(9, 1, 12), torch.randn(7, 1, 12)], dtype, device)
    by_products = {op for op, path in taken if path == "matmul"}
    assert by_products == {"distances", "distances_backward", "blend", "blend_dots"}


@pytest.mark.parametrize("rows", [1, 4])
def test_a_blend_does_not_read_absent_values(device, rows):
    weights = torch.rand(4, 5, device=device) * torch.tensor([1, 1, 0, 1, 1], device=device)
    values = torch.randn(rows, 5, 6, device=device)
    expected = (weights[..., None] * values).sum(1)
    assert_close(fh.blend(weights, values), expected)
    values[:, 2] = math.nan
    out = fh.blend(weights.requires_grad_(), values)
    assert_close(out, expected)
    assert (torch.autograd.grad(out.sum(), weights)[0][:, 2] == 0).all()


def test_a_solver_takes_it_too(device):
    grid, f = fh.Grid(30, rule="gauss"), torch.randn(2, 1, 30, device=device)
    kernel = fh.kernels.Hammerstein(fh.kernels.Gaussian(0.2), torch.tanh)
    with fh.record_paths() as taken:
        u = fh.solve(kernel, f, grid, method="picard").value
    assert ("radial", "matmul") in taken and ("radial", "native") not in taken
    assert_close(u, f + fh.kernel_integral(kernel, u, grid), 1e-4)

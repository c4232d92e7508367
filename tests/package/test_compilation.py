"""Whole layers and models under `torch.compile` and `torch.export`."""

import pytest
import torch
from torch import func

import fredholm as fh
from integral_oracles import INTEGRALS
from oracles import assert_close, random_points

pytestmark = pytest.mark.slow

BASIS = fh.bases.Fourier((2, 3))
GRID = fh.Grid((5, 4), rule="left")


def assert_same_gradients(model, compiled, *args):
    results = [f(*args) for f in (compiled, model)]
    assert_close(*results)
    for pair in zip(
        *(torch.autograd.grad(y.square().sum(), list(model.parameters())) for y in results),
        strict=True,
    ):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("basis", "backend"),
    [(fh.bases.Fourier((6, 6)), "inductor"), (fh.bases.Wavelet((4, 4)), "aot_eager")],
    ids=str,
)
def test_one_compiled_graph_serves_every_grid(basis, backend):
    torch.compiler.reset()
    model = fh.nn.NeuralOperator(1, 1, 4, basis, n_layers=2)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    assert_same_gradients(model, compiled, torch.randn(3, 1, 11, 14))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_gradients(model, compiled, torch.randn(5, 1, 16, 8))


def test_compiles_with_domains_as_arguments():
    torch.compiler.reset()
    model = fh.nn.FiniteRank(2, 3, fh.bases.Fourier((4, 4)))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    grid = fh.Grid((9, 7), rule="simpson", bounds=(-1, 2))
    assert_same_gradients(model, compiled, torch.randn(4, 2, 9, 7), grid, random_points(11, 2))
    assert_same_gradients(model, compiled, torch.randn(4, 2, 13), random_points(4, 13, 2), grid)
    assert_same_gradients(model, compiled, torch.randn(4, 2, 17), random_points(4, 17, 2), grid)


def test_domains_can_be_built_inside_a_compiled_function():
    torch.compiler.reset()

    def energy(u, points):
        grid = fh.Grid(u.shape[2:], rule="trapezoid", bounds=(0.0, 2.0))
        cloud = fh.Points(points, torch.ones_like(points[:, 0]), (0.0, 2.0))
        v = fh.synthesize(fh.analyze(u, BASIS, grid), BASIS, cloud)
        return fh.integrate(v, cloud) + fh.norm(u, grid)[:, None]

    args = torch.randn(2, 3, 6, 5), torch.rand(7, 2)
    assert_close(
        torch.compile(energy, fullgraph=True, dynamic=True, backend="aot_eager")(*args),
        energy(*args),
    )


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_shapes(strict, tmp_path):
    model = fh.nn.NeuralOperator(1, 1, 4, fh.bases.Fourier((4, 4)), n_layers=2)
    free = torch.export.Dim.DYNAMIC
    program = torch.export.export(
        model,
        (torch.randn(2, 1, 9, 8),),
        dynamic_shapes=({0: free, 2: free, 3: free},),
        strict=strict,
    )
    torch.export.save(program, tmp_path / "model.pt2")
    u = torch.randn(3, 1, 12, 17)
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(u), model(u))


def test_export_with_domains_as_inputs():
    model, u = fh.nn.FiniteRank(1, 1, fh.bases.Cosine((3, 3))), torch.randn(2, 1, 9)
    program = torch.export.export(model, (u, random_points(9, 2), GRID)).module()
    other = random_points(9, 2)
    assert_close(program(u, other, GRID), model(u, other, GRID))


INTEGRAL_OPTIONS = [
    *[
        (name, options)
        for name in ("gaussian", "diagonal", "shared")
        for options in ({}, {"causal": True}, {"radius": 0.5})
    ],
    ("attention", {}),
]


# Each kernel and each kind of pairs. The quicker test of export has all their combinations.
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gaussian", {"causal": True}),
        ("gaussian", {"radius": 0.5}),
        ("diagonal", {"causal": True}),
        ("diagonal", {"radius": 0.5}),
        ("shared", {}),
        ("attention", {}),
    ],
    ids=str,
)
def test_one_compiled_integral_serves_every_mesh(name, options):
    torch.compiler.reset()
    layer = fh.nn.KernelIntegral(INTEGRALS[name](), **options)
    backend = "inductor" if name == "diagonal" and "radius" in options else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)

    def compare(batch, m, n):
        query, domain = (random_points(count, 2, dtype=torch.float32) for count in (m, n))
        assert_same_gradients(
            layer, compiled, torch.randn(batch, 3, n), domain, query if name == "gaussian" else None
        )

    compare(7, 13, 11)
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(6, 17, 90)
    assert_same_gradients(layer, compiled, torch.randn(2, 3, 4, 5), fh.Grid((4, 5), rule="gauss"))


@pytest.mark.parametrize(("name", "options"), INTEGRAL_OPTIONS, ids=str)
def test_export_of_an_integral_with_dynamic_shapes(name, options):
    layer = fh.nn.KernelIntegral(INTEGRALS[name](), **options)
    batch, n = torch.export.Dim("batch"), torch.export.Dim("n")
    first, second = (
        (torch.randn(b, 3, count), random_points(count, 2, dtype=torch.float32))
        for b, count in ((7, 11), (4, 30))
    )
    program = torch.export.export(layer, first, dynamic_shapes=({0: batch, 2: n}, [{0: n}, {0: n}]))
    assert_close(program.module()(*second), layer(*second))


@pytest.mark.parametrize(("norm", "backend"), [(2, "inductor"), (fh.Sobolev(1), "aot_eager")])
def test_one_compiled_leray_schauder_map_serves_every_size(norm, backend):
    torch.compiler.reset()

    def smoothed(u, centers):
        grid = fh.Grid(u.shape[2:], rule="midpoint")
        return fh.leray_schauder(u, centers, grid, 1.0, norm=norm, outside="widen")

    compiled = torch.compile(smoothed, fullgraph=True, dynamic=True, backend=backend)
    for sizes, stance in (((7, 6, 11), "default"), ((9, 13, 20), "fail_on_recompile")):
        inputs = [torch.randn(count, 2, sizes[2], requires_grad=True) for count in sizes[:2]]
        with torch.compiler.set_stance(stance):
            results = [f(*inputs) for f in (compiled, smoothed)]
        assert_close(*results)
        for pair in zip(
            *(torch.autograd.grad(y.square().sum(), inputs) for y in results), strict=True
        ):
            assert_close(*pair)


def test_a_sample_outside_every_ball_is_nan_where_nothing_can_raise():
    torch.compiler.reset()
    u, centers = torch.tensor([[0.4], [5.0]]), torch.tensor([[0.0], [1.0]])

    def smoothed(u):
        return fh.leray_schauder(u, centers, None, 0.75)

    compiled = torch.compile(smoothed, fullgraph=True, backend="aot_eager")
    for out in (compiled(u), func.vmap(smoothed)(u[:, None])[:, 0]):
        assert out[0].item() == pytest.approx(0.3) and out[1].isnan()

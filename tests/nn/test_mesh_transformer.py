"""Slice attention and the mesh transformer: formulas, conventions, convergence and memory."""

import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import fredholm as fh
import slice_oracles
from oracles import assert_close

F64 = torch.float64


def stirred(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.3 * torch.randn_like(parameter) / parameter.shape[-1] ** 0.5
    return module.double()


def small_model(**options):
    sizes = {"dimension": 2, "n_layers": 2, "slices": 5, "heads": 2} | options
    return stirred(fh.nn.MeshTransformer(2, 3, 8, **sizes))


def mesh_of(*shape):
    return fh.Points(torch.rand(*shape, 2, dtype=F64), 0.1 + torch.rand(shape, dtype=F64), (0, 1))


def with_gradients(out, inputs):
    return [out, *torch.autograd.grad(out.sin().sum(), inputs)]


@pytest.mark.parametrize("meshes", [(), (3,)])
def test_the_model_and_all_its_gradients_are_the_formulas(meshes, where):
    model, mesh = small_model().to(where), mesh_of(*meshes, 70).to(where)
    u = torch.randn(3, 2, 70, dtype=F64, device=where)
    inputs = [t.requires_grad_() for t in (u, mesh.points, mesh.weights, *model.parameters())]
    with fh.force_path("native"), fh.record_paths() as taken:
        found = with_gradients(model(u, mesh), inputs)
    assert {path for op, path in taken if op != "mapped"} == {"native"}
    expected = with_gradients(slice_oracles.transformer(model, u, *inputs[1:3]), inputs)
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, 1e-11)


def test_attention_on_a_grid_with_a_query():
    layer, u = (
        stirred(fh.nn.SliceAttention(6, slices=4, heads=3)),
        torch.randn(2, 6, 5, 7, dtype=F64),
    )
    grid, query = fh.Grid((5, 7), rule="gauss"), mesh_of(11)
    at_query = fh.resample(u, grid, query)
    expected = slice_oracles.attention(layer, u.flatten(2), grid.weights[None], at_query)
    assert_close(layer(u, grid, query), expected, 1e-11)
    assert fh.nn.OperatorLayer(layer).double()(u, grid, query).shape == (2, 6, 11)


def test_a_query_of_the_same_points_changes_nothing():
    model, grid, u = (
        small_model(),
        fh.Grid((6, 5), rule="gauss"),
        torch.randn(2, 2, 6, 5, dtype=F64),
    )
    query = fh.Points(grid.points, grid.weights, grid.bounds)
    assert_close(model(u, grid, query), model(u, grid).flatten(2), 1e-9)


def test_absent_points_are_absent():
    model, parts = small_model(), [mesh_of(count) for count in (30, 17)]
    u, mesh = torch.randn(2, 2, 30, dtype=F64), fh.Points.stack(parts)
    u[1, :, 17:] = mesh.points[1, 17:] = math.nan
    out, gradient = with_gradients(model(u.requires_grad_(), mesh), [u])
    assert_close(out[1:, :, :17], model(u[1:, :, :17], parts[1]))
    assert not out[1, :, 17:].any() and not gradient[1, :, 17:].any()
    nowhere = fh.Points(mesh.points, 0 * mesh.weights)
    assert all(not t.any() for t in with_gradients(model(u, nowhere), [*model.parameters()]))


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_the_scale_of_the_weights_does_not_matter(unit):
    model, mesh, u = small_model().float(), mesh_of(40), torch.randn(1, 2, 40)
    assert_close(model(u, fh.Points(mesh.points, unit * mesh.weights)), model(u, mesh))


def test_an_empty_slice_is_harmless():
    layer, u = stirred(fh.nn.SliceAttention(4, slices=3, heads=1)), torch.randn(1, 4, 20, dtype=F64)
    layer.slice_bias.data[0] = -1e4
    found = with_gradients(layer(u, mesh_of(20)), [*layer.parameters()])
    assert all(t.isfinite().all() for t in found)


def test_the_output_converges_however_the_mesh_is_graded():
    model = small_model(dimension=1)

    def middle(count, power, *, is_weighted=True):
        x = torch.linspace(-1, 1, count, dtype=F64)
        x = (x.sign() * x.abs() ** power)[:, None]
        mesh = fh.Points.from_samples(x) if is_weighted else fh.Points(x, torch.ones_like(x[:, 0]))
        return model(torch.cat([(3 * x).sin(), x.exp()], 1).T[None], mesh)[..., count // 2]

    limit = middle(4001, 1)
    errors = [(middle(count, 3) - limit).norm() for count in (51, 201, 801)]
    assert errors[2] < errors[1] / 10 < errors[0] / 100
    assert (middle(801, 3, is_weighted=False) - limit).norm() > 100 * errors[2]


def kept_bytes(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        out = call()
    del out
    return sum(event.self_cpu_memory_usage for event in profiler.key_averages())


@pytest.mark.parametrize("path", ["native", "matmul"])
def test_a_block_keeps_little_more_than_its_input(path):
    mesh, u = mesh_of(20_000).to(torch.float32), torch.randn(1, 1, 20_000)
    models = [fh.nn.MeshTransformer(1, 1, 32, dimension=2, n_layers=n, heads=4) for n in (1, 5)]
    with fh.force_path(path):
        shallow, deep = (kept_bytes(lambda m=model: m(u, mesh)) for model in models)
    assert 1 <= (deep - shallow) / 4 / (32 * 20_000 * 4) < 1.2


def test_backward_repeats_no_sum_over_all_points():
    with fh.force_path("matmul"):
        out = small_model()(torch.randn(1, 2, 9, dtype=F64), mesh_of(9))
    with fh.record_paths() as taken:
        out.sum().backward()
    ops = [op for op, _ in taken]
    assert [ops.count(op) for op in ("pool", "mlp", "spread", "layer")] == [0, 0, 2, 2]


def test_a_kept_graph_a_checkpoint_and_second_derivatives():
    model, mesh = small_model(), mesh_of(12)
    u = torch.randn(1, 2, 12, dtype=F64, requires_grad=True)
    inputs = [u, *model.parameters()]

    def curvatures(out):
        (slope,) = torch.autograd.grad(out.sin().sum(), u, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs)

    expected = curvatures(slice_oracles.transformer(model, u, mesh.points, mesh.weights))
    for pair in zip(curvatures(model(u, mesh)), expected, strict=True):
        assert_close(*pair, 1e-10)
    plain = with_gradients(model(u, mesh), inputs)
    for pair in zip(
        with_gradients(checkpoint(model, u, mesh, use_reentrant=False), inputs), plain, strict=True
    ):
        assert_close(*pair)


def test_a_parameter_that_changes_before_backward_raises():
    model = small_model()
    with fh.force_path("matmul"):  # the fused block keeps a copy
        out = model(torch.randn(1, 2, 9, dtype=F64), mesh_of(9))
    with torch.no_grad():
        model.layers[0].attention.key_weight += 1
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


@pytest.mark.parametrize("part", ["attention", "network"])
def test_a_hook_may_change_its_input_in_place(part):
    model, mesh = small_model(), mesh_of(9)
    u = torch.randn(1, 2, 9, dtype=F64, requires_grad=True)
    results = []
    for double in (lambda t: t * 2, lambda t: t.mul_(2)):
        hook = getattr(model.layers[0], part).register_forward_pre_hook(
            lambda _, args, f=double: (f(args[0]), *args[1:])
        )
        results.append(with_gradients(model(u, mesh), [u, *model.parameters()]))
        hook.remove()
    assert not torch.allclose(results[0][0], model(u, mesh))
    for pair in zip(*results, strict=True):
        assert_close(*pair)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="channels is 10, which heads=8"):
        fh.nn.SliceAttention(10)
    with pytest.raises(ValueError, match="hidden_channels is 10"):
        fh.nn.MeshTransformer(1, 1, 10, dimension=2)
    with pytest.raises(ValueError, match=r"2\*\*31"):
        fh.nn.SliceAttention(8, slices=10**6)
    u = torch.randn(1, 2, 9, dtype=F64)
    with pytest.raises(ValueError, match="domain is None"):
        small_model()(u)
    with pytest.raises(ValueError, match="dimension=2"):
        small_model(dimension=3)(u, mesh_of(9))
    with pytest.raises(TypeError, match="float64"):
        small_model().float()(u, mesh_of(9))
    with pytest.raises(ValueError, match="in_channels=8"):
        fh.nn.SliceAttention(8)(u, mesh_of(9))

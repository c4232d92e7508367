"""Attention over neighbours, against a dense softmax in float64."""

import math

import pytest
import torch

import fredholm as fh
from fredholm.ops.attention import attention
from integral_oracles import with_parameters
from oracles import assert_close, assert_matches
from reduction_oracles import check_pairs, counts_of, random_edges, reduced


def graph_of(edges, m, n):
    line, query = (fh.Grid(count, rule="left") for count in (n, m))
    return fh.Neighbors.from_edges(edges, line, query)


def dense(q, k, v, w, counts):
    scores = (q[:, :, None] * k[:, None]).sum(4) / q.shape[3] ** 0.5
    spread = scores.repeat_interleave(v.shape[3], 3)
    return reduced("softmax", spread, w[:, None] * counts, v.flatten(2)[:, None]).mT


def fused(q, k, v, w, graph, precision="float32"):
    graph = graph.to(q.device)
    return attention(q, k, v, w, None, None, graph.offsets, graph.indices, None, precision)[
        0
    ].flatten(2)


def problem(samples, m, n, heads, width, outputs, count):
    edges = random_edges(m, n, count)
    shapes = [(m, heads, width), (n, heads, width), (n, heads, outputs)]
    inputs = [*[torch.randn(samples, *shape) for shape in shapes], torch.rand(samples, n) + 0.1]
    return inputs, graph_of(edges, m, n), counts_of(edges, m, n)


@pytest.mark.parametrize(
    "sizes",
    [
        (2, 9, 11, 1, 1, 1, 40),
        (1, 30, 17, 4, 32, 32, 300),
        (3, 4, 90, 3, 7, 18, 500),
        (1, 5, 9, 2, 130, 64, 30),
        (1, 6, 9, 9, 16, 16, 99),
    ],
    ids=str,
)
def test_values_and_gradients(sizes, dtype, device):
    inputs, graph, counts = problem(*sizes)
    taken = assert_matches(
        lambda *t: fused(*t, graph), lambda *t: dense(*t, counts), inputs, dtype, device
    )
    assert taken == {"native"}


@pytest.mark.parametrize("count", [1, 2, 5])
def test_any_number_of_threads(count, threads):
    threads(count)
    inputs, graph, counts = problem(1, 300, 200, 3, 16, 16, 20_000)
    assert_matches(
        lambda *t: fused(*t, graph), lambda *t: dense(*t, counts), inputs, torch.float32, "cpu"
    )


@pytest.mark.parametrize("device", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_rounds_only_the_keys_and_the_values(half, device):
    (q, k, v, w), graph, counts = problem(2, 9, 11, 2, 12, 8, 60)
    inputs = [q, *[t.to(getattr(torch, half)).float() for t in (k, v)], w]
    assert_matches(
        lambda *t: fused(*t, graph, half),
        lambda *t: dense(*t, counts),
        inputs,
        torch.float32,
        device,
    )


@pytest.mark.parametrize("scale", [1e3, 1e8])
def test_the_shares_sum_to_one_at_any_scale(scale, device):
    inputs, graph, counts = problem(1, 9, 11, 2, 20, 1, 90)
    q, k, v, w = (t.to(device) for t in inputs)
    out = fused(q * scale, k, v.requires_grad_(), w, graph)
    (shares,) = torch.autograd.grad(out.sum(), v)
    assert float(shares.sum()) == pytest.approx(2 * int(counts.any(1).sum()), rel=1e-5)


def test_an_absent_source_may_hold_nan(device):
    inputs, graph, counts = problem(1, 9, 11, 2, 5, 5, 60)
    inputs[3][:, 4] = 0
    expected = dense(*inputs, counts)
    inputs[1][:, 4] = inputs[2][:, 4] = math.nan
    inputs = [t.to(device).requires_grad_() for t in inputs]
    assert_close(out := fused(*inputs, graph), expected, 1e-5)
    assert all(g.isfinite().all() for g in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.parametrize(
    "options",
    [
        {"radius": 0.4},
        {"radius": 0.6, "causal": True, "meshes": "xy"},
        {"radius": 0.4, "skip_self": True, "has_absent": True, "sizes": (2, 4, None, 30, 2)},
        {"radius": 0.3, "periodic": True, "meshes": "w"},
    ],
    ids=str,
)
def test_the_layer(options, dtype, device):
    kernel = fh.kernels.Attention(4, heads=2)

    def scores(*values):
        query, key, _ = with_parameters(kernel, values)._describe().attention.layers
        return lambda x, y, u_x, u_y: (
            (query(u_x) * key(u_y)).unflatten(3, (2, 2)).sum(4).repeat_interleave(2, 3) / 2**0.5
        )

    value = kernel._describe().attention.layers[2]
    with torch.no_grad():
        value.weight.copy_(torch.eye(4))
        if value.bias is not None:
            value.bias.zero_()
    fixed = [p.detach() for p in value.parameters()]
    moved = list(kernel.parameters())[: -len(fixed)]

    def whole(values):
        return [*values, *[t.to(values[0]) for t in fixed]]

    taken = check_pairs(
        lambda *p: with_parameters(kernel, whole(p)),
        lambda *p: scores(*whole(p)),
        moved,
        dtype,
        device,
        name="softmax",
        **{"sizes": (2, 4, 9, 11, 2)} | options,
    )
    assert taken == {"native"}


@pytest.mark.slow
@pytest.mark.parametrize("search", ["given", "radius", "count"])
def test_it_compiles_without_a_break(search):
    torch.compiler.reset()
    mesh, u = (
        fh.Points(torch.rand(40, 2), torch.rand(40)),
        torch.randn(2, 4, 40, requires_grad=True),
    )
    options = {"radius": {"radius": 0.3}, "count": {"count": 5}}.get(search, {})
    layer = fh.nn.OperatorLayer(fh.nn.KernelIntegral(fh.kernels.Attention(4, heads=2), **options))
    given = {} if options else {"neighbors": fh.find_neighbors(mesh, count=5)}
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    outs = [model(u, mesh, **given) for model in (compiled, layer)]
    assert_close(*outs, 1e-5)
    assert_close(*[torch.autograd.grad(out.square().sum(), u)[0] for out in outs], 1e-5)

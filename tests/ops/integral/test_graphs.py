"""A user's edges and their values, and the networks that pass messages along them."""

import numpy as np
import pytest
import torch
from torch import nn

import fredholm as fh
from integral_oracles import sequential, with_parameters
from oracles import assert_close, assert_matches
from reduction_oracles import check_pairs, counts_of, random_edges

K, F64 = fh.kernels, torch.float64
INPUTS = ("x-y", "edge", "u_x", "u_y")


def norm(width, **options):
    layer = nn.LayerNorm(width, **options)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return layer


NETWORKS = {
    "one_layer": lambda i, o: nn.Linear(i, o),
    "plain": lambda i, o: sequential([i, 20, 7, o]),
    "norm_last": lambda i, o: nn.Sequential(sequential([i, 33, 9, o], nn.SiLU), norm(o)),
    "norm_inside": lambda i, o: nn.Sequential(
        nn.Linear(i, 18),
        norm(18, eps=0.1),
        nn.GELU(),
        nn.Dropout(0),
        nn.Linear(18, 70),
        nn.Tanh(),
        norm(70, bias=False),
        nn.Linear(70, o),
    ),
    "bare_norm": lambda i, o: nn.Sequential(
        nn.Linear(i, o), norm(o, elementwise_affine=False), nn.Tanh()
    ),
    "deep": lambda i, o: sequential([i, *[6] * 7, o], nn.Tanh),
}


def passed(net, inputs, output, u, x, w, edges, values):
    """With a gather and `index_add`, on one mesh."""
    j, i = edges
    named = {
        "x": x[i],
        "y": x[j],
        "x-y": x[i] - x[j],
        "edge": values.mT,
        "u_x": u.mT[:, i],
        "u_y": u.mT[:, j],
    }
    k = net(torch.cat([named[name].expand(len(u), -1, -1) for name in inputs], 2))
    if output == "matrix":
        k = (k.unflatten(2, (-1, u.shape[1])) * named["u_y"][:, :, None]).sum(3)
    terms = (k * named["u_y"] if output == "diagonal" else k) * w[j, None]
    return terms.new_zeros(len(u), len(x), terms.shape[2]).index_add(1, i, terms).mT


def check_messages(name, dtype, device, inputs=INPUTS, output="integrand", rows=2, **options):
    edges, widths = random_edges(13, 13, 70), {"edge": 4, "u_x": 5, "u_y": 5}
    net = NETWORKS[name](sum(widths.get(one, 2) for one in inputs), 10 if output == "matrix" else 5)
    given = [
        torch.randn(2, 5, 13),
        torch.rand(13, 2),
        torch.rand(13) + 0.1,
        torch.randn(rows, 4, 73),
    ]

    def ours(u, x, w, values, *p):
        mesh, kernel = fh.Points(x, w), K.MLP(with_parameters(net, p), inputs, output)
        graph, own = fh.Neighbors.from_edges(edges, mesh), values if "edge" in inputs else None
        out = fh.kernel_integral(kernel, u, mesh, neighbors=graph, edge_values=own)
        return out + 0 * (u.sum() + x.sum() + values.sum())

    def oracle(u, x, w, values, *p):
        out = passed(with_parameters(net, p), inputs, output, u, x, w, edges, values)
        return out + 0 * (u.sum() + x.sum() + values.sum())

    return assert_matches(ours, oracle, [*given, *net.parameters()], dtype, device, **options)


@pytest.mark.parametrize("name", NETWORKS)
def test_messages_are_fused(name, dtype, device):
    assert check_messages(name, dtype, device) == {"native"}


@pytest.mark.parametrize("device", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize("name", ["norm_last", "norm_inside"])
def test_messages_on_tensor_cores(name, device, allow_tf32):
    allow_tf32()
    check_messages(name, torch.float32, device, tolerance=1e-2)


@pytest.mark.parametrize("path", [None, "matmul", "reference"])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("output", ["integrand", "diagonal", "matrix"])
@pytest.mark.parametrize(
    "inputs", [("edge",), ("x-y",), ("y", "u_y"), ("u_y", "edge", "x")], ids=str
)
def test_any_inputs_and_outputs(inputs, output, rows, path):
    with fh.force_path(path):
        check_messages("norm_last", F64, "cpu", inputs, output, rows)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "meshes": "xy"}, {"radius": 0.4, "periodic": True}], ids=str
)
def test_gaps_and_norms_without_edges(options, dtype, device):
    net = NETWORKS["norm_inside"](5, 4)
    taken = check_pairs(
        lambda *p: K.MLP(with_parameters(net, p), ("x-y", "u_y")),
        lambda *p: lambda x, y, _, u: with_parameters(net, p)(torch.cat([x - y, u], 3)),
        list(net.parameters()),
        dtype,
        device,
        **options,
    )
    assert taken == {"native"}


def test_a_short_edge_far_from_the_origin_keeps_its_digits():
    x, net = 1e6 + torch.rand(13, 2, dtype=F64) * 1e-3, nn.Linear(2, 3, bias=False)
    edges, u, w = random_edges(13, 13, 40), torch.ones(1, 1, 13), torch.ones(13, dtype=F64)
    mesh = fh.Points(x, w)
    out = fh.kernel_integral(
        K.MLP(net, ("x-y",)), u, mesh, neighbors=fh.Neighbors.from_edges(edges, mesh)
    )
    assert_close(out, passed(net.double(), ("x-y",), "", u.double(), x, w, edges, u), 1e-5)


@pytest.mark.parametrize("meshes", ["", "xy", "w"])
@pytest.mark.parametrize(
    "kernel", [K.Gaussian(1), K.Linear(lambda x, y: (-(x - y).square().sum(-1) / 2).exp())]
)
def test_a_repeated_edge_counts_each_time(kernel, meshes):
    def terms(x, y, _, u):
        return (-(x - y).square().sum(3, True) / 2).exp() * u

    check_pairs(
        lambda: kernel, lambda: terms, [], F64, "cpu", edges=random_edges(9, 11, 50), meshes=meshes
    )


@pytest.mark.parametrize(
    "saved",
    [
        lambda e: e.numpy().astype(np.uint16),
        lambda e: e.int(),
        lambda e: e.T.numpy().copy().T,
        torch.Tensor.tolist,
    ],
)
def test_edges_come_back_in_the_users_order(saved):
    edges = random_edges(9, 9, 30)
    assert torch.equal(fh.Neighbors.from_edges(saved(edges), fh.Grid(9, rule="left")).edges, edges)


def sample(n, count):
    mesh, edges = fh.Points(torch.rand(n, 2), torch.rand(n) + 0.1), random_edges(n, n, count)
    return torch.randn(3, n), mesh, fh.Neighbors.from_edges(edges, mesh), torch.randn(2, count + 3)


@pytest.mark.parametrize(
    "sizes", [[(9, 20), (14, 50), (5, 3)], [(9, 20)], [(7, 4), (9, 6)], [(7, 9), (7, 9)]], ids=str
)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_a_collated_batch_gives_each_samples_result(sizes, reduce):
    kernel = K.MLP(NETWORKS["norm_last"](10, 3), INPUTS)
    layer = fh.nn.OperatorLayer(fh.nn.KernelIntegral(kernel, 3, reduce=reduce), activation="tanh")
    samples = [sample(*own) for own in sizes]
    u, mesh, graph, values = fh.collate(samples)
    out = layer(u, mesh, neighbors=graph, edge_values=values)
    for found, (u, mesh, graph, values) in zip(out, samples, strict=True):
        expected = layer(u[None], mesh, neighbors=graph, edge_values=values[None])[0]
        assert_close(found[:, : u.shape[1]], expected, 1e-5)
        assert (found[:, u.shape[1] :] == 0).all()


def test_a_layer_keeps_the_search_for_its_nearest_points():
    u, mesh = torch.randn(2, 3, 40), fh.Points(torch.rand(40, 2), torch.rand(40))
    layer = fh.nn.KernelIntegral(K.Gaussian(0.2), count=5)
    expected = fh.kernel_integral(layer.kernel, u, mesh, neighbors=fh.find_neighbors(mesh, count=5))
    assert_close(layer(u, mesh), expected, 1e-6)
    with fh.record_paths() as taken:
        layer(u, mesh)
    assert "nearest" not in dict(taken)


@pytest.mark.parametrize("method", ["auto", "gmres", "anderson", "newton"])
def test_an_equation_and_a_determinant_on_a_graph(method):
    mesh, edges = (
        fh.Points(torch.rand(20, 2, dtype=F64), torch.rand(20, dtype=F64) / 9),
        random_edges(20, 20, 70),
    )
    graph, f = (
        fh.Neighbors.from_edges(edges, mesh),
        torch.randn(1, 1, 20, dtype=F64, requires_grad=True),
    )
    matrix = torch.eye(20) - fh.IntegralOperator(K.Cauchy(0.5), mesh).matrix() * counts_of(
        edges, 20, 20
    )
    found = fh.solve(K.Cauchy(0.5), f, mesh, neighbors=graph, method=method, tol=1e-11).value
    expected = torch.linalg.solve(matrix, f[0, 0])
    assert_close(found[0, 0], expected, 1e-9)
    assert_close(*[torch.autograd.grad(t.square().sum(), f)[0] for t in (found, expected)], 1e-8)
    assert_close(fh.logdet(K.Cauchy(0.5), mesh, neighbors=graph)[0], matrix.logdet(), 1e-9)


@pytest.mark.slow
def test_messages_compile_without_a_break():
    torch.compiler.reset()
    layer = fh.nn.KernelIntegral(K.MLP(NETWORKS["norm_last"](10, 3), INPUTS), reduce="mean")
    u, mesh, graph, values = fh.collate([sample(9, 20), sample(12, 30)])
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(
        *[one(u, mesh, neighbors=graph, edge_values=values) for one in (compiled, layer)], 1e-5
    )


@pytest.mark.parametrize(
    ("edges", "error", "message"),
    [
        ([[0, 5], [1, 1]], IndexError, r"edges\[0\] holds 5"),
        ([[0, 1], [1, -1]], IndexError, r"edges\[1\] holds -1"),
        ([[0, 1], [1, 2], [2, 3]], ValueError, "edges.T"),
        ([[0.0], [1.0]], TypeError, "integers"),
    ],
)
def test_bad_edges(edges, error, message):
    with pytest.raises(error, match=message):
        fh.Neighbors.from_edges(torch.tensor(edges), fh.Grid(5, rule="left"))


def test_bad_edge_values():
    u, mesh, graph, values = sample(9, 20)
    kernel = K.MLP(nn.Linear(2, 3), ("edge",))
    for own, options, message in [
        (kernel, {"neighbors": graph, "edge_values": values[None, :, 1:]}, "has 23 edges"),
        (kernel, {"neighbors": graph, "edge_values": values[None, :1]}, "features|inputs"),
        (kernel, {"neighbors": graph}, "edge_values is None"),
        (kernel, {"edge_values": values[None]}, "neighbors is None"),
        (K.Gaussian(1), {"neighbors": graph, "edge_values": values[None]}, "does not read"),
    ]:
        with pytest.raises(ValueError, match=message):
            fh.kernel_integral(own, u[None], mesh, **options)

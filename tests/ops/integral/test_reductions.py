"""Means, log-sum-exps, maxima and softmaxes over pairs, against dense float64."""

import math

import pytest
import torch
from torch import nn

import fredholm as fh
from integral_oracles import RADIAL, mlp_integrand, sequential, with_parameters
from oracles import assert_close
from reduction_oracles import check_pairs, random_edges, reduced

K = fh.kernels
NAMES = ["mean", "logsumexp", "max", "argmax", "softmax"]
SETTINGS = {
    "all": {},
    "causal": {"causal": True, "sizes": (2, 3, None, 21, 1)},
    "strict": {"causal": "strict", "meshes": "xy"},
    "radius": {"radius": 0.31, "meshes": "yw", "has_absent": True},
    "edges": {"edges": True},
    "apart": {"skip_self": True, "sizes": (2, 1, None, 37, 2), "has_absent": True},
    "periodic": {"periodic": (True, False)},
}


def gap(a, x, y):
    return -(a * (x - y)).square().sum(-1, keepdim=True)


def check(name, dtype, device, **options):
    if options.get("edges"):
        options["edges"] = random_edges(9, 11, 40)
    if name == "softmax":
        return check_pairs(
            lambda a: K.Softmax(lambda x, y: gap(a, x, y)),
            lambda a: lambda x, y, *_: gap(a, x, y),
            [torch.tensor(3.0)],
            dtype,
            device,
            name=name,
            **options,
        )
    return check_pairs(
        lambda a: K.Urysohn(lambda x, y, u_y: gap(a, x, y) + u_y),
        lambda a: lambda x, y, _, u_y: gap(a, x, y) + u_y,
        [torch.tensor(3.0)],
        dtype,
        device,
        name=name,
        **options,
    )


@pytest.mark.parametrize("setting", ["all", "radius"])
@pytest.mark.parametrize("name", NAMES)
def test_on_every_back_end(name, setting, device):
    assert "formula" in check(name, torch.float32, device, **SETTINGS[setting])


@pytest.mark.parametrize("path", [None, "reference"])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", NAMES)
def test_with_any_pairs(name, setting, path):
    with fh.force_path(path):
        taken = check(name, torch.float64, "cpu", **SETTINGS[setting])
    assert ("tiled" in taken) == bool(path)


@pytest.mark.dense
@pytest.mark.parametrize("setting", ["all", "periodic"])
@pytest.mark.parametrize("name", NAMES)
def test_with_few_pairs(name, setting):
    assert "dense" in check(name, torch.float64, "cpu", **SETTINGS[setting])


@pytest.mark.parametrize("channels", [1, 40])
@pytest.mark.parametrize("name", ["logsumexp", "argmax", "softmax"])
def test_over_many_blocks_of_sources(name, channels, device):
    check(name, torch.float32, device, sizes=(1, channels, 19, 700, 3))


@pytest.mark.parametrize("name", NAMES[:4])
@pytest.mark.parametrize("kind", ["radial", "scaled", "matrix", "hammerstein", "network"])
def test_of_any_kernel(kind, name):
    net = sequential([10, 4, 3])

    def bell(a, x, y):
        return (gap(1 / a, x, y) / 2).exp()

    kernel_of, terms_of, parameters = {
        "radial": (K.Gaussian, lambda a: lambda x, y, _, u: bell(a, x, y) * u, [torch.tensor(0.4)]),
        "scaled": (
            lambda a: -a * K.Gaussian(a),
            lambda a: lambda x, y, _, u: -a * bell(a, x, y) * u,
            [torch.tensor(0.4)],
        ),
        "matrix": (
            lambda a: K.Linear(lambda x, y: (x * y).sum(-1)[..., None, None] * a),
            lambda a: lambda x, y, _, u: (x * y).sum(-1, True) * (u @ a.T),
            [torch.randn(2, 3)],
        ),
        "hammerstein": (
            lambda a: K.Hammerstein(K.Gaussian(a), torch.sin),
            lambda a: lambda x, y, _, u: bell(a, x, y) * u.sin(),
            [torch.tensor(0.4)],
        ),
        "network": (
            lambda *p: K.MLP(with_parameters(net, p)),
            lambda *p: mlp_integrand(with_parameters(net, p), ("x", "y", "u_x", "u_y"), ""),
            list(net.parameters()),
        ),
    }[kind]
    check_pairs(kernel_of, terms_of, parameters, torch.float64, "cpu", name=name, radius=0.4)


@pytest.mark.parametrize("profile", RADIAL)
def test_the_softmax_of_a_radial_kernel_is_its_normalised_sum(profile, dtype):
    build, value = RADIAL[profile]
    check_pairs(
        lambda a: K.Softmax(build(a)),
        lambda a: lambda x, y, *_: value((x - y).norm(dim=-1, keepdim=True) / a).log(),
        [torch.tensor(1.5)],
        dtype,
        "cpu",
        name="softmax",
    )


@pytest.mark.parametrize("kernel", [K.Gaussian(1e-3), K.Matern(1e-3, 2.5), K.Matern(1e-3, 2)])
def test_far_from_the_data_a_regression_gives_the_nearest_value(kernel):
    u, line = torch.randn(1, 2, 50), fh.Grid(50, rule="midpoint")
    far = fh.Points(torch.tensor([[-3.0], [40.0]]), torch.ones(2))
    assert_close(fh.kernel_integral(K.Softmax(kernel), u, line, query=far), u[..., [0, -1]], 1e-5)


def test_a_compact_kernel_gives_0_outside_its_support():
    u, line = torch.randn(1, 2, 50, requires_grad=True), fh.Grid(50, rule="midpoint")
    x = torch.tensor([[-3.0], [0.5]], requires_grad=True)
    out = fh.kernel_integral(K.Softmax(K.Wendland(0.1)), u, line, query=fh.Points(x, torch.ones(2)))
    assert (out[..., 0] == 0).all() and (out[..., 1] != 0).all()
    assert all(g.isfinite().all() for g in torch.autograd.grad(out.sum(), (u, x)))


@pytest.mark.parametrize("scale", [1e4, 1e8, 1e30])
def test_the_shares_sum_to_one_at_any_scale(scale, device):
    mesh = fh.Points(torch.rand(70, 2), torch.rand(70) + 0.1).to(device)
    u = torch.randn(1, 1, 70, device=device, requires_grad=True)
    scores = K.Urysohn(lambda x, y, u_y: scale * (x * y + 0.3).sin().sum(-1, keepdim=True) + u_y)
    softmax = K.Softmax(lambda x, y: scale * (x * y + 0.3).sin().sum(-1))
    for kernel, reduce in ((scores, "logsumexp"), (softmax, "sum")):
        out = fh.kernel_integral(kernel, u, mesh, reduce=reduce)
        (shares,) = torch.autograd.grad(out.sum(), u)
        assert out.isfinite().all() and float(shares.sum()) == pytest.approx(70, rel=1e-5)


@pytest.mark.parametrize("path", [None, "reference"])
def test_minus_infinity_leaves_a_pair_out(path, device):
    y = torch.linspace(0, 1, 30, device=device)[:, None]
    mesh, u = fh.Points(y, torch.ones_like(y[:, 0])), torch.randn(1, 1, 30, device=device)
    kernel = K.Softmax(lambda x, y: torch.where(y < x, x * y, -math.inf))
    with fh.force_path(path):
        out = fh.kernel_integral(kernel, u.requires_grad_(), mesh)
    expected = reduced("softmax", (y @ y.T)[None, ..., None], 1.0 * (y > y.T)[None], u.mT[:, None])
    assert_close(out, expected, 1e-5)
    assert_close(*[torch.autograd.grad(t.square().sum(), u)[0] for t in (out, expected)], 1e-5)


@pytest.mark.parametrize("path", [None, "reference"])
@pytest.mark.parametrize("name", ["mean", "logsumexp", "max"])
def test_a_nan_reaches_the_queries_that_have_its_source(name, path, device):
    u, line = torch.zeros(1, 1, 40, device=device), fh.Grid(40, rule="midpoint")
    u[..., 20] = math.nan
    with fh.force_path(path):
        out = fh.kernel_integral(
            K.Urysohn(lambda x, y, v: v + y), u, line, radius=0.03, reduce=name
        )
    assert out.isnan().flatten().nonzero().flatten().tolist() == [19, 20, 21]


@pytest.mark.parametrize("path", [None, "reference"])
def test_a_tie_goes_to_the_first_source(path, device):
    u, line = torch.zeros(1, 1, 90, device=device), fh.Grid(90, rule="midpoint")
    u[..., [17, 18, 77]] = 1
    kernel = K.Urysohn(lambda x, y, v: v + x)
    with fh.force_path(path):
        assert (fh.kernel_integral(kernel, u, line, reduce="argmax") == 17).all()
        out = fh.kernel_integral(kernel, u.requires_grad_(), line, reduce="max")
    assert torch.autograd.grad(out.sum(), u)[0].flatten().nonzero().tolist() == [[17]]


@pytest.mark.parametrize("sources", [0, 3])
@pytest.mark.parametrize(
    ("name", "value"), [("mean", 0), ("logsumexp", -math.inf), ("max", -math.inf), ("argmax", -1)]
)
def test_a_query_without_pairs(name, value, sources):
    mesh, query = fh.Points(torch.rand(3, 1), torch.ones(3)), fh.Grid(2, bounds=(5, 6), rule="left")
    graph = fh.Neighbors.from_edges(torch.zeros(2, 0, dtype=torch.long), mesh, query)
    options = {"radius": 0.1} if sources else {"neighbors": graph}
    out = fh.kernel_integral(
        K.Gaussian(1), torch.ones(1, 2, 3), mesh, query=query, reduce=name, **options
    )
    assert out.shape == (1, 2, 2) and (out == value).all()


@pytest.mark.parametrize("volume", [1e-60, 1e60])
@pytest.mark.parametrize("name", ["mean", "logsumexp", "softmax"])
def test_in_any_units(name, volume):
    x, u, w = torch.rand(30, 2).double(), torch.randn(1, 2, 30), torch.rand(30).double()
    kernel = K.Softmax(K.Gaussian(0.2)) if name == "softmax" else K.Gaussian(0.2)
    usual, scaled = (
        fh.kernel_integral(kernel, u, fh.Points(x, own), reduce=name.replace("softmax", "sum"))
        for own in (w, w * volume)
    )
    assert_close(scaled, usual + math.log(volume) * (name == "logsumexp"), 1e-5)


def test_a_causal_mean_is_the_running_average():
    grid = fh.Grid(33, rule="trapezoid")
    t = grid.points.T[None]
    for kernel, reduce in ((K.Linear(lambda x, y: 1), "mean"), (K.Softmax(lambda x, y: 0), "sum")):
        assert_close(fh.kernel_integral(kernel, 1 + t, grid, causal=True, reduce=reduce), 1 + t / 2)


@pytest.mark.parametrize("name", ["logsumexp", "softmax"])
def test_third_derivatives(name):
    x, u = torch.rand(12, 1).double(), torch.randn(1, 1, 12).double()

    def ours(a):
        kernel = (K.Softmax if name == "softmax" else K.Linear)(lambda x, y: gap(a, x, y))
        mesh = fh.Points(x, torch.ones_like(x[:, 0]))
        return fh.kernel_integral(kernel, u, mesh, reduce=name.replace("softmax", "sum"))

    def oracle(a):
        k, u_y = gap(a, x[:, None], x)[None], u.mT[:, None]
        return reduced(name, k if name == "softmax" else k * u_y, x.new_ones(1, 12, 12), u_y)

    def third(function):
        a = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
        value = function(a).sin().sum()
        for _ in range(3):
            (value,) = torch.autograd.grad(value, a, create_graph=True)
        return value

    assert_close(third(ours), third(oracle), 1e-9)


def test_the_matrix_of_a_mean_and_the_solution_with_a_softmax():
    mesh, f = (
        fh.Points(torch.rand(25, 2).double(), torch.rand(25).double()),
        torch.randn(1, 1, 25).double(),
    )
    matrix = fh.IntegralOperator(K.Gaussian(0.3), mesh, reduce="mean").matrix()
    plain = fh.IntegralOperator(K.Gaussian(0.3), mesh).matrix()
    assert_close(matrix, plain / fh.kernel_integral(K.Linear(lambda x, y: 1), 1 + 0 * f, mesh)[0].T)
    softmax = K.Softmax(K.Gaussian(0.3))
    shares = plain / plain.sum(1, keepdim=True)
    assert_close(fh.IntegralOperator(softmax, mesh).matrix(), shares)
    found = fh.solve(K.Hammerstein(softmax, lambda v: v / 2), f, mesh, tol=1e-11).value
    assert_close(found[0, 0], torch.linalg.solve(torch.eye(25) - shares / 2, f[0, 0]), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_compiled_layer(name):
    torch.compiler.reset()
    kernel = K.Gaussian(nn.Parameter(torch.tensor(0.3)))
    layer = fh.nn.KernelIntegral(
        K.Softmax(kernel) if name == "softmax" else kernel, reduce=name.replace("softmax", "sum")
    )
    u, mesh = torch.randn(2, 2, 30), fh.Points(torch.rand(30, 2), torch.rand(30))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(1.0 * compiled(u, mesh), 1.0 * layer(u, mesh), 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f(K.Gaussian(1), reduce="min"), ValueError, "reduce is 'min'"),
        (lambda f: f(K.Softmax(K.Gaussian(1)), reduce="max"), ValueError, "weights its sources"),
        (lambda f: f(K.Attention(1), reduce="mean"), ValueError, "weights its sources"),
        (lambda f: f(K.Linear(lambda x, y: 1j * x), reduce="max"), TypeError, "complex"),
        (lambda f: f(K.Softmax(K.Laplace("double"))), TypeError, "score is this Laplace"),
        (lambda f: f(K.Softmax(K.Gaussian(1)) + K.Gaussian(1)), ValueError, "Softmax"),
    ],
)
def test_refusals(call, error, message):
    u, line = torch.ones(1, 1, 5), fh.Grid(5, rule="left")
    with pytest.raises(error, match=message):
        call(lambda kernel, **options: fh.kernel_integral(kernel, u, line, **options))


def test_a_softmax_of_combined_kernels_stays_finite_far_from_the_data():
    kernel = 2 * K.Gaussian(0.1) * K.Matern(0.3, 0.5) + K.Gaussian(0.05) / 4
    line, u = fh.Grid(9, rule="left"), torch.randn(1, 2, 9, dtype=torch.float64)
    query = fh.Points(torch.tensor([[0.3], [40.0]], dtype=u.dtype), torch.ones(2))
    r = (query.points - line.points.T).abs()
    scores = torch.logaddexp(math.log(2) - 50 * r**2 - r / 0.3, -200 * r**2 - math.log(4))
    found = fh.kernel_integral(K.Softmax(kernel), u, line, query=query)
    torch.testing.assert_close(found, u @ scores.softmax(1).T)

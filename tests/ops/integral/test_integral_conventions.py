"""What holds for every kernel: closed forms, orders of convergence, padding and memory."""

import math

import pytest
import torch
from torch import nn

import fredholm as fh
from fredholm.kernels import (
    MLP,
    Attention,
    Gaussian,
    Hammerstein,
    Linear,
    Nonlinear,
    Ridge,
    Urysohn,
)
from fredholm.ops.integral import select
from integral_oracles import PAIRS, check_integral, sequential
from oracles import as_function, assert_close

ONE = Linear(lambda x, y: 1)

# For two channels in two dimensions.
KERNELS = {
    "gaussian": lambda: Gaussian(nn.Parameter(torch.tensor(0.3))),
    "matern": lambda: fh.kernels.Matern(0.3, 2.5),
    "wendland": lambda: fh.kernels.Wendland(nn.Parameter(torch.tensor([0.5, 0.7]))),
    "hammerstein": lambda: Hammerstein(Gaussian(0.3), lambda u: u.abs().log()),
    "diagonal": lambda: MLP(sequential([8, 6, 2]), output="diagonal"),
    "integrand": lambda: MLP(sequential([4, 6, 2]), ("x", "y")),
    "matrix": lambda: MLP(sequential([4, 6, 5, 4]), ("y", "x"), "matrix"),
    "unfused": lambda: MLP(sequential([8, 6, 2], nn.Softplus)),
    "singular": lambda: Nonlinear(lambda x, y, u_x, u_y: (x * y).log() / (u_x * u_y)),
    "ridge": lambda: Ridge(*[nn.Parameter(torch.randn(2, 3)) for _ in "cab"], argument="u_x"),
    "attention": lambda: Attention(2, heads=2),
}
every_kernel = pytest.mark.parametrize("name", KERNELS)
every_pair_set = pytest.mark.parametrize("options", PAIRS, ids=str)


def test_quadrature_weights_and_a_mesh_per_sample():
    y = torch.tensor([[0.0, 0.25, 1.0], [0.0, 1.0, math.nan], [0.0, 1.0, 2.0]])
    w = torch.tensor([[0.125, 0.5, 0.375], [0.5, 0.5, 0.0], [0.5, 1.0, 0.5]])
    out = fh.kernel_integral(ONE, y[:, None], fh.Points(y[..., None], w))
    assert out[:, 0].tolist() == [[0.5] * 3, [0.5, 0.5, 0], [2] * 3]


def test_a_module_as_kernel():
    net = nn.Sequential(nn.Linear(2, 1, bias=False), nn.ReLU(), nn.Linear(1, 1, bias=False))
    net.load_state_dict({"0.weight": torch.tensor([[1.0, -1.0]]), "2.weight": torch.ones(1, 1)})
    query, domain = (
        fh.Points(torch.tensor(p)[:, None], torch.ones(len(p))) for p in ([1.0], [0, 0.5, 2])
    )
    out = fh.kernel_integral(
        MLP(net, ("x", "y"), "diagonal"), torch.ones(1, 1, 3), domain, query=query
    )
    out.backward()
    assert out.item() == 1.5
    assert [p.grad.tolist() for p in net.parameters()] == [[[2, 0.5]], [[1.5]]]


def order(error, coarse, fine):
    return math.log(error(coarse) / error(fine)) / math.log(fine / coarse)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("left", 1), ("midpoint", 2), ("trapezoid", 2), ("simpson", 4), ("boole", 6)],
)
def test_order_of_the_rule(rule, expected):
    query = fh.Grid(4, rule="gauss")
    x = query.points[:, 0]
    exact = math.sqrt(math.pi / 8) * (torch.erf(2**0.5 * (1 - x)) + torch.erf(2**0.5 * x))

    def error(n):
        out = fh.kernel_integral(
            Gaussian(0.5), x.new_ones(1, 1, n + 1), fh.Grid(n + 1, rule=rule), query=query
        )
        return (out - exact).abs().max()

    assert order(error, 32, 64) == pytest.approx(expected, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("dimension", [1, 2])
@pytest.mark.parametrize(("causal", "expected"), [(True, 2), ("strict", 1)])
@pytest.mark.parametrize("rule", ["left", "midpoint", "trapezoid", "simpson", "gauss"])
def test_order_of_causal_integrals(rule, causal, expected, dimension):
    def error(n, query=None):
        grid = fh.Grid([n + 1] * dimension, rule=rule, bounds=(1, 2))
        u = grid.points.sum(1).exp().view(1, 1, *grid.shape)
        x = (query or grid).points
        exact = (x.exp() * ((2 * x).exp() - math.e**2) / 2).prod(1)
        kernel = Linear(lambda x, y: (x + y).sum(-1).exp())
        return (
            (fh.kernel_integral(kernel, u, grid, query=query, causal=causal).flatten() - exact)
            .abs()
            .mean()
        )

    assert order(error, 24, 48) == pytest.approx(expected, abs=0.25)
    query = fh.Grid([37] * dimension, rule="gauss", bounds=(1.2, 2))
    assert order(lambda n: error(n, query), 8, 32) > expected - 0.3


@every_kernel
@pytest.mark.parametrize("causal", [True, "strict"])
def test_causal_sums_on_grids_agree_on_every_path_and_ignore_the_future(name, causal):
    kernel, grid = KERNELS[name]().double(), fh.Grid((5, 6), rule="trapezoid", bounds=(1, 2))
    u = torch.randn(2, 2, 5, 6, dtype=torch.float64)
    out = fh.kernel_integral(kernel, u, grid, causal=causal)
    assert_close(fh.kernel_integral(kernel, u, grid, causal=causal, radius=9), out)
    u[:, :, 3:], u[:, :, :, 4:] = 7, -7
    assert_close(fh.kernel_integral(kernel, u, grid, causal=causal)[..., :3, :4], out[..., :3, :4])


@pytest.mark.parametrize("name", ["gaussian", "matrix", "singular"])
def test_a_causal_integral_is_differentiable_in_its_upper_limit(name):
    kernel, grid = KERNELS[name]().double(), fh.Grid((5, 6), rule="midpoint")
    u = 1 + torch.rand(1, 2, 5, 6, dtype=torch.float64)

    def at(x):
        query = fh.Points(x, x.new_ones(3))
        return fh.kernel_integral(kernel, u, grid, query=query, u_query=u[:, :, 0, :3], causal=True)

    x = (0.2 + 0.8 * torch.rand(3, 2, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(at, x, check_forward_ad=True)


@pytest.mark.parametrize(
    "options", [{"causal": "strict"}, {"causal": "strict", "radius": 9}], ids=str
)
def test_a_callable_never_sees_pairs_that_are_left_out(options):
    y = torch.tensor([[0.0], [1.0], [5.0]], requires_grad=True)
    out = fh.kernel_integral(
        Linear(lambda x, y: (x - y).rsqrt()),
        torch.ones(1, 1, 3),
        fh.Points(y, torch.ones(3)),
        **options,
    )
    assert_close(out[0, 0], torch.tensor([0, 1, 5**-0.5 + 0.5]))
    assert torch.autograd.grad(out.sum(), y)[0].isfinite().all()


@every_kernel
@every_pair_set
@pytest.mark.parametrize("shared", [False, True])
def test_padding_reaches_neither_results_nor_gradients(name, options, shared):
    kernel = KERNELS[name]().double()
    present = torch.tensor([[1, 1, 1, 0, 1, 1, 1], [0, 1, 1, 0, 1, 0, 1]]).bool()
    u, y, w = (
        0.1 + torch.rand(shape).double()
        for shape in ((2, 2, 7), (1 if shared else 2, 7, 2), (2, 7))
    )
    u = torch.where(present[:, None], u, math.nan).requires_grad_()
    y = torch.where(
        (present.any(0) if shared else present)[..., None], y, math.inf
    ).requires_grad_()
    w = (w * present).requires_grad_()
    padded = fh.kernel_integral(kernel, u, fh.Points(y, w), **options)
    expected = torch.zeros_like(padded)
    for b, kept in enumerate(present):
        domain = fh.Points(y[b % len(y), kept], w[b, kept])
        expected[b, :, kept] = fh.kernel_integral(kernel, u[b : b + 1, :, kept], domain, **options)[
            0
        ]
    assert_close(padded, expected)
    inputs = [u, y, w, *kernel.parameters()]
    for pair in zip(
        *(
            torch.autograd.grad(out.sin().sum(), inputs, materialize_grads=True)
            for out in (padded, expected)
        ),
        strict=True,
    ):
        assert_close(*pair)


@pytest.mark.slow
@every_kernel
def test_no_neighbours_give_zero(name):
    kernel, u = KERNELS[name](), torch.randn(2, 2, 3, 3, requires_grad=True)
    grid, query = (
        fh.Grid((3, 3), rule="midpoint"),
        fh.Points(torch.full((1, 2), 5.0), torch.ones(1)),
    )

    def run(u):
        return fh.kernel_integral(kernel, u, grid, query=query, u_query=u[..., 0, :1], radius=0.5)

    torch.compiler.reset()
    is_fused = name not in ("unfused", "singular", "ridge", "attention")
    for f in (run, torch.compile(run, fullgraph=is_fused, backend="aot_eager")):
        out = f(u)
        assert out.tolist() == [[[0], [0]]] * 2
        assert not torch.autograd.grad(out.sum(), u, materialize_grads=True)[0].any()


@every_kernel
@every_pair_set
@pytest.mark.parametrize("sizes", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_batches_and_domains(name, options, sizes):
    batch, m, n = sizes
    query, domain = (fh.Points(torch.rand(count, 2), torch.ones(count)) for count in (m, n))
    u, u_query = (torch.randn(batch, 2, count, requires_grad=True) for count in (n, m))
    out = fh.kernel_integral(KERNELS[name](), u, domain, query=query, u_query=u_query, **options)
    assert out.shape == (batch, 2, m) and not out.any()
    out.sum().backward()


@every_kernel
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_autocast_and_strides(name, half):
    kernel, grid = KERNELS[name]().to(half), fh.Grid((12, 10), rule="gauss", bounds=(1, 2))
    u = (1 + torch.rand(10, 12, 2, 3)).to(half).permute(3, 2, 1, 0)
    out = fh.kernel_integral(kernel, u, grid)
    expected = fh.kernel_integral(kernel.float(), u.float().contiguous(), grid)
    assert out.dtype == half and out.is_contiguous()
    assert_close(out, expected, torch.finfo(half).eps)
    with torch.autocast("cpu", half):
        assert_close(fh.kernel_integral(kernel, u.float(), grid), expected)


@every_kernel
@pytest.mark.parametrize("options", [{}, {"causal": True}], ids=str)
def test_saved_bytes_grow_with_the_points_and_not_the_pairs(name, options):
    def saved(n):
        storages = {}
        domain = fh.Points(torch.rand(n, 2, requires_grad=True), torch.ones(n, requires_grad=True))

        def keep(t):
            storages[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
            return t

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
            out = fh.kernel_integral(
                kernel, torch.randn(2, 2, n, requires_grad=True), domain, **options
            )
        assert out.requires_grad
        return sum(storages.values())

    kernel = KERNELS[name]()
    assert saved(400) < 2.1 * saved(200)


FORMS = {
    "number": (
        lambda a: Linear(lambda x, y: (a * x * y).sum(-1)),
        lambda a, x, y, u_x, u_y: (a * x * y).sum(-1, True) * u_y,
    ),
    "channels": (
        lambda a: Linear(lambda x, y: a * x - y),
        lambda a, x, y, u_x, u_y: (a * x - y) * u_y,
    ),
    "constant": (lambda a: Linear(lambda x, y: a), lambda a, x, y, u_x, u_y: a * u_y),
    "matrix": (
        lambda a: Linear(lambda x, y: x[..., None] * (a + y)[..., None, :]),
        lambda a, x, y, u_x, u_y: x * ((a + y) * u_y).sum(-1, True),
    ),
    "urysohn": (
        lambda a: Urysohn(lambda x, y, u_y: (a * u_y).sin()),
        lambda a, x, y, u_x, u_y: (a * u_y).sin(),
    ),
    "nonlinear": (
        lambda a: Nonlinear(lambda x, y, u_x, u_y: (a * x + u_x * u_y - y).cos()),
        lambda a, x, y, u_x, u_y: (a * x + u_x * u_y - y).cos(),
    ),
    "hammerstein": (
        lambda a: Hammerstein(Linear(lambda x, y: x - y), lambda u: (a * u).tanh()),
        lambda a, x, y, u_x, u_y: (x - y) * (a * u_y).tanh(),
    ),
    "sigmoid": (
        lambda a: Ridge(a, lambda x, y: x - y, 0.5),
        lambda a, x, y, u_x, u_y: (
            sum(a[t] * torch.sigmoid((x - y)[..., t, None] * u_y + 0.5) for t in range(2)) * u_y
        ),
    ),
    "wire": (
        lambda a: Ridge(2.0, a[:, None], -0.1, activation="wire", argument="u_x", omega=3),
        lambda a, x, y, u_x, u_y: (
            2 * torch.sin(3 * (a * u_x - 0.1)) * torch.exp(-((a * u_x - 0.1) ** 2)) * u_y
        ),
    ),
}


@pytest.mark.slow
@every_pair_set
@pytest.mark.parametrize("meshes", ["", "w", "xyw"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("path", ["formula", "tiled"])
def test_callables_with_gradients_for_their_closures(path, form, meshes, options, monkeypatch):
    monkeypatch.setattr(select, "why_no_back_end", lambda like: None if path == "formula" else path)
    monkeypatch.setattr(fh._common.tiles, "_TILE_ENTRIES", 100)
    kernel_of, integrand = FORMS[form]
    taken = check_integral(
        lambda a: kernel_of(a.exp()),
        lambda a: lambda *args: integrand(a.exp(), *args),
        [torch.randn(2)],
        torch.float64,
        "cpu",
        sizes=(3, 2, 19, 11, 2),
        meshes=meshes,
        **options,
    )
    assert taken - {"native"} == {path}


@pytest.mark.slow
@every_kernel
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"radius": 0.7}], ids=str)
def test_gradients_of_parameters_passed_by_functional_call(name, options):
    layer = fh.nn.KernelIntegral(KERNELS[name](), **options).double()
    layer.unused = nn.Parameter(torch.zeros(()).double())
    call, parameters = as_function(layer, fh.Grid((2, 3), rule="gauss"))
    inputs = [
        t.requires_grad_()
        for t in (1 + torch.rand(2, 2, 2, 3).double(), *[p.detach() * 1.3 for p in parameters])
    ]
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True, check_forward_ad=True)
    if name != "attention":
        assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_hammerstein_keeps_the_fast_path_and_may_change_the_channels():
    g, u, grid = nn.Linear(2, 3), torch.randn(4, 2, 9), fh.Grid(9, rule="gauss")
    with fh.record_paths() as taken:
        out = fh.kernel_integral(Hammerstein(Gaussian(0.2), g), u, grid)
    assert taken == [("radial", "native")]
    assert_close(out, fh.kernel_integral(Gaussian(0.2), g(u.mT).mT, grid))


def test_attention_converges_to_its_closed_form():
    kernel, grid = Attention(1).double(), fh.Grid(8, rule="gauss")
    for parameter in kernel.parameters():
        nn.init.ones_(parameter)
    x = grid.points.T[None]
    assert_close(fh.kernel_integral(kernel, x, grid), 1 / (1 - torch.exp(-x)) - 1 / x, 1e-12)
    edge = fh.Grid(3, rule="trapezoid")
    assert_close(
        fh.kernel_integral(kernel, x.new_full((1, 1, 3), 2), edge, causal=True),
        x.new_full((1, 1, 3), 2),
    )


@pytest.mark.slow
@every_pair_set
@pytest.mark.parametrize("path", [None, "reference"])
def test_attention_matches_its_formula(options, path, monkeypatch):
    monkeypatch.setattr(fh._common.tiles, "_TILE_ENTRIES", 100)
    kernel = Attention(3, 4, key_channels=6, heads=2).double()
    u, y, w = (
        torch.rand(shape).double().requires_grad_() for shape in ((2, 3, 20), (2, 20, 2), (20,))
    )
    domain = fh.Points(y, w)

    def terms(x, y, u_x, u_y):
        scores = (kernel.query(u_x) * kernel.key(u_y)).unflatten(-1, (2, 3)).sum(-1, True) / 3**0.5
        values = nn.functional.pad(kernel.value(u_y).unflatten(-1, (2, 2)), (0, 1), value=1)
        return (scores.exp() * values).flatten(-2)

    sums = fh.kernel_integral(Nonlinear(terms), 3 * u, domain, **options).unflatten(1, (2, 3))
    expected = (sums[:, :, :2] / sums[:, :, 2:].clamp(min=1e-200)).flatten(1, 2)
    with fh.force_path(path):
        out = fh.kernel_integral(kernel, 3 * u, domain, **options)
    assert_close(out, expected)
    for pair in zip(
        *(
            torch.autograd.grad(t.sin().sum(), [u, w, *kernel.parameters()])
            for t in (out, expected)
        ),
        strict=True,
    ):
        assert_close(*pair, 1e-10)


def test_the_layer_inside_an_operator_layer_with_a_query():
    kernel = KERNELS["diagonal"]()
    layer = fh.nn.OperatorLayer(fh.nn.KernelIntegral(kernel, 2, radius=0.5), activation="tanh")
    u, grid, query = (
        torch.randn(3, 2, 5, 6),
        fh.Grid((5, 6), rule="gauss"),
        fh.Points.from_samples(torch.rand(8, 2)),
    )
    moved = fh.resample(u, grid, query)
    term = fh.kernel_integral(kernel, u, grid, query=query, u_query=moved, radius=0.5)
    assert_close(layer(u, grid, query), (layer.weight @ moved + term + layer.bias[:, None]).tanh())

"""Derivatives of any order and in any mode are right, fused, and store nothing per pair."""

import pytest
import torch
from torch import nn
from torch.func import grad, jvp

import fredholm as fh
from formula_oracles import assert_same, derivatives
from fredholm.bench.timing import peak_megabytes
from integral_oracles import (
    PAIRS,
    RADIAL,
    dense,
    mlp_integrand,
    radial_integrand,
    sequential,
    with_parameters,
)

CPU = torch.device("cpu")


def formula(a):
    return lambda x, y, u_x, u_y: (
        torch.exp(-((x - y) / a).square().sum(-1, keepdim=True)) * (u_x * u_y).sin()
    )


def linear(a):
    return lambda x, y: ((x - y) * a).square().sum(-1, keepdim=True).add(0.1).rsqrt()


def network(output, activation=nn.GELU, hidden=(4, 3)):
    net = sequential([8, *hidden, 4 if output == "matrix" else 2], activation)
    names = ("x", "y", "u_x", "u_y")
    return (
        lambda *values: fh.kernels.MLP(with_parameters(net, values), names, output),
        lambda *values: mlp_integrand(with_parameters(net, values), names, output),
        list(net.parameters()),
    )


LENGTHS = [torch.tensor([0.7, 0.9])]
# Each gives the kernel and the integrand as functions of the parameters, and those.
CASES = {
    **{
        name: lambda n=name: (RADIAL[n][0], lambda s: radial_integrand(n, s), LENGTHS)
        for name in RADIAL
    },
    "nonlinear": lambda: (lambda a: fh.kernels.Nonlinear(formula(a)), formula, LENGTHS),
    "linear": lambda: (
        lambda a: fh.kernels.Linear(linear(a)),
        lambda a: lambda x, y, _, u: linear(a)(x, y) * u,
        LENGTHS,
    ),
    **{
        f"network_{output}": lambda o=output: network(o)
        for output in ("integrand", "diagonal", "matrix")
    },
    "network_shallow": lambda: network("integrand", hidden=[5]),
    **{
        f"network_{kind.__name__}": lambda k=kind: network("diagonal", k)
        for kind in (nn.Tanh, nn.SiLU, nn.Sigmoid, nn.LeakyReLU)
    },
    "network_gelu_tanh": lambda: network("diagonal", lambda: nn.GELU("tanh")),
}


def setting(name, options, meshes=()):
    kernel_of, integrand_of, parameters = CASES[name]()
    shapes = [(2, 2, 9), (2, 2, 7), (*meshes, 7, 2), (*meshes, 9, 2), (9,)]
    tensors = [
        t.detach().double() for t in (*[0.1 + torch.rand(shape) for shape in shapes], *parameters)
    ]

    def ours(u, u_query, x, y, w, *values):
        query = fh.Points(x, torch.ones(7, dtype=x.dtype, device=x.device))
        kernel, domain = kernel_of(*values), fh.Points(y, w)
        return fh.kernel_integral(kernel, u, domain, query=query, u_query=u_query, **options)

    def oracle(u, u_query, x, y, w, *values):
        return dense(integrand_of(*values), u, u_query, x, y, w, **options)

    return ours, oracle, tensors


def assert_no_twin(name, taken):
    twins = {op for op, path in taken if path in ("reference", "tiled")}
    assert twins <= ({"network_tangent", "network_curvature"} if "network" in name else set())


@pytest.mark.parametrize("options", [PAIRS[0], PAIRS[-1]], ids=["all", "causal_graph"])
@pytest.mark.parametrize("name", CASES)
def test_three_orders_in_reverse(name, options, monkeypatch):
    monkeypatch.setattr(fh._common.tiles, "_TILE_ENTRIES", 20000)
    ours, oracle, tensors = setting(name, options)
    with fh.record_paths() as taken:
        found = derivatives(ours, tensors, orders=3)
    assert_same(found, derivatives(oracle, tensors, orders=3))
    assert_no_twin(name, taken)


@pytest.mark.parametrize("meshes", [(), (2,)], ids=["shared", "own"])
@pytest.mark.parametrize("name", ["matern52", "nonlinear", "network_diagonal"])
def test_second_order_on_every_back_end(name, meshes, device):
    ours, oracle, tensors = setting(name, {"causal": True}, meshes)
    found = derivatives(ours, [t.to(device) for t in tensors], orders=2)
    assert_same(found, derivatives(oracle, tensors, orders=2))


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_and_its_mixes_with_reverse(name):
    ours, oracle, tensors = setting(name, {"causal": True})
    steps, everything = tuple(map(torch.randn_like, tensors)), tuple(range(len(tensors)))

    def results(function):
        def pushed(*args):
            return jvp(function, args, steps)[1]

        of_sum = grad(lambda *args: function(*args).square().sum(), everything)
        over_reverse = jvp(of_sum, tuple(tensors), steps)[1]
        over_forward = grad(lambda *args: pushed(*args).square().sum(), everything)(*tensors)
        return [pushed(*tensors), *over_reverse, *over_forward]

    with fh.record_paths() as taken:
        found = results(ours)
    assert_same(found, results(oracle))
    assert_no_twin(name, taken)


@pytest.mark.parametrize(("kernel", "order", "value"), [
    (fh.kernels.Gaussian(1.0), 4, 3), (fh.kernels.Matern(1.0, 1.5), 2, -3),
    (fh.kernels.Matern(1.0, 2.5), 4, 25), (fh.kernels.Wendland(1.0), 2, -20),
], ids=str)  # fmt: skip
def test_derivatives_where_the_points_meet(kernel, order, value):
    x, one = torch.zeros(1, 1).double().requires_grad_(), torch.ones(1).double()
    out = fh.kernel_integral(
        kernel, one[None, None], fh.Points(x.detach(), one), query=fh.Points(x, one)
    )
    for _ in range(order):
        (out,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    assert out.item() == pytest.approx(value)


def megabytes_of_a_loss_on_slopes(kernel, n):
    x, mesh = torch.rand(n, 2, requires_grad=True), fh.Points(torch.rand(n, 2), torch.ones(n) / n)
    u = torch.randn(1, 1, n, requires_grad=True)

    def run():
        out = fh.kernel_integral(kernel, u, mesh, query=fh.Points(x, torch.ones(n)))
        torch.autograd.grad(out.sum(), x, create_graph=True)[0].square().sum().backward()

    return peak_megabytes(run, CPU)


@pytest.mark.parametrize(
    "kernel", [fh.kernels.Gaussian(0.2), fh.kernels.Linear(linear(2.0))], ids=["radial", "formula"]
)
def test_a_loss_on_slopes_stores_nothing_per_pair(kernel):
    assert megabytes_of_a_loss_on_slopes(kernel, 2048) < 2


@pytest.mark.parametrize("activation", [nn.GELU, nn.Softplus], ids=["fused", "tiled"])
def test_a_networks_second_derivatives_take_memory_linear_in_the_points(activation, monkeypatch):
    monkeypatch.setattr(fh._common.tiles, "_TILE_ENTRIES", 1 << 18)
    kernel = fh.kernels.MLP(sequential([5, 32, 32, 1], activation), ("x", "y", "u_y"))
    small, large = (megabytes_of_a_loss_on_slopes(kernel, n) for n in (128, 256))
    assert large < 2.2 * small and large < 30


@pytest.mark.parametrize(
    "kernel", [fh.kernels.Gaussian(0.5), fh.kernels.Linear(lambda x, y: (x - y).cos())]
)
def test_a_vectorized_hessian(kernel):
    y, weights, u = torch.rand(5, 2).double(), torch.rand(5).double(), torch.rand(1, 2, 5).double()

    def loss(y):
        return fh.kernel_integral(kernel, u, fh.Points(y, weights)).square().sum()

    hessian = torch.autograd.functional.hessian
    torch.testing.assert_close(hessian(loss, y, vectorize=True), hessian(loss, y))

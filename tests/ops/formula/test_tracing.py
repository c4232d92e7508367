"""What is fused, what runs in tiles and why, and that both give the function's own values."""

import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fredholm as fh
from formula_oracles import assert_fused, assert_same, dense_sum, derivatives, fused_sum, inputs
from fredholm.bench.timing import peak_megabytes
from fredholm.ops.formula import program

CPU = torch.device("cpu")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        return a

    @staticmethod
    def backward(ctx, grad):
        return -grad


def without_grad(x, y, u):
    with torch.no_grad():
        gap = x - y
    return gap * u * x


def through_a_view(x, y, u):
    gap = x - y
    gap[..., 0].mul_(2)
    return gap


def under_a_view(x, y, u):
    x = x.clone()
    own, other = torch.broadcast_tensors(x, y)
    x[..., 0].mul_(2)
    return own - other


def through_einsum(x, y, u):
    gap = x - y
    torch.einsum("...i->...i", gap).add_(2)
    return gap


def swallowing(x, y, u):
    try:
        return (x - y).cumsum(-1)
    except Exception:
        return x - y


def long_chain(x, y, u):
    value = x - y
    for _ in range(700):
        value = value.sin()
    return value


TABLE = torch.rand(7, 9, 1, generator=torch.Generator().manual_seed(0)).double()
UNTRACEABLE = {
    "cumsum": lambda x, y, u: (x - y).cumsum(-1),
    "i0": lambda x, y, u: torch.special.i0(x - y),
    "bool": lambda x, y, u: x - y if (x > 0).all() else x,
    "item": lambda x, y, u: (x - y) * (y.detach() * 0 + 2).max().item(),
    "numpy": lambda x, y, u: torch.from_numpy(np.sin(x.detach().numpy())) * y,
    "custom autograd": lambda x, y, u: Reversed.apply(x - y) * Reversed.apply(u),
    "no_grad": without_grad,
    "mul in place": through_a_view,
    "after a view": under_a_view,
    "add in place": through_einsum,
    "uses cumsum": swallowing,
    "value per pair": lambda x, y, u: TABLE * (x - y),
    "uses half": lambda x, y, u: (x - y).detach().half() * u,
    "uses reshape": lambda x, y, u: (x - y).reshape(-1, 3).sin().view(1, 7, 9, 3),
    "uses sum": lambda x, y, u: (x - y).sum(0)[None],
    "2048 operations": long_chain,
    "256 numbers": lambda x, y, u: (x.repeat(1, 1, 1, 100) * y[..., :1]).sum(-1),
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_a_function_that_cannot_be_traced_runs_in_tiles_and_says_why(reason):
    function, tensors = UNTRACEABLE[reason], inputs()
    with fh.record_paths() as taken:
        found = derivatives(lambda *args: fused_sum(function, *args), tensors, orders=1)
    ((op, path),) = taken
    assert (op, path) == ("kernel_integral", "tiled")
    assert reason in path.reason and reason in str(taken)
    assert_same(found, derivatives(lambda *args: dense_sum(function, *args), tensors, orders=1))
    with fh.force_path("formula"), pytest.warns(UserWarning, match=reason):
        fused_sum(function, *tensors)


def test_a_custom_function_keeps_its_tangent_without_gradients():
    class Doubled(torch.autograd.Function):
        forward = jvp = staticmethod(lambda ctx, a: 2 * a)

    *others, u = inputs()
    with torch.no_grad(), forward_ad.dual_level():
        dual = forward_ad.make_dual(u, u)
        out = fused_sum(lambda x, y, u: x * Doubled.apply(u), *others, dual)
        torch.testing.assert_close(*forward_ad.unpack_dual(out))


def test_what_a_function_keeps_can_be_used_later():
    state, tensors = {"weight": torch.rand(3), "log": []}, inputs()

    def converting(x, y, u):
        state["weight"] = state["weight"].to(x)
        return state["weight"] * (x - y)

    def caching(x, y, u):
        return (x - y) * state.setdefault("ones", torch.ones_like(x[0, 0, 0]))

    def logging(x, y, u):
        state["log"].append((x - y).detach())
        return x - y

    for _ in range(2):
        assert_fused(converting, tensors)
        for function in (caching, logging):
            torch.testing.assert_close(fused_sum(function, *tensors), dense_sum(function, *tensors))
            assert state["ones"].tolist() == [1, 1, 1]
    fused_sum(logging, *tensors)
    assert state["log"][-1].isfinite().all()
    with pytest.raises(RuntimeError, match="has no values"):
        state["log"][0].sum()


def test_a_function_may_use_checkpoint():
    def function(x, y, u):
        return checkpoint(lambda x, y: x.sin() * y, x, y, use_reentrant=False)

    tensors = inputs()
    assert_same(
        *[derivatives(partial(one, function), tensors, 1) for one in (fused_sum, dense_sum)]
    )


def test_a_value_of_one_point_may_be_overwritten_between_two_uses():
    def function(x, y, u):
        own = x.detach().clone()
        before = own - y
        torch.mul(x.detach(), 3, out=own)
        return before * (own - y)

    assert_fused(function, inputs())


def test_a_hook_sees_real_tensors():
    kernel, seen = fh.kernels.Linear(lambda x, y: x - y), []
    kernel.register_forward_hook(lambda module, args, out: seen.append(out))
    fh.kernel_integral(kernel, torch.ones(1, 1, 3), fh.Grid(3, rule="left"))
    assert [type(t) for t in seen] == [torch.Tensor]


def test_a_fault_in_the_function_is_torchs_own_error():
    with pytest.raises(RuntimeError, match="must match the size"):
        fused_sum(lambda x, y, u: (x - y) * torch.ones(2), *inputs())
    with pytest.raises(ZeroDivisionError):
        fused_sum(lambda x, y, u: 1 / 0, *inputs())


def test_what_it_closes_over_is_read_afresh_without_a_new_program():
    state = {"number": 0.3, "tensor": torch.tensor([1.0, 2, 3]).double()}
    layer, tensors = nn.Linear(3, 2).double(), inputs()

    def function(x, y, u):
        return layer((x - y) * state["tensor"]).tanh() * state["number"]

    fused_sum(function, *tensors)
    programs = program.text_of.cache_info().misses
    for step in range(3):
        state["number"] += 0.01 * step
        state["tensor"].mul_(1.1)
        layer.weight.data.mul_(0.9)
        torch.testing.assert_close(fused_sum(function, *tensors), dense_sum(function, *tensors))
    assert program.text_of.cache_info().misses == programs


def test_a_value_for_each_point_may_come_from_outside():
    def dipole(x, y, u, normals, gains):
        return (
            ((x - y) * normals).sum(-1, keepdim=True) * (x * gains[:, None, None]) * (x * normals)
        )

    assert_fused(dipole, inputs((9, 3), (7,)))


def test_a_network_of_one_point_may_be_as_wide_as_the_mesh_is_long():
    def function(x, y, u, first, second, last):
        return nn.functional.linear(x @ first, second).tanh() @ last * y

    assert_fused(function, inputs((3, 32), (32, 32), (32, 3), sources=32), orders=1)


def test_the_gradient_of_a_leaf_that_is_an_expanded_view():
    x, y, weights, u = inputs()
    table = torch.ones(()).double().expand(7, 9, 1).requires_grad_()
    found, expected = (
        torch.autograd.grad(total(lambda x, y, u: table * (x - y), x, y, weights, u).sum(), table)
        for total in (fused_sum, dense_sum)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("function", "path"),
    [
        (lambda x, y: (x.expand(-1, -1, y.shape[2], -1).sin() - y).abs(), "formula"),
        (lambda x, y: torch.zeros(x.shape[1], y.shape[2], 1).sin() + x - y, "tiled"),
        (lambda x, y: x.repeat(1, 1, y.shape[2], 1) - y, "tiled"),
    ],
)
def test_sizes_of_both_sides_allocate_nothing_per_pair(function, path):
    n, kernel = 5000, fh.kernels.Linear(function)

    def run():
        fh.kernel_integral(kernel, torch.ones(1, 1, n), fh.Grid(n, rule="left"))

    with fh.record_paths() as taken:
        assert peak_megabytes(run, CPU) < n * n / 1e6
    assert taken[0] == ("kernel_integral", path)


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"causal": "strict"}, {"causal": "strict", "radius": 0.3}]
)
def test_a_function_may_be_singular_at_a_point_that_is_in_no_pair(options):
    grid, a = fh.Grid(9, rule="trapezoid"), torch.tensor(0.7, requires_grad=True)
    kernel = fh.kernels.Urysohn(lambda x, y, u: (a / x).sqrt() * (y + u))

    def gradient():
        return torch.autograd.grad(
            fh.kernel_integral(kernel, torch.ones(1, 1, 9), grid, **options).sum(), a
        )

    with fh.force_path("reference"):
        expected = gradient()
    with fh.record_paths() as taken:
        torch.testing.assert_close(gradient(), expected)
    assert ("kernel_integral", "formula") in taken


def test_a_source_where_the_kernel_is_infinite_spoils_only_the_samples_that_have_it():
    points, weights = torch.tensor([[0.0], [1], [2]]), torch.tensor([[0.0, 1, 1], [1, 1, 1]])
    kernel = fh.kernels.Linear(lambda x, y: (x + 1) / y)
    out = fh.kernel_integral(kernel, torch.ones(2, 1, 3), fh.Points(points, weights))
    assert out[0, 0].tolist() == [0, 3, 4.5] and out[1].isinf().all()


def test_threads_trace_at_once():
    tensors, results = inputs(), {}

    def run(k):
        results[k] = [fused_sum(lambda x, y, u: (x - k * y).sin(), *tensors) for _ in range(20)][-1]

    threads = [threading.Thread(target=run, args=(k,)) for k in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    for k in range(4):
        torch.testing.assert_close(
            results[k], dense_sum(lambda x, y, u, k=k: (x - k * y).sin(), *tensors)
        )


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_keeps_the_formula_if_its_graph_may_break(fullgraph):
    def model(x, y, weights, u):
        return fused_sum(lambda x, y, u: (x - y).cos() * u, x, y, weights, 2 * u).tanh()

    torch.compiler.reset()
    tensors, compiled = inputs(), torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    with fh.record_paths() as taken:
        found = compiled(*tensors)
    torch.testing.assert_close(found, model(*tensors))
    assert (("formula", "native") in taken) != fullgraph


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_compiled_function_is_a_kernel():
    def function(x, y, u):
        return (x - y).square().sum(-1).neg().exp()

    tensors, compiled = inputs(), torch.compile(function, backend="eager")
    torch.testing.assert_close(fused_sum(compiled, *tensors), dense_sum(function, *tensors))


@pytest.mark.slow
def test_a_whole_graph_searches_and_sums_within_a_radius():
    kernel = fh.kernels.Linear(lambda x, y: (x - y).square().sum(-1).neg().exp())
    x, u = torch.rand(50, 2), torch.randn(2, 3, 50, requires_grad=True)
    mesh, gaps = fh.Points(x, torch.ones(50)), (x[:, None] - x).norm(dim=-1)
    torch.compiler.reset()
    compiled = torch.compile(fh.kernel_integral, backend="aot_eager", fullgraph=True)
    found, expected = (
        compiled(kernel, u, mesh, radius=0.3),
        u @ ((-(gaps**2)).exp() * (gaps <= 0.3)),
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v.sum(), u) for v in (found, expected)))

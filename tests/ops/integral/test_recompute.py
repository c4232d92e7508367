"""Callable kernels in many tiles: every way of closing over a tensor gets its gradient."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import fredholm as fh
from fredholm.ops.integral import select
from oracles import assert_close

GRID = fh.Grid(7, rule="gauss")
X = GRID.points


@pytest.fixture(autouse=True)
def _many_tiles(monkeypatch):
    monkeypatch.setattr(fh._common.tiles, "_TILE_ENTRIES", 250)
    monkeypatch.setattr(select, "why_no_back_end", lambda like: "a test")


def integral(k, u=None):
    u = X.new_ones(1, 1, 7) if u is None else u
    return fh.kernel_integral(fh.kernels.Linear(k), u, GRID)[0, 0]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return (grad * b).sum_to_size(a.shape), (grad * a).sum_to_size(b.shape)


def slope(a, x, y):
    with torch.enable_grad():
        gap = (x - y).detach().requires_grad_()
        return torch.autograd.grad((a * gap).sin().sum(), gap, create_graph=True)[0]


def cached(a):
    cache = []

    def k(x, y):
        if not cache:
            cache.append(a.exp())
        return cache[0] * x * y

    return k


CLOSURES = {
    "one from another": lambda a: (lambda b: lambda x, y: (a * x + b * y).sin())(a.exp()),
    "in a list": lambda a: lambda x, y: torch.stack([a, a * a]).sum() * x * y,
    "in late tiles only": lambda a: (
        lambda x, y: torch.where(x > 0.8, a * a * y, y) if x.max() > 0.8 else y + 0 * x
    ),
    "by a Function": lambda a: lambda x, y: Product.apply(a, x - y).sin(),
    "inside a Function": lambda a: lambda x, y: Product.apply(a * x, y).sin(),
    "by TorchScript": lambda a: (lambda f: lambda x, y: f(a, x - y).sin())(
        torch.jit.trace(torch.mul, (a, X))
    ),
    "with autograd": lambda a: lambda x, y: slope(a, x, y),
    "cached": cached,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", CLOSURES)
def test_first_and_second_derivatives(name):
    def derivatives(compute):
        a = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
        out = compute(CLOSURES[name](a))
        (first,) = torch.autograd.grad(out.square().sum(), a, create_graph=True)
        return out, first, *torch.autograd.grad(first, a)

    expected = derivatives(lambda k: k(X[:, None], X[None])[..., 0] @ GRID.weights)
    for pair in zip(derivatives(integral), expected, strict=True):
        assert_close(*pair)


def test_all_tiles_are_one_node():
    a = torch.ones((), requires_grad=True)
    out = integral(lambda x, y: (a * x * y).sin())
    nodes, count = [out.grad_fn], 0
    while nodes:
        count += 1
        nodes += [node for node, _ in nodes.pop().next_functions if node is not None]
    assert count < 12


def test_dropout_draws_the_same_in_backward():
    u = X.new_ones(1, 1, 7).requires_grad_()
    out = integral(lambda x, y: nn.functional.dropout(x * y), u).sum()
    torch.rand(5)
    state = torch.get_rng_state()
    assert_close(torch.autograd.grad(out, u)[0].sum(), out)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_module_under_functional_call():
    layer = fh.nn.KernelIntegral(fh.kernels.MLP(nn.Linear(2, 1, bias=False), ("x", "y"))).double()

    def run(weight):
        return (
            torch.func.functional_call(layer, {"kernel.net.weight": weight}, (X.T[None], GRID)) ** 2
        )

    assert torch.autograd.gradcheck(run, torch.randn(1, 2).double().requires_grad_())


def test_a_lengthscale_kept_positive():
    kernel = fh.kernels.Gaussian(nn.Parameter(torch.tensor(-1.0).exp()))
    parametrize.register_parametrization(kernel, "lengthscale", nn.Softplus())
    fh.kernel_integral(kernel, X.T[None], GRID).sum().backward()
    assert kernel.parametrizations.lengthscale.original.grad > 0


@pytest.mark.parametrize(("factor", "what"), [(1, "tensors"), (2, "values")])
def test_a_closure_that_changes_before_backward_is_noticed(factor, what):
    held = [torch.ones((), requires_grad=True)]
    out = integral(lambda x, y: (held[0] * x * y).sin())
    held[0] = factor * held[0]
    with pytest.raises(RuntimeError, match=f"other {what} in backward"):
        out.sum().backward()


GROWTH = """
import resource, torch, fredholm as fh
a = torch.ones((), requires_grad=True)
kernel = fh.kernels.Urysohn(lambda x, y, u: (a * x - y).sin().cumsum(-1) * u)
for n in (1000, 7000):
    fh.kernel_integral(kernel, torch.ones(1, 1, n), fh.Grid(n, rule="left")).sum().backward()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.slow
def test_the_process_does_not_grow_with_the_pairs():
    before, after = map(int, subprocess.check_output([sys.executable, "-c", GROWTH]).split())
    assert (after - before) * 1024 < 7000**2  # under a byte each


def test_inside_a_checkpoint():
    def run(a):
        return integral(lambda x, y: (a * x * y).sin()).square()

    a = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    outs = (checkpoint(run, a, use_reentrant=False), run(a))
    assert_close(*(torch.autograd.grad(out.sum(), a)[0] for out in outs))

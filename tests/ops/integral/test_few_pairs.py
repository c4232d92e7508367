"""The path for few pairs gives what the fused ones do, and never serves an outdated matrix."""

import contextlib
import gc
import math
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import fredholm as fh
from fredholm import kernels
from fredholm.kernels import radial
from kernel_cases import KERNELS, build
from oracles import assert_close, random_points

pytestmark = pytest.mark.dense

F64 = torch.float64
GRID, U = fh.Grid(9, rule="gauss"), torch.linspace(-1, 2, 18, dtype=F64).view(1, 2, 9)
FUNCTIONS = [name for name in KERNELS if not any(n in name for n in ("abel", "net", "ridge"))]
DECAY = 1.0


def mesh_of(kind):
    points, weights = torch.rand(3, 9, 1, dtype=F64), torch.rand(3, 9, dtype=F64) + 0.1
    if kind == "absent":
        points[1, 2], weights[1, 2] = torch.nan, 0
    leaves = (points[0], weights[0]) if kind == "shared" else (points, weights)
    return [t.requires_grad_() for t in leaves]


def fused(kernel, u=U, domain=GRID):
    with fh.force_path("native"):
        return fh.kernel_integral(kernel, u, domain)


@pytest.mark.parametrize("kind", ["shared", "meshes", "absent"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_two_derivatives(name, kind):
    kernel, leaves = build(name)[0].double(), mesh_of(kind)
    u = torch.randn(3, 2, 9, dtype=F64, requires_grad=True)
    inputs, found = [u, *leaves, *kernel.parameters()], []
    for path in (None, "native"):
        with fh.force_path(path), fh.record_paths() as taken:
            out = fh.kernel_integral(kernel, u, fh.Points(*leaves))
        assert (taken == [("kernel_integral", "dense")]) == (path is None)
        grads = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
        size = sum(grad.square().sum() for grad in grads)
        found.append([out, *grads, *torch.autograd.grad(size, inputs)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "function",
    [
        lambda gap: torch.cos(gap.square().sum(-1).sqrt()),
        lambda gap: torch.cos(gap.square().sum(-1) ** 0.5),
        lambda gap: torch.where((r := gap.norm(dim=-1)) > 0, 1 / r, 0),
        lambda gap: torch.special.bessel_j0(gap.norm(dim=-1)),
    ],
)
def test_a_gradient_that_torch_would_lose_takes_the_formula(function):
    scale = torch.tensor(2.0, dtype=F64, requires_grad=True)
    op = fh.IntegralOperator(kernels.Linear(lambda x, y: function(scale * (x - y))), GRID)
    found, expected = (torch.autograd.grad(out.sum(), scale) for out in (op(U), fused(op.kernel)))
    torch.testing.assert_close(found, expected)
    assert op.path == "formula"
    with torch.no_grad():
        assert op.path == "dense"
        assert_close(op(U), fused(op.kernel))


def test_a_kernel_that_stays_the_same_is_evaluated_once(monkeypatch):
    calls, profile = [], radial.profile
    monkeypatch.setattr(radial, "profile", lambda *args: calls.append(1) or profile(*args))
    fh.clear_caches()
    with torch.inference_mode():
        fh.kernel_integral(kernels.Cauchy(0.37), U, GRID)
    u = U.clone().requires_grad_()
    fh.kernel_integral(kernels.Cauchy(0.37), u, fh.Grid(9, rule="gauss")).sum().backward()
    assert len(calls) == 1 and u.grad is not None


def test_every_change_to_what_a_function_reads_is_seen(monkeypatch):
    number, tensor, rebound = 1.0, torch.ones(1), torch.ones(1)
    items, options, base = [1.0], types.SimpleNamespace(rate=1.0), kernels.Gaussian(0.2)

    def inner(gap, rate=1.0):
        return torch.exp(-rate * number * DECAY * math.pi * tensor * rebound * gap**2)

    def rebind():
        nonlocal rebound
        rebound = 2 * rebound

    def raise_number():
        nonlocal number
        number += 1

    plain = kernels.Linear(lambda x, y: inner(x - y)) + base
    changes = [
        (plain, raise_number),
        (plain, rebind),
        (plain, lambda: tensor.numpy().fill(3)),
        (plain, lambda: monkeypatch.setitem(globals(), "DECAY", 0.3)),
        (plain, lambda: setattr(inner, "__defaults__", (0.2,))),
        (plain, lambda: setattr(base, "lengthscale", 0.4)),
        (plain, lambda: base.register_forward_hook(lambda module, args, out: 2 * out)),
        (kernels.Linear(lambda x, y: items[0] * x * y), lambda: items.insert(0, 2.0)),
        (kernels.Linear(lambda x, y: options.rate * x * y), lambda: setattr(options, "rate", 2.0)),
    ]
    for kernel, change in changes:
        op = fh.IntegralOperator(kernel, GRID)
        before = op(U)
        change()
        assert not torch.allclose(op(U), before)
        assert_close(op(U), fused(kernel))


def test_a_parameter_gets_its_gradient_after_a_call_without_one():
    length = nn.Parameter(torch.tensor(0.2, dtype=F64))
    op = fh.IntegralOperator(kernels.Gaussian(length), GRID)
    with torch.no_grad():
        op(U)
    found, expected = (torch.autograd.grad(out.sum(), length) for out in (op(U), fused(op.kernel)))
    torch.testing.assert_close(found, expected)


def test_a_random_kernel_draws_at_every_call():
    op = fh.IntegralOperator(kernels.Linear(lambda x, y: 1 + 1e-6 * torch.randn_like(x - y)), GRID)
    assert not torch.equal(op(U), op(U))


def test_a_function_that_mixes_pairs_is_refused_as_on_many_points():
    kernel = kernels.Linear(lambda x, y: (k := (x - y).exp()) / k.sum(2, keepdim=True))
    with pytest.raises(ValueError, match="depends on the other pairs"):
        fh.kernel_integral(kernel, torch.ones(1, 1, 30), fh.Grid(30, rule="gauss"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.complex64])
@pytest.mark.parametrize("value", [1.5, 2j])
def test_precisions_and_complex_values(value, dtype):
    kernel, u = kernels.Linear(lambda x, y: value * x), U.to(dtype)
    with torch.autocast("cpu") if dtype == torch.float32 else contextlib.nullcontext():
        torch.testing.assert_close(fh.kernel_integral(kernel, u, GRID), fused(kernel, u))


def test_a_wide_function_keeps_nothing_per_pair():
    waves = torch.randn(1, 1000, requires_grad=True)
    kernel = kernels.Linear(lambda x, y: ((x - y) @ waves).cos().sum(-1))
    assert fh.IntegralOperator(kernel, random_points(100, 1, dtype=torch.float32)).path != "dense"


@pytest.mark.parametrize("wrap", [lambda k: k, lambda k: kernels.Hammerstein(k, torch.tanh)])
def test_a_kernel_is_not_served_by_an_equal_one_that_has_changed_since(wrap):
    first, second = (wrap(kernels.Gaussian(torch.tensor(0.21, dtype=F64))) for _ in range(2))

    def results(kernel):
        solved = fh.solve(kernel, U, GRID, method="newton").value
        return fh.kernel_integral(kernel, U, GRID), solved, fh.logdet(kernel, GRID, U)

    expected = results(first)
    next(first.buffers()).mul_(2)
    torch.testing.assert_close(results(second), expected)


def test_functions_that_a_kept_matrix_must_not_trust(tmp_path):
    path, sparse = str(tmp_path / "gain.npy"), torch.ones(1, dtype=F64).to_sparse()

    def slope(x, y):
        with torch.enable_grad():
            gap = (x - y).detach().requires_grad_()
            return torch.autograd.grad(gap.square().add(1).sqrt().sum(), gap)[0]

    functions = [
        slope,
        lambda x, y: float(np.load(path)) * x * y,
        lambda x, y: torch.pow(input=x - y, exponent=2) * sparse.to_dense(),
        *[lambda x, y, z=zero: math.atan2(z, -1) * x * y for zero in (0.0, -0.0)],
    ]
    for gain in (1.0, 2.0):
        np.save(path, gain)
        for kernel in map(kernels.Linear, functions):
            assert_close(fh.kernel_integral(kernel, U, GRID), fused(kernel))


def test_a_kept_matrix_does_not_keep_its_kernel():
    kernel = kernels.Gaussian(torch.tensor(0.123))
    fh.kernel_integral(kernel, U, GRID)
    alive = weakref.ref(kernel)
    del kernel
    gc.collect()
    assert alive() is None

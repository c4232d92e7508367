"""Sums on equal steps by the FFT, against the direct sum in float64."""

import pytest
import torch
from torch import nn

import fredholm as fh
from oracles import assert_close

K, F64 = fh.kernels, torch.float64
KERNELS = {
    "radial": lambda d, a: 2 * K.Matern(0.3 * a, 1.5),
    "odd": lambda d, a: K.Linear(lambda x, y: (a * (x - y).sum(-1) + 0.3).sin()),
    "vector": lambda d, a: K.Linear(
        lambda x, y: torch.cat([(a * (x - y)[..., :1]).exp(), (x - y)[..., -1:]], -1)
    ),
    "matrix": lambda d, a: K.Linear(
        lambda x, y: ((x - y)[..., :1, None] * a * torch.arange(6.0).view(3, 2)).cos()
    ),
    "complex": lambda d, a: K.Linear(lambda x, y: (3j * a * (x - y).sum(-1)).exp()),
    "hammerstein": lambda d, a: K.Hammerstein(K.Gaussian(0.2 * a), torch.tanh),
}


def by_both(kernel, u, domain, leaves, **options):
    results = []
    for path in ("fft", "reference"):
        with fh.force_path(path), fh.record_paths() as taken:
            out = fh.kernel_integral(kernel, u, domain, **options)
        assert (("kernel_integral", "fft") in taken) == (path == "fft")
        loss = (out * torch.arange(out.numel()).view(out.shape).sin()).abs().square().sum()
        results.append([out, *torch.autograd.grad(loss, leaves, retain_graph=True)])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 1e-10)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    "options", [{}, {"periodic": True}, {"causal": True}, {"causal": "strict"}, {"skip_self": True}]
)
@pytest.mark.parametrize(
    ("shape", "rule"), [((17,), "simpson"), ((6, 9), "left"), ((4, 3, 5), "midpoint")]
)
def test_values_and_gradients(name, options, shape, rule):
    a, u = torch.tensor(1.1, dtype=F64), torch.randn(2, 2, *shape, dtype=F64)
    leaves = [a.requires_grad_(), u.requires_grad_()]
    by_both(
        KERNELS[name](len(shape), a),
        u,
        fh.Grid(shape, rule=rule, bounds=(1, 2.5)),
        leaves,
        **options,
    )


def test_factors_networks_abel_and_points_on_a_lattice():
    line, u = fh.Grid(40, rule="trapezoid"), torch.randn(2, 2, 40, dtype=F64, requires_grad=True)
    by_both(K.Linear(lambda x, y: x.cos() * (x - y).exp() * (1 + y)), u, line, [u])
    net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    by_both(K.MLP(net, inputs=("x-y",), output="diagonal"), u, line, [u, net[0].weight])
    by_both(K.Abel(K.Gaussian(0.4)), u, line, [u], causal=True)
    nodes = fh.Grid((9, 7), rule="left").points
    some, query = (
        fh.Points(x, torch.rand(len(x))) for x in (nodes[torch.randperm(63)[:40]], nodes + 0.05)
    )
    by_both(K.Cauchy(0.3), u, some, [u], query=query)


def test_a_large_grid_takes_it_unasked_and_no_other_kernel_does():
    grid, u = fh.Grid((90, 80), rule="midpoint"), torch.randn(1, 1, 90, 80)
    for kernel, path in (
        (K.Gaussian(0.1), "fft"),
        (K.Linear(lambda x, y: (x * y).sum(-1).sin()), "formula"),
    ):
        op = fh.IntegralOperator(kernel, grid)
        assert_close(
            op(u).flatten()[::99],
            fh.kernel_integral(
                kernel, u, grid, query=fh.Points(grid.points[::99], torch.ones(73))
            ).flatten(),
            1e-5,
        )
        assert op.path == path


@pytest.mark.parametrize(
    ("dtype", "end", "bound"),
    [(torch.float32, 20, 2e-5), (torch.float32, 70, 2e-5), (F64, 300, 1e-11)],
)
def test_each_entry_of_a_growing_sum_is_accurate(dtype, end, bound):
    line = fh.Grid(6000, rule="trapezoid", bounds=(0, end))
    t, step = line.points.T[None], end / 5999
    op = fh.IntegralOperator(K.Linear(lambda x, y: 1), line, causal=True)
    expected = step * (t.exp().cumsum(2) - (t.exp() + 1) / 2)
    torch.testing.assert_close(op(t.exp().to(dtype)).double(), expected, rtol=bound, atol=0)
    assert op.path == "fft"


def test_the_tail_of_a_bump_keeps_its_digits():
    grid, u = fh.Grid((80, 80), rule="left"), torch.zeros(1, 1, 80, 80)
    u[..., 3, 5] = 6400
    expected = (-(grid.points - grid.points[245]).square().sum(1) / 0.02).exp()
    found = fh.kernel_integral(K.Gaussian(0.1), u, grid).flatten().double()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-26)


def test_nan_reaches_no_earlier_query():
    line, u = fh.Grid(5000, rule="trapezoid"), torch.randn(2, 1, 5000)
    clean = fh.kernel_integral(K.Cauchy(0.3), u, line, causal=True)
    u[0, 0, 3000] = torch.nan
    found = fh.kernel_integral(K.Cauchy(0.3), u, line, causal=True)
    assert found[0, 0, 3000:].isnan().all()
    assert_close(found[..., :3000], clean[..., :3000], 1e-6)


@pytest.mark.parametrize("is_linear", [True, False])
def test_a_long_volterra_equation_marches_in_runs(is_linear):
    line, rate = (
        fh.Grid(4001, rule="trapezoid", bounds=(0, 9)),
        torch.tensor(1.0, dtype=F64, requires_grad=True),
    )
    kernel, t = K.Linear(lambda x, y: -rate * (x - y)), line.points.T[None]
    kernel = kernel if is_linear else K.Hammerstein(kernel, lambda v: v + 1)
    with fh.record_paths() as taken:
        u = fh.solve(kernel, torch.ones_like(t), line, causal=True).value
    assert ("kernel_integral", "fft") in taken
    expected = (rate.sqrt() * t).cos() if is_linear else 2 * (rate.sqrt() * t).cos() - 1
    assert_close(u, expected, 1e-5)
    assert_close(*[torch.autograd.grad((v * t).sum(), rate)[0] for v in (u, expected)], 1e-4)


def test_a_tolerance_takes_one_fft(monkeypatch):
    grid, u = fh.Grid((80, 80), rule="left"), torch.zeros(1, 1, 80, 80)
    u[..., 9:30, 9:30] = 1e3
    expected = fh.kernel_integral(K.Gaussian(0.02), u, grid)
    monkeypatch.delattr("fredholm.ops.convolution.op.Refinement")
    assert_close(fh.kernel_integral(K.Gaussian(0.02), u, grid, tol=1e-3), expected, 1e-6)

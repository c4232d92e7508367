"""`record_paths` shows every fall to a twin."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fredholm as fh
from fredholm.ops.dispatch.torch_state import needs_dispatch

GRID = fh.Grid(6, rule="left")


def integral(kernel):
    return lambda u: fh.kernel_integral(kernel, u, GRID)


def network():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))


NONLINEAR = {
    "layer": lambda: fh.nn.OperatorLayer(fh.nn.FiniteRank(1, 1, fh.bases.Fourier(4))),
    "mlp": lambda: fh.nn.NeuralOperator(1, 1, 2, fh.bases.Fourier(4), 1),
    "network": lambda: integral(fh.kernels.MLP(network())),
    "distances": lambda: lambda u: fh.distances(u, torch.ones(2, 1, 6), GRID),
    "hats": lambda: lambda u: fh.partition_of_unity(u, torch.rand(2, 1, 6), GRID, 9.0),
}
LINEAR = {
    "finite_rank": lambda: fh.nn.FiniteRank(1, 1, fh.bases.Fourier(4)),
    "radial": lambda: integral(fh.kernels.Gaussian(0.3)),
}


def twins_in(derivative, function):
    with fh.record_paths() as taken:
        derivative(function, torch.rand(2, 1, 6, requires_grad=True))
    assert taken
    return {op for op, path in taken if path == "reference"}


def first(function, u):
    return torch.autograd.grad(function(u).square().sum(), u, create_graph=True)[0]


def second(function, u):
    first(function, u).square().sum().backward()


def forward_mode(function, u):
    torch.func.jvp(function, (u.detach(),), (torch.ones_like(u),))


@pytest.mark.parametrize("op", NONLINEAR)
def test_higher_derivatives_and_forward_mode_show_the_twin(op):
    function = NONLINEAR[op]()
    assert not twins_in(first, function)
    names = ("network_curvature", "network_tangent") if op == "network" else (f"{op}_backward", op)
    assert names[0] in twins_in(second, function)
    assert names[1] in twins_in(forward_mode, function)


@pytest.mark.parametrize("op", LINEAR)
def test_linear_ops_need_no_twin(op):
    function = LINEAR[op]()
    assert not twins_in(second, function) and not twins_in(forward_mode, function)


def test_forward_mode_in_the_points_needs_no_twin():
    def moving(x):
        domain = fh.Points(x[0].T, torch.ones(6))
        return fh.kernel_integral(fh.kernels.Gaussian(0.3), torch.ones(1, 1, 6), domain)

    assert not twins_in(forward_mode, moving)


def test_a_plain_call_skips_the_dispatcher_but_no_tool_misses_it():
    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    class Dispatches(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    u, basis = torch.randn(1, 1, 8), fh.bases.Fourier(4)
    assert not needs_dispatch([u, None, nn.Parameter(u)])
    assert needs_dispatch([torch._neg_view(u)]) and needs_dispatch([u.to("meta")])
    for mode in (Functions(), Dispatches()):
        seen = []
        with mode:
            fh.analyze(u, basis)
        assert "fredholm.project.default" in seen
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        fh.analyze(u, basis)
    assert "fredholm::project" in {event.name for event in trace.events()}

"""`record_paths` shows every fall to a twin."""

import pytest
import torch
from torch import nn

import fredholm as fh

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

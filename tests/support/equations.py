"""Small equations with every kind of kernel, on every kind of domain."""

import math

import torch
from torch import nn

import fredholm as fh
from fredholm import kernels
from integral_oracles import sequential


def number(value):
    return nn.Parameter(torch.tensor(value))


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.a = formula, number(0.6)

    def forward(self, *args):
        return self.formula(self.a, *args)


def wave(a, x, y):
    return a * torch.cos(3 * x - y).mean(-1, keepdim=True)


def network(d, inputs, output, count=2):
    size = sum(2 if name[0] == "u" else d for name in inputs)
    return kernels.MLP(sequential([size, 5, count], nn.Tanh), inputs, output)


# From the dimension to a kernel on two channels.
LINEAR = {
    "radial": lambda d: kernels.Gaussian(number(0.2)),
    "compact": lambda d: kernels.Wendland(number(0.7)),
    "scalar": lambda d: kernels.Linear(Formula(wave)),
    "diagonal": lambda d: network(d, ("x", "y"), "diagonal"),
    "matrix": lambda d: network(d, ("y", "x"), "matrix", 4),
}
NONLINEAR = {
    "hammerstein": lambda d: kernels.Hammerstein(kernels.Cauchy(number(0.2)), torch.tanh),
    "mixing": lambda d: kernels.Hammerstein(
        network(d, ("x", "y"), "matrix", 6), nn.Sequential(nn.Linear(2, 3), nn.Tanh())
    ),
    "urysohn": lambda d: kernels.Urysohn(
        Formula(lambda a, x, y, u: wave(a, x, y) * u.flip(-1).sin())
    ),
    "network": lambda d: network(d, ("x", "y", "u_x", "u_y"), "integrand"),
    "factor": lambda d: network(d, ("u_x", "y"), "matrix", 4),
    "ridge": lambda d: kernels.Ridge(number([0.3, -0.4]), 1.5, 0.2, argument="u_x"),
    "attention": lambda d: small(kernels.Attention(2, key_channels=4, heads=2)),
}
KERNELS = LINEAR | NONLINEAR


def small(module):
    for parameter in module.parameters():
        parameter.data *= 0.5
    return module


def padded_meshes(shared_points=False, n=9, d=2, batch=3):
    """Each sample lacks other points, and has a duplicate."""
    points = torch.rand(*([] if shared_points else [batch]), n, d, dtype=torch.float64)
    points[..., 4, :] = points[..., 6, :]
    weights = (0.5 + torch.rand(batch, n, dtype=torch.float64)) / n
    weights[torch.arange(batch), torch.arange(batch)] = 0
    if not shared_points:
        points[weights == 0] = math.nan
    return fh.Points(points, weights)


DOMAINS = {
    "line": lambda: fh.Grid(11, rule="gauss"),
    "plane": lambda: fh.Grid((3, 4), rule="trapezoid"),
    "meshes": padded_meshes,
    "masks": lambda: padded_meshes(True, d=1),
}


def setting(kernel, domain, dtype=torch.float64):
    """The kernel, the domain, and a batch of functions that are 0 at its absent points."""
    domain = DOMAINS[domain]()
    u = torch.randn(3, 2, *domain.shape, dtype=dtype) / 2
    return KERNELS[kernel](domain.points.shape[-1]).to(dtype), domain, domain._masked(u)


def planted(kernel, u, domain, **options):
    """The f for which u is a solution."""
    return (u - fh.kernel_integral(kernel, u, domain, **options)).detach()


def nodes(grid):
    return grid.points.T[None]


def constant(value):
    return kernels.Linear(lambda x, y: value)

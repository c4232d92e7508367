"""One kernel of each kind, for two channels on a line, and the options that it needs."""

import torch
from torch import nn

import fredholm as fh
from integral_oracles import sequential

K = fh.kernels


def bump(x, y):
    return torch.exp(-20 * (x - y).square().sum(-1))


# Each takes `own`, which maps a kernel's class to the class to build.
KERNELS = {
    "gaussian": lambda own: own(K.Gaussian)(0.2),
    "matern": lambda own: own(K.Matern)(nn.Parameter(torch.tensor(0.2)), 1.5),
    "cauchy": lambda own: own(K.Cauchy)(0.2),
    "wendland": lambda own: own(K.Wendland)(0.5),
    "linear": lambda own: own(K.Linear)(bump),
    "urysohn": lambda own: own(K.Urysohn)(lambda x, y, v: bump(x, y)[..., None] * v.sin()),
    "nonlinear": lambda own: own(K.Nonlinear)(lambda x, y, u, v: (u - v + x - y).tanh() / 4),
    "ridge": lambda own: own(K.Ridge)(bump, 1.0, 0.5),
    "hammerstein": lambda own: own(K.Hammerstein)(K.Gaussian(0.2), torch.tanh),
    "inside_hammerstein": lambda own: K.Hammerstein(own(K.Gaussian)(0.2), torch.tanh),
    "network": lambda own: own(K.MLP)(sequential([6, 5, 2])),
    "linear_network": lambda own: own(K.MLP)(sequential([2, 5, 4]), ("x", "y"), "matrix"),
    "abel": lambda own: own(K.Abel)(K.Gaussian(0.2), 0.3),
    "inside_abel": lambda own: K.Abel(own(K.Gaussian)(0.2), 0.3),
    "around_abel": lambda own: own(K.Hammerstein)(K.Abel(K.Gaussian(0.2), 0.3), torch.tanh),
}
ALL_KERNELS = {**KERNELS, "attention": lambda own: own(K.Attention)(2)}


def build(name, own=lambda kind: kind):
    torch.manual_seed(1)
    return ALL_KERNELS[name](own), {"causal": True} if "abel" in name else {}

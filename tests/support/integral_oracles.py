"""Kernel integrals with every pair in memory, written from the formulas."""

import copy
import itertools
import math

import torch
from torch import nn

import fredholm as fh
from oracles import assert_matches

RADIAL = {
    "gaussian": (fh.kernels.Gaussian, lambda r: torch.exp(-(r**2) / 2)),
    "matern12": (lambda scale: fh.kernels.Matern(scale, 0.5), lambda r: torch.exp(-r)),
    "matern32": (
        lambda scale: fh.kernels.Matern(scale, 1.5),
        lambda r: (1 + math.sqrt(3) * r) * torch.exp(-math.sqrt(3) * r),
    ),
    "matern52": (
        lambda scale: fh.kernels.Matern(scale, 2.5),
        lambda r: (1 + math.sqrt(5) * r + 5 * r**2 / 3) * torch.exp(-math.sqrt(5) * r),
    ),
    "cauchy": (fh.kernels.Cauchy, lambda r: 1 / (1 + r**2)),
    "wendland": (fh.kernels.Wendland, lambda r: (1 - r).clamp(min=0) ** 4 * (4 * r + 1)),
}
PAIRS = [
    {},
    {"causal": True},
    {"causal": "strict"},
    {"radius": 0.41},
    {"radius": 0.6, "causal": True},
]
INTEGRALS = {
    "gaussian": lambda: fh.kernels.Gaussian(torch.nn.Parameter(torch.tensor(0.4))),
    "diagonal": lambda: fh.kernels.MLP(sequential([10, 5, 3]), output="diagonal"),
    "shared": lambda: fh.kernels.MLP(sequential([4, 5, 9]), ("x", "y"), "matrix"),
    "attention": lambda: fh.kernels.Attention(3),
}


def dense(integrand, u, u_query, x, y, w, radius=None, causal=False):
    """integrand(x, y, u_x, u_y) gets (batch, queries, sources, features), fully expanded."""
    shape = (len(u), x.shape[-2], y.shape[-2], -1)
    x, y = x[..., :, None, :].expand(shape), y[..., None, :, :].expand(shape)
    w = w[..., None, :].expand(shape[:3])
    if radius is not None:
        w = w * ((x - y).norm(dim=-1) <= radius)
    if causal:
        w = w * ((y < x).double() + (causal is True) * (y == x) / 2).prod(-1)
    terms = integrand(x, y, u_query.mT[:, :, None].expand(shape), u.mT[:, None].expand(shape))
    return (terms * w[..., None]).sum(2).mT


def radial_integrand(name, scale):
    return lambda x, y, _, u_y: RADIAL[name][1](((x - y) / scale).norm(dim=-1, keepdim=True)) * u_y


def mlp_integrand(net, inputs, output):
    def integrand(*given):
        named = dict(zip(("x", "y", "u_x", "u_y"), given, strict=True))
        k = net(torch.cat([named[name] for name in inputs], -1))
        if output == "matrix":
            return (k.unflatten(-1, (-1, given[3].shape[-1])) * given[3][..., None, :]).sum(-1)
        return k * given[3] if output == "diagonal" else k

    return integrand


def sequential(widths, activation=nn.GELU):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def with_parameters(module, values):
    """A copy of the module that holds the given tensors, which need not be leaves."""
    module = copy.deepcopy(module)
    for (name, _), value in zip(list(module.named_parameters()), values, strict=True):
        owner, _, leaf = name.rpartition(".")
        module.get_submodule(owner)._parameters[leaf] = value
    return module


def check_integral(
    kernel_of,
    integrand_of,
    parameters,
    dtype,
    device,
    *,
    sizes=(2, 3, 9, 11, 2),
    meshes=(),
    tolerance=None,
    **options,
):
    """Compares values and every gradient, and returns the paths taken.

    `sizes` is the batch, channels, queries (None for the domain itself), sources and dimension.
    `meshes` names what each sample has for itself: any of x, y and w.
    """
    batch, channels, m, n, d = sizes

    def own(name):
        return (batch,) if name in meshes else ()

    # Few distinct coordinates, so that causal sums have ties.
    x, y = (
        torch.randint(256, (*own(name), count, d)) / 256
        for name, count in (("x", m or 1), ("y", n))
    )
    inputs = [
        torch.randn(batch, channels, n),
        torch.randn(batch, channels, m or 1),
        x,
        y,
        (1 + torch.rand(*own("w"), n)) * 4 / n,
    ]

    def ours(u, u_query, x, y, w, *values):
        separate = {} if m is None else {"query": fh.Points(x, x.new_ones(m)), "u_query": u_query}
        out = fh.kernel_integral(kernel_of(*values), u, fh.Points(y, w), **separate, **options)
        return out + 0 * (x.sum() + y.sum() + u.sum() + u_query.sum())

    def oracle(u, u_query, x, y, w, *values):
        sides = (u, y) if m is None else (u_query, x)
        out = dense(integrand_of(*values), u, *sides, y, w, **options)
        return out + 0 * (x.sum() + y.sum() + u.sum() + u_query.sum())

    return assert_matches(ours, oracle, [*inputs, *parameters], dtype, device, tolerance)


def check_radial(name, dtype, device, scale=None, **options):
    scale = torch.tensor(0.3) if scale is None else scale
    return check_integral(
        RADIAL[name][0], lambda s: radial_integrand(name, s), [scale], dtype, device, **options
    )


def check_mlp(
    hidden,
    inputs,
    output,
    dtype,
    device,
    activation=nn.GELU,
    sizes=(2, 3, 9, 11, 2),
    outputs=None,
    **options,
):
    channels, d = sizes[1], sizes[4]
    first = sum(channels if name[0] == "u" else d for name in inputs)
    last = outputs or {"integrand": 5, "diagonal": channels, "matrix": 2 * channels}[output]
    net = sequential([first, *hidden, last], activation)
    return check_integral(
        lambda *values: fh.kernels.MLP(with_parameters(net, values), inputs, output),
        lambda *values: mlp_integrand(with_parameters(net, values), inputs, output),
        list(net.parameters()),
        dtype,
        device,
        sizes=sizes,
        **options,
    )

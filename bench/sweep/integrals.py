"""Kernel integrals, with each kernel."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import fredholm as fh

from ..case import Case
from .rows import Draw, Rows, sparse_matrix, versus

rows = Rows()
_PAIRS = (60, 3000)
_kernels = fh.kernels

# Each with the same as a function of the distance.
_RADIAL: dict[str, tuple[Callable[[], Any], Callable[[Tensor], Tensor]]] = {
    "Gaussian": (partial(_kernels.Gaussian, 0.3), lambda r: r.square_().mul_(-0.5 / 0.09).exp_()),
    "Matern": (partial(_kernels.Matern, 0.3, 0.5), lambda r: r.div_(-0.3).exp_()),
    "Cauchy": (
        partial(_kernels.Cauchy, 0.3),
        lambda r: r.div_(0.3).square_().add_(1).reciprocal_(),
    ),
    "Wendland": (
        partial(_kernels.Wendland, 1.0),
        lambda r: (1 - r).relu_().pow_(4).mul_(4 * r + 1),
    ),
    "Laplace": (
        _kernels.Laplace,
        lambda r: r.fill_diagonal_(math.inf).mul_(4 * math.pi).reciprocal_(),
    ),
    "Linear": (lambda: _kernels.Linear(lambda x, y: (x - y).norm(dim=-1).cos()), Tensor.cos_),
}


def _by_distances(name: str, domain: fh.Domain, d: Draw) -> Case:
    """`cdist` takes a product, which loses the digits of small distances."""
    (build, profile), u = _RADIAL[name], d.function(domain, 1)
    x, weights = d.here(domain.points), d.here(domain.weights).flatten()
    ours = partial(fh.kernel_integral, build(), u, domain, skip_self=name == "Laplace")
    return versus(
        ours, "cdist", lambda: (u.flatten(2) * weights) @ profile(torch.cdist(x, x)), same=False
    )


@rows.add("{} on points in 3-D", _PAIRS, covers="kernel_integral", each=list(_RADIAL))
def _radial(name: str, d: Draw) -> Case:
    return _by_distances(name, d.cloud(3), d)


@rows.add("Gaussian on {}", _PAIRS, each=("midpoint", "sphere"))
def _on_grids(kind: str, d: Draw) -> Case:
    return _by_distances("Gaussian", d.domain(kind), d)


@rows.add("{} in that dimension", (60, 1500), channels=(32, 300), each=("Gaussian", "Linear"))
def _wide(name: str, d: Draw) -> Case:
    mesh, u, dimension = d.cloud(d.channels), d.randn(1, 2, d.nodes), d.channels
    kernel: Any = _kernels.Linear(lambda x, y: (-(x - y).square().sum(-1) / dimension).exp())
    kernel = kernel if name == "Linear" else _kernels.Gaussian(math.sqrt(dimension / 2))

    def other() -> Tensor:
        x = mesh.points
        return (u * mesh.weights) @ (-torch.cdist(x, x).square() / dimension).exp()

    return versus(partial(fh.kernel_integral, kernel, u, mesh), "cdist", other)


@rows.add("Linear of x·y in that dimension", (60, 1500), channels=(32, 300))
def _wide_product(d: Draw) -> Case:
    mesh, u, dimension = d.cloud(d.channels), d.randn(1, 2, d.nodes), d.channels
    kernel, x = _kernels.Linear(lambda x, y: ((x * y).sum(-1) / dimension) ** 3), mesh.points
    ours = partial(fh.kernel_integral, kernel, u, mesh)
    return versus(ours, "matmul", lambda: (u * mesh.weights) @ (x @ x.T / dimension) ** 3)


def _network(channels: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4 + 2 * channels, 32), nn.GELU(), nn.Linear(32, channels))


_OTHERS: dict[str, Callable[[int], Any]] = {
    "Nonlinear": lambda _: _kernels.Nonlinear(lambda x, y, u_x, u_y: (u_y - u_x).sin()),
    "Urysohn": lambda _: _kernels.Urysohn(lambda x, y, u_y: (x[..., :1] * u_y).tanh()),
    "Ridge": lambda _: _kernels.Ridge(lambda x, y: (x * y).sum(-1), lambda x, y: x[..., 0], 1.0),
    "MLP": lambda channels: _kernels.MLP(_network(channels)),
}


@rows.add("{}, with backward", (60, 600), each=list(_OTHERS))
def _dense(name: str, d: Draw) -> Case:
    u, kernel = d.function(mesh := d.cloud(), 1), _OTHERS[name](d.channels).to(d.device)
    x = mesh.points[None]

    def other() -> Tensor:
        k = kernel(x[:, :, None], x[:, None], u.mT[:, :, None], u.mT[:, None])
        k = k * u.mT[:, None] if name == "Ridge" else k
        return torch.einsum("sijc,j->sci", k, mesh.weights)

    ours = partial(fh.kernel_integral, kernel, u, mesh)
    return versus(ours, "dense torch", other, trained=[u, *kernel.parameters()])


@rows.add("Hammerstein of a sum of two kernels", _PAIRS)
def _sum(d: Draw) -> Case:
    u, x = d.function(mesh := d.cloud(), 1), mesh.points
    kernel = _kernels.Hammerstein(_kernels.Gaussian(0.3) + 2 * _kernels.Cauchy(0.3), torch.tanh)

    def other() -> Tensor:
        s = torch.cdist(x, x).div_(0.3).square_()
        return (u.tanh() * mesh.weights) @ (s / -2).exp_().add_(s.add_(1).reciprocal_(), alpha=2)

    return versus(partial(fh.kernel_integral, kernel, u, mesh), "cdist", other)


@rows.add("Softmax", _PAIRS)
def _softmax(d: Draw) -> Case:
    u, x = d.function(mesh := d.cloud(), 1), mesh.points

    def other() -> Tensor:
        return u @ (torch.cdist(x, x).square_().mul_(-2) + mesh.weights.log()).softmax(1).T

    return versus(
        partial(fh.kernel_integral, _kernels.Softmax(_kernels.Gaussian(0.5)), u, mesh),
        "cdist",
        other,
    )


@rows.add("Abel, causal", (100, 20_000))
def _abel(d: Draw) -> Case:
    u, n = d.function(grid := fh.Grid(d.nodes, rule="left"), 1), d.nodes
    kernel = _kernels.Abel(_kernels.Linear(lambda x, y: (y - x).exp()))

    def other() -> Tensor:
        t = torch.arange(n + 1, device=d.device) / n
        table = 2 * t.sqrt().diff() * (-t[1:]).exp()
        bins = torch.fft.rfft(u, size := 1 << (2 * n).bit_length()) * torch.fft.rfft(table, size)
        out: Tensor = torch.fft.irfft(bins)[..., :n]
        return out

    return versus(
        partial(fh.kernel_integral, kernel, u, grid, causal=True),
        "torch.fft",
        other,
        does_less=True,
    )


@rows.add("Attention on {}, with backward", (60, 1500), channels=(8, 128), each=("left", "points"))
def _attention(kind: str, d: Draw) -> Case:
    """Equal weights need no mask."""
    u = d.function(domain := d.domain(kind), 2)
    kernel = _kernels.Attention(d.channels, heads=4).to(d.device)
    mask = None if kind == "left" else domain.weights.log().view(1, 1, 1, -1)

    def other() -> Tensor:
        maps = (kernel.query, kernel.key, kernel.value)
        q, k, v = [own(u.flatten(2).mT).unflatten(2, (4, -1)).transpose(1, 2) for own in maps]
        return functional.scaled_dot_product_attention(q, k, v, mask).mT.reshape(u.shape)

    return versus(
        partial(fh.kernel_integral, kernel, u, domain), "torch's attention", other, trained=[u]
    )


@rows.add("IntegralOperator on a fixed list of neighbours", (200, 100_000))
def _listed(d: Draw) -> Case:
    u, near = d.function(mesh := d.cloud(), 1), fh.find_neighbors(mesh, count=16)
    kernel, (sources, queries) = _kernels.Gaussian(3 / d.side), near.edges
    values = kernel(mesh.points[queries], mesh.points[sources])[:, 0] * mesh.weights[sources]
    ours = partial(fh.IntegralOperator(kernel, mesh, neighbors=near), u)
    return versus(ours, "a sparse matrix", partial(sparse_matrix(near, values, d.nodes), u))


@rows.add("IntegralOperator, its {}", (60, 5000), each=("call", "adjoint"))
def _bound(method: str, d: Draw) -> Case:
    u = d.function(mesh := d.cloud(), 1)
    operator = fh.IntegralOperator(kernel := _kernels.Gaussian(0.3), mesh)
    matrix = kernel(mesh.points[:, None], mesh.points)[..., 0] * mesh.weights[:, None]
    ours = partial(operator if method == "call" else operator.adjoint, u)
    return versus(ours, "a stored matrix", lambda: u @ matrix)


@rows.add("IntegralOperator, its matrix", _PAIRS, channels=(1,))
def _matrix(d: Draw) -> Case:
    x = (mesh := d.cloud()).points
    ours = partial(fh.IntegralOperator(_kernels.Gaussian(0.3), mesh).matrix, torch.float32)
    return versus(
        ours,
        "cdist",
        lambda: _RADIAL["Gaussian"][1](torch.cdist(x, x)).mul_(mesh.weights),
        same=False,
    )

"""Layers and models, forward and backward."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fredholm as fh

from .. import baselines, slices
from ..case import Case
from .rows import Draw, Rows, versus, versus_torch_ops

rows = Rows()
_GRID, _WIDTHS, _nn = (256, 16_000), (4, 32), fh.nn


def _modes(d: Draw) -> tuple[int, int]:
    return (min(20, d.side // 2),) * 2


@rows.add("{} on a grid", _GRID, channels=(1, 32), each=("FiniteRank", "OperatorLayer"))
def _layer(name: str, d: Draw) -> Case:
    u, rank = (
        d.function(grid := d.grid("left")),
        _nn.FiniteRank(d.channels, d.channels, fh.bases.Fourier(_modes(d))),
    )
    layer: Any = (rank if name == "FiniteRank" else _nn.OperatorLayer(rank)).to(d.device)
    convolve = baselines.truncated_matmul(grid.shape, rank.weight.shape[2:-1], d.device)

    def other() -> Tensor:
        out = convolve(u, rank.weight)
        return (
            out
            if layer is rank
            else functional.gelu(out + baselines.pointwise(u, layer.weight, layer.bias))
        )

    return versus(partial(layer, u), "matmul", other, trained=[u, *layer.parameters()])


@rows.add("NeuralOperator on a grid", _GRID, channels=_WIDTHS)
def _operator(d: Draw) -> Case:
    u, model = (
        d.randn(4, 1, d.side, d.side),
        _nn.NeuralOperator(1, 1, d.channels, fh.bases.Fourier(_modes(d))),
    )
    plain = baselines.fno(baselines.truncated_matmul, u.shape[2:], _modes(d), d.device)
    return versus(
        partial(model.to(d.device), u),
        "matmul",
        partial(plain, model, u),
        trained=list(model.parameters()),
    )


@rows.add("NeuralOperator on {}", _GRID, channels=_WIDTHS, each=("points", "sphere"))
def _operator_elsewhere(kind: str, d: Draw) -> Case:
    basis = fh.bases.Harmonics(_modes(d)[0]) if kind == "sphere" else fh.bases.Cosine((8, 8))
    domain, model = d.domain(kind), _nn.NeuralOperator(1, 1, d.channels, basis).to(d.device)
    return versus_torch_ops(
        partial(model, d.randn(4, 1, *domain.shape), domain), list(model.parameters())
    )


@rows.add("{}", _GRID, channels=_WIDTHS, each=("SpectralConv", "accelerate"), peer="neuralop")
def _interop(name: str, d: Draw) -> Case:
    from neuralop.layers.spectral_convolution import SpectralConv
    from neuralop.models import FNO

    d = d._replace(nodes=(d.side & ~1) ** 2)  # on odd grids, neuraloperator misplaces frequencies
    if name == "accelerate":
        u, theirs = d.randn(4, 1, d.side, d.side), FNO(_modes(d), 1, 1, d.channels)
        ours = fh.interop.accelerate(copy.deepcopy(theirs))
    else:
        u, theirs = d.function(d.grid("left")), SpectralConv(d.channels, d.channels, _modes(d))
        ours = fh.interop.SpectralConv(d.channels, d.channels, _modes(d))
        ours.load_state_dict(theirs.state_dict())
    ours, theirs = (model.requires_grad_(False) for model in (ours, theirs))
    return versus(partial(ours, u), "neuraloperator", partial(theirs, u), trained=[u])


@rows.add(
    "KernelIntegral over the 16 nearest, by {}",
    (200, 10_000),
    channels=_WIDTHS,
    each=("sum", "max"),
)
def _messages(reduce: str, d: Draw) -> Case:
    u, width = d.function(mesh := d.cloud(), 1), d.channels
    net = torch.nn.Sequential(
        torch.nn.Linear(2 + width, 32), torch.nn.GELU(), torch.nn.Linear(32, width)
    )
    layer = _nn.KernelIntegral(fh.kernels.MLP(net, ("x-y", "u_y")), width, reduce=reduce).to(
        d.device
    )
    near = fh.find_neighbors(mesh, count=16)
    taken = near.indices.view(-1, 16)

    def other() -> Tensor:
        gathered = u[0].T.contiguous().index_select(0, near.indices).view(-1, 16, width)
        terms: Tensor = net(torch.cat([mesh.points[:, None] - mesh.points[taken], gathered], 2))
        return (terms.amax(1) if reduce == "max" else (terms * mesh.weights[taken, None]).sum(1)).T[
            None
        ]

    return versus(
        partial(layer, u, mesh, neighbors=near), "gathers", other, trained=[u, *net.parameters()]
    )


@rows.add("MeshTransformer", (200, 10_000), covers="SliceAttention", channels=(16, 128))
def _transformer(d: Draw) -> Case:
    """Some gradients nearly cancel here, so the group `slices` compares the values."""
    mesh, u = d.cloud(3), d.randn(1, 1, d.nodes)
    model = _nn.MeshTransformer(1, 1, d.channels, dimension=3, n_layers=2).to(d.device)
    other = partial(slices.plain_model, model, u, mesh, slices.plain_block)
    return versus(
        partial(model, u, mesh), "plain torch", other, same=False, trained=[u, *model.parameters()]
    )


@rows.add("LatentOperator", (100, 5000), channels=_WIDTHS)
def _latent(d: Draw) -> Case:
    latent = fh.Grid((max(4, d.side // 2),) * 2, rule="midpoint")
    model, u = _nn.LatentOperator(1, 1, d.channels, latent).to(d.device), d.randn(2, 1, d.nodes)
    return versus_torch_ops(partial(model, u, d.cloud(), d.cloud()), [u])


def _basis() -> fh.bases.Basis:
    return fh.bases.Fourier(16)


def _hammerstein() -> fh.kernels.Kernel:
    return fh.kernels.Hammerstein(fh.kernels.Gaussian(0.1), torch.tanh)


def _half(channels: int) -> Any:
    return _nn.NeuralOperator(channels // 2, channels // 2, 8, _basis(), 2)


def _atlas(u: Tensor, grid: fh.Domain) -> Any:
    layer = _nn.Contractive(_hammerstein(), u.shape[1]).to(u.device)
    return _nn.InverseAtlas.from_data(layer, u, grid, 2)


_INVERTIBLE: dict[str, Callable[[int], Any]] = {
    "BijectiveFiniteRank": lambda c: _nn.BijectiveFiniteRank(c, _basis()),
    "Chain": lambda c: _nn.Chain(*[_nn.BijectiveFiniteRank(c, _basis()) for _ in range(3)]),
    "Contractive": lambda c: _nn.Contractive(_hammerstein(), c),
    "Coupling": lambda c: _nn.Coupling(_half(c), torch.arange(c) < c // 2),
    "InjectiveReLU": lambda c: _nn.InjectiveReLU(c, _basis()),
    "Injectivized": lambda c: _nn.Injectivized(
        _nn.FiniteRank(c, c, _basis()), fh.bases.Fourier(4), _basis()
    ),
    "Lifting": lambda c: _nn.Lifting(c, 2 * c),
    "Volterra": lambda c: _nn.Volterra(_hammerstein(), c),
}


@rows.add("{}, there and back", (64, 1000), channels=(2, 16), each=list(_INVERTIBLE))
def _invertible(name: str, d: Draw) -> Case:
    u, layer = (
        d.function(grid := fh.Grid(d.nodes, rule="left"), 16),
        _INVERTIBLE[name](d.channels).to(d.device),
    )
    return versus_torch_ops(lambda: layer.inverse(layer(u, grid), grid, project=True))


@rows.add("InverseAtlas", (32, 300), channels=(1, 4))
def _inverse_atlas(d: Draw) -> Case:
    u = d.function(grid := fh.Grid(d.nodes, rule="left"), 16)
    atlas = _atlas(u, grid)
    return versus_torch_ops(partial(atlas.inverse, atlas(u, grid).detach(), grid))


@rows.add("Flow, its log_prob", (64, 4000), channels=(1, 4))
def _flow(d: Draw) -> Case:
    u = d.function(grid := fh.Grid(d.nodes, rule="left"), 128)
    return versus_torch_ops(partial(_nn.Flow.from_data(u, grid, _basis()).log_prob, u, grid), [u])


@rows.add(
    "{}, of that many functions",
    (16, 500),
    channels=(1, 4),
    each=(
        "Mixture",
        "GeneralizedTransformer",
        "LeraySchauderOperator",
        "GavurinOperator",
        "TaylorPatches",
    ),
)
def _glued(name: str, d: Draw) -> Case:
    grid, build = fh.Grid(64, rule="midpoint"), getattr(_nn, name).from_data
    u = torch.tensordot(d.rand(d.nodes, 3), d.randn(3, d.channels, 64), 1)
    first = {
        "Mixture": ([torch.nn.Linear(64, 64) for _ in range(4)], u),
        "TaylorPatches": (torch.sin, u),
    }.get(name, (u, u.sin()))
    model = build(*first, grid, count=4).to(d.device)
    return versus_torch_ops(partial(model, u, grid), list(model.parameters())[-1:])

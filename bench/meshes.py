"""The cases for large meshes: how set-up grows, and what a loss on derivatives costs."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import fredholm as fh

from .case import (
    Case,
    Cases,
    Options,
    as_written,
    forward_only,
    our_other_call,
)
from .integral import cloud
from .precision import FLOAT32

# From points in the unit square, other such points and values at the first, to a result.
Work = Callable[[Tensor, Tensor, Tensor], Tensor]


def _mesh(points: Tensor) -> fh.Points:
    """With a copy of the points, so that nothing is kept from the call before."""
    return fh.Points(points.clone(), torch.full_like(points[..., 0], 1 / points.shape[-2]), (0, 1))


def _through_a_model(x: Tensor, query: Tensor, u: Tensor) -> Tensor:
    model = fh.nn.NeuralOperator(1, 1, 16, fh.bases.Cosine((8, 8)), n_layers=2).to(u.device)
    return model(u, _mesh(x), _mesh(query))


_WORK: dict[str, Work] = {
    "from_samples": lambda x, query, u: fh.Points.from_samples(x, (0, 1)).weights,
    "gradient": lambda x, query, u: fh.gradient(u, _mesh(x)),
    "resample": lambda x, query, u: fh.resample(u, _mesh(x), _mesh(query)),
    "NeuralOperator with a query": _through_a_model,
    "resample from a periodic line": lambda x, query, u: fh.resample(
        u, fh.Grid(len(x), rule="left"), _mesh(query[:, :1])
    ),
}


def _growth(work: Work, count: int, options: Options) -> Case:
    def on(size: int) -> Callable[[], Tensor]:
        x, query = torch.rand(2, size, 2, device=options.device)
        return partial(work, x, query, x.sum(1).sin()[None, None])

    tenth = our_other_call("ours on a tenth of the points", on(count // 10))
    return Case(on(count), forward_only, [tenth], precisions=[FLOAT32])


def growth(options: Options) -> Cases:
    """Random points in 2-D, with all set-up"""
    count = options.sized(quick=400, cpu=1_000_000, gpu=1_000_000)
    for name, work in _WORK.items():
        yield f"{name}, {count} points", partial(_growth, work, count, options)


def _rims(share: float, count: int, options: Options) -> Case:
    """That share of the points lies on a circle, and the others inside it."""
    turns = torch.arange(on_rim := int(share * count), device=options.device) * (math.tau / on_rim)
    square = torch.rand(count, 2, device=options.device)
    inside = square[(square - 0.5).norm(dim=1) < 0.49][: count - on_rim]
    x = torch.cat([torch.stack([turns.cos(), turns.sin()], 1) / 2 + 0.5, inside])

    def weights(points: Tensor) -> Tensor:
        return fh.Points.from_samples(points).weights

    plain = our_other_call("ours on a square", partial(weights, square))
    return Case(partial(weights, x), forward_only, [plain], precisions=[FLOAT32])


def rims(options: Options) -> Cases:
    """Points.from_samples where many points lie on a circle"""
    count = options.sized(quick=400, cpu=50_000, gpu=50_000)
    yield f"{count} points on a circle", partial(_rims, 1, count, options)
    yield f"{count} points in a disc, most on its rim", partial(_rims, 0.8, count, options)


def _trainer(options: Options) -> tuple[torch.nn.Module, Callable[[Tensor], list[Tensor]], int]:
    """A model, the rest of a step after its losses, and the batch size."""
    width, batch = options.sized(quick=(4, 2), cpu=(32, 8), gpu=(32, 32))
    model = fh.nn.NeuralOperator(1, 1, width, fh.bases.Cosine((12, 12))).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.0)

    def finish(losses: Tensor) -> list[Tensor]:
        (loss := losses.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss]

    return model, finish, batch


def _training(count: int, options: Options) -> Case:
    mesh, (model, finish, batch) = _mesh(cloud(count, 2, options.device).points), _trainer(options)
    u, target = torch.randn(2, batch, 1, count, device=options.device)

    def step(norm: float | fh.Sobolev) -> list[Tensor]:
        return finish(fh.norm(model(u, mesh) - target, mesh, norm))

    plain = our_other_call("ours with an L2 loss", partial(step, 2))
    return Case(partial(step, fh.Sobolev(1)), as_written, [plain], precisions=[FLOAT32])


def _collated(count: int, options: Options, *, has_model: bool) -> Case:
    model, finish, batch = _trainer(options)
    sizes = [count - k * count // (4 * batch) for k in range(batch)]
    meshes = [_mesh(torch.rand(size, 2, device=options.device)) for size in sizes]
    samples = [(mesh.points.T[:1].sin(), mesh) for mesh in meshes]
    fixed, scale = fh.collate(samples), torch.ones((), device=options.device, requires_grad=True)

    def step(u: Tensor, mesh: fh.Points) -> list[Tensor]:
        if has_model:
            return finish(fh.norm(model(u, mesh) - u, mesh, fh.Sobolev(1)))
        return list(torch.autograd.grad(fh.norm(scale * u, mesh, fh.Sobolev(1)).sum(), scale))

    plain = our_other_call("ours on a fixed batch", partial(step, *fixed))
    return Case(lambda: step(*fh.collate(samples)), as_written, [plain], precisions=[FLOAT32])


def _new_queries(count: int, options: Options) -> Case:
    model, finish, batch = _trainer(options)
    mesh = _mesh(torch.rand(batch, count, 2, device=options.device))
    u = torch.randn(batch, 1, count, device=options.device)

    def step(*, has_query: bool) -> list[Tensor]:
        query = _mesh(torch.rand_like(mesh.points)) if has_query else mesh
        return finish(fh.norm(model(u, mesh, query if has_query else None), query))

    plain = our_other_call("ours without a query", partial(step, has_query=False))
    return Case(partial(step, has_query=True), as_written, [plain], precisions=[FLOAT32])


def batches(options: Options) -> Cases:
    """A training step of NeuralOperator on a mesh for each sample"""
    for count in options.sized(quick=[50], cpu=[1000, 8000], gpu=[8000]):
        name = f"{count} points, an H1 loss on a new batch of old meshes"
        yield name, partial(_collated, count, options, has_model=True)
        yield f"{name}, without a model", partial(_collated, count, options, has_model=False)
        yield f"{count} points, new queries", partial(_new_queries, count, options)


def sobolev(options: Options) -> Cases:
    """A training step of NeuralOperator with an H1 loss, on a fixed mesh"""
    for count in options.sized(quick=[50], cpu=[1000, 16_384], gpu=[16_384]):
        yield f"{count} points with an H1 loss", partial(_training, count, options)


GROUPS = {"growth": growth, "rims": rims, "sobolev": sobolev, "batches": batches}

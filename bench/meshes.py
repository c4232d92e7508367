"""The cases for large meshes: how set-up grows, and what a loss on derivatives costs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import fredholm as fh

from .case import Baseline, Case, Cases, Mode, Options, Source, as_written, forward_only
from .integral import cloud
from .precision import FLOAT32

# From points in the unit square, other such points and values at the first, to a result.
Work = Callable[[Tensor, Tensor, Tensor], Tensor]


def _mesh(points: Tensor) -> fh.Points:
    """With a copy of the points, so that nothing is kept from the call before."""
    return fh.Points(points.clone(), torch.full_like(points[:, 0], 1 / len(points)), (0, 1))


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

    tenth = Baseline(
        "ours on a tenth of the points",
        on(count // 10),
        1 / 15,
        source=Source.FREDHOLM,
        modes=Mode.EAGER,
        compared=False,
    )
    return Case(on(count), forward_only, [tenth], precisions=[FLOAT32])


def growth(options: Options) -> Cases:
    """Random points in 2-D, with all set-up"""
    count = options.sized(quick=400, cpu=1_000_000, gpu=1_000_000)
    for name, work in _WORK.items():
        yield f"{name}, {count} points", partial(_growth, work, count, options)


def _training(count: int, options: Options) -> Case:
    mesh = _mesh(cloud(count, 2, options.device).points)
    width, batch = options.sized(quick=(4, 2), cpu=(32, 8), gpu=(32, 32))
    model = fh.nn.NeuralOperator(1, 1, width, fh.bases.Cosine((12, 12))).to(options.device)
    u, target = torch.randn(2, batch, 1, count, device=options.device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.0)

    def step(norm: float | fh.Sobolev) -> list[Tensor]:
        loss = fh.norm(model(u, mesh) - target, mesh, norm).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss]

    plain = Baseline(
        "ours with an L2 loss",
        partial(step, 2),
        1 / 1.3,
        source=Source.FREDHOLM,
        modes=Mode.EAGER,
        compared=False,
    )
    return Case(partial(step, fh.Sobolev(1)), as_written, [plain], precisions=[FLOAT32])


def sobolev(options: Options) -> Cases:
    """A training step of NeuralOperator with an H1 loss, on a fixed mesh"""
    for count in options.sized(quick=[50], cpu=[1000, 16_384], gpu=[16_384]):
        yield f"{count} points with an H1 loss", partial(_training, count, options)


GROUPS = {"growth": growth, "sobolev": sobolev}

"""The cases for conditioning and for `LatentOperator`."""

import itertools
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import fredholm as fh

from .case import Baseline, Case, Cases, Mode, Options, Source, training_step
from .precision import FLOAT32

_FEATURES = 3


def _conditioned(build: Callable[..., nn.Module], shape: tuple[int, ...], options: Options) -> Case:
    model, plain = (build(condition_features=n).to(options.device) for n in (_FEATURES, 0))
    u, condition = (torch.randn(s, device=options.device) for s in (shape, (shape[0], _FEATURES)))
    grid, own = fh.Grid(shape[2:], rule="left"), partial(training_step, target=u, fused=True)
    same: Any = {"source": Source.FREDHOLM, "modes": Mode.EAGER, "compared": False}
    without = Baseline("no condition", partial(plain, u, grid), use=own(plain), **same)
    return Case(partial(model, u, grid, condition=condition), own(model), [without])


def conditioning(options: Options) -> Cases:
    """An AdamW step with a condition of 3 numbers"""
    for batch, nodes in options.sized(
        quick=[(2, 8)], cpu=[(16, 32), (16, 64), (16, 128)], gpu=[(32, 64), (32, 128)]
    ):
        basis = fh.bases.Fourier((nodes // 4,) * 2)
        build = partial(fh.nn.NeuralOperator, 1, 1, 32, basis)
        shape = (batch, 1, nodes, nodes)
        yield f"NeuralOperator, {batch} x {nodes}^2", partial(_conditioned, build, shape, options)
    count = options.sized(quick=50, cpu=8192, gpu=100_000)
    transformer = partial(fh.nn.MeshTransformer, 1, 1, 64, dimension=1, n_layers=4)
    yield (
        f"MeshTransformer, 2 x {count}",
        partial(_conditioned, transformer, (2, 1, count), options),
    )


def _segment_sums(terms: Tensor, splits: Tensor, reduction: str, use_scatter: bool) -> Tensor:
    """Stands in for torch_scatter, without which neuraloperator loops over the points in Python."""
    counts = splits.flatten().diff()
    sums = terms.new_zeros(*terms.shape[:-2], len(counts), terms.shape[-1])
    sums = sums.index_add(-2, torch.repeat_interleave(counts), terms)
    return sums if reduction == "sum" else sums / counts.clamp(min=1)[:, None]


def _latent(count: int, nodes: int, options: Options) -> Case:
    """Both have the same grid, radius, width and modes. GINO takes one mesh at a time."""
    batch, width, modes = 4, 32, min(8, nodes // 2)
    grid = fh.Grid((nodes,) * 3, rule="midpoint")
    model = fh.nn.LatentOperator(3, 1, width, grid).to(options.device)
    normals = nn.functional.normalize(torch.randn(8, batch, count, 3, device=options.device), dim=3)
    meshes = [(0.5 + 0.3 * n, n, 0.5 + n * (0.3 + 0.2 * torch.rand_like(n))) for n in normals]
    target, turns = torch.randn_like(normals[0, :, None, :, 0]), itertools.cycle(meshes)

    def ours() -> Tensor:
        surface, u, air = (t.clone() for t in next(turns))
        weights = torch.ones_like(target[:, 0])
        out: Tensor = model(u.mT, fh.Points(surface, weights), fh.Points(air, weights))
        return out

    others = []
    if options.has_neuralop:
        from neuralop.models import GINO

        radii = dict.fromkeys(("in_gno_radius", "out_gno_radius"), model.radii[0])
        peer = GINO(3, 1, fno_n_modes=(modes,) * 3, fno_hidden_channels=width, **radii)
        latent = grid.points.to(options.device, torch.float32).view(1, *grid.shape, 3)

        def gino() -> Tensor:
            patch = mock.patch("neuralop.layers.integral_transform.segment_csr", _segment_sums)
            with warnings.catch_warnings(), patch:
                warnings.filterwarnings("ignore", module="neuralop")
                each = zip(*(t.split(1) for t in next(turns)), strict=True)
                return torch.cat([peer(surface, latent, air, u) for surface, u, air in each]).mT

        use = training_step(peer.to(options.device), target)
        own: Any = {"source": Source.PEER, "modes": Mode.EAGER, "compared": False}
        others.append(Baseline("GINO", gino, use=use, **own))
    return Case(ours, training_step(model, target), others, precisions=[FLOAT32])


def latent(options: Options) -> Cases:
    """An AdamW step of a LatentOperator, on 4 new surfaces and 4 new sets of queries"""
    for count, nodes in options.sized(
        quick=[(40, 4)], cpu=[(1000, 12), (3586, 24)], gpu=[(3586, 32), (30_000, 48)]
    ):
        yield f"{count} points, {nodes}^3 latent nodes", partial(_latent, count, nodes, options)


GROUPS = {"conditioning": conditioning, "latent": latent}

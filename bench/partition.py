"""The cases for distances, the Leray-Schauder map and mixtures."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import fredholm as fh

from .case import Baseline, Case, Cases, Mode, Options, both_ways, forward_only, training_step
from .precision import FLOAT32

_MATMUL = "use_mm_for_euclid_dist"
_FAMILIES = {"family": 0, "family + 100": 100}


def _sizes(options: Options) -> tuple[int, int, fh.Grid]:
    batch, count, points = options.sized(
        quick=(96, 24, 32), cpu=(2048, 512, 1024), gpu=(8192, 2048, 1024)
    )
    return batch, count, fh.Grid(points, rule="midpoint")


def _family(batch: int, grid: fh.Grid, device: torch.device) -> Tensor:
    """Bumps of random height, place and width."""
    height, place, width = torch.rand(3, batch, 1, 1, device=device)
    x = grid.points[:, 0].to(height)
    return (1 + height) * torch.exp(-(((x - 0.3 - 0.4 * place) / (0.1 + 0.1 * width)) ** 2))


def _covered(offset: float, count: int, options: Options) -> tuple[Tensor, Tensor, fh.Grid]:
    """The family, centres that cover it, and their grid."""
    batch, _, grid = _sizes(options)
    u = _family(batch, grid, options.device) + offset
    return u, u[fh.epsilon_net(u, grid, count=count)], grid


def _random(options: Options) -> tuple[Tensor, Tensor, fh.Grid]:
    batch, count, grid = _sizes(options)
    u, centers = (
        torch.randn(n, 1, *grid.shape, device=options.device, requires_grad=True)
        for n in (batch, count)
    )
    return u, centers, grid


def _radius_for(active: int, u: Tensor, centers: Tensor, grid: fh.Grid) -> float:
    """The radius at which samples have `active` centres on average, or else the least cover."""
    distances = fh.distances(u, centers, grid)
    typical = distances.flatten().kthvalue(active * len(u)).values
    return max(float(typical), 1.01 * float(distances.amin(1).max()))


def _elementwise(p: float, passes: str, options: Options) -> Case:
    u, centers, grid = _random(options)
    is_forward = passes == "forward"
    if not (is_forward or options.on_cpu or options.quick):
        # On a GPU, the backward pass of cdist stores every difference: 4 GB at this size.
        u, centers = (t.detach()[: len(t) // 4].requires_grad_() for t in (u, centers))

    def cdist() -> Tensor:
        return torch.cdist(u[:, 0], centers[:, 0], p) / u.shape[2] ** (1 / p)

    def broadcast() -> Tensor:
        sizes = (u - centers[:, 0]).abs()
        return sizes.amax(2) if p == math.inf else sizes.mean(2)

    # The first is one library call, and only a compiler keeps the second from storing every term.
    # At a tie for the maximum, cdist gives each place the whole gradient, and we a share.
    others = [
        Baseline("cdist", cdist, modes=Mode.EAGER, compared=is_forward or p == 1),
        Baseline("compiled torch", broadcast, modes=Mode.COMPILED),
    ]
    grad = torch.randn(len(u), len(centers), device=options.device)
    return Case(
        partial(fh.distances, u, centers, grid, norm=p),
        forward_only if is_forward else both_ways([u, centers], grad),
        others,
        (1 if is_forward else 3) * len(centers) * u.numel(),
        precisions=[FLOAT32],  # without a matrix product, the others change nothing
    )


def _euclidean(data: Callable[[], tuple[Tensor, Tensor, fh.Grid]]) -> Case:
    u, centers, grid = data()

    def cdist(mode: str) -> Tensor:
        return torch.cdist(u[:, 0], centers[:, 0], compute_mode=mode) / u.shape[2] ** 0.5

    others = [
        Baseline("cdist, matmul mode", partial(cdist, _MATMUL), compared=False),
        Baseline("centred matmul", partial(_centred_distances, u, centers), compared=False),
        # One library call, with nothing to compile.
        Baseline("cdist, accurate", partial(cdist, f"donot_{_MATMUL}"), modes=Mode.EAGER),
    ]
    ours = partial(fh.distances, u, centers, grid)
    return Case(ours, forward_only, others, len(centers) * u.numel())


def _centred_distances(u: Tensor, centers: Tensor) -> Tensor:
    """Autocast lowers this product, unlike that of cdist. Both lose the small distances."""
    mean = centers.mean(0)
    a, b = u[:, 0] - mean, centers[:, 0] - mean
    squares = a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * (a @ b.T)
    return (squares.clamp(min=1e-30) / u.shape[2]).sqrt()


def distances(options: Options) -> Cases:
    """Distances from 2,048 functions to 512 centres on 1,024 points (more on a GPU)"""
    for name, p in (("L1", 1.0), ("sup", math.inf)):
        for passes in ("forward", "forward and backward"):
            yield f"{name}, {passes}", partial(_elementwise, p, passes, options)
    yield ("L2, random, forward", partial(_euclidean, partial(_random, options)))
    _, count, _ = _sizes(options)
    for name, offset in _FAMILIES.items():
        data = partial(_covered, offset, count, options)
        yield f"L2, {name}, forward", partial(_euclidean, data)


def map_case(offset: float, options: Options) -> Case:
    _, count, _ = _sizes(options)
    u, centers, grid = _covered(offset, count, options)
    radius = u.new_tensor(_radius_for(8, u, centers, grid))
    active = (fh.partition_of_unity(u, centers, grid, radius) > 0).sum(1).float().mean()
    inputs = [t.requires_grad_() for t in (u, centers, radius)]

    def blend(distances: Tensor) -> Tensor:
        hats = (radius - distances).relu()
        return (hats / hats.sum(1, keepdim=True) @ centers[:, 0])[:, None]

    def by_cdist() -> Tensor:
        return blend(torch.cdist(u[:, 0], centers[:, 0], compute_mode=_MATMUL) / u.shape[2] ** 0.5)

    def centred() -> Tensor:
        return blend(_centred_distances(u, centers))

    # The baselines' distances are too inaccurate to compare with, so the twin checks ours.
    with torch.no_grad():
        with fh.force_path("reference"):
            expected = fh.leray_schauder(u[:64], centers, grid, radius)
        torch.testing.assert_close(fh.leray_schauder(u, centers, grid, radius)[:64], expected)
    return Case(
        partial(fh.leray_schauder, u, centers, grid, radius),
        both_ways(inputs, torch.randn_like(u)),
        [
            Baseline("cdist, hats, matmul", by_cdist, compared=False),
            Baseline("centred matmul, hats", centred, compared=False),
        ],
        count * u.numel(),
        note=f", {active:.1f} active",
    )


def leray_schauder(options: Options) -> Cases:
    """leray_schauder at the same sizes, forward and backward, with the radius's gradient"""
    for name, offset in _FAMILIES.items():
        yield name, partial(map_case, offset, options)


def _mixture_case(offset: float, options: Options) -> Case:
    count = 8 if options.quick else 32
    u, centers, grid = _covered(offset, count, options)
    radius, points = _radius_for(3, u, centers, grid), u.shape[2]
    experts = [
        nn.Sequential(nn.Linear(points, points // 4), nn.GELU(), nn.Linear(points // 4, points))
        for _ in range(count)
    ]
    model = fh.nn.Mixture.from_centers(experts, centers, grid, radius, outside="raise").to(u.device)
    weights = model.partition(u).detach().T.contiguous()  # the baselines get these for free

    def every_expert() -> Tensor:
        out = torch.zeros_like(u)
        for weight, expert in zip(weights, model.experts, strict=True):
            out = out.addcmul(weight[:, None, None], expert(u))
        return out

    def active_experts() -> Tensor:
        owners, rows = weights.nonzero(as_tuple=True)
        inputs = u.index_select(0, rows).split((weights > 0).sum(1).tolist())
        outputs = torch.cat([expert(x) for expert, x in zip(model.experts, inputs, strict=True)])
        return torch.zeros_like(u).index_add(0, rows, weights[owners, rows, None, None] * outputs)

    others = [
        Baseline("every expert", every_expert),
        # Its shapes depend on the values, so every batch would compile again.
        Baseline("active experts", active_experts, modes=Mode.EAGER),
    ]
    return Case(
        partial(model, u),
        training_step(model.experts, u, fused=True),
        others,
        note=f", {(weights > 0).sum(0).float().mean():.1f} active",
    )


def mixture(options: Options) -> Cases:
    """One AdamW step of a Mixture of 32 networks of 1024-256-1024, on the same functions"""
    for name, offset in _FAMILIES.items():
        yield name, partial(_mixture_case, offset, options)


GROUPS = {"distances": distances, "leray_schauder": leray_schauder, "mixture": mixture}

"""A search for two inputs with the same image, by Newton's method from many starts."""

import contextlib
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from ..._common.tiles import exact_distances
from ...solvers.newton import newton
from ...solvers.operator import Operator
from ...solvers.progress import Progress
from .certificate import Pair
from .spaces import Map, Space, noise

MOST_SEARCHED = 512
_STARTS = 24
_MOST_EVALUATIONS = 3000


class _Spent(Exception):
    """The search has used up its evaluations."""


def preimages(function: Map, targets: Tensor, starts: Tensor, space: Space) -> Progress:
    """Newton's method for function(u) = targets. It gives what it has after a fixed number of
    evaluations, so that the result does not depend on the machine's speed.
    """
    evaluations, shape = itertools.count(), targets.shape

    def rest(u: Tensor) -> Tensor:
        return u - function(u.view(shape)).flatten(2)

    def counted(u: Tensor) -> Tensor:
        if next(evaluations) >= _MOST_EVALUATIONS:
            raise _Spent
        return rest(u)

    roots = space.domain._measure(space.like).flatten(2).sqrt()
    f, start = (t.flatten(2).contiguous() for t in (targets, starts))
    progress = Progress(Operator(rest), f, roots, start, 1e-14, 25, np.ones(len(f), bool))
    progress.operator = Operator(counted)
    with contextlib.suppress(_Spent):
        newton(progress)
    return progress


def search(function: Map, space: Space) -> list[Pair]:
    """Candidates, for a map with at most as many outputs as inputs."""
    first, second = _starts(function, space)
    target = function(first)
    out = target.shape[1]
    if out > space.channels:
        return []

    def solved(target: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        """The channels beyond the output's stay as they are."""

        def whole(u: Tensor) -> Tensor:
            return torch.cat([u.view(target.shape), start[:, out:]], 1)

        found = preimages(lambda u: function(whole(u)), target, start[:, :out], space)
        return whole(found.value), torch.tensor(found.residual < 1e-12, device=target.device)

    def sizes(u: Tensor) -> Tensor:
        return space.coordinates(u).norm(dim=1)

    second, kept = solved(target, second)
    kept &= sizes(second - first) > 1e-2 * sizes(first).maximum(sizes(second))
    if not kept.any():
        return []
    # Rounding alone makes a flat map collide. A true collision survives a nudge of the target.
    first, second, target = first[kept], second[kept], target[kept]
    peak = torch.cat([target, second], 1).abs().amax([*range(1, target.dim())], keepdim=True)
    nudge = 1e-9 * peak * space.domain._masked(noise(target, *target.shape))
    moved, kept = solved(target + nudge, second)
    kept &= sizes(moved - second) < 1e-4 * sizes(second - first)
    return [(a[None], b[None]) for a, b in zip(first[kept], second[kept], strict=True)]


def _starts(function: Map, space: Space) -> Pair:
    """On a few lines through 0, the pairs whose images are nearest for their distance."""
    shape, like = space.domain.shape, space.like
    constant = noise(like, 2, space.channels, *[1] * len(shape)).sign().expand(-1, -1, *shape)
    ramp = torch.linspace(-1, 1, math.prod(shape)).to(like).view(shape) * constant[0]
    lines = [constant[0].abs(), constant[1] * 0.7 + 0.3 * ramp, noise(like, *ramp.shape)]
    sizes = 2 ** torch.arange(-3, 7, 1 / 3).to(like)
    t = torch.cat([-sizes.flip(0), like.new_zeros(1), sizes])
    places = torch.arange(len(t), device=like.device)
    firsts, seconds = [], []
    for line, count in zip(lines, (_STARTS // 2, _STARTS // 4, _STARTS // 4), strict=True):
        u = space.domain._masked(t.view(-1, *[1] * line.dim()) * line)
        images = function(u).flatten(1)
        ratios = (exact_distances(images, images) / (t[:, None] - t).abs()).nan_to_num(math.inf)
        ratios, partners = ratios.masked_fill((places[:, None] - places).abs() < 2, math.inf).min(1)
        # Some of the best, and some from all along the line, where a flat stretch may win.
        spread = places[:: math.ceil(2 * len(t) / count)]
        chosen = torch.cat([ratios.argsort()[: count // 2], spread])
        firsts.append(u[chosen])
        seconds.append(u[partners[chosen]])
    return torch.cat(firsts), torch.cat(seconds)

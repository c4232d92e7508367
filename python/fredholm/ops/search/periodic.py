"""Boxes whose opposite faces are joined, and the searches in them.

A search adds an image of each source that lies near a face, and is then an ordinary one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.checks import WAITING
from ..pairs import Pairs
from .nearest import nearest
from .radius import check_finite, reach_of, search, unknown_graph

_ROUNDINGS = 8


class Box(NamedTuple):
    lows: tuple[float, ...]
    periods: tuple[float, ...]  # 0 for an axis that is not periodic

    def image(self, x: Tensor, y: Tensor) -> Tensor:
        """That of y which is nearest to x. Half a period away, it is y itself, however that was
        rounded.
        """
        short = 1 - _ROUNDINGS * torch.finfo(x.dtype).eps
        periods = self.periods
        rates = _row([short / period if period else 0 for period in periods], x)
        return y + ((x - y) * rates).round() * _row(periods, x)

    def wrapped(self, points: Tensor) -> Tensor:
        """Inside the box. A point on an upper face, up to rounding, moves to the lower one."""
        lows, periods = (_row(own, points) for own in self)
        doubt = _ROUNDINGS * torch.finfo(points.dtype).eps * (lows.abs() + periods)
        turns = ((points - lows + doubt) / periods).floor().where(periods > 0, 0)
        moved = points - turns * periods
        return torch.where((periods > 0) & ((moved - lows).abs() <= doubt), lows, moved)


def _row(numbers: Sequence[float], like: Tensor) -> Tensor:
    """No copy from the host, which a CUDA graph cannot hold."""
    return torch.cat([like.new_full((1,), number) for number in numbers])


@torch.library.custom_op("fredholm::search_periodic", mutates_args=(), tags=WAITING)
def search_periodic(
    x: Tensor,
    y: Tensor,
    x_present: Tensor,
    y_present: Tensor,
    count: int | None,
    radius: float | None,
    lows: Sequence[float],
    periods: Sequence[float],
) -> tuple[Tensor, Tensor]:
    """As `nearest`, or without `count` as `search`. A source counts once, at its nearest image."""
    if x.numel() == 0 or y.numel() == 0:
        return search(x, y, x_present, y_present, 1.0)
    check_finite(*torch.stack([t.isfinite().all() for t in (x, y)]).tolist())
    box = Box(tuple(lows), tuple(periods))
    x, y = box.wrapped(x), box.wrapped(y)
    reach = math.inf if radius is None else float(reach_of(x, y, radius))

    def within(margin: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Also gives the images that it has searched, and the graph's indices among those."""
        images, present, origins = _with_images(y, y_present, box, margin)
        # Only along these can one query have two images of a source.
        thin = sum(0 < period <= 2.001 * margin for period in periods)
        if count is None:
            offsets, found = search(x, images, x_present, present, radius)
        else:
            offsets, found = nearest(
                x, images, x_present, present, min(count, y.shape[1]) << thin, radius
            )
        indices = origins.flatten()[found]
        if thin:
            offsets, kept = _once_each(offsets, indices, len(y) * y.shape[1], count)
            indices, found = indices[kept], found[kept]
        return offsets, indices, images.flatten(0, 1), found

    if count is None:
        return within(reach)[:2]
    # A guess from the mean density. Where it falls short, the last source found gives a bound.
    extents = (y.amax((0, 1)) - y.amin((0, 1))).tolist()
    logs = [math.log(size) for p, e in zip(periods, extents, strict=True) if (size := p or e) > 0]
    margin = min(reach, 1.5 * math.exp((math.log(count / y.shape[1]) + sum(logs)) / len(logs)))
    offsets, indices, images, found = within(margin)
    if margin < reach and len(found) > 0:
        flat, counts = x.flatten(0, 1), offsets.diff()
        last = (flat - images[found[(offsets[1:] - 1).clamp(min=0)]]).norm(dim=1)
        is_full = counts.view(len(x), -1) >= y_present.sum(1, keepdim=True).clamp(max=count)
        last = last.where(is_full.flatten() & (counts > 0), reach).where(x_present.flatten(), 0)
        inside, sizes = flat - flat.new_tensor(lows), flat.new_tensor(periods)
        to_face = inside.minimum(sizes - inside).where(sizes > 0, math.inf).amin(1)
        # Beyond half a period, the list may hold one source twice.
        halved = min([p / 2.001 for p in periods if p > 2.001 * margin], default=math.inf)
        is_unsure = (last - to_face >= margin) | (last >= halved)
        if is_unsure.any():
            return within(min(reach, 1.001 * max(margin, float(last[is_unsure].max()))))[:2]
    elif margin < reach:
        return within(reach)[:2]
    return offsets, indices


@search_periodic.register_fake
def _(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return unknown_graph(x)


def _with_images(y: Tensor, present: Tensor, box: Box, margin: float) -> tuple[Tensor, ...]:
    """The points and masks, and each one's source among all meshes, in the order of those."""
    origins = torch.arange(y.shape[0] * y.shape[1], device=y.device).view(y.shape[:2])
    for axis, (low, period) in enumerate(zip(*box, strict=True)):
        if period == 0:
            continue
        inside = y[..., axis] - low
        is_near = present & (inside.minimum(period - inside) <= margin)
        chosen = is_near.byte().argsort(dim=1, descending=True, stable=True)
        chosen = chosen[:, : int(is_near.sum(1).max())]
        images = y.take_along_dim(chosen[..., None], 1)
        images[..., axis] += torch.where(
            inside.gather(1, chosen) < period / 2, 1, -1
        ) * y.new_tensor(period)
        y, present = torch.cat([y, images], 1), torch.cat([present, is_near.gather(1, chosen)], 1)
        origins = torch.cat([origins, origins.gather(1, chosen)], 1)
    origins, order = origins.sort(dim=1, stable=True)
    return y.take_along_dim(order[..., None], 1), present.gather(1, order), origins


def _once_each(
    offsets: Tensor, indices: Tensor, sources: int, count: int | None
) -> tuple[Tensor, Tensor]:
    """The offsets and the numbers of the edges that are no repeats, and each query's first few."""
    rows = Pairs(offsets=offsets, indices=indices).rows()
    keys, order = (rows * sources + indices).sort(stable=True)
    is_kept = torch.empty_like(keys, dtype=torch.bool).scatter(
        0, order, pad(keys, (1, 0), value=-1).diff() != 0
    )
    if count is not None:
        before = pad(is_kept.cumsum(0), (1, 0))
        is_kept &= before[1:] - before[offsets[rows]] <= count
    return pad(is_kept.cumsum(0), (1, 0))[offsets], is_kept.nonzero()[:, 0]

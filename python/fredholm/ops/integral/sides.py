"""The queries and the sources of an integral, taken from their domains."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.checks import holds_without_waiting, working_dtype
from ...domains import Domain
from ...domains.domain import ORDINARY_VOLUME
from ...domains.padding import filled
from ...domains.rounding import middle


class Side(NamedTuple):
    points: Tensor  # at the domain's own precision
    weights: Tensor  # (1 or batch, points, 1)
    present: Tensor | None  # like the weights; None if all are
    u: Tensor | None

    @property
    def anywhere(self) -> Tensor | None:
        """`present` for each mesh: a shared point stays if any sample has it."""
        if self.present is None or self.points.shape[0] != 1:
            return self.present
        return self.present.any(0, keepdim=True)

    def holding(self, u: Tensor) -> "Side":
        """With the values of (batch, channels, points)."""
        return Side(self.points, self.weights, self.present, filled(u.mT, self.present))


def extreme_volume(domain: Domain, like: Tensor) -> Tensor | None:
    """The volume as (1 or batch, 1, 1) in float64, if the weights may not fit `like` without it."""
    if like.dtype == torch.float64 or like.is_mps:
        return None
    if not domain._is_fixed and domain.weights.dtype != torch.float64:
        return None
    volume = domain._scaled_measure(like)[1]
    if volume is None or holds_without_waiting(volume.log().abs() < math.log(ORDINARY_VOLUME)):
        return None
    return volume[..., None]


def side_of(domain: Domain, like: Tensor, volume: Tensor | None = None) -> Side:
    """Absent points take the place and the values of a present one, and have no gradient.

    A kernel that is finite on the present pairs is then finite on all, and the weight 0 is enough.
    The weights are divided by `volume`.
    """
    weights = domain._measure(like if volume is None else volume).flatten(1)[..., None]
    if volume is not None:
        weights = (weights / volume).to(working_dtype(like.dtype))
    points, present = domain._own_points(like.device), domain._presence()
    # Not with NaN, which marks the points that a compiled function has found to be bad.
    if present is None or (len(present) == 1 and holds_without_waiting(weights.abs() > 0)):
        return Side(points, weights, None, None)
    return Side(points, torch.where(present[..., None], weights, 0), present[..., None], None)


def count_samples(*tensors: Tensor | None) -> int:
    """The leading size to which the tensors broadcast."""
    for t in tensors:
        if t is not None and t.shape[0] != 1:
            return t.shape[0]
    return 1


def centred(x: Tensor, y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Both in `dtype`. If that rounds them, they first move together to the origin."""
    if x.dtype == y.dtype == dtype:
        return x, y
    if dtype == torch.float32 and torch.float64 in (x.dtype, y.dtype) and y.shape[1] > 0:
        origin = middle(y).double()
        x, y = x - origin, y - origin
    return x.to(dtype), y.to(dtype)

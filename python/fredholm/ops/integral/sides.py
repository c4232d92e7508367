"""The queries and the sources of an integral, taken from their domains."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...domains import Domain, Grid, Points
from ...domains.points import filled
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


def side_of(domain: Domain, like: Tensor) -> Side:
    """Absent points take the place and the values of a present one, and have no gradient.

    A kernel that is finite on the present pairs is then finite on all, and the weight 0 is enough.
    """
    weights = domain._measure(like).flatten(1)[..., None]
    if isinstance(domain, Grid):
        dtype = torch.float32 if like.device.type == "mps" else torch.float64
        return Side(domain._table("points", dtype, like.device)[None], weights, None, None)
    assert isinstance(domain, Points)
    present = domain._present()[..., None]
    return Side(domain._finite_points(), torch.where(present, weights, 0), present, None)


def count_samples(*tensors: Tensor | None) -> int:
    """The leading size to which the tensors broadcast."""
    for t in tensors:
        if t is not None and t.shape[0] != 1:
            return t.shape[0]
    return 1


def centred(x: Tensor, y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Both in `dtype`. If that rounds them, they first move together to the origin."""
    if dtype == torch.float32 and torch.float64 in (x.dtype, y.dtype) and y.shape[1] > 0:
        origin = middle(y).double()
        x, y = x - origin, y - origin
    return x.to(dtype), y.to(dtype)

"""A smooth radial kernel on one mesh as Lᵀ L, with few rows and an error below rounding.

Like `AndersonSteps`, it serves iterations alone, so it is not registered with torch. A GPU would
wait for each pivot, so it is for the CPU.
"""

import torch
from torch import Tensor

from ....kernels.profiles import PROFILES
from ... import backend, paths
from .base import Plan
from .radial import WithoutGradients

# The most by which an entry of Lᵀ L may miss the kernel, whose largest value is 1.
ENTRY_ERROR = {torch.float32: 2.0**-28, torch.float64: 2.0**-48}
_SMOOTH = ("gaussian", "cauchy")  # the others have a kink at x = y in some derivative
_MOST_ENTRIES = 1 << 21


class LowRankPlan(WithoutGradients):
    def __init__(self, exact: Plan, factor: Tensor) -> None:
        super().__init__(exact)
        self._factor, self._transposed = factor, factor.T
        self.error_bound = ENTRY_ERROR[factor.dtype]

    def _product(self, weighted: Tensor) -> Tensor:
        return weighted.flatten(0, 1).mm(self._transposed).mm(self._factor).view(weighted.shape)


def low_rank_factor(points: Tensor, scale: Tensor, name: str, like: Tensor) -> Tensor | None:
    """L as (rank, n), for (n, d) points. It is None unless it pays for functions like these."""
    (n, dimension), rows = points.shape, like.shape[0] * like.shape[1]
    # An attempt that fails then costs about one sum over all pairs, or less.
    most = min(n // 8, 64 + rows, _MOST_ENTRIES // n)
    if name not in _SMOOTH or most < 8 or backend.name_for(like) == "cuda":
        return None
    out, rank = like.new_empty(most, n), like.new_empty((), dtype=torch.int64)
    arrays = (points.T.double().contiguous(), scale.double().contiguous(), out, rank)
    sizes = (n, most, dimension, PROFILES.index(name), ENTRY_ERROR[like.dtype])
    backend.call("cholesky", like, *arrays, *sizes)
    paths.record("cholesky", "native")
    return out[:found] if (found := int(rank)) else None

"""A smooth radial kernel on one mesh as Lᵀ L, with few rows and an error below rounding.

Like `AndersonSteps`, it serves iterations alone, so it is not registered with torch. A GPU would
wait for each pivot, so it is for the CPU.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....kernels.profiles import PROFILES
from ...dispatch import backend, faults, paths
from ...pointwise.activation import ACTIVATIONS, recognized
from .base import Course, Plan, Shortcut

# The most by which an entry of Lᵀ L may miss the kernel, whose largest value is 1.
ENTRY_ERROR = {torch.float32: 2.0**-28, torch.float64: 2.0**-48}
_SMOOTH = ("gaussian", "cauchy")  # the others have a kink at x = y in some derivative
_MOST_ENTRIES = 1 << 21
_SLACK = 16  # numbers after a factor, which a vector may read


class LowRankPlan(Shortcut):
    """Its queries are its sources. With gradients, `exact` serves."""

    usual = Course("native", is_approximate=True, sums_per_matrix=math.inf)

    def __init__(self, exact: Plan, factor: Tensor) -> None:
        super().__init__(exact)
        self._rank, self._weights = len(factor), self.geometry.sources.weights.contiguous()
        self._factors = [pad(t.flatten(), (0, _SLACK)) for t in (factor, factor.T)]
        self._activation = recognized(self.description.g)

    def __call__(self, u: Tensor, u_query: Tensor | None = None) -> Tensor:
        if self._activation is None or torch.is_grad_enabled():
            return super().__call__(u, u_query)
        return self._product(u, *self._activation)

    def after_g(self, values: Tensor, u_query: Tensor) -> Tensor:
        if torch.is_grad_enabled() or values.is_complex():
            return self.exact.after_g(values, u_query)
        return self._product(values, "identity", slope=0.0)

    def deviation(self, u: Tensor) -> Tensor:
        """A bound, from the error of an entry."""
        sums = (self.pointwise(u).abs() @ self._weights.abs())[..., 0].double().norm(dim=1)
        return ENTRY_ERROR[u.dtype] * sums * self.geometry.queries.weights.sum((1, 2)).sqrt()

    def _product(self, u: Tensor, activation: str, slope: float) -> Tensor:
        out, (batch, channels, n) = u.new_empty(u.shape), u.shape
        arrays, rows = (u.contiguous(), out, self._weights, *self._factors), batch * channels
        sizes = (rows, rows // len(self._weights), n, self._rank)
        backend.call("low_rank", u, *arrays, *sizes, ACTIVATIONS.index(activation), slope)
        return out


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
    with faults.Blaming("cholesky", like.device):
        backend.call("cholesky", like, *arrays, *sizes)
    paths.record("cholesky", "native")
    return out[:found] if (found := int(rank)) else None

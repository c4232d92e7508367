"""Layer potentials over all pairs, exactly or to a tolerance."""

import math

import torch
from torch import Tensor

from ....domains.rounding import middle, some_points
from ...pairs import Pairs
from ...summation.gap_kernel import DIPOLE, LAPLACE
from ..sides import Side
from .base import Course, Plan
from .multipole import FAST, summed


class LaplacePlan(Plan):
    usual = Course("native", sums_per_matrix=math.inf)

    def course(self, u: Tensor, u_query: Tensor | None = None) -> Course:
        return self.usual if self.geometry.tolerance is None else FAST

    def _sum(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        assert sources.u is not None
        d, is_double = self.geometry.dimension, self.description.layer == "double"
        x, y, weights = queries.points, sources.points[..., :d], sources.weights
        power = d - 2 + is_double  # of 1 / r in the kernel
        if x.dtype == torch.float32 and power > 0 and y.shape[1] > 0:
            unit = _unit(y)
            x, y = x / unit, y / unit
            for _ in range(power):
                weights = weights / unit
        values = (sources.u * weights)[:, :, None]
        if is_double:
            values = values * sources.points[..., d:, None].to(weights.dtype)
        recipe = DIPOLE if is_double else LAPLACE
        return summed(x, y, None, values, recipe, self.geometry.tolerance)[:, :, 0]


def _unit(points: Tensor) -> Tensor:
    """A power of two near each mesh's extent, which no outlier moves. In other units the powers of
    a distance could leave the range of float32.
    """
    distances = (some_points(points) - middle(points)).abs().amax(2, keepdim=True)
    extent = middle(distances)
    return torch.exp2(extent.where(extent > 0, 1).log2().round().clamp(-100, 100))

"""For u = f - k u with a strong positive definite k, as in kriging and smoothing.

That is C (w u) = f for the covariance C = k + 1 / w, whose sparse factor gives C⁻¹ roughly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.algebra import Scaled
from ..ops.dispatch import paths
from ..ops.integral.plans.base import Plan
from ..ops.modules import doubled
from .gaussian.covariance import Covariance, may_be_covariance
from .gaussian.factor import SparseFactor

_LEAST_NORM = 30  # of K, below which GMRES ends before the factor is built


class Preconditioner:
    """Near the inverse of I - K."""

    def __init__(self, factor: SparseFactor, present: Tensor, weights: Tensor) -> None:
        self._factor, self._present, self._weights = factor, present, weights

    def __call__(self, v: Tensor) -> Tensor:
        return self._inverse(v) / self._weights.to(v)

    def transposed(self, v: Tensor) -> Tensor:
        return self._inverse(v / self._weights.to(v))

    def _inverse(self, v: Tensor) -> Tensor:
        own = self._factor.transposed(self._factor(v.flatten(0, 1)[:, self._present].double()))
        return torch.zeros_like(v).index_copy(2, self._present, own.to(v).view(*v.shape[:2], -1))


class _Form(NamedTuple):
    covariance: Covariance
    x: Tensor
    present: Tensor
    weights: Tensor  # of all points, with the kernel's gain
    norm: float


def _form(plan: Plan) -> _Form | None:
    """If -K is strong, and may be a covariance."""
    description, geometry = plan.description, plan.geometry
    points, weights = geometry.sources[:2]
    is_plain = geometry.has_all_pairs and geometry.box is None and not geometry.skip_self
    if not is_plain or len(points) != 1 or len(weights) != 1 or points.is_mps:
        return None
    if description.is_on_parts or not may_be_covariance(description):
        return None
    weights = weights.flatten().detach().double()
    if len(present := weights.nonzero()[:, 0]) < 2:
        return None
    x, own = points[0, present].detach().double(), weights[present]
    covariance = Covariance(doubled(Scaled(description.kernel, -float(own[0].sign()))))
    try:
        with paths.unrecorded():
            rows = covariance.between(x[None, :: -(-len(x) // 4)], x[None])[0]
            if not (norm := float((rows.abs() @ own.abs()).max())) > _LEAST_NORM:
                return None
            covariance.check(x)
    except (ValueError, RuntimeError):  # it is no covariance, or takes no such points
        return None
    return _Form(covariance, x, present, weights.abs(), norm)


def least_residual(plan: Plan) -> float:
    """What the rounding of so strong a kernel's sums leaves in float64."""
    return 0 if (form := _form(plan)) is None else min(1e-8, 4e-16 * form.norm)


def preconditioner(plan: Plan) -> Preconditioner | None:
    if (form := _form(plan)) is None:
        return None
    covariance, x, present, weights, _ = form
    try:
        factor = SparseFactor(covariance, x, 1 / weights[present])
    except (ValueError, RuntimeError):
        return None
    return Preconditioner(factor, present, weights.where(weights != 0, 1))

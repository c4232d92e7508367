"""A linear kernel that is evaluated once and kept."""

import torch
from torch import Tensor

from ..dense import kernel_matrix
from .base import Plan, Shortcut


class StoredPlan(Shortcut):
    """With `waits`, `exact` serves until its sums have cost as much as the matrix would. So a short
    iteration stores nothing. The matrix then has no gradient.
    """

    def __init__(self, exact: Plan, like: Tensor, *, waits: bool) -> None:
        super().__init__(exact)
        self._like, self._sums = like, 0
        self._matrix = None if waits else self._evaluated()

    def after_g(self, values: Tensor, u_query: Tensor) -> Tensor:
        if self._matrix is None:
            self._sums += 1
            if self._sums <= self.exact.sums_per_matrix:
                out = self.exact.after_g(values, u_query)
                self.is_approximate = self.exact.is_approximate
                return out
            with torch.no_grad():
                self._matrix = self._evaluated()
        k = self._matrix
        if k.shape[3:] == (1,):
            return values @ k[..., 0].squeeze(0).mT
        return torch.einsum("sijc,scj->sci" if k.dim() == 4 else "sijoc,scj->soi", k, values)

    def _evaluated(self) -> Tensor:
        return kernel_matrix(self.exact, self.exact.pointwise(self._like))

"""A linear kernel that is evaluated once and kept."""

import torch
from torch import Tensor

from ..dense import kernel_matrix
from .base import Plan, Shortcut


class StoredPlan(Shortcut):
    def __init__(self, exact: Plan, like: Tensor) -> None:
        super().__init__(exact)
        self._matrix = kernel_matrix(exact, exact.pointwise(like))

    def after_g(self, values: Tensor, u_query: Tensor) -> Tensor:
        k = self._matrix
        if k.shape[3:] == (1,):
            return values @ k[..., 0].squeeze(0).mT
        return torch.einsum("sijc,scj->sci" if k.dim() == 4 else "sijoc,scj->soi", k, values)

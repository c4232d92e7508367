"""A linear kernel that is evaluated once and kept."""

import torch
from torch import Tensor

from ...dispatch import paths
from .base import Course, Plan, Shortcut

# Up to so many pairs in all samples, a product for each is quicker, as it is one step of autograd.
_MOST_APART = 1 << 16


class StoredPlan(Shortcut):
    """Its `matrix` is as `kernel_matrix` gives it. The values must be 0 at absent points."""

    usual = Course("dense")

    def __init__(self, exact: Plan, matrix: Tensor) -> None:
        super().__init__(exact)
        self._matrix = matrix
        is_shared_number = len(matrix) == 1 and matrix.shape[3:] == (1,)
        self._transposed = matrix[..., 0].mT if is_shared_number else None

    def whole_matrix(self, values: Tensor) -> Tensor:
        return self._matrix

    def after_g(self, values: Tensor, u_query: Tensor) -> Tensor:
        paths.record("kernel_integral", "dense")
        k, batch = self._transposed, values.shape[0]
        if k is None or batch * k.numel() > _MOST_APART or k.dtype != values.dtype:
            return applied(self._matrix, values)
        return torch.bmm(values, k if batch == 1 else k.expand(batch, -1, -1))


def applied(k: Tensor, values: Tensor) -> Tensor:
    """From (batch, channels, sources) to (batch, outputs, queries)."""
    if k.dtype != values.dtype:
        dtype = torch.promote_types(k.dtype, values.dtype)
        k, values = k.to(dtype), values.to(dtype)
    if k.shape[3:] != (1,):
        return torch.einsum("sijc,scj->sci" if k.dim() == 4 else "sijoc,scj->soi", k, values)
    if len(k) == 1:
        return torch.nn.functional.linear(values, k.view(k.shape[1:3]))
    return values @ k.squeeze(3).mT

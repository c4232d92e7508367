"""The truncated transform by torch's matrix products, one axis at a time and without transposes.

The product over the full grid is the last axis's. It is real even for a complex spectrum, whose
table then has a column for each real and imaginary part.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..pointwise.products import product
from .sampling import Sampling


class MatmulPlan:
    def __init__(
        self, sampling: Sampling, nodes: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.nodes, self.modes = tuple(nodes), sampling.basis.shape
        self.coefficient_shape, self.is_complex = sampling.coefficient_shape, sampling.is_complex
        *leading, last = (sampling.table(axis, count) for axis, count in enumerate(nodes))
        if self.is_complex:
            last = torch.view_as_real(last.to(torch.complex128)).flatten(1)
        self.last = last.contiguous().to(device, dtype)  # (nodes, modes)
        dtype = dtype.to_complex() if self.is_complex else dtype
        self.analyses = [table.T.contiguous().to(device, dtype) for table in leading]
        self.syntheses = [table.conj_physical().contiguous().to(device, dtype) for table in leading]

    def project(self, u: Tensor) -> Tensor:
        x = u.reshape(-1, self.nodes[-1]) @ self.last
        if self.is_complex:
            x = torch.view_as_complex(x.view(-1, 2))
        for axis in reversed(range(len(self.analyses))):
            inner = math.prod(self.modes[axis + 1 :])
            x = product(self.analyses[axis], x.view(-1, self.nodes[axis], inner))
        x = torch.view_as_real(x) if self.is_complex else x
        return x.view(*u.shape[:2], *self.coefficient_shape)

    def expand(self, coefficients: Tensor) -> Tensor:
        x = coefficients.contiguous()
        if self.is_complex:
            x = torch.view_as_complex((x.clone() if x.storage_offset() % 2 else x).view(-1, 2))
        for axis, table in enumerate(self.syntheses):
            x = product(table, x.view(-1, self.modes[axis], math.prod(self.modes[axis + 1 :])))
        x = torch.view_as_real(x) if self.is_complex else x
        out = x.view(-1, self.last.shape[1]) @ self.last.T
        return out.view(*coefficients.shape[:2], *self.nodes)

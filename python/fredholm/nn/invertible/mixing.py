"""Invertible maps of a basis's coordinates, in each coupling of `FiniteRank`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import widened
from ..._common.module import Module
from ..._common.user_code import current
from ...bases import Basis
from ...ops.coefficients.groups import Groups, groups_of
from ...ops.pointwise.linear import linear
from ..finite_rank import check_parameter_count, checked_coupling, checked_rank
from .bounded import Memo, bounded, identity_like, inverted, log_det


class Mixing(Module):
    """B on (batch, channels, *basis.shape), with singular values in [1 / spread, spread].

    It is one bounded matrix per group of functions, one for all, or one on a trained subspace.
    """

    def __init__(
        self, channels: int, basis: Basis, coupling: str | None, rank: int | None, spread: float
    ) -> None:
        super().__init__()
        self.coupling = checked_coupling(basis, coupling, rank)
        self.channels, self.basis, self.spread = channels, basis, spread
        self.size = channels * math.prod(basis.shape)
        self._memo = Memo()
        shape: tuple[int, ...]
        if self.coupling == "low_rank":
            rank = min(checked_rank(rank, self.size), self.size)
            shape = (rank, rank)
        elif self.coupling == "dense":
            shape = (self.size, self.size)
        else:
            shape = (*self.groups.shape, channels, channels, *self.groups.parts)
        check_parameter_count(self.coupling, math.prod(shape) + self.size * (rank or 0))
        self.weight = nn.Parameter(0.02 * torch.randn(shape) / shape[-2] ** 0.5)
        if rank is not None:
            self.subspace = nn.Parameter(torch.randn(self.size, rank) / self.size**0.5)

    @property
    def groups(self) -> Groups:
        return groups_of(self.basis, self.coupling)

    def change(self, a: Tensor, inverse: bool = False) -> Tensor:
        """B a - a, or the same for the inverse."""
        if self.coupling in ("diagonal", "convolution"):
            groups = self.groups
            return groups.ungrouped(groups.mixed(groups.grouped(a), self._weight(inverse)))
        weight = self._weight(inverse)
        if self.coupling == "dense":
            return (a.flatten(1) @ weight).view(a.shape)
        frame = self._frame()
        return (a.flatten(1) @ frame @ weight @ frame.T).view(a.shape)

    def change_of_spectrum(self, spectrum: Tensor, inverse: bool) -> Tensor:
        """The same for a convolution, on its spectrum."""
        return self.groups.mixed(spectrum, self._weight(inverse))

    def log_det(self) -> Tensor:
        return self.groups.for_each_function(log_det(self._matrices())[..., None]).sum()

    def singular_values(self, before: Tensor) -> Tensor:
        """Of `before`, which is (channels, channels) in float64, times B."""
        if self.coupling in ("diagonal", "convolution"):
            matrices = self._matrices()
            precise = torch.promote_types(matrices.dtype, before.dtype)
            product = before.to(precise) @ matrices.to(precise)
            return self.groups.for_each_function(torch.linalg.svdvals(product))
        matrix = self._matrices().double()
        if self.coupling == "low_rank":
            frame = self._frame().double()
            matrix = frame @ (matrix - identity_like(matrix)) @ frame.T
            matrix = matrix + identity_like(matrix)
        return torch.linalg.svdvals(
            linear(matrix.view(1, self.channels, -1), before).view_as(matrix)
        )

    def bounds(self) -> tuple[float, float]:
        """Of B together with the identity."""
        matrices = self._matrices()
        values = torch.linalg.svdvals(
            matrices.to(torch.promote_types(matrices.dtype, torch.float64))
        )
        return min(1, float(values.min())), max(1, float(values.max()))

    def extra_repr(self) -> str:
        return f"coupling={self.coupling!r}"

    def _meaning(self) -> dict[str, Any]:
        return {"coupling": self.coupling}

    def _matrices(self) -> Tensor:
        raw = widened(current(self, "weight"))
        return bounded(self.groups.acting(raw), self.spread)

    def _weight(self, inverse: bool) -> Tensor:
        return self._memo(inverse, current(self, "weight"), lambda: self._change_matrices(inverse))

    def _change_matrices(self, inverse: bool) -> Tensor:
        """As (in, out, ...), for products from the right."""
        matrices = inverted(self._matrices()) if inverse else self._matrices()
        matrices = (matrices - identity_like(matrices)).movedim((-1, -2), (0, 1))
        return (torch.view_as_real(matrices) if matrices.is_complex() else matrices).contiguous()

    def _frame(self) -> Tensor:
        subspace = current(self, "subspace")

        def compute() -> Tensor:  # QR alone flips a column when its pivot passes 0
            q, r = torch.linalg.qr(widened(subspace))
            return q.where(r.diagonal() >= 0, -q)

        return self._memo("frame", subspace, compute)

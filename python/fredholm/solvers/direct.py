"""The Nyström method: I - K as a matrix, factored once for all the samples that share it."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..ops.integral.matrices import jacobian
from .failure import Status, why_singular
from .operator import KernelOperator, Map
from .progress import Numbers, Progress


def by_matrix(
    factorize: Callable[[Tensor], Sequence[Tensor]], matrices: Tensor
) -> Sequence[Tensor]:
    """After `torch.set_num_threads`, MKL's LU hangs on a batch of matrices of 150 rows or more."""
    if not matrices.is_cpu or matrices.shape[-1] < 64 or matrices.shape[:-2].numel() == 1:
        return factorize(matrices)
    results = zip(*map(factorize, matrices.flatten(0, -3)), strict=True)
    return [torch.stack(each).unflatten(0, matrices.shape[:-2]) for each in results]


def by_columns(solve: Map, shape: Sequence[int], right: Tensor) -> Tensor:
    """`shape` is that of a `jacobian`. Whatever shares a matrix becomes its columns."""
    samples, groups, size = shape[:3]
    columns = right.reshape(samples, len(right) // samples, groups, -1, size).permute(0, 2, 4, 1, 3)
    out = solve(columns.flatten(3))
    return out.reshape(columns.shape).permute(0, 3, 1, 4, 2).reshape(right.shape)


class Factors:
    """Of I - K', from `matrices.jacobian`."""

    def __init__(self, derivative: Tensor) -> None:
        matrix = derivative.neg()
        self._norm = 1 + torch.linalg.matrix_norm(matrix, torch.inf)
        matrix.diagonal(0, 2, 3).add_(1)
        self._lu, self._pivots, _ = by_matrix(torch.linalg.lu_factor_ex, matrix)

    def solve(self, right: Tensor, transposed: bool = False) -> Tensor:
        solve = functools.partial(torch.linalg.lu_solve, self._lu, self._pivots, adjoint=transposed)
        return by_columns(solve, self._lu.shape, right)

    def log_determinants(self) -> Tensor:
        return self._lu.diagonal(0, 2, 3).abs().log().sum(2)

    def norms(self) -> tuple[Numbers, Numbers]:
        """Of each sample's worst matrix, and of its inverse, as inverse iteration finds that."""
        lu = self._lu
        vector = torch.arange(1, lu.shape[2] + 1).double().square().sin().to(lu)[:, None]
        for _ in range(3):
            vector = vector / torch.linalg.vector_norm(vector, dim=-2, keepdim=True)
            vector = torch.linalg.lu_solve(lu, self._pivots, vector.expand(*lu.shape[:3], 1))
        inverse = torch.linalg.vector_norm(vector, dim=(2, 3)).nan_to_num(torch.inf, torch.inf)
        both = torch.stack([self._norm.detach(), inverse]).double()
        worst = both.prod(0, keepdim=True).argmax(2, keepdim=True)
        norm, inverse_norm = both.take_along_dim(worst, 2)[..., 0].cpu().numpy()
        return norm, inverse_norm


def direct(progress: Progress, operator: KernelOperator) -> Map:
    """Steps after the first refine the solution. Gives the solver of the transposed equation."""
    u, residual = progress.begin(steps=5, patience=2)
    factors = Factors(jacobian(operator.plan, u))
    norm, progress.inverse_norm = (np.broadcast_to(t, len(u)) for t in factors.norms())
    is_regular = 8 * progress.eps * norm * progress.inverse_norm < 1
    singular = ~is_regular & (progress.active | progress.solved)
    progress.status[singular] = why_singular(norm, progress.inverse_norm)[singular]
    while progress.active.any():
        u = progress.held(u + factors.solve(residual))
        residual = progress.residual_of(u)
        progress.record(u, residual)
    progress.status[(progress.status == Status.STALLED) & ~progress.at_rounding] = (
        Status.ILL_CONDITIONED
    )
    return lambda right: factors.solve(right, transposed=True)

"""C as a matrix, for few points. Everything is exact."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.tiles import cat_tiles
from .covariance import Covariance
from .factor import cholesky

_ROWS = 512  # at least, in one triangular solve


class _Deviance(torch.autograd.Function):
    """torch's own derivative of a Cholesky factor takes five times as long."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor, values: Tensor, head: int) -> Tensor:
        lower, ctx.head = cholesky(matrices), head
        ctx.save_for_backward(matrices, values, lower)
        whitened = torch.linalg.solve_triangular(lower, values, upper=False)[:, head:]
        logs = lower.diagonal(0, 1, 2)[:, head:].log().sum(1, keepdim=True)
        return whitened.square().sum(1) + 2 * logs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (matrices, values, lower), head = ctx.saved_tensors, ctx.head
        lower = cholesky(matrices) if torch.is_grad_enabled() else lower
        solve, size, grad = torch.linalg.solve_triangular, lower.shape[1], grad[:, None]
        if head == 0:
            inverse = torch.cholesky_inverse(lower)
        else:
            last = torch.eye(size, dtype=lower.dtype, device=lower.device)[:, head:]
            rows = solve(lower.mT, last, upper=True)
            inverse = rows @ rows.mT
        whitened = solve(lower, values, upper=False)
        both = torch.cat([whitened, pad(whitened[:, head:], (0, 0, head, 0))], 2)
        whole, own = solve(lower.mT, both, upper=True).chunk(2, 2)
        left, right = torch.cat([whole, own], 2), torch.cat([own * grad, (whole - own) * grad], 2)
        return (
            (inverse * grad.sum(2, keepdim=True)).baddbmm(left, right.mT, alpha=-1),
            2 * own * grad,
            None,
        )


def deviance(matrices: Tensor, values: Tensor, head: int = 0) -> Tensor:
    """-2 log p, without its constant, of the places from `head` on, given the earlier ones.

    From (blocks, size, size) and (blocks, size, columns) to (blocks, columns).
    """
    return _Deviance.apply(matrices, values, head)


class Dense:
    tolerance = None  # of the sums that use its solutions

    def __init__(self, covariance: Covariance, x: Tensor, noises: Tensor) -> None:
        self._covariance, self._x, self._noises = covariance, x, noises
        self._tracks = torch.is_grad_enabled()

    def solve(self, v: Tensor, *, is_rough: bool = False) -> Tensor:
        whitened = torch.linalg.solve_triangular(self._lower.T, v, upper=True, left=False)
        return torch.linalg.solve_triangular(self._lower, whitened, upper=False, left=False)

    def deviance(self, v: Tensor) -> Tensor:
        return deviance(self._matrix()[None], v.T[None])[0]

    def colored(self, white: Tensor) -> Tensor:
        """From independent normal numbers to samples with the covariance C."""
        return white @ self._lower.T

    def variances(self, queries: Tensor) -> Tensor:
        lower = self._lower

        def some(rows: slice) -> Tensor:
            k = self._covariance.matrix(queries[rows], self._x).T
            return torch.linalg.solve_triangular(lower, k, upper=False).square().sum(0)

        explained = cat_tiles(some, len(queries), len(lower), 0, _ROWS)
        return self._covariance.variances(queries) - explained

    def _matrix(self) -> Tensor:
        k = self._covariance.matrix(self._x, self._x)
        k.diagonal().add_(self._noises)
        return k

    @functools.cached_property
    def _lower(self) -> Tensor:
        with torch.set_grad_enabled(self._tracks):
            return cholesky(self._matrix())

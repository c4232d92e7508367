"""Vecchia's sparse U, for which U C Uᵀ is near the identity.

Each block of points is conditioned on its near earlier ones alone.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.tiles import cat_tiles
from .blocks import blocks_of
from .covariance import Covariance, NotDefinite, entries_for


def cholesky(matrices: Tensor) -> Tensor:
    lower, info = torch.linalg.cholesky_ex(matrices)
    if info.any():
        raise NotDefinite
    return lower


def on_blocks(covariance: Covariance, x: Tensor, noises: Tensor, is_used: Tensor) -> Tensor:
    """C for (blocks, size, d). An unused place is independent of the others, with variance 1."""
    k, (blocks, places) = covariance.between(x, x), (~is_used).nonzero().T
    k[blocks, places] = 0
    k[blocks, :, places] = 0
    k.diagonal(0, 1, 2).add_(noises.where(is_used, 1))
    return k


class SparseFactor:
    def __init__(self, covariance: Covariance, x: Tensor, noises: Tensor) -> None:
        indices, head = blocks_of(covariance.in_own_units(x))
        n, size = len(x), indices.shape[1]
        last = torch.eye(size, dtype=x.dtype, device=x.device)[:, head:]

        def rows(piece: slice) -> Tensor:
            own = indices[piece].clamp(max=n - 1)
            lower = cholesky(on_blocks(covariance, x[own], noises[own], indices[piece] < n))
            return torch.linalg.solve_triangular(lower.mT, last, upper=True).mT

        self._rows = cat_tiles(rows, len(indices), size**2 * entries_for(x), 0)
        self._indices, self._own = indices, indices[:, head:].flatten()
        self._places = self._own.argsort()[:n]  # of each point among the rows
        self.diagonal = self._rows[..., head:].diagonal(0, 1, 2).flatten()[self._places]

    def __call__(self, v: Tensor) -> Tensor:
        out = self._rows @ pad(v, (0, 1)).T.contiguous()[self._indices]
        return out.flatten(0, 1)[self._places].T

    def transposed(self, v: Tensor) -> Tensor:
        padded = pad(v, (0, 1))
        terms = padded[:, self._own].view(len(v), len(self._rows), -1).transpose(0, 1) @ self._rows
        terms = terms.transpose(0, 1).flatten(1)
        return torch.zeros_like(padded).index_add(1, self._indices.flatten(), terms)[:, :-1]

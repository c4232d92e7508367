"""Krylov spaces of a batch of linear maps, each grown until its least residual is small."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .failure import why_singular
from .operator import Map
from .progress import Counts, Flags, Numbers, norms, per_sample


class Krylov(NamedTuple):
    """A V = V H, for each sample's first `lengths` vectors. Its other columns of H are 0."""

    basis: Tensor  # (batch, k, size)
    hessenberg: Numbers  # (batch, k + 1, k)
    lengths: Counts
    sizes: Numbers  # of the first vector, before it was normalised
    reached: Flags
    singular: Flags
    norm: Numbers  # of the map, as far as the space shows it
    least: Numbers  # of the pivots, which is at least the map's least singular value

    @property
    def diagnosis(self) -> Counts:
        """The status of the samples that are `singular`."""
        return why_singular(self.norm, 1 / (8 * torch.finfo(self.basis.dtype).eps * self.norm))

    def solution(self) -> Tensor:
        """The vector of the space that leaves the least residual, (batch, size)."""
        matrix, columns = self.hessenberg.copy(), np.arange(self.hessenberg.shape[2])
        matrix[:, columns + 1, columns] += columns >= self.lengths[:, None]
        q, r = torch.linalg.qr(torch.from_numpy(matrix))
        mix = torch.linalg.solve_triangular(r, q[:, :1].mT, upper=True).mT
        mix = mix * torch.from_numpy(np.where(self.lengths > 0, self.sizes, 0))[:, None, None]
        return (mix.to(self.basis) @ self.basis)[:, 0]


def most_vectors(like: Tensor) -> int:
    """As many as 2**24 numbers hold, within limits: a restart forgets the outlying eigenvalues."""
    return min(like[0].numel(), max(30, min(512, (1 << 24) // like.numel())))


def arnoldi(apply: Map, first: Tensor, wanted: Numbers, most: Counts) -> Krylov:
    """Grows each space from `first`, (batch, size), to the residual `wanted` or `most` vectors."""
    batch, eps = len(first), torch.finfo(first.dtype).eps
    sizes = below = norms(first)
    active = (sizes > 0) & np.isfinite(sizes) & (most > 0)
    lengths, singular, reached = np.zeros(batch, np.int64), np.zeros(batch, bool), sizes == 0
    # The last row of the rotations that make H triangular. Its first entry is the residual.
    last_row, scale, least = np.ones((batch, 1)), np.ones(batch), np.ones(batch)
    basis, vector = first.new_empty(batch, 0, first.shape[1]), first
    columns: list[Numbers] = []
    while active.any():
        k = len(columns)
        if k == basis.shape[1]:
            grown = first.new_empty(batch, min(max(8, 2 * k), int(most.max())), first.shape[1])
            grown[:, :k], basis = basis, grown
        basis[:, k] = torch.where(per_sample(active, vector), vector / per_sample(below, vector), 0)
        vector, known, column = apply(basis[:, k])[:, None], basis[:, : k + 1], np.zeros(1)
        for _ in range(2):  # one pass of Gram-Schmidt loses orthogonality
            dots = vector @ known.mT
            vector = vector.baddbmm(dots, known, alpha=-1)
            column = column + dots[:, 0].cpu().numpy()
        vector = vector[:, 0]
        below = norms(vector)
        diagonal = (last_row * column).sum(1)
        pivot = np.hypot(diagonal, below)
        scale = np.maximum(scale, np.hypot(np.linalg.norm(column, axis=1), below))
        singular |= active & (pivot <= 8 * eps * scale)
        active &= ~singular & np.isfinite(pivot)
        lengths += active
        least = np.minimum(least, np.where(active, pivot, 1))
        columns.append(np.where(active[:, None], np.column_stack([column, below]), 0))
        last_row = np.column_stack([last_row * -below[:, None], diagonal]) / pivot[:, None]
        reached |= active & (np.abs(last_row[:, 0]) <= np.maximum(wanted / sizes, 2 * eps))
        active &= ~reached & (lengths < most)
    hessenberg = np.zeros((batch, len(columns) + 1, len(columns)))
    for k, column in enumerate(columns):
        hessenberg[:, : k + 2, k] = column
    return Krylov(
        basis[:, : len(columns)], hessenberg, lengths, sizes, reached, singular, scale, least
    )

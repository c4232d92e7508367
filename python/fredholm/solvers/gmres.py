"""Restarted GMRES in the weighted norm. A step is one product with K."""

import numpy as np
from torch import Tensor

from .arnoldi import Krylov, arnoldi, most_vectors
from .operator import Map
from .progress import Counts, Numbers, Progress


def correction(
    progress: Progress, product: Map, residual: Tensor, wanted: Numbers, most: Counts
) -> tuple[Tensor, Krylov]:
    """One cycle for v - product(v) = residual."""
    roots = progress.roots
    inverse = roots.reciprocal().where(roots > 0, 0)

    def move(vector: Tensor) -> Tensor:
        v = vector.view(residual.shape) * inverse
        return v if progress.preconditioner is None else progress.preconditioner(v)

    def apply(vector: Tensor) -> Tensor:
        v = move(vector)
        own = vector if progress.preconditioner is None else (v * roots).flatten(1)
        return own - (product(v) * roots).flatten(1)

    most = np.minimum(most, most_vectors(residual))
    space = arnoldi(apply, (residual * roots).flatten(1), wanted, most)
    return move(space.solution()), space


def gmres(progress: Progress, steps: int = 1000, *, most: int | None = None) -> None:
    u, residual = progress.begin(steps, patience=2, most=most)
    wanted = progress.tol / 2 * progress.size_of_f
    while progress.active.any():
        move, space = correction(progress, progress.operator, residual, wanted, progress.steps_left)
        u = progress.held(u + move)
        residual = progress.residual_of(u)
        progress.record(u, residual, space.lengths)
        progress.inverse_norm = np.maximum(progress.inverse_norm, 1 / space.least)
        if (singular := space.singular & ~progress.solved).any():
            progress.status[singular] = space.diagnosis[singular]

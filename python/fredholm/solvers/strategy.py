"""The methods that `auto` tries in turn, on an equation that it does not march through."""

import math

import numpy as np

from .anderson import anderson
from .direct import direct
from .failure import Status
from .gmres import gmres
from .newton import newton
from .operator import KernelOperator, Map
from .picard import picard
from .preconditioner import preconditioner
from .progress import Progress

_MOST_FACTORED = 1 << 27


def solve_linear(progress: Progress, operator: KernelOperator) -> Map | None:
    """Gives the solver of the transposed equation, if it has factored the matrix.

    GMRES goes first, unless the factors are cheap. It has as many steps as cost what they do.
    """
    entries, size = math.prod(operator.dense_shape), operator.dense_shape[3]
    columns = progress.f.numel() * size // entries  # that share a matrix
    # Measured against ten steps of GMRES: factors win on small matrices, and on large batches.
    is_cheap = entries * size <= 1 << 26 or (size <= 3 * columns and entries <= 1 << 24)
    may_factor = entries <= _MOST_FACTORED
    if not is_cheap:
        progress.preconditioner = preconditioner(operator.plan)
        gmres(progress, most=_steps_like_factors(size, columns) if may_factor else None)
        progress.reject_unbounded()
        if not may_factor or not _has_failures(progress):
            return None
    was_stopped = progress.status == Status.OUT_OF_STEPS
    inverse = direct(progress, operator)
    progress.reject_unbounded()
    if (was_stopped & ~progress.solved).any():  # a singular equation may still have solutions
        diagnosis = progress.status.copy()
        gmres(progress)
        progress.reject_unbounded()
        progress.status = np.where(progress.solved, Status.SOLVED, diagnosis)
        return None
    return inverse


def _steps_like_factors(size: int, columns: int) -> int:
    return 24 + size // (96 + 6 * columns)


def solve_nonlinear(progress: Progress, damping: float, is_near: bool, thorough: bool) -> None:
    """Anderson's steps are the cheapest, but only Newton's keep to the solution near the start.

    If both fail, damped Picard steps can still leave a local minimum of the residual. They are slow
    near a solution, so Newton has the last word.
    """
    if not is_near:
        anderson(progress, damping, patience=10)
        progress.reject_unbounded()
        if not _has_failures(progress):
            return
    newton(progress)
    progress.reject_unbounded()
    diagnosis = progress.status.copy()
    if is_near and _has_failures(progress):
        anderson(progress, damping, patience=10)
        progress.reject_unbounded()
    if thorough and _has_failures(progress):
        picard(progress, damping / 2)
        progress.move_start()
        newton(progress)
        progress.reject_unbounded()
    progress.status = np.where(progress.solved, Status.SOLVED, diagnosis)


def _has_failures(progress: Progress) -> bool:
    return bool(((progress.status >= Status.SINGULAR) & progress.has_steps).any())

"""Whether a small residual means a small error, and how to solve again where it does not."""

from typing import NamedTuple

import numpy as np
import torch

from .failure import Status
from .progress import Flags, Numbers, Progress, norms, select
from .setting import default_tolerance

_ORDINARY = 100  # the factor by which the error may exceed the tolerance
_LEAST_ERROR = 1e-3  # which is never worth a second solve
_NOISE = 32  # of a residual, in roundings: those of equal terms add up
_NUDGE = 1 / 64
_MOST_FROM_DATA = 0.1  # of u, by which the rounding of the equation's own numbers may move it


class Finer(NamedTuple):
    tol: float
    dtype: torch.dtype


def refinement(progress: Progress) -> Finer | None:
    """What a second solve needs, if the first has left an error or a failure that it can mend."""
    dtype, factors = progress.f.dtype, amplification(progress)
    is_doubtful = progress.solved & (error_of(progress, factors) > _allowed(progress.tol))
    may_widen = dtype == torch.float32 and not progress.f.is_mps
    is_lost = may_widen and bool(_lost_to_rounding(progress).any())
    if not (is_lost or is_doubtful.any()):
        return None
    wanted = 0 if is_lost else _allowed(progress.tol) / 10 / factors[is_doubtful].max()
    if may_widen and wanted < default_tolerance(dtype):
        dtype, wanted = torch.float64, wanted or progress.tol / 1e5
    return Finer(min(progress.tol, max(wanted, 32 * torch.finfo(dtype).eps)), dtype)


def conclude(progress: Progress, tol: float, eps: float) -> None:
    """Judges a second solve by the caller's `tol`, and by the precision `eps` of the data."""
    progress.tol = tol
    progress.status[
        np.isin(progress.status, [Status.STALLED, Status.ILL_CONDITIONED, Status.OUT_OF_STEPS])
        & (progress.residual <= tol)
    ] = Status.SOLVED
    is_singular = eps * _inverse_norm(progress) > _MOST_FROM_DATA
    progress.status[progress.solved & is_singular] = Status.SINGULAR
    progress.status[is_spoiled(progress)] = Status.ILL_CONDITIONED


def is_spoiled(progress: Progress) -> Flags:
    errors = error_of(progress, amplification(progress))
    return progress.solved & (errors > 10 * _allowed(progress.tol))


def amplification(progress: Progress) -> Numbers:
    """About the relative error of u over its residual, which is relative to f too."""
    size = progress.size
    if not progress.operator.is_linear:  # whose u may be 0 by a balance, where f is not
        return _inverse_norm(progress)
    return _inverse_norm(progress) * np.where(size > 0, progress.scale / size, 1)


def error_of(progress: Progress, factors: Numbers) -> Numbers:
    hidden = progress.tol / 4 if progress.operator.is_approximate else 0
    return factors * (np.maximum(progress.residual, _NOISE * progress.eps) + hidden)


def is_accurate(factor: float, residual: float, tol: float, eps: float) -> bool:
    """Whether an exact sum's residual needs no second solve, at that `amplification`."""
    return factor * max(residual, _NOISE * eps) <= _allowed(tol)


def _allowed(tol: float) -> float:
    return max(_LEAST_ERROR, _ORDINARY * tol)


def _inverse_norm(progress: Progress) -> Numbers:
    """A lower bound on that of (I - K')⁻¹, from the method and from the direction of u."""
    size, is_large = progress.size, progress.solved & (progress.size > 10 * progress.size_of_f)
    change = _NUDGE * progress.size_of_f
    if is_large.any() and not progress.operator.is_linear:
        u = progress.value
        moved = progress.residual_of(select(is_large, (1 - _NUDGE) * u, u))
        change = norms((moved - progress.residual_of(u)) * progress.roots)
    return np.fmax(progress.inverse_norm, np.where(is_large, _NUDGE * size / change, 1))


def _lost_to_rounding(progress: Progress) -> Flags:
    """The failures of a linear equation that a higher precision may not have."""
    is_far = ~(progress.residual <= default_tolerance(progress.f.dtype))
    # A preconditioned K is large, and so is the rounding of its sums.
    is_rounding = progress.at_rounding | (progress.preconditioner is not None)
    is_stuck = (progress.status == Status.STALLED) & is_rounding & is_far
    is_singular = np.isin(progress.status, [Status.SINGULAR, Status.ILL_CONDITIONED])
    return progress.has_steps & (is_stuck | (is_singular & progress.operator.is_linear))

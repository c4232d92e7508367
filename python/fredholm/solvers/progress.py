"""One equation on its way to a solution: each sample's best iterate, its steps and its status."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .failure import ADVICE, ROUNDING, Status
from .operator import Operator

Numbers = NDArray[np.float64]
Flags = NDArray[np.bool_]
Counts = NDArray[np.int64]


def norms(t: Tensor) -> Numbers:
    return torch.linalg.vector_norm(t.flatten(1), dim=1, dtype=torch.float64).cpu().numpy()


def per_sample(values: NDArray[np.generic], like: Tensor) -> Tensor:
    """As a tensor that broadcasts against `like`."""
    dtype = None if values.dtype == bool else like.dtype
    return torch.tensor(values, dtype=dtype, device=like.device).view(
        len(values), *[1] * (like.dim() - 1)
    )


def select(flags: Flags, a: Tensor, b: Tensor) -> Tensor:
    """The flagged samples of a, and the others of b."""
    (rows,) = flags.nonzero()
    if len(rows) in (0, len(flags)):
        return a if len(rows) == len(flags) else b
    index = torch.from_numpy(rows).to(a.device)
    return b.index_copy(0, index, a.index_select(0, index))


def are_finite(t: Tensor) -> Flags:
    return np.isfinite((t.detach() * 0).flatten(1).sum(1).cpu().numpy())


def checked_samples(name: str, u: Tensor, throw: bool) -> Flags:
    finite = are_finite(u)
    if throw and not finite.all():
        raise ValueError(
            f"{name}[{finite.argmin()}] is not finite: it contains NaN or infinity. Remove that, "
            "give such points the weight 0, or pass throw=False to solve the other samples."
        )
    return finite


class Progress:
    """u = f + operator(u), in the norm whose weights are roots².

    A method calls `begin`, and then `record` after each step. Every method begins at the start, and
    only with the samples that the earlier ones left.

    Args:
        max_steps: for all methods together. Without it, each has its own limit.
        usable: the samples to solve.
    """

    latest: Numbers  # the norm of the last residual
    _idle: Counts
    _limit: Counts | int

    def __init__(
        self,
        operator: Operator,
        f: Tensor,
        roots: Tensor,
        start: Tensor,
        tol: float,
        max_steps: int | None,
        usable: Flags,
    ) -> None:
        self.operator, self.f, self.start = operator, f, start
        self.tol, self.max_steps, self.eps = tol, max_steps, torch.finfo(f.dtype).eps
        self._first = self.residual_of(start)
        # All sizes are relative to this, so that no square overflows.
        peak = torch.cat([f, self._first, *[start] * (start is not f)], 1)
        peak = peak.abs_().amax((1, 2), keepdim=True)
        self.peak = peak.where(peak > 0, 1).clamp(min=torch.finfo(f.dtype).tiny ** 0.8)
        self.roots = roots / self.peak
        self.size_of_f = self._size_of_start = self.size = norms(f * self.roots)
        if start is not f:
            self._size_of_start = self.size = norms(start * self.roots)
        homogeneous = (self.size_of_f == 0) & (self._size_of_start > 0)
        self._homogeneous = homogeneous if homogeneous.any() else None

        self.value = start
        self.error = np.full(len(f), np.inf)  # the norm of the residual of `value`
        self.residual = np.full(len(f), np.nan)  # the same, relative
        self.steps: Counts = np.zeros(len(f), np.int64)
        self.status = np.where(usable, Status.ACTIVE, Status.BAD_INPUT)
        self.inverse_norm: Numbers = np.ones(len(f))  # of I - K', if a method has measured it
        self.places: dict[int, list[float]] = {}  # where marching ended
        self.advice: str | None = None  # in place of that for `solve`
        self.preconditioner: Any = None  # a map near the inverse of I - K, for a linear K
        self._zero_solves: Flags | None = None
        self._set_limits(1, 1)
        self._first_error = norms(self._first * self.roots)
        self.stop(~np.isfinite(self._first_error), Status.BAD_START)
        self.record_norms(start, self._first_error, self._size_of_start, 0)

    @property
    def active(self) -> Flags:
        return self.status == Status.ACTIVE

    @property
    def solved(self) -> Flags:
        return self.status == Status.SOLVED

    @property
    def scale(self) -> Numbers:
        """What the residual of `value` is relative to."""
        return np.maximum(self.size_of_f, self.size)

    @property
    def at_rounding(self) -> Flags:
        return self.residual < 1e3 * self.eps

    @property
    def has_steps(self) -> Flags:
        """Whether another method may still try."""
        return self.steps < (self.max_steps or np.inf)

    @property
    def steps_left(self) -> Counts:
        return np.where(self.active, self._limit - self.steps, 0)

    def residual_of(self, u: Tensor) -> Tensor:
        return (self.f - u).add_(self.operator(u))

    def begin(self, steps: int, patience: int, most: int | None = None) -> tuple[Tensor, Tensor]:
        """Gives the start and its residual. After `patience` steps without gain, a sample stops.

        `max_steps` replaces `steps`, but not `most`.
        """
        self._set_limits(steps, patience)
        if most is not None:
            self._limit = np.minimum(self._limit, self.steps + most)
        again = (self.status >= Status.SINGULAR) & (self.steps < self._limit)
        self.status[again] = Status.ACTIVE
        self.latest = self._mark = self._first_error
        return self.start, self._first

    def move_start(self) -> None:
        """Later methods begin at the best iterate."""
        self.start, self._first = self.value, self.residual_of(self.value)
        self._first_error = self.error

    def restart(self, start: Tensor) -> None:
        self.start, self._first = start, self.residual_of(start)
        self._first_error = norms(self._first * self.roots)

    def record(self, u: Tensor, residual: Tensor, steps: int | Counts = 1) -> None:
        """Keeps u where it is the best so far, and stops the samples that are done."""
        self.record_norms(u, norms(residual * self.roots), norms(u * self.roots), steps)

    def record_norms(
        self, u: Tensor, error: Numbers, size: Numbers, steps: int | Counts = 1
    ) -> None:
        active, finite = self.active, np.isfinite(error + size)
        self.steps += steps * active
        relative = np.where(error == 0, 0, error / np.maximum(self.size_of_f, size))
        if self._homogeneous is not None:  # no relative residual is small on the way to 0
            vanished = active & self._homogeneous & (size < self.tol * self._size_of_start)
            if vanished.any() and (vanished := vanished & self._is_solved_by_zero()).any():
                u = select(vanished, torch.zeros_like(u), u)
                error, relative, size = (np.where(vanished, 0, t) for t in (error, relative, size))
        sound = active & finite
        done = sound & (relative <= self.tol)
        better = done | (sound & (error < self.error))
        self.value = select(better, u, self.value)
        self.error = np.where(better, error, self.error)
        self.size = np.where(better, size, self.size)
        self.residual = np.where(better, relative, self.residual)

        gained = error < 0.99 * self._mark
        self.latest, self._mark = error, np.where(gained, error, self._mark)
        self._idle = np.where(gained, 0, self._idle + 1)
        self.status[done] = Status.SOLVED
        self.status[active ^ sound] = Status.DIVERGED
        if ((self._idle >= min(30, self._patience)) | (self.steps >= self._limit)).any():
            stalled = (self._idle >= self._patience) | ((self._idle >= 30) & self.at_rounding)
            spent = stalled | (self.steps >= self._limit)
            self.stop(spent & (error > 10 * self._first_error), Status.DIVERGED)
            self.stop(stalled, Status.STALLED)
            self.stop(spent, Status.OUT_OF_STEPS)

    def stop(self, flags: Flags, status: int) -> None:
        self.status[flags & self.active] = status

    def held(self, u: Tensor) -> Tensor:
        """u with the failed samples at a finite value, for the next evaluation."""
        return select(self.status <= Status.SOLVED, u, self.value)

    def tolerate(self, flags: Flags) -> None:
        """Accepts these samples if rounding has stopped them."""
        self.status[flags & (self.status == Status.STALLED)] = Status.SOLVED

    def reject_unbounded(self) -> None:
        """Without a solution, an iterate can grow until f is lost in the relative residual. Then
        its multiples pass just as well, which tells it from a large solution.
        """
        size, noise = self.size, np.maximum(4 * self.residual, 30 * self.eps)
        suspect = self.solved & (size > 0) & (2 * noise * size >= self.size_of_f)
        if suspect.any():
            larger = select(suspect, 1.618 * self.value, self.value)
            change = norms((self.residual_of(larger) - self.residual_of(self.value)) * self.roots)
            self.status[suspect & (change <= np.minimum(noise, 0.01) * size)] = Status.SINGULAR

    def failure(self, subject: str, unsolved: Flags | None = None) -> str | None:
        failed = np.flatnonzero(~self.solved if unsolved is None else unsolved)
        if len(failed) == 0:
            return None
        first, status = failed[0], int(self.status[failed[0]])
        advice = self.advice or ADVICE[status].format(place=self.places.get(int(first)))
        if status == Status.STALLED and self.at_rounding[first]:
            advice = ROUNDING
        return (
            f"{subject} failed for {len(failed)} of {len(self.f)} samples. Sample {first} has the "
            f"residual {self.residual[first]:.2g} after {self.steps[first]} steps, with "
            f"tol={self.tol:g}. {advice}"
        )

    def _set_limits(self, steps: int, patience: int) -> None:
        self._limit = self.steps + steps if self.max_steps is None else self.max_steps
        self._patience = patience
        self._idle, self._mark = np.zeros_like(self.steps), np.full(len(self.f), np.inf)

    def _is_solved_by_zero(self) -> Flags:
        if self._zero_solves is None:
            self._zero_solves = norms(self.residual_of(torch.zeros_like(self.f))) == 0
        return self._zero_solves

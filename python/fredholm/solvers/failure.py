"""Why a sample was not solved, and what to do about it."""

from typing import Any

import numpy as np


class ConvergenceError(RuntimeError):
    """An iteration did not reach its tolerance. `solution` holds what it did reach, or None."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args  # the solution's kernel may hold lambdas


class Status:
    """Plain integers, which numpy compares several times faster than an enum's."""

    ACTIVE = 0
    SOLVED = 1
    BAD_INPUT = 2
    BAD_START = 3
    SINGULAR = 4
    DIVERGED = 5
    STALLED = 6
    OUT_OF_STEPS = 7
    BLOCKED = 8
    ILL_CONDITIONED = 9


def why_singular(norm: Any, inverse_norm: Any) -> Any:
    """For a matrix I - K' whose condition is beyond the precision: which end is to blame."""
    return np.where(norm > inverse_norm, Status.ILL_CONDITIONED, Status.SINGULAR)


ROUNDING = "It stalled near the rounding error of its precision. Raise tol, or work in float64."

ADVICE = {
    Status.BAD_INPUT: "Its f or initial contains NaN or infinity. Remove that.",
    Status.BAD_START: (
        "The kernel is not finite at the starting value. Check its parameters, or pass an initial "
        "at which it is finite. If it is infinite at x = y, pass singular=True or skip_self=True, "
        "or in a causal equation use fh.kernels.Abel. For extreme units, use float64."
    ),
    Status.SINGULAR: (
        "I - K'(u) is singular at this precision: K' has an eigenvalue at 1, so there is no "
        "solution, or no isolated one. Rescale the kernel, or use float64 if it is only near 1."
    ),
    Status.ILL_CONDITIONED: (
        "I - K'(u) is so ill-conditioned that rounding destroys the solution. Weaken the kernel, "
        "or work in float64 if you do not yet."
    ),
    Status.DIVERGED: (
        "The iterates diverged, so K is no contraction there. Use method='newton' or a smaller "
        "damping, or pass a nearer initial."
    ),
    Status.STALLED: (
        "The residual stopped falling. The equation may have no solution, or none near the start. "
        "Weaken the kernel, or pass another initial or method."
    ),
    Status.OUT_OF_STEPS: "It ran out of steps. Raise max_steps or tol, or use method='newton'.",
    Status.BLOCKED: (
        "Marching found no value at {place}: the solution blows up there, or the step is singular. "
        "End the domain before that, or refine it."
    ),
}

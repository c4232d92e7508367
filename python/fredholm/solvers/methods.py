"""From a method's name to its iteration, on approximate sums where those are accurate enough."""

import numpy as np
from torch import Tensor

from ..ops.integral.plans.base import Plan
from .anderson import anderson
from .direct import direct
from .gmres import gmres
from .marching import marching
from .newton import newton
from .operator import IntegralOperator, Map
from .options import Options
from .picard import picard
from .progress import Flags, Progress, select
from .strategy import solve_linear, solve_nonlinear

_SHARE = 1 / 8  # of the tolerance, which is the relative error that a sum may have
_MOST_CHANGE = 1 / 4  # of the tolerance, by which that may move the last residual


def summation_error(tol: float) -> float:
    return _SHARE * tol


def iterate(
    plan: Plan,
    f: Tensor,
    roots: Tensor,
    start: Tensor,
    tol: float,
    usable: Flags,
    options: Options,
    is_near: bool,
) -> tuple[Progress, Map | None]:
    """Also gives the solver of the transposed equation, if the method has one."""

    def begun(start: Tensor, error: float) -> tuple[Progress, IntegralOperator]:
        operator = IntegralOperator(plan, start, error=error)
        if options.method == "direct":
            operator.check_dense("direct", "gmres")
        return Progress(operator, f, roots, start, tol, options.max_steps, usable), operator

    progress, operator = begun(start, 0 if options.method == "direct" else summation_error(tol))
    inverse = _run(progress, operator, options, is_near)
    if not operator.plan.is_approximate or _is_trusted(progress, operator.plan, usable):
        return progress, inverse
    # Only the kernel itself may fail a sample: its sums keep their signs and their tiny tails.
    solved, steps = progress.solved, progress.steps
    progress, operator = begun(select(solved, progress.value, start), error=0)
    progress.steps += steps * solved
    return progress, _run(progress, operator, options, is_near)


def _is_trusted(progress: Progress, plan: Plan, usable: Flags) -> bool:
    """Whether all are solved with the kernel itself too."""
    change = (plan.deviation(progress.value) / progress.peak.flatten()).cpu().numpy()
    is_small = change <= _MOST_CHANGE * progress.tol * progress.scale
    return bool(np.all((progress.solved & is_small) | ~usable))


def _run(
    progress: Progress, operator: IntegralOperator, options: Options, is_near: bool
) -> Map | None:
    method, damping, inverse = options.method, options.damping, None
    if method == "marching" or (method == "auto" and options.causal):
        return marching(progress, operator.plan, damping, is_near)
    if method == "auto" and operator.is_linear:
        return solve_linear(progress, operator)
    if method == "auto":
        solve_nonlinear(progress, damping, is_near, thorough=True)
        return None
    if method == "direct":
        inverse = direct(progress, operator)
    elif method in ("picard", "anderson"):
        (picard if method == "picard" else anderson)(progress, damping)
    else:
        (gmres if method == "gmres" else newton)(progress)
    progress.reject_unbounded()
    return inverse

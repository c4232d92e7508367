"""From a method's name to its iteration, on approximate sums where those are accurate enough."""

import dataclasses
import math

import numpy as np
from torch import Tensor

from ..ops.integral.plans.base import Plan
from .anderson import anderson
from .direct import direct
from .failure import Status
from .gmres import gmres
from .marching import marching
from .newton import newton
from .operator import KernelOperator, Map
from .options import Options
from .picard import picard
from .preconditioner import preconditioner
from .progress import Flags, Progress, select
from .strategy import solve_linear, solve_nonlinear

_SHARE = 1 / 8  # of the tolerance, which is the relative error that a sum may have
_MOST_CHANGE = 1 / 4  # of the tolerance, by which that may move the last residual
_MOST_TIGHTENING = 1000  # of the sums' error, beyond which they become exact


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

    def begun(start: Tensor, error: float) -> tuple[Progress, KernelOperator]:
        operator = KernelOperator(plan, start, error=error)
        if options.method == "direct":
            operator.check_dense()
        return Progress(operator, f, roots, start, tol, options.max_steps, usable), operator

    error = 0 if options.method == "direct" else summation_error(tol)
    progress, operator = begun(start, error)
    inverse = _run(progress, operator, options, is_near)
    for may_tighten in (True, False):
        is_out = ~progress.has_steps | (progress.status == Status.OUT_OF_STEPS)
        spent = usable & ~progress.solved & is_out
        if not operator.is_approximate:
            break
        if (doubt := _doubt(progress, operator.plan, usable & ~spent)) <= 1:
            break
        # Only the kernel itself may fail a sample: its sums keep their signs and their tiny tails.
        error = error / (4 * doubt) if may_tighten and doubt < _MOST_TIGHTENING else 0
        first, kept = progress, progress.solved | spent
        progress, operator = begun(select(kept, first.value, start), error)
        progress.steps += first.steps * kept
        progress.stop(spent, Status.BAD_INPUT)  # which no method takes up
        inverse = _run(progress, operator, options, is_near)
        progress.status = np.where(spent & ~progress.solved, first.status, progress.status)
    return progress, inverse


def settled(options: Options, plan: Plan, like: Tensor) -> Options:
    """With the method `marching` where `auto` would take it."""
    if not options.causal or options.method not in ("auto", "marching"):
        return options
    if not plan.needs_all_sources(like):
        return dataclasses.replace(options, method="marching")
    if options.method == "marching":
        raise ValueError(
            "method is 'marching', but the kernel is a softmax or reads a tensor with a value for "
            "each point, so it cannot be called on a part of them. Use method='auto'."
        )
    return options


def _doubt(progress: Progress, plan: Plan, wanted: Flags) -> float:
    """Up to 1, those samples are solved with the kernel itself too."""
    if not wanted.any():
        return 0
    if not progress.solved[wanted].all():
        return math.inf
    change = (plan.deviation(progress.value) / progress.peak.flatten()).cpu().numpy()[wanted]
    allowed = _MOST_CHANGE * progress.tol * progress.scale[wanted]
    return float(np.max(change / np.maximum(allowed, np.finfo(float).tiny)))


def _run(
    progress: Progress, operator: KernelOperator, options: Options, is_near: bool
) -> Map | None:
    method, damping, inverse = options.method, options.damping, None
    if method == "marching":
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
    elif method == "gmres":
        progress.preconditioner = preconditioner(operator.plan)
        gmres(progress)
    else:
        newton(progress)
    progress.reject_unbounded()
    return inverse

"""Newton's method, with GMRES for its steps and a line search for each sample."""

import numpy as np

from ..ops.integral.plans.base import ForwardMode
from .failure import Status
from .gmres import correction
from .progress import Progress, norms, per_sample, select

_HALVINGS = 20
_MOST_PRODUCTS = 200


def newton(progress: Progress) -> None:
    u, residual = progress.begin(steps=100, patience=8)
    forcing = np.full(len(u), 0.01)
    operator, at_any_cost = progress.operator, False
    while (active := progress.active).any():
        error = progress.latest
        product = operator.derivative(u, residual + u - progress.f, at_any_cost=at_any_cost)
        wanted = np.maximum(forcing * error, progress.tol / 4 * progress.size_of_f)
        move, space = correction(progress, product, residual, wanted, active * _MOST_PRODUCTS)

        searching, length = active & (space.lengths > 0), 1.0
        moved = np.zeros_like(active)
        for _ in range(_HALVINGS):
            if not searching.any():
                break
            trial = u + move * per_sample(searching * length, u)
            left = progress.residual_of(trial)
            accepted = searching & (norms(left * progress.roots) <= (1 - 1e-4 * length) * error)
            u, residual = select(accepted, trial, u), select(accepted, left, residual)
            moved, searching, length = moved | accepted, searching & ~accepted, length / 2

        may_improve = operator.forward_mode is ForwardMode.SLOW and not at_any_cost
        if may_improve and (active & ~moved).any():  # the differences may be at fault
            at_any_cost = True
        else:
            for status in (Status.SINGULAR, Status.ILL_CONDITIONED):
                progress.stop(~moved & space.singular & (space.diagnosis == status), status)
            progress.stop(~moved, Status.STALLED)
        progress.record(u, residual)
        u = progress.held(u)
        # Eisenstat and Walker's second choice: solve only as well as the linear model predicts.
        forcing = np.fmin(0.01, (progress.latest / error) ** 2)

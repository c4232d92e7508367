"""Implicit gradients: one solve of p = grad + K'(u)ᵀ p, whatever steps led to u."""

import functools
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_private import is_legacy_batch, keeps_graph
from .failure import ConvergenceError, Status
from .gmres import gmres
from .operator import Map, Operator
from .progress import Flags, Progress, are_finite, per_sample, select
from .refinement import is_spoiled
from .setting import default_tolerance, iterating


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, value: list[Tensor], pull: Map) -> Tensor:
        ctx.pull = pull
        ctx.save_for_backward(carrier)
        ctx.set_materialize_grads(False)
        return value[0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph is True, but this result of an iteration has first derivatives only. "
                "Call backward without it."
            )
        _ = ctx.saved_tensors  # raises on a second pass through a freed graph
        pull = ctx.pull
        if not keeps_graph():
            del ctx.pull  # with its matrices, which a kept loss would otherwise hold
        with iterating(grad):
            return pull(grad), None, None


def attached(carrier: Tensor, value: Tensor, pull: Map) -> Tensor:
    """`value`, whose gradient goes through `pull` into `carrier`."""
    return _Attached.apply(carrier, [value], pull)


def solve_transposed(
    transposed: Operator,
    grad: Tensor,
    present: Tensor,
    start: Tensor,
    tol: float,
    usable: Flags,
    preconditioner: Map | None = None,
) -> Progress:
    """A gradient already carries the weights, so its norm has none."""
    adjoint = Progress(transposed, grad, present.to(grad.dtype), start, tol, None, usable)
    adjoint.preconditioner = preconditioner
    gmres(adjoint, steps=2000)
    adjoint.tolerate(adjoint.residual <= 10 * default_tolerance(grad.dtype))
    return adjoint


def with_gradient(
    progress: Progress, u: Tensor, image: Tensor, inverse: Map | None, throw: bool, tol: float
) -> Tensor:
    """u as a function of whatever `image`, which is f + K(u) at a constant u, depends on.

    `inverse` solves the transposed equation. Its result is checked like any other.
    """
    if not image.requires_grad:
        return u
    with iterating(u):
        transposed = progress.operator.transposed(u)
    helper = progress.preconditioner
    pull = functools.partial(
        solve_derivative,
        transposed,
        present=progress.roots != 0,
        solved=progress.solved,
        tol=tol,
        inverse=inverse,
        preconditioner=helper and helper.transposed,
        throw=throw,
    )
    return attached(image, u, pull)


def solve_derivative(
    operator: Operator,
    right: Tensor,
    present: Tensor,
    solved: Flags,
    tol: float,
    *,
    inverse: Map | None,
    preconditioner: Map | None,
    throw: bool,
) -> Tensor:
    """p = right + operator(p), and 0 for the samples whose own equation was not solved."""
    check_not_vectorized(right)
    right = right.where(present, 0)
    unsolved = ~solved & right.ne(0).flatten(1).any(1).cpu().numpy()
    if unsolved.any():
        _warn(
            f"samples {np.flatnonzero(unsolved)[:8].tolist()} were not solved, so they add "
            "nothing to the gradients. Leave them out of the loss with Solution.converged."
        )
    overflowed = solved & ~are_finite(right)
    usable, zeros = solved & ~overflowed, torch.zeros_like(right)
    right = select(usable, right, zeros)
    guess = inverse or preconditioner
    start = right if guess is None else guess(right).nan_to_num(0, 0, 0)
    adjoint = solve_transposed(operator, right, present, start, tol, usable, preconditioner)
    if guess is None:
        adjoint.reject_unbounded()
        adjoint.status[is_spoiled(adjoint)] = Status.ILL_CONDITIONED
    failed = usable & ~adjoint.solved
    if failed.any():
        message = _explained(adjoint, failed)
        if throw:
            raise ConvergenceError(message)
        _warn(f"{message} They add nothing to the gradients.")
    out = select(adjoint.solved, adjoint.value, zeros)
    # As elsewhere in torch, which a gradient scaler relies on.
    return out.masked_fill(per_sample(overflowed, out), torch.nan)


def check_not_vectorized(grad: Tensor) -> None:
    if is_legacy_batch is not None and is_legacy_batch(grad):
        raise RuntimeError(
            "vectorize or is_grads_batched is True, whose older batching an iteration cannot run "
            "under. Use torch.func.jacrev or torch.func.hessian, or leave that option out."
        )


def _explained(adjoint: Progress, failed: Flags) -> str:
    first = int(np.flatnonzero(failed)[0])
    cause = (
        "The kernel's derivative is not finite at the solution. Smooth the kernel there."
        if adjoint.status[first] == Status.BAD_START
        else "I - K'(u) is singular or nearly so, as at a fold, where the solution has no "
        "derivative. Weaken the kernel, or use float64."
    )
    return (
        f"the adjoint equation of solve's gradient failed for {failed.sum()} of {len(failed)} "
        f"samples. Sample {first} has the residual {adjoint.residual[first]:.2g} after "
        f"{adjoint.steps[first]} steps, with tol={adjoint.tol:g}. {cause}"
    )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)

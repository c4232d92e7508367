"""Implicit gradients: one solve of p = grad + K'(u)ᵀ p, whatever steps led to u."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_private import keeps_graph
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
        return value[0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph is True, but a solution or an estimated logdet has first derivatives "
                "only. Call backward without it."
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
    transposed: Operator, grad: Tensor, present: Tensor, start: Tensor, tol: float, usable: Flags
) -> Progress:
    """A gradient already carries the weights, so its norm has none."""
    adjoint = Progress(transposed, grad, present.to(grad.dtype), start, tol, None, usable)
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
    solved, present = progress.solved, progress.roots != 0

    def pull(grad: Tensor) -> Tensor:
        grad = grad.where(present, 0)
        unsolved = ~solved & grad.ne(0).flatten(1).any(1).cpu().numpy()
        if unsolved.any():
            _warn(
                f"samples {np.flatnonzero(unsolved)[:8].tolist()} were not solved, so they add "
                "nothing to the gradients. Leave them out of the loss with Solution.converged."
            )
        overflowed = solved & ~are_finite(grad)
        usable, zeros = solved & ~overflowed, torch.zeros_like(grad)
        grad = select(usable, grad, zeros)
        start = grad if inverse is None else inverse(grad).nan_to_num(0, 0, 0)
        adjoint = solve_transposed(transposed, grad, present, start, tol, usable)
        if inverse is None:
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

    return attached(image, u, pull)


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

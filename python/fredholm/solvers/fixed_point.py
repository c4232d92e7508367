"""u = f + function(module, u) for any map that treats each sample by itself, with gradients."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..ops.modules import Module, snapshot
from .adjoint import with_gradient
from .failure import ConvergenceError
from .operator import Operator
from .progress import Progress
from .setting import default_tolerance, eager, iterating
from .strategy import solve_nonlinear


@eager
def fixed_point(
    module: Module,
    function: Callable[[Module, Tensor], Tensor],
    f: Tensor,
    *,
    roots: Tensor | None = None,
    start: Tensor | None = None,
    tol: float | None = None,
    method: Callable[[Progress], None] | None = None,
) -> Tensor:
    """Raises unless every sample meets `tol`, in the norm whose weights are roots²."""
    if f.numel() == 0:
        return f.clone()
    with iterating(f):
        fixed = f.detach().clone(memory_format=torch.contiguous_format)
        progress = Progress(
            Operator(functools.partial(function, snapshot(module, Tensor.detach))),
            fixed,
            fixed.new_ones(1, 1, f.shape[2]) if roots is None else roots.detach(),
            fixed if start is None else start.detach().contiguous().clone(),
            tol or default_tolerance(f.dtype),
            None,
            np.ones(len(f), bool),
        )
        if method is None:
            solve_nonlinear(progress, damping=1.0, is_near=False, thorough=True)
        else:
            method(progress)
    if (failure := progress.failure("inverse")) is not None:
        raise ConvergenceError(failure)
    u = progress.value
    if torch.is_grad_enabled():
        u = with_gradient(
            progress, u, f + function(module, u), inverse=None, throw=True, tol=progress.tol
        )
    return u

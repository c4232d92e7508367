"""The chord method: Newton's steps with a fixed inverse of the derivative for each sample.

Alone it converges linearly, and a batch waits for its slowest sample. So its steps are mixed by
Anderson's method, and only the samples that are left are evaluated.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops.anderson import AndersonSteps
from .operator import Map
from .progress import Progress

# From the residuals of some samples, and their places in the batch, to their steps.
Inverse = Callable[[Tensor, Tensor], Tensor]


def chord(progress: Progress, function: Map, inverse: Inverse) -> None:
    """`function` is u - K(u), for any subset of the samples."""
    u, residual = progress.begin(steps=60, patience=5)
    mixed = AndersonSteps.on_best_path(torch.zeros_like(u), progress.roots, 1.0)
    while (active := progress.active).any():
        rows = torch.from_numpy(active.nonzero()[0]).to(u.device)
        if active.all():
            u = mixed(u, inverse(residual, rows).add_(u))[0]
            residual = progress.f - function(u)
        else:
            u = progress.held(mixed(u, u.index_add(0, rows, inverse(residual[rows], rows)))[0])
            residual = residual.index_copy(0, rows, progress.f[rows] - function(u[rows]))
        progress.record(u, residual)

"""A small linear equation that is far from singular, in one step.

The iterations' bookkeeping would take several times as long. They serve whatever this declines.
"""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from ..kernels.kernel import Kernel
from ..ops.dispatch.precision import without_autocast
from ..ops.integral.binding import Binding
from ..ops.integral.inspection import findings
from ..ops.integral.plans.dense import DensePlan
from ..ops.integral.select import has_few_pairs
from .adjoint import attached
from .options import Options
from .progress import Numbers
from .refinement import is_accurate


def solve_small(
    kernel: Kernel, f: Tensor, binding: Binding, options: Options, tol: float
) -> tuple[Tensor, Numbers] | None:
    """u with its gradients, and each sample's residual. f is (batch, channels, points)."""
    is_direct = kernel._is_linear and options.method in ("auto", "direct")
    if not (is_direct and has_few_pairs(*binding[:3], f)):
        return None
    with without_autocast(f.device):
        plan = binding.ready(kernel, f, None, "float32")
        k = plan.whole_matrix(f)
        if k is None or len(k) != 1 or k.shape[3:] != (1,) or k.dtype != f.dtype:
            return None
        if (
            isinstance(plan, DensePlan)
            and findings(plan.description.kernel, plan.geometry).is_random
        ):
            return None
        known, values = f.detach(), k.detach().numpy()[0, :, :, 0]
        matrix = torch.from_numpy(np.eye(len(values), dtype=values.dtype) - values)
        inverse = torch.linalg.inv_ex(matrix).inverse
        u = linear(known, inverse)
        rows = np.stack([t.numpy() for t in (known - linear(u, matrix), known, u)])
        with np.errstate(all="ignore"):  # NaN declines
            weights = np.abs(plan.geometry.sources.weights.detach().numpy().ravel())
            miss, *sizes = np.sqrt((np.square(rows, dtype=float) * weights).sum((2, 3)))
            residual = np.where((rows[1] == 0).all((1, 2)), miss, miss / np.maximum(*sizes))
            norm, inverse_norm = (np.abs(t.numpy()).sum(1).max() for t in (matrix, inverse))
            worst, eps = residual.max(), torch.finfo(f.dtype).eps
            if not (worst <= tol and is_accurate((2 + norm) * inverse_norm, worst, tol, eps)):
                return None
        if torch.is_grad_enabled() and (f.requires_grad or k.requires_grad):
            u = attached(f + linear(u, k[0, :, :, 0]), u, functools.partial(_pulled, inverse))
    return u, residual


def _pulled(inverse: Tensor, grad: Tensor) -> Tensor:
    """A sample whose gradient has overflowed gets NaN, as in `with_gradient`."""
    return grad @ inverse + (0 * grad).sum((1, 2), keepdim=True)

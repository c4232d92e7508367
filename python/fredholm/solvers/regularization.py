"""`tikhonov`: conjugate gradients on the normal equations."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._common.checks import check_count, check_positive, real_part, widened_dtype
from ..domains import Domain
from ..domains.domain import check_domain, check_function, check_same_space
from ..kernels.kernel import Kernel
from ..kernels.on_parts import joined_parts, split_parts
from ..ops.frozen import frozen_domain
from ..ops.integral.adjoint import channels_of_u
from ..ops.integral.matrices import one_value
from ..ops.resampling import resample
from .adjoint import attached
from .conjugate import Descent, conjugate_gradients
from .failure import ConvergenceError
from .linear import Whitened, check_linear
from .options import checked_tolerance
from .progress import checked_samples
from .setting import eager, iterating
from .solution import Solution

_ROUNDING = 1e-15  # of the right side, below which a residual means nothing
_LEAST_RIDGE = 1e-15  # of the square of K's norm
_SUMS = 1e-4  # of the tolerance: the error of a fast sum, if the ridge is as large as K


@eager
def tikhonov(
    kernel: Kernel,
    data: Tensor,
    domain: Domain,
    *,
    query: Domain | None = None,
    ridge: float | Tensor,
    tol: float | None = None,
    max_steps: int = 20_000,
    throw: bool = True,
    **options: Any,
) -> Solution:
    """The u on the domain that minimises |K(u) - data|² + ridge |u|², in the weighted L2 norms.

    It solves equations of the first kind, K(u) = data, for a linear kernel. Gradients reach the
    data, the ridge, the kernel and the points. The result's `residual` bounds the relative error of
    u, and its `at` resamples u.

    Args:
        data: on the query, which is by default the domain.
        ridge: a number above 0, which may be a tensor.
        tol: for that error; by default 1e-5, or 1e-9 in float64.
        throw: as in `fh.solve`.
        options: radius, causal, periodic, skip_self, singular or neighbors, as in
            `fh.kernel_integral`.

    >>> mean, grid = fh.kernels.Linear(lambda x, y: 1), fh.Grid(3, rule="simpson")
    >>> fh.tikhonov(mean, torch.ones(1, 1, 3), grid, ridge=0.25).value
    tensor([[[0.8000, 0.8000, 0.8000]]])
    """
    check_linear(kernel, "tikhonov")
    check_domain("domain", domain)
    check_same_space(domain, query := domain if query is None else query)
    check_function(like := real_part(data), query, "data")
    domain._check_serves(like, "data", "domain")
    is_tensor = isinstance(ridge, Tensor) and ridge.numel() == 1
    weight = check_positive(
        "ridge", ridge.item() if isinstance(ridge, Tensor) and is_tensor else ridge
    )
    tol = checked_tolerance(tol) or (1e-9 if like.dtype == torch.float64 else 1e-5)
    max_steps = check_count("max_steps", max_steps)
    k = one_value(kernel, domain, query, like.to(widened_dtype(like.dtype)), None, data.shape[1])
    is_complex, channels = (
        data.is_complex() or k.is_complex(),
        channels_of_u(k, None, data.shape[1], "data"),
    )
    given = query._masked(data).to(torch.complex128 if is_complex else torch.float64)
    usable = torch.from_numpy(checked_samples("data", given.abs(), throw)).to(data.device)

    def whitened(sum_tol: float) -> Whitened:
        return Whitened(
            kernel, domain, query, channels, data.device, sum_tol, options, is_complex=is_complex
        )

    operator = whitened(_SUMS * tol)
    known = operator.rows(given * operator.query_roots).where(usable[:, None], 0)
    with iterating(like):
        right = operator.transposed(known)
        gain = float((operator(right).norm(dim=1) / right.norm(dim=1)).nan_to_num(0).sum()) ** 2
    if not right.isfinite().all():
        raise ValueError("kernel is not finite on all pairs. Pass singular=True or skip_self=True.")
    if weight < _LEAST_RIDGE * gain / max(1, len(data)) ** 2:
        raise ValueError(
            f"ridge is {weight:g}, which is lost in the rounding of K's square, about {gain:.2g}. "
            "Raise it."
        )
    if weight < _SUMS * gain:
        operator = whitened(tol * weight / gain)

    def solved(right: Tensor) -> Descent:
        """The error is at most the residual over the ridge."""
        floor = _ROUNDING * right.norm(dim=1)
        return conjugate_gradients(
            lambda v: operator.transposed(operator(v)).add(v, alpha=weight),
            right,
            lambda v: floor.maximum(tol * weight * v.norm(dim=1)),
            max_steps,
        )

    def failure_of(found: Descent) -> str | None:
        if (count := int((~(found.is_reached & usable)).sum())) == 0:
            return None
        return (
            f"tikhonov failed for {count} of {len(data)} samples, after {int(found.steps.max())} "
            f"steps with tol={tol:g}. Raise ridge, tol or max_steps, and remove any NaN."
        )

    def pull(grad: Tensor) -> Tensor:
        is_finite = grad.isfinite().all(1, keepdim=True)
        own = solved(grad.where(is_finite & usable[:, None], 0))
        if throw and (message := failure_of(own)):
            raise ConvergenceError(f"In backward, {message}")
        return own.solution.where(is_finite, torch.nan)

    with iterating(like):
        found = solved(operator.transposed(known))
    v = found.solution
    if torch.is_grad_enabled():
        slope = operator.transposed(known - operator(v)) - ridge * v
        v = attached(slope, v, pull) if slope.requires_grad else v
    u = operator.unwhitened(operator.functions(v.where(usable[:, None], math.nan), domain.shape))
    dtype = torch.promote_types(data.dtype, torch.complex64) if is_complex else data.dtype
    errors = (found.residuals / weight / found.solution.norm(dim=1)).where(found.residuals != 0, 0)
    errors, failure = errors.to(widened_dtype(like.dtype)), failure_of(found)
    at = functools.partial(_resampled, frozen_domain(domain))
    solution = Solution(u.to(dtype), errors, found.is_reached & usable, found.steps, failure, at)
    if failure is not None and throw:
        raise ConvergenceError(failure, solution)
    return solution


def _resampled(domain: Domain, solution: Solution, query: Domain, f: Tensor | None) -> Tensor:
    if f is not None:
        raise ValueError("f is given, but the result of tikhonov has none. Pass the query alone.")
    if not (u := solution.value).is_complex():
        return resample(u, domain, query)
    return joined_parts(resample(split_parts(u), domain, query))

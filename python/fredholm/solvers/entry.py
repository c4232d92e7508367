"""`solve`: from its arguments to a `Solution` with gradients."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._common.checks import real_part, widened, widened_dtype
from ..domains import Domain
from ..domains.domain import check_function
from ..kernels.kernel import Kernel
from ..kernels.on_parts import OnParts, joined_parts, split_parts
from ..ops.activation import recognized
from ..ops.dispatch.precision import full_precision
from ..ops.integral.geometry import Tolerance
from ..ops.integral.plans.base import Plan
from ..ops.integral.select import prepare, select_fast
from ..ops.modules import snapshot
from .adjoint import with_gradient
from .failure import ConvergenceError
from .methods import iterate, summation_error
from .operator import ComplexKernel
from .options import Options
from .progress import Flags, Progress, checked_samples, per_sample, select
from .setting import default_tolerance, eager, iterating
from .solution import Problem, Solution


@eager
def solve(
    kernel: Kernel,
    f: Tensor,
    domain: Domain,
    *,
    causal: bool | str = False,
    method: str = "auto",
    initial: Tensor | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    throw: bool = True,
    radius: float | None = None,
    damping: float = 1.0,
    skip_self: bool = False,
) -> Solution:
    """Solves u = f + `fh.kernel_integral(kernel, u, domain)` for each sample of f.

    Gradients reach f, the kernel's parameters and the domain through one adjoint solve. If the
    kernel is linear, it and f may be complex.

    Args:
        causal, radius, skip_self: as in `fh.kernel_integral`.
        method: auto; direct or gmres for linear kernels; picard, anderson or newton for any;
            marching for causal ones.
        initial: the start, in place of f, or a batch of one. It selects among several solutions.
        tol: bounds the weighted L2 residual over the larger of |f| and |u|. The default is 1e-12 in
            float64, and else 1e-5.
        max_steps: per sample; by default, each method has its own limit.
        throw: raise `fh.ConvergenceError` if a sample fails. Otherwise see `Solution.converged`;
            such a sample adds nothing to the gradients.
        damping: the share of the residual in a Picard or Anderson step.

    >>> kernel, grid = fh.kernels.Linear(lambda x, y: -x * y), fh.Grid(3, rule="simpson")
    >>> fh.solve(kernel, grid.points.T[None].float(), grid).value
    tensor([[[0.0000, 0.3750, 0.7500]]])
    """
    options = Options.checked(kernel, causal, method, tol, max_steps, radius, damping, skip_self)
    check_function(real_part(f), domain, "f")
    if not (f.is_complex() or (isinstance(initial, Tensor) and initial.is_complex())):
        try:
            return _solve(kernel, f, domain, initial, options, throw=throw)
        except ComplexKernel:
            if not kernel._is_linear:
                raise
    if not kernel._is_linear:
        raise TypeError(
            f"f or initial is complex, but this {type(kernel).__name__} is not linear in u. Make "
            "their real and imaginary parts channels of a real equation."
        )
    start = split_parts(widened(initial)) if isinstance(initial, Tensor) else initial
    return _solve(
        OnParts(kernel),
        split_parts(widened(f)),
        domain,
        start,
        options,
        throw=throw,
        is_complex=True,
    )


def _solve(
    kernel: Kernel,
    f: Tensor,
    domain: Domain,
    initial: Tensor | None,
    options: Options,
    *,
    throw: bool,
    is_complex: bool = False,
) -> Solution:
    """f and `initial` are real. With `is_complex`, they are the parts of complex functions."""
    known = widened(domain._masked(f)).flatten(2)
    start = None if initial is None else _checked_start(initial, f, domain)
    usable = checked_samples("f", known, throw) & (
        start is None or checked_samples("initial", start, throw)
    )
    known = known if usable.all() else known.where(per_sample(usable, known), 0)
    tol = options.tol or default_tolerance(known.dtype)
    kernel = snapshot(kernel)

    def result(u: Tensor, residual: Any, solved: Flags, steps: Any, failure: Any) -> Solution:
        functions = (known.clone().view(f.shape), u.view(f.shape))
        problem = Problem(kernel, domain, options.reach, tol, throw, *functions, is_complex)
        value = u.clone()
        if failure is not None:  # u holds stand-ins
            missing = per_sample(np.where(np.isnan(residual), np.nan, 0), u)
            value = progress.value + missing + (u - u.detach())
        value = value.to(f.dtype).reshape(f.shape)
        return Solution(
            joined_parts(value) if is_complex else value,
            torch.tensor(residual, dtype=u.dtype, device=f.device),
            torch.tensor(solved, device=f.device),
            torch.tensor(steps, device=f.device),
            failure,
            problem,
        )

    if f.numel() == 0:
        return result(known, np.zeros(len(f)), usable, np.zeros(len(f), np.int64), None)
    with iterating(f):
        fixed = known.detach().clone(memory_format=torch.contiguous_format)
        start = fixed if start is None else select(usable, start, fixed).contiguous().clone()
        plan = prepare(snapshot(kernel, Tensor.detach), domain, domain, fixed, options.reach)
        plan = plan.on(plan.geometry.detached())
        roots = domain._measure(fixed).flatten(2).sqrt()
        progress, inverse = iterate(
            plan, fixed, roots, start, tol, usable, options, initial is not None
        )
        u = _with_stand_ins(progress, plan)

    if torch.is_grad_enabled():
        with full_precision(f.device):
            if known.requires_grad or _may_have_graph(kernel, domain, plan, u):
                reach = options.reach._replace(neighbors=plan.geometry.neighbors)
                tracked = prepare(kernel, domain, domain, u, reach)
                tracked = select_fast(tracked, u, Tolerance(summation_error(tol)))
                u = with_gradient(progress, u, known + tracked(u), inverse, throw)
    failure = progress.failure("solve")
    solution = result(u, progress.residual, progress.solved, progress.steps, failure)
    if failure is not None and throw:
        raise ConvergenceError(f"{failure} With throw=False, the other samples are kept.", solution)
    return solution


def _checked_start(initial: Tensor, f: Tensor, domain: Domain) -> Tensor:
    if isinstance(initial, Tensor) and initial.shape == (1, *f.shape[1:]):
        initial = initial.expand(f.shape)
    check_function(initial, domain, "initial")
    own, other = [(t.shape, widened_dtype(t.dtype), t.device) for t in (initial, f)]
    if own != other:
        raise ValueError(
            f"initial is {tuple(initial.shape)} of {initial.dtype} on {initial.device}, but f is "
            f"{tuple(f.shape)} of {f.dtype} on {f.device}. Make them alike."
        )
    return widened(domain._masked(initial.detach())).flatten(2)


def _may_have_graph(kernel: Kernel, domain: Domain, detached: Plan, u: Tensor) -> bool:
    """False only if K(u) needs no gradient. It is far cheaper than K(u)."""
    description, profile = detached.description, detached.description.profile
    is_native = description.layer is not None or (profile is not None and profile.name is not None)
    if not is_native or description.is_singular:
        return True
    own: list[Any] = [*kernel.parameters(), *kernel.buffers(), profile and profile.lengthscale]
    own += domain._leaves()
    if any(getattr(t, "requires_grad", False) for t in own):
        return True
    # A user's g may close over any tensor.
    return not recognized(description.g) and detached.pointwise(u).requires_grad


def _with_stand_ins(progress: Progress, plan: Plan) -> Tensor:
    """A failed sample's gradient is 0, but 0 times its NaN would reach the shared parameters."""
    solved, u = progress.solved, progress.value.contiguous()
    if solved.all():
        return u
    filled = plan.geometry.sources.holding(u).u
    assert filled is not None
    return select(solved, u, filled[int(solved.argmax())].T.expand_as(u)).contiguous()

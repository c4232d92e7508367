"""`solve`: from its arguments to a `Solution` with gradients."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._common.checks import real_part, widened, widened_dtype
from ..domains import Domain
from ..domains.domain import check_function
from ..kernels.kernel import Kernel
from ..kernels.on_parts import OnParts, joined_parts, split_parts
from ..ops.dispatch.precision import full_precision
from ..ops.dispatch.torch_state import is_transformed
from ..ops.frozen import Copies, frozen, frozen_domain
from ..ops.integral.binding import Binding, Owner
from ..ops.integral.constancy import state_of
from ..ops.integral.geometry import Tolerance
from ..ops.integral.neighbors import Neighbors
from ..ops.integral.plans.base import Plan
from ..ops.integral.searching import Periodic
from ..ops.modules import doubled, snapshot
from ..ops.pointwise.activation import recognized
from .adjoint import with_gradient
from .failure import ConvergenceError, Status
from .implicit import Equation, solved_under_transforms, with_higher_orders
from .methods import iterate, settled, summation_error
from .nystrom import Problem
from .operator import ComplexKernel, Map
from .options import Options
from .preconditioner import least_residual
from .progress import Counts, Flags, Numbers, Progress, checked_samples, per_sample, select
from .refinement import conclude, is_spoiled, refinement
from .setting import default_tolerance, iterating, uncompiled
from .small import solve_small
from .solution import Solution

_FEW = 400  # points, whose sums round little


@uncompiled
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
    neighbors: Neighbors | None = None,
    periodic: Periodic = False,
    singular: bool = False,
) -> Solution:
    """Solves u = f + `fh.kernel_integral(kernel, u, domain)` for each sample of f.

    Derivatives of any order reach f, the kernel's parameters and the domain, each through one more
    solve. Forward mode and `vmap` work too. If the kernel is linear, it and f may be complex.

    Args:
        causal, radius, skip_self, neighbors, periodic, singular: as in `fh.kernel_integral`.
        method: auto; direct or gmres for linear kernels; picard, anderson or newton for any;
            marching for causal ones.
        initial: the start, in place of f, or a batch of one. It selects among several solutions.
        tol: bounds the weighted L2 residual over the larger of |f| and |u|. The default is 1e-12 in
            float64, and else 1e-5. An ill-conditioned equation is solved more finely.
        max_steps: per sample; by default, each method has its own limit.
        throw: raise `fh.ConvergenceError` if a sample fails. Otherwise see `Solution.converged`;
            such a sample adds nothing to the gradients.
        damping: the share of the residual in a Picard or Anderson step.

    >>> kernel, grid = fh.kernels.Linear(lambda x, y: -x * y), fh.Grid(3, rule="simpson")
    >>> fh.solve(kernel, grid.points.T[None].float(), grid).value
    tensor([[[0.0000, 0.3750, 0.7500]]])
    """
    options = Options.checked(
        kernel,
        causal,
        method,
        tol,
        max_steps,
        radius,
        damping,
        skip_self,
        neighbors,
        periodic,
        singular,
    )
    return solve_for(kernel, f, domain, options, initial=initial, throw=throw)


def solve_for(
    kernel: Kernel,
    f: Tensor,
    domain: Domain,
    options: Options,
    owner: object = None,
    *,
    initial: Tensor | None = None,
    throw: bool = True,
) -> Solution:
    """`owner` keeps the search for a radius, as in `Binding`."""
    check_function(real_part(f), domain, "f")
    owner = None if options.radius is None else owner or Owner()
    binding = Binding(domain, domain, options.reach, owner)
    if not (f.is_complex() or (isinstance(initial, Tensor) and initial.is_complex())):
        try:
            return _solve(kernel, f, binding, initial, options, throw=throw)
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
        binding,
        start,
        options,
        throw=throw,
        is_complex=True,
    )


def _solve(
    kernel: Kernel,
    f: Tensor,
    binding: Binding,
    initial: Tensor | None,
    options: Options,
    *,
    throw: bool,
    is_complex: bool = False,
) -> Solution:
    """f and `initial` are real. With `is_complex`, they are the parts of complex functions."""
    domain = binding.domain
    known = widened(domain._masked(f)).flatten(2)
    tol = options.tol or default_tolerance(known.dtype)
    start = None if initial is None else _checked_start(initial, f, domain)
    copies, failures = Copies(), list[str | None]()

    def solver(
        kernel: Kernel, domain: Domain, f: Tensor, start: Tensor | None
    ) -> tuple[Tensor, ...]:
        own = _outcome(
            kernel, f, Binding(domain, domain, options.reach), start, options, throw=throw
        )
        failures.append(own.failure)
        return own.u, *own.results(), own.value

    if is_transformed():
        kernel, copy = frozen(kernel, copies), frozen_domain(domain, copies)
        equation = Equation(kernel, copy, copies.made, options.reach, tol, known.dtype, solver)
        u, solved, residual, steps, value = solved_under_transforms(equation, known, start)
        value, failure = value + (u - u.detach()), next(filter(None, failures), None)
        kernel, known = kernel if u.dtype == known.dtype else doubled(kernel), known.to(u.dtype)
    else:
        found = _outcome(kernel, known, binding, start, options, throw=throw)
        kernel, copy = frozen(found.kernel, copies), frozen_domain(domain, copies)
        known, u, value, tol, failure = found.f, found.u, found.value, found.tol, found.failure
        solved, residual, steps = found.results()
        if u.requires_grad:
            equation = Equation(kernel, copy, copies.made, options.reach, tol, u.dtype)
            u = with_higher_orders(equation, u, known, solved)
            value = u if failure is None else value + (u - u.detach())

    functions = (known.view(f.shape).clone(), u.view(f.shape))
    problem = Problem(kernel, domain, copy, options.reach, tol, *functions, throw, is_complex)
    value = value.reshape(f.shape).to(f.dtype, copy=True)  # no view, which FSDP2 could lose
    value = joined_parts(value) if is_complex else value
    solution = Solution(
        value, residual.to(widened_dtype(f.dtype)), solved, steps, failure, problem.at
    )
    if failure is not None and throw:
        raise ConvergenceError(f"{failure} With throw=False, the other samples are kept.", solution)
    return solution


class _Outcome(NamedTuple):
    kernel: Kernel  # and f, in the precision of the last solve
    f: Tensor
    u: Tensor  # with stand-ins for the failed samples
    value: Tensor  # as the caller sees them. It may lack the gradient.
    tol: float
    residual: Numbers
    solved: Flags
    steps: Counts
    failure: str | None

    def results(self) -> list[Tensor]:
        own = (self.solved, self.residual, self.steps)
        return [torch.from_numpy(t).to(self.f.device) for t in own]


def _outcome(
    kernel: Kernel,
    f: Tensor,
    binding: Binding,
    start: Tensor | None,
    options: Options,
    *,
    throw: bool,
) -> _Outcome:
    tol = options.tol or default_tolerance(f.dtype)
    if start is not None or (small := solve_small(kernel, f, binding, options, tol)) is None:
        return _iterated(kernel, f, binding, start, options, throw=throw)
    (u, residual), ones = small, np.ones(len(f), np.int64)
    return _Outcome(kernel, f, u, u, tol, residual, ones == 1, ones, None)


def _iterated(
    kernel: Kernel,
    f: Tensor,
    binding: Binding,
    start: Tensor | None,
    options: Options,
    *,
    throw: bool,
) -> _Outcome:
    usable = checked_samples("f", f, throw) & (
        start is None or checked_samples("initial", start, throw)
    )
    f = f if usable.all() else f.where(per_sample(usable, f), 0)
    kernel = snapshot(kernel)
    if f.numel() == 0:
        zeros, tol = np.zeros(len(f)), default_tolerance(f.dtype)
        return _Outcome(kernel, f, f, f, tol, zeros, usable, zeros.astype(np.int64), None)

    with iterating(f):
        plan, progress, inverse, tol = _refined(kernel, f, binding, start, usable, options)
        u = _with_stand_ins(progress, plan)
    if u.dtype != f.dtype:
        kernel, f = doubled(kernel), f.to(u.dtype)
    if torch.is_grad_enabled():
        with full_precision(f.device):
            if f.requires_grad or _may_have_graph(kernel, binding.domain, plan, u):
                tracked = binding.plan(kernel, u, Tolerance(summation_error(tol)))
                u = with_gradient(progress, u, f + tracked(u), inverse, throw, tol)
    value, failure = u, progress.failure("solve")
    if failure is not None:
        missing = per_sample(np.where(np.isnan(progress.residual), np.nan, 0), u)
        value = progress.value + missing
    results = (progress.residual.copy(), progress.solved, progress.steps.copy())
    return _Outcome(kernel, f, u, value, tol, *results, failure)


class _Found(NamedTuple):
    plan: Plan
    progress: Progress
    inverse: Map | None
    tol: float  # at which the last solve aimed


def _refined(
    kernel: Kernel,
    f: Tensor,
    binding: Binding,
    initial: Tensor | None,
    usable: Flags,
    options: Options,
) -> _Found:
    """Solves, and again more finely if a small residual has not made the error small."""
    f = f.detach().clone(memory_format=torch.contiguous_format)
    start = f if initial is None else select(usable, initial, f).contiguous().clone()
    kernel, tol = snapshot(kernel, Tensor.detach), options.tol or default_tolerance(f.dtype)

    def prepared(kernel: Kernel, like: Tensor) -> tuple[Plan, Tensor, Tensor]:
        plan, roots = binding.plan(kernel, like), binding.domain._measure(like).flatten(2).sqrt()
        return plan.on(plan.geometry.detached()), like, roots

    plan, _, roots = prepared(kernel, f)
    options = settled(options, plan, f)
    if options.tol is None and f.dtype == torch.float64 and f.shape[2] > _FEW:
        tol = max(tol, least_residual(plan))
    first, inverse = iterate(plan, f, roots, start, tol, usable, options, initial is not None)
    if options.method == "marching" or (finer := refinement(first)) is None:
        return _Found(plan, first, inverse, tol)

    start = select(first.solved, first.value, start).to(finer.dtype)
    try:
        if finer.dtype != f.dtype:
            plan, f, roots = prepared(doubled(kernel), f.to(finer.dtype))
        is_near = initial is not None or bool(first.solved.any())
        progress, own = iterate(plan, f, roots, start, finer.tol, usable, options, is_near)
    except RuntimeError:  # the kernel takes no float64, or that does not fit
        first.status[is_spoiled(first)] = Status.ILL_CONDITIONED
        return _Found(prepared(kernel, first.f)[0], first, inverse, tol)
    progress.steps += first.steps
    conclude(progress, tol, first.eps)
    return _Found(plan, progress, own, finer.tol)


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
        return state_of(kernel) is None or any(t.requires_grad for t in domain._leaves())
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

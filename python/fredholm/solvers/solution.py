"""The result of `solve`, and its values at new points."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._common.checks import real_part, widened_dtype
from ..domains import Domain
from ..domains.domain import check_function, check_query
from ..kernels.kernel import Kernel
from ..kernels.on_parts import joined_parts, split_parts
from ..ops.dispatch import paths
from ..ops.dispatch.precision import full_precision
from ..ops.integral.binding import Binding, Owner
from ..ops.integral.geometry import Reach, Tolerance
from ..ops.integral.plans.base import checked_rows
from ..ops.modules import snapshot
from ..ops.resampling import resample
from .adjoint import with_gradient
from .failure import ConvergenceError
from .methods import summation_error
from .operator import Operator
from .progress import Progress, checked_samples, norms, per_sample
from .setting import eager, iterating
from .strategy import solve_nonlinear


class Problem(NamedTuple):
    """What `Solution.at` needs. u and f are finite, in the precision of the solve."""

    kernel: Kernel
    given: Domain  # which may have moved since
    copy: Domain
    reach: Reach
    tol: float
    f: Tensor
    u: Tensor
    throw: bool
    is_complex: bool  # if so, f and u are split into their parts

    @property
    def domain(self) -> Domain:
        """The given one has its stencils already."""
        is_same = all(map(torch.equal, self.given._leaves(), self.copy._leaves()))
        return self.given if is_same else self.copy

    def check_unchanged(self, solved: Tensor) -> None:
        """A function may read what no copy holds, such as an attribute of an object."""
        description, domain = self.kernel._describe(), self.domain
        f, u = self.f.detach().flatten(2), self.u.detach().flatten(2)
        if f.numel() == 0 or (description.is_number_of_gap and description.g is None):
            return
        with iterating(u), paths.unrecorded():
            rows = checked_rows(u.shape[2])
            plan = Binding(domain, domain, self.reach).plan(self.kernel, u)
            image = plan.restricted(rows, slice(None))(u, u[..., rows])
            roots = domain._measure(u).flatten(2).sqrt().double()
            miss = norms(((f - u)[..., rows] + image) * roots[..., rows])
            scale = np.maximum(norms(f * roots), norms(u * roots))
        limit = 4 * self.tol + 1e3 * torch.finfo(u.dtype).eps
        if ((miss > limit * scale) & solved.cpu().numpy()).any():
            raise RuntimeError(
                "the kernel gives other values than it did in solve, so something that it reads "
                "has changed. Call Solution.at before the change, or solve again."
            )


@dataclass(frozen=True, eq=False)
class Solution:
    """What `fh.solve` found.

    Attributes:
        value: u, shaped like f. A failed sample holds its best iterate, or NaN if it has none.
        residual: |f + K(u) - u| over the larger of |f| and |u|, in weighted L2, (batch,).
        converged, steps: (batch,).
        failure: the likely cause and the remedy, or None if every sample converged.
    """

    value: Tensor
    residual: Tensor
    converged: Tensor
    steps: Tensor
    failure: str | None
    _problem: Problem = field(repr=False)

    @eager
    def at(self, query: Domain, f: Tensor | None = None) -> Tensor:
        """u on other points, by Nyström's formula f(x) + K(u)(x). It is differentiable.

        If the kernel reads u(x), that is an equation at each x, which is solved to the same
        tolerance. A failed sample gives NaN. The kernel and the points are those of the solve.

        Args:
            f: its values on the query. Without them f is resampled, which adds that error.

        >>> kernel, grid = fh.kernels.Linear(lambda x, y: -x * y), fh.Grid(2, rule="gauss")
        >>> fh.solve(kernel, grid.points.T[None].float(), grid).at(fh.Grid(2, rule="midpoint"))
        tensor([[[0.1875, 0.5625]]])
        """
        problem, value = self._problem, self.value
        like = real_part(value)
        domain = problem.domain
        check_query(like, domain, query)
        if problem.reach.neighbors is not None:
            raise ValueError(
                "the equation was solved over given neighbors, which say nothing of other points. "
                "Solve it with radius, or use fh.resample on its value."
            )
        problem.check_unchanged(self.converged)
        if f is None:
            f = resample(problem.f, domain, query)
        else:
            check_function(real_part(f), query, "f")
            f = f.to(value.dtype) if problem.is_complex and f.dtype == like.dtype else f
            own, other = [(t.shape[:2], widened_dtype(t.dtype), t.device) for t in (f, value)]
            if own != other:
                raise ValueError(
                    f"f is {tuple(f.shape)} of {f.dtype} on {f.device}, but the solution is "
                    f"{tuple(value.shape)} of {value.dtype} on {value.device}. They may differ "
                    "only in their points."
                )
            f = split_parts(f) if problem.is_complex else f
        known, u = query._masked(f).to(problem.u.dtype).flatten(2), problem.u.flatten(2)
        valid = per_sample(checked_samples("f", known, problem.throw), u) & self.converged.view(
            -1, 1, 1
        )
        with full_precision(u.device):
            binding = Binding(domain, query, problem.reach, Owner())
            plan = binding.plan(problem.kernel, u, Tolerance(summation_error(problem.tol)))
            if not plan.description.reads_queries or known.numel() == 0:
                out = known + plan(u, known)
            else:
                progress = self._solve_at(binding, known)
                image = known + plan(u, progress.value)
                out = with_gradient(
                    progress, progress.value, image, None, problem.throw, problem.tol
                )
                valid = per_sample(progress.solved, out)
        out = out.where(valid, torch.nan).contiguous().view(f.shape).to(like.dtype, copy=True)
        return joined_parts(out) if problem.is_complex else out

    def _solve_at(self, binding: Binding, known: Tensor) -> Progress:
        problem, query, usable = self._problem, binding.query, self.converged.cpu().numpy()
        with iterating(known):
            kernel, u = snapshot(problem.kernel, Tensor.detach), problem.u.detach()
            start = query._masked(resample(u, problem.domain, query)).flatten(2)
            plan = binding.plan(kernel, u)
            plan = plan.on(plan.geometry.detached())
            present = (query._measure(u) != 0).flatten(2).to(u.dtype)
            operator = Operator(
                lambda v: plan(u.flatten(2), v), course=lambda: plan.course(u.flatten(2), start)
            )
            progress = Progress(operator, known.detach(), present, start, problem.tol, None, usable)
            solve_nonlinear(progress, damping=1.0, is_near=True, thorough=True)
        message = progress.failure("Solution.at", np.logical_and(usable, ~progress.solved))
        if message is not None and problem.throw:
            raise ConvergenceError(message)
        return progress

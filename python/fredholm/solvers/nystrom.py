"""A solution's values at new points."""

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
from ..ops.dispatch.torch_state import is_transformed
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
from .solution import Solution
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
        is_same = not is_transformed() and all(
            map(torch.equal, self.given._leaves(), self.copy._leaves())
        )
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

    def at(self, solution: Solution, query: Domain, f: Tensor | None) -> Tensor:
        value, converged = solution.value, solution.converged
        like, domain = real_part(value), self.domain
        check_query(like, domain, query)
        if self.reach.neighbors is not None:
            raise ValueError(
                "the equation was solved over given neighbors, which say nothing of other points. "
                "Solve it with radius, or use fh.resample on its value."
            )
        if not is_transformed():
            self.check_unchanged(converged)
        if f is None:
            f = resample(self.f, domain, query)
        else:
            check_function(real_part(f), query, "f")
            f = f.to(value.dtype) if self.is_complex and f.dtype == like.dtype else f
            own, other = [(t.shape[:2], widened_dtype(t.dtype), t.device) for t in (f, value)]
            if own != other:
                raise ValueError(
                    f"f is {tuple(f.shape)} of {f.dtype} on {f.device}, but the solution is "
                    f"{tuple(value.shape)} of {value.dtype} on {value.device}. They may differ "
                    "only in their points."
                )
            f = split_parts(f) if self.is_complex else f
        known, u = query._masked(f).to(self.u.dtype).flatten(2), self.u.flatten(2)
        valid = converged.view(-1, 1, 1)
        if not is_transformed():
            valid = valid & per_sample(checked_samples("f", known, self.throw), u)
        with full_precision(u.device):
            binding = Binding(domain, query, self.reach, Owner())
            plan = binding.plan(self.kernel, u, Tolerance(summation_error(self.tol)))
            if not plan.description.reads_queries or known.numel() == 0:
                out = known + plan(u, known)
            else:
                progress = self._solve_at(binding, known, converged)
                image = known + plan(u, progress.value)
                out = with_gradient(progress, progress.value, image, None, self.throw, self.tol)
                valid = per_sample(progress.solved, out)
        out = out.where(valid, torch.nan).contiguous().view(f.shape).to(like.dtype, copy=True)
        return joined_parts(out) if self.is_complex else out

    @eager
    def _solve_at(self, binding: Binding, known: Tensor, converged: Tensor) -> Progress:
        query, usable = binding.query, converged.cpu().numpy()
        with iterating(known):
            kernel, u = snapshot(self.kernel, Tensor.detach), self.u.detach()
            start = query._masked(resample(u, self.domain, query)).flatten(2)
            plan = binding.plan(kernel, u)
            plan = plan.on(plan.geometry.detached())
            present = (query._measure(u) != 0).flatten(2).to(u.dtype)
            operator = Operator(
                lambda v: plan(u.flatten(2), v), course=lambda: plan.course(u.flatten(2), start)
            )
            progress = Progress(operator, known.detach(), present, start, self.tol, None, usable)
            solve_nonlinear(progress, damping=1.0, is_near=True, thorough=True)
        message = progress.failure("Solution.at", np.logical_and(usable, ~progress.solved))
        if message is not None and self.throw:
            raise ConvergenceError(message)
        return progress

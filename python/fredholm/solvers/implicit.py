"""Derivatives of any order and in any mode, for a z with z = right + G(z).

Each derivative of such a z solves a linear equation of the same form, with K' or its transpose at
the solution. So one autograd function serves all orders. It needs all that the kernel reads as its
inputs: `frozen` finds those tensors, and builds the kernel again around others.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .. import _torch_private as private
from .._common.constants import isolated
from ..domains import Domain
from ..kernels.kernel import Kernel
from ..ops.dispatch.precision import full_precision
from ..ops.frozen import frozen, frozen_domain
from ..ops.graphs import leaves_beside
from ..ops.integral.binding import Binding
from ..ops.integral.geometry import Reach, Tolerance
from ..ops.integral.matrices import jacobian
from ..ops.integral.plans.base import Plan
from ..ops.modules import doubled
from .adjoint import check_not_vectorized, solve_derivative
from .direct import Factors
from .methods import summation_error
from .operator import Operator
from .preconditioner import preconditioner
from .setting import iterating

# From a kernel, a domain, f and the start, to u and then results without a gradient. The first of
# those tells the solved samples.
Solver = Callable[[Kernel, Domain, Tensor, Tensor | None], tuple[Tensor, ...]]

_MOST_FACTORED = 1 << 22  # numbers in the matrices of a batch


@dataclass(frozen=True)  # no tuple, which torch.func would take apart
class Equation:
    kernel: Kernel
    domain: Domain
    tensors: Sequence[Tensor]  # all that those two hold
    reach: Reach
    tol: float
    dtype: torch.dtype  # of f. u may be more precise.
    solver: Solver | None = None
    kind: Literal["primal", "forward", "transposed"] = "primal"
    directions: int = 1  # how many right sides each sample has, as the outer part of the batch

    def around(self, tensors: Sequence[Tensor]) -> tuple[Kernel, Domain]:
        table = {id(own): other for own, other in zip(self.tensors, tensors, strict=True)}

        def convert(t: Tensor) -> Tensor:
            return table.get(id(t), t)

        return frozen(self.kernel, convert), frozen_domain(self.domain, convert)

    def plan(self, u: Tensor, tensors: Sequence[Tensor]) -> Plan:
        kernel, domain = self.around(tensors)
        kernel = kernel if u.dtype == self.dtype else doubled(kernel)
        tolerance = Tolerance(summation_error(self.tol))
        return Binding(domain, domain, self.reach).plan(kernel, u, tolerance)

    def image(self, z: Tensor, u: Tensor, *tensors: Tensor) -> Tensor:
        """G(z)"""
        with full_precision(z.device):
            if self.kind == "primal":
                return self.plan(z, tensors)(z)
            return self.products(self.plan(u, tensors), u)(z)

    def products(self, plan: Plan, u: Tensor) -> Callable[[Tensor], Tensor]:
        """With K'(u), or with its transpose."""
        one = _pull(plan, u) if self.kind == "transposed" else _pull(_pull(plan, u), u)
        if self.directions == 1:
            return one
        return lambda z: torch.vmap(one)(z.unflatten(0, (self.directions, -1))).flatten(0, 1)

    def solved(self, right: Tensor, u: Tensor, is_solved: Tensor, *tensors: Tensor) -> Tensor:
        """For the linear kinds."""
        if right.numel() == 0:
            return right.clone()
        with iterating(right, has_hooks=False):
            plan, is_transposed = self.plan(u, tensors), self.kind == "transposed"
            inverse = None
            if u[0].numel() * u.numel() <= _MOST_FACTORED:
                solve = functools.partial(
                    Factors(jacobian(plan, u)).solve, transposed=is_transposed
                )
                inverse = functools.partial(self._by_sample, solve)
            helper = None if inverse else preconditioner(plan)
            present = plan.geometry.sources.weights.mT != 0
            return solve_derivative(
                Operator(self.products(plan, u), is_linear=True),
                right,
                present.repeat(self.directions if len(present) > 1 else 1, 1, 1),
                np.tile(is_solved.cpu().numpy(), self.directions),
                self.tol,
                inverse=inverse,
                preconditioner=helper and (helper.transposed if is_transposed else helper),
                throw=True,
            )

    def _by_sample(self, solve: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
        own = z.unflatten(0, (self.directions, -1)).transpose(0, 1)
        return solve(own.flatten(0, 1)).view(own.shape).transpose(0, 1).flatten(0, 1)


def _pull(function: Callable[[Tensor], Tensor], at: Tensor) -> Callable[[Tensor], Tensor]:
    pull = torch.func.vjp(function, at)[1]
    return lambda v: pull(v)[0]


class _Implicit(torch.autograd.Function):
    """`other` is the start for the primal kind, and else u. `stray` depends on whatever the kernel
    reads beside the tensors. `known` is z with a cheaper first derivative, if it has been found.
    """

    @staticmethod
    def forward(
        equation: Equation,
        known: Tensor | None,
        stray: Tensor | None,
        is_solved: Any,
        right: Tensor,
        other: Any,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        if known is not None:
            return (known.clone(),)
        tensors = tuple([t.detach() for t in tensors])
        if equation.kind != "primal":
            return (equation.solved(right.detach(), other.detach(), is_solved, *tensors),)
        assert equation.solver is not None
        given = (*equation.around(tensors), right.detach(), other)
        # In a thread of its own, since torch.func forbids the hooks that the solvers set.
        found = isolated(torch.no_grad()(equation.solver), *given, device=right.device)
        return tuple([t.clone() for t in found])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.equation, known, _, is_solved, right, other, *tensors = inputs
        ctx.is_known, ctx.dtype, ctx.results = known is not None, right.dtype, len(output) - 1
        saved = (output[1] if is_solved is None else is_solved, output[0], other, *tensors)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        if grad is None or (ctx.is_known and not torch.is_grad_enabled()):
            return (None, grad if ctx.is_known else None, *[None] * (len(needs) - 2))
        check_not_vectorized(grad)
        at = _Place(ctx.equation, *ctx.saved_tensors)
        if needs[2] or (ctx.is_known and at.has_strays()):
            raise _stray()
        p = at.solved(grad, "forward" if at.equation.kind == "transposed" else "transposed")
        moving = [k for k, need in enumerate(needs[5:]) if need and at.counts(k)]
        found = dict(zip(moving, at.pull(moving)(p) if moving else (), strict=True))
        own = p.to(ctx.dtype) if needs[4] else None
        return (None, None, None, None, own, *[found.get(k) for k in range(len(needs) - 5)])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        if tangents[2] is not None:
            raise _stray()
        # Outer levels of forward mode need that switched on, and this level's tangents gone.
        with private.set_forward_mode(mode=True) if private.HAS_FUSED_OPS else nullcontext():
            saved: list[Any] = [
                t if t is None else private.unpack_dual(t, 0)[0] for t in ctx.saved_tensors
            ]
            at = _Place(ctx.equation, *saved)
            right = torch.zeros_like(at.z) if tangents[4] is None else tangents[4].to(at.z.dtype)
            moving = [k for k, t in enumerate(tangents[5:]) if t is not None and at.counts(k)]
            if moving:
                push = torch.func.vjp(at.pull(moving), at.z.detach())[1]
                right = right + push(tuple([tangents[5 + k] for k in moving]))[0]
            kind = "transposed" if at.equation.kind == "transposed" else "forward"
            return (at.solved(right, kind), *[None] * ctx.results)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *args: Any) -> tuple[Any, Any]:
        equation, count = args[0], info.batch_size
        if axes[2] is not None:
            raise _stray()
        if [k for k, axis in enumerate(axes) if axis is not None] == [4]:
            right = args[4].movedim(axes[4], 0)
            if equation.kind != "primal" or (args[5] is None and _is_shared(args[6:], right)):
                equation = replace(equation, directions=equation.directions * count)
                out = _Implicit.apply(equation, *args[1:4], right.flatten(0, 1), *args[5:])
                return tuple([t.unflatten(0, right.shape[:2]) for t in out]), (0,) * len(out)
        each = [
            _Implicit.apply(
                *[t if a is None else t.select(a, k) for t, a in zip(args, axes, strict=True)]
            )
            for k in range(count)
        ]
        return tuple([torch.stack(own) for own in zip(*each, strict=True)]), (0,) * len(each[0])


def _is_shared(tensors: Sequence[Tensor], right: Tensor) -> bool:
    """False if any of them may hold something for each sample."""
    return right.shape[1] == 1 or not any(t.dim() > 0 and len(t) == right.shape[1] for t in tensors)


class _Place:
    """A solution, and the inputs from `other` on."""

    def __init__(self, equation: Equation, is_solved: Tensor, z: Tensor, *inputs: Any) -> None:
        self._is_primal, self._is_solved, self.z = equation.kind == "primal", is_solved, z
        self.equation = replace(equation, directions=1) if self._is_primal else equation
        self._inputs = [z if self._is_primal else inputs[0], *inputs[1:]]

    def counts(self, k: int) -> bool:
        """The start does not move a solution."""
        return k > 0 or not self._is_primal

    def solved(self, right: Tensor, kind: Any) -> Tensor:
        equation = replace(self.equation, kind=kind)
        return _Implicit.apply(equation, None, None, self._is_solved, right, *self._inputs)[0]

    def pull(self, moving: Sequence[int]) -> Callable[[Tensor], tuple[Tensor, ...]]:
        """The transpose of G's derivative in those inputs alone."""

        def image(*moved: Tensor) -> Tensor:
            own = dict(enumerate(self._inputs)) | dict(zip(moving, moved, strict=True))
            return self.equation.image(self.z, *own.values())

        return torch.func.vjp(image, *[self._inputs[k] for k in moving])[1]

    def has_strays(self) -> bool:
        plain = [t.detach() for t in self._inputs]
        return any(True for _ in leaves_beside(self.equation.image(plain[0], *plain), []))


def _stray() -> RuntimeError:
    return RuntimeError(
        "the kernel reads a tensor through an object, where solve's higher derivatives and "
        "torch.func cannot follow it. Make it a parameter of a module, or a variable that the "
        "kernel's function closes over."
    )


def with_higher_orders(equation: Equation, u: Tensor, f: Tensor, is_solved: Tensor) -> Tensor:
    """For a u that has its first derivative in reverse mode."""
    return _Implicit.apply(equation, u, None, is_solved, f, None, *equation.tensors)[0]


def solved_under_transforms(
    equation: Equation, f: Tensor, start: Tensor | None
) -> tuple[Tensor, ...]:
    """What the equation's solver gives."""
    description, stray = equation.kernel._describe(), None
    if f.numel() > 0 and (description.is_users or description.g is not None):
        # Its value does not matter, but only whether a transform sees it change.
        plan = equation.plan(u := _stand_in(f), [_stand_in(t) for t in equation.tensors])
        stray = plan.restricted(slice(-1, None), slice(None))(u, u[..., -1:])
    return _Implicit.apply(equation, None, stray, None, f, start, *equation.tensors)


def _stand_in(t: Tensor) -> Tensor:
    """Its values, or those of the first member of a vmap."""
    return _First.apply(t.detach())


class _First(torch.autograd.Function):
    @staticmethod
    def forward(t: Tensor) -> Tensor:
        return t.view_as(t)

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(_: Any, axes: tuple[int], t: Tensor) -> tuple[Tensor, None]:
        return _First.apply(t.select(axes[0], 0)), None

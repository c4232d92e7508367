"""Volterra equations, one block of nodes after another.

The past enters a block through one sum, so each pair is visited about once. A block that fails
shrinks, down to one node. So does one in which the solution grows tenfold, or its early part
would be lost in the tolerance.

Where the whole sum is an FFT, the blocks form runs, and earlier runs enter through one of those.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..ops.integral.causal import CausalOrder
from ..ops.integral.matrices import jacobian
from ..ops.integral.plans.base import Plan
from ..ops.integral.plans.fft import FFTPlan
from ..ops.pairs import Pairs
from .adjoint import solve_transposed
from .direct import by_columns
from .failure import Status
from .operator import KernelOperator, Map, Operator, transposed
from .progress import Progress, norms, select
from .strategy import solve_linear, solve_nonlinear

BLOCK = 256
_LEAST_PIVOT, _MOST_GROWTH = 0.1, 10  # beyond which a linear block takes the careful way
_RUN, _RUN_IN_TILES = 10, 1  # times the root of the nodes, where its pairs cost one FFT


def marching(progress: Progress, plan: Plan, damping: float, is_near: bool) -> Map:
    """A sample's steps are the most that a block took. Gives the transposed equation's solver."""
    start, _ = progress.begin(steps=1 << 30, patience=1)
    order = CausalOrder(plan.geometry.keys, plan.geometry.sources)
    whole, plan = plan, plan.restricted(order.indices, order.indices)
    n = start.shape[2]
    length = (
        (_RUN if plan.geometry.alpha is None else _RUN_IN_TILES) * math.isqrt(n)
        if isinstance(whole, FFTPlan)
        else n
    )

    def earlier_runs(u: Tensor, run: slice) -> Tensor:
        values = pad(plan.pointwise(u)[..., : run.start], (0, n - run.start))
        return order.sort(whole.after_g(order.unsort(values), u))[..., run]

    f, u, roots = (order.sort(t) for t in (progress.f, start, progress.roots * progress.peak))
    wanted = progress.active
    alive, steps = wanted.copy(), np.zeros_like(progress.steps)
    statuses = np.full(len(u), Status.ACTIVE)
    first, size, blocks, run, given = 0, BLOCK, [], order.block(0, length), f.clone()
    size_of_f, size_of_past, total = norms(f * roots), np.zeros(len(u)), norms(roots)
    substitutes = plan.description.is_linear
    while first < n:
        if first == run.stop:
            run = order.block(first, length)
            given[..., run] += earlier_runs(u, run)
        rows = order.block(first, min(size, run.stop - first))
        known, guess, past = given[..., rows], u[..., rows], u[..., :first]
        if first > 0 and not plan.description.reads_queries:
            if first > run.start:
                known = known + _history(plan, u, rows, run.start)(past[..., run.start :])
            guess = guess if is_near else known
        elif first > 0 and not is_near:
            guess = (known + (u - f)[..., first - 1 : first]).where(roots[..., rows] != 0, 0)
        if substitutes and (found := _substituted(plan.restricted(rows, rows), known)) is not None:
            u[..., rows], steps = select(alive, found, u[..., rows]), np.maximum(steps, alive)
            size_of_past = np.hypot(size_of_past, norms(u[..., rows] * roots[..., rows]))
            first, size = rows.stop, BLOCK
            blocks.append((run, rows))
            continue
        operator, substitutes = _operator(plan, u, rows), False
        block = Progress(
            operator, known, roots[..., rows], guess, progress.tol / 2, progress.max_steps, alive
        )
        if isinstance(operator, KernelOperator) and operator.is_linear:
            solve_linear(block, operator)
        else:
            solve_nonlinear(block, damping, is_near, thorough=False)
        # Where u passes through 0, only the whole equation's scale can be met.
        scale, share = np.maximum(size_of_f, size_of_past), norms(roots[..., rows]) / total
        error = block.error * norms(block.peak)
        block.tolerate(block.at_rounding | (error <= progress.tol * share * scale))

        failed = alive & ~block.solved
        grown = alive & (block.value.abs() > 10 * block.peak).flatten(1).any(1).cpu().numpy()
        if size > 1 and (failed | grown).any():
            size = max(1, min(size, rows.stop - first) // 4)
            continue
        statuses[failed] = block.status[failed]
        for sample in np.flatnonzero(failed).tolist():
            points = plan.geometry.queries.points
            progress.places[sample] = [
                float(f"{x:.6g}") for x in points[sample % len(points), first]
            ]
        steps, alive = np.maximum(steps, block.steps), alive & ~failed
        u[..., rows] = select(alive, block.value, u[..., rows])
        size_of_past = np.hypot(size_of_past, norms(u[..., rows] * roots[..., rows]))
        first, size = rows.stop, min(2 * size, BLOCK)
        blocks.append((run, rows))

    value = order.unsort(u)
    progress.error[wanted] = np.inf
    progress.record(value, progress.residual_of(value), steps)
    progress.stop(wanted, Status.STALLED)
    is_own = np.isin(statuses, [Status.OUT_OF_STEPS, Status.BAD_START]) & (steps < 100)
    failed = wanted & ~alive
    progress.status[failed] = np.where(is_own, statuses, Status.BLOCKED)[failed]
    tol = progress.tol
    march = _March(plan, u, roots != 0, blocks, earlier_runs)
    return lambda grad: order.unsort(march.backwards(order.sort(grad), tol))


def _substituted(part: Plan, known: Tensor) -> Tensor | None:
    """A linear block's solution, if its matrix is triangular and safely regular."""
    matrix = jacobian(part, known).neg()
    size, diagonal = matrix.shape[2], matrix.diagonal(0, 2, 3).add_(1)
    if size != known.shape[2] or bool(matrix.triu(1).any() | (diagonal.abs() < _LEAST_PIVOT).any()):
        return None
    solve = functools.partial(torch.linalg.solve_triangular, matrix, upper=False)
    out = by_columns(solve, matrix.shape, known)
    is_tame = out.abs().amax(2) <= _MOST_GROWTH * known.abs().amax(2)
    return out if bool((is_tame & out.isfinite().all(2)).all()) else None


def _operator(plan: Plan, u: Tensor, rows: slice) -> Operator:
    """K on a block, without the past unless the two cannot be separated."""
    if not plan.description.reads_queries:
        return KernelOperator(plan.restricted(rows, rows), u[..., rows])
    part = plan.restricted(rows, slice(rows.stop))
    return Operator(
        lambda own: part(torch.cat([u[..., : rows.start], own], 2), own),
        course=lambda: part.course(u[..., : rows.stop], u[..., rows]),
    )


def _history(plan: Plan, u: Tensor, rows: slice, start: int) -> Map:
    """K on a block, as a function of the past from `start` on."""
    own, present = u[..., rows], plan.geometry.sources.present
    if plan.description.reads_queries:
        part = plan.restricted(rows, slice(rows.stop))
        return lambda past: part(torch.cat([past, own], 2), own)
    part = plan.restricted(rows, slice(start, rows.start))
    if plan.geometry.dimension == 1 and (present is None or present.all()):
        return part.on(part.geometry._replace(keys=Pairs()))  # on a line, all these pairs count
    return part


class _March(NamedTuple):
    plan: Plan
    u: Tensor
    present: Tensor
    blocks: list[tuple[slice, slice]]  # each after its run
    earlier_runs: Callable[..., Tensor]

    def backwards(self, p: Tensor, tol: float) -> Tensor:
        plan, u, everyone = self.plan, self.u, np.ones(len(self.u), bool)
        for run, rows in reversed(self.blocks):
            own, known = _operator(plan, u, rows).transposed(u[..., rows]), p[..., rows].clone()
            found = solve_transposed(own, known, self.present[..., rows], known, tol / 2, everyone)
            p[..., rows], past = found.value, slice(run.start, rows.start)
            if rows.start > run.start:
                history = transposed(_history(plan, u, rows, run.start), u[..., past])
                p[..., past] += history(found.value)
            elif run.start > 0:
                p += transposed(functools.partial(self.earlier_runs, run=run), u)(p[..., run])
        return p

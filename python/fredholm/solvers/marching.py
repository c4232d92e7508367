"""Volterra equations, one block of nodes after another.

The past enters a block through one sum, so each pair is visited about once. A block that fails
shrinks, down to one node. So does one in which the solution grows tenfold, or its early part
would be lost in the tolerance.
"""

import numpy as np
import torch
from torch import Tensor

from ..ops.integral.causal import CausalOrder
from ..ops.integral.plans.base import Plan
from ..ops.pairs import Pairs
from .adjoint import solve_transposed
from .failure import Status
from .operator import KernelOperator, Map, Operator, transposed
from .progress import Progress, norms, select
from .strategy import solve_linear, solve_nonlinear

BLOCK = 256


def marching(progress: Progress, plan: Plan, damping: float, is_near: bool) -> Map:
    """A sample's steps are the most that a block took. Gives the transposed equation's solver."""
    start, _ = progress.begin(steps=1 << 30, patience=1)
    order = CausalOrder(plan.geometry.keys, plan.geometry.sources)
    plan = plan.restricted(order.indices, order.indices)
    f, u, roots = (order.sort(t) for t in (progress.f, start, progress.roots * progress.peak))
    wanted = progress.active
    alive, steps = wanted.copy(), np.zeros_like(progress.steps)
    statuses = np.full(len(u), Status.ACTIVE)
    first, size, blocks = 0, BLOCK, []
    while first < u.shape[2]:
        rows = order.block(first, size)
        operator, past = _operator(plan, u, rows), u[..., :first]
        known, guess = f[..., rows], u[..., rows]
        if first > 0 and not plan.description.reads_queries:
            known = known + _history(plan, u, rows)(past)
            guess = guess if is_near else known
        elif first > 0 and not is_near:
            guess = (known + (u - f)[..., first - 1 : first]).where(roots[..., rows] != 0, 0)
        block = Progress(
            operator, known, roots[..., rows], guess, progress.tol / 2, progress.max_steps, alive
        )
        if isinstance(operator, KernelOperator) and operator.is_linear:
            solve_linear(block, operator)
        else:
            solve_nonlinear(block, damping, is_near, thorough=False)
        # Where u passes through 0, only the whole equation's scale can be met.
        whole = np.maximum(norms(f * roots), norms(past * roots[..., :first]))
        share = norms(roots[..., rows]) / norms(roots)
        error = block.error * norms(block.peak)
        block.tolerate(block.at_rounding | (error <= progress.tol * share * whole))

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
        first, size = rows.stop, min(2 * size, BLOCK)
        blocks.append(rows)

    value = order.unsort(u)
    progress.error[wanted] = np.inf
    progress.record(value, progress.residual_of(value), steps)
    progress.stop(wanted, Status.STALLED)
    is_own = np.isin(statuses, [Status.OUT_OF_STEPS, Status.BAD_START]) & (steps < 100)
    failed = wanted & ~alive
    progress.status[failed] = np.where(is_own, statuses, Status.BLOCKED)[failed]
    tol = progress.tol
    return lambda grad: order.unsort(_backwards(plan, u, roots, blocks, order.sort(grad), tol))


def _operator(plan: Plan, u: Tensor, rows: slice) -> Operator:
    """K on a block, without the past unless the two cannot be separated."""
    if not plan.description.reads_queries:
        return KernelOperator(plan.restricted(rows, rows), u[..., rows])
    part = plan.restricted(rows, slice(rows.stop))
    return Operator(
        lambda own: part(torch.cat([u[..., : rows.start], own], 2), own),
        course=lambda: part.course(u[..., : rows.stop], u[..., rows]),
    )


def _history(plan: Plan, u: Tensor, rows: slice) -> Map:
    """K on a block, as a function of the past."""
    own, present = u[..., rows], plan.geometry.sources.present
    if plan.description.reads_queries:
        part = plan.restricted(rows, slice(rows.stop))
        return lambda past: part(torch.cat([past, own], 2), own)
    part = plan.restricted(rows, slice(rows.start))
    if plan.geometry.dimension == 1 and (present is None or present.all()):
        return part.on(part.geometry._replace(keys=Pairs()))  # on a line, all these pairs count
    return part


def _backwards(
    plan: Plan, u: Tensor, roots: Tensor, blocks: list[slice], p: Tensor, tol: float
) -> Tensor:
    everyone = np.ones(len(u), bool)
    for rows in reversed(blocks):
        own = _operator(plan, u, rows).transposed(u[..., rows])
        known = p[..., rows].clone()
        p[..., rows] = solve_transposed(
            own, known, roots[..., rows] != 0, known, tol / 2, everyone
        ).value
        if rows.start > 0:
            past = transposed(_history(plan, u, rows), u[..., : rows.start])
            p[..., : rows.start] += past(p[..., rows])
    return p

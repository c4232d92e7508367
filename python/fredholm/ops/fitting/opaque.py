"""Fits as one op, for compilers and transforms under which the points cannot be read.

The op rebuilds the `Points` from their values, and runs the eager code. Its derivative is the same
op with one more step, which pulls a vector back through the earlier ones. So all orders exist.
"""

import ast
import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..._common.checks import is_fixed, is_readable
from ..._common.constants import built, isolated, recall, remember
from ...domains import Domain, Points
from ...domains.domain import Sums
from ...domains.points import unchecked_points
from ..dispatch.autograd import Gradients, Needs, Tangents
from ..dispatch.registration import Shape, define
from ..dispatch.signature import Size, with_leaves
from ..dispatch.torch_state import is_eager
from . import entry


class _Fit(NamedTuple):
    payload: Tensor  # u, and then the vector of each step, all flat
    points: Tensor
    at: Tensor
    indices: Tensor  # the rest of the domain, and that of the query
    offsets: Tensor
    rows: Sequence[Size]
    settings: str
    steps: str  # digits, whose bits say in which of the first three each step differentiates


def differentiated(u: Tensor, domain: Points, sums: Sums) -> Tensor:
    if _can_run(domain):
        return entry.differentiated(u, domain, sums)
    out = _through_op(u, domain, unchecked_points([u.new_zeros(1, 1), u.new_ones(1)], None), sums)
    return out.view(*u.shape[:2], len(sums), u.shape[2])


def interpolated(u: Tensor, domain: Points, query: Domain, method: str) -> Tensor:
    if domain.shape[0] == 0:
        raise ValueError("domain has no points, so there is nothing to interpolate.")
    if _can_run(domain, query):
        return entry.interpolated(u, domain, query, method)
    if query._is_fixed:
        at = query._precise_points(u.device)[0]
        query = unchecked_points([at, torch.ones_like(at[:, 0])], None)
    return _through_op(u, domain, cast("Points", query), method).view(*u.shape[:2], *query.shape)


def _can_run(domain: Points, *others: Domain) -> bool:
    leaves = [own._leaves()[:2] for own in (domain, *others)]
    if not is_readable(
        *[getattr(own, "_cells", None) for own in (domain, *others)],
        *[t for own in leaves for t in own],
    ):
        return False
    return is_eager() or all(is_fixed(own[0]) for own in leaves if own)


def _through_op(u: Tensor, domain: Points, query: Points, task: Sums | str) -> Tensor:
    (points, indices), (at, offsets) = _taken_apart(domain), _taken_apart(query)
    settings = repr((task, *[t.dtype == torch.float64 for t in (u, domain.points, query.points)]))
    tensors = (u.double().flatten(), points, at, indices, offsets)
    return _fitted(*tensors, [u.shape[0], u.shape[1]], settings, "").to(u.dtype)


def _taken_apart(domain: Points) -> tuple[Tensor, Tensor]:
    """Each mesh's points, and one row of its presences and its cells."""
    meshes = domain._meshes()
    columns = [domain._present().expand(meshes, -1).long()]
    if domain._cells is not None:
        columns.append(domain._cells.to(domain.points.device).expand(meshes, -1).long())
    return domain.points.expand(meshes, -1, -1).double(), torch.cat(columns, 1)


def _sizes(a: _Fit) -> list[tuple[int, int]]:
    """Of the payload and of the output, before each step and after the last."""
    task, count = ast.literal_eval(a.settings)[0], a.points.shape[1]
    each = a.at.shape[1] if isinstance(task, str) else len(task) * count
    sizes = [(math.prod(a.rows) * count, math.prod(a.rows) * each)]
    for step in a.steps:
        parts = (sizes[-1][0], a.points.numel(), a.at.numel())
        sizes.append((sum(sizes[-1]), sum(_chosen(parts, step))))
    return sizes


def _chosen(parts: Sequence[Any], step: str) -> list[Any]:
    return [part for bit, part in enumerate(parts) if int(step) >> bit & 1]


def _shape(a: _Fit) -> Shape:
    return (_sizes(a)[-1][1],)


def _evaluated(a: _Fit) -> Tensor:
    payload, points, at, indices, offsets, rows, settings, steps = a
    if steps:
        size = _sizes(a)[-2][0]
        inputs = [payload[:size], points, at]
        for k in _chosen(range(3), steps[-1]):
            inputs[k] = inputs[k].view_as(inputs[k]).requires_grad_()
        out = _evaluated(
            a._replace(payload=inputs[0], points=inputs[1], at=inputs[2], steps=steps[:-1])
        )
        wanted, grads = _chosen(inputs, steps[-1]), payload[size:]
        out = out + 0 * wanted[0].flatten()[0].nan_to_num(0, 0, 0)  # it may depend on none of them
        pulled = torch.autograd.grad(out, wanted, grads, create_graph=True, materialize_grads=True)
        return torch.cat([t.flatten() for t in pulled])
    task, *are_double = ast.literal_eval(settings)
    u, points, at = (
        t if own else t.float() for t, own in zip((payload, points, at), are_double, strict=True)
    )
    u, domain = u.view(*rows, points.shape[1]), _rebuilt(points, indices)
    if not isinstance(task, str):
        return entry.differentiated(u, domain, task).double().flatten()
    query = _rebuilt(at, offsets)
    return entry.interpolated(u, domain, query, task).double().flatten()


def _rebuilt(points: Tensor, indices: Tensor) -> Points:
    """The same `Points` for the same values, so that their stencils are kept."""

    def build(points: Tensor) -> Points:
        count = points.shape[1]
        cells = indices[:, count:].double() if indices.shape[1] > count else None
        return unchecked_points([points, indices[:, :count].to(points.dtype)], cells)

    if points.requires_grad:
        return build(points)
    digests = [hashlib.sha1(t.cpu().numpy().tobytes()).digest() for t in (points, indices)]
    if (
        found := recall(key := (_rebuilt, points.shape, points.dtype, points.device, *digests))
    ) is None:
        found = remember(key, built(build, points.clone(), device=points.device), points.device)
    return found


def _computed(a: _Fit) -> Tensor:
    """In a thread of its own, where autograd works again."""

    def run() -> Tensor:
        own = with_leaves(a, lambda _, t: t.detach().clone() if isinstance(t, Tensor) else t)
        return _evaluated(own).detach()

    return isolated(run, device=a.payload.device).clone()


def _step(needs: Sequence[bool]) -> str:
    return str(sum([1 << bit for bit in range(3) if needs[bit]]))


def _vjp(a: _Fit, needs: Needs, grad: Tensor) -> Gradients:
    step = _step(needs)
    pulled = _fitted(*a._replace(payload=torch.cat([a.payload, grad]), steps=a.steps + step))
    inputs = dict(_chosen(list(a._asdict().items())[:3], step))
    parts = pulled.split([t.numel() for t in inputs.values()])
    return {name: part.view(t.shape) for (name, t), part in zip(inputs.items(), parts, strict=True)}


def _jvp(a: _Fit, tangents: Tangents) -> Tensor:
    """A pulled vector is linear in the given one, and its derivative in that pushes forward."""
    moves = [t.flatten() for t in tangents[:3] if t is not None]
    payload = torch.cat([a.payload, a.payload.new_zeros(_shape(a)), *moves])
    steps = a.steps + _step([t is not None for t in tangents]) + "1"
    return _fitted(*a._replace(payload=payload, steps=steps))[len(a.payload) :]


_fitted = define(
    "fitted",
    _Fit,
    shapes=_shape,
    compute=_computed,
    twin=_evaluated,
    vjp=_vjp,
    jvp=_jvp,
    waits=True,
)

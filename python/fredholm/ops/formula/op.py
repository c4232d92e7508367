"""The `formula` op, which runs a program on both sides' rows, (samples, points, numbers)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import backend, faults
from ..dispatch.choice import Choice
from ..dispatch.registration import Op, Shape, define, expect
from ..dispatch.torch_state import may_vary
from ..integral.blocks import NO_BLOCKS, Blocks
from ..integral.pairs import Pairs
from ..search.radius import reverse_graph
from . import cuda
from .lowering import lowered
from .probe import PROBE
from .program import Row, exchanged, parsed, query_gradient, source_gradient, tangent
from .schedule import schedule_of
from .twin import formula_twin
from .validation import validate

_LONG_BLOCK = 16


def why_no_back_end(like: Tensor) -> str | None:
    """What keeps formulas on such a tensor in plain torch."""
    if "formula" in faults.DISABLED:
        return "FREDHOLM_DISABLE has formula"
    if backend.name_for(like) == "cuda":
        return cuda.why_unavailable(like)
    return None if like.is_cpu else f"there are no kernels for {like.device}"


def _shape(
    x: Tensor, y: Tensor, offsets: Tensor | None, indices: Tensor | None, text: str, *rest: Any
) -> Shape:
    program, (numbers, _) = parsed(text), rest
    if (needed := validate(text)) > len(numbers):
        raise ValueError(f"The formula reads {needed} numbers, but the call has {len(numbers)}.")
    if x.dim() != 3 or y.dim() != 3:
        raise ValueError(f"x and y have shapes {tuple(x.shape)} and {tuple(y.shape)}, not 3 axes.")
    length = torch.sym_max(0, program.block_length(x.shape[2], y.shape[2]))
    for name, t, row in (("x", x, program.queries), ("y", y, program.sources)):
        expect(name, t, (x.shape[0], t.shape[1], len(row.features) + len(row.blocks) * length))
    Pairs(offsets=offsets, indices=indices).check(x.shape[0], x.shape[1], y.shape[1])
    return (*x.shape[:2], len(program.sums) + len(program.products) * length)


def _reference(
    x: Tensor,
    y: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    text: str,
    numbers: Sequence[float],
    symmetric: bool,
) -> Tensor:
    return formula_twin(parsed(text), x, y, Pairs(offsets=offsets, indices=indices), numbers)


def _native(
    x: Tensor,
    y: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    text: str,
    numbers: Sequence[float],
    symmetric: bool,
) -> Tensor | None:
    return run_formula(text, x, y, Pairs(offsets=offsets, indices=indices), numbers)


def run_formula(
    text: str,
    x: Tensor,
    y: Tensor,
    pairs: Pairs,
    numbers: Sequence[float],
    blocks: Blocks | None = None,
) -> Tensor | None:
    """None declines. With `blocks`, there is one sample, and only their pairs count."""
    program, x, y = parsed(text), x.contiguous(), y.contiguous()
    if backend.name_for(x) == "cuda":
        return cuda.run(text, x, y, pairs, numbers, blocks)
    length, on_graph = program.block_length(x.shape[2], y.shape[2]), pairs.offsets is not None
    text = lowered(text, is_double=x.dtype == torch.float64)
    plan = schedule_of(text, on_graph=on_graph, has_long_blocks=length > _LONG_BLOCK)
    allocate = x.new_empty if blocks is None else x.new_zeros
    out = allocate(*x.shape[:2], len(program.sums) + len(program.products) * length)
    rows = [
        (t, t.shape[2], len(row.features))
        for t, row in ((x, program.queries), (y, program.sources), (out, program.results))
    ]
    code = (plan.code, len(plan.code), plan.prologue, plan.rows, plan.vectors)
    fields = (pairs.fields(x.shape[1], y.shape[1]), NO_BLOCKS if blocks is None else blocks.fields)
    backend.call("formula", x, *fields, *rows, len(x), length, code, [*plan.constants, *numbers])
    return out


def _followed(t: Tensor, row: Row, other: Tensor, other_row: Row) -> Tensor:
    """The rows of `Row.followed_by`."""
    own, theirs = (  # a slice of everything would fail under `is_grads_batched`
        one.split([len(r.features), one.shape[2] - len(r.features)], 2)
        for one, r in ((t, row), (other, other_row))
    )
    return torch.cat([own[0], theirs[0], own[1], theirs[1]], 2)


def formula_vjp(
    needs: Sequence[bool],
    grad: Tensor,
    x: Tensor,
    y: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    text: str,
    numbers: Sequence[float],
    symmetric: bool,
) -> tuple[Tensor | None, ...]:
    program, is_live, (need_x, need_y, *_) = parsed(text), may_vary(grad), needs
    rows = _followed(x, program.queries, grad, program.results)
    grad_x = grad_y = None
    if need_x and program.queries.is_live:
        pulled = query_gradient(text, is_grad_live=is_live)
        grad_x = formula(rows, y, offsets, indices, pulled, numbers, symmetric)
    if need_y and program.sources.is_live:
        if offsets is not None and not symmetric:
            offsets, indices = reverse_graph(offsets, indices, y.shape[1])
        pulled = source_gradient(text, is_grad_live=is_live)
        grad_y = formula(y, rows, offsets, indices, pulled, numbers, symmetric)
    return grad_x, grad_y, None, None


def reversed_sum(
    x: Tensor,
    y: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    text: str,
    numbers: Sequence[float],
    symmetric: bool,
) -> Tensor:
    """The terms of `formula`, without blocks, summed over the queries for each source."""
    if offsets is not None and not symmetric:
        offsets, indices = reverse_graph(offsets, indices, y.shape[1])
    return formula(y, x, offsets, indices, exchanged(text), numbers, symmetric)


def formula_jvp(
    tangents: Sequence[Tensor | None],
    x: Tensor,
    y: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    text: str,
    *rest: Any,
) -> Tensor:
    program, (own, other, *_) = parsed(text), tangents
    x = x if own is None else _followed(x, program.queries, own, program.queries)
    y = y if other is None else _followed(y, program.sources, other, program.sources)
    pushed = tangent(text, of_queries=own is not None, of_sources=other is not None)
    return formula(x, y, offsets, indices, pushed, *rest)


formula: Op = define(
    "formula(Tensor x, Tensor y, Tensor? offsets, Tensor? indices, str program, float[] numbers, "
    "bool symmetric) -> Tensor",  # whether the graph is its own reverse
    shapes=_shape,
    compute=Choice("formula", _reference, {"native": _native}, PROBE),
    vjp=formula_vjp,
    jvp=formula_jvp,
    batched=(0, 1),
)

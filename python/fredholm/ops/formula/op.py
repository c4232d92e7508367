"""The `formula` op, which runs a program on both sides' rows, (samples, points, numbers)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..blocks import NO_BLOCKS, Blocks
from ..dispatch import backend, faults
from ..dispatch.autograd import Gradients
from ..dispatch.choice import Choice
from ..dispatch.registration import Shape, define, expect
from ..dispatch.torch_state import may_vary
from ..pairs import Pairs
from ..search.radius import reverse_graph
from . import cuda
from .lowering import lowered
from .probe import PROBE
from .program import Row, at_peaks, exchanged, parsed, query_gradient, source_gradient, tangent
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


class Formula(NamedTuple):
    x: Tensor
    y: Tensor
    offsets: Tensor | None
    indices: Tensor | None
    text: str  # of the program
    numbers: Sequence[float]
    is_symmetric: bool = False  # whether the graph is its own reverse

    @property
    def pairs(self) -> Pairs:
        return Pairs(offsets=self.offsets, indices=self.indices)

    def exchanged(self, text: str) -> "Formula":
        """Another program on the same pairs, whose queries are the sources."""
        graph = (self.offsets, self.indices)
        if self.offsets is not None and not self.is_symmetric:
            graph = reverse_graph(*graph, self.y.shape[1])
        return Formula(self.y, self.x, *graph, text, self.numbers, self.is_symmetric)


def _shape(a: Formula) -> Shape:
    x, y, text, numbers, program = a.x, a.y, a.text, a.numbers, parsed(a.text)
    if (needed := validate(text)) > len(numbers):
        raise ValueError(f"The formula reads {needed} numbers, but the call has {len(numbers)}.")
    if x.dim() != 3 or y.dim() != 3:
        raise ValueError(f"x and y have shapes {tuple(x.shape)} and {tuple(y.shape)}, not 3 axes.")
    length = torch.sym_max(0, program.block_length(x.shape[2], y.shape[2]))
    for name, t, row in (("x", x, program.queries), ("y", y, program.sources)):
        expect(name, t, (x.shape[0], t.shape[1], len(row.features) + len(row.blocks) * length))
    a.pairs.check(x.shape[0], x.shape[1], y.shape[1])
    return (*x.shape[:2], len(program.sums) + len(program.products) * length)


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
    sizes = (len(x), length, program.scores, program.is_hard)
    backend.call("formula", x, *fields, *rows, *sizes, code, [*plan.constants, *numbers])
    return out


def _followed(t: Tensor, row: Row, other: Tensor, other_row: Row) -> Tensor:
    """The rows of `Row.followed_by`."""
    own, theirs = (  # a slice of everything would fail under `is_grads_batched`
        one.split([len(r.features), one.shape[2] - len(r.features)], 2)
        for one, r in ((t, row), (other, other_row))
    )
    return torch.cat([own[0], theirs[0], own[1], theirs[1]], 2)


def formula_vjp(a: Formula, needs: Sequence[bool], grad: Tensor) -> Gradients:
    program, is_live, (need_x, need_y, *_) = parsed(a.text), may_vary(grad), needs
    with_grad, found = a._replace(x=_followed(a.x, program.queries, grad, program.results)), {}
    if need_x and program.queries.is_live:
        found["x"] = formula(*with_grad._replace(text=query_gradient(a.text, is_grad_live=is_live)))
    if need_y and program.sources.is_live:
        found["y"] = formula(*with_grad.exchanged(source_gradient(a.text, is_grad_live=is_live)))
    return found


def reversed_sum(a: Formula) -> Tensor:
    """The terms of `formula`, without blocks, summed over the queries for each source."""
    return formula(*a.exchanged(exchanged(a.text)))


def formula_jvp(a: Formula, tangents: Sequence[Tensor | None]) -> Tensor:
    program, (own, other, *_) = parsed(a.text), tangents
    x = a.x if own is None else _followed(a.x, program.queries, own, program.queries)
    y = a.y if other is None else _followed(a.y, program.sources, other, program.sources)
    pushed = tangent(a.text, of_queries=own is not None, of_sources=other is not None)
    return formula(*a._replace(x=x, y=y, text=pushed))


def _at_peaks(a: Formula, out: Tensor) -> Formula:
    peaks = out.detach().narrow(2, 0, parsed(a.text).scores)
    return a._replace(x=torch.cat([a.x, peaks], 2), text=at_peaks(a.text))


def _peaked_vjp(a: Formula, needs: Sequence[bool], grad: Tensor, out: Tensor) -> Gradients:
    found = dict(formula_vjp(_at_peaks(a, out), needs, grad))
    if (of_queries := found.get("x")) is not None:
        found["x"] = of_queries.narrow(2, 0, a.x.shape[2])
    return found


def _peaked_jvp(a: Formula, tangents: Sequence[Tensor | None]) -> Tensor:
    own, other, *_ = tangents
    own = None if own is None else pad(own, (0, parsed(a.text).scores))
    return formula_jvp(_at_peaks(a, peaked(*a)), (own, other))


_CHOICE: Choice[Formula] = Choice(
    "formula",
    lambda a: formula_twin(parsed(a.text), a.x, a.y, a.pairs, a.numbers),
    {"native": lambda a: run_formula(a.text, a.x, a.y, a.pairs, a.numbers)},
    PROBE,
)
formula = define(
    "formula",
    Formula,
    shapes=_shape,
    compute=_CHOICE,
    vjp=formula_vjp,
    jvp=formula_jvp,
    batched=("x", "y"),
)
# For a program with scores, whose derivatives need its result. A hard one takes no live arguments.
peaked = define(
    "formula_peaked",
    Formula,
    shapes=_shape,
    compute=_CHOICE,
    vjp=_peaked_vjp,
    jvp=_peaked_jvp,
    batched=("x", "y"),
    kept=(0,),
)

"""The radial ops as formulas, for the derivatives that their native kernels do not give."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.profiles import profile
from ..dispatch.torch_state import may_vary
from ..formula.derivatives import gradient
from ..formula.graph import ONE, ZERO, apply, leaf, substituted, total
from ..formula.op import Formula, formula_jvp, formula_vjp
from ..formula.program import Program, Row, text_of
from ..formula.selection import causal_factor
from ..formula.tracing import formula_of


class Parts(NamedTuple):
    """One entry for each tensor of `radial_moments`. `radial` has no `grad`."""

    grad: Any
    x: Any
    y: Any
    scale: Any
    values: Any
    query_keys: Any
    source_keys: Any


_QUERY_ROW = ("x", "query_keys", "grad")
_SOURCE_ROW = ("y", "scale", "source_keys", "values")


class RadialFormula:
    """`wanted` says in which of the tensors a derivative is being taken."""

    def __init__(
        self, tensors: Parts, graph: Sequence[Tensor | None], name: str, wanted: Parts
    ) -> None:
        self._tensors = tensors
        live = [
            t is not None and bool(w or may_vary(t)) for t, w in zip(tensors, wanted, strict=True)
        ]
        keys = 0 if tensors.query_keys is None else int(tensors.query_keys.shape[2])
        sizes = (int(tensors.x.shape[2]), keys)
        text, numbers = _program(
            name, tensors.x.dtype, *sizes, Parts(*live), is_sum=tensors.grad is None
        )
        (x, y), (offsets, indices) = self._rows(tensors), graph
        self._formula = Formula(x, y, offsets, indices, text, numbers)

    def pulled_back(self, cotangent: Tensor, needs: Parts) -> dict[str, Tensor]:
        sides = {"x": _QUERY_ROW, "y": _SOURCE_ROW}
        wanted = [any(getattr(needs, name) for name in side) for side in sides.values()]
        found = {}
        for side, rows in formula_vjp(self._formula, wanted, cotangent).items():
            assert rows is not None
            given = {n: t for n in sides[side] if (t := getattr(self._tensors, n)) is not None}
            parts = rows.split([t.shape[-1] for t in given.values()], 2)
            for (name, t), part in zip(given.items(), parts, strict=True):
                found[name] = part.sum_to_size(t.shape)
        return found

    def pushed_forward(self, tangents: Parts) -> Tensor:
        complete = [
            torch.zeros_like(t) if t is not None and tangent is None else tangent
            for t, tangent in zip(self._tensors, tangents, strict=True)
        ]
        moved = [
            rows if any(getattr(tangents, name) is not None for name in side) else None
            for side, rows in zip(
                (_QUERY_ROW, _SOURCE_ROW), self._rows(Parts(*complete)), strict=True
            )
        ]
        return formula_jvp(self._formula, moved)

    @staticmethod
    def _rows(tensors: Parts) -> list[Tensor]:
        return [
            torch.cat(
                [
                    t.expand(*points.shape[:2], -1)
                    for n in side
                    if (t := getattr(tensors, n)) is not None
                ],
                2,
            )
            for side, points in ((_QUERY_ROW, tensors.x), (_SOURCE_ROW, tensors.y))
        ]


@functools.lru_cache(256)
def _program(
    name: str, dtype: torch.dtype, dimension: int, keys: int, live: Parts, *, is_sum: bool
) -> tuple[str, list[float]]:
    axes = range(dimension)
    gaps = [leaf("query", k) - leaf("source", k) for k in axes]
    scaled = [gap * leaf("source", dimension + k) for k, gap in zip(axes, gaps, strict=True)]
    argument = leaf("dot", (0, 0))  # any value of the pair, in whose place r² then goes
    value, numbers = formula_of(functools.partial(profile, name), argument, dtype)
    if not is_sum:
        value = gradient(value, lambda node: node is argument).get(argument, ZERO)
    square = total(gap * gap for gap in scaled)
    (value,) = substituted([value], lambda node: square if node is argument else node)

    own = [leaf("query", dimension + k) for k in range(keys)]
    factor = causal_factor(own, [leaf("source", 2 * dimension + k) for k in range(keys)])
    mask, value = ONE if factor is ONE else apply("ne", factor, 0), value * factor
    queries = (live.x,) * dimension + (live.query_keys,) * keys
    features = (live.y,) * dimension + (live.scale,) * dimension + (live.source_keys,) * keys
    sources = Row(features, (live.values,))
    if is_sum:
        return text_of(Program(Row(queries, ()), sources, mask, (), (((value, 0),),))), numbers
    first = [value * leaf("dot", (0, 0)) * gap for gap in gaps]
    sums = (*first, *[one * gap for one, gap in zip(first, gaps, strict=True)])
    return text_of(Program(Row(queries, (live.grad,)), sources, mask, sums, ())), numbers

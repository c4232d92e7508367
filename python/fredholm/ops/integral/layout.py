"""A traced kernel as the rows and the program of the `formula` op, and the way back."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dispatch.torch_state import may_vary
from ..formula.columns import Columns
from ..formula.graph import ONE, ZERO, Node, apply, select
from ..formula.op import Formula, formula, peaked, reversed_sum
from ..formula.program import Program, Row, Terms, text_of
from ..formula.scalars import Complex, as_complex
from ..pairs import Pairs
from .reductions import log_total, rank_dtype, weighted_mean, with_slope
from .sides import Side

_I = Complex(ZERO, ONE)


def real_parts(values: Any) -> list[Node]:
    return [p for z in values for p in ((z.real, z.imag) if isinstance(z, Complex) else (z,))]


class Layout:
    def __init__(self, columns: Columns, mask: Node, pairs: Pairs, *, is_symmetric: bool) -> None:
        self._columns, self._mask = columns, mask
        self._graph, self._is_symmetric = (pairs.offsets, pairs.indices), is_symmetric
        for side, tensors in columns.tensors.items():
            if not tensors:  # the op gives 0 for an empty argument
                columns.add(side, columns.like.new_zeros(1, 1, 1))

    def counts(self) -> tuple[Tensor, Tensor]:
        """Of each query's pairs, and of each source's."""
        arguments = self._arguments((ONE,), ())
        return formula(*arguments), reversed_sum(arguments)

    def of_integrand(self, k: Any) -> Tensor:
        out = formula(*self._arguments(tuple(real_parts(k)), ()))
        return self._result(out[..., None], is_complex=isinstance(k[0], Complex))[..., 0]

    def of_logsumexp(self, scores: Any, weight: Node) -> Tensor:
        out = peaked(*self._arguments((*scores, *[weight] * len(scores)), (), scores=len(scores)))
        return self._result(log_total(*out.tensor_split(2, 2)), is_complex=False)

    def of_largest(self, scores: Any, *, gives_rank: bool) -> Tensor:
        """Derivatives come from a plain sum over the pairs that have won, which costs little."""
        columns, count, n = self._columns, len(scores), self._columns.counts["source"]
        columns.dtype = rank_dtype(n, columns.dtype)
        ranks = torch.arange(n, 0, -1, dtype=columns.dtype, device=columns.like.device)
        (rank,) = columns.add("source", ranks.view(1, n, 1))
        a = self._arguments((*scores, *[rank] * count), (), scores=count, is_hard=True)
        peaks, winners = peaked(*a._replace(x=a.x.detach(), y=a.y.detach())).tensor_split(2, 2)
        if gives_rank:
            return winners
        if may_vary(a.x) or may_vary(a.y):
            wins = [apply("eq", rank, one) for one in columns.add("query", winners.detach())]
            columns.live["query"][-count:] = [False] * count
            self._mask = self._mask * functools.reduce(functools.partial(apply, "max"), wins)
            terms = [select(has_won, score, 0) for has_won, score in zip(wins, scores, strict=True)]
            peaks = with_slope(
                peaks, *formula(*self._arguments((*terms, *wins), ())).tensor_split(2, 2)
            )
        return self._result(peaks, is_complex=False)

    def of_softmax(
        self, scores: Any, factor: Node, weight: Node, queries: Side, sources: Side
    ) -> Tensor:
        count = len(scores)
        sums = (*scores, *[factor * weight] * count)
        moments, out = self._with_products(sums, np.full(count, factor, dtype=object), sources)
        return weighted_mean(moments[..., :count], moments[..., count:], out)

    def of_product(self, k: Any, queries: Side, sources: Side) -> Tensor:
        return self._with_products((), k, sources)[1]

    def _with_products(
        self, sums: tuple[Node, ...], k: Any, sources: Side
    ) -> tuple[Tensor, Tensor]:
        """`sums` are those of a softmax, if there are any.

        A block holds all the values that meet one coefficient: of the batch, if it shares the
        kernel, and of the channels, if the kernel is one number.
        """
        assert sources.u is not None
        values = sources.u * sources.weights
        (batch, _, channels), is_scalar = values.shape, k.shape == (1,)
        is_shared, is_complex = self._columns.samples == 1, isinstance(k.flat[0], Complex)
        if k.ndim == 2:
            rows = [list(zip(row, range(channels), strict=True)) for row in k]
        else:
            rows = [[(one, index % channels)] for index, one in enumerate(k)]
        blocks = values[:, :, None] if is_scalar else values[..., None]
        if is_shared:
            blocks = blocks.permute(1, 2, 0, 3).flatten(2)[None]
        if values.is_complex():
            blocks, is_complex = torch.stack([blocks.real, blocks.imag], 3).flatten(2, 3), True
            rows = [[t for z, b in row for t in ((z, 2 * b), (_I * z, 2 * b + 1))] for row in rows]
        products = [part for row in rows for part in _real_terms(row, is_complex=is_complex)]
        a = self._arguments(sums, tuple(products), blocks, scores=len(sums) // 2)
        out = peaked(*a) if sums else formula(*a)
        moments, out = out.split([len(sums), out.shape[2] - len(sums)], 2) if sums else (out, out)
        out = self._result(out.unflatten(2, (len(products), -1)), is_complex=is_complex)
        if is_shared:
            out = out[0].unflatten(2, (batch, -1)).permute(2, 0, 1, 3)
        return self._result(moments, is_complex=False) if sums else out, out.flatten(2)

    def _arguments(
        self,
        sums: tuple[Node, ...],
        products: tuple[Terms, ...],
        blocks: Tensor | None = None,
        *,
        scores: int = 0,
        is_hard: bool = False,
    ) -> Formula:
        """`blocks` is (samples, sources, blocks, length)."""
        columns = self._columns
        live = () if blocks is None else (may_vary(blocks),) * blocks.shape[2]
        own, other = Row(tuple(columns.live["query"]), ()), Row(tuple(columns.live["source"]), live)
        text = text_of(Program(own, other, self._mask, sums, products, scores, is_hard))
        x, y = (
            columns.rows("query"),
            columns.rows("source", None if blocks is None else blocks.flatten(2)),
        )
        return Formula(x, y, *self._graph, text, list(columns.numbers), self._is_symmetric)

    def _result(self, out: Tensor, *, is_complex: bool) -> Tensor:
        out = out.to(self._columns.like.dtype)
        return torch.complex(out[:, :, ::2], out[:, :, 1::2]) if is_complex else out


def _real_terms(row: list[tuple[Any, int]], *, is_complex: bool) -> list[Terms]:
    """The terms of one output, or of its real and its imaginary part."""
    parts = [
        [(getattr(as_complex(z), part), block) for z, block in row] for part in ("real", "imag")
    ]
    return [tuple(t for t in terms if t[0] is not ZERO) for terms in parts[: 1 + is_complex]]

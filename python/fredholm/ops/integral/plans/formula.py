"""A function that is traced into a formula, and summed by the `formula` op."""

import functools
import math
import warnings
from collections.abc import Callable
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from ...._common.checks import holds_without_waiting, working_dtype
from ...._common.user_code import has_hooks
from ....domains.padding import filled
from ....kernels.on_parts import joined_parts
from ...dispatch import paths
from ...formula.columns import MOST_FEATURES, Columns, Untraceable
from ...formula.graph import ONE, Node, apply, in_order
from ...formula.scalars import Complex
from ...formula.selection import causal_factor, is_apart
from ...formula.tracing import MOST_NODES, ReadsSizes, Trace
from ...pairs import Pairs
from ..containment import contained
from ..layout import Layout, real_parts
from ..reductions import check_real_scores
from ..sides import Side
from .base import Course, ForwardMode
from .tiled import TiledPlan

_FEW_PAIRS = 1 << 22  # a number for each of them does no harm

Staged = tuple[Course, Callable[[], Tensor]]  # what a trace shows, and the sum itself


class FormulaPlan(TiledPlan):
    """The function is traced on every call, so it reads afresh whatever it closes over."""

    def course(self, u: Tensor, u_query: Tensor | None = None) -> Course:
        values = self.pointwise(u)
        values = joined_parts(values) if self.description.is_on_parts else values
        return self._staged(*self._posed(values, u if u_query is None else u_query))[0]

    def traced(self, values: Tensor) -> tuple[Trace, Any, tuple[Tensor, Tensor]]:
        """A linear kernel's trace and nodes, and the coordinates that it got."""
        queries, sources, _ = self._posed(values, values)
        d = self.geometry.dimension
        return *self._inspected(queries, sources), (queries.points, sources.points[..., :d])

    def _inspected(self, queries: Side, sources: Side) -> tuple[Trace, Any]:
        if any(map(has_hooks, self.description.kernel.modules())):
            raise Untraceable("it has a hook, which must see real tensors")
        trace, k = self._traced(queries, sources)
        if trace.may_mix and self.geometry.inspect is not None:
            self.geometry.inspect()
        return trace, k

    def _sum(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        return self._staged(queries, sources, pairs)[1]()

    def _staged(self, queries: Side, sources: Side, pairs: Pairs) -> Staged:
        try:
            trace, k = self._inspected(queries, sources)
            if trace.computes_gradients and not (pairs.offsets is pairs.query_keys is None):
                trace, k = self._traced(*self._without_unused(queries, sources, pairs))
            return self._of_trace(trace, k, queries, sources, pairs)
        except Untraceable as error:
            reason = str(error)

        def in_tiles() -> Tensor:
            if self.geometry.tolerance is not None:
                paths.record("summation", "exact", f"the kernel is not traced, since {reason}")
            if paths.forced == "formula":
                warnings.warn(f"the kernel runs in tiles, because {reason}.", stacklevel=3)
            return self._in_tiles(queries, sources, pairs, reason)

        return self.usual._replace(reason=reason), in_tiles

    def _of_trace(self, trace: Trace, k: Any, queries: Side, sources: Side, pairs: Pairs) -> Staged:
        factor, mask = _selection(trace.columns, queries, sources, pairs)
        fused = Layout(trace.columns, mask, pairs, is_symmetric=self.geometry.is_symmetric)
        multiplies, reduction = self.description.kernel._multiplies, self.reduction
        weight = ONE
        if reduction in ("logsumexp", "softmax") or (reduction is None and not multiplies):
            weight = trace.columns.add("source", sources.weights)[0]
        if reduction is not None:
            k = self._scores(trace.columns, k, sources)

        def run() -> Tensor:
            paths.record("kernel_integral", "formula")
            if reduction == "logsumexp":
                return fused.of_logsumexp(k, factor * weight)
            if reduction in ("max", "argmax"):
                return fused.of_largest(k, gives_rank=reduction == "argmax")
            if not multiplies:
                return fused.of_integrand(k * factor * weight)
            product = functools.partial(fused.of_product, k * factor)
            if reduction == "softmax":
                product = functools.partial(fused.of_softmax, k, factor, weight)
            own = Side(*queries[:3], None)  # a mask already keeps its u in place
            return contained(product, own, sources, pairs, mixes_channels=k.ndim == 2)

        mode = ForwardMode.UNKNOWN if trace.detaches else ForwardMode.FUSED
        return Course("formula", sums_per_matrix=16, forward_mode=mode), run

    def _scores(self, columns: Columns, k: Any, sources: Side) -> Any:
        """The terms of a reduction, one for each channel, or the scores of a softmax."""
        assert self.reduction is not None and sources.u is not None
        if self.reduction == "softmax" and k.ndim == 2:
            raise Untraceable("its score is a matrix")
        if self.reduction != "softmax" and self.description.kernel._multiplies:
            u = columns.add("source", sources.u)
            k = (k * u).sum(1) if k.ndim == 2 else k * u
        check_real_scores(self.reduction, *[isinstance(one, Complex) for one in k])
        if (
            self.reduction in ("max", "argmax")
            and len(k) + max(map(len, columns.live.values())) >= MOST_FEATURES
        ):
            raise Untraceable(f"it reads more than {MOST_FEATURES} numbers at each point")
        return k

    def _traced(self, queries: Side, sources: Side) -> tuple[Trace, Any]:
        is_small = queries.points.shape[1] * sources.points.shape[1] <= _FEW_PAIRS
        try:
            return self._trace(queries, sources, may_read_sizes=is_small)
        except ReadsSizes:  # a few points show safely what it does with them
            self._trace(_first(queries, 11), _first(sources, 13), may_read_sizes=True)
        return self._trace(queries, sources, may_read_sizes=True)

    def _trace(self, queries: Side, sources: Side, *, may_read_sizes: bool) -> tuple[Trace, Any]:
        """Also gives the kernel's nodes: one for each output channel, or a matrix of them."""
        u = sources.u
        assert u is not None
        trace = Trace(_columns(queries, sources), may_read_sizes=may_read_sizes)
        given = zip(
            ("query", "source") * 2, (queries.points, sources.points, queries.u, u), strict=True
        )
        k = trace.result(self.on_pairs(u.dtype), [*starmap(trace.argument, given)]).nodes[0, 0, 0]
        trace.check_released()
        sizes = (k.shape[-1], u.shape[2])
        fits = k.ndim == 1
        if self.description.kernel._multiplies:
            fits = (fits and 1 in sizes) or (k.ndim <= 2 and sizes[0] == sizes[1])
        if not fits or k.size == 0:
            raise Untraceable(f"it gives features of shape {k.shape}")
        if _count_nodes(tuple(real_parts(k.flat))) > 4 * MOST_NODES:
            raise Untraceable(f"it takes more than {MOST_NODES} operations for each pair")
        return trace, k

    def _without_unused(self, queries: Side, sources: Side, pairs: Pairs) -> tuple[Side, Side]:
        """A point that is in no pair takes another's place. The function may be singular there, as
        1 / x is at the start of a causal sum, and 0 times its slope would reach the parameters.
        """
        with torch.no_grad():
            columns = _columns(queries, sources)
            _, mask = _selection(columns, queries, sources, pairs)
            counts = Layout(columns, mask, pairs, is_symmetric=self.geometry.is_symmetric).counts()

        def reduced(side: Side, is_used: Tensor) -> Side:
            if holds_without_waiting(is_used):
                return side
            anywhere = is_used if len(side.points) > 1 else is_used.any(0, keepdim=True)
            u = None if side.u is None else filled(side.u, is_used)
            return Side(filled(side.points, anywhere), side.weights, side.present, u)

        return reduced(queries, counts[0] != 0), reduced(sources, counts[1] != 0)


def _first(side: Side, count: int) -> Side:
    return Side._make([None if t is None else t[:, :count] for t in side])


def _columns(queries: Side, sources: Side) -> Columns:
    assert sources.u is not None
    like = sources.u.new_empty(len(sources.u), 0, dtype=working_dtype(sources.u.dtype))
    return Columns(queries.points.shape[1], sources.points.shape[1], like)


@functools.lru_cache(256)
def _count_nodes(roots: tuple[Node, ...]) -> int:
    return len(in_order(roots))


def _selection(columns: Columns, queries: Side, sources: Side, pairs: Pairs) -> tuple[Node, Node]:
    """The factor of each pair, and the mask of those that take part."""
    factor, conditions = ONE, []

    def on_both(own: Tensor, other: Tensor) -> tuple[Any, Any]:
        return columns.add("query", own), columns.add("source", other)

    if pairs.query_keys is not None and pairs.source_keys is not None:
        factor = causal_factor(*on_both(pairs.query_keys, pairs.source_keys))
        conditions.append(apply("ne", factor, 0))
    if pairs.places is not None:
        columns.dtype = torch.promote_types(columns.dtype, pairs.places[0].dtype)
        conditions.append(is_apart(*on_both(*pairs.places)))
    for name, side in (("query", queries), ("source", sources)):
        if side.present is not None and not holds_without_waiting(side.present):
            conditions += [*columns.add(name, side.present)]
    return factor, math.prod(conditions, start=ONE)

"""A traced formula as a sum of terms a(x) k(x - y) b(y), where x and y are the coordinates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._common.checks import is_fixed
from ..formula.graph import ONE, ZERO, Node, Scope, in_order, select
from ..formula.tracing import Trace
from ..formula.twin import evaluated
from .fast import Declined
from .gap_kernel import GapKernel, gap
from .recognition import Gaps

Terms = dict[tuple[Node, Node], Node]  # k, by a and b

_MOST_FACTORS = 4  # of one side
_ROUNDINGS = 4


class Factored(Gaps):
    """For (1, points, d) coordinates.

    Attributes:
        left, right: the distinct a and b as (1 or samples, count, points), or None for just 1.
    """

    def __init__(self, trace: Trace, roots: Sequence[Node], x: Tensor, y: Tensor) -> None:
        self._x, self._y = x, y
        super().__init__(trace, roots)
        found: dict[Node, Terms] = {}
        for node in in_order(roots):
            found[node] = self._terms_of(node, [found[arg] for arg in node.args])
        self._terms = [found[root] for root in roots]
        keys = [key for terms in self._terms for key in terms]
        self._lefts, self._rights = ([*dict.fromkeys(own)] for own in zip(*keys, strict=True))
        counts = (len(self._lefts), len(self._rights))
        if min(counts) > 1 or max(counts) > _MOST_FACTORS:  # whose terms might cancel
            raise Declined("the kernel is no function of x - y")
        self.left, self.right = self._values(self._lefts, x), self._values(self._rights, y)

    def kernel(self, *, skips_self: bool) -> GapKernel:
        """An output for each root and each a, and an input for each b."""
        rows = [(terms, a) for terms in self._terms for a in self._lefts]
        entries = tuple(tuple(own.get((a, b), ZERO) for b in self._rights) for own, a in rows)
        return self._kernel(entries, self._x.shape[2], skips_self=skips_self)

    def _gap(self, own: Node, other: Node) -> Node | None:
        columns = (self._feature(own), self._feature(other))
        if not all(is_fixed(t) and len(t) == 1 and t.is_floating_point() for t in columns):
            return None
        axes = list(zip(self._x.unbind(2), self._y.unbind(2), strict=True))
        for axis, given in enumerate(axes):
            if all(torch.equal(a, b.to(a)) for a, b in zip(columns, given, strict=True)):
                return gap(axis)
        for axis, given in enumerate(axes):
            if (line := _line_through(given, columns)) is not None:
                scaled = gap(axis) * self._number(line[0])
                return scaled + self._number(line[1]) if line[1] else scaled
        return None

    def _terms_of(self, node: Node, args: list[Terms]) -> Terms:
        if node in self._new:
            return {(ONE, ONE): self._new[node]}
        if node.scope != Scope.PAIR:
            return {(node, ONE) if node.scope == Scope.QUERY else (ONE, node): ONE}
        if node.op == "neg":
            return {key: -k for key, k in args[0].items()}
        if node.op in ("add", "sub"):
            return _added(
                args[0], {key: k if node.op == "add" else -k for key, k in args[1].items()}
            )
        if node.op == "mul" and 1 in map(len, args):
            pairs = [(one, other) for one in args[0].items() for other in args[1].items()]
            return _added(*[{(a * c, b * d): k * h} for ((a, b), k), ((c, d), h) in pairs])
        if node.op in ("div", "quotient") and len(args[1]) == 1:
            (((c, d), h),) = args[1].items()
            return _added(*[{(a / c, b / d): k / h} for (a, b), k in args[0].items()])
        if node.op == "select":
            return self._chosen(node.args[0], *args[1:])
        raise Declined("the kernel is no function of x - y")

    def _chosen(self, condition: Node, first: Terms, second: Terms) -> Terms:
        if (own := self._new.get(condition)) is not None:
            keys = {**first, **second}
            return {key: select(own, first.get(key, ZERO), second.get(key, ZERO)) for key in keys}
        if condition.scope == Scope.PAIR:
            raise Declined("the kernel is no function of x - y")
        parts = []
        for terms, step in ((first, 1), (second, -1)):
            for (a, b), k in terms.items():
                if condition.scope == Scope.QUERY:
                    a = select(condition, *(a, ZERO)[::step])
                else:
                    b = select(condition, *(b, ZERO)[::step])
                parts += [] if k is ZERO else [{(a, b): k}]
        return _added(*parts) or {(ONE, ONE): ZERO}

    def _values(self, factors: list[Node], points: Tensor) -> Tensor | None:
        if factors == [ONE]:
            return None
        like, numbers = self._columns.like, list(self._columns.numbers)

        def read(node: Node) -> Tensor:
            if node.op in ("query", "source"):
                return self._feature(node).to(like.device, self._columns.dtype)
            value = numbers[node.value] if node.op == "number" else node.value
            return like.new_full((1, 1), value, dtype=self._columns.dtype)

        values = torch.broadcast_tensors(*evaluated(factors, read), points[..., 0])[:-1]
        return torch.stack(values, 1).to(like.dtype)


def _added(*parts: Terms) -> Terms:
    total: Terms = {}
    for terms in parts:
        for key, k in terms.items():
            total[key] = total.get(key, ZERO) + k
    return total


def _line_through(given: Sequence[Tensor], columns: Sequence[Tensor]) -> tuple[float, float] | None:
    """If the columns' difference is slope (x - y) + shift up to rounding, those two."""
    (x, y), (own, other) = ([t[0].double() for t in pair] for pair in (given, columns))
    ends = [y.argmin(), y.argmax()]
    slope = (other[ends[1]] - other[ends[0]]) / (y[ends[1]] - y[ends[0]])
    rests = [own - slope * x, other - slope * y]
    size = max(t.abs().max() for t in (own, other, slope * x, slope * y))
    doubt = _ROUNDINGS * max(torch.finfo(t.dtype).eps for t in (*columns, *given)) * size
    if not all(rest.max() - rest.min() <= doubt for rest in rests):
        return None
    shift = rests[0].mean() - rests[1].mean()
    return float(slope), float(shift) if shift.abs() > doubt else 0.0

"""Whether a traced formula depends on its two points only through their gap."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..formula.graph import ONE, Node, apply, in_order
from ..formula.tracing import Trace
from .fast import Declined
from .gap_kernel import Entries, GapKernel, apart, gap, parameter

_MOST_COMPONENTS = 32
_MOST_LIVE = 16  # parameters, each of whose gradients is a sum of its own


class Gaps:
    """Rewrites a trace's nodes as formulas of gaps and parameters, as far as they are such."""

    def __init__(self, trace: Trace, roots: Sequence[Node]) -> None:
        if trace.detaches:
            raise Declined("the kernel detaches a value")
        self._columns = columns = trace.columns
        self._features = {
            side: [t[..., k] for t in tensors for k in range(t.shape[2])]
            for side, tensors in columns.tensors.items()
        }
        self._parameters: list[Tensor] = []
        self._live: list[bool] = []
        self._new: dict[Node, Node] = {}
        for node in in_order(roots):
            self._convert(node)
        if sum(self._live) > _MOST_LIVE:
            raise Declined(f"the kernel has more than {_MOST_LIVE} numbers that need gradients")
        self.parameters = self._stacked(self._parameters) if self._parameters else None

    def _gap(self, own: Node, other: Node) -> Node | None:
        """The difference of a query's column and a source's, if that is a gap."""
        raise NotImplementedError

    def _kernel(self, entries: Entries, d: int, *, skips_self: bool) -> GapKernel:
        used = set(in_order(node for row in entries for node in row))
        live = tuple(is_live and parameter(k) in used for k, is_live in enumerate(self._live))
        kernel = GapKernel(entries, apart(d) if skips_self else ONE, d, live)
        if len(kernel.components) > _MOST_COMPONENTS:
            raise Declined(f"the kernel's matrix has more than {_MOST_COMPONENTS} entries")
        return kernel

    def _convert(self, node: Node) -> None:
        """It leaves out a node that is no function of the gaps."""
        if node.op == "constant":
            self._new[node] = node
        elif node.op == "number":
            self._new[node] = self._number(list(self._columns.numbers)[node.value])
        elif node.op == "source" and self._feature(node).shape[1] == 1:
            is_live = self._columns.live["source"][node.value]
            self._new[node] = self._parameter(self._feature(node)[:, 0], is_live=is_live)
        elif node.args and all(arg in self._new for arg in node.args):
            self._new[node] = apply(node.op, *[self._new[arg] for arg in node.args])
        elif node.op == "sub" and [arg.op for arg in node.args] == ["query", "source"]:
            self._add_gap(node, *node.args, sign=1)
        elif node.op == "sub" and [arg.op for arg in node.args] == ["source", "query"]:
            self._add_gap(node, *node.args[::-1], sign=-1)

    def _number(self, number: float) -> Node:
        value = self._columns.like.new_full((1,), number, dtype=self._columns.dtype)
        return self._parameter(value, is_live=False)

    def _parameter(self, value: Tensor, *, is_live: bool) -> Node:
        self._parameters.append(value)
        self._live.append(is_live)
        return parameter(len(self._parameters) - 1)

    def _add_gap(self, node: Node, own: Node, other: Node, *, sign: int) -> None:
        if own not in self._new and other not in self._new and (found := self._gap(own, other)):
            self._new[node] = found * sign

    def _feature(self, node: Node) -> Tensor:
        return self._features[node.op][node.value]

    def _stacked(self, columns: list[Tensor]) -> Tensor:
        placed = [t.to(self._columns.like.device, self._columns.dtype) for t in columns]
        return torch.stack(torch.broadcast_tensors(*placed), -1)


class GapFormula(Gaps):
    """The axes are whichever columns the formula subtracts, and all else must be uniform.

    Attributes:
        x, y: those columns, as (1 or samples, points, axes).
        parameters: (1 or samples, count), or None.
    """

    def __init__(self, trace: Trace, roots: Sequence[Node]) -> None:
        if trace.computes_gradients or trace.detaches:
            raise Declined("the kernel transforms x or y with gradients, before it takes x - y")
        self._axes: list[tuple[Node, Node]] = []
        super().__init__(trace, roots)
        if not all(root in self._new for root in roots) or not self._axes:
            raise Declined("the kernel is no function of x - y")
        if len(self._axes) > 3:
            raise Declined(f"the kernel has {len(self._axes)} axes, and a tree at most 3")
        self.x, self.y = (
            self._stacked([*map(self._feature, own)]) for own in zip(*self._axes, strict=True)
        )

    def kernel(self, entries: Entries, *, skips_self: bool) -> GapKernel:
        """For a matrix of the roots."""
        entries = tuple(tuple(self._new[node] for node in row) for row in entries)
        return self._kernel(entries, len(self._axes), skips_self=skips_self)

    def _gap(self, own: Node, other: Node) -> Node:
        is_known = [self._is_copy(own, a) and self._is_copy(other, b) for a, b in self._axes]
        if not any(is_known):
            self._axes.append((own, other))
        return gap([*is_known, True].index(True))

    def _is_copy(self, a: Node, b: Node) -> bool:
        """As from taking x[..., 0] twice. Equal columns with gradients may be different ones."""
        live = self._columns.live[a.op]
        if a is b or live[a.value] or live[b.value]:
            return a is b
        return torch.equal(self._feature(a), self._feature(b))

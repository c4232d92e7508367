"""Bounds what a kernel may hide between the points at which it is sampled.

Interval arithmetic follows the formula through cells of gaps. Beside its range, each value has a
*rough* part: a bound on what is left after a function that is smooth on the scale of the cell. A
function adds its whole variation to that where it jumps, has a kink, nears a pole, or passes many
of its own widths. So a seam or a thin ring shows, however narrow it is, while a steep smooth
kernel does not, as it would in plain intervals.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from ..formula.graph import Node, Scope, in_order
from .polynomials import lattice

Array = Any

_HALVINGS = 3  # of a box; a table's test has more nodes along each axis than that leaves cells
_WIDTH = 6.0  # of the argument of an exponential or a step, in a cell where it counts as smooth
_RATIO = 8.0  # the same for the largest and the least distance from a pole
_MOST_JUMPS = 4  # whose two sides are followed separately


class Range(NamedTuple):
    low: Array
    high: Array
    rough: Array

    @property
    def size(self) -> Array:
        return np.maximum(-self.low, self.high)

    @property
    def least(self) -> Array:
        return np.maximum(0, np.maximum(self.low, -self.high))

    @property
    def width(self) -> Array:
        return np.where(self.high == self.low, 0, self.high - self.low)


def rough_boxes(
    roots: Sequence[Node], parameters: Sequence[float], corners: Array, side: float, most: float
) -> Array:
    """Whether a root's rough part may exceed `most`, in the boxes with those lowest corners."""
    nodes, d = in_order(roots), corners.shape[1]
    owners, children = np.arange(count := len(corners)), lattice(d, 0, 1).numpy()
    with np.errstate(all="ignore"):
        for halving in range(_HALVINGS + 1):
            if halving > 0:
                side /= 2
                corners = (corners[:, None] + side * children).reshape(-1, d)
                owners = owners.repeat(len(children))
            cells = _Cells(nodes, parameters, corners, side)
            rough = cells.rough(roots)
            if halving == _HALVINGS and 0 < len(cells.jumps) <= _MOST_JUMPS:
                rough = np.minimum(rough, cells.rough_by_sides(roots))
            corners, owners = corners[rough > most], owners[rough > most]
            if len(owners) == 0:
                break
    return np.isin(np.arange(count), owners)


class _Cells:
    def __init__(
        self, nodes: list[Node], parameters: Sequence[float], corners: Array, side: float
    ) -> None:
        self._nodes, self._parameters, self._corners, self._side = nodes, parameters, corners, side
        self.jumps: set[Node] = set()  # which have just two values in some cell
        self._sides: dict[Node, bool] = {}

    def rough(self, roots: Sequence[Node]) -> Array:
        found = self._ranges()
        return np.max([np.broadcast_to(found[n].rough, len(self._corners)) for n in roots], 0)

    def rough_by_sides(self, roots: Sequence[Node]) -> Array:
        """The hull of both sides of a wrap would hold the gap 0, which neither does."""
        jumps, each = list(self.jumps), []
        for sides in itertools.product((False, True), repeat=len(jumps)):
            self._sides = dict(zip(jumps, sides, strict=True))
            each.append(self._ranges())
        hulls = [_hull(*[t for found in each for t in found[root][:2]]) for root in roots]
        return np.max([np.broadcast_to(hull.rough, len(self._corners)) for hull in hulls], 0)

    def _ranges(self) -> dict[Node, Range]:
        found: dict[Node, Range] = {}
        for node in self._nodes:
            low, high, rough = self._range(node, [found[arg] for arg in node.args])
            low, high = np.where(low == low, low, -np.inf), np.where(high == high, high, np.inf)
            found[node] = Range(low, high, np.fmin(rough, Range(low, high, 0).width / 2))
        return found

    def _range(self, node: Node, args: list[Range]) -> Range:
        op = node.op
        if op == "query":
            return Range(low := self._corners[:, node.value], low + self._side, 0)
        if not args:
            value = np.float64(self._parameters[node.value] if op == "source" else node.value)
            return Range(value, value, 0)
        if op == "mul" and node.args[0] is node.args[1]:
            (a, _) = args
            return Range(a.least**2, a.size**2, 3 * _times(a.size, a.rough))
        if op == "abs" and _is_gap(node.args[0]):  # a kink through 0, which every test meets
            return Range(args[0].least, args[0].size, 0)
        if op == "fmod":
            a, b = args
            quotient = _quotient(a, b)
            times = self._steps(node, np.trunc(quotient.low), np.trunc(quotient.high))
            return _RULES["sub"](a, _product(times, b))
        if op in _STEPS:
            return self._steps(node, *_STEPS[op](*args))
        return _RULES[op](*args)

    def _steps(self, node: Node, low: Array, high: Array) -> Range:
        low, high = np.asarray(low, float), np.asarray(high, float)
        if np.any(is_jump := high - low == 1):
            self.jumps.add(node)
        if node in self._sides:
            taken = high if self._sides[node] else low
            low, high = np.where(is_jump, taken, low), np.where(is_jump, taken, high)
        return Range(low, high, np.inf)


def _is_gap(node: Node) -> bool:
    is_scaled = node.op == "mul" and node.args[1].scope & Scope.QUERY == 0
    return _is_gap(node.args[0]) if is_scaled or node.op == "neg" else node.op == "query"


def _hull(*values: Array) -> Range:
    stacked = np.stack(np.broadcast_arrays(*values))
    own = Range(stacked.min(0), stacked.max(0), 0)
    return own._replace(rough=np.nan_to_num(own.width / 2, nan=np.inf))


def _times(a: Array, b: Array) -> Array:
    return np.where((a == 0) | (b == 0), 0, a * b)


def _product(a: Range, b: Range) -> Range:
    rough = _times(a.size, b.rough) + _times(b.size + b.rough, a.rough)
    return _hull(*[_times(p, q) for p in a[:2] for q in b[:2]])._replace(rough=rough)


def _through(a: Range, values: Range, is_smooth: Array) -> Range:
    """For a function of `a` with those values. If smooth, its slopes are near their mean."""
    share = np.where(a.rough == 0, 0, 8 * a.rough / a.width)
    return values._replace(rough=np.where(is_smooth, _times(values.width, share), np.inf))


def _is_far_from_zero(a: Range) -> Array:
    return a.size <= _RATIO * a.least


def _quotient(a: Range, b: Range) -> Range:
    inverse = _through(b, _hull(1 / b.low, 1 / b.high), _is_far_from_zero(b))
    bounds = (np.where(b.least > 0, t, end) for t, end in zip(inverse, _ANY, strict=True))
    return _product(a, Range(*bounds))


def _monotone(function: Callable[[Array], Array], *, has_pole: bool = False) -> Any:
    def rule(a: Range) -> Range:
        is_smooth = _is_far_from_zero(a) if has_pole else a.width <= _WIDTH
        return _through(a, _hull(function(a.low), function(a.high)), is_smooth)

    return rule


def _root(a: Range) -> Range:
    """Its own kink is one of a distance at 0, whose slow decay in degree the tests see."""
    low, high = np.sqrt(np.maximum(a.low, 0)), np.sqrt(a.high)
    return Range(low, high, np.fmin(np.sqrt(a.rough), a.rough / low))


def _power(a: Range, b: Range) -> Range:
    size = Range(a.least, a.size, a.rough)
    found = _RULES["exp"](_product(b, _RULES["log"](size)))
    is_mild = (b.width == 0) & (b.low > 0) & (b.low <= _WIDTH)  # like a root or a square
    mild = np.where(b.low < 1, a.rough**b.low, b.low * _times(a.size ** (b.low - 1), a.rough))
    low = np.where(a.low < 0, -found.high, found.low)
    return Range(low, found.high, np.where(is_mild, mild, found.rough))


def _sine(a: Range, shift: float = 0) -> Range:
    """A wave is everywhere, so no test misses it."""
    low, high = a.low + shift, a.high + shift

    def holds(crest: float) -> Array:
        return np.floor((high - crest) / math.tau) >= np.ceil((low - crest) / math.tau)

    ends = _hull(np.sin(low), np.sin(high))
    low, high = (
        np.where(holds(-math.pi / 2), -1, ends.low),
        np.where(holds(math.pi / 2), 1, ends.high),
    )
    return Range(low, high, a.rough)


def _angle(y: Range, x: Range) -> Range:
    distance, is_cut = np.hypot(x.least, y.least), (x.low <= 0) & (y.least == 0)
    ends = _hull(*[np.arctan2(p, q) for p in y[:2] for q in x[:2]])
    is_smooth = ~is_cut & (np.hypot(x.width, y.width) <= _RATIO * distance)
    rough = np.where(is_smooth, (x.rough + y.rough) / distance, np.inf)
    return Range(np.where(is_cut, -math.pi, ends.low), np.where(is_cut, math.pi, ends.high), rough)


def _selected(condition: Range, a: Range, b: Range) -> Range:
    is_true, is_false = condition.least > 0, condition.size == 0
    parts = zip(a, b, _hull(*a[:2], *b[:2]), strict=True)
    return Range(*[np.where(is_true, p, np.where(is_false, q, both)) for p, q, both in parts])


def _larger(a: Range, b: Range) -> Range:
    rough = np.where(a.low >= b.high, a.rough, np.where(b.low >= a.high, b.rough, np.inf))
    return Range(np.maximum(a.low, b.low), np.maximum(a.high, b.high), rough)


def _negative(a: Range) -> Range:
    return Range(-a.high, -a.low, a.rough)


def _bessel_y(a: Range, order: Range) -> Range:
    size = np.abs(special.y1(a.low)) + 1
    return _through(a, Range(-size, size, 0), _is_far_from_zero(a))


def _bessel_k(a: Range, order: Range) -> Range:
    values = _hull(*[special.kv(order.low, end) for end in a[:2]])
    return _through(a, values, _is_far_from_zero(a) & (a.width <= _WIDTH))


def _equal(a: Range, b: Range) -> tuple[Array, Array]:
    return (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high)


_ANY, _ONE = Range(-np.inf, np.inf, np.inf), Range(np.float64(1), np.float64(1), 0)

# The least and the greatest value of the functions that only jump.
_STEPS: dict[str, Callable[..., tuple[Array, Array]]] = {
    "floor": lambda a: (np.floor(a.low), np.floor(a.high)),
    "round": lambda a: (np.rint(a.low), np.rint(a.high)),
    "lt": lambda a, b: (a.high < b.low, a.low < b.high),
    "le": lambda a, b: (a.high <= b.low, a.low <= b.high),
    "eq": _equal,
    "ne": lambda a, b: (~_equal(a, b)[1], ~_equal(a, b)[0]),
}
_RULES: dict[str, Callable[..., Range]] = {
    "add": lambda a, b: Range(a.low + b.low, a.high + b.high, a.rough + b.rough),
    **dict.fromkeys(
        ("sub", "below"), lambda a, b: Range(a.low - b.high, a.high - b.low, a.rough + b.rough)
    ),
    "mul": _product,
    **dict.fromkeys(("div", "quotient", "ratio", "over_root"), _quotient),
    "neg": _negative,
    "abs": lambda a: Range(a.least, a.size, np.where(a.least > 0, a.rough, np.inf)),
    "max": _larger,
    "min": lambda a, b: _negative(_larger(_negative(a), _negative(b))),
    "sqrt": _root,
    "root": _root,
    "inverse_root": lambda a: _quotient(_ONE, _root(a)),
    "pow": _power,
    "exp": _monotone(np.exp),
    "expm1": _monotone(np.expm1),
    "log": _monotone(lambda t: np.log(np.maximum(t, 0)), has_pole=True),
    "log1p": lambda a: _RULES["log"](_RULES["add"](a, _ONE)),
    "sin": _sine,
    "cos": lambda a: _sine(a, math.pi / 2),
    "atan2": _angle,
    "tanh": _monotone(np.tanh),
    "sigmoid": _monotone(special.expit),
    "erf": _monotone(special.erf),
    "erfc": _monotone(special.erfc),
    "select": _selected,
    "detach": lambda a: a,
    "bessel_j": lambda a, order: Range(-1.0, 1.0, a.rough),
    "bessel_y": _bessel_y,
    "bessel_k": _bessel_k,
}

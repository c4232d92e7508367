"""What the parts of a sum cost, in nanoseconds on one core. The figures are from Zen 4.

They only choose among ways that all meet the tolerance, and nothing is timed. So a call repeats bit
for bit at one thread count.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch import backend, paths
from ..formula.graph import Scope, in_order
from ..formula.lowering import lowered
from ..formula.program import parsed
from .gap_kernel import Form, GapKernel, program_of
from .polynomials import HIGHEST_DEGREE, count_terms
from .tables import usual_degree

_MULTIPLY_ADD = 0.027
_OPERATION = 0.055  # of a formula
_SLOW_OPERATIONS = {"sqrt", "root", "div", "exp", "log", "pow", "sin", "cos", "tanh", "erf", "erfc"}
_ROW = 6.0  # to find a pair of boxes, and to add to one's expansion
_POINT = 200.0  # to sort a point, and to take it through both expansions
_LEVEL = 1.5e6  # of torch's calls, which more cores do not shorten
_CORES_OF_A_CARD = 200  # an estimate


class Prices(NamedTuple):
    pair: float  # of points, summed directly
    multiply_add: float  # of one entry of a matrix between boxes, through all channels
    row: float
    least_pairs: int  # between two boxes, below which vectors or threads are mostly idle
    level: float  # what no worker shares, in the same units
    table: float  # the set-up of one, which they share in part, for one of its uses

    def between_boxes(self, ranks: Tensor) -> Tensor:
        return ranks.square() * self.multiply_add + (ranks > 0) * self.row


def prices_of(kernel: GapKernel, like: Tensor, channels: int, tol: float, uses: int) -> Prices:
    """`uses` is how many such sums share the set-up."""
    width, is_card = like.element_size() / 4, backend.name_for(like) == "cuda"
    multiply_add = _MULTIPLY_ADD * width * channels * kernel.inputs * kernel.outputs
    pair = _evaluation(kernel) * width + multiply_add
    if paths.forced == "multipole":
        return Prices(pair, multiply_add=0, row=0, least_pairs=32, level=0, table=0)
    table = len(kernel.components) * _table(kernel.dimension, usual_degree(kernel.dimension, tol))
    cores = _CORES_OF_A_CARD if is_card else torch.get_num_threads()
    least_pairs = 2048 if is_card else 128 if kernel.native else 512
    return Prices(
        pair,
        multiply_add,
        _ROW * channels,
        least_pairs,
        _LEVEL * (1 + 2 / uses) * cores,
        table / uses * (cores if is_card else cores**0.5),
    )


def stricter(prices: Prices, d: int, tol: float, lower: float) -> Prices:
    """The prices at a lower tolerance."""
    growth = _table(d, usual_degree(d, lower)) / _table(d, usual_degree(d, tol))
    return prices._replace(table=prices.table * growth)


def _table(d: int, degree: int) -> float:
    terms = count_terms(d, degree)
    return 7**d * terms * (2300 + 7 * terms)


def affordable_degree(d: int, tol: float, prices: Prices, saving: float) -> int:
    """The highest whose table may pay, where it could spare that much of the direct sum."""
    usual = usual_degree(d, tol)
    degree, each = min(usual + 4 * (4 - d), HIGHEST_DEGREE[d]), prices.table / _table(d, usual)
    while degree < HIGHEST_DEGREE[d] and 0 < each * _table(d, degree + 1) < saving / 4:
        degree += 1
    return degree


@functools.lru_cache(256)
def _evaluation(kernel: GapKernel) -> float:
    if kernel.native is not None:
        slopes = 0.25 if kernel.native.form > Form.VALUE else 0
        return (0.24 if kernel.native.profile < 0 else 0.33) + slopes
    nodes = in_order(parsed(lowered(program_of(kernel, reads_rows=False), is_double=False)).roots)
    pairwise = [node.op for node in nodes if node.scope == Scope.PAIR]
    return _OPERATION * sum(4 if op in _SLOW_OPERATIONS else 1 for op in pairwise)


def may_pay(kernel: GapKernel, prices: Prices, queries: int, sources: int) -> bool:
    """From the sizes alone: whether a tree is likely to beat the direct sum clearly."""
    if prices.level == 0:
        return True
    # Each point has near pairs in some tens of boxes, and the check adds a few queries.
    per_point = _POINT + prices.pair * (200 + 25 * prices.least_pairs**0.5)
    set_up = 4 * prices.level + (3 if kernel.power is None else 1) * prices.table
    return queries * sources * prices.pair > 1.3 * ((queries + sources) * per_point + set_up)

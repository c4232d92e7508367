"""A sum to a tolerance on one mesh.

The layout is chosen for values that are all about equally large, so it can be kept. Its errors are
absolute, so a result that is far smaller than such values would give needs a stricter layout. So
does one that misses the exact sum at a few queries, which guards against rounding.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..dispatch.precision import full_precision
from . import accuracy
from .costs import stricter
from .direct import add_blocks
from .far_field import add_far_field
from .gap_kernel import GapKernel
from .layout import Problem, kept, layout_of
from .tree import Tree

# (x, y, kernel, values), with the mesh's parameters
ExactSum = Callable[[Tensor, Tensor, GapKernel, Tensor], Tensor]

MISSED = "no fast sum met the tolerance at the queries that were checked"

_ATTEMPTS = 3
_SHARE_AT_PROBES = 0.55  # of the tolerance, since they are only a sample
_SHORTFALL = 2  # of a result's size, for which the layouts' errors leave room
_MOST_COST = 0.8  # of the direct sum's
_LEAST_FOR_TF32 = 5e-3


class Declined(Exception):
    """Its text says why the exact sum serves."""


class Summed(NamedTuple):
    out: Tensor
    plan: str


def fast_sum(
    problem: Problem,
    queries: Tree,
    sources: Tree,
    parameters: Tensor | None,
    values: Tensor,
    exact: ExactSum,
    *,
    least: float,
) -> Summed:
    """From (sources, inputs, channels) to (queries, outputs, channels)."""
    kernel, trees, device = problem.kernel, (queries.name, sources.name), values.device
    direct_cost = len(queries.given) * len(sources.given) * problem.prices.pair
    x, y, values = queries.points, sources.points, sources.summed(values)

    probes = accuracy.probes_among(len(x), device)
    at_probes = functools.partial(exact, x[probes], y)

    def measured() -> accuracy.Sizes:
        least = accuracy.least_size(
            kernel, problem.parameters, sources.cube.side, max(len(x), len(y))
        )
        return accuracy.sizes_of(kernel, y, at_probes, least)

    sizes = kept(("sizes", *trees, kernel, problem.parameters), measured, device)
    if not math.isfinite(sum(sizes)):
        raise Declined("the kernel is not finite on all pairs")
    sizes = accuracy.aligned(sizes, kernel, values, at_probes)
    check = accuracy.Check(kernel, values, sizes, at_probes)

    aim, enough = problem, _SHARE_AT_PROBES * problem.tol
    for _ in range(_ATTEMPTS):
        build = functools.partial(layout_of, aim, sizes, queries, sources)
        layout = kept(("layout", *trees, aim, sizes), build, device)
        if layout.cost > _MOST_COST * direct_cost and problem.prices.level > 0:
            raise Declined("a tree saves too little for this kernel on these points")
        out = x.new_zeros(len(x), kernel.outputs, values.shape[2])
        with contextlib.nullcontext() if aim.tol >= _LEAST_FOR_TF32 else full_precision(device):
            add_far_field(layout, x, y, values, out)
        add_blocks(kernel, x, y, parameters, problem.parameters, values, layout.waves, out)
        allowed = _SHORTFALL * problem.tol / aim.tol
        excess = check.excess(out, probes, error=enough, shortfall=allowed, least=least)
        if excess <= 1:
            return Summed(queries.restored(out), layout.name)
        tol = math.ldexp(aim.tol, -math.ceil(math.log2(min(excess, 1e60))) - 1)
        aim = aim._replace(tol=tol, prices=stricter(aim.prices, kernel.dimension, aim.tol, tol))
    raise Declined(MISSED)

"""The number of nodes that guarantees a quadrature error."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ..._common.checks import check_bounds
from .rules import MAX_GAUSS_NODES, NODE_COUNTS, check_rule, nodes_and_weights

_MAX_NODES = 1 << 22
# The error bound times the number of cells, and how many more nodes there are than cells.
_CLOSED_FORMS = {
    "left": (Fraction(1, 2), 0),
    "midpoint": (Fraction(1, 4), 0),
    "trapezoid": (Fraction(1, 4), 1),
}


def quadrature_nodes(
    tolerance: float, lipschitz: float, *, rule: str, bounds: Sequence[float] = (0.0, 1.0)
) -> int:
    """The fewest nodes with which `rule` errs by less than `tolerance` on an interval.

    The guarantee covers every integrand with the Lipschitz constant `lipschitz`. For an Urysohn
    integrand G(u(t), x, t) that is sup|dG/du| sup|u'| + sup|dG/dt|; sampled suprema make the result
    an estimate. The bound is lipschitz * integral |t - a - (sum of the weights up to t)| dt.

    >>> fh.quadrature_nodes(0.16, 3.0, rule="left")
    10
    """
    check_rule(rule)
    ((low, high),) = check_bounds(bounds, 1)
    if not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance is {tolerance!r}, but it must be positive and finite.")
    if not 0 <= lipschitz < math.inf:
        raise ValueError(f"lipschitz is {lipschitz!r}, but it must be finite and at least 0.")
    # Decimal values, so that a bound equal to the tolerance as typed does not pass by rounding.
    slope, length, allowed = (Fraction(str(float(x))) for x in (lipschitz, high - low, tolerance))
    demand = slope * length**2 / allowed
    if rule in _CLOSED_FORMS:
        constant, extra = _CLOSED_FORMS[rule]
        return math.floor(constant * demand) + 1 + extra

    least, step = NODE_COUNTS[rule]
    most = MAX_GAUSS_NODES if rule == "gauss" else _MAX_NODES

    def excess(count: int) -> Fraction:
        if count > most:
            raise ValueError(
                f"tolerance {tolerance!r} needs more than {most} nodes of rule {rule!r}. Raise it, "
                "or use 'midpoint', which has the best guarantee for Lipschitz integrands."
            )
        return demand * Fraction(_unit_bound(rule, count))

    count = least + 32 * step
    for _ in range(2):  # the bound is nearly inverse to the count
        count = least + max(0, math.ceil((count * excess(count) - least) / step)) * step
    while excess(count) >= 1:
        count += step
    while count > least and excess(count - step) < 1:
        count -= step
    return count


def _unit_bound(rule: str, count: int) -> float:
    nodes, weights = nodes_and_weights(rule, count)
    reached = np.r_[0, np.cumsum(weights)]
    start, end = np.r_[0, nodes] - reached, np.r_[nodes, 1] - reached
    return float(np.sum(end * np.abs(end) - start * np.abs(start)) / 2)

"""The options that `kernel_integral` shares with the operator, the layers and the solvers."""

from typing import Any

from ..._common.checks import check_count, check_flag, check_positive
from ...kernels.description import Description
from ...kernels.kernel import Kernel
from .geometry import Reach, Tolerance
from .neighbors import Neighbors
from .searching import checked_periodic

REDUCTIONS = ("sum", "mean", "logsumexp", "max", "argmax")


def checked_reach(
    causal: Any = False,
    radius: Any = None,
    neighbors: Any = None,
    skip_self: Any = False,
    count: Any = None,
    periodic: Any = False,
    reduce: Any = "sum",
) -> Reach:
    if not isinstance(causal, bool) and causal != "strict":
        raise ValueError(f"causal is {causal!r}, but it must be False, True or 'strict'.")
    check_flag("skip_self", skip_self)
    if not isinstance(reduce, str) or reduce not in REDUCTIONS:
        raise ValueError(f"reduce is {reduce!r}, but it must be one of {', '.join(REDUCTIONS)}.")
    radius = None if radius is None else check_positive("radius", radius)
    count = None if count is None else check_count("count", count)
    periodic = checked_periodic(periodic)
    if neighbors is not None:
        if radius is not None:
            raise ValueError(f"radius is {radius}, and neighbors is given too. Pass only one.")
        if not isinstance(neighbors, Neighbors):
            raise TypeError(
                f"neighbors is a {type(neighbors).__name__}, but it must come from "
                "fh.find_neighbors or fh.Neighbors.from_edges."
            )
        periodic = periodic or neighbors._facts.periodic or False
    if causal and periodic:
        raise ValueError(
            f"causal is {causal!r} and periodic is {periodic}, but on a periodic axis no point "
            "comes before another. Pass only one; a kernel can be 0 at later times by itself."
        )
    return Reach(causal, radius, neighbors, skip_self, count, periodic, reduce)


def checked_tolerance(tol: Any) -> Tolerance | None:
    if tol is not None and check_positive("tol", tol) >= 1:
        raise ValueError(f"tol is {tol}, but a relative error must be below 1.")
    return None if tol is None else Tolerance(float(tol))


def check_posed(
    kernel: Kernel, description: Description, reach: Reach, *, has_edge_values: bool
) -> None:
    """Raises unless the kernel suits the options."""
    if reach.reduce != "sum" and description.ties_sources:
        raise ValueError(
            f"reduce is {reach.reduce!r}, but this {type(kernel).__name__} weights its sources "
            "itself. Leave reduce at 'sum'."
        )
    if description.reads_edges and not has_edge_values:
        raise ValueError(
            f"edge_values is None, but this {type(kernel).__name__} has the input 'edge'. Pass "
            "them with neighbors, to kernel_integral or to a call of an operator or a layer."
        )
    if has_edge_values and not description.reads_edges:
        raise ValueError(
            f"edge_values is given, but this {type(kernel).__name__} does not read them. Use "
            "fh.kernels.MLP with 'edge' among its inputs."
        )

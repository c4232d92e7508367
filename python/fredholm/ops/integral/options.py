"""The options that `kernel_integral` shares with the operator, the layers and the solvers."""

from typing import Any

import torch
from torch import Tensor

from ..._common.checks import check_count, check_flag, check_positive
from ...domains import Domain
from ...kernels.description import Description
from ...kernels.kernel import Kernel
from .geometry import Reach, Tolerance
from .near.cells import cell_dimension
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
    singular: Any = False,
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
        periodic = _as_searched(periodic, neighbors._facts.periodic)
    if causal and periodic:
        raise ValueError(
            f"causal is {causal!r} and periodic is {periodic}, but on a periodic axis no point "
            "comes before another. Pass only one; a kernel can be 0 at later times by itself."
        )
    reach = Reach(causal, radius, neighbors, skip_self, count, periodic, reduce, singular)
    check_flag("singular", singular)
    if singular and (other := _against_singular(reach)) is not None:
        remedy = "Use fh.kernels.Abel" if causal else "Pass only one"
        raise ValueError(f"singular is True, but {other} is given too. {remedy}.")
    return reach


def _against_singular(reach: Reach) -> str | None:
    given = {
        "causal": reach.causal,
        "skip_self": reach.skip_self,
        "neighbors": reach.neighbors is not None,
        "count": reach.nearest,
        "reduce": reach.reduce != "sum",
    }
    return next(iter([name for name, value in given.items() if value]), None)


def may_be_singular(description: Description, domain: Domain, reach: Reach) -> bool:
    """`is_singular`, as far as that can be told without reading a tensor."""
    is_layer = (
        description.layer is not None or description.holds_layer
    ) and description.is_linear_after_g
    has_cells = bool(domain._rules) or getattr(domain, "_cells", None) is not None
    return reach.singular or (is_layer and has_cells and _against_singular(reach) is None)


def is_singular(description: Description, domain: Domain, reach: Reach, like: Tensor) -> bool:
    """Whether the sum gets a correction. Layer potentials do unasked, unless on a wire in space."""
    if not may_be_singular(description, domain, reach):
        return False
    is_capturing = like.is_cuda and torch.cuda.is_current_stream_capturing()
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_capturing or like.is_mps:
        raise RuntimeError(
            "a singular kernel's set-up reads its mesh in float64, which a whole graph, an export "
            "and MPS cannot. Allow a graph break, or pass skip_self=True for the plain sum."
        )
    dimension = cell_dimension(domain)
    if not reach.singular:
        return dimension is not None and (
            dimension > 1 or domain._dimension == 2 or bool(domain._is_plane_curve)
        )
    if dimension is None:
        raise ValueError(
            f"singular is True, but the domain {domain} has no cells of 1 to 3 dimensions. Use "
            "Points.from_mesh or a Grid with several nodes on each axis, or pass skip_self=True."
        )
    if not description.is_linear_after_g or description.ties_sources:
        raise ValueError(
            f"singular is True, but this {type(description.kernel).__name__} is not k(x, y) times "
            "a function of u(y). Write it with fh.kernels.Linear, inside Hammerstein if need be."
        )
    return True


def _as_searched(
    periodic: bool | tuple[bool, ...], searched: tuple[bool, ...]
) -> bool | tuple[bool, ...]:
    flags = (True,) * len(searched) if periodic is True else periodic
    if flags and searched and searched != flags:
        raise ValueError(
            f"periodic is {periodic}, but neighbors was searched with periodic={searched}, so it "
            "lacks the pairs across the faces. Pass the same periodic to fh.find_neighbors."
        )
    return periodic or (any(searched) and searched)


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

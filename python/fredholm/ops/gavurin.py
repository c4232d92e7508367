"""The integral of an operator-valued map along a segment between functions."""

from collections.abc import Callable

from torch import Tensor

from .._common.checks import check_real, holds_without_waiting, widened
from ..domains import Domain, Grid
from ..domains.domain import check_domain, check_one_mesh

_GAUSS = Grid(8, rule="gauss")


def gavurin_integral(
    field: Callable[[Tensor, Tensor], Tensor],
    start: Tensor,
    end: Tensor,
    *,
    quadrature: Domain = _GAUSS,
) -> Tensor:
    """The integral of R(start + t h)[h] over t, where h = end - start.

    Args:
        field: maps (u, h) to R(u)[h]. It is called once per node, on tensors shaped like `end`. If
            R is the derivative of T, as from `torch.func.jvp`, the result is T(end) - T(start).
        start: shaped like `end`, or a batch of one.
        quadrature: the nodes t and their weights; by default 8 Gauss nodes on [0, 1]. For Taylor's
            remainder, use `fh.Points` whose weights include 1 - t.

    >>> fh.gavurin_integral(lambda u, h: 3 * u**2 * h, torch.ones(1), torch.tensor([2.0]))
    tensor([7.])
    """
    if not callable(field):
        raise TypeError(f"field is {field!r}, but it must be a function of (u, h).")
    check_real("start", start)
    check_real("end", end)
    if (start.dtype, start.device) != (end.dtype, end.device) or start.shape not in (
        end.shape,
        (1, *end.shape[1:]),
    ):
        raise ValueError(
            f"start is {tuple(start.shape)} of {start.dtype} on {start.device}, but end is "
            f"{tuple(end.shape)} of {end.dtype} on {end.device}. Make them alike; start may be a "
            "batch of one."
        )
    check_domain("quadrature", quadrature)
    check_one_mesh("all samples", quadrature)
    if quadrature._dimension != 1 or quadrature.shape[0] == 0:
        raise ValueError(f"quadrature is {quadrature}, but it must have nodes on one axis.")
    step, total = end - start, None
    nodes, weights = quadrature._coordinates(end).flatten(), quadrature._measure(end).flatten()
    is_whole = holds_without_waiting(weights != 0)
    nodes = nodes.where(weights != 0, nodes[weights.argmax()].detach())  # the field may be singular
    for t, weight in zip(nodes, weights, strict=True):
        term = field(start.addcmul(t, step).to(end.dtype), step)
        check_real("the result of field", term)
        part = widened(term) if is_whole else widened(term).where(weight != 0, 0)
        total = weight * part if total is None else total.addcmul(weight, part)
    assert total is not None
    return total.to(term.dtype)

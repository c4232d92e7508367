"""out[i, r] = sum_j factor_ij profile(|scale (x_i - y_j)|²) values[j, r], on each mesh.

The kernel is symmetric, so the gradient of the values is this op with both sides exchanged. Those
of the points and the scale are multiples of `radial_moments`, which csrc/integral/args.h defines.
All further derivatives are formulas.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.profiles import PROFILES, profile, profile_slope
from ..dispatch import probe
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe
from ..dispatch.registration import Needs, Op, Shape, Tangents, define, expect
from ..search.radius import reverse_graph
from . import radial_matmul
from .pairs import SCHEMA, Pairs
from .radial_formulas import Parts, RadialFormula
from .radial_native import run_radial

_PAIR_TENSORS = SCHEMA.count("Tensor")


def _pairs_and_profile(rest: Sequence[Any]) -> tuple[Pairs, str]:
    """From the arguments after the values."""
    return Pairs(*rest[:_PAIR_TENSORS]), rest[_PAIR_TENSORS]


def _tensors_of(pairs: Pairs) -> tuple[Tensor | None, ...]:
    return pairs.query_keys, pairs.source_keys, pairs.offsets, pairs.indices


def _shape(x: Tensor, y: Tensor, scale: Tensor, values: Tensor, *rest: Any) -> Shape:
    pairs, name = _pairs_and_profile(rest)
    if (
        x.dim() != 3
        or values.dim() != 3
        or name not in PROFILES
        or (pairs.offsets is not None and x.shape[0] != 1)
    ):
        raise ValueError(
            f"x has shape {tuple(x.shape)} and values {tuple(values.shape)}, which do not suit "
            f"a sum of {name!r}."
        )
    expect("y", y, (x.shape[0], values.shape[1], x.shape[2]))
    expect("scale", scale, x.shape[2:])
    expect("values", values, (*y.shape[:2], values.shape[2]))
    pairs.check(x.shape[0], x.shape[1], y.shape[1])
    return (*x.shape[:2], values.shape[2])


def _moments_shape(grad: Tensor, x: Tensor, *rest: Any) -> Shape:
    expect("grad", grad, _shape(x, *rest))
    return (*x.shape[:2], 2 * x.shape[2])


def _native(
    grad: Tensor | None, x: Tensor, y: Tensor, scale: Tensor, values: Tensor, *rest: Any
) -> Tensor:
    return run_radial(grad, x, y, scale, values, *_pairs_and_profile(rest))


def _matmul(
    grad: Tensor | None, x: Tensor, y: Tensor, scale: Tensor, values: Tensor, *rest: Any
) -> Tensor | None:
    pairs, name = _pairs_and_profile(rest)
    if pairs.offsets is not None:  # a graph's sum is no dense product
        return None
    if grad is None:
        return radial_matmul.radial_sum(x, y, scale, values, pairs, name)
    return radial_matmul.radial_moments(grad, x, y, scale, values, pairs, name)


def _order(x: Tensor, y: Tensor, scale: Tensor, values: Tensor, *rest: Any) -> tuple[str, ...]:
    """A trial times a slice, where a sum over all pairs may win. For a compact profile it would
    lose by far on the whole, since only the native path skips what lies outside the support.
    """
    is_sliced = len(x) * x.shape[1] * y.shape[1] > 4 * probe.MOST_NUMBERS
    _, name = _pairs_and_profile(rest)
    return ("native",) if is_sliced and name == "wendland" else ("native", "matmul")


def _cut(x: Tensor, y: Tensor, scale: Tensor, values: Tensor, *rest: Any) -> tuple[Any, ...]:
    (pairs, _), rows = _pairs_and_profile(rest), values.shape[2]
    most = probe.MOST_NUMBERS // rows if pairs.offsets is not None else 4 * probe.MOST_NUMBERS
    pairs, m, n = pairs.leading(x.shape[1], y.shape[1], most // len(x))
    return (x[:, :m], y[:, :n], scale, values[:, :n], *_tensors_of(pairs), *rest[_PAIR_TENSORS:])


def _cut_moments(grad: Tensor, *args: Any) -> tuple[Any, ...]:
    x, *others = _cut(*args)
    return (grad[:, : x.shape[1]], x, *others)


def _reference(x: Tensor, y: Tensor, scale: Tensor, values: Tensor, *rest: Any) -> Tensor:
    pairs, name = _pairs_and_profile(rest)
    out = x.new_zeros(*x.shape[:2], values.shape[2])
    for tile in pairs.tiles(
        x, y, 4 * x.shape[2] + (0 if pairs.offsets is None else values.shape[2])
    ):
        s = ((tile.at_queries(x) - tile.at_sources(y)) * scale).square().sum(-1, keepdim=True)
        k = tile.weighted(profile(name, s))
        out = tile.add_to_queries(out, torch.einsum("sijr,sijr->sir", k, tile.at_sources(values)))
    return out


def _moments_reference(
    grad: Tensor, x: Tensor, y: Tensor, scale: Tensor, values: Tensor, *rest: Any
) -> Tensor:
    pairs, name = _pairs_and_profile(rest)
    out = x.new_zeros(*x.shape[:2], 2 * x.shape[2])
    for tile in pairs.tiles(
        x, y, 4 * x.shape[2] + (0 if pairs.offsets is None else values.shape[2])
    ):
        d = tile.at_queries(x) - tile.at_sources(y)
        k = tile.weighted(profile_slope(name, (d * scale).square().sum(-1, keepdim=True)))
        dots = torch.einsum("sijr,sijr->sij", tile.at_queries(grad), tile.at_sources(values))
        first = k * dots[..., None] * d
        out = tile.add_to_queries(out, torch.cat([first.sum(2), (first * d).sum(2)], -1))
    return out


def _exchanged(pairs: Pairs, sources: int, symmetric: bool) -> Sequence[Tensor | None]:
    def backwards(keys: Tensor | None) -> Tensor | None:
        if keys is None:
            return None
        order, shares = keys.chunk(2, -1)
        return torch.cat([-order, shares], -1)

    graph = (pairs.offsets, pairs.indices)
    if pairs.offsets is not None and not symmetric:
        graph = reverse_graph(*graph, sources)
    return (backwards(pairs.source_keys), backwards(pairs.query_keys), *graph)


def _vjp(
    needs: Needs,
    grad: Tensor,
    x: Tensor,
    y: Tensor,
    scale: Tensor,
    values: Tensor,
    *rest: Any,
) -> tuple[Tensor | None, ...] | None:
    if needs.query_keys or needs.source_keys:
        return None
    (pairs, name), symmetric = _pairs_and_profile(rest), rest[-1]
    grad_x = grad_y = grad_scale = grad_values = None
    if needs.x or (needs.scale and not needs.y):
        first, second = radial_moments(grad, x, y, scale, values, *_tensors_of(pairs), name).chunk(
            2, -1
        )
        grad_x = 2 * first * scale * scale if needs.x else None
    if needs.y or needs.values:
        exchanged = _exchanged(pairs, y.shape[1], symmetric)
    if needs.y:
        first, second = radial_moments(values, y, x, scale, grad, *exchanged, name).chunk(2, -1)
        grad_y = 2 * first * scale * scale
    if needs.scale:
        grad_scale = 2 * second.sum((0, 1)) * scale
    if needs.values:
        grad_values = radial(y, x, scale, grad, *exchanged, name, symmetric)
    return grad_x, grad_y, grad_scale, grad_values, None, None, None, None


def _as_formula(wanted: Sequence[Any], args: Sequence[Any]) -> RadialFormula:
    """For the arguments of `radial_moments`."""
    count = len(Parts._fields)
    *graph, name = args[count:]
    return RadialFormula(Parts(*args[:count]), graph, name, Parts(*wanted[:count]))


def _moments_vjp(needs: Needs, cotangent: Tensor, *args: Any) -> tuple[Any, ...]:
    wanted = Parts(*needs[: len(Parts._fields)])
    return *_as_formula(wanted, args).pulled_back(cotangent, wanted), None, None


def _moments_jvp(tangents: Tangents, *args: Any) -> Tensor:
    moved = Parts(*tangents[: len(Parts._fields)])
    return _as_formula([t is not None for t in moved], args).pushed_forward(moved)


def _jvp(
    tangents: Tangents, x: Tensor, y: Tensor, scale: Tensor, values: Tensor, *rest: Any
) -> Tensor:
    if all(tangent is None for tangent in tangents._replace(values=None)):
        return radial(x, y, scale, tangents.values, *rest)
    *others, _symmetric = rest
    return _moments_jvp((None, *tangents), None, x, y, scale, values, *others)


_ARGUMENTS = f"Tensor x, Tensor y, Tensor scale, Tensor values, {SCHEMA}, str profile"

radial: Op = define(
    f"radial({_ARGUMENTS}, bool symmetric) -> Tensor",  # whether the graph is its own reverse
    shapes=_shape,
    compute=Choice(
        "radial",
        _reference,
        {"native": partial(_native, None), "matmul": partial(_matmul, None)},
        Probe(_cut, data=(3,)),
        _order,
    ),
    vjp=_vjp,
    jvp=_jvp,
)
radial_moments: Op = define(
    f"radial_moments(Tensor grad, {_ARGUMENTS}) -> Tensor",
    shapes=_moments_shape,
    compute=Choice(
        "radial_moments",
        _moments_reference,
        {"native": _native, "matmul": _matmul},
        Probe(_cut_moments, data=(0, 4)),
        lambda grad, *args: _order(*args),
    ),
    vjp=_moments_vjp,
    jvp=_moments_jvp,
)

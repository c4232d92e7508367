"""out[i, r] = sum_j factor_ij profile(|scale (x_i - y_j)|²) values[j, r], on each mesh.

The kernel is symmetric, so the gradient of the values is this op with both sides exchanged. Those
of the points and the scale are multiples of `radial_moments`, which csrc/integral/args.h defines.
All further derivatives are formulas.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.profiles import PROFILES, profile, profile_slope
from ..dispatch import probe
from ..dispatch.autograd import Gradients, Needs, Tangents
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe
from ..dispatch.registration import Shape, define, expect
from ..pairs import Pairs
from ..search.radius import reverse_graph
from . import matmul
from .formulas import Parts, RadialFormula
from .native import run_radial


class Radial(NamedTuple):
    x: Tensor
    y: Tensor
    scale: Tensor
    values: Tensor
    query_keys: Tensor | None
    source_keys: Tensor | None
    offsets: Tensor | None
    indices: Tensor | None
    profile: str
    is_symmetric: bool = False  # whether the graph is its own reverse

    @property
    def pairs(self) -> Pairs:
        return Pairs(self.query_keys, self.source_keys, self.offsets, self.indices)

    def parts(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Pairs, str]:
        return self.x, self.y, self.scale, self.values, self.pairs, self.profile

    def exchanged(self, values: Tensor) -> "Radial":
        """The sum of values at the queries, over the same pairs."""

        def backwards(keys: Tensor | None) -> Tensor | None:
            if keys is None:
                return None
            order, shares = keys.chunk(2, -1)
            return torch.cat([-order, shares], -1)

        keys = (backwards(self.source_keys), backwards(self.query_keys))
        graph = (self.offsets, self.indices)
        if self.offsets is not None and not self.is_symmetric:
            graph = reverse_graph(*graph, self.y.shape[1])
        options = (self.profile, self.is_symmetric)
        return Radial(self.y, self.x, self.scale, values, *keys, *graph, *options)


class _Moments(NamedTuple):
    grad: Tensor
    of: Radial


def _shape(a: Radial) -> Shape:
    x, y, scale, values, pairs, name = a.parts()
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


def _moments_shape(b: _Moments) -> Shape:
    expect("grad", b.grad, _shape(b.of))
    return (*b.of.x.shape[:2], 2 * b.of.x.shape[2])


def _matmul(a: Radial, grad: Tensor | None = None) -> Tensor | None:
    if a.offsets is not None:  # a graph's sum is no dense product
        return None
    return (
        matmul.radial_sum(*a.parts()) if grad is None else matmul.radial_moments(grad, *a.parts())
    )


def _order(a: Radial) -> tuple[str, ...]:
    """A trial times a slice, where a sum over all pairs may win. For a compact profile it would
    lose by far on the whole, since only the native path skips what lies outside the support.
    """
    is_sliced = len(a.x) * a.x.shape[1] * a.y.shape[1] > 4 * probe.MOST_NUMBERS
    return ("native",) if is_sliced and a.profile == "wendland" else ("native", "matmul")


def _cut(a: Radial) -> Radial:
    x, y, scale, values, pairs, name = a.parts()
    most = 4 * probe.MOST_NUMBERS if a.offsets is None else probe.MOST_NUMBERS // values.shape[2]
    pairs, m, n = pairs.leading(x.shape[1], y.shape[1], most // len(x))
    return Radial(x[:, :m], y[:, :n], scale, values[:, :n], *pairs[:4], name)


def _cut_moments(b: _Moments) -> _Moments:
    some = _cut(b.of)
    return _Moments(b.grad[:, : some.x.shape[1]], some)


def _reference(a: Radial) -> Tensor:
    x, y, scale, values, pairs, name = a.parts()
    out = x.new_zeros(*x.shape[:2], values.shape[2])
    for tile in pairs.tiles(
        x, y, 4 * x.shape[2] + (0 if pairs.offsets is None else values.shape[2])
    ):
        s = ((tile.at_queries(x) - tile.at_sources(y)) * scale).square().sum(-1, keepdim=True)
        k = tile.weighted(profile(name, s))
        out = tile.add_to_queries(out, torch.einsum("sijr,sijr->sir", k, tile.at_sources(values)))
    return out


def _moments_reference(b: _Moments) -> Tensor:
    grad, (x, y, scale, values, pairs, name) = b.grad, b.of.parts()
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


def _vjp(a: Radial, needs: Needs, grad: Tensor) -> Gradients | None:
    if needs.query_keys or needs.source_keys:
        return None
    found, scale = {}, a.scale
    if needs.x or (needs.scale and not needs.y):
        first, second = radial_moments(grad, a).chunk(2, -1)
        found["x"] = 2 * first * scale * scale if needs.x else None
    if needs.y or needs.values:
        back = a.exchanged(grad)
    if needs.y:
        first, second = radial_moments(a.values, back).chunk(2, -1)
        found["y"] = 2 * first * scale * scale
    if needs.scale:
        found["scale"] = 2 * second.sum((0, 1)) * scale
    if needs.values:
        found["values"] = radial(*back)
    return found


def _as_formula(a: Radial, grad: Tensor | None, wanted: Parts) -> RadialFormula:
    tensors = Parts(grad, a.x, a.y, a.scale, a.values, a.query_keys, a.source_keys)
    return RadialFormula(tensors, (a.offsets, a.indices), a.profile, wanted)


def _parts(by_tensor: Needs | Tangents) -> Parts:
    return Parts(*[getattr(by_tensor, name, None) for name in Parts._fields])


def _moments_vjp(b: _Moments, needs: Needs, cotangent: Tensor) -> Gradients:
    return _as_formula(b.of, b.grad, _parts(needs)).pulled_back(cotangent, _parts(needs))


def _jvp(a: Radial, tangents: Tangents, grad: Tensor | None = None) -> Tensor:
    """With `grad`, that of the moments."""
    moved = _parts(tangents)
    if grad is None and all(t is None for t in moved._replace(values=None)):
        return radial(*a._replace(values=moved.values))
    return _as_formula(a, grad, Parts(*[t is not None for t in moved])).pushed_forward(moved)


radial = define(
    "radial",
    Radial,
    shapes=_shape,
    compute=Choice(
        "radial",
        _reference,
        {"native": lambda a: run_radial(None, *a.parts()), "matmul": _matmul},
        Probe(_cut, data=("values",)),
        _order,
    ),
    vjp=_vjp,
    jvp=_jvp,
)
radial_moments = define(
    "radial_moments",
    _Moments,
    shapes=_moments_shape,
    compute=Choice(
        "radial_moments",
        _moments_reference,
        {
            "native": lambda b: run_radial(b.grad, *b.of.parts()),
            "matmul": lambda b: _matmul(b.of, b.grad),
        },
        Probe(_cut_moments, data=("grad", "values")),
        lambda b: _order(b.of),
    ),
    vjp=_moments_vjp,
    jvp=lambda b, tangents: _jvp(b.of, tangents, b.grad),
)

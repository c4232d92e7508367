"""The sum over pairs of a network k(query_part[i] + source_part[j]), times the sources' values.

Values of shape (samples, sources, groups, features of k) give
    out[s, i, g, o] = sum_j factor_ij k[s, i, j, o] values[s, j, g, o].
With values of shape (samples, sources, groups), k gets the constant 1 as a last feature, and
    out[s, i, g, o] = sum_j factor_ij k[s, i, j, o] values[s, j, g].

Stage 0 is an activation, and each later one a map and an activation, as in stages.py. `weights`
holds their matrices end to end. On a graph, `edge_values` of shape (1 or samples, edges, features)
may be stage 0, and the parts are then added before the activation of stage 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch import backend, probe
from ..dispatch.autograd import Gradients, Needs, Tangents
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe
from ..dispatch.registration import Shape, define, expect
from ..pointwise.activation import activation_slope, has_kink
from . import matmul, native
from .arguments import STEPPED, NetworkSum
from .steps import Stepped, network_curvature, network_tangent


class _Backward(NamedTuple):
    grad: Tensor
    of: NetworkSum
    need_values: bool
    need_edges: bool = False


def _shape(s: NetworkSum) -> Shape:
    s.check()
    return s.shape


def _backward_shapes(b: _Backward) -> list[Shape]:
    expect("grad", b.grad, _shape(b.of))
    return b.of.gradient_shapes(need_values=b.need_values, need_edges=b.need_edges)


def _reference(s: NetworkSum) -> Tensor:
    out = s.values.new_zeros(s.shape)
    for tile in s.tiles():
        k = s.stages(tile)[1][-1]
        out = tile.add_to_queries(out, torch.einsum("sijo,sijgo->sigo", *s.terms(tile, k)))
    return out


def _backward_reference(b: _Backward) -> tuple[Tensor, ...]:
    grad, s, need_values, need_edges = b
    shapes = s.gradient_shapes(need_values=need_values, need_edges=need_edges)
    of_queries, of_sources, of_values, of_weights, of_edges = map(grad.new_zeros, shapes)
    later = s.later_stages()
    for tile in s.tiles():
        before, after = s.stages(tile)
        k, values = s.terms(tile, after[-1])
        upstream = tile.at_queries(grad)
        if need_values:
            terms = torch.einsum(f"sijo,sijgo->sijg{'o' * s.per_feature}", k, upstream)
            of_values = tile.add_to_sources(of_values, terms)
        delta = tile.weighted(
            torch.einsum("sijgo,sijgo->sijo", upstream[..., : s.widths[-1]], values)
        )
        own = [grad.new_zeros(0)]
        for at in reversed(range(len(s.widths))):
            delta = delta * activation_slope(before[at], s.activations[at], s.slopes[at])
            if at == s.entry:
                of_queries = tile.add_to_queries(of_queries, delta.sum(2))
                of_sources = tile.add_to_sources(of_sources, delta)
            if at > 0:
                stage, inputs, flat = later[at - 1], after[at - 1], delta.flatten(0, 2)
                own = [stage.of_weights(inputs.flatten(0, 2), flat), stage.of_bias(flat), *own]
                delta = stage.pulled(inputs, delta)
        of_weights = of_weights + torch.cat(own)
        if s.entry and need_edges:
            of_edges = of_edges + s.at_edges(tile, delta)
    return of_queries, of_sources, of_values, of_weights, of_edges


def _native(s: NetworkSum) -> Tensor | None:
    return native.forward(s, backend.precision_for(s.values, s.precision))


def _backward_native(b: _Backward) -> tuple[Tensor, ...] | None:
    precision = backend.precision_for(b.grad, b.of.precision)
    return native.backward(
        b.grad, b.of, precision, need_values=b.need_values, need_edges=b.need_edges
    )


def _cut(s: NetworkSum) -> NetworkSum:
    (samples, queries), sources = s.query_part.shape[:2], s.values.shape[1]
    most = 8 * probe.MOST_NUMBERS // (samples * max(*s.widths, s.shape[2] * s.shape[3]))
    pairs, m, n = s.pairs.leading(queries, sources, most)
    edges = 0 if pairs.indices is None else len(pairs.indices)
    edge_values = None if s.edge_values is None else s.edge_values[:, :edges]
    tensors = (s.query_part[:, :m], s.source_part[:, :n], s.values[:, :n], s.weights, edge_values)
    return NetworkSum._make((*tensors, *pairs[:5], *s[len(STEPPED) + 5 :]))


def _cut_backward(b: _Backward) -> _Backward:
    some = _cut(b.of)
    return b._replace(grad=b.grad[:, : some.query_part.shape[1]], of=some)


def _reaches_pairs(flags: Needs | Tangents) -> bool:
    """Whether a derivative in the factors of the pairs is wanted, which only the twin gives."""
    own = (flags.query_keys, flags.source_keys, flags.factors)
    return any(flag is not None and flag is not False for flag in own)


def _stepped(s: NetworkSum, changes: Sequence[Tensor | None]) -> Stepped:
    """With zeros for the changes that are missing or empty. The last two may stay None."""
    *parts, weights, edges = (
        None if t is None or t.numel() == 0 else t for t in changes[: len(STEPPED)]
    )
    a, b, c = (
        torch.zeros_like(own) if t is None else t for t, own in zip(parts, s[:3], strict=True)
    )
    return Stepped(a, b, c, weights, edges, s)


def _vjp(s: NetworkSum, needs: Needs, grad: Tensor) -> Gradients | None:
    if _reaches_pairs(needs):
        return None
    return dict(zip(STEPPED, _backward(grad, s, needs.values, needs.edge_values), strict=True))


def _jvp(s: NetworkSum, tangents: Tangents) -> Tensor | None:
    return None if _reaches_pairs(tangents) else network_tangent(*_stepped(s, tangents))


def _backward_vjp(b: _Backward, needs: Needs, *cotangents: Tensor) -> Gradients | None:
    if _reaches_pairs(needs):
        return None
    stepped, found = _stepped(b.of, cotangents), {}
    if any(getattr(needs, name) for name in STEPPED):
        found = dict(zip(STEPPED, network_curvature(b.grad, stepped), strict=True))
    return found | {"grad": network_tangent(*stepped) if needs.grad else None}


def _backward_jvp(b: _Backward, tangents: Tangents) -> tuple[Tensor, ...] | None:
    if _reaches_pairs(tangents):
        return None
    bent = list(network_curvature(b.grad, _stepped(b.of, tangents[1:])))
    bent[2] = bent[2] if b.need_values else b.grad.new_zeros(0)
    bent[4] = bent[4] if b.need_edges else b.grad.new_zeros(0)
    if tangents.grad is None:
        return tuple(bent)
    return tuple(map(torch.add, bent, _backward(*b._replace(grad=tangents.grad))))


network = define(
    "network",
    NetworkSum,
    shapes=_shape,
    compute=Choice(
        "network",
        _reference,
        {"native": _native, "matmul": matmul.forward},
        Probe(_cut, data=STEPPED),
    ),
    vjp=_vjp,
    jvp=_jvp,
)
_backward = define(
    "network_backward",
    _Backward,
    outputs=len(STEPPED),
    shapes=_backward_shapes,
    compute=Choice(
        "network_backward",
        _backward_reference,
        {
            "native": _backward_native,
            "matmul": lambda b: matmul.backward(
                b.grad, b.of, need_values=b.need_values, need_edges=b.need_edges
            ),
        },
        Probe(
            _cut_backward,
            data=("grad", *STEPPED),
            jumps=lambda b: any(map(has_kink, b.of.activations)),
        ),
    ),
    vjp=_backward_vjp,
    jvp=_backward_jvp,
)

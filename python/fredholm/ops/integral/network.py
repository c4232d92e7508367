"""The sum over pairs of a network k(query_part[i] + source_part[j]), times the sources' values.

Values of shape (samples, sources, groups, features of k) give
    out[s, i, g, o] = sum_j factor_ij k[s, i, j, o] values[s, j, g, o].
With values of shape (samples, sources, groups), k gets the constant 1 as a last feature, and
    out[s, i, g, o] = sum_j factor_ij k[s, i, j, o] values[s, j, g].

Stage 0 is an activation, and each later one a linear map and an activation. `weights` holds their
(inputs + 1, outputs) matrices end to end, each with its bias as the last row.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..activation import activation_slope, has_kink
from ..dispatch import backend, probe
from ..dispatch.choice import Choice
from ..dispatch.precision import check_precision
from ..dispatch.probe import Probe
from ..dispatch.registration import Needs, Shape, Tangents, define, expect
from . import network_matmul, network_native
from .network_steps import STEPPED, network_curvature, network_tangent
from .network_sum import ARGUMENTS, parse


def _shape(*args: Any) -> Shape:
    s = parse(args)
    check_precision(args[-1])
    s.check()
    return s.shape


def _backward_shapes(grad: Tensor, *args: Any) -> list[Shape]:
    *others, need_values, precision = args
    expect("grad", grad, _shape(*others, precision))
    return parse(args).gradient_shapes(need_values=need_values)


def _reference(*args: Any) -> Tensor:
    s = parse(args)
    out = s.values.new_zeros(s.shape)
    for tile in s.tiles():
        k = s.stages(tile)[1][-1]
        out = tile.add_to_queries(out, torch.einsum("sijo,sijgo->sigo", *s.factors(tile, k)))
    return out


def _backward_reference(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    s, (*_, need_values, _) = parse(args), args
    grad_queries, grad_sources, grad_values = (torch.zeros_like(t) for t in args[:3])
    matrices = s.matrices()
    grad_matrices = [torch.zeros_like(matrix) for matrix in matrices]
    for tile in s.tiles():
        before, after = s.stages(tile)
        k, values = s.factors(tile, after[-1])
        upstream = tile.at_queries(grad)
        if need_values:
            terms = torch.einsum(f"sijo,sijgo->sijg{'o' * s.per_feature}", k, upstream)
            grad_values = tile.add_to_sources(grad_values, terms)
        delta = tile.weighted(
            torch.einsum("sijgo,sijgo->sijo", upstream[..., : s.widths[-1]], values)
        )
        for stage in reversed(range(len(s.widths))):
            delta = delta * activation_slope(before[stage], s.activations[stage], s.slopes[stage])
            if stage > 0:
                inputs = functional.pad(after[stage - 1], (0, 1), value=1).flatten(0, 2)
                grad_matrices[stage - 1] = grad_matrices[stage - 1] + inputs.T @ delta.flatten(0, 2)
                delta = delta @ matrices[stage - 1][:-1].T
        grad_queries = tile.add_to_queries(grad_queries, delta.sum(2))
        grad_sources = tile.add_to_sources(grad_sources, delta)
    nothing = grad.new_zeros(0)
    grad_weights = torch.cat([nothing, *[matrix.flatten() for matrix in grad_matrices]])
    return grad_queries, grad_sources, grad_values if need_values else nothing, grad_weights


def _native(*args: Any) -> Tensor | None:
    s = parse(args)
    return network_native.forward(s, backend.precision_for(s.values, args[-1]))


def _backward_native(grad: Tensor, *args: Any) -> tuple[Tensor, ...] | None:
    *_, need_values, precision = args
    return network_native.backward(
        parse(args).gradient_shapes(need_values=need_values),
        grad,
        parse(args),
        backend.precision_for(grad, precision),
        need_values=need_values,
    )


def _backward_matmul(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    *_, need_values, precision = args
    return network_matmul.backward(grad, parse(args), precision, need_values=need_values)


def _cut(*args: Any) -> tuple[Any, ...]:
    s = parse(args)
    (samples, queries), sources = s.query_part.shape[:2], s.values.shape[1]
    most = 8 * probe.MOST_NUMBERS // (samples * max(*s.widths, s.shape[2] * s.shape[3]))
    pairs, m, n = s.pairs.leading(queries, sources, most)
    tensors = (
        s.query_part[:, :m],
        s.source_part[:, :n],
        s.values[:, :n],
        s.weights,
        *pairs.tensors,
    )
    return (*tensors, *args[len(tensors) :])


def _cut_backward(grad: Tensor, *args: Any) -> tuple[Any, ...]:
    query_part, *others = _cut(*args)
    return (grad[:, : query_part.shape[1]], query_part, *others)


def _vjp(needs: Needs, *args: Any) -> tuple[Tensor | None, ...] | None:
    if any(needs[STEPPED:]):
        return None
    *given, precision = args
    grads = _network_backward(*given, needs.values, precision)
    return (
        *[grad if need else None for grad, need in zip(grads, needs, strict=False)],
        *[None] * len(needs[STEPPED:]),
    )


def _step(changes: Sequence[Tensor | None], args: Sequence[Any]) -> list[Tensor | None]:
    """With zeros for the changes that are missing or empty. That of the weights may stay None."""
    *parts, weights = (None if t is None or t.numel() == 0 else t for t in changes[:STEPPED])
    return [
        *[torch.zeros_like(a) if t is None else t for t, a in zip(parts, args, strict=False)],
        weights,
    ]


def _jvp(tangents: Tangents, *args: Any) -> Tensor | None:
    if any(tangent is not None for tangent in tangents[STEPPED:]):
        return None
    return network_tangent(*_step(tangents, args), *args[:-1])


def _backward_vjp(needs: Needs, *given: Any) -> tuple[Tensor | None, ...] | None:
    cotangents, (grad, *args, _, _) = given[:STEPPED], given[STEPPED:]
    needs_grad, *others = needs
    needs_stepped, needs_pairs = others[:STEPPED], others[STEPPED:]
    if any(needs_pairs):
        return None
    step = _step(cotangents, args)
    bent = network_curvature(grad, *step, *args) if any(needs_stepped) else [None] * STEPPED
    return (
        network_tangent(*step, *args) if needs_grad else None,
        *[one if need else None for one, need in zip(bent, needs_stepped, strict=True)],
        *[None] * len(needs_pairs),
    )


def _backward_jvp(tangents: Tangents, grad: Tensor, *args: Any) -> Any:
    (of_grad, *changes), (*plain, need_values, _) = tangents, args
    if any(tangent is not None for tangent in changes[STEPPED:]):
        return None
    bent = list(network_curvature(grad, *_step(changes, args), *plain))
    bent[2] = bent[2] if need_values else grad.new_zeros(0)
    if of_grad is None:
        return tuple(bent)
    return tuple(map(torch.add, bent, _network_backward(of_grad, *args)))


network = define(
    f"network({ARGUMENTS}, str precision) -> Tensor",
    shapes=_shape,
    compute=Choice(
        "network",
        _reference,
        {"native": _native, "matmul": lambda *args: network_matmul.forward(parse(args), args[-1])},
        Probe(_cut, data=range(4)),
    ),
    vjp=_vjp,
    jvp=_jvp,
)
_network_backward = define(
    f"network_backward(Tensor grad, {ARGUMENTS}, bool need_values, str precision) -> "
    "(Tensor, Tensor, Tensor, Tensor)",
    shapes=_backward_shapes,
    compute=Choice(
        "network_backward",
        _backward_reference,
        {"native": _backward_native, "matmul": _backward_matmul},
        Probe(
            _cut_backward,
            data=range(5),
            jumps=lambda _, *args: any(map(has_kink, parse(args).activations)),
        ),
    ),
    vjp=_backward_vjp,
    jvp=_backward_jvp,
)

"""The ops for the second derivatives of `network`. They and their gradients go tile by tile.

Each takes a step in the four tensors that have gradients, and then the arguments of `network`.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..dispatch import paths
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe
from ..dispatch.registration import Op, Shape, define, expect
from . import network_tile
from .network_sum import ARGUMENTS, NetworkSum, parse
from .pairs import Tile

STEPPED = 4
_HELD = 2  # times the numbers per pair of the plain sum
_STEP = "Tensor query_step, Tensor source_step, Tensor values_step, Tensor? weights_step"

# From a tile and the op's arguments to that tile's share of each result.
Term = Callable[..., tuple[Tensor, ...]]


def _parsed(args: Sequence[Any]) -> tuple[NetworkSum, NetworkSum]:
    return parse(args[STEPPED:]), parse((*args[:STEPPED], *args[2 * STEPPED :]))


def _tangent_term(tile: Tile, *args: Any) -> tuple[Tensor, ...]:
    return network_tile.tangent(*_parsed(args), tile)


def _curvature_term(tile: Tile, grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return network_tile.curvature(grad, *_parsed(args), tile)


def _tangent_shape(*args: Any) -> Shape:
    s, _ = _parsed(args)
    s.check()
    for name, own, moved in zip(s._fields[:STEPPED], args[STEPPED:], args, strict=False):
        if moved is not None:
            expect(f"the step of {name}", moved, () if own is None else own.shape)
    return s.shape


def _curvature_shapes(grad: Tensor, *args: Any) -> list[Shape]:
    expect("grad", grad, _tangent_shape(*args))
    return _parsed(args)[0].gradient_shapes(need_values=True)


def _added(terms: Iterator[Sequence[Tensor]], zeros: list[Tensor]) -> list[Tensor]:
    for term in terms:
        zeros = [total + one for total, one in zip(zeros, term, strict=True)]
    return zeros


def _tangent(*args: Any) -> Tensor:
    s, _ = _parsed(args)
    terms = (_tangent_term(tile, *args) for tile in s.tiles(_HELD))
    return _added(terms, [s.values.new_zeros(s.shape)])[0]


def _curvature(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    s, _ = _parsed(args)
    terms = (_curvature_term(tile, grad, *args) for tile in s.tiles(_HELD))
    return tuple(
        _added(terms, [grad.new_zeros(one) for one in s.gradient_shapes(need_values=True)])
    )


def _pulled_back(
    name: str,
    term: Term,
    needs: Sequence[bool],
    grads: Sequence[Tensor],
    args: Sequence[Any],
    s: NetworkSum,
) -> list[Tensor | None] | None:
    """Differentiates one tile at a time, so that only its numbers are held."""
    if s.pairs.is_differentiable or any(t is not None and t.requires_grad for t in s.pairs.tensors):
        return None
    paths.record(name, "reference")
    count = sum(a is None or isinstance(a, Tensor) for a in args)
    wanted = [i for i in range(count) if needs[i]]

    def on_tile(tile: Tile, *moved: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(wanted, moved, strict=True))
        return term(tile, *[given.get(i, a) for i, a in enumerate(args)])

    primals = [args[i] for i in wanted]
    terms = (
        torch.func.vjp(partial(on_tile, tile), *primals)[1](tuple(grads))
        for tile in s.tiles(4 * _HELD)
    )
    found = dict(zip(wanted, _added(terms, [*map(torch.zeros_like, primals)]), strict=True))
    return [found.get(i) for i in range(count)]


def _tangent_vjp(needs: Sequence[bool], grad: Tensor, *args: Any) -> Any:
    return _pulled_back("network_tangent", _tangent_term, needs, [grad], args, _parsed(args)[0])


def _curvature_vjp(needs: Sequence[bool], *given: Any) -> Any:
    grads, args = given[:STEPPED], given[STEPPED:]
    return _pulled_back(
        "network_curvature", _curvature_term, needs, grads, args, _parsed(args[1:])[0]
    )


_NO_TRIAL = Probe(lambda *args: args, data=())
network_tangent: Op = define(
    f"network_tangent({_STEP}, {ARGUMENTS}) -> Tensor",
    shapes=_tangent_shape,
    compute=Choice("network_tangent", _tangent, {}, _NO_TRIAL),
    vjp=_tangent_vjp,
)
network_curvature: Op = define(
    f"network_curvature(Tensor grad, {_STEP}, {ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    shapes=_curvature_shapes,
    compute=Choice("network_curvature", _curvature, {}, _NO_TRIAL),
    vjp=_curvature_vjp,
)

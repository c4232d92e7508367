"""The ops for the second derivatives of `network`. They and their gradients go tile by tile."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch import paths
from ..dispatch.autograd import Gradients, Needs
from ..dispatch.choice import Choice
from ..dispatch.registration import Shape, define, expect
from ..dispatch.signature import leaves, with_leaves
from ..pairs import Tile
from .arguments import STEPPED, NetworkSum
from .tile import curvature, tangent

_HELD = 2  # times the numbers per pair of the plain sum


class Stepped(NamedTuple):
    """A step in the tensors that have gradients."""

    query_step: Tensor
    source_step: Tensor
    values_step: Tensor
    weights_step: Tensor | None
    edge_step: Tensor | None
    of: NetworkSum

    @property
    def step(self) -> NetworkSum:
        step = NetworkSum._make((*self[: len(STEPPED)], *self.of[len(STEPPED) :]))
        if self.of.edge_values is None or self.edge_step is not None:
            return step
        return step._replace(
            edge_values=self.query_step.new_zeros(()).expand_as(self.of.edge_values)
        )

    def term(self, tile: Tile) -> tuple[Tensor, ...]:
        """That tile's share of each result."""
        return tangent(self.of, self.step, tile)


class _Curvature(NamedTuple):
    grad: Tensor
    along: Stepped

    @property
    def of(self) -> NetworkSum:
        return self.along.of

    def term(self, tile: Tile) -> tuple[Tensor, ...]:
        return curvature(self.grad, self.of, self.along.step, tile)


def _tangent_shape(a: Stepped) -> Shape:
    a.of.check()
    for name in STEPPED:
        own, moved = getattr(a.of, name), getattr(a.step, name)
        if moved is not None:
            expect(f"the step of {name}", moved, () if own is None else own.shape)
    return a.of.shape


def _curvature_shapes(a: _Curvature) -> list[Shape]:
    expect("grad", a.grad, _tangent_shape(a.along))
    return a.of.gradient_shapes(need_values=True)


def _added(terms: Iterator[Sequence[Tensor]], zeros: list[Tensor]) -> list[Tensor]:
    for term in terms:
        zeros = [total + one for total, one in zip(zeros, term, strict=True)]
    return zeros


def _tangent(a: Stepped) -> Tensor:
    return _added(map(a.term, a.of.tiles(_HELD)), [a.of.values.new_zeros(a.of.shape)])[0]


def _curvature(a: _Curvature) -> tuple[Tensor, ...]:
    zeros = [a.grad.new_zeros(one) for one in a.of.gradient_shapes(need_values=True)]
    return tuple(_added(map(a.term, a.of.tiles(_HELD)), zeros))


def _vjp(name: str, a: Stepped | _Curvature, needs: Needs, *grads: Tensor) -> Gradients | None:
    """Differentiates one tile at a time, so that only its numbers are held."""
    if any(t is not None and t.requires_grad for t in a.of.pairs[:5]):
        return None
    paths.record(name, "reference")
    wanted = {leaf: t for leaf, t in leaves(a) if getattr(needs, leaf, False)}

    def on_tile(tile: Tile, *moved: Tensor) -> tuple[Tensor, ...]:
        return with_leaves(a, dict(zip(wanted, moved, strict=True)).get).term(tile)

    terms = (
        torch.func.vjp(partial(on_tile, tile), *wanted.values())[1](grads)
        for tile in a.of.tiles(4 * _HELD)
    )
    return dict(zip(wanted, _added(terms, [*map(torch.zeros_like, wanted.values())]), strict=True))


network_tangent = define(
    "network_tangent",
    Stepped,
    shapes=_tangent_shape,
    compute=Choice("network_tangent", _tangent, {}),
    vjp=partial(_vjp, "network_tangent"),
)
network_curvature = define(
    "network_curvature",
    _Curvature,
    outputs=len(STEPPED),
    shapes=_curvature_shapes,
    compute=Choice("network_curvature", _curvature, {}),
    vjp=partial(_vjp, "network_curvature"),
)

"""The polynomial through up to four nodes on each axis of a grid, at scattered places.

`indices` has the first of those nodes, and `places` the distance from it in steps. Both are
(meshes, axes, count). Values are (meshes, rows, *nodes), and results (meshes, rows, count).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.tiles import cat_tiles, tiles
from ...domains.axes.stencils import lagrange_weights
from ..dispatch import backend
from ..dispatch.autograd import Gradients, Needs
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe, fitting
from ..dispatch.registration import Op, Shape, define, expect
from ..dispatch.signature import Size

_MOST_AXES = 4  # Cubics::kMostAxes


class _Cubics(NamedTuple):
    x: Tensor
    indices: Tensor
    places: Tensor
    nodes: Sequence[Size]
    is_transposed: bool


def _shape(a: _Cubics) -> Shape:
    count, first = a.places.shape[-1], a.x.shape[:2]
    for name in ("indices", "places"):
        expect(name, getattr(a, name), (a.x.shape[0], len(a.nodes), count))
    expect("x", a.x, (*first, count) if a.is_transposed else (*first, *a.nodes))
    return (*first, *a.nodes) if a.is_transposed else (*first, count)


def _stencils(a: _Cubics, piece: slice) -> tuple[Tensor, Tensor]:
    """The flat nodes and their weights, both (meshes, 1, count, terms)."""
    index = torch.zeros_like(a.indices[:, :1, piece, None])
    weight = torch.ones_like(index, dtype=a.x.dtype)
    for axis, size in enumerate(a.nodes):
        width, own = min(4, size), (slice(None), slice(axis, axis + 1), piece)
        nodes = a.indices[own][..., None] + torch.arange(width, device=a.x.device)
        index = (index[..., None] * size + nodes[..., None, :]).flatten(-2)
        weights = lagrange_weights(a.places[own], width)
        weight = (weight[..., None] * weights[..., None, :]).flatten(-2)
    return index, weight


def _reference(a: _Cubics) -> Tensor:
    count, first = a.places.shape[2], a.x.shape[:2]
    each = math.prod(first) * 4 ** len(a.nodes)

    def gathered(piece: slice) -> Tensor:
        index, weight = _stencils(a, piece)
        values = a.x.flatten(2).gather(2, index.flatten(2).expand(*first, -1))
        return (values.unflatten(2, index.shape[2:]) * weight).sum(3)

    if not a.is_transposed:
        return cat_tiles(gathered, count, each, 2)
    out = a.x.new_zeros(*first, math.prod(a.nodes))
    for piece in tiles(count, each):
        index, weight = _stencils(a, piece)
        terms = (a.x[:, :, piece, None] * weight).flatten(2)
        out = out.scatter_add(2, index.flatten(2).expand_as(terms), terms)
    return out.view(*first, *a.nodes)


def _native(a: _Cubics) -> Tensor | None:
    adds_atomically = a.is_transposed and backend.name_for(a.x) == "cuda"
    if len(a.nodes) > _MOST_AXES or (
        adds_atomically and torch.are_deterministic_algorithms_enabled()
    ):
        return None
    x, out = a.x.contiguous(), (a.x.new_zeros if a.is_transposed else a.x.new_empty)(_shape(a))
    values, sums = (out, x) if a.is_transposed else (x, out)
    arrays = (values, sums, a.indices.contiguous(), a.places.contiguous())
    backend.call("cubics", x, (*arrays, *sums.shape, a.is_transposed), a.nodes)
    return out


def _cut(a: _Cubics) -> _Cubics:
    some = (..., slice(fitting(a.places.shape[2], a.x.shape[:2].numel() * 4)))
    x = a.x[some] if a.is_transposed else a.x
    return a._replace(x=x, indices=a.indices[some], places=a.places[some])


def _vjp(a: _Cubics, needs: Needs, grad: Tensor) -> Gradients | None:
    return None if needs.places else {"x": cubics(grad, *a[1:4], not a.is_transposed)}


cubics: Op[[Tensor, Tensor, Tensor, Sequence[int], bool]] = define(
    "cubics",
    _Cubics,
    shapes=_shape,
    compute=Choice("cubics", _reference, {"native": _native}, Probe(_cut, data=("x",))),
    vjp=_vjp,
    batched=("x", "indices", "places"),
)

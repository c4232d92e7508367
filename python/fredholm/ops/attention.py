"""Attention over the edges of a graph. csrc/integral/attention_args.h has the formula."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .dispatch import backend, probe
from .dispatch.autograd import Gradients, Needs
from .dispatch.choice import Choice
from .dispatch.precision import HALVES, check_precision
from .dispatch.probe import Probe
from .dispatch.registration import Shape, define, expect
from .pairs import Pairs, Tile

_WIDEST_ON_CARD = 256  # Attention::kWidestOnCard
_MOVED = ("queries", "keys", "values", "weights")


class GraphAttention(NamedTuple):
    queries: Tensor  # (samples, points, heads, width), like the next two
    keys: Tensor
    values: Tensor
    weights: Tensor  # (samples, sources)
    query_keys: Tensor | None  # of a causal sum
    source_keys: Tensor | None
    offsets: Tensor | None
    indices: Tensor | None
    factors: Tensor | None
    precision: str = "float32"  # in which a card may read the keys and the values

    @property
    def pairs(self) -> Pairs:
        return Pairs(self.query_keys, self.source_keys, self.offsets, self.indices, self.factors)

    @property
    def scale(self) -> float:
        return float(self.queries.shape[3] ** -0.5)


class _Backward(NamedTuple):
    grad: Tensor
    out: Tensor  # this and the next are results of `of`, which serve the kernels as constants
    moments: Tensor
    of: GraphAttention
    need_weights: bool


def _shapes(a: GraphAttention) -> list[Shape]:
    check_precision(a.precision)
    if a.offsets is None or any(t.dim() != 4 for t in a[:3]):
        raise ValueError(
            f"shapes {[tuple(t.shape) for t in a[:3]]} do not suit attention on a graph."
        )
    (samples, m, heads, width), n = a.queries.shape, a.keys.shape[1]
    expect("keys", a.keys, (samples, n, heads, width))
    expect("values", a.values, (samples, n, heads, a.values.shape[3]))
    expect("weights", a.weights, (samples, n))
    a.pairs.check(samples, m, n)
    return [(samples, m, heads, a.values.shape[3]), (samples, m, heads, 2)]


def _backward_shapes(b: _Backward) -> list[Shape]:
    out, moments = _shapes(b.of)
    for name, shape in (("grad", out), ("out", out), ("moments", moments)):
        expect(name, getattr(b, name), shape)
    return [*[t.shape for t in b.of[:3]], b.of.weights.shape if b.need_weights else (0,)]


class _Edges(NamedTuple):
    """A tile's, as (samples, edges, heads, ...). Those that do not count hold zeros."""

    tile: Tile
    queries: Tensor
    keys: Tensor
    values: Tensor
    weights: Tensor
    dots: Tensor

    def terms(self, peaks: Tensor, scale: float) -> Tensor:
        gaps = torch.where(self.weights != 0, self.dots - self.at_queries(peaks), 0)
        return (gaps * scale).exp() * self.weights

    def at_queries(self, t: Tensor) -> Tensor:
        return t.index_select(1, self.tile.rows)


def _edges(a: GraphAttention) -> Iterator[_Edges]:
    for tile in a.pairs.tiles(a.queries, a.keys, 4 * a.keys.shape[2] * a.keys.shape[3]):
        weights = tile.weighted(tile.at_sources(a.weights[..., None]))[:, :, 0]
        given = (tile.at_queries(a.queries), tile.at_sources(a.keys), tile.at_sources(a.values))
        q, k, v = (torch.where(weights[..., None] != 0, t[:, :, 0], 0) for t in given)
        yield _Edges(tile, q, k, v, weights, (q * k).sum(3))


def _reference(a: GraphAttention) -> tuple[Tensor, Tensor]:
    lowest = torch.finfo(a.queries.dtype).min
    peaks = a.queries.new_full(a.queries.shape[:3], lowest)
    for edges in _edges(a):
        peaks = edges.tile.raise_queries(
            peaks, edges.dots.detach().where(edges.weights != 0, lowest)
        )
    totals, sums = torch.zeros_like(peaks), peaks.new_zeros(*peaks.shape, a.values.shape[3])
    for edges in _edges(a):
        terms = edges.terms(peaks, a.scale)
        totals = edges.tile.add_to_queries(totals, terms)
        sums = edges.tile.add_to_queries(sums, terms[..., None] * edges.values)
    return sums / totals.where(totals != 0, 1)[..., None], torch.stack([peaks, totals], 3).detach()


def _backward_reference(b: _Backward) -> tuple[Tensor, ...]:
    """It computes the results again, since derivatives must pass through them."""
    a, (out, moments) = b.of, _reference(b.of)
    totals = torch.zeros_like(moments[..., 0])
    for edges in _edges(a):
        totals = edges.tile.add_to_queries(totals, edges.terms(moments[..., 0], a.scale))
    means, totals = (b.grad * out).sum(3), totals.where(totals != 0, 1)
    of_queries, of_keys, of_values, of_logs = map(torch.zeros_like, a[:4])
    for edges in _edges(a):
        tile, is_kept = edges.tile, edges.weights != 0
        parts = (edges.terms(moments[..., 0], a.scale) / edges.at_queries(totals)).where(is_kept, 0)
        grad = edges.at_queries(b.grad).where(is_kept[..., None], 0)
        pulls = parts * ((grad * edges.values).sum(3) - edges.at_queries(means).where(is_kept, 0))
        scaled = pulls[..., None] * a.scale
        of_queries = tile.add_to_queries(of_queries, scaled * edges.keys)
        of_keys = tile.add_to_sources(of_keys, (scaled * edges.queries)[:, :, None])
        of_values = tile.add_to_sources(of_values, (parts[..., None] * grad)[:, :, None])
        of_logs = tile.add_to_sources(of_logs, pulls.sum(2, keepdim=True))
    return of_queries, of_keys, of_values, _of_weights(b, of_logs)


def _of_weights(b: _Backward, of_logs: Tensor) -> Tensor:
    weights = b.of.weights
    return of_logs / weights.where(weights != 0, 1) if b.need_weights else weights.new_zeros(0)


class _Launch:
    """On CUDA, the heads are padded to whole quads."""

    def __init__(self, a: GraphAttention) -> None:
        self.a, self.on_cuda = a, backend.name_for(a.queries) == "cuda"
        self.precision = backend.precision_for(a.queries, a.precision)
        self.fits = not self.on_cuda or max(a.keys.shape[3], a.values.shape[3]) <= _WIDEST_ON_CARD

    def padded(self, t: Tensor) -> Tensor:
        if self.on_cuda and t.shape[3] % 4 != 0:
            t = pad(t, (0, -t.shape[3] % 4))
        is_ready = t.is_contiguous() and not (self.on_cuda and t.data_ptr() % 16 != 0)
        return t if is_ready else t.clone(memory_format=torch.contiguous_format)

    def call(self, kernel: str, out: Tensor, moments: Tensor, *rest: Any) -> None:
        a = self.a
        stored = HALVES.get(self.precision, a.keys.dtype)
        q, k, v = map(self.padded, (a.queries, a.keys.to(stored), a.values.to(stored)))
        sizes = (len(q), q.shape[2], q.shape[3], v.shape[3], a.scale)
        fields = (q, k, v, a.weights.contiguous(), out, moments, *sizes)
        pairs = a.pairs.fields(q.shape[1], k.shape[1])
        backend.call(kernel, q, pairs, fields, *rest, precision=self.precision)

    def result(self, shape: Shape, *, is_sum: bool) -> Tensor:
        allocate = self.a.queries.new_zeros if is_sum else self.a.queries.new_empty
        return allocate(*shape[:3], shape[3] + -shape[3] % 4 * self.on_cuda)


def _cut_to(t: Tensor, like: Shape) -> Tensor:
    return t if t.shape == like else t[..., : like[3]].clone(memory_format=torch.contiguous_format)


def _native(a: GraphAttention) -> tuple[Tensor, Tensor] | None:
    if not (launch := _Launch(a)).fits:
        return None
    shape = (*a.queries.shape[:3], a.values.shape[3])
    out, moments = launch.result(shape, is_sum=False), a.queries.new_empty(*shape[:3], 2)
    launch.call("attention", out, moments)
    return _cut_to(out, shape), moments


def _backward_native(b: _Backward) -> tuple[Tensor, ...] | None:
    launch, a = _Launch(b.of), b.of
    if not launch.fits or (launch.on_cuda and torch.are_deterministic_algorithms_enabled()):
        return None
    grads = [launch.result(t.shape, is_sum=True) for t in a[:3]]
    of_logs = a.keys.new_zeros(a.keys.shape[:3]) if b.need_weights else None
    given = (launch.padded(b.out), b.moments.contiguous(), launch.padded(b.grad))
    launch.call("attention_backward", *given, *grads, of_logs)
    of_weights = _of_weights(b, b.grad if of_logs is None else of_logs.sum(2))
    return *[_cut_to(t, like.shape) for t, like in zip(grads, a[:3], strict=True)], of_weights


def _cut(a: GraphAttention) -> GraphAttention:
    most = 4 * probe.MOST_NUMBERS // (len(a.keys) * a.keys[0, 0].numel())
    pairs, m, _ = a.pairs.leading(a.queries.shape[1], a.keys.shape[1], most)
    return GraphAttention(a.queries[:, :m], a.keys, a.values, a.weights, *pairs[:5], a.precision)


def _cut_backward(b: _Backward) -> _Backward:
    """The results must be those of the arguments that a trial uses."""
    some = Probe(_cut).sliced(b.of)
    out, moments = attention.direct(*some)
    return _Backward(b.grad[:, : out.shape[1]], out, moments, some, b.need_weights)


def _vjp(
    a: GraphAttention, needs: Needs, grad: Tensor, _: Tensor, out: Tensor, moments: Tensor
) -> Gradients | None:
    if needs.query_keys or needs.source_keys or needs.factors:
        return None
    return dict(
        zip(_MOVED, _backward(grad, out.detach(), moments.detach(), a, needs.weights), strict=True)
    )


attention = define(
    "attention",
    GraphAttention,
    outputs=2,
    shapes=_shapes,
    compute=Choice("attention", _reference, {"native": _native}, Probe(_cut, data=_MOVED[:3])),
    vjp=_vjp,
    kept=(0, 1),
)
_backward = define(
    "attention_backward",
    _Backward,
    outputs=len(_MOVED),
    shapes=_backward_shapes,
    compute=Choice(
        "attention_backward",
        _backward_reference,
        {"native": _backward_native},
        Probe(_cut_backward, data=("grad",)),
    ),
)

"""out[i, j] = (sum_k weights[k] |x[i, k] - y[j, k]|^p)^(1 / p), between the rows of two matrices.

Where a weight is 0, both matrices must hold 0. At the distance 0 the gradient is 0, and for an
infinite p the places that tie for the maximum share it equally.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.tiles import tiles
from ..dispatch import backend, probe
from ..dispatch.autograd import Gradients, Needs
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe, fitting, fitting_pairs
from ..dispatch.registration import Shape, define, expect
from ..lengths import lebesgue
from . import euclidean, native

_STEEPEST = 1000  # a higher finite power of a rounded ratio is left to the twin


class _Distances(NamedTuple):
    x: Tensor
    y: Tensor
    weights: Tensor
    p: float


class _Pulled(NamedTuple):
    """The distances `out`, and their gradient."""

    grad: Tensor
    out: Tensor
    of: _Distances


class _Backward(NamedTuple):
    grad: Tensor
    out: Tensor
    of: _Distances
    need_x: bool
    need_y: bool


class _Labels(NamedTuple):
    x: Tensor
    y: Tensor
    labels: Tensor
    levels: Tensor


def _shape(a: _Distances) -> Shape:
    x, y, weights, p = a
    if x.dim() != 2 or y.dim() != 2 or not p >= 1:
        raise ValueError(
            f"x and y have shapes {tuple(x.shape)} and {tuple(y.shape)}, and p is {p}. They must "
            "be matrices, and p at least 1."
        )
    expect("y", y, (y.shape[0], x.shape[1]))
    expect("weights", weights, x.shape[1:])
    return (x.shape[0], y.shape[0])


def _moments_shape(b: _Pulled | _Backward) -> Shape:
    expect("grad", b.grad, _shape(b.of))
    expect("out", b.out, b.grad.shape)
    return tuple(b.of.weights.shape)


def _backward_shapes(b: _Backward) -> list[Shape]:
    _moments_shape(b)
    return [
        tuple(t.shape) if need else (0,) for t, need in ((b.of.x, b.need_x), (b.of.y, b.need_y))
    ]


def _labels_shape(a: _Labels) -> Shape:
    expect("levels", a.levels, _shape(_Distances(a.x, a.y, a.labels, p=1)))
    return tuple(a.levels.shape)


def _native(a: _Distances) -> Tensor | None:
    x, y, weights, p = a
    if _STEEPEST < p < math.inf:
        return None
    out = x.new_empty(len(x), len(y))
    origin = y.mean(0).nan_to_num_(0, 0, 0) if p == 2 else None
    backend.call("distances", x, native.vectors(x, y, weights, len(x)), origin, out, p)
    return out


def _backward_native(b: _Backward) -> tuple[Tensor, Tensor] | None:
    grad, out, (x, y, weights, p), need_x, need_y = b
    if _STEEPEST < p < math.inf:
        return None
    grad, x, y, out = (t.contiguous() for t in (grad, x, y, out))
    measure, places = (None if p == math.inf else weights), None
    if p == math.inf:
        labels = torch.arange(x.shape[1], 2 * x.shape[1], dtype=x.dtype, device=x.device)
        places = native.pair_sums("place", torch.where(grad != 0, out, 0), x, y, labels)
    of_x = native.gather(grad, y, x, measure, out, places, p) if need_x else x.new_empty(0)
    places = None if places is None else places.neg_().T
    of_y = native.gather(grad.T, x, y, measure, out.T, places, p) if need_y else x.new_empty(0)
    return of_x, of_y


def _moments_native(b: _Pulled) -> Tensor | None:
    grad, out, (x, y, _, p) = b
    if p > _STEEPEST:
        return None
    rows, vectors = x.new_empty(x.shape), native.vectors(x, y, None, len(x))
    backend.call("moments", x, vectors, grad.contiguous(), out.contiguous(), rows, p)
    return rows.sum(0)


def _matmul(a: _Distances) -> Tensor | None:
    x, y, weights, p = a
    return euclidean.distances(x, y, weights) if p == 2 and euclidean.is_possible(x) else None


def _backward_matmul(b: _Backward) -> tuple[Tensor, Tensor] | None:
    grad, out, (x, y, weights, p), need_x, need_y = b
    if p != 2 or not euclidean.is_possible(x):
        return None
    return euclidean.gradients(grad, x, y, weights, out, need_x=need_x, need_y=need_y)


def _cut(a: _Distances, most: int = 512) -> _Distances:
    """The other norms face the twin, which stores the differences and so gets fewer of them."""
    x, y, weights, p = a
    terms = (most if p == 2 else 8) * probe.MOST_NUMBERS
    length = fitting(x.shape[1], min(64, max(len(x), len(y))))
    rows, count = fitting_pairs(len(x), len(y), min(terms // length, probe.MOST_NUMBERS))
    rows, count = fitting(rows, length), fitting(count, length)
    return _Distances(x[:rows, :length], y[:count, :length], weights[:length], p)


def _cut_pulled(b: _Pulled | _Backward) -> _Pulled | _Backward:
    some = _cut(b.of, 8 if isinstance(b, _Pulled) else 512)  # the moments always face the twin
    some = some._replace(x=some.x.nan_to_num(0, 0, 0), y=some.y.nan_to_num(0, 0, 0))
    grad = b.grad[: len(some.x), : len(some.y)]
    return b._replace(grad=grad, out=lp_distances.direct(*some), of=some)


def _cut_labels(a: _Labels) -> _Labels:
    x, y, labels, _ = _cut(_Distances(a.x, a.y, a.labels, p=1))
    return _Labels(x, y, labels, a.levels[: len(x), : len(y)])


def _by_rows(x: Tensor, y: Tensor, function: Callable[[slice, Tensor], Tensor]) -> Tensor:
    """Joins function(rows, their differences from all of y)."""
    return torch.cat([function(rows, x[rows, None] - y) for rows in tiles(x.shape[0], y.numel())])


def _lengths(differences: Tensor, weights: Tensor, p: float) -> Tensor:
    flat = lebesgue(differences.flatten(0, 1)[:, None], weights[None, None], p)
    return flat.view(differences.shape[:2])


def _reference(a: _Distances) -> Tensor:
    x, y, weights, p = a
    return _by_rows(x, y, lambda _, differences: _lengths(differences, weights, p))


def _backward_reference(b: _Backward) -> tuple[Tensor, ...]:
    grad, _, (x, y, weights, p), *needs = b
    of_x, of_y = [], torch.zeros_like(y)
    for rows in tiles(x.shape[0], y.numel()):
        e = x[rows, None] - y
        d = _lengths(e, weights, p)[..., None]
        if p == math.inf:
            reached = e.abs() == d
            slopes = e.sign() * reached / reached.sum(2, keepdim=True)
        elif p == 1:
            slopes = weights * e.sign()
        else:
            ratio = torch.where(d == 0, 0, e / torch.where(d == 0, 1, d))
            sizes = torch.where(ratio == 0, 1, ratio).abs()
            slopes = weights * (ratio if p == 2 else ratio.sign() * sizes ** (p - 1))
        factors = grad[rows, :, None]
        terms = factors * torch.where((factors == 0) & ~slopes.isfinite(), 0, slopes)
        of_x.append(terms.sum(1))
        of_y = of_y - terms.sum(0)
    both = (torch.cat(of_x), of_y)
    return tuple(t if need else x.new_zeros(0) for t, need in zip(both, needs, strict=True))


def _moments_reference(b: _Pulled) -> Tensor:
    grad, _, (x, y, weights, p) = b

    def terms(rows: slice, e: Tensor) -> Tensor:
        d, factors = _lengths(e, weights, p)[..., None], grad[rows, :, None]
        is_left_out = (d == 0) | ((factors == 0) & ~d.isfinite())
        d = torch.where(is_left_out, 1, d)
        return (factors * d * (torch.where(is_left_out, 0, e) / d).abs() ** p).sum(1)

    return _by_rows(x, y, terms).sum(0)


def _labels_reference(a: _Labels) -> Tensor:
    x, y, labels, levels = a
    found = _by_rows(x, y, lambda rows, e: (~(e.abs() < levels[rows, :, None]) * labels).amax(2))
    return torch.where(levels == 0, 0, found)


def _vjp(a: _Distances, needs: Needs, grad: Tensor, out: Tensor) -> Gradients:
    found = {}
    if needs.x or needs.y:
        found["x"], found["y"] = _backward(grad, out.detach(), a, needs.x, needs.y)
    if needs.weights and a.p != math.inf:
        found["weights"] = _moments(grad, out.detach(), a) / a.p
    return found


lp_distances = define(
    "distances",
    _Distances,
    shapes=_shape,
    compute=Choice("distances", _reference, {"native": _native, "matmul": _matmul}, Probe(_cut)),
    vjp=_vjp,
    batched=("x",),
    kept=(0,),
)
_backward = define(
    "distances_backward",
    _Backward,
    outputs=2,
    shapes=_backward_shapes,
    compute=Choice(
        "distances_backward",
        _backward_reference,
        {"native": _backward_native, "matmul": _backward_matmul},
        Probe(_cut_pulled, data=("grad",)),
    ),
)
# p times the gradient of the weights. It sums each pair's own differences, since no one origin is
# near to all centres.
_moments = define(
    "distance_moments",
    _Pulled,
    shapes=_moments_shape,
    compute=Choice(
        "distance_moments",
        _moments_reference,
        {"native": _moments_native},
        Probe(_cut_pulled, data=("grad",)),
    ),
)
# The greatest label among the places where |x[i] - y[j]| reaches levels[i, j], or 0 at the level 0.
distance_labels = define(
    "distance_labels",
    _Labels,
    shapes=_labels_shape,
    compute=Choice(
        "distance_labels",
        _labels_reference,
        {"native": lambda a: native.pair_sums("label", a.levels, a.x, a.y, a.labels)},
        Probe(_cut_labels),
    ),
    batched=("x", "levels"),
)

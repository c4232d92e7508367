"""out[i, j] = (sum_k weights[k] |x[i, k] - y[j, k]|^p)^(1 / p), between the rows of two matrices.

Where a weight is 0, both matrices must hold 0. At the distance 0 the gradient is 0, and for an
infinite p the places that tie for the maximum share it equally.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._common.tiles import tiles
from ..dispatch import backend, probe
from ..dispatch.choice import Choice
from ..dispatch.probe import Probe, fitting, fitting_pairs
from ..dispatch.registration import Needs, Op, Shape, define, expect
from ..norms import lebesgue
from . import euclidean, native

_STEEPEST = 1000  # a higher finite power of a rounded ratio is left to the twin


def _shape(x: Tensor, y: Tensor, weights: Tensor, p: float = 1) -> Shape:
    if x.dim() != 2 or y.dim() != 2 or not p >= 1:
        raise ValueError(
            f"x and y have shapes {tuple(x.shape)} and {tuple(y.shape)}, and p is {p}. They must "
            "be matrices, and p at least 1."
        )
    expect("y", y, (y.shape[0], x.shape[1]))
    expect("weights", weights, x.shape[1:])
    return (x.shape[0], y.shape[0])


def _backward_shapes(
    grad: Tensor, x: Tensor, y: Tensor, weights: Tensor, out: Tensor, p: float, *needs: bool
) -> list[Shape]:
    expect("grad", grad, _shape(x, y, weights, p))
    expect("out", out, grad.shape)
    return [tuple(t.shape) if need else (0,) for t, need in zip((x, y), needs, strict=True)]


def _moments_shape(
    grad: Tensor, x: Tensor, y: Tensor, weights: Tensor, out: Tensor, p: float
) -> Shape:
    expect("grad", grad, _shape(x, y, weights, p))
    expect("out", out, grad.shape)
    return tuple(weights.shape)


def _labels_shape(x: Tensor, y: Tensor, labels: Tensor, levels: Tensor) -> Shape:
    expect("levels", levels, _shape(x, y, labels))
    return tuple(levels.shape)


def _native(x: Tensor, y: Tensor, weights: Tensor, p: float) -> Tensor | None:
    if _STEEPEST < p < math.inf:
        return None
    out = x.new_empty(len(x), len(y))
    origin = y.mean(0).nan_to_num_(0, 0, 0) if p == 2 else None
    backend.call("distances", x, native.vectors(x, y, weights, len(x)), origin, out, p)
    return out


def _backward_native(
    grad: Tensor,
    x: Tensor,
    y: Tensor,
    weights: Tensor,
    out: Tensor,
    p: float,
    need_x: bool,
    need_y: bool,
) -> tuple[Tensor, Tensor] | None:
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


def _moments_native(
    grad: Tensor, x: Tensor, y: Tensor, _: Tensor, out: Tensor, p: float
) -> Tensor | None:
    if p > _STEEPEST:
        return None
    rows, vectors = x.new_empty(x.shape), native.vectors(x, y, None, len(x))
    backend.call("moments", x, vectors, grad.contiguous(), out.contiguous(), rows, p)
    return rows.sum(0)


def _matmul(x: Tensor, y: Tensor, weights: Tensor, p: float) -> Tensor | None:
    return euclidean.distances(x, y, weights) if p == 2 and euclidean.is_possible(x) else None


def _backward_matmul(*args: Any) -> tuple[Tensor, Tensor] | None:
    grad, x, y, weights, out, p, need_x, need_y = args
    if p != 2 or not euclidean.is_possible(x):
        return None
    return euclidean.gradients(grad, x, y, weights, out, need_x=need_x, need_y=need_y)


def _cut(x: Tensor, y: Tensor, weights: Tensor, p: float = 1) -> tuple[Any, ...]:
    """The other norms face the twin, which stores the differences and so gets fewer of them."""
    terms = (512 if p == 2 else 8) * probe.MOST_NUMBERS
    length = fitting(x.shape[1], min(64, max(len(x), len(y))))
    rows, count = fitting_pairs(len(x), len(y), min(terms // length, probe.MOST_NUMBERS))
    rows, count = fitting(rows, length), fitting(count, length)
    return x[:rows, :length], y[:count, :length], weights[:length], p


def _cut_backward(*args: Any) -> tuple[Any, ...]:
    grad, x, y, weights, _, p, *needs = args
    x, y, weights, _ = _cut(x, y, weights, p)
    x, y = x.nan_to_num(0, 0, 0), y.nan_to_num(0, 0, 0)
    out = _measuring(x, y, weights, p)
    return (grad[: len(x), : len(y)], x, y, weights, out, p, *needs)


def _cut_moments(*args: Any) -> tuple[Any, ...]:
    grad, x, y, weights, out, p = args
    return _cut_backward(grad, *_cut(x, y, weights)[:3], out, p)


def _cut_labels(x: Tensor, y: Tensor, labels: Tensor, levels: Tensor) -> tuple[Tensor, ...]:
    x, y, labels, _ = _cut(x, y, labels)
    return x, y, labels, levels[: len(x), : len(y)]


def _by_rows(x: Tensor, y: Tensor, function: Callable[[slice, Tensor], Tensor]) -> Tensor:
    """Joins function(rows, their differences from all of y)."""
    return torch.cat([function(rows, x[rows, None] - y) for rows in tiles(x.shape[0], y.numel())])


def _lengths(differences: Tensor, weights: Tensor, p: float) -> Tensor:
    flat = lebesgue(differences.flatten(0, 1)[:, None], weights[None, None], p)
    return flat.view(differences.shape[:2])


def _reference(x: Tensor, y: Tensor, weights: Tensor, p: float) -> Tensor:
    return _by_rows(x, y, lambda _, differences: _lengths(differences, weights, p))


def _backward_reference(
    grad: Tensor, x: Tensor, y: Tensor, weights: Tensor, _: Tensor, p: float, *needs: bool
) -> tuple[Tensor, ...]:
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


def _moments_reference(
    grad: Tensor, x: Tensor, y: Tensor, weights: Tensor, _: Tensor, p: float
) -> Tensor:
    def terms(rows: slice, e: Tensor) -> Tensor:
        d, factors = _lengths(e, weights, p)[..., None], grad[rows, :, None]
        is_left_out = (d == 0) | ((factors == 0) & ~d.isfinite())
        d = torch.where(is_left_out, 1, d)
        return (factors * d * (torch.where(is_left_out, 0, e) / d).abs() ** p).sum(1)

    return _by_rows(x, y, terms).sum(0)


def _labels_reference(x: Tensor, y: Tensor, labels: Tensor, levels: Tensor) -> Tensor:
    found = _by_rows(x, y, lambda rows, e: (~(e.abs() < levels[rows, :, None]) * labels).amax(2))
    return torch.where(levels == 0, 0, found)


def _vjp(
    needs: Needs,
    grad: Tensor,
    x: Tensor,
    y: Tensor,
    weights: Tensor,
    p: float,
    out: Tensor,
) -> tuple[Tensor | None, ...]:
    of_x = of_y = of_weights = None
    if needs.x or needs.y:
        of_x, of_y = _backward(grad, x, y, weights, out.detach(), p, needs.x, needs.y)
    if needs.weights and p != math.inf:
        of_weights = _moments(grad, x, y, weights, out.detach(), p) / p
    return of_x if needs.x else None, of_y if needs.y else None, of_weights


_measuring = Choice(
    "distances", _reference, {"native": _native, "matmul": _matmul}, Probe(_cut, data=())
)

lp_distances: Op = define(
    "distances(Tensor x, Tensor y, Tensor weights, float p) -> Tensor",
    shapes=_shape,
    compute=_measuring,
    vjp=_vjp,
    batched=(0,),
    kept=(0,),
)
_backward: Op = define(
    "distances_backward(Tensor grad, Tensor x, Tensor y, Tensor weights, Tensor out, float p, "
    "bool need_x, bool need_y) -> (Tensor, Tensor)",
    shapes=_backward_shapes,
    compute=Choice(
        "distances_backward",
        _backward_reference,
        {"native": _backward_native, "matmul": _backward_matmul},
        Probe(_cut_backward, data=(0,)),
    ),
)
# p times the gradient of the weights. It sums each pair's own differences, since no one origin is
# near to all centres.
_moments: Op = define(
    "distance_moments(Tensor grad, Tensor x, Tensor y, Tensor weights, Tensor out, float p) "
    "-> Tensor",
    shapes=_moments_shape,
    compute=Choice(
        "distance_moments",
        _moments_reference,
        {"native": _moments_native},
        Probe(_cut_moments, data=(0,)),
    ),
)
# The greatest label among the places where |x[i] - y[j]| reaches levels[i, j], or 0 at the level 0.
distance_labels: Op = define(
    "distance_labels(Tensor x, Tensor y, Tensor labels, Tensor levels) -> Tensor",
    shapes=_labels_shape,
    compute=Choice(
        "distance_labels",
        _labels_reference,
        {"native": lambda x, y, labels, levels: native.pair_sums("label", levels, x, y, labels)},
        Probe(_cut_labels, data=()),
    ),
    batched=(0, 3),
)

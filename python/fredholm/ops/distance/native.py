"""Calls of the kernels that distances and blends share. csrc/partition/args.h defines them."""

from typing import Any

from torch import Tensor

from ..dispatch import backend

_KINDS = ("dot", "place", "label")


def vectors(x: Tensor | None, y: Tensor, weights: Tensor | None, rows: int) -> tuple[Any, ...]:
    """`y` is (count, length), or (1 or rows, count, length)."""
    if y.dim() == 3 and (len(y) == 1 or y.stride(0) == 0):
        y = y[0]
    count, length = y.shape[-2:]
    arrays = [None if t is None else t.contiguous() for t in (x, y, weights)]
    return (*arrays, rows, count, length, count * length if y.dim() == 3 else 0)


def pair_sums(kind: str, given: Tensor, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
    out = x.new_empty(given.shape)
    fields = vectors(x, y, weights, len(x))
    backend.call("pair_sums", x, fields, given.contiguous(), out, _KINDS.index(kind))
    return out


def gather(
    factors: Tensor,
    y: Tensor,
    x: Tensor | None = None,
    weights: Tensor | None = None,
    distances: Tensor | None = None,
    places: Tensor | None = None,
    p: float = 0.0,
) -> Tensor:
    """`distances` and `places` must have the strides of `factors`."""
    out = y.new_empty(len(factors), y.shape[-1])
    fields = vectors(x, y, weights, len(factors))
    backend.call("gather", y, fields, factors, distances, places, *factors.stride(), out, p)
    return out

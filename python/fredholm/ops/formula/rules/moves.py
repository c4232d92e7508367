"""Functions that only move numbers."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..graph import ZERO
from ..scalars import as_complex
from .table import (
    IN_PLACE,
    POINT_AXES,
    RULES,
    VIEWS,
    Context,
    Dims,
    Pairwise,
    aligned,
    common_dtype,
    each,
    feature_axes,
    is_of_features,
    named,
    rule,
    typed,
)

_MARKS = (2, 2, 2)  # sizes for the axes of points, on which a move along them shows


def _moved(function: Any, trace: Context, *args: Any, **kwargs: Any) -> Any:
    """Runs the function on the numbers of the nodes. It may fill places with 0."""
    if function in _TRIANGLES:  # these three may leave the marks alone, and yet move points
        feature_axes(-2, args[0].dim())
    if function in _ROLLING:
        feature_axes(kwargs["dims"] if "dims" in kwargs else args[2], args[0].dim())
    places = torch.arange(math.prod(_MARKS), device="cpu").view(_MARKS)
    table = [ZERO]

    def numbered(t: Tensor) -> Tensor:
        nodes = trace.nodes(t, t.dim())
        ids = torch.arange(len(table), len(table) + nodes.size, device="cpu").view(nodes.shape)
        table.extend(nodes.flat)
        return ids * places.numel() + places.view(*_MARKS, *[1] * (t.dim() - POINT_AXES))

    def looked_up(ids: Tensor) -> Pairwise:
        found = ids.numpy()
        marks = places.numpy().reshape(*_MARKS, *[1] * (found.ndim - POINT_AXES))
        if (
            found.shape[:POINT_AXES] != _MARKS
            or ((found % marks.size != marks) & (found != 0)).any()
        ):
            raise ValueError("it moves numbers between points")
        nodes = np.array(table, dtype=object)[found[:1, :1, :1] // marks.size]
        return typed(nodes, common_dtype(parts))

    parts = list(args[0]) if isinstance(args[0], list | tuple) else [args[0]]
    first = [numbered(t) for t in parts]
    out = function(first if isinstance(args[0], list | tuple) else first[0], *args[1:], **kwargs)
    return looked_up(out) if isinstance(out, Tensor) else tuple(map(looked_up, out))


def _indexed(trace: Context, a: Any, index: Any) -> Any:
    """Most functions only pick a feature or add an axis for one, which numpy does sooner."""
    if is_of_features(a, index):
        return Pairwise(trace.nodes(a, a.dim())[index], a.dtype)
    return _moved(Tensor.__getitem__, trace, a, index)


def _reshaped(function: Any, trace: Context, a: Any, *args: Any, **kwargs: Any) -> Pairwise:
    """For a function whose arguments name the sizes of the points' axes."""
    blank = [
        torch.empty(t.shape, device="meta") if isinstance(t, Tensor) else t for t in (a, *args)
    ]
    shape, nodes = function(*blank, **kwargs).shape, trace.nodes(a, a.dim())
    features = (1,) * POINT_AXES + shape[POINT_AXES:]
    if function in _EXPANDING:
        return Pairwise(np.broadcast_to(trace.nodes(a, len(shape)), features), a.dtype)
    if shape[:POINT_AXES] != a.shape[:POINT_AXES] or any(isinstance(v, torch.dtype) for v in args):
        raise ValueError("it moves numbers between points")
    return Pairwise(nodes.reshape(features), a.dtype)


def _assigned(trace: Context, a: Any, index: Any, value: Any) -> Pairwise:
    """`a` after `a[index] = value`, for a mask and a number, or for some of the features."""
    if isinstance(index, Tensor):
        is_number = not isinstance(value, Tensor) or value.dim() == 0
        if index.dtype != torch.bool or index.dim() < POINT_AXES or not is_number:
            raise ValueError("it picks pairs")
        mask = index[(..., *[None] * (a.dim() - index.dim()))]
        return RULES[Tensor.masked_fill](trace, a, mask, value)
    first, *rest = index
    if first is not ... or len(rest) > a.dim() - POINT_AXES or {*map(type, rest)} - {int, slice}:
        raise ValueError("it may pick points")
    if not (a.is_floating_point() or a.is_complex()):
        raise TypeError("it rounds the value")
    nodes = trace.nodes(a, a.dim()).copy()
    nodes[index] = trace.nodes(value, nodes[index].ndim)
    return typed(each(as_complex, nodes) if a.is_complex() else nodes, a.dtype)


@rule("squeeze")
def _squeeze(trace: Context, a: Any, dim: Dims) -> Pairwise:
    nodes = trace.nodes(a, a.dim())
    axes = tuple(axis for axis in feature_axes(dim, a.dim()) if nodes.shape[axis] == 1)
    return Pairwise(nodes.squeeze(axes), a.dtype)


@rule("broadcast_tensors")
def _broadcast(trace: Context, *tensors: Any) -> tuple[Pairwise, ...]:
    arrays = np.broadcast_arrays(*aligned(trace, tensors))
    return tuple(Pairwise(nodes, t.dtype) for nodes, t in zip(arrays, tensors, strict=True))


_VIEWING = (
    "select narrow unsqueeze unbind split chunk tensor_split transpose swapaxes mT "
    "permute movedim moveaxis diagonal flatten unflatten contiguous"
)
_COPYING = (
    "cat concat concatenate stack flip roll repeat repeat_interleave tile index_select "
    "diag_embed tril triu"
)
_TRIANGLES, _ROLLING = named("tril triu"), named("roll")
_EXPANDING = named("expand expand_as broadcast_to")
_RESHAPING = [*_EXPANDING, *named("reshape reshape_as view view_as")]
RULES.update({f: functools.partial(_moved, f) for f in named(f"{_VIEWING} {_COPYING}")})
RULES.update({f: functools.partial(_reshaped, f) for f in _RESHAPING})
RULES[Tensor.__getitem__] = _indexed
RULES[Tensor.__setitem__], IN_PLACE[Tensor.__setitem__] = _assigned, Tensor.__setitem__
VIEWS.update(_RESHAPING, named(f"{_VIEWING} __getitem__ squeeze broadcast_tensors"))
VIEWS.update(named("to type type_as detach real imag conj positive einsum"))

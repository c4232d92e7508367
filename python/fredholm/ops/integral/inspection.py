"""Calls a user's kernel on a few of its pairs, once, to learn what tiles must know about it.

A function that reads other pairs would give results that depend on the tiles, and on the path.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from ..._common.checks import is_readable
from ..._common.nested import tensors_in
from ..._common.user_code import has_hooks
from ..dispatch.torch_state import is_eager, is_inside_compiled_call
from ..formula.rules import named
from ..pairs import Tile
from .geometry import Geometry

_RANKING = set(named("kthvalue median quantile topk"))
_ROWS, _COLUMNS = 7, 11  # whose product seldom divides the size of a weight


class Findings(NamedTuple):
    width: int = 0  # the most numbers per pair in one of its tensors
    is_random: bool = False
    fits_lists: bool = True  # whether its result has the right shape for a list of pairs


_found: weakref.WeakKeyDictionary[nn.Module, dict[tuple[bool, ...], Findings]]
_found = weakref.WeakKeyDictionary()


def findings(kernel: nn.Module, geometry: Geometry) -> Findings:
    """Those for the most points, since the geometry may be a part of the one that was tried."""
    if torch.compiler.is_compiling():
        return Findings()
    found, state = _found.get(_original(kernel), {}), _state(kernel, geometry)[2:]
    tried = sorted(key for key in found if key[2:] == state)
    return found[tried[0]] if tried else Findings()


def is_due(kernel: nn.Module, geometry: Geometry, like: Tensor) -> bool:
    """A hook must see the real calls alone."""
    if not is_eager() or _state(kernel, geometry) in _found.get(_original(kernel), {}):
        return False
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    is_plain = is_readable(like) and like.numel() > 0 and not is_inside_compiled_call()
    return is_plain and not any(map(has_hooks, kernel.modules()))


def _state(kernel: nn.Module, geometry: Geometry) -> tuple[bool, ...]:
    are_few = [side.points.shape[1] <= _COLUMNS for side in (geometry.queries, geometry.sources)]
    return (*are_few, _lists(geometry), *[part.training for part in kernel.modules()])


def _lists(geometry: Geometry) -> bool:
    return geometry.skip_self or not geometry.has_all_pairs


def inspect(
    kernel: nn.Module,
    function: Callable[..., Tensor],
    geometry: Geometry,
    u: Tensor,
    g: Callable[[Tensor], Tensor] | None,
) -> None:
    """`function` is the kernel on pairs. u has its channels last, and any number of points."""
    x, y = geometry.coordinates(u.dtype)
    cards = [u.device] if u.is_cuda else []
    # Its graphs must not count as those of a checkpoint around the integral.
    hooks = saved_tensors_hooks(Tensor.detach, lambda t: t)
    with torch.random.fork_rng(cards), hooks, _Watcher() as watcher:
        layouts, faults = _layouts(geometry, x, y), set[str | None]()
        with suppress(Exception):  # it needs all points, or the real call will raise too
            sides = [t[:1] for t in (x, geometry.with_normals(y), u, u if g is None else g(u))]
            try:
                faults.update(_fault(function, sides, *layout, watcher) for layout in layouts)
            except RuntimeError:
                watcher.shape = torch.Size([1, 1])
                if all(_takes_points_as_features(function, sides, n) for n in (5, 7)):
                    faults.add("axis")
    if "axis" in faults:
        raise ValueError(
            f"kernel is this {type(kernel).__name__}, which gives a feature for each point. One of "
            "its terms has lost its last axis: write sum(-1, keepdim=True), or x[..., :1]."
        )
    if watcher.has_reduced or ("mixing" in faults and "random" not in faults):
        raise ValueError(
            f"kernel is this {type(kernel).__name__}, whose value at one pair of points depends on "
            "the other pairs, as with a mean over them or tril. Compute such a number beforehand, "
            "and use causal=True for a triangle. Let x and y broadcast, as in x - y: "
            "with causal, radius or skip_self, both may be lists of pairs."
        )
    own = Findings(watcher.width, "random" in faults, "shape" not in faults or not _lists(geometry))
    _found.setdefault(_original(kernel), {})[_state(kernel, geometry)] = own


def _original(kernel: nn.Module) -> nn.Module:
    return vars(kernel).get("_copied_from", kernel)


def _layouts(geometry: Geometry, x: Tensor, y: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Indices of queries and sources that broadcast as in tiles, to pairs of the first sample."""
    m, n, device, neighbors = x.shape[1], y.shape[1], y.device, geometry.neighbors

    def spread(count: int, among: int) -> Tensor:
        count = min(count, among - (among > 1))  # never all, or a value for each point would fit
        return (2 * torch.arange(count, device=device) + 1) * among // max(1, 2 * count)

    rows, columns = spread(_ROWS, m)[:, None], spread(_COLUMNS, n)[None]
    if not _lists(geometry):
        return [(rows, columns)]
    if neighbors is None:
        rows, columns = (t.flatten() for t in torch.broadcast_tensors(rows, columns))
    else:
        edges = spread(_ROWS * _COLUMNS, int(neighbors.offsets[m]))
        rows = torch.searchsorted(neighbors.offsets, edges, right=True) - 1
        columns = neighbors.indices[edges]
    pairs = geometry.keys._replace(places=(x, y) if geometry.skip_self else None)
    factor = pairs.with_factor(Tile(rows, columns, None)).factor
    is_kept = torch.ones_like(rows, dtype=torch.bool) if factor is None else factor[0, :, 0] != 0
    for present, own in ((geometry.queries.present, rows), (geometry.sources.present, columns)):
        is_kept = is_kept if present is None else is_kept & present[0, own, 0]
    rows, columns = rows[is_kept], columns[is_kept]
    while len(rows) in (m, n) and len(rows) > 1:
        rows, columns = rows[1:], columns[1:]
    return [(rows[:, None], columns[:, None]), (rows[None], columns[None])]


def _fault(
    function: Callable[..., Tensor],
    sides: list[Tensor],
    rows: Tensor,
    columns: Tensor,
    watcher: "_Watcher",
) -> str | None:
    """Why its value changes, if it does, when one pair takes the places of all. The shapes stay,
    so that the rounding does too.
    """
    if (shape := torch.broadcast_shapes(rows.shape, columns.shape)).numel() == 0:
        return None

    def at(rows: Tensor, columns: Tensor) -> Tensor:
        given = [t[:, own % t.shape[1]] for t, own in zip(sides, (rows, columns) * 2, strict=True)]
        k = function(*given).detach()
        return k[(None,) * (4 - k.dim())]

    watcher.shape = shape
    first = at(rows, columns)
    if any(size not in (1, wanted) for size, wanted in zip(first.shape[1:3], shape, strict=True)):
        return "shape"
    watcher.shape = torch.Size([1, 1])
    first = first.expand(-1, *shape, *first.shape[3:])
    sizes = first.abs().nan_to_num(0, 0, 0).movedim(0, 2).flatten(0, 1).flatten(1).amax(1)
    order = sizes.argsort(descending=True).tolist()
    for place in (order[0], order[len(order) // 2]):
        i, j = divmod(place, shape[1])
        own = first[:, i : i + 1, j : j + 1]
        alone = at(*[t.expand(shape)[i, j].expand(t.shape) for t in (rows, columns)])
        is_same = (alone - own).abs() <= 1e-2 * own.abs() + 1e-4 * sizes.max()
        if not (is_same | ~own.isfinite()).all():
            repeats = torch.allclose(first, at(rows, columns), rtol=0, atol=0, equal_nan=True)
            return "mixing" if repeats else "random"
    return None


def _takes_points_as_features(function: Callable[..., Tensor], sides: list[Tensor], n: int) -> bool:
    """With as many queries as sources, such a slip broadcasts."""
    shapes = [(-1, n, 1, -1), (-1, 1, n, -1)] * 2
    k = function(*[t[:, :1, None].expand(shape) for t, shape in zip(sides, shapes, strict=True)])
    return k.shape[3:] == (n,)


class _Watcher(TorchFunctionMode):
    """Notes the widest tensor, and any rank among the queries or the sources, which may not show in
    the values of so few pairs.
    """

    shape, width, has_reduced = torch.Size([1, 1]), 0, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, (m, n) = func(*args, **(kwargs or {})), self.shape
        for t in tensors_in(out) if m * n > 1 else ():
            count = t.shape[1:].numel() if t.dim() > 3 else t.numel()
            if count % (m * n) == 0:
                self.width = max(self.width, count // (m * n))
            if func in _RANKING and min(m, n) > 1 and args and args[0].shape[1:3] == (m, n):
                self.has_reduced |= t.shape[1:3] in ((1, n), (m, 1))
        return out

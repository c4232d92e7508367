"""Calls a user's kernel on a few of its pairs, once, to learn what tiles must know about it.

A function that reads other pairs would give results that depend on the tiles, and on the path.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._common.nested import tensors_in
from ..._common.user_code import has_hooks
from ...domains.fitting.meshes import is_readable
from ..dispatch.torch_state import is_eager, is_inside_compiled_call
from .geometry import Geometry
from .pairs import Tile

_ROWS, _COLUMNS = 7, 11  # whose product seldom divides the size of a weight


class Findings(NamedTuple):
    width: int = 0  # the most numbers per pair in one of its tensors
    is_random: bool = False


# For each kernel, by whether it trains.
_found: weakref.WeakKeyDictionary[nn.Module, dict[bool, Findings]] = weakref.WeakKeyDictionary()


def findings(kernel: nn.Module) -> Findings:
    if torch.compiler.is_compiling():
        return Findings()
    return _found.get(_original(kernel), {}).get(kernel.training, Findings())


def is_due(kernel: nn.Module, like: Tensor) -> bool:
    """A hook must see the real calls alone."""
    if not is_eager() or kernel.training in _found.get(_original(kernel), {}):
        return False
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    is_plain = is_readable(like) and like.numel() > 0 and not is_inside_compiled_call()
    return is_plain and not any(map(has_hooks, kernel.modules()))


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
    with torch.random.fork_rng(cards), _Widest() as widest:
        layouts = _layouts(geometry, x, y)
        try:
            sides = (x, geometry.with_normals(y), u, u if g is None else g(u))
            faults = {_fault(function, sides, *layout, widest) for layout in layouts}
        except Exception:
            faults = set()
    if "mixing" in faults and "random" not in faults:
        raise ValueError(
            f"kernel is this {type(kernel).__name__}, whose value at one pair of points depends on "
            "the other pairs, as with a mean over them, batch normalisation or tril. Compute such "
            "a number beforehand and close over it, and use causal=True for a triangle."
        )
    if any(rows.numel() > 2 < columns.numel() for rows, columns in layouts):
        own = Findings(widest.width, "random" in faults)
        _found.setdefault(_original(kernel), {})[kernel.training] = own


def _original(kernel: nn.Module) -> nn.Module:
    return vars(kernel).get("_copied_from", kernel)


def _layouts(geometry: Geometry, x: Tensor, y: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Indices of queries and of sources that broadcast as in tiles, to pairs that the sum has."""
    m, n, device, neighbors = x.shape[1], y.shape[1], y.device, geometry.neighbors

    def spread(count: int, among: int) -> Tensor:
        count = min(count, among - (among > 1))  # never all, or a value for each point would fit
        return (2 * torch.arange(count, device=device) + 1) * among // max(1, 2 * count)

    rows, columns = spread(_ROWS, m)[:, None], spread(_COLUMNS, n)[None]
    if geometry.has_all_pairs and not geometry.skip_self:
        return [(rows, columns)]
    if neighbors is None:
        rows, columns = (t.flatten() for t in torch.broadcast_tensors(rows, columns))
    elif len(neighbors.offsets) == m + 1:
        edges = spread(_ROWS * _COLUMNS, len(neighbors.indices))
        rows = torch.searchsorted(neighbors.offsets, edges, right=True) - 1
        columns = neighbors.indices[edges]
    else:  # a graph for each sample, which has no pair that is known to be in all
        return []
    pairs = geometry.keys._replace(places=(x, y) if geometry.skip_self else None)
    factor = pairs.with_factor(Tile(rows, columns, None)).factor
    is_kept = torch.ones_like(rows, dtype=torch.bool) if factor is None else factor[..., 0].all(0)
    for present, own in ((geometry.queries.present, rows), (geometry.sources.present, columns)):
        is_kept = is_kept if present is None else is_kept & present[:, own, 0].all(0)
    rows, columns = rows[is_kept], columns[is_kept]
    while len(rows) in (m, n) and len(rows) > 1:
        rows, columns = rows[1:], columns[1:]
    return [(rows[:, None], columns[:, None]), (rows[None], columns[None])]


def _fault(
    function: Callable[..., Tensor],
    sides: tuple[Tensor, ...],
    rows: Tensor,
    columns: Tensor,
    widest: "_Widest",
) -> str | None:
    """Why its value changes, if it does, when one pair takes the places of all. The shapes stay,
    so that the rounding does too.
    """
    if (shape := torch.broadcast_shapes(rows.shape, columns.shape)).numel() == 0:
        return None

    def at(rows: Tensor, columns: Tensor) -> Tensor:
        given = [t[:, own % t.shape[1]] for t, own in zip(sides, (rows, columns) * 2, strict=True)]
        k = function(*given).detach()
        return k[(None,) * (4 - k.dim())].expand(-1, *shape, *[-1] * max(1, k.dim() - 3))

    widest.pairs = shape.numel()
    first = at(rows, columns)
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


class _Widest(TorchFunctionMode):
    """Of one sample."""

    pairs, width = 0, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        for t in tensors_in(out) if self.pairs > 1 else ():
            count = t.shape[1:].numel() if t.dim() > 3 else t.numel()
            if count % self.pairs == 0:
                self.width = max(self.width, count // self.pairs)
        return out

"""Work on many points in pieces, so that memory stays linear in the points."""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from .._torch_private import is_in_dual_level, is_in_torch_func
from .checks import holds_without_waiting, is_exporting_to_onnx
from .nested import tensors_in

Result = TypeVar("Result")

_TILE_ENTRIES = 1 << 22


def tiles(count: int, entries_each: int, least: int = 1) -> list[slice]:
    """Cuts `count` items into pieces whose temporaries hold a few million numbers, if `least`
    items do not take more.
    """
    is_open = isinstance(count * entries_each, torch.SymInt) and is_exporting_to_onnx()
    fits = count * entries_each <= _TILE_ENTRIES
    if not is_open and torch.compiler.is_compiling():  # a graph does not know a search's count
        fits = torch.fx.experimental.symbolic_shapes.guard_or_true(fits)
    if is_open or fits:
        return [slice(None)]
    size = max(1, least, _TILE_ENTRIES // entries_each)
    return [slice(start, start + size) for start in range(0, count, size)]


def map_tiles(
    function: Callable[[slice], Result], count: int, entries_each: int, least: int = 1
) -> Iterator[Result]:
    """Yields function(piece). With several pieces, backward recomputes each one's temporaries."""
    pieces = tiles(count, entries_each, least)
    for piece in pieces:
        if len(pieces) == 1 or not torch.is_grad_enabled() or is_in_torch_func():
            yield function(piece)
        elif piece is not pieces[0] or torch.compiler.is_compiling():
            yield checkpoint(function, piece, use_reentrant=False)
        else:
            with set_checkpoint_early_stop(enable=False):
                first = checkpoint(_repeating(function), piece, use_reentrant=False)
            yield first


def _repeating(function: Callable[[slice], Result]) -> Callable[[slice], Result]:
    """The same function, which raises if a second call gives other values."""
    earlier: list[Tensor] = []

    def run(piece: slice) -> Result:
        out = function(piece)
        now = next(tensors_in(out)).detach().nan_to_num(0, 0, 0)
        earlier[:] = earlier or [now]
        is_changed = (now - earlier[0]).norm() > 1e-3 * now.norm()
        if holds_without_waiting(~is_changed) is False:
            raise RuntimeError(
                "a function gives other values in backward than it did in forward. Leave its "
                "points, and what it closes over, unchanged until backward has run."
            )
        return out

    return run


def cat_tiles(
    function: Callable[[slice], Tensor], count: int, entries_each: int, dim: int, least: int = 1
) -> Tensor:
    """Joins the results of `map_tiles`. Kept one by one, they would pin the freed temporaries
    between them, and the process would grow with the square of the points.
    """
    parts = map_tiles(function, count, entries_each, least)
    first = next(parts)
    is_plain = not (torch.compiler.is_compiling() or torch.jit.is_tracing() or first.requires_grad)
    if (
        not is_plain
        or (size := first.shape[dim]) == count
        or is_in_torch_func()
        or is_in_dual_level()
    ):
        return torch.cat([first, *parts], dim)
    out = first.new_empty(*first.shape[:dim], count, *first.shape[dim:][1:])
    for target, part in zip(out.split(size, dim), itertools.chain([first], parts), strict=True):
        target.copy_(part)
    return out


def exact_distances(a: Tensor, b: Tensor) -> Tensor:
    """`torch.cdist` without the expanded square, which cancels far from the origin."""
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")

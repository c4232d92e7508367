"""Results that backward computes again, one by one, instead of keeping them.

A checkpoint repeats all of a block. Here only what is marked `transient` is repeated, so sums over
all points, their exchange between ranks and the block's last products run once.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._torch_private import keeps_graph, version
from .dispatch.precision import without_autocast
from .dispatch.torch_state import is_eager


class _Kept:
    """Hooks switch off torch's own check for changes in place, so it is made here."""

    def __init__(self, t: Tensor) -> None:
        self._tensor, self._version = t.detach(), version(t)

    def value(self) -> Tensor:
        if version(self._tensor) != self._version:
            raise RuntimeError(
                f"a tensor of shape {tuple(self._tensor.shape)} that backward needs has been "
                "modified by an inplace operation. Change it after backward, or change a copy."
            )
        return self._tensor


class _Recipe:
    """Its result lives from its first use in backward until nothing more refers to it."""

    def __init__(self, function: Callable[..., Tensor], args: list[Any], result: Tensor) -> None:
        self._function, self._args, self._device = function, args, result.device
        self._result: Tensor | None = None

    def value(self) -> Tensor:
        if (result := self._result) is None:
            args = [a.value() if isinstance(a, _Kept | _View) else a for a in self._args]
            with torch.no_grad(), without_autocast(self._device):
                result = self._function(*args)
            self._result = None if keeps_graph() else result
        return result


class _View:
    def __init__(self, recipe: _Recipe, t: Tensor) -> None:
        self._recipe, self._place = recipe, (t.shape, t.stride(), t.storage_offset())

    def value(self) -> Tensor:
        return self._recipe.value().as_strided(*self._place)


class _Thread(threading.local):
    # By their memory. Holding the results keeps other tensors from taking it.
    known: dict[int, tuple[Tensor, int, _Recipe]] | None = None


_thread = _Thread()


@contextmanager
def recomputing() -> Iterator[None]:
    """Within it, `transient` takes effect. Under `torch.func` and `torch.compile` it has none."""
    if (
        not (is_eager() and torch.is_grad_enabled())
        or torch.jit.is_tracing()
        or _thread.known is not None
    ):
        yield
        return
    _thread.known = {}
    try:
        with saved_tensors_hooks(_packed, lambda packed: packed.value()):
            yield
    finally:
        _thread.known = None


def transient(op: Callable[..., Tensor], *args: Any) -> Tensor:
    """op(*args), which must give a new tensor, and the same one each time."""
    result = op(*args)
    if is_eager() and _thread.known is not None and (address := _address(result)):
        recipe = _Recipe(op, [_packed(a) if isinstance(a, Tensor) else a for a in args], result)
        _thread.known[address] = (result, version(result), recipe)
    return result


def _packed(t: Tensor) -> _Kept | _View:
    result, known_version, recipe = (_thread.known or {}).get(_address(t), (None, 0, None))
    if (
        result is None
        or recipe is None
        or (known_version, result.dtype) != (version(result), t.dtype)
    ):
        return _Kept(t)
    return _View(recipe, t)


def _address(t: Tensor) -> int:
    """0 if it has no memory of its own."""
    is_plain = type(t) is Tensor and t.layout == torch.strided and not t.is_meta
    return t.untyped_storage().data_ptr() if is_plain else 0

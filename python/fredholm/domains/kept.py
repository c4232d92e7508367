"""What has been computed from some `Points`, for as long as they live and stay the same."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._common.constants import built, finished, isolated, on_clear
from .._common.nested import tensors_in
from .._torch_private import is_in_torch_func, untraced, version

if TYPE_CHECKING:
    from .points import Points

Result = TypeVar("Result")


class Shelf:
    """Results for single meshes, which follow them into batches and to other devices.

    It is pickled as its name alone. So a batch from a DataLoader's worker finds the shelves of the
    dataset's meshes. Whoever takes a result must check that it still suits the mesh.
    """

    def __init__(self, name: str) -> None:
        self.name, self.results = name, dict[Hashable, Any]()

    def __reduce__(self) -> tuple[Any, ...]:
        return shelf_named, (self.name,)


_shelves = weakref.WeakValueDictionary[str, Shelf]()


def shelf_named(name: str | None = None) -> Shelf:
    name = name or uuid.uuid4().hex
    return _shelves.setdefault(name, Shelf(name))


class Kept:
    """Results that hold until a domain's points, cells or absences change."""

    def __init__(self, domain: Points) -> None:
        self._points, self._present = domain.points.detach().clone(), domain._present()
        self._cells, self._results = domain._cells, dict[Hashable, Any]()
        self._note(finished(domain, self._points.device))

    def get(
        self, key: Hashable, build: Callable[[], Result], results: dict[Any, Any] | None = None
    ) -> Result:
        """Plain tensors without a graph. `results` may be a dictionary that `table` has given."""
        results, device = self._results if results is None else results, self._points.device
        if (found := results.get(key)) is None:
            is_inner = getattr(_thread, "is_building", False)
            found = results[key] = build() if is_inner else built(_plainly, build, device=device)
        if device.type == "cuda":  # or their memory could be handed out while this stream reads it
            stream = torch.cuda.current_stream(device)
            with untraced():
                for t in tensors_in(found):
                    t.record_stream(stream)
        return found

    def table(self, key: Hashable, kind: Callable[[], Result]) -> Result:
        """An empty dictionary of that kind at first."""
        return self._results.setdefault(key, kind())

    def suits(self, domain: Points) -> bool:
        if not are_equal(self._cells, domain._cells):
            return False
        is_untouched = self._weights() is domain.weights and self._versions == _versions(domain)
        if domain.points.is_cuda and is_untouched:  # where a comparison would be a wait
            return True
        is_same = are_equal(domain.points.detach(), self._points)
        if is_same := is_same and torch.equal(domain._present(), self._present):
            self._note(domain)
        return is_same

    def _note(self, domain: Points) -> None:
        self._weights, self._versions = weakref.ref(domain.weights), _versions(domain)


_thread = threading.local()


def _plainly(build: Callable[[], Result]) -> Result:
    _thread.is_building = True
    with torch.no_grad():
        return build()


def are_equal(a: Tensor | None, b: Tensor | None) -> bool:
    """NaN equals NaN."""
    if a is b or a is None or b is None:
        return a is b
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True)


def _versions(domain: Points) -> list[int]:
    return [version(domain.points), version(domain.weights)]


_kept = WeakIdKeyDictionary()


def kept_for(domain: Points) -> Kept:
    """By the tensor of the points, since users wrap the same one in new `Points`."""
    if is_in_torch_func():
        return isolated(kept_for, domain, device=domain.points.device)
    if (kept := _kept.get(domain.points)) is None or not kept.suits(domain):
        kept = _kept[domain.points] = Kept(domain)
    return kept


def _clear() -> None:
    _kept.clear()
    for shelf in list(_shelves.values()):
        shelf.results.clear()


on_clear.append(_clear)

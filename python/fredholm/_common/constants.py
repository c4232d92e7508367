"""One cache for all tables that depend only on a description, such as a grid's weights.

Each device has a budget in bytes, beyond which the least recently used tables are dropped. A table
that was used during the capture of a CUDA graph stays for good, because the graph points at it.

On a card, a table is complete before it is kept, so that any stream may read it.
"""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Result = TypeVar("Result")

BUDGET = 128 << 20
# A step must not rebuild its own tables, however large. So the budget grows to hold this many of
# the size of the largest recent one.
_TABLES_OF_A_STEP = 4
_RECENT = 16
_LEAST_BYTES = 64 << 10  # which bounds the number of entries too
_CPU = torch.device("cpu")


@dataclass(eq=False, slots=True)
class Entry:
    value: Any
    device: torch.device
    nbytes: int
    last_use: int
    is_captured: bool = False


# Every change is one call of the dictionary, so neither threads nor a fork need a lock.
_entries: dict[Hashable, Entry] = {}
now = itertools.count().__next__
# Whoever keeps tables of its own accord is told here which ones to let go.
on_drop: list[Callable[[set[Entry]], None]] = []
on_clear: list[Callable[[], None]] = []  # each drops what meshes or operators hold


def cached_constants(build: Callable[..., Result]) -> Callable[..., Result]:
    """Caches `build(*description, device)`, which runs as in `built`."""

    def find(*args: Any) -> Result:
        if (entry := _entries.get(key := (build, args))) is None:
            return remember(key, built(build, *args, device=args[-1]), args[-1])
        use((entry,), entry.device)
        return entry.value

    @functools.wraps(build)
    def lookup(*args: Any) -> Result:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(find)(*args)
        return find(*args)

    return lookup


def cached_unless_traced(build: Callable[..., Result]) -> Callable[..., Result]:
    """`cached_constants` for what plain torch builds. A graph then holds those steps."""
    cached = cached_constants(build)

    @functools.wraps(build)
    def lookup(*args: Any) -> Result:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        return build(*args) if is_traced else cached(*args)

    return lookup


def isolated(function: Callable[..., Result], *args: Any, device: torch.device = _CPU) -> Result:
    """function(*args) in a thread of its own, which queues on the caller's stream of `device`.

    torch keeps its modes per thread, so this gives plain tensors even under inference mode,
    autocast, a default device, tracing or `torch.func`. It also stays out of a CUDA graph.
    """
    stream = torch.cuda.current_stream(device) if _can_wait(device) else None

    names: list[int] = []

    def work() -> Result:
        names.append(threading.get_ident())
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            return function(*args)

    with ThreadPoolExecutor(1) as thread:
        task = thread.submit(work)
        try:
            return task.result()
        finally:
            if names and not task.done():  # Ctrl-C reaches only the main thread
                stop = ctypes.py_object(KeyboardInterrupt)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(names[0]), stop)


def built(build: Callable[..., Result], *args: Any, device: torch.device) -> Result:
    """`isolated`, for a result that will be kept."""
    return isolated(lambda: finished(build(*args), device), device=device)


def finished(value: Result, device: torch.device) -> Result:
    """Waits for the work that makes it, so that any stream may read it."""
    if _can_wait(device):
        torch.cuda.current_stream(device).synchronize()
    return value


def _can_wait(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def use(entries: Sequence[Entry], device: torch.device) -> None:
    moment = now()
    is_captured = (
        device != _CPU and device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    )
    for entry in entries:
        entry.last_use = moment
        if is_captured:
            entry.is_captured = True


def used_since(moment: int, device: torch.device) -> list[Entry]:
    return [e for e in _entries.copy().values() if e.last_use > moment and e.device == device]


def recall(key: Hashable) -> Any:
    """What `remember` was given, or None."""
    if (entry := _entries.get(key)) is None:
        return None
    use((entry,), entry.device)
    return entry.value


def remember(key: Hashable, value: Result, device: torch.device) -> Result:
    """Returns the value that is now kept, which is another thread's if that came first."""
    nbytes = max(_LEAST_BYTES, _bytes_in(value))
    entry = _entries.setdefault(key, Entry(finished(value, device), device, nbytes, now()))
    use((entry,), entry.device)
    if not entry.is_captured:  # a capture cannot wait for the device
        _keep_to_budget(device)
    return entry.value


def forget(key: Hashable) -> None:
    if (entry := _entries.get(key)) is not None:
        _drop({key: entry}, entry.device)


def clear_caches() -> None:
    """Frees all tables, stencils, searches and trees that earlier calls have kept.

    No result changes: the next call builds again what it needs. Tables that a captured CUDA graph
    reads stay.

    >>> fh.clear_caches()
    """
    for clear in on_clear:
        clear()
    for device in {entry.device for entry in _entries.copy().values()}:
        _drop(dict(_loose(device)), device)


def _loose(device: torch.device) -> list[tuple[Hashable, Entry]]:
    return [(k, e) for k, e in _entries.copy().items() if e.device == device and not e.is_captured]


def _keep_to_budget(device: torch.device) -> None:
    loose = _loose(device)
    loose.sort(key=lambda item: item[1].last_use, reverse=True)
    sizes = [entry.nbytes for _, entry in loose]
    budget = max(BUDGET, _TABLES_OF_A_STEP * max(sizes[:_RECENT], default=0))
    _drop(dict(loose[sum(total <= budget for total in itertools.accumulate(sizes)) :]), device)


def _drop(dropped: dict[Hashable, Entry], device: torch.device) -> None:
    if not dropped:
        return
    if _can_wait(device):  # torch would reuse the memory while another stream still reads it
        torch.cuda.synchronize(device)
    for key in dropped:
        _entries.pop(key, None)
    for listener in on_drop:
        listener(set(dropped.values()))


def _bytes_in(value: Any) -> int:
    """Of the arrays in it, through sequences and the attributes of plain objects."""
    if isinstance(value, Tensor | np.ndarray):
        return value.nbytes
    if isinstance(value, str | int):  # an enum's attributes lead back to itself
        return 0
    if isinstance(value, Sequence):
        return sum(map(_bytes_in, value))
    return sum(map(_bytes_in, getattr(value, "__dict__", {}).values()))

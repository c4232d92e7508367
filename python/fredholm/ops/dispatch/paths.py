"""Seeing and forcing the path that a call takes.

Both settings hold for the whole process, because autograd runs backward on threads of its own.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..._torch_private import HAS_FUSED_OPS

PATHS = ("native", "matmul", "fft", "filter_bank", "formula", "multipole", "reference")

_UNFORCED = None if HAS_FUSED_OPS else "reference"
forced: str | None = _UNFORCED
_records: dict[int, list[tuple[str, str]]] = {}


class Explained(str):
    """A slower path's name, with the `reason` why a call took it."""

    reason = ""

    def __repr__(self) -> str:
        return f"'{self}' (because {self.reason})" if self.reason else super().__repr__()


class _Thread(threading.local):
    is_muted = False
    taken: list[tuple[str, str]] | None = None


_thread = _Thread()


@contextmanager
def force_path(path: str | None) -> Iterator[None]:
    """Makes ops take `path` wherever it applies.

    The paths are native, matmul, fft, filter_bank, formula, multipole and reference. `matmul` uses
    torch's matrix products, on any device. `formula` traces radial and network kernels too, and
    warns of each kernel that it cannot trace. `multipole` makes a sum with a tolerance build its
    tree however few the points are. On a GPU no trial runs meanwhile.

    >>> with fh.force_path("reference"), fh.record_paths() as taken:
    ...     _ = fh.analyze(torch.ones(1, 1, 8), fh.bases.Fourier(4))
    >>> taken
    [('project', 'reference')]
    """
    global forced
    if path is not None and path not in PATHS:
        raise ValueError(f"path is {path!r}, but it must be None or one of {', '.join(PATHS)}.")
    previous, forced = forced, _UNFORCED or path
    try:
        yield
    finally:
        forced = previous


@contextmanager
def record_paths() -> Iterator[list[tuple[str, str]]]:
    """Gives a list that receives (op, path) for every op that runs, backward included.

    The path is "reference" wherever an op falls to its twin in plain torch, also for forward mode
    or a higher derivative. In a compiled graph, such a derivative shows only when it is traced.
    Where a kernel's function cannot be fused, the path is "tiled", and its `.reason` says why.

    >>> with fh.record_paths() as taken:
    ...     _ = fh.analyze(torch.ones(1, 1, 8), fh.bases.Fourier(4))
    >>> taken
    [('project', 'native')]
    """
    taken: list[tuple[str, str]] = []
    _records[id(taken)] = taken
    try:
        yield taken
    finally:
        del _records[id(taken)]


def explained(path: str, reason: str | None) -> Explained:
    named = Explained(path)
    named.reason = reason or ""
    return named


def record(op: str, path: str, reason: str | None = None) -> None:
    if _records or _thread.taken is not None:
        record_all([(op, path if reason is None else explained(path, reason))])


def record_all(entries: Sequence[tuple[str, str]]) -> None:
    if _thread.taken is not None:
        _thread.taken.extend(entries)
    if _records and not _thread.is_muted:
        for taken in tuple(_records.values()):
            taken.extend(entries)


@contextmanager
def of_this_thread() -> Iterator[list[tuple[str, str]]]:
    """Like `record_paths`, but leaves out other threads."""
    taken: list[tuple[str, str]] = []
    previous, _thread.taken = _thread.taken, taken
    try:
        yield taken
    finally:
        _thread.taken = previous


@contextmanager
def unrecorded() -> Iterator[None]:
    """Keeps this thread's calls out of every record."""
    previous, _thread.is_muted = _thread.is_muted, True
    try:
        yield
    finally:
        _thread.is_muted = previous

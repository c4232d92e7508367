"""Repeats an op's native calls without its Python, which spares the host.

For given shapes and settings, a spectral op always makes the same native calls, on other addresses.
Its second run is recorded. Later runs allocate the outputs and make one call, which repeats them.
"""

from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._common import constants
from ..._common.nested import tensors_in
from . import backend, faults, paths, trial
from .choice import settings

_REMEMBERED = 256
_ALIGNMENT = 256  # of torch's allocations on a card


class _Replay(NamedTuple):
    recording: Any
    shapes: list[tuple[tuple[int, ...], torch.dtype]]  # of the outputs
    is_single: bool  # whether the op returns one tensor rather than a tuple
    taken: list[tuple[str, str]]
    tables: list[Tensor]  # those of the plans, which the recording points at
    entries: list[constants.Entry]  # where they are cached


class _Unrecorded(Enum):
    NEW = auto()
    RAN_ONCE = auto()
    UNREPEATABLE = auto()


known: dict[Hashable, _Replay | _Unrecorded] = {}
_drops = 0


def _drop_recordings(dropped: set[constants.Entry]) -> None:
    global _drops
    _drops += 1
    for kind, replay in known.copy().items():
        if type(replay) is _Replay and not dropped.isdisjoint(replay.entries):
            known.pop(kind, None)


constants.on_drop.append(_drop_recordings)


def replayed(kind: Hashable, compute: Callable[..., Any], args: Sequence[Any], count: int) -> Any:
    """compute(*args), whose first `count` arguments are tensors. `kind` tells all but their values.

    Wherever every step takes the native path, `compute` must not change a tensor through torch.
    """
    like, tensors = args[0], [t.contiguous() for t in args[:count]]
    if faults.always_waits:  # for each op by itself
        return compute(*tensors, *args[count:])
    kind = (kind, settings(like))
    replay = known.get(kind, _Unrecorded.NEW)
    if type(replay) is _Replay:
        constants.use(replay.entries, like.device)
        outputs = [like.new_empty(shape, dtype=dtype) for shape, dtype in replay.shapes]
        backend.call("replay", like, replay.recording, [None, *tensors, *outputs])
        paths.record_all(replay.taken)
        return outputs[0] if replay.is_single else tuple(outputs)
    if replay is _Unrecorded.RAN_ONCE:
        return _record(kind, compute, tensors, args[count:])
    if replay is _Unrecorded.NEW:
        if len(known) >= _REMEMBERED:
            known.clear()
        is_served = paths.forced in (None, "native") and backend.serves(like.device)
        known[kind] = _Unrecorded.RAN_ONCE if is_served else _Unrecorded.UNREPEATABLE
    return compute(*tensors, *args[count:])


def _record(
    kind: Hashable, compute: Callable[..., Any], tensors: list[Tensor], options: Sequence[Any]
) -> Any:
    if len({t.data_ptr() for t in tensors}) < len(tensors):  # which would be told apart by nothing
        return compute(*tensors, *options)
    changes, start = (trial.undecided, _drops), constants.now()
    with backend.recorded(tensors[0]) as calls, paths.of_this_thread() as taken:
        out = compute(*tensors, *options)
    if (trial.undecided, _drops) != changes:  # the paths may still change, or a table has left
        return out
    outputs = [out] if isinstance(out, Tensor) else list(out)
    known[kind] = _Unrecorded.UNREPEATABLE
    if calls.recording.is_complete and all(path == "native" for _, path in taken):
        passed = {t.data_ptr(): t for t in tensors_in(calls.arguments)}
        if _place(calls.recording, tensors, outputs, passed):
            for address, _ in calls.recording.uses:
                passed.pop(address, None)
            shapes = [(tuple(t.shape), t.dtype) for t in outputs]
            is_single, tables = isinstance(out, Tensor), [*passed.values()]
            entries = constants.used_since(start, tensors[0].device)
            known[kind] = _Replay(calls.recording, shapes, is_single, taken, tables, entries)
    return out


def _place(
    recording: Any, inputs: list[Tensor], outputs: list[Tensor], passed: dict[int, Tensor]
) -> bool:
    """Tells the recording where its operands will be. False if torch had made or copied one."""
    arrays = [0, *(t.data_ptr() for t in (*inputs, *outputs))]  # null comes first
    places = {address: (arrays.index(address), 0) for address in arrays}
    filled = set(arrays[: 1 + len(inputs)])
    for address, is_written in recording.uses:
        if not (is_written or address in filled):
            return False
        filled.add(address)
        if address not in places:
            places[address] = (len(arrays), recording.scratch_bytes)
            recording.scratch_bytes += -(-passed[address].nbytes // _ALIGNMENT) * _ALIGNMENT
    recording.places = [places[address] for address, _ in recording.uses]
    return filled.issuperset(arrays)

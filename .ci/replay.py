"""Repeats the native calls of `fredholm check` in a Python without torch, as under qemu.

python replay.py record FILE
python replay.py play FILE FOLDER SET    with the module _C in FOLDER, on that instruction set
"""

import array
import enum
import importlib
import pickle
import sys
from pathlib import Path
from typing import Any

CODES = {"torch.float32": "f", "torch.float64": "d"}


class Buffer:
    """A tensor's whole storage, and where the tensor starts in it."""

    def __init__(self, data: array.array, start: int) -> None:
        self.data, self.start = data, start

    def data_ptr(self) -> int:
        return self.data.buffer_info()[0] + self.start


def record(path: Path) -> None:
    import torch

    from fredholm._check.jobs import all_jobs
    from fredholm.ops.dispatch import backend

    calls, call = [], backend.call

    def copied(args: Any) -> tuple[Any, list[array.array]]:
        held: dict[int, array.array] = {}

        def buffer(t: torch.Tensor) -> Buffer:
            storage = t.untyped_storage()
            raw = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()
            data = held.setdefault(
                storage.data_ptr(), array.array(CODES.get(str(t.dtype), "B"), raw)
            )
            return Buffer(data, t.data_ptr() - storage.data_ptr())

        def plain(value: Any) -> Any:
            """Loading a named tuple or an enum would import its module."""
            if isinstance(value, tuple | list):
                return tuple(map(plain, value))
            if isinstance(value, enum.Enum):
                return value.value
            return buffer(value) if isinstance(value, torch.Tensor) else value

        return plain(args), list(held.values())

    def recording(kernel: str, like: torch.Tensor, *args: Any, **options: Any) -> Any:
        before = copied(args)
        result = call(kernel, like, *args, **options)
        is_double = like.dtype == torch.float64
        # Rounding chooses the last pivots, and a recording cannot be stored.
        if not (kernel == "cholesky" and is_double) and kernel not in ("start_recording", "replay"):
            calls.append((kernel, is_double, *before, copied(args)[1]))
        return result

    # What a kernel leaves unwritten is then NaN on both sides.
    torch.use_deterministic_algorithms(True, warn_only=True)
    backend.call = recording
    own = [job for job in all_jobs("cpu", is_quick=True) if backend.instruction_set in job.back_end]
    if any(job.run().failures for job in own):
        sys.exit(1)
    path.write_bytes(pickle.dumps(calls))


def play(path: Path, folder: str, instruction_set: str) -> None:
    sys.path.insert(0, folder)
    module, calls = importlib.import_module("_C"), pickle.loads(path.read_bytes())
    if module.instruction_sets() != [instruction_set]:
        sys.exit(f"this processor has {module.instruction_sets()}, not only {instruction_set}")

    def allocate(size: int) -> Buffer:
        data = array.array("B", bytes(size + 64))
        return Buffer(data, -data.buffer_info()[0] % 64)

    for kernel, is_double, args, found, expected in calls:
        getattr(module, kernel)((instruction_set, is_double, 2, 0, 0, 0, allocate, None), *args)
        for ours, theirs in zip(found, expected, strict=True):
            pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if b == b]
            room = 0 if ours.typecode == "B" else 1e-9 if is_double else 1e-3
            room *= max((abs(b) for _, b in pairs), default=0)
            if not all(a == b or abs(a - b) <= room for a, b in pairs):
                sys.exit(f"{kernel} differs on {instruction_set}")
    print(f"{instruction_set}: {len(calls)} calls of {len({c[0] for c in calls})} kernels agree")


if __name__ == "__main__":
    if sys.argv[1] == "record":
        record(Path(sys.argv[2]))
    else:
        play(Path(sys.argv[2]), *sys.argv[3:])

"""Switching an op's kernels off, and naming the op whose kernel has faulted.

After an illegal address, CUDA refuses all further work in the process. It tells the host only at
some later call, so the culprit is known only if the host has waited before and after the op.
"""

import os
from collections.abc import Callable

import torch

DISABLED = frozenset(os.environ.get("FREDHOLM_DISABLE", "").replace(",", " ").split())
# The ops that have kernels, as `record_paths` names them. Each `Choice` adds its own.
names = {"anderson", "cholesky", "covariances", "fit", "index", "nearest", "search", "summation"}
names |= {"block", "block_backward", "slice_block", "slice_block_backward", "farthest", "winners"}

always_waits = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
# It is told each op's name as that starts, and None as it ends without a RuntimeError.
observer: Callable[[str | None], None] | None = None


class KernelFault(RuntimeError):
    pass


def check_disabled() -> None:
    """Once all ops are defined."""
    if unknown := DISABLED - names:
        raise ValueError(
            f"FREDHOLM_DISABLE has {', '.join(sorted(unknown))}, but only these ops have kernels: "
            f"{', '.join(sorted(names))}. Choose among them, or unset it."
        )


def is_poisoned(device: torch.device) -> bool:
    """Whether a fault has ended all work on the device."""
    try:
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(device).query()
    except RuntimeError:
        return True
    return False


class Blaming:
    """Gives a fault inside it the op's name. With `waits`, that fault can only be the op's own."""

    __slots__ = ("_device", "_op", "_waits")

    def __init__(self, op: str, device: torch.device, *, waits: bool = False) -> None:
        self._op, self._device = op, device
        self._waits = (
            (waits or always_waits)
            and device.type == "cuda"
            and not torch.cuda.is_current_stream_capturing()
        )

    def __enter__(self) -> None:
        if self._waits:
            torch.cuda.synchronize(self._device)
        if observer is not None:
            observer(self._op)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None and self._waits:
            try:
                torch.cuda.current_stream(self._device).synchronize()
            except RuntimeError as found:
                self._raise_if_fatal(found)
                raise
        elif isinstance(error, RuntimeError):
            return self._raise_if_fatal(error)
        if observer is not None:
            observer(None)

    def _raise_if_fatal(self, error: RuntimeError) -> None:
        if isinstance(error, KernelFault):
            raise error
        if not is_poisoned(self._device):
            return
        op, cause = self._op, str(error).strip().partition("\n")[0]
        setting = f"FREDHOLM_DISABLE={','.join(sorted(DISABLED | {op}))}"
        if self._waits:
            text = f"A kernel of fredholm's op {op} faulted on {self._device} ({cause})."
            remedy = f"Start again with {setting}, which runs that op in plain torch"
        else:
            text = f"fredholm's op {op} met a fault on {self._device} ({cause})."
            remedy = (
                "An earlier kernel may be the cause, so start again with CUDA_LAUNCH_BLOCKING=1. "
                f"If this op is named then too, {setting} runs it in plain torch"
            )
        raise KernelFault(
            f"{text} CUDA can do no more in this process, and its latest results may be wrong. "
            f"{remedy}. Please run `python -m fredholm check` and report its output."
        ) from error

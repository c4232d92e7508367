"""Calls into the compiled module."""

import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch  # before the compiled module, so that both use torch's OpenMP library
from torch import Tensor

from ..._torch_private import current_stream
from . import availability
from .precision import PRECISIONS, card_precision

module: Any = importlib.import_module("fredholm._C")

instruction_set = os.environ.get("FREDHOLM_ISA") or module.instruction_sets()[-1]
if instruction_set not in module.instruction_sets():
    raise ValueError(
        f"FREDHOLM_ISA is {instruction_set!r}, but this processor runs only "
        f"{', '.join(module.instruction_sets())}. Choose one of those, or unset it."
    )


def serves(device: torch.device) -> bool:
    """Whether there are native kernels for the device."""
    return device.type == "cpu" or (device.type == "cuda" and _serves_card(device.index))


@functools.cache
def _serves_card(index: int) -> bool:
    reason = availability.why_card_is_not_served(module, index)
    if reason:
        warnings.warn(
            f"fredholm has no kernels for cuda:{index} and uses plain torch there. {reason}",
            stacklevel=2,
        )
    return not reason


def name_for(like: Tensor) -> str:
    return "cuda" if like.is_cuda else instruction_set


def takes_channels(like: Tensor, *channels: int) -> bool:
    """Whether the fused pointwise kernels hold that many channels in shared memory."""
    return name_for(like) != "cuda" or max(channels) <= module.cuda_channel_limit(
        like.dtype == torch.float64
    )


def takes_narrow(like: Tensor, precision: str) -> bool:
    """Whether the kernels read and write bfloat16."""
    is_asked = precision == "bfloat16" and name_for(like) == "cuda"
    return is_asked and module.cuda_has_tensor_cores(max(0, like.get_device()))


def precision_for(like: Tensor, precision: str) -> str:
    """One of `PRECISIONS`, for an op's argument of that name. The CPU kernels round nothing."""
    return card_precision(precision, like.dtype) if name_for(like) == "cuda" else "full"


class Calls(NamedTuple):
    recording: Any  # the Recording of csrc/bindings/recording.h
    arguments: list[tuple[Any, ...]]  # kept alive, so that no two arrays share an address


class _Thread(threading.local):
    calls: Calls | None = None


_thread = _Thread()


@contextmanager
def recorded(like: Tensor) -> Iterator[Calls]:
    """Keeps this thread's calls, which still run."""
    previous, calls = _thread.calls, Calls(call("start_recording", like), [])
    _thread.calls = calls
    try:
        yield calls
    finally:
        _thread.calls = previous


def call(kernel: str, like: Tensor, *args: Any, precision: str = "full") -> Any:
    """Runs a kernel in the dtype of `like` and on its device, at one of `PRECISIONS`."""

    def allocate(size: int) -> Tensor:
        return like.new_empty(size, dtype=torch.uint8)

    run, recording = getattr(module, kernel), None
    if (calls := _thread.calls) is not None:
        recording = calls.recording
        calls.arguments.append(args)
    is_double, rest = (
        like.dtype == torch.float64,
        (PRECISIONS.index(precision), allocate, recording),
    )
    if not like.is_cuda:
        # Never cached: a forked DataLoader worker has its own count, and hangs with its parent's.
        return run((instruction_set, is_double, torch.get_num_threads(), 0, 0, *rest), *args)
    index = like.get_device()
    call = ("cuda", is_double, 1, index, current_stream(index), *rest)
    if index == torch.cuda.current_device():
        return run(call, *args)
    with torch.cuda.device(index):  # torch's way back creates no context on an unused card
        return run(call, *args)

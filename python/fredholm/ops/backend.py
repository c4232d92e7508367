"""Calls into the compiled module."""

import functools
import importlib
import os
import warnings
from typing import Any

import torch  # before the compiled module, so that both use torch's OpenMP library
from torch import Tensor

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


def precision_for(like: Tensor, precision: str) -> str:
    """One of `PRECISIONS`, for an op's argument of that name. The CPU kernels round nothing."""
    return card_precision(precision, like.dtype) if name_for(like) == "cuda" else "full"


def call(kernel: str, like: Tensor, *args: Any, precision: str = "full") -> None:
    """Runs a kernel in the dtype of `like` and on its device, at one of `PRECISIONS`."""

    def allocate(size: int) -> Tensor:
        return like.new_empty(size, dtype=torch.uint8)

    run = getattr(module, kernel)
    is_double, code = like.dtype == torch.float64, PRECISIONS.index(precision)
    if not like.is_cuda:
        # Never cached: a forked DataLoader worker has its own count, and hangs with its parent's.
        run((instruction_set, is_double, torch.get_num_threads(), 0, 0, code, allocate), *args)
        return
    index = like.get_device()
    call = ("cuda", is_double, 1, index, current_stream(index), code, allocate)
    if index == torch.cuda.current_device():
        run(call, *args)
    else:
        with torch.cuda.device(index):  # torch's way back creates no context on an unused card
            run(call, *args)


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


# The public way builds a Stream object, which takes about as long as a launch.
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)

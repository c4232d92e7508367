"""Calls into the compiled module."""

import functools
import importlib
import os
import warnings
from typing import Any

import torch  # before the compiled module, so that both use torch's OpenMP library
from torch import Tensor

from . import availability
from .precision import PRECISIONS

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


def call(kernel: str, like: Tensor, *args: Any, precision: str = "full") -> None:
    """Runs a kernel in the dtype of `like` and on its device. CPU kernels ignore `precision`."""

    def allocate(size: int) -> Tensor:
        return like.new_empty(size, dtype=torch.uint8)

    run = getattr(module, kernel)
    is_double, code = like.dtype == torch.float64, PRECISIONS.index(precision)
    if like.is_cuda:
        with torch.cuda.device(like.device):
            stream = torch.cuda.current_stream().cuda_stream
            run(("cuda", is_double, 1, like.device.index, stream, code, allocate), *args)
    else:
        # Never cached: a forked DataLoader worker has its own count, and hangs with its parent's.
        run((instruction_set, is_double, torch.get_num_threads(), 0, 0, code, allocate), *args)

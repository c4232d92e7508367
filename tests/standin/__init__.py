"""A stand-in CUDA device: torch presents a `cuda:0` whose tensors hold host memory.

torch's ops run their CPU kernels on it, and ours run in the emulator, as its large card unless
`FREDHOLM_EMULATOR_CARD` is set. Like a card, it refuses mixed devices, rounds factors to TF32 where
torch's settings allow that, and obeys `torch.cuda.set_sync_debug_mode`. New memory starts as NaN.
It raises where two streams race, and for the ops that deterministic algorithms refuse on CUDA.

    pytest --standin -m gpu
    python tests/standin SCRIPT ARGS          or -m MODULE, or -c CODE; child processes get it too
    python tests/standin --exec COMMAND ARGS  any command that starts Python

It says nothing about speed, graph replay or Triton. Its lists of the ops that wait or vary, in
rules.py, are a model of torch's CUDA kernels and have not been checked on a card.
"""

import functools
import os
import sys

from . import cuda_only, native, rules, torch_cuda
from .watching import capturing, poison, watch

__all__ = ["activate", "capturing", "is_active", "poison", "watch"]


@functools.cache
def activate():
    """Call it before the first backward pass, which fixes the devices that autograd serves."""
    os.environ.setdefault("FREDHOLM_EMULATOR_CARD", "large")
    torch_cuda.install()
    rules.register()
    cuda_only.register()
    if "fredholm._C" in sys.modules:
        native.route(sys.modules["fredholm._C"])
    if native.GENERATOR in sys.modules:
        native.route_generated(sys.modules[native.GENERATOR])


def is_active():
    return activate.cache_info().currsize > 0

"""NVRTC from its pip package, which needs no card and no CUDA build of torch."""

import ctypes
import functools
from pathlib import Path

from fredholm.ops.formula.nvrtc import Compiler


@functools.cache
def library():
    import nvidia

    for folder in map(Path, nvidia.__path__):
        for path in folder.glob("*/lib/libnvrtc.so.*"):
            # NVRTC opens its second library by name alone. A CUDA build of torch loads both too.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    raise ModuleNotFoundError(name="nvidia-cuda-nvrtc")


def compiler():
    return Compiler(library())

"""Loads and launches generated kernels through CUDA's driver.

The driver works in the calling thread's context. A new thread has none, and torch's current card
need not be the tensor's. So every use pushes the card's primary context, which is the one that
torch uses, and pops it afterwards.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any, NamedTuple

_MULTIPROCESSOR_COUNT = 16  # of the enum CUdevice_attribute


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int = 0


class Card:
    """One card, with the kernels that it has loaded. They stay, since a CUDA graph may hold them.

    Args:
        library: the driver.
        index: torch's number for the card, which is also the driver's.
        image_of: compiles a source to what the driver loads.
    """

    def __init__(self, library: ctypes.CDLL, index: int, image_of: Callable[[str], bytes]) -> None:
        self._library, self._image_of = library, image_of
        self._modules: dict[str, c_void_p] = {}
        self._kernels: dict[tuple[str, str], c_void_p] = {}
        self._lock = threading.Lock()
        sizes = [c_uint] * 7  # of the grid, the block and shared memory
        library.cuLaunchKernel.argtypes = [c_void_p, *sizes, c_void_p, c_void_p, c_void_p]
        device, count, self._context = c_int(), c_int(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), index)
        self._call("cuDeviceGetAttribute", byref(count), _MULTIPROCESSOR_COUNT, device)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.multiprocessors = count.value

    def launch(self, source: str, launches: Sequence[Launch], argument: bytes, stream: int) -> None:
        """Queues kernels of `source`. Each takes one struct, which the driver copies at once."""
        parameters = (c_char_p * 1)(argument)
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            for name, blocks, threads, shared_bytes in launches:
                kernel = self._kernels.get((source, name)) or self._load(source, name)
                sizes = (blocks, 1, 1, threads, 1, 1, shared_bytes)
                self._call("cuLaunchKernel", kernel, *sizes, stream, parameters, None)
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _load(self, source: str, name: str) -> c_void_p:
        with self._lock:
            if source not in self._modules:
                module = c_void_p()
                self._call("cuModuleLoadData", byref(module), self._image_of(source))
                self._modules[source] = module
            kernel = c_void_p()
            self._call("cuModuleGetFunction", byref(kernel), self._modules[source], name.encode())
            return self._kernels.setdefault((source, name), kernel)

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"{name} gave CUDA error {status}: {(text.value or b'').decode()}.")

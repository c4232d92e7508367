"""Loads and launches generated kernels through CUDA's driver. It needs `cuda.bindings`.

The driver works in the calling thread's context. A new thread has none, and torch's current card
need not be the tensor's. So every use pushes the card's primary context, which is the one that
torch uses, and pops it afterwards.
"""

import threading
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from .cuda_layout import Launch


def _call(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    status, *results = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        text = driver.cuGetErrorString(status)[1] or b""
        raise RuntimeError(f"{function.__name__} gave CUDA error {int(status)}: {text.decode()}.")
    return results[0] if results else None


class Card:
    """One card, with the kernels that it has loaded. They stay, since a CUDA graph may hold them.

    Args:
        index: torch's number for the card, which is also the driver's.
        image_of: compiles a source to what the driver loads.
    """

    def __init__(self, index: int, image_of: Callable[[str], bytes]) -> None:
        self._image_of = image_of
        self._modules: dict[str, Any] = {}
        self._kernels: dict[tuple[str, str], Any] = {}
        self._lock = threading.Lock()
        _call(driver.cuInit, 0)
        device = _call(driver.cuDeviceGet, index)
        count = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.multiprocessors: int = _call(driver.cuDeviceGetAttribute, count, device)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, device)

    def launch(self, source: str, launches: Sequence[Launch], argument: bytes, stream: int) -> None:
        """Queues kernels of `source`. Each takes one struct, which the driver copies at once."""
        struct = array("B", argument)
        addresses = array("Q", struct.buffer_info()[:1])
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            for name, blocks, threads, shared_bytes in launches:
                if (kernel := self._kernels.get((source, name))) is None:
                    kernel = self._load(source, name)
                sizes = (blocks, 1, 1, threads, 1, 1, shared_bytes)
                _call(driver.cuLaunchKernel, kernel, *sizes, stream, addresses.buffer_info()[0], 0)
        finally:
            _call(driver.cuCtxPopCurrent)

    def _load(self, source: str, name: str) -> Any:
        with self._lock:
            if source not in self._modules:
                self._modules[source] = _call(driver.cuModuleLoadData, self._image_of(source))
            kernel = _call(driver.cuModuleGetFunction, self._modules[source], name.encode())
            return self._kernels.setdefault((source, name), kernel)

"""Sends the compiled module's CUDA calls, and the generated kernels, to the emulator."""

import ctypes
import time
import zlib

import torch

from . import library, watching

GENERATOR = "fredholm.ops.formula.cuda"


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _tensors(each)


def _emulator():
    import emulator  # late, so that a program without native calls on CUDA builds nothing

    return emulator


def _checksum(tensor):
    memory = tensor.untyped_storage()
    return zlib.crc32((ctypes.c_char * memory.nbytes()).from_address(memory.data_ptr()))


def _on_stream(name, stream, work, arguments):
    """Tells the stand-in what `work()` reads, and what it has changed or made."""
    if library.state().poisoned:
        raise RuntimeError("CUDA error while launching a kernel: an illegal memory access")
    tensors = [(tensor, _checksum(tensor)) for tensor in _tensors(arguments) if tensor.is_cuda]
    start = time.perf_counter()
    result = work()
    spent = time.perf_counter() - start
    library.load().standin_occupy(stream, spent, spent)
    for tensor, before in tensors:
        writes = _checksum(tensor) != before
        if race := library.load().standin_use(tensor._cdata, stream, writes, name.encode()):
            raise RuntimeError(race.decode())
    return result


def _routed(name, on_cpu):
    def kernel(call, *args):
        backend, _, _, _, stream, *_ = call
        for tensor in _tensors(args):
            if tensor.is_cuda != (backend == "cuda"):
                raise RuntimeError(f"The {backend} kernel {name} got a tensor on {tensor.device}.")
        if backend != "cuda":
            return on_cpu(call, *args)
        emulator = _emulator()
        before = emulator.launches()
        emulated = getattr(emulator.load(), name)
        result = _on_stream(f"fredholm::{name}", stream, lambda: emulated(call, *args), args)
        for _ in range(emulator.launches() - before):
            watching.report("launches", f"fredholm::{name}")
        return result

    return kernel


def route(module):
    """Changes the compiled module in place."""
    for name, value in list(vars(module).items()):
        if name.startswith("cuda_"):
            delattr(module, name)
        elif callable(value) and not name.startswith("_") and name != "instruction_sets":
            setattr(module, name, _routed(name, value))

    def about_cuda(name):
        if not name.startswith("cuda_"):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return getattr(_emulator().load(), name)

    module.cuda_architectures = "emulator"
    module.__getattr__ = about_cuda


class _WatchedCard:
    def __init__(self, card):
        self._card, self.multiprocessors = card, card.multiprocessors

    def launch(self, source, launches, argument, stream):
        self._card.launch(source, launches, argument, stream)
        for _ in launches:
            watching.report("launches", "fredholm::formula")


def route_generated(module):
    """Changes the module `GENERATOR` in place."""

    def card_at(index):
        from emulator import generated

        if index != 0:
            raise RuntimeError(f"A generated kernel was asked for on the device {index}.")
        return _WatchedCard(generated.card_at(index))

    def run(*args, launch=module.run):
        stream = torch.cuda.current_stream().cuda_stream
        return _on_stream("fredholm::formula", stream, lambda: launch(*args), args)

    module.card_at, module.run = card_at, run

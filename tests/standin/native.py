"""Sends the compiled module's CUDA calls, and the generated kernels, to the emulator."""

import torch

from . import watching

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


def _routed(name, on_cpu):
    def kernel(call, *args):
        backend, *_ = call
        for tensor in _tensors(args):
            if tensor.is_cuda != (backend == "cuda"):
                raise RuntimeError(f"The {backend} kernel {name} got a tensor on {tensor.device}.")
        if backend != "cuda":
            return on_cpu(call, *args)
        emulator = _emulator()
        before = emulator.launches()
        result = getattr(emulator.load(), name)(call, *args)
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

    module.card_at = card_at

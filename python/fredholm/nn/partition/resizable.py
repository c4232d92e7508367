"""Parameters and buffers whose sizes depend on data."""

import torch
from torch import Tensor, nn

from ..._common.module import Module, State


class Resizable(Module):
    """Its declared tensors start empty, and take their sizes from `_put` or from a checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self._declared: dict[str, tuple[int, ...]] = {}

    def _declare(self, name: str, *sizes: int, trains: bool = False) -> None:
        """A checkpoint must agree in those of the leading `sizes` that are not 0."""
        self._declared[name] = sizes
        if trains:
            self.register_parameter(name, nn.Parameter(torch.empty(0)))
        else:
            self.register_buffer(name, torch.empty(0))

    def _put(self, name: str, value: Tensor) -> None:
        """Keeps the tensor's identity, dtype and device, so that optimisers still hold it."""
        tensor = getattr(self, name)
        with torch.inference_mode(tensor.is_inference()):  # loading in that mode must not infect it
            data = tensor.new_empty(value.shape).copy_(value.detach())
            unlike = data.new_empty(0, dtype=torch.complex64)
        # An earlier graph holds the old shape, which autograd forgets only if the dtype changes.
        tensor.data = unlike
        tensor.data = data
        tensor.grad = None

    def _prepare_for(self, state: State, prefix: str) -> None:
        for name, sizes in self._declared.items():
            saved = state.get(prefix + name)
            if saved is None or saved.shape == getattr(self, name).shape:
                continue
            if all(size in (0, found) for size, found in zip(sizes, saved.shape, strict=False)):
                self._put(name, saved)
        super()._prepare_for(state, prefix)

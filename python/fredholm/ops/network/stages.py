"""One stage of a network on pairs, in plain torch: a map, and then an activation."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# In the order of StageMap in csrc/integral/args.h.
MAPS = DENSE, SCALE, NORM = "d", "s", "n"


class Stage(NamedTuple):
    map: str
    activation: str
    slope: float  # of a leaky ReLU, or what a norm adds to the variance
    matrix: Tensor  # (inputs + 1, outputs), or a row of gains; the bias is last. A norm's is empty.

    def mapped(self, a: Tensor) -> Tensor:
        if self.map == NORM:
            return functional.layer_norm(a, a.shape[-1:], eps=self.slope)
        if self.map == SCALE:
            return torch.addcmul(self.matrix[1], a, self.matrix[0])
        return functional.linear(a, self.matrix[:-1].T, self.matrix[-1])

    def pushed(self, a: Tensor, change: Tensor) -> Tensor:
        """The map's derivative at a."""
        return change @ self.matrix[:-1] if self.map == DENSE else self.pulled(a, change)

    def pulled(self, a: Tensor, delta: Tensor) -> Tensor:
        """Its transpose."""
        if self.map != NORM:
            return delta @ self.matrix[:-1].T if self.map == DENSE else delta * self.matrix[0]
        normal = self.mapped(a)
        return (delta - _mean(delta) - normal * _mean(normal * delta)) * self._scale(a)

    def bent(self, a: Tensor, change: Tensor, delta: Tensor) -> Tensor:
        """For a norm, how `pulled` changes with a."""
        normal, moved = self.mapped(a), self.pushed(a, change)
        turned = moved * _mean(normal * delta) + normal * _mean(moved * delta)
        return -self._scale(a) * (turned + _mean(normal * change) * self.pulled(a, delta))

    def of_weights(self, a: Tensor, delta: Tensor) -> Tensor:
        """The gradient of the matrix without its bias, flat. Both have all pairs on one axis."""
        if self.map == NORM:
            return a.new_zeros(0)
        return (a.T @ delta).flatten() if self.map == DENSE else (a * delta).sum(0)

    def of_bias(self, delta: Tensor) -> Tensor:
        return delta.new_zeros(0) if self.map == NORM else delta.sum(0)

    def _scale(self, a: Tensor) -> Tensor:
        return (_mean((a - _mean(a)).square()) + self.slope).rsqrt()


def _mean(t: Tensor) -> Tensor:
    return t.mean(-1, keepdim=True)

"""A copy of a kernel in which the sizes and the lengthscales can be fitted."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .algebra import Scaled, Sum
from .kernel import Kernel
from .radial import Radial


class Trainable(NamedTuple):
    kernel: Kernel
    factors: list[Tensor]  # one for each term
    lengthscales: list[Tensor]


def trainable(kernel: Kernel, device: torch.device) -> Trainable:
    """A parameter that needs no gradient stays fixed. Numbers become buffers that need one."""
    kernel, factors, lengthscales = copy.deepcopy(kernel).to(device), list[Tensor](), []

    def freed(owner: Kernel, name: str) -> list[Tensor]:
        value = getattr(owner, name)
        if isinstance(value, nn.Parameter) or hasattr(type(owner), name):  # or parametrized
            return [value] if isinstance(value, nn.Parameter) and value.requires_grad else []
        value = torch.as_tensor(value, dtype=torch.float64, device=device).detach().clone()
        delattr(owner, name)
        owner.register_buffer(name, value.requires_grad_())
        return [value]

    def with_factors(part: Kernel) -> Kernel:
        if type(part) is Sum:
            return Sum(with_factors(part.first), with_factors(part.second))
        if not isinstance(part, Scaled) or part.divides:
            part = Scaled(part, 1.0)
        factors.extend(freed(part, "factor"))
        return part

    kernel = with_factors(kernel)
    for part in kernel.modules():
        if isinstance(part, Radial):
            lengthscales += freed(part, "lengthscale")
    return Trainable(kernel, factors, lengthscales)

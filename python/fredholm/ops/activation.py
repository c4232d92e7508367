"""The activations that the fused kernels know, and their derivatives in plain torch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

# In the order of the enum in csrc/common/activation.h.
ACTIVATIONS = ("identity", "relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid")


def activation_code(name: str) -> int:
    if name not in ACTIVATIONS:
        raise ValueError(f"activation is {name!r}, but it must be one of {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS.index(name)


def activate(z: Tensor, name: str, slope: float) -> Tensor:
    if name == "identity":
        return z
    if name == "leaky_relu":
        return functional.leaky_relu(z, slope)
    if name == "gelu_tanh":
        return functional.gelu(z, approximate="tanh")
    function: Callable[[Tensor], Tensor] = getattr(functional, name)
    return function(z)


def activation_slope(z: Tensor, name: str, slope: float) -> Tensor:
    if name == "identity":
        return torch.ones_like(z)
    if name in ("relu", "leaky_relu"):
        return torch.where(z > 0, torch.ones_like(z), slope if name == "leaky_relu" else 0.0)
    if name == "gelu":
        return torch.special.ndtr(z) + z * torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    if name == "tanh":
        return 1 - z.tanh().square()
    if name == "gelu_tanh":
        linear, cubic = math.sqrt(8 / math.pi), 0.044715 * z * z
        s = torch.sigmoid(linear * z * (1 + cubic))
        return s + z * s * (1 - s) * linear * (1 + 3 * cubic)
    s = z.sigmoid()
    return s * (1 - s) if name == "sigmoid" else s + z * s * (1 - s)

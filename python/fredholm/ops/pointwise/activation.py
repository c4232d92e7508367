"""The activations that the fused kernels know, and their derivatives in plain torch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._common.user_code import is_exactly

# In the order of the enum in csrc/common/activation.h.
ACTIVATIONS = ("identity", "relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid")


def activation_code(name: str) -> int:
    if name not in ACTIVATIONS:
        raise ValueError(f"activation is {name!r}, but it must be one of {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS.index(name)


def recognized(activation: object) -> tuple[str, float] | None:
    """The name and the slope of one of torch's activation modules or functions, unchanged."""
    if is_exactly(activation, nn.LeakyReLU):
        return "leaky_relu", activation.negative_slope
    if is_exactly(activation, nn.GELU):
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu", 0.0
    for module, name, functions in (
        (nn.ReLU, "relu", (functional.relu, torch.relu)),
        (nn.GELU, "gelu", (functional.gelu,)),
        (nn.SiLU, "silu", (functional.silu,)),
        (nn.Tanh, "tanh", (functional.tanh, torch.tanh)),
        (nn.Sigmoid, "sigmoid", (functional.sigmoid, torch.sigmoid)),
    ):
        if is_exactly(activation, module) or any(activation is one for one in functions):
            return name, 0.0
    return ("leaky_relu", 0.01) if activation is functional.leaky_relu else None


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


def activation_curvature(z: Tensor, name: str) -> Tensor | float:
    """The second derivative."""
    if name in ("identity", "relu", "leaky_relu"):
        return 0.0
    if name == "gelu":
        half = z * z * -0.5
        return (half + 1) * torch.exp(half + math.log(2 / math.pi) / 2)
    if name == "tanh":
        return -2 * z.tanh() * (1 - z.tanh().square())
    if name == "gelu_tanh":
        linear, cubic = math.sqrt(8 / math.pi), 0.044715 * z * z
        s, rate = torch.sigmoid(linear * z * (1 + cubic)), linear * (1 + 3 * cubic)
        return s * (1 - s) * (2 * rate + 6 * linear * cubic + z * (1 - 2 * s) * rate * rate)
    s = z.sigmoid()
    return s * (1 - s) * (1 - 2 * s if name == "sigmoid" else 2 + z * (1 - 2 * s))


def pulled_back(grad: Tensor, z: Tensor, name: str, slope: float) -> Tensor:
    """grad times the activation's slope at z, by torch's fused kernels."""
    aten = torch.ops.aten
    if name == "identity":
        return grad
    if name == "relu":
        return aten.threshold_backward(grad, z, 0)
    if name == "leaky_relu":
        return aten.leaky_relu_backward(grad, z, slope, self_is_result=False)
    if name in ("gelu", "gelu_tanh"):
        return aten.gelu_backward(grad, z, approximate="tanh" if name == "gelu_tanh" else "none")
    if name == "silu":
        return aten.silu_backward(grad, z)
    return getattr(aten, f"{name}_backward")(grad, activate(z, name, slope))


def has_kink(name: str) -> bool:
    """Whether its slope jumps."""
    return name in ("relu", "leaky_relu")

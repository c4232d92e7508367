"""Proved bounds on the Euclidean slope of a network of vectors."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import widened
from ..._common.user_code import has_hooks, is_exactly
from ..._torch_private import uncompiled
from ...ops.pointwise.activation import recognized

_STEEPEST = {"gelu": 1.13, "gelu_tanh": 1.13, "silu": 1.1, "sigmoid": 0.25}
_MOST_DECOMPOSED = 2048


class Unbounded(Exception):
    """Its text is a sentence that says why no Lipschitz bound is known."""


def unwrapped(module: Any) -> Any:
    """What `torch.compile` has wrapped, unless the wrapper has hooks of its own."""
    return module if isinstance(module, nn.Module) and has_hooks(module) else uncompiled(module)


def matrix_bound(matrix: Tensor) -> Tensor:
    """The largest singular value, since power iteration underestimates it. A very large matrix
    gets the Frobenius norm.
    """
    matrix = matrix if matrix.is_complex() else widened(matrix)
    if not 0 < min(matrix.shape[-2:]) <= _MOST_DECOMPOSED or not matrix.isfinite().all():
        return torch.linalg.matrix_norm(matrix).max()
    return torch.linalg.svdvals(matrix).max()


def activation_bound(name: str, slope: float) -> float:
    return max(1, abs(slope)) if name == "leaky_relu" else _STEEPEST.get(name, 1.0)


def stages(network: Any) -> list[nn.Linear | float]:
    """Its Linear layers, and its activations' steepest slopes."""
    if is_exactly(network, nn.Sequential, ("forward", "__iter__")):
        return [stage for part in network for stage in stages(part)]
    if is_exactly(network, nn.Linear):
        return [network]
    if is_exactly(network, nn.Identity) or network is torch.sin or network is torch.cos:
        return []
    known = recognized(network)
    if known is None:
        name = getattr(network, "__name__", type(network).__name__)
        raise Unbounded(
            f"{name} is not a Linear layer or one of the usual activations, without hooks."
        )
    return [activation_bound(*known)]


def network_bound(network: Any, like: Tensor, parts: list[slice] | None = None) -> Tensor:
    """With `parts` of the input's features, the sum of the slopes in each."""
    total, parts = like.new_ones(()), [slice(None)] if parts is None else parts
    for stage in stages(network):
        if isinstance(stage, nn.Linear):
            total = total * sum(matrix_bound(stage.weight[:, part]) for part in parts)
            parts = [slice(None)]
        else:
            total = total * stage
    return (total * len(parts)).to(like.dtype)

"""neuraloperator's ChannelMLP, which lifts and projects, without storing its hidden layer.

Importing this module needs neuraloperator.
"""

import functools
from typing import Any

import torch
from neuralop.layers.channel_mlp import ChannelMLP
from torch import Tensor, nn

from .._common.checks import widened
from .._common.constants import isolated
from .._common.user_code import is_exactly
from ..ops.dispatch.precision import requested_precision
from ..ops.pointwise.activation import recognized
from ..ops.pointwise.mlp import mlp
from .small_copies import (
    REFUSALS,
    NotingSettings,
    agree,
    comparing,
    other_parts,
    small_copy,
    warn_of_difference,
)


class AcceleratedChannelMLP(NotingSettings, ChannelMLP):
    """`accelerate` makes a layer an instance of this, which changes nothing but `forward`."""

    def forward(self, x: Tensor, *more: Any, **named: Any) -> Tensor:
        if more or named or not (self.is_fusable() and suits(x, self.fcs[0].weight)):
            return super().forward(x, *more, **named)
        out, device = _fused(self, widened(x)), x.device.type
        is_cast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
        return out.to(torch.get_autocast_dtype(device)) if is_cast else out

    def is_fusable(self) -> bool:
        """Asked at every call, since an adapter may come after `accelerate`."""
        return (
            self.n_layers == len(self.fcs) == 2
            and all(is_pointwise(linear) for linear in self.fcs)
            and recognized(self.non_linearity) is not None
            and (self.dropout is None or all(_is_idle(one) for one in self.dropout))
            and not other_parts(self, ("fcs", "dropout", "non_linearity"))
            and _constant_verdict(self._settings)
        )


def _is_idle(dropout: nn.Module) -> bool:
    return is_exactly(dropout, nn.Dropout) and not dropout.training


def is_pointwise(linear: nn.Module) -> bool:
    return (
        is_exactly(linear, nn.Conv1d, ("forward", "_conv_forward"))
        and (linear.kernel_size, linear.stride, linear.padding) == ((1,), (1,), (0,))
        and linear.groups == 1
    )


def suits(x: Any, weight: Tensor) -> bool:
    """Any other input gets the original's result or its error."""
    if not (isinstance(x, Tensor) and x.dim() >= 3 and x.shape[1] == weight.shape[1]):
        return False
    is_cast = x.is_floating_point() and torch.is_autocast_enabled(x.device.type)
    dtype = torch.promote_types(x.dtype, torch.float32) if is_cast else x.dtype
    is_real = dtype in (torch.float32, torch.float64)
    return is_real and dtype == weight.dtype and x.device == weight.device


def matrix_and_bias(linear: Any) -> tuple[Tensor, Tensor]:
    matrix = linear.weight.flatten(1)
    return matrix, matrix.new_zeros(matrix.shape[0]) if linear.bias is None else linear.bias


def _fused(layer: Any, x: Tensor) -> Tensor:
    first, second = [matrix_and_bias(linear) for linear in layer.fcs]
    activation = recognized(layer.non_linearity)
    assert activation is not None
    return mlp(x, *first, *second, *activation, requested_precision(x))


@torch.compiler.assume_constant_result
def _constant_verdict(settings: str) -> bool:
    return _remembered_verdict(ChannelMLP.forward, settings)


@functools.lru_cache(256)
def _remembered_verdict(forward: Any, settings: str) -> bool:
    if not (is_same := isolated(_compare, forward, settings)):
        warn_of_difference("ChannelMLP")
    return is_same


def _compare(forward: Any, settings: str) -> bool:
    with comparing() as noise:
        layer, x = small_copy(lambda: ChannelMLP(2, 2, 3), settings, noise), noise(2, 2, 3, 2)
        try:
            return agree(_fused(layer, x), forward(layer, x))
        except REFUSALS:
            return False

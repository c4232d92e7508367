"""neuraloperator's FNOBlocks on the fused block, which also expands the convolution's modes.

Importing this module needs neuraloperator.
"""

import functools
import json
import operator
from collections.abc import Sequence
from typing import Any

import torch
from neuralop.layers.fno_block import FNOBlocks
from neuralop.layers.skip_connections import Flattened1dConv, SoftGating
from torch import Tensor, nn

from .._common.checks import widened
from .._common.constants import isolated
from .._common.user_code import is_exactly
from ..ops.dispatch.precision import requested_precision
from ..ops.dispatch.torch_state import is_eager
from ..ops.pointwise.activation import activate, recognized
from ..ops.spectral.block import Block, block
from ..ops.spectral.layer import layer
from .accelerated_conv import AcceleratedSpectralConv
from .accelerated_mlp import (
    AcceleratedChannelMLP,
    is_pointwise,
    matrix_and_bias,
    suits,
)
from .convolution import Expansion, axes_of, bicubic_by_products
from .small_copies import (
    REFUSALS,
    NotingSettings,
    agree,
    comparing,
    other_parts,
    small_copy,
    warn_of_difference,
)

_USUAL_PARTS = ("convs", "fno_skips", "channel_mlp", "channel_mlp_skips", "non_linearity")
_FORWARDS = ("forward_with_postactivation", "forward_with_preactivation")
_LONGEST_DENSE_AXIS = 512  # up to which a dense matrix resamples faster than torch's bicubic


class AcceleratedFNOBlocks(NotingSettings, FNOBlocks):
    """`accelerate` makes a block an instance of this, which changes nothing but `forward`.

    A block with other parts, such as norms, runs the original code on its accelerated layers.
    """

    def forward(
        self,
        x: Tensor,
        index: int = 0,
        output_shape: Sequence[int] | None = None,
        *more: Any,
        **named: Any,
    ) -> Tensor:
        is_usual = all(extra is None for extra in (*more, *named.values()))
        if is_usual and self._is_fusable(x, index):
            u, is_last = widened(x), operator.index(index) >= self.n_layers - 1
            if self.preactivation:
                u = activate(u, *_activation(self))
            term = self.convs[index].expansion(u, output_shape)
            if term is not None and _constant_verdict(self._settings, is_last):
                return _fused(self, u, index, term)
        return super().forward(x, index, output_shape, *more, **named)

    def _is_fusable(self, x: Tensor, index: int) -> bool:
        """Asked at every call, since an adapter or a hook may come after `accelerate`."""
        if self.fno_skips is None or self.stabilizer is not None or other_parts(self, _USUAL_PARTS):
            return False
        if any(name in self.__dict__ for name in _FORWARDS) or not recognized(self.non_linearity):
            return False
        if self.preactivation and getattr(self.non_linearity, "inplace", False):
            return False  # the original changes the caller's x
        skips = [self.fno_skips[index]]
        if self.use_channel_mlp:
            network = self.channel_mlp[index]
            if not (is_exactly(network, AcceleratedChannelMLP) and network.is_fusable()):
                return False
            if self.channel_mlp_skips is None:
                return False
            skips.append(self.channel_mlp_skips[index])
        conv = self.convs[index]
        return is_exactly(conv, AcceleratedSpectralConv, ("forward", "transform")) and all(
            _is_linear(skip, x) for skip in skips
        )


def _is_linear(skip: nn.Module, x: Tensor) -> bool:
    """Whether it is a skip that we know, and suits x."""
    if is_exactly(skip, Flattened1dConv):
        return is_pointwise(skip.conv) and suits(x, skip.conv.weight)
    if is_exactly(skip, SoftGating):
        return suits(x, skip.weight) and skip.weight.dim() == x.dim()
    return is_exactly(skip, nn.Identity) and x.is_floating_point()


def _factor(skip: Any, u: Tensor) -> tuple[Tensor, Tensor | None]:
    """A skip's matrix, or the diagonal of that, and its bias."""
    if isinstance(skip, Flattened1dConv):
        return skip.conv.weight.flatten(1), skip.conv.bias
    if isinstance(skip, nn.Identity):
        return u.new_ones(u.shape[1]), None
    return skip.weight.flatten(), skip.bias


def _summed(first: Tensor, *biases: Tensor | None) -> Tensor:
    return sum([bias.flatten() for bias in biases if bias is not None], first)


def _activation(owner: Any) -> tuple[str, float]:
    found = recognized(owner.non_linearity)
    assert found is not None
    return found


def _fused(blocks: Any, u: Tensor, index: int, term: Expansion) -> Tensor:
    conv, precision, none = blocks.convs[index], requested_precision(u), ("identity", 0.0)
    first = _activation(blocks) if index < blocks.n_layers - 1 else none
    last = none if blocks.preactivation else first
    u = _resized(conv, u, term.size)  # once for both skips, with which it commutes
    factor, bias = _factor(blocks.fno_skips[index], u)
    matrix = factor if factor.dim() == 2 else factor.diag()
    head = (u, matrix, _summed(u.new_zeros(matrix.shape[0]), bias, conv.bias), term.spectrum)
    if not blocks.use_channel_mlp:
        return activate(layer(*head, term.spec, *first, precision), *last)
    network, (skip, bias) = blocks.channel_mlp[index], _factor(blocks.channel_mlp_skips[index], u)
    (weight1, bias1), (weight2, bias2) = [matrix_and_bias(linear) for linear in network.fcs]
    tail = (weight1, bias1, weight2, _summed(bias2, bias), skip)
    stages = (first, _activation(network), last)
    names, slopes = " ".join([name for name, _ in stages]), [slope for _, slope in stages]
    return block(Block(*head, *tail, term.spec, names, slopes), precision)


def _resized(conv: Any, u: Tensor, size: tuple[int, ...]) -> Tensor:
    if (grid := axes_of(u)) == size:
        return u
    is_small = len(size) == 2 and max(*grid, *size) <= _LONGEST_DENSE_AXIS
    if not (is_small and u.is_cpu and is_eager()):
        return conv.transform(u, output_shape=size).to(u.dtype)
    return bicubic_by_products(u, size)


@torch.compiler.assume_constant_result
def _constant_verdict(settings: str, is_last: bool) -> bool:
    forwards = [getattr(FNOBlocks, name, None) for name in ("forward", *_FORWARDS)]
    return _remembered_verdict(settings, is_last, *forwards)


@functools.lru_cache(256)
def _remembered_verdict(settings: str, is_last: bool, *_forwards: Any) -> bool:
    if not (is_same := isolated(_compare, settings, int(is_last))):
        warn_of_difference("FNOBlocks")
    return is_same


def _compare(settings: str, index: int) -> bool:
    """With and without resizing. The convolution has a check of its own, and runs as it is."""
    given = json.loads(settings)
    options = {name: given[name] for name in ("fno_skip", "channel_mlp_skip", "use_channel_mlp")}
    rank = given["n_dim"]
    with comparing() as noise:
        blocks = small_copy(
            lambda: FNOBlocks(2, 2, [2] * rank, n_layers=2, **options), settings, noise
        )
        x, conv = noise(1, 2, *[4] * rank), blocks.convs[index]
        u = blocks.non_linearity(x) if blocks.preactivation else x
        for size in ((4,) * rank, (6,) * rank):
            try:
                term = Expansion(conv.forward(u, size) - conv.bias, "", size)
                if not agree(_fused(blocks, u, index, term), blocks.forward(x, index, size)):
                    return False
            except REFUSALS:
                return False
    return True

"""What the installed neuraloperator's SpectralConv computes, and a check that it really does.

No version number is trusted. For each class of shape, a small layer with the same settings runs
the original `forward`, and the fused ops must agree. Importing this module needs neuraloperator.
"""

import functools
import json
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from neuralop.layers.spectral_convolution import SpectralConv
from torch import Tensor, nn

from ..domains.constants import isolated
from ..ops import paths
from .convolution import convolve, kept_modes

# How far a version may move the frequencies on an odd axis.
_ODD_SHIFTS = (0, -1)
# The attributes that the check sets itself, or that change no value.
_NO_SETTINGS = ("in_channels", "out_channels", "resolution_scaling_factor", "training")
_TOLERANCE = 1e-4


class Shapes(NamedTuple):
    stored: tuple[int, ...]  # the modes that have weights
    used: tuple[int, ...]  # the layer's n_modes
    grid: tuple[int, ...]
    size: tuple[int, ...]  # of the output


def imitate(
    x: Tensor, weight: Tensor, bias: Tensor | None, shapes: Shapes, odd_shift: int
) -> tuple[Tensor, bool]:
    """The output, and whether it departs from the formula."""
    kept = kept_modes(shapes.used, shapes.stored, shapes.grid, shapes.size)
    leading = list(zip(shapes.stored[:-1], kept[:-1], strict=True))
    starts = [(stored - count) // 2 for stored, count in leading]
    shifts = [odd_shift if n % 2 == 1 else 0 for n in shapes.size[:-1]]
    misplaced = any(shifts) or any(stored % 2 == 0 and count % 2 == 1 for stored, count in leading)
    return convolve(x, weight, bias, [*starts, 0], kept, shapes.size, [*shifts, 0]), misplaced


def is_setting(name: str, value: Any) -> bool:
    """Whether the attribute is a plain value that could change the layer's output."""
    entries = value if isinstance(value, list | tuple) else [value]
    is_plain = all(one is None or isinstance(one, int | float | str) for one in entries)
    return is_plain and not name.startswith("_") and name not in _NO_SETTINGS


def settings_of(layer: SpectralConv) -> str:
    """As text, which `torch.compile` takes as a constant."""
    return json.dumps({k: v for k, v in vars(layer).items() if is_setting(k, v)}, sort_keys=True)


def checked_shift(settings: str, shapes: Shapes) -> int | None:
    """The `odd_shift` with which `imitate` agrees with the original, or None if there is none."""
    stored, used = ([operator.index(m) for m in modes] for modes in (shapes.stored, shapes.used))
    grid, size = [], []
    for axis, (before, after) in enumerate(zip(shapes.grid, shapes.size, strict=True)):
        roomy = 2 * stored[axis] if axis == len(stored) - 1 else 2 * (stored[axis] // 2 + 1)
        grid.append(_least_alike(before, roomy + 2 if before > after else roomy, roomy))
        size.append(_least_alike(after, roomy + 2 if after > before else roomy, roomy))
    return _constant_shift(settings, tuple(stored), tuple(used), tuple(grid), tuple(size))


def _least_alike(nodes: int, even: int, roomy: int) -> int:
    """From `roomy` nodes on, an axis holds all modes, and only its parity and order matter."""
    if nodes < roomy:
        return operator.index(nodes)
    return even + 1 if nodes % 2 == 1 else even


@torch.compiler.assume_constant_result
def _constant_shift(settings: str, *shapes: tuple[int, ...]) -> int | None:
    return _remembered_shift(SpectralConv.forward, settings, *shapes)


@functools.lru_cache(4096)
def _remembered_shift(forward: Any, settings: str, *sizes: tuple[int, ...]) -> int | None:
    shapes = Shapes(*sizes)
    shift = isolated(_compare, forward, settings, shapes)
    if shift is None:
        warnings.warn(
            "The installed neuraloperator's SpectralConv differs from fredholm's ops on grids like "
            f"{shapes.grid}, with the output size {shapes.size} and n_modes={list(shapes.used)}. "
            "So accelerate runs the original layer for such calls. For a new model, use "
            "FNO(conv_module=fh.interop.SpectralConv).",
            stacklevel=2,
        )
    return shift


def blank_layer(modes: Sequence[int]) -> SpectralConv:
    """With two channels. On the meta device, it draws no random numbers."""
    with torch.device("meta"):
        return SpectralConv(2, 2, list(modes), max_n_modes=list(modes))


def _compare(forward: Any, settings: str, shapes: Shapes) -> int | None:
    """On the CPU, so that it never waits for a card. `forward` is called without any hook."""
    noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    x = noise(1, 2, *shapes.grid, dtype=torch.float32)
    weight = noise(2, 2, *shapes.stored, dtype=torch.complex64)
    bias = noise(2, *[1] * len(shapes.grid), dtype=torch.float32) / x.numel() ** 0.5
    layer = blank_layer(shapes.stored)
    vars(layer).update(json.loads(settings))
    layer.n_modes = [*shapes.used[:-1], 2 * shapes.used[-1] - 1]
    layer.weight, layer.bias = type(layer.weight)(nn.Parameter(weight)), nn.Parameter(bias)
    with torch.no_grad(), paths.unrecorded():
        try:
            expected = forward(layer, x, None if shapes.size == shapes.grid else shapes.size)
        except (RuntimeError, ValueError, TypeError, AttributeError):
            return None  # the user's own call then gets the original's result or its error
        for shift in _ODD_SHIFTS:
            ours = imitate(x, weight, bias, shapes, shift)[0]
            is_alike = ours.shape == expected.shape
            if is_alike and (ours - expected).norm() <= _TOLERANCE * expected.norm():
                return shift
    return None

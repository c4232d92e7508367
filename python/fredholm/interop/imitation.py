"""What the installed neuraloperator's SpectralConv computes, and a check that it really does.

The check runs once for each class of shape. Importing this module needs neuraloperator.
"""

import functools
import itertools
import json
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from neuralop.layers.spectral_convolution import SpectralConv, get_contract_fun
from tltorch.factorized_tensors import CPTensor, DenseTensor, TTTensor, TuckerTensor
from torch import Tensor

from .._common.constants import isolated
from .._common.user_code import is_exactly
from ..ops.dispatch.precision import full_precision
from .convolution import Expansion, analysed, expansion, kept_modes, mixed_densely
from .small_copies import REFUSALS, agree, comparing, small_copy, warn_of_difference

_KINDS, _INDEXING = (DenseTensor, TuckerTensor, CPTensor, TTTensor), ("__getitem__", "to_tensor")
_DENSE_PRODUCT = get_contract_fun(None, "reconstructed", separable=False)
_SPECTRA = 4
# The power of the number of nodes by which each `fft_norm` multiplies the mean.
_NORM_POWERS = {"forward": 0, "ortho": 0.5, "backward": 1, None: 1}


class Shapes(NamedTuple):
    stored: tuple[int, ...]  # the modes that have weights
    used: tuple[int, ...]  # the layer's n_modes
    grid: tuple[int, ...]
    size: tuple[int, ...]  # of the output


class Faults(NamedTuple):
    """How a version departs from the formula on the axes before the last."""

    odd_shift: int  # it moves the frequencies on an odd axis by this
    wraps: bool  # it resizes by cutting or padding the FFT's end, the negative frequencies


def imitate(layer: Any, x: Tensor, shapes: Shapes, faults: Faults) -> tuple[Expansion, str]:
    """The output without its bias, and the name of its departure from the formula, if any."""
    stored, used, grid, size = shapes
    wraps = faults.wraps and grid[:-1] != size[:-1]
    kept = kept_modes(used, stored, grid, (*grid[:-1], size[-1]) if wraps else size)
    leading = list(zip(stored[:-1], kept[:-1], strict=True))
    starts = [*[(most - count) // 2 for most, count in leading], 0]
    spectrum = _mixed(layer, analysed(x, kept), starts, kept)
    if grid != size and (power := _NORM_POWERS[layer.fft_norm]):
        spectrum = spectrum * (math.prod(grid) / math.prod(size)) ** power
    shifts = [faults.odd_shift if n % 2 == 1 else 0 for n in (grid if wraps else size)[:-1]]
    last = 2 * (kept[-1] - 1)
    out = expansion(
        spectrum, size, ends_at_nyquist=last == size[-1], shifts=shifts, periods=grid[:-1] * wraps
    )
    if wraps or last == grid[-1] < size[-1]:
        return out, "resize"
    is_off_centre = any(most % 2 == 0 and count % 2 == 1 for most, count in leading)
    return out, "shift" if any(shifts) or is_off_centre else ""


def _mixed(layer: Any, spectrum: Tensor, starts: Sequence[int], kept: Sequence[int]) -> Tensor:
    if _is_dense(layer) and not layer.separable:
        return mixed_densely(spectrum, layer.weight.tensor, starts, kept)
    # While a factorised weight is no larger than a few spectra, multiplying it out is fastest.
    if not layer.separable and math.prod(layer.weight.shape) <= _SPECTRA * spectrum.numel():
        return mixed_densely(spectrum, _multiplied_out(layer.weight), starts, kept)
    channels = [slice(None)] * (1 if layer.separable else 2)
    modes = [slice(start, start + count) for start, count in zip(starts, kept, strict=True)]
    weight = layer.weight[(*channels, *modes)]
    mixed = layer._contract(torch.view_as_complex(spectrum), weight, separable=layer.separable)
    return torch.view_as_real(mixed)


def _multiplied_out(weight: Any) -> Tensor:
    """For Tucker's, from the last axis on. In that order no step needs a copy."""
    if type(weight) is not TuckerTensor:
        return weight.to_tensor()
    *leading, last = weight.factors
    out = weight.core @ last.T
    for axis, factor in reversed(list(enumerate(leading))):
        out = factor @ out.flatten(axis + 1)
    return out.view(weight.shape)


def checked_faults(settings: str, shapes: Shapes) -> Faults | None:
    """Those with which `imitate` agrees with the original, or None if there are none."""
    stored, used = ([operator.index(m) for m in modes] for modes in (shapes.stored, shapes.used))
    grid, size = [], []
    for axis, (before, after) in enumerate(zip(shapes.grid, shapes.size, strict=True)):
        roomy = 2 * stored[axis] if axis == len(stored) - 1 else 2 * (stored[axis] // 2 + 1)
        grid.append(_least_alike(before, roomy + 2 if before > after else roomy, roomy))
        size.append(_least_alike(after, roomy + 2 if after > before else roomy, roomy))
    found = _constant_faults(settings, tuple(stored), tuple(used), tuple(grid), tuple(size))
    return None if found is None else Faults(*found)


def _least_alike(nodes: int, even: int, roomy: int) -> int:
    """From `roomy` nodes on, an axis holds all modes, and only its parity and order matter."""
    if nodes < roomy:
        return operator.index(nodes)
    return even + 1 if nodes % 2 == 1 else even


@torch.compiler.assume_constant_result
def _constant_faults(settings: str, *shapes: tuple[int, ...]) -> tuple[int, bool] | None:
    return _remembered_faults(SpectralConv.forward, settings, *shapes)


@functools.lru_cache(4096)
def _remembered_faults(
    forward: Any, settings: str, *sizes: tuple[int, ...]
) -> tuple[int, bool] | None:
    shapes = Shapes(*sizes)
    if (found := isolated(_compare, forward, settings, shapes)) is None:
        warn_of_difference(
            "SpectralConv",
            f" on grids like {shapes.grid}, with the output size {shapes.size} and "
            f"n_modes={list(shapes.used)}",
        )
    return found


def _compare(forward: Any, settings: str, shapes: Shapes) -> tuple[int, bool] | None:
    """With dense weights. `forward` is called without any hook."""
    with comparing() as noise:
        layer, x = _small_layer(settings, shapes, noise)
        try:
            expected = forward(layer, x, None if shapes.size == shapes.grid else shapes.size)
        except REFUSALS:
            return None
        for wraps, odd_shift in itertools.product((False, True), (0, -1)):
            ours = imitate(layer, x, shapes, Faults(odd_shift, wraps))[0]
            if agree(ours.values(layer.bias), expected):
                return odd_shift, wraps
    return None


def _small_layer(settings: str, shapes: Shapes, noise: Any) -> tuple[Any, Tensor]:
    modes, is_separable = list(shapes.stored), json.loads(settings)["separable"]
    layer = small_copy(
        lambda: SpectralConv(2, 2, modes, max_n_modes=modes, separable=is_separable),
        settings,
        noise,
    )
    layer.n_modes = [*shapes.used[:-1], 2 * shapes.used[-1] - 1]
    x = noise(1, 2, *shapes.grid)
    layer.bias /= x.numel() ** 0.5  # or it would hide the modes
    return layer, x


def is_alike_on_card(settings: str, shapes: Shapes, card: torch.device) -> bool:
    """Whether the original gives the CPU's values there, at exactly these sizes.

    Version 2.0.0 hands cuFFT a spectrum that is not Hermitian, for which that defines no result.
    """
    sizes = [tuple([operator.index(n) for n in one]) for one in shapes]
    return _constant_likeness(settings, card, *sizes)


@torch.compiler.assume_constant_result
def _constant_likeness(settings: str, card: torch.device, *sizes: tuple[int, ...]) -> bool:
    return _remembered_likeness(SpectralConv.forward, settings, card, Shapes(*sizes))


@functools.lru_cache(4096)
def _remembered_likeness(forward: Any, settings: str, card: torch.device, shapes: Shapes) -> bool:
    def compare() -> bool:
        size = None if shapes.size == shapes.grid else shapes.size
        with comparing() as noise, full_precision(card):
            layer, x = _small_layer(settings, shapes, noise)
            expected = forward(layer, x, size)
            return agree(forward(layer.to(card), x.to(card), size).cpu(), expected)

    if not (is_alike := isolated(compare)):
        warn_of_difference(
            "SpectralConv",
            f" on {card} at the output size {shapes.size}, where it differs from itself on the CPU",
        )
    return is_alike


def _is_dense(layer: Any) -> bool:
    return is_exactly(layer.weight, DenseTensor, _INDEXING) and layer._contract is _DENSE_PRODUCT


def has_known_weight(layer: Any) -> bool:
    """Whether the weight and its contraction are the libraries' own."""
    if _is_dense(layer):
        return True
    weight = layer.weight
    if type(weight) not in _KINDS or not is_exactly(weight, type(weight), _INDEXING):
        return False
    return layer._contract is get_contract_fun(weight, layer.implementation, layer.separable)

"""neuraloperator's spectral convolution on the fused ops, for both adapters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..bases.trigonometric import spectrum_key
from ..domains.checks import check_counts, widened, working_dtype
from ..domains.grid import unit_grid
from ..nn.inputs import check_input
from ..ops.spectral.mix import mix
from ..ops.spectral.sampling import grid_spec
from ..ops.spectral.transform import expand, project


def axes_of(t: Tensor) -> tuple[int, ...]:
    """The sizes after the first two. `jit.trace` gives them as tensors, and must fix them."""
    return tuple(map(int, t.shape[2:]) if torch.jit.is_tracing() else t.shape[2:])


def output_size(layer: Any, x: Tensor, output_shape: Sequence[int] | None) -> tuple[int, ...]:
    if output_shape is not None:
        size = check_counts("output_shape", output_shape)
        if len(size) != x.dim() - 2:
            raise ValueError(
                f"output_shape is {output_shape}, but x has shape {tuple(x.shape)}. Give one size "
                "per grid axis."
            )
        return size
    if layer.resolution_scaling_factor is None:
        return axes_of(x)
    return tuple(
        [
            round(n * factor)
            for n, factor in zip(axes_of(x), layer.resolution_scaling_factor, strict=True)
        ]
    )


def kept_modes(n_modes: Sequence[int], stored: Sequence[int], *grids: Sequence[int]) -> list[int]:
    """How many modes per axis are asked for, have weights, and exist on every grid."""
    kept = []
    for axis, count in enumerate(stored):
        count = min(count, n_modes[axis])
        for grid in grids:
            available = grid[axis] // 2 + 1 if axis == len(stored) - 1 else grid[axis]
            if available < count:
                count = int(available)
        kept.append(count)
    return kept


def real_weight(weight: Tensor) -> Tensor:
    if not weight.is_complex():
        raise TypeError(
            f"the layer's weight is {weight.dtype}, but it must be complex. Module.to() with a "
            "real dtype drops imaginary parts; reload the weights, and use .double() or autocast."
        )
    return torch.view_as_real(weight)


def check_grid_input(x: Tensor, weight: Tensor) -> None:
    check_input(x, weight.shape[0], weight, "x")
    if x.dim() != weight.dim() or 0 in x.shape[2:]:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but n_modes has {weight.dim() - 2} axes, so it must be "
            f"(batch, channels) and {weight.dim() - 2} non-empty grid axes."
        )


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    starts: Sequence[int],
    kept: Sequence[int],
    size: Sequence[int],
    shifts: Sequence[int],
) -> Tensor:
    """Uses kept[a] modes of `weight` from starts[a] on; output frequencies move by shifts[a]."""
    weight = real_weight(weight).to(working_dtype(x.dtype))
    for axis, (start, count) in enumerate(zip(starts, kept, strict=True)):
        if count != weight.shape[2 + axis]:
            weight = weight.narrow(2 + axis, start, count)
    lowest = [*[-(count // 2) for count in kept[:-1]], 0]
    source, target = unit_grid(x.shape[2:], "left"), unit_grid(size, "left")
    spectrum = project(
        widened(x), grid_spec(spectrum_key(kept, lowest, "whole"), source, source._box, "measure")
    )
    spectrum = mix(spectrum, weight, is_complex=True)
    if bias is not None and not any(shifts):  # as the constant mode, it saves a pass over the grid
        padding = [0, 1]
        for count, first in zip(reversed(kept), reversed(lowest), strict=True):
            padding += [-first, count + first - 1]
        spectrum = spectrum + torch.nn.functional.pad(bias[..., None].to(spectrum.dtype), padding)
        bias = None
    last = 2 * (kept[-1] - 1)
    variant = "edge" if last == source.shape[-1] or last == size[-1] else "whole"
    key = spectrum_key(
        kept, [first + shift for first, shift in zip(lowest, shifts, strict=True)], variant
    )
    out = expand(spectrum, grid_spec(key, target, target._box, "evaluate"), size)
    return out if bias is None else out + bias

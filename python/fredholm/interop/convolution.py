"""neuraloperator's spectral convolution on the fused ops, for both adapters."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._common.checks import check_counts, widened
from .._common.constants import cached_constants
from ..bases.trigonometric import spectrum_key
from ..domains.grid import unit_grid
from ..nn.inputs import check_input
from ..ops.dispatch.precision import without_autocast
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


def bicubic_by_products(u: Tensor, size: Sequence[int]) -> Tensor:
    """What `interpolate` gives with aligned corners."""
    down, across = (
        _bicubic(*pair, u.dtype, u.device) for pair in zip(axes_of(u), size, strict=True)
    )
    with without_autocast(u.device):
        rows = (u @ across).flatten(0, 1)
        return torch.bmm(down.T.expand(len(rows), -1, -1), rows).view(*u.shape[:2], *size)


@cached_constants
def _bicubic(before: int, after: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(before, after)"""
    units = torch.eye(before, dtype=dtype, device=device)[None, :, None]
    return functional.interpolate(units, (1, after), mode="bicubic", align_corners=True)[0, :, 0]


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


def check_grid_input(x: Tensor, channels: int, axes: int, parameter: Tensor) -> None:
    check_input(x, channels, parameter, "x")
    if x.dim() != 2 + axes or 0 in x.shape[2:]:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but n_modes has {axes} axes, so it must be "
            f"(batch, channels) and {axes} non-empty grid axes."
        )


def _lowest(kept: Sequence[int]) -> list[int]:
    return [*[-(count // 2) for count in kept[:-1]], 0]


def analysed(x: Tensor, kept: Sequence[int]) -> Tensor:
    """The kept modes, as (batch, channels, *kept, 2)."""
    grid, key = unit_grid(x.shape[2:], "left"), spectrum_key(kept, _lowest(kept), "whole")
    return project(widened(x), grid_spec(key, grid, grid._box, "measure"))


def mixed_densely(
    spectrum: Tensor, weight: Tensor, starts: Sequence[int], kept: Sequence[int]
) -> Tensor:
    """Uses kept[a] modes of `weight` from starts[a] on."""
    weight = real_weight(weight).to(spectrum.dtype)
    for axis, (start, count) in enumerate(zip(starts, kept, strict=True)):
        if count != weight.shape[2 + axis]:
            weight = weight.narrow(2 + axis, start, count)
    return mix(spectrum, weight, is_complex=True)


class Expansion(NamedTuple):
    """A function on a grid that is still to be expanded, which a fused layer can do on its way."""

    spectrum: Tensor
    spec: str
    size: tuple[int, ...]
    constant: tuple[int, ...] = ()  # the place of the constant mode, if it is known

    def values(self, bias: Tensor | None) -> Tensor:
        spectrum = self.spectrum
        if bias is not None and self.constant:  # which saves a pass over the grid
            padding = [0, 1]
            for place, count in zip(self.constant[::-1], axes_of(spectrum)[-2::-1], strict=True):
                padding += [place, count - place - 1]
            spectrum = spectrum + functional.pad(bias[..., None].to(spectrum.dtype), padding)
            bias = None
        out = expand(spectrum, self.spec, self.size)
        return out if bias is None else out + bias


def expansion(
    spectrum: Tensor,
    size: tuple[int, ...],
    *,
    ends_at_nyquist: bool,
    shifts: Sequence[int] = (),
    periods: Sequence[int] = (),
) -> Expansion:
    """On the leading axes, the frequencies move by `shifts`, and are taken modulo `periods`."""
    kept = [operator.index(count) for count in axes_of(spectrum)[:-1]]
    lowest, grid = _lowest(kept), unit_grid(size, "left")
    for axis, shift in enumerate(shifts):
        lowest[axis] += shift
    key = spectrum_key(kept, lowest, "edge" if ends_at_nyquist else "whole", periods)
    constant = () if any(shifts) else tuple([-first for first in lowest])
    return Expansion(spectrum, grid_spec(key, grid, grid._box, "evaluate"), size, constant)

"""neuraloperator's own SpectralConv with a faster forward, faults included.

Importing this module needs neuraloperator.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from neuralop.layers.spectral_convolution import SpectralConv
from torch import Tensor

from .._user_code import is_exactly
from ..bases.basis import MAX_AXES
from .convolution import axes_of, check_grid_input, kept_modes, output_size
from .imitation import Shapes, blank_layer, checked_shift, imitate, is_setting, settings_of

_BLANK = blank_layer([2])
_DenseTensor, _DENSE_PRODUCT = type(_BLANK.weight), _BLANK._contract
# Pruning and parametrizations keep what they need to make the bias, which is read as usual.
_USUAL_PARTS = ("weight", "bias", "bias_orig", "bias_mask", "parametrizations")

_NOTES = {
    "shift": (
        "On odd grid sizes, or with fewer modes than it stores, the installed neuraloperator "
        "misplaces frequencies by one. accelerate reproduces that, so that trained weights keep "
        "their meaning. For a new model, use FNO(conv_module=fh.interop.SpectralConv)."
    ),
    "resize": (
        "When it changes the resolution, the installed neuraloperator departs from the spectral "
        "formula, so accelerate runs the original layer for such calls. For a new model, use "
        "FNO(conv_module=fh.interop.SpectralConv)."
    ),
}
_warned: set[str] = set()


def _warn_once(topic: str) -> None:
    if not torch.compiler.is_compiling() and topic not in _warned:
        _warned.add(topic)
        warnings.warn(_NOTES[topic], stacklevel=2)


class AcceleratedSpectralConv(SpectralConv):
    """`accelerate` makes a layer an instance of this, which changes nothing but `forward`."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if is_setting(name, value):
            self.note_settings()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.note_settings()

    def note_settings(self) -> None:
        self._settings = settings_of(self)

    def forward(
        self, x: Tensor, output_shape: Sequence[int] | None = None, *more: Any, **named: Any
    ) -> Tensor:
        is_usual = all(extra is None for extra in (*more, *named.values()))
        out = self._fused(x, output_shape) if is_usual and _has_plain_parts(self) else None
        return super().forward(x, output_shape, *more, **named) if out is None else out

    def _fused(self, x: Tensor, output_shape: Sequence[int] | None) -> Tensor | None:
        weight = self.weight.tensor
        check_grid_input(x, weight)
        stored, grid = axes_of(weight), axes_of(x)
        shapes = Shapes(stored, tuple(self.n_modes), grid, output_size(self, x, output_shape))
        if shapes.size != grid:
            kept = kept_modes(shapes.used, stored, grid)
            if len(grid) > 1 or self.fft_norm != "forward" or 2 * (kept[0] - 1) == grid[0]:
                _warn_once("resize")
                return None
        if any(used > most for used, most in zip(shapes.used, stored, strict=True)):
            return None
        if (odd_shift := checked_shift(self._settings, shapes)) is None:
            return None
        out, misplaced = imitate(x, weight, self.bias, shapes, odd_shift)
        if misplaced:
            _warn_once("shift")
        return out


def _has_plain_parts(layer: SpectralConv) -> bool:
    """Asked at every call, since an adapter may come after `accelerate`."""
    return (
        is_exactly(layer.weight, _DenseTensor, ("__getitem__", "to_tensor"))
        and layer._contract is _DENSE_PRODUCT
        and not _other_parts(layer)
    )


def _other_parts(layer: SpectralConv) -> list[str]:
    """What a newer version may add, and the check's small layer would lack."""
    parts = [*layer._modules.items(), *layer._parameters.items(), *layer._buffers.items()]
    return [name for name, part in parts if part is not None and name not in _USUAL_PARTS]


def obstacle(layer: SpectralConv) -> str | None:
    """Why the layer cannot be accelerated, if it cannot."""
    if type(layer) is not SpectralConv or "forward" in vars(layer):
        return f"this {type(layer).__name__} is a subclass, or has a forward of its own"
    weight = getattr(layer.weight, "tensor", None)
    reasons = {
        "its weight is factorised": not isinstance(weight, Tensor),
        "it is separable": layer.separable,
        "it takes complex data": layer.complex_data,
        f"its precision is {layer.fno_block_precision!r}": layer.fno_block_precision != "full",
        f"it has more than {MAX_AXES} axes": layer.order > MAX_AXES,
        f"fredholm does not know its {', '.join(_other_parts(layer))}": _other_parts(layer),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)

"""neuraloperator's own SpectralConv with a faster forward, faults included.

Importing this module needs neuraloperator.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from neuralop.layers.spectral_convolution import SpectralConv
from torch import Tensor

from ..bases.basis import MAX_AXES
from .convolution import Expansion, axes_of, check_grid_input, output_size
from .imitation import Shapes, checked_faults, has_known_weight, imitate, is_alike_on_card
from .small_copies import NotingSettings, other_parts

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
        "formula. accelerate reproduces that, so that trained weights keep their meaning. For a "
        "new model, use FNO(conv_module=fh.interop.SpectralConv)."
    ),
}
_warned: set[str] = set()


def _warn_once(topic: str) -> None:
    if not torch.compiler.is_compiling() and topic not in _warned:
        _warned.add(topic)
        warnings.warn(_NOTES[topic], stacklevel=2)


class AcceleratedSpectralConv(NotingSettings, SpectralConv):
    """`accelerate` makes a layer an instance of this, which changes nothing but `forward`."""

    def forward(
        self, x: Tensor, output_shape: Sequence[int] | None = None, *more: Any, **named: Any
    ) -> Tensor:
        is_usual = all(extra is None for extra in (*more, *named.values()))
        if is_usual and (out := self.expansion(x, output_shape)) is not None:
            return out.values(self.bias)
        return super().forward(x, output_shape, *more, **named)

    def expansion(self, x: Tensor, output_shape: Sequence[int] | None) -> Expansion | None:
        """The output without its bias, or None if only the original can compute it."""
        # Asked at every call, since an adapter may come after `accelerate`.
        if not has_known_weight(self) or other_parts(self, _USUAL_PARTS):
            return None
        weight = self.weight
        factor = weight.tensor if hasattr(weight, "tensor") else weight.factors[0]
        check_grid_input(x, self.in_channels, self.order, factor)
        stored = tuple([int(count) for count in weight.shape[-self.order :]])
        shapes = Shapes(stored, tuple(self.n_modes), axes_of(x), output_size(self, x, output_shape))
        if any(used > most for used, most in zip(shapes.used, stored, strict=True)):
            return None
        if (faults := checked_faults(self._settings, shapes)) is None:
            return None
        if x.is_cuda and not is_alike_on_card(self._settings, shapes, x.device):
            return None
        out, departure = imitate(self, x, shapes, faults)
        if departure:
            _warn_once(departure)
        return out


def obstacle(layer: SpectralConv) -> str | None:
    """Why the layer cannot be accelerated, if it cannot."""
    if type(layer) is not SpectralConv or "forward" in vars(layer):
        return f"this {type(layer).__name__} is a subclass, or has a forward of its own"
    unknown = other_parts(layer, _USUAL_PARTS)
    reasons = {
        "its weight is no dense, Tucker, CP or TT tensor": not has_known_weight(layer),
        "it takes complex data": layer.complex_data,
        f"its precision is {layer.fno_block_precision!r}": layer.fno_block_precision != "full",
        f"it has more than {MAX_AXES} axes": layer.order > MAX_AXES,
        f"fredholm does not know its {', '.join(unknown)}": unknown,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)

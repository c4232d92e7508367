"""neuraloperator's own SpectralConv with a faster forward, faults included.

Importing this module needs neuraloperator.
"""

import warnings
from collections.abc import Sequence

import torch
from neuralop.layers.spectral_convolution import SpectralConv
from torch import Tensor

from ..bases.basis import MAX_AXES
from ..domains.constants import cached_constants
from .convolution import check_grid_input, convolve, kept_modes, output_size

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

    def forward(self, x: Tensor, output_shape: Sequence[int] | None = None) -> Tensor:
        weight = self.weight.tensor
        check_grid_input(x, weight)
        size = output_size(self, x, output_shape)
        kept = kept_modes(self.n_modes, weight.shape[2:], x.shape[2:])
        if size != tuple(x.shape[2:]):
            if len(size) > 1 or self.fft_norm != "forward" or 2 * (kept[0] - 1) == x.shape[2]:
                _warn_once("resize")
                return super().forward(x, output_shape)
            kept = kept_modes(self.n_modes, weight.shape[2:], x.shape[2:], size)
        # A pickled model may meet another version, and n_modes may have been set past the weights.
        if ODD_SHIFT is None or any(
            n > m for n, m in zip(self.n_modes, weight.shape[2:], strict=True)
        ):
            return super().forward(x, output_shape)
        out, misplaced = _imitate(x, weight, self.bias, kept, size, ODD_SHIFT)
        if misplaced:
            _warn_once("shift")
        return out


def _imitate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kept: Sequence[int],
    size: Sequence[int],
    odd_shift: int,
) -> tuple[Tensor, bool]:
    """The output, and whether it departs from the formula."""
    leading = list(zip(weight.shape[2:-1], kept[:-1], strict=True))
    starts = [(stored - count) // 2 for stored, count in leading]
    shifts = [odd_shift if n % 2 == 1 else 0 for n in size[:-1]]
    misplaced = any(shifts) or any(stored % 2 == 0 and count % 2 == 1 for stored, count in leading)
    return convolve(x, weight, bias, [*starts, 0], kept, size, [*shifts, 0]), misplaced


@cached_constants  # for its clean thread
def _probe(device: torch.device) -> int | None:
    """How far the installed version moves frequencies on an odd axis, if it is one we know."""
    with torch.random.fork_rng([]), torch.no_grad():
        layer = SpectralConv(2, 2, (4, 4, 4))
        inputs = [torch.randn(1, 2, *shape) for shape in ((6, 7, 8), (3, 2, 4), (5, 6, 3))]

        def matches(x: Tensor, shift: int) -> bool:
            kept = kept_modes(layer.n_modes, layer.max_n_modes, x.shape[2:])
            ours = _imitate(x, layer.weight.tensor, layer.bias, kept, x.shape[2:], shift)[0]
            return torch.allclose(ours, layer(x), atol=1e-4)

        return next((shift for shift in (0, -1) if all(matches(x, shift) for x in inputs)), None)


ODD_SHIFT = _probe(torch.device("cpu"))


def obstacle(layer: SpectralConv) -> str | None:
    """Why the layer cannot be accelerated, if it cannot."""
    if type(layer) is not SpectralConv or "forward" in vars(layer):
        return f"this {type(layer).__name__} has a forward of its own"
    weight = getattr(layer.weight, "tensor", None)
    reasons = {
        "its weight is factorised": not isinstance(weight, Tensor),
        "it is separable": layer.separable,
        "it takes complex data": layer.complex_data,
        f"its precision is {layer.fno_block_precision!r}": layer.fno_block_precision != "full",
        f"it has more than {MAX_AXES} axes": layer.order > MAX_AXES,
        "the installed neuraloperator computes something unknown to fredholm": ODD_SHIFT is None,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)

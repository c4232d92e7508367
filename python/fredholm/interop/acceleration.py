"""Speeding up a neuraloperator model in place."""

import itertools
import sys
import warnings
from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Moves the model's neuraloperator layers onto the fused ops, and returns it.

    These are `SpectralConv`, `IntegralTransform`, and `GNOBlock` with its neighbour search.

    Outputs stay the same up to rounding, also where the installed neuraloperator departs from the
    spectral formula. Parameters, hooks and `state_dict` keys are untouched, so optimisers and
    checkpoints stay valid. A warning lists each layer that was left alone, with the reason.

    At the first call with each class of shape, a spectral layer is compared with the original on a
    small input. If they differ, such calls run the original, with a warning.

    >>> from neuralop.models import FNO
    >>> model = fh.interop.accelerate(FNO((12, 12), 1, 1, 32))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but it must be a torch.nn.Module.")
    found, left = 0, []
    if "neuralop" in sys.modules:  # else the model cannot hold its layers
        from neuralop.layers.base_spectral_conv import BaseSpectralConv

        from . import accelerated_conv as conv
        from . import accelerated_gno as gno

        swaps = (
            (BaseSpectralConv, conv.AcceleratedSpectralConv, conv.obstacle),
            (gno.IntegralTransform, gno.AcceleratedIntegralTransform, gno.obstacle),
            (gno.NeighborSearch, gno.AcceleratedNeighborSearch, gno.obstacle),
        )
        for (name, layer), (kind, faster, obstacle) in itertools.product(
            model.named_modules(), swaps
        ):
            if not isinstance(layer, kind):
                continue
            found += 1
            if isinstance(layer, faster):
                continue
            if reason := obstacle(layer):
                left.append(f"{name or 'the model'}: {reason}")
            else:
                layer.__class__ = faster
                if isinstance(layer, conv.AcceleratedSpectralConv):
                    layer.note_settings()
    if left:
        warnings.warn("accelerate left these layers alone:\n  " + "\n  ".join(left), stacklevel=2)
    elif not found:
        warnings.warn(
            f"accelerate found no neuraloperator layer in this {type(model).__name__}.",
            stacklevel=2,
        )
    return model

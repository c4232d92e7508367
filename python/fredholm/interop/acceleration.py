"""Speeding up a model of neuraloperator or PhysicsNeMo in place."""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import nn

from .small_copies import NotingSettings

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Moves the model's layers from other libraries onto the fused ops, and returns it.

    From neuraloperator, these are `FNOBlocks`, `SpectralConv`, `ChannelMLP`, `IntegralTransform`
    and the neighbour search, which make up its FNO, TFNO, UNO and GINO. From PhysicsNeMo, it is
    the attention of `Transolver` on irregular meshes.

    Outputs stay the same up to rounding, also where the installed neuraloperator departs from the
    spectral formula. Parameters, hooks and `state_dict` keys are untouched, so optimisers and
    checkpoints stay valid. A warning lists each layer that was left alone, with the reason.

    At the first call with each class of shape, a layer of an FNO is compared with the original on a
    small input. If they differ, such calls run the original, with a warning.

    >>> from neuralop.models import FNO
    >>> model = fh.interop.accelerate(FNO((12, 12), 1, 1, 32))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but it must be a torch.nn.Module.")
    found, left = 0, []
    for (name, layer), (kind, faster, obstacle) in itertools.product(
        model.named_modules(), _swaps()
    ):
        if not isinstance(layer, kind):
            continue
        found += 1
        if isinstance(layer, faster):
            continue
        if obstacle is None:  # it decides at each call, and an obstacle costs its parts nothing
            if type(layer) is kind and "forward" not in vars(layer):
                _swap(layer, faster)
        elif reason := obstacle(layer):
            left.append(f"{name or 'the model'}: {reason}")
        else:
            _swap(layer, faster)
    if left:
        warnings.warn("accelerate left these layers alone:\n  " + "\n  ".join(left), stacklevel=2)
    elif not found:
        warnings.warn(
            "accelerate found no neuraloperator layer and no Transolver in this "
            f"{type(model).__name__}.",
            stacklevel=2,
        )
    return model


def _swap(layer: nn.Module, faster: type) -> None:
    layer.__class__ = faster
    if isinstance(layer, NotingSettings):
        layer.note_settings()


def _swaps() -> Iterator[tuple[type, type, Callable[[Any], str | None] | None]]:
    """Each kind of layer, its faster subclass, and what says why a layer must stay as it is.

    A model cannot hold the layers of a library that has not been imported.
    """
    if "neuralop" in sys.modules:
        from neuralop.layers.base_spectral_conv import BaseSpectralConv

        from . import accelerated_block as block
        from . import accelerated_conv as conv
        from . import accelerated_gno as gno
        from . import accelerated_mlp as mlp

        yield block.FNOBlocks, block.AcceleratedFNOBlocks, None
        yield mlp.ChannelMLP, mlp.AcceleratedChannelMLP, None
        yield BaseSpectralConv, conv.AcceleratedSpectralConv, conv.obstacle
        yield gno.IntegralTransform, gno.AcceleratedIntegralTransform, gno.obstacle
        yield gno.NeighborSearch, gno.AcceleratedNeighborSearch, gno.obstacle
    if "physicsnemo.nn.module.physics_attention" in sys.modules:
        from . import accelerated_slices as slices

        yield slices.PhysicsAttentionBase, slices.AcceleratedPhysicsAttention, slices.obstacle

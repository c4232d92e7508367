"""What the adapters share to compare themselves with the installed neuraloperator.

No version number is trusted. A small copy of a layer, with the same settings, runs the original
`forward` on the CPU, and the fused ops must agree. It draws from a generator of its own.
"""

import functools
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._torch_private import stores
from ..ops.dispatch import paths

Module = TypeVar("Module", bound=nn.Module)

# What an original raises for a call that it cannot take. The user's own call then gets the same.
REFUSALS = (RuntimeError, ValueError, TypeError, AttributeError)
# The attributes that a copy has values of its own for, or that change no value.
_NO_SETTINGS = ("in_channels", "out_channels", "resolution_scaling_factor", "training")
_TOLERANCE = 1e-4


class NotingSettings:
    """Keeps a module's plain attributes as text, which `torch.compile` takes as a constant."""

    _settings: str

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if _is_setting(name, value):
            self.note_settings()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self.note_settings()

    def note_settings(self) -> None:
        settings = {name: value for name, value in vars(self).items() if _is_setting(name, value)}
        self._settings = json.dumps(settings, sort_keys=True)


def _is_setting(name: str, value: Any) -> bool:
    entries = value if isinstance(value, list | tuple) else [value]
    is_plain = all(one is None or isinstance(one, int | float | str) for one in entries)
    return is_plain and not name.startswith("_") and name not in _NO_SETTINGS


def other_parts(layer: nn.Module, usual: Sequence[str]) -> list[str]:
    """What a newer version may add, and a small copy would lack."""
    parts = [item for store in stores(layer).values() for item in store.items()]
    return [name for name, part in parts if part is not None and name not in usual]


@contextmanager
def comparing() -> Iterator[Callable[..., Tensor]]:
    """It gives a `torch.randn` that leaves the random state alone."""
    with torch.no_grad(), paths.unrecorded():
        generator = torch.Generator().manual_seed(0)
        yield functools.partial(torch.randn, generator=generator, dtype=torch.float32)


def small_copy(build: Callable[[], Module], settings: str, noise: Callable[..., Tensor]) -> Module:
    """With random parameters. It keeps its own value of each setting that counts something."""
    with torch.device("meta"):
        layer = build()
    counts = ("n_layers", "hidden_channels", "max_n_modes")
    vars(layer).update({k: v for k, v in json.loads(settings).items() if k not in counts})
    for part in layer.modules():
        for name, blank in list(part.named_parameters(recurse=False)):
            dtype = torch.complex64 if blank.is_complex() else torch.float32
            setattr(part, name, nn.Parameter(noise(blank.shape, dtype=dtype)))
    return layer


def agree(ours: Tensor, expected: Tensor) -> bool:
    is_alike = ours.shape == expected.shape
    return is_alike and bool((ours - expected).norm() <= _TOLERANCE * expected.norm())


def warn_of_difference(kind: str, where: str = "") -> None:
    warnings.warn(
        f"The installed neuraloperator's {kind} differs from fredholm's ops{where}. So accelerate "
        "runs the original code for such calls. For a new model, use fh.nn.NeuralOperator, or "
        "FNO(conv_module=fh.interop.SpectralConv).",
        stacklevel=3,
    )

"""What the iterations need of torch's state."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._torch_private import has_imported_compiler, version
from ..ops.dispatch.precision import full_precision
from ..ops.dispatch.torch_state import is_transformed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def default_tolerance(dtype: torch.dtype) -> float:
    return 1e-12 if dtype == torch.float64 else 1e-5


def eager(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs outside `torch.compile`'s graphs, and refuses the other transforms."""

    @functools.wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_transformed():
            raise RuntimeError(
                f"{function.__qualname__} was called under torch.func or forward mode, but it has "
                "only reverse mode. Use backward or torch.autograd.grad, and a batch for vmap."
            )
        return function(*args, **kwargs)

    return uncompiled(checked)


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs outside `torch.compile`'s graphs."""
    disabled: list[Callable[Arguments, Result]] = []  # made once, when it is first needed

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not has_imported_compiler():
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return call


@contextmanager
def iterating(like: Tensor, *, has_hooks: bool = True) -> Iterator[None]:
    """No graph but for derivatives, which a surrounding checkpoint must not take for its own. NaN
    is how a sample fails, so numpy does not warn of it. torch.func takes no hooks.
    """
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        full_precision(like.device),
        saved_tensors_hooks(_packed, _unpacked) if has_hooks else nullcontext(),
        np.errstate(all="ignore"),
    ):
        yield


def _packed(t: Tensor) -> tuple[Tensor, int]:
    return t.detach(), version(t)


def _unpacked(packed: tuple[Tensor, int]) -> Tensor:
    """torch leaves this check to whoever has a hook."""
    t, known = packed
    if version(t) != known:
        raise RuntimeError(
            f"a tensor of shape {tuple(t.shape)} that the kernel reads has been modified by an "
            "inplace operation since the equation was solved. Call backward before you change it."
        )
    return t

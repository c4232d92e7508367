"""The two rules for code that a user wrote.

A fast path replaces only a module that it knows exactly, and calls any other as written. And a
user's function gets its own copy of each tensor, since it may work in place.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

Module = TypeVar("Module", bound=nn.Module)


def is_exactly(
    module: object, kind: type[Module], methods: Sequence[str] = ("forward",)
) -> TypeGuard[Module]:
    """Whether calling `module` computes what `kind` does, from the attributes that it has now.

    It does not if it has a hook, if a subclass or the instance replaces one of `methods`, or if a
    parameter is a tensor subclass, such as a quantised one. Submodules need a check of their own.
    A parametrization is no obstacle, because reading the attribute applies it.
    """
    if not isinstance(module, kind) or has_hooks(module):
        return False
    if overrides(module, kind, ("__call__", *methods)):
        return False
    return all(t is None or _is_plain(t) for t in module._parameters.values())


def overrides(module: object, kind: type, methods: Sequence[str]) -> bool:
    """Whether a subclass of `kind`, or the instance itself, replaces one of the methods."""
    own = type(module)
    for name in methods:
        if name in module.__dict__:
            return True
        if own is not kind and getattr(own, name) is not getattr(kind, name):
            return True
    return False


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it runs a hook: its own, or one for all modules."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _is_plain(t: Tensor) -> bool:
    if type(t) is nn.Parameter or type(t) is Tensor:
        return True
    # Tracing puts fake tensors in the place of plain ones.
    return torch.compiler.is_compiling() and not hasattr(t, "__tensor_flatten__")


def call_on_copies(function: Callable[..., Any], *args: Any) -> Any:
    """function(*args), with each tensor among them cloned."""
    return function(*[each.clone() if isinstance(each, Tensor) else each for each in args])

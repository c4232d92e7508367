"""The rules for code that a user wrote.

A fast path replaces only a module that it knows exactly, and calls any other as written. A user's
function gets its own copy of each tensor, since it may work in place. And it gets coordinates in
float64 where float32 would lose their spacing, if it can take them.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._torch_private import WATCHERS, forward_hooks, global_hooks, has_own_hooks, own_parameters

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
    return all(map(_is_plain, own_parameters(module)))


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
    """Whether calling it runs a hook: its own, or a user's for all modules."""
    if has_own_hooks(module):
        return True
    # torch's counters of operations and memory only watch, and should see what runs without them.
    hooks = global_hooks()
    return bool(hooks) and not all(getattr(one, "__module__", None) in WATCHERS for one in hooks)


def current(module: nn.Module, name: str) -> Any:
    """An attribute of a module that is read without being called.

    Pruning and torch's older normalisations compute a weight in a hook, which would not run.
    """
    for hook in forward_hooks(module):
        if isinstance(hook, BasePruningMethod | WeightNorm | SpectralNorm):
            hook(module, ())
    return getattr(module, name)


def _is_plain(t: Tensor | None) -> bool:
    if type(t) is nn.Parameter or t is None or type(t) is Tensor:
        return True
    # Tracing puts fake tensors in the place of plain ones.
    return torch.compiler.is_compiling() and not hasattr(t, "__tensor_flatten__")


def call_on_copies(function: Callable[..., Any], *args: Any, **named: Tensor) -> Any:
    """The call, with each tensor among its arguments cloned."""
    copies = [each.clone() if isinstance(each, Tensor) else each for each in args]
    return function(*copies, **{name: t.clone() for name, t in named.items()})


_refusing_float64: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def call_at_coordinates(
    owner: nn.Module,
    function: Callable[..., Any],
    coordinates: Sequence[Tensor],
    others: Sequence[Any],
    dtype: torch.dtype,
) -> Any:
    """function(*coordinates, *others), with the coordinates rounded to `dtype` only if it must.

    `function` belongs to the module `owner`, and must leave its arguments unchanged.
    """
    if all(x.dtype == dtype for x in coordinates):
        return function(*coordinates, *others)
    # The compiler cannot catch the error of a function that refuses.
    attempt = torch.compiler.disable(_attempt) if torch.compiler.is_compiling() else _attempt
    return attempt(owner, function, coordinates, others, dtype)


def _attempt(
    owner: nn.Module,
    function: Callable[..., Any],
    coordinates: Sequence[Tensor],
    others: Sequence[Any],
    dtype: torch.dtype,
) -> Any:
    owner = vars(owner).get("_copied_from", owner)
    rounded = [x.to(dtype) for x in coordinates]
    if owner in _refusing_float64:
        return function(*rounded, *others)
    try:
        return function(*[x.double() for x in coordinates], *others)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
    out = function(*rounded, *others)
    _refusing_float64.add(owner)
    warnings.warn(
        f"float32 loses the spacing of the domain's points, but this {type(owner).__name__} cannot "
        f"take them in float64 ({reason}), so they are rounded. Move the points near the origin, "
        "or convert the coordinates inside the function after taking their difference.",
        RuntimeWarning,
        stacklevel=2,
    )
    return out

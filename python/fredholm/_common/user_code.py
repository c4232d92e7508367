"""The rules for code that a user wrote.

A fast path replaces only a module that it knows exactly, and calls any other as written. A user's
function gets its own copy of each tensor, since it may work in place. And it gets coordinates in
float64 where float32 would lose their spacing.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from .._torch_private import WATCHERS, forward_hooks, global_hooks, has_own_hooks, own_parameters
from .nested import tensors_in, with_each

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


def is_in_place(func: Any, kwargs: dict[str, Any]) -> bool:
    """By the name and the keywords of one of torch's functions."""
    name = getattr(func, "__name__", "")
    if kwargs.get("inplace") or kwargs.get("out") is not None or name == "__setitem__":
        return True
    return name.endswith("_") and not name.endswith("__")


class _Promoting(TorchFunctionMode):
    """Where single precision meets double, it becomes double, also in products of matrices."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def promoted(t: Tensor) -> Tensor:
            is_single = t.dtype in (torch.float32, torch.complex64)
            return t.to(torch.promote_types(t.dtype, torch.float64)) if is_single else t

        given = (args, kwargs or {})
        is_double = any(t.dtype in (torch.float64, torch.complex128) for t in tensors_in(given))
        if is_double and not is_in_place(func, given[1]):
            given = with_each(Tensor, promoted, given)
        return func(*given[0], **given[1])


_needing_promotion: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def call_at_coordinates(
    owner: nn.Module,
    function: Callable[..., Any],
    coordinates: Sequence[Tensor],
    others: Sequence[Any],
    dtype: torch.dtype,
) -> Any:
    """function(*coordinates, *others), for a function that may be written for `dtype` alone.

    `function` belongs to the module `owner`, and must leave its arguments unchanged.
    """
    if all(x.dtype == dtype for x in coordinates) and not getattr(owner, "_was_single", False):
        return function(*coordinates, *others)
    # The compiler cannot catch the error of a function that refuses.
    attempt = torch.compiler.disable(_in_float64) if torch.compiler.is_compiling() else _in_float64
    return attempt(owner, function, [x.double() for x in coordinates], others)


def _in_float64(
    owner: nn.Module,
    function: Callable[..., Any],
    coordinates: Sequence[Tensor],
    others: Sequence[Any],
) -> Any:
    owner = vars(owner).get("_copied_from", owner)
    if owner not in _needing_promotion:
        try:
            return function(*coordinates, *others)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            _needing_promotion.add(owner)
    try:
        with _Promoting():
            return function(*coordinates, *others)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:
        raise RuntimeError(
            f"this {type(owner).__name__} got float64 coordinates, since float32 would lose their "
            f"spacing or the solution, and failed: {error}. Let its function take float64, or "
            "move the points near the origin."
        ) from error

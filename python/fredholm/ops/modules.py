"""Users' modules as the ops need them: unwrapped, widened, or fixed as they are for backward."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._common.checks import widened
from .._common.user_code import call_on_copies
from .._torch_private import stores
from .pointwise.activation import recognized

Module = TypeVar("Module", bound=nn.Module)


def snapshot(module: Module, convert: Callable[[Tensor], Tensor] = lambda t: t) -> Module:
    """A copy that shares the tensors which the module has now, each through `convert`.

    By the time of backward, `torch.func.functional_call` has put others back. With detached
    tensors, the copy also spares each transposed product the parameters' gradients.
    """
    if isinstance(module, torch.jit.ScriptModule):
        return module

    def copied(part: Tensor | nn.Module | None) -> Tensor | nn.Module | None:
        if isinstance(part, nn.Module):
            return snapshot(part, convert)
        return None if part is None else convert(part)

    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _copied_from=vars(module).get("_copied_from", module))
    for name, store in stores(module).items():
        vars(copy)[name] = {key: copied(part) for key, part in store.items()}
    return copy


def widened_module(module: Module) -> Module:
    """For inputs in float32: the module, or a copy if it is in half precision."""
    halves = (torch.float16, torch.bfloat16)
    if not any(parameter.dtype in halves for parameter in module.parameters()):
        return module
    return snapshot(module, lambda t: t.float() if t.dtype in halves else t)


def doubled(module: Module) -> Module:
    """A copy in double precision, whose functions of the coordinates may be written for single."""

    def converted(t: Tensor) -> Tensor:
        is_inexact = t.is_floating_point() or t.is_complex()
        return t.to(torch.promote_types(t.dtype, torch.float64)) if is_inexact else t

    copy = snapshot(module, converted)
    for part in copy.modules():
        vars(part)["_was_single"] = "_copied_from" in vars(part)
    return copy


def pinned(module: nn.Module) -> Callable[..., Any]:
    """The module with the tensors that it has now, at float32 or above. It gets copies of its
    arguments.

    Unlike `snapshot`, `torch.compile` can trace it, and the module itself runs and keeps its state.
    """

    def tensors() -> dict[str, Tensor]:
        named = [
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        ]
        return dict(named)

    state = {name: widened(t) if t.is_floating_point() else t for name, t in tensors().items()}

    def call(*args: Any, **named: Any) -> Any:
        if all(state.get(name) is t for name, t in tensors().items()):
            return module(*args, **named)
        return torch.func.functional_call(module, state, args, named, tie_weights=False)

    return functools.partial(call_on_copies, call)


def called_once(module: nn.Module) -> Callable[..., Any]:
    """`pinned`, for a call that backward does not repeat."""
    return pinned(module) if _has_halves(module) else functools.partial(call_on_copies, module)


def _has_halves(part: Tensor | nn.Module | None) -> bool:
    if isinstance(part, nn.Module):
        return any(_has_halves(one) for store in stores(part).values() for one in store.values())
    return part is not None and part.dtype in (torch.float16, torch.bfloat16)


def pinned_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same for any callable. torch's plain activations change nothing, and get no copy."""
    if isinstance(function, nn.Module):
        return pinned(function)
    return function if recognized(function) else functools.partial(call_on_copies, function)

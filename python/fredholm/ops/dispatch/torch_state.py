"""Which of torch's transforms and compilers are at work, and how to step outside them."""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from ... import _torch_private as private
from ..._common.constants import isolated

Result = TypeVar("Result")


class _Thread(threading.local):
    is_pushing = False


_thread = _Thread()
_dual_level = threading.RLock()


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work."""
    return private.is_in_torch_func() or private.is_in_dual_level() or _thread.is_pushing


def is_eager() -> bool:
    """Whether ops simply run: nothing compiles or transforms them."""
    return not (torch.compiler.is_compiling() or is_transformed())


def _plain_keys(device: str) -> int:
    names = (device, f"Autograd{device}", f"Autocast{device}", "ADInplaceOrView")
    first, *others = [torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names]
    return functools.reduce(operator.or_, others, first).raw_repr()


_PLAIN_TENSORS = {_plain_keys("CPU"), _plain_keys("CUDA")}
_PLAIN_THREAD = isolated(private.thread_keys) or "none"


def needs_dispatch(tensors: Sequence[Tensor | None]) -> bool:
    """False only if torch would take an op straight to autograd, in reverse mode."""
    if torch.compiler.is_compiling() or private.thread_keys() != _PLAIN_THREAD:
        return True
    if is_transformed() or private.compiler_callback() or has_torch_function(tensors):
        return True
    for t in tensors:
        if t is not None and private.keys_of(t).raw_repr() not in _PLAIN_TENSORS:
            return True
    return False


def is_plain_backward() -> bool:
    """Inside backward: whether nothing will differentiate or batch its results."""
    return not (torch.is_grad_enabled() or is_transformed())


def may_vary(t: Tensor) -> bool:
    """False only if no derivative in `t` can be asked for."""
    if not private.HAS_FUSED_OPS or private.is_in_torch_func() or private.is_legacy_batch(t):
        return True
    _, tangent = private.unpack_dual(t, 0)
    return tangent is not None or (t.requires_grad and torch.is_grad_enabled())


def pushed_forward(function: Callable[[Tensor], Tensor], u: Tensor, step: Tensor) -> Tensor:
    """The derivative at u along the step, by forward mode, which no other thread notices."""
    if not private.HAS_FUSED_OPS:
        return torch.func.jvp(function, (u,), (step,))[1]
    with _dual_level, private.set_forward_mode(mode=True):
        level, _thread.is_pushing = private.enter_dual_level(), True
        try:
            out = function(private.make_dual(u, step, level))
            _, tangent = private.unpack_dual(out, level)
            return torch.zeros_like(out) if tangent is None else tangent
        finally:
            _thread.is_pushing = False
            private.exit_dual_level(level=level)


def is_inside_compiled_call() -> bool:
    """Also between the graphs of a compiled function."""
    return torch.compiler.is_dynamo_compiling() or bool(private.compiler_callback())


def outside_graph(function: Callable[..., Result]) -> Callable[..., Result]:
    """For one that is faster in Python. It stays inside a compiled graph that must be whole."""
    if torch.compiler.is_dynamo_compiling() and private.may_break_graph():
        return torch.compiler.disable(function)
    return function

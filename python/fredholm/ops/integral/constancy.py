"""Tells when a kernel is sure to give the same values as before, without calling it.

That is so if all that it can reach is a plain value, a tiny tensor without a gradient, or a
mathematical function of a library. Anything else may change unseen.
"""

import cmath
import dis
import functools
import math
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._common.user_code import has_hooks
from ..._torch_private import stores
from ...kernels.kernel import Kernel

_PLAIN = (bool, int, float, complex, str, type(None), torch.dtype)
_LIBRARIES = ("math", "cmath", "numpy", "torch", "torch.special", "torch.nn.functional")
_BUILTINS = {"abs", "complex", "float", "int", "len", "max", "min", "pow", "range", "sum", "zip"}
# What it may take from those, and from tensors. They also hold functions that read files.
_MORE = (
    "special linalg nn functional softplus gelu silu stack cat einsum cdist complex polar tensor "
    "arange linspace eye ones zeros ones_like zeros_like float32 float64"
)
_OWNERS = (Tensor, math, cmath, torch.special, torch.linalg)
_MATHEMATICAL = {name for owner in _OWNERS for name in dir(owner)}.union(_MORE.split())
_MOST_NUMBERS = 16
_DEEPEST = 8


class _Opaque(Exception):
    pass


def state_of(kernel: Kernel) -> list[Any] | None:
    """Equal only for kernels with equal values, unless they draw from torch's generator."""
    found: list[Any] = [torch.get_default_dtype()]
    try:
        _add(kernel, found, _DEEPEST)
    except (_Opaque, ValueError):  # or a variable has no value yet
        return None
    return found


def _add(value: Any, found: list[Any], depth: int) -> None:
    kind = type(value)
    if kind in _PLAIN:
        found += (kind, value or repr(value))  # which tells 0.0 from -0.0
    elif kind is Tensor or kind is nn.Parameter:
        is_tracked = value.requires_grad and torch.is_grad_enabled()
        is_dense = value.is_cpu and value.layout == torch.strided
        if is_tracked or not is_dense or value.numel() > _MOST_NUMBERS:
            raise _Opaque
        found += (value.dtype, repr(value.tolist()))
    elif kind is types.ModuleType and value.__name__ in _LIBRARIES:
        found.append(value)
    elif kind is types.BuiltinFunctionType and value.__module__ in _LIBRARIES:
        if value.__name__ not in _MATHEMATICAL:
            raise _Opaque
        found.append(value)
    elif depth > 0:
        found.append(value.__code__ if kind is types.FunctionType else kind)
        for part in _parts(value):
            _add(part, found, depth - 1)
        found.append(...)
    else:
        raise _Opaque


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind is tuple:
        return list(value)
    if kind is types.FunctionType and not vars(value) and not value.__kwdefaults__:
        names = _globals_of(value.__code__)
        if names is None or not names - value.__globals__.keys() <= _BUILTINS:
            raise _Opaque
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [*map(value.__globals__.get, names), *cells, value.__defaults__]
    if kind.__module__.startswith("fredholm.kernels.") and not has_hooks(value):
        own = [part for name, part in vars(value).items() if name not in _OF_ANY_MODULE]
        return own + [part for store in stores(value).values() for part in store.values()]
    raise _Opaque


_OF_ANY_MODULE = frozenset(vars(nn.Module()))


@functools.lru_cache(256)
def _globals_of(code: types.CodeType) -> frozenset[str] | None:
    """The names that it reads from its module, or None if it has other ways out."""
    steps = list(_instructions(code))
    for step in steps:
        is_unknown = (
            step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval not in _MATHEMATICAL
        )
        if is_unknown or step.opname in ("IMPORT_NAME", "STORE_GLOBAL"):
            return None
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)

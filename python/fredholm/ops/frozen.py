"""Copies of a kernel and a domain that keep their present values, and pass gradients on."""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..domains import Domain
from .modules import snapshot

_LARGEST = 1 << 22  # numbers in a tensor that is copied
_DEEPEST = 4  # functions that call each other
_HOLDERS = (Tensor, functools.partial)
_LIBRARIES = ("torch", "fredholm", "numpy", "scipy")


def _copied(t: Tensor) -> Tensor:
    return t.clone() if t.numel() <= _LARGEST else t.view_as(t)


def frozen(value: Any, convert: Callable[[Tensor], Tensor] = _copied, depth: int = 0) -> Any:
    """A function also keeps the variables that it reads. Other objects stay shared.

    Each tensor that is found goes through `convert`.
    """
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (list, tuple) and len(value) <= 64 and depth < _DEEPEST:
        return type(value)([frozen(part, convert, depth + 1) for part in value])
    if type(value) is dict and len(value) <= 64 and depth < _DEEPEST:
        return {key: frozen(part, convert, depth + 1) for key, part in value.items()}
    if isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule):
        copy = snapshot(value, convert)
        for part in copy.modules():
            own = [(k, v) for k, v in vars(part).items() if _is_users(v) or isinstance(v, _HOLDERS)]
            vars(part).update({k: frozen(v, convert, depth) for k, v in own})
        return copy
    if type(value) is functools.partial and depth < _DEEPEST:
        function, args, named = frozen((value.func, value.args, value.keywords), convert, depth)
        return functools.partial(function, *args, **named)
    if not _is_users(value) or depth >= _DEEPEST:
        return value
    names = {*_names_in(value.__code__), "__builtins__", "__name__"} & value.__globals__.keys()
    function = types.FunctionType(
        value.__code__,
        {name: frozen(value.__globals__[name], convert, depth + 1) for name in names},
        value.__name__,
        frozen(value.__defaults__, convert, depth),
        tuple([_frozen_cell(cell, convert, depth + 1) for cell in value.__closure__ or ()]),
    )
    function.__kwdefaults__ = frozen(value.__kwdefaults__, convert, depth)
    return function


def frozen_domain(domain: Domain, convert: Callable[[Tensor], Tensor] = Tensor.clone) -> Domain:
    return domain._moved([convert(t) for t in domain._leaves()])


class Copies:
    """A `convert` that lists what it has made."""

    def __init__(self) -> None:
        self.made: list[Tensor] = []

    def __call__(self, t: Tensor) -> Tensor:
        self.made.append(_copied(t))
        return self.made[-1]


def _is_users(value: Any) -> bool:
    is_function = type(value) is types.FunctionType
    return is_function and str(value.__module__).partition(".")[0] not in _LIBRARIES


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _frozen_cell(
    cell: types.CellType, convert: Callable[[Tensor], Tensor], depth: int
) -> types.CellType:
    with suppress(ValueError):  # a variable that has no value yet
        return types.CellType(frozen(cell.cell_contents, convert, depth))
    return cell

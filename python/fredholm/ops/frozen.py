"""Copies of a kernel and a domain that keep their present values, and pass gradients on."""

import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..domains import Domain
from .modules import snapshot

_LARGEST = 1 << 22  # numbers in a tensor that is copied
_DEEPEST = 4  # functions that call each other
_LIBRARIES = ("torch", "fredholm", "numpy", "scipy")


def frozen(value: Any, depth: int = 0) -> Any:
    """A function also keeps the variables that it reads. Other objects stay shared."""
    if isinstance(value, Tensor):
        return value.clone() if value.numel() <= _LARGEST else value
    if type(value) in (list, tuple) and len(value) <= 64 and depth < _DEEPEST:
        return type(value)([frozen(part, depth + 1) for part in value])
    if type(value) is dict and len(value) <= 64 and depth < _DEEPEST:
        return {key: frozen(part, depth + 1) for key, part in value.items()}
    if isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule):
        copy = snapshot(value, frozen)
        for part in copy.modules():
            own = vars(part).items()
            vars(part).update({k: frozen(v, depth) for k, v in own if _is_users(v)})
        return copy
    if not _is_users(value) or depth >= _DEEPEST:
        return value
    names = {*_names_in(value.__code__), "__builtins__", "__name__"} & value.__globals__.keys()
    function = types.FunctionType(
        value.__code__,
        {name: frozen(value.__globals__[name], depth + 1) for name in names},
        value.__name__,
        frozen(value.__defaults__, depth),
        tuple([_frozen_cell(cell, depth + 1) for cell in value.__closure__ or ()]),
    )
    function.__kwdefaults__ = value.__kwdefaults__
    return function


def frozen_domain(domain: Domain) -> Domain:
    return domain._moved([t.clone() for t in domain._leaves()])


def _is_users(value: Any) -> bool:
    is_function = type(value) is types.FunctionType
    return is_function and str(value.__module__).partition(".")[0] not in _LIBRARIES


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _frozen_cell(cell: types.CellType, depth: int) -> types.CellType:
    with suppress(ValueError):  # a variable that has no value yet
        return types.CellType(frozen(cell.cell_contents, depth))
    return cell

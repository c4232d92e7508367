"""Tensors inside the tuples, lists and dicts that torch's functions take and give."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def with_each(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """With function(part) for each part of that kind. A container without one stays as it is."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: with_each(kind, function, part) for key, part in value.items()}
    if not isinstance(value, tuple | list):
        return value
    parts = [with_each(kind, function, part) for part in value]
    if all(new is old for new, old in zip(parts, value, strict=True)):
        return value
    return parts if isinstance(value, list) else tuple(parts)

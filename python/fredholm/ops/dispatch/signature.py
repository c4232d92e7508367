"""An op's arguments are a `NamedTuple`, whose annotations give its schema.

The tensors come first. A field may be another such tuple, as that of a backward op holds the
arguments of its forward op. torch sees the *leaves*: all fields in order, without the nesting.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from torch import Tensor

Size = Annotated[int, "which a compiler may leave open"]
Arguments = TypeVar("Arguments", bound=NamedTuple)

_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
    Size: "SymInt",
    Sequence[bool]: "bool[]",
    Sequence[int]: "int[]",
    Sequence[float]: "float[]",
    Sequence[Size]: "SymInt[]",
}


def declared(kind: type) -> Iterator[tuple[str, str]]:
    """The name of each leaf, and its type in torch's schemas."""
    for name, annotation in kind.__annotations__.items():
        if annotation in _TYPES:
            yield name, _TYPES[annotation]
        elif hasattr(annotation, "_fields"):
            yield from declared(annotation)
        else:
            raise TypeError(f"{name} is a {annotation!r}, but an op takes one of {list(_TYPES)}.")


def converters(kind: Any) -> tuple[Callable[[Any], Any], Callable[[Sequence[Any]], Any]]:
    """From such a tuple to its leaves, and back."""
    annotations = kind.__annotations__.values()
    nested = [(place, inner) for place, inner in enumerate(annotations) if inner not in _TYPES]
    if not nested:
        return lambda a: a, kind._make
    ((first, inner),) = nested
    (inner_leaves, inner_packed), end = converters(inner), first + len([*declared(inner)])
    return (
        lambda a: (*a[:first], *inner_leaves(a[first]), *a[first + 1 :]),
        lambda flat: kind(*flat[:first], inner_packed(flat[first:end]), *flat[end:]),
    )


def leaves(a: NamedTuple) -> Iterator[tuple[str, Any]]:
    """With their names."""
    for name, value in zip(a._fields, a, strict=True):
        yield from leaves(value) if hasattr(value, "_fields") else [(name, value)]


def with_leaves(a: Arguments, change: Callable[[str, Any], Any]) -> Arguments:
    return a._make(
        with_leaves(value, change) if hasattr(value, "_fields") else change(name, value)
        for name, value in zip(a._fields, a, strict=True)
    )

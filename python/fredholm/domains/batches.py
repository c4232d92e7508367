"""Samples on unequal meshes as one batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from .._common.arrays import copied
from .domain import Domain
from .padding import padded_stack
from .points import Points


def collate(samples: Sequence[Any]) -> Any:
    """A DataLoader's `collate_fn` for samples such as (u, mesh) or (u, mesh, target).

    A sample is a tuple, a list or a dict, which may be nested. Its `Points` are joined by
    `Points.stack`. A function, (channels, n), is padded with zeros at the absent points of its
    mesh. `Neighbors` are joined for those meshes, and edge values, (features, edges), are padded
    too. A `Grid` must be the same in all samples. The rest is left to torch's `default_collate`.

    >>> meshes = [fh.Points.from_samples(torch.rand(n, 2), bounds=(0, 1)) for n in (5, 8)]
    >>> u, mesh = fh.collate([(torch.ones(3, *one.shape), one) for one in meshes])
    >>> u.shape, mesh.points.shape
    (torch.Size([2, 3, 8]), torch.Size([2, 8, 2]))
    """
    if not isinstance(samples, Sequence):
        raise TypeError(f"samples is a {type(samples).__name__}, but it must be a list of samples.")
    if len(samples) == 0:
        raise ValueError("samples is empty. Give at least one.")
    return _joined(samples, "", _point_counts(samples, ""))


def _fields(column: Sequence[Any], path: str) -> dict[Any, list[Any]] | None:
    """The samples' entries under each key or index, or None if they are no containers."""

    def layout(item: Any) -> Any:
        if isinstance(item, Mapping):
            return set(item)
        if isinstance(item, tuple | list):
            return f"{len(item)} entries"
        return "a domain" if isinstance(item, Domain) else "a plain value"

    first = column[0]
    for index, item in enumerate(column):
        if layout(item) != layout(first):
            raise ValueError(
                f"samples[{index}]{path} holds {layout(item)} but samples[0]{path} holds "
                f"{layout(first)}. Give all samples the same fields."
            )
    if not isinstance(first, Mapping | tuple | list):
        return None
    keys = first if isinstance(first, Mapping) else range(len(first))
    return {key: [item[key] for item in column] for key in keys}


def _point_counts(column: Sequence[Any], path: str) -> list[list[int]]:
    """For each field that holds meshes or graphs, the number of points or edges in each sample."""
    if _are_graphs(column):
        return [[len(graph.indices) for graph in column]]
    if all(isinstance(item, Points) for item in column):
        return [[mesh.shape[0] for mesh in column]]
    fields = _fields(column, path) or {}
    return [c for key, own in fields.items() for c in _point_counts(own, f"{path}[{key!r}]")]


def _are_graphs(column: Sequence[Any]) -> bool:
    """`Neighbors`, which the ops define."""
    return all(hasattr(item, "_joined") for item in column)


def _joined(column: Sequence[Any], path: str, counts: list[list[int]]) -> Any:
    first = column[0]
    if (fields := _fields(column, path)) is not None:
        parts = {key: _joined(own, f"{path}[{key!r}]", counts) for key, own in fields.items()}
        if isinstance(first, Mapping):
            return parts
        if hasattr(first, "_fields"):
            return type(first)(*parts.values())
        return tuple(parts.values()) if isinstance(first, tuple) else list(parts.values())
    if all(isinstance(item, Points) for item in column):
        return Points.stack(column)
    if _are_graphs(column):
        return first._joined(column)
    if isinstance(first, Domain):
        for index, item in enumerate(column):
            if item != first:
                raise ValueError(
                    f"samples[{index}]{path} is {item} but samples[0]{path} is {first}. A batch "
                    "has one grid, so resample to it, or give every sample as fh.Points."
                )
        return first
    if all(isinstance(item, Tensor | np.ndarray) for item in column):
        return _functions([t if isinstance(t, Tensor) else copied(t) for t in column], path, counts)
    return default_collate(list(column))


def _functions(tensors: list[Tensor], path: str, counts: list[list[int]]) -> Tensor:
    shapes = [tuple(t.shape) for t in tensors]
    if len(set(shapes)) == 1:
        return torch.stack(tensors)
    if all(shapes) and len({s[:-1] for s in shapes}) == 1 and [s[-1] for s in shapes] in counts:
        return padded_stack(tensors, axis=-1)
    if not counts:
        raise ValueError(
            f"the samples' entries{path} have the shapes {shapes}, and there is no mesh to mark "
            "the padding as absent. Put each sample's fh.Points in it, as in (u, mesh)."
        )
    raise ValueError(
        f"the samples' entries{path} have the shapes {shapes}, but their meshes have "
        f"{' or '.join(map(str, counts))} points or edges. A function is (channels, n); is "
        "this one channels-last?"
    )

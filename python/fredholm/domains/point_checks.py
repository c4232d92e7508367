"""Checks of the arguments from which `Points` are built."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._common.arrays import copied
from .._common.checks import Bounds, BoundsLike, holds, holds_without_waiting

_WITHOUT_NORMALS = "Give them to all, or drop them with fh.Points(m.points, m.weights, m.bounds)"


def check_points(name: str, points: Tensor) -> None:
    if points.dim() not in (2, 3) or points.shape[-1] == 0:
        raise ValueError(
            f"{name} has shape {tuple(points.shape)}, but it must be (n, d) or (batch, n, d). "
            f"On a line, pass {name}[..., None]."
        )


def check_not_transposed(name: str, points: Tensor) -> None:
    count, dimension = points.shape[-2:]
    if dimension > max(count, 3) and count > 0:
        raise ValueError(
            f"{name} has shape {tuple(points.shape)}, which is {count} points in {dimension} "
            f"dimensions. It must be (n, d) or (batch, n, d), so pass {name}.mT."
        )


def check_box_has_every_axis(name: str, points: Tensor, bounds: BoundsLike | None) -> None:
    """Mesh files give plane meshes a third coordinate, which a box of two axes overlooks."""
    if points.shape[-1] != 3 or not isinstance(bounds, tuple | list) or len(bounds) != 2:
        return
    if isinstance(bounds[0], tuple | list) and holds(points[..., 2] == 0):
        raise ValueError(
            f"bounds is {bounds!r}, with two axes, but {name} has a third coordinate that is 0 "
            f"everywhere. Pass {name}[..., :2]."
        )


def checked_weights(points: Tensor, weights: Tensor, bounds: Bounds | None) -> Tensor:
    """Raises on bad values. Where they cannot be read, it gives the bad points NaN weights."""
    usable = (weights >= 0) & weights.isfinite()
    placed = points.isfinite().all(-1)
    for axis, (low, high) in enumerate(bounds or ()):
        slack = 4 * max(torch.finfo(points.dtype).eps, 1.2e-7) * max(abs(low), abs(high))
        placed = placed & (points[..., axis] >= low - slack) & (points[..., axis] <= high + slack)
    placed = placed | (weights == 0)
    verdict = holds(usable & placed)
    if verdict is None:
        return torch.where(usable & placed, weights, torch.nan)
    if verdict:
        return weights
    if not usable.all():
        raise ValueError(
            f"weights contains {weights[~usable][0].item()}, but weights must be finite and at "
            "least 0. Use 0 for an absent point."
        )
    stray = points.expand(*placed.shape, -1)[~placed][0].tolist()
    raise ValueError(
        f"points contains {stray}, which is not finite or lies outside bounds={bounds}. Widen the "
        "bounds, or give that point the weight 0. In a periodic box, wrap the points into it, as "
        "low + (x - low) % (high - low)."
    )


def checked_normals(normals: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """Raises on bad values. Where they cannot be read, it makes the bad normals NaN."""
    if normals.shape != points.shape or normals.device != points.device:
        raise ValueError(
            f"normals has shape {tuple(normals.shape)} on {normals.device} but points has "
            f"{tuple(points.shape)} on {points.device}. Give one vector per point, on its device."
        )
    normals = normals.to(points.dtype)
    lengths = torch.linalg.vector_norm(normals.detach(), dim=-1)
    is_unit = (lengths - 1).abs() < 1e-2  # files and half precision keep only a few digits
    usable = is_unit | (weights == 0)
    verdict = holds(usable)
    if verdict is None:
        return torch.where(is_unit[..., None] | (lengths[..., None] == 0), normals, torch.nan)
    if not verdict:
        raise ValueError(
            f"normals contains a vector of length {lengths.expand_as(usable)[~usable][0].item()}, "
            "but each must have length 1. Use torch.nn.functional.normalize(normals, dim=-1)."
        )
    return normals


def checked_subset(indices: Any, points: Tensor, meshes: int) -> Tensor:
    """As (count,) or (batch, count) positions among the points, on their device."""
    count = points.shape[-2]
    every = torch.arange(count, device=points.device)
    if isinstance(indices, slice):
        return every[indices]
    given = copied(indices) if isinstance(indices, np.ndarray) else torch.as_tensor(indices)
    given = given.to(points.device)
    if given.dtype == torch.bool and given.shape == (count,):
        return every[given]
    is_whole = not (given.is_floating_point() or given.is_complex() or given.dtype == torch.bool)
    suits = given.dim() == 1 or (given.dim() == 2 and meshes in (1, len(given)))
    if not suits or not (is_whole or given.numel() == 0):
        raise IndexError(
            f"indices is {given.dtype} of shape {tuple(given.shape)}, but points has shape "
            f"{tuple(points.shape)}. Give integers as (count,) or (batch, count), a slice, or a "
            "mask with one entry for each point."
        )
    given = given.long()
    if holds_without_waiting((given >= -count) & (given < count)) is False:
        raise IndexError(
            f"indices runs from {int(given.min())} to {int(given.max())}, but there are {count} "
            "points. Indices count from 0."
        )
    return every[given]


def check_stackable(domains: Sequence[Any], kind: type[Any]) -> None:
    if not isinstance(domains, Sequence):
        raise TypeError(f"domains is a {type(domains).__name__}, but it must be a list of Points.")
    if len(domains) == 0:
        raise ValueError("domains is empty. Give at least one mesh.")
    first = domains[0]
    for index, domain in enumerate(domains):
        if not isinstance(domain, kind):
            raise TypeError(
                f"domains[{index}] is a {type(domain).__name__}, but it must be fh.Points. For a "
                "grid, use fh.Points(grid.points, grid.weights, grid.bounds)."
            )
        if domain._meshes() != 1:
            raise ValueError(
                f"domains[{index}] is a batch of {domain._meshes()} meshes, but each entry must be "
                "one. Give its meshes one by one."
            )
        for name, own, wanted, remedy in (
            ("dimension", domain._dimension, first._dimension, "All must lie in one space"),
            ("device", domain.points.device, first.points.device, "Move them with .to()"),
            ("bounds", domain.bounds, first.bounds, "Build all with one box that holds them all"),
            ("normals", _has_normals(domain), _has_normals(first), _WITHOUT_NORMALS),
        ):
            if own != wanted:
                raise ValueError(
                    f"domains[{index}] has {name}={own} but domains[0] has {name}={wanted}. "
                    f"{remedy}."
                )


def _has_normals(domain: Any) -> str:
    return "None" if domain.normals is None else "a tensor"

"""A k-d tree without pointers: an order of the points, and the boxes of its aligned runs.

Each run is cut at its middle point, not at the middle of its box. So the tree is balanced and its
boxes do not overlap, however the points cluster. Nothing here waits for the device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..dispatch import backend


class BoxTree(NamedTuple):
    """The struct of csrc/integral/box_tree.h."""

    boxes: Tensor | None = None
    leaves: int = 0
    top: int = 0


def levels_above(leaves: int) -> int:
    """How many levels it takes to join that many leaves in one node."""
    return (leaves - 1).bit_length()


def box_tree(low: Tensor, high: Tensor, top: int) -> BoxTree:
    """From the corners of the leaves, as (meshes, leaves, axes)."""
    # With the upper corner negated, one minimum joins two boxes.
    levels = [pad(torch.cat([low, -high], 2), (0, 0, 0, -low.shape[1] % 2**top), value=math.inf)]
    for _ in range(top):
        levels.append(torch.minimum(levels[-1][:, ::2], levels[-1][:, 1::2]))
    boxes = torch.cat(levels, 1).contiguous().unflatten(2, (2, -1))
    boxes[:, :, 1].neg_()
    return BoxTree(boxes, levels[0].shape[1], top)


def kd_order(points: Tensor, leaf: int) -> Tensor:
    """(meshes, n), for (meshes, n, d) that is not empty and has infinity at the absent points.

    A plane across its longest axis parts the halves of every aligned run of 2, 4, 8, ... leaves.
    Absent points fill the last leaves.
    """
    if backend.name_for(points) == "cuda":
        return kd_order_by_sorting(points, leaf)
    meshes, count, dimension = points.shape
    order = points.new_empty(meshes, count, dtype=torch.int64)
    backend.call("kd_order", points, points.contiguous(), order, meshes, count, leaf, dimension)
    return order


def kd_order_by_sorting(points: Tensor, leaf: int) -> Tensor:
    """The twin, and the way on a card: one sort for each level handles all of its runs."""
    meshes, count, dimension = points.shape
    top = levels_above(-(-count // leaf))
    # The sorts are stable, so the padding stays behind the absent points.
    points = pad(points, (0, 0, 0, (leaf << top) - count), value=math.inf)
    order = torch.arange(leaf << top, device=points.device).expand(meshes, -1)
    for length in (leaf << level for level in range(top, 0, -1)):
        order = order[:, : count + -count % length]
        runs = points.gather(1, order[..., None].expand(-1, -1, dimension))
        runs = runs.view(-1, length, dimension)
        extents = runs.nan_to_num(posinf=-math.inf).amax(1) - runs.amin(1)
        axes = extents.argmax(1).view(-1, 1, 1).expand(-1, length, 1)
        moves = runs.gather(2, axes)[..., 0].argsort(dim=1, stable=True)
        order = order.reshape(-1, length).gather(1, moves).view(meshes, -1)
    return order[:, :count]


def are_one(x: Tensor, y: Tensor) -> bool:
    """Whether both show the same memory in the same way, so that one set-up serves both."""
    return (x.data_ptr(), x.shape, x.stride()) == (y.data_ptr(), y.shape, y.stride())

"""The cells of a mesh, and their form as one tensor.

In that form they are a leaf of their `Points`, which every transform of torch can carry. It holds
floats, since `torch.func.grad` takes no integers: a mark, whether the cells came as a bare array,
their dimension and the number of blocks; each block's corners, nodes and cells; and all indices.
Zeros pad it, and stand for a mesh without cells.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.saved import whole_numbers
from .elements import ELEMENTS

_MARK = 65537  # which shows if a map over the leaves has scaled or rounded them
_DIGIT_BITS = 5
_KINDS = {(e.dimension, e.corners, e.nodes): kind for kind, e in ELEMENTS.items()}


class Block(NamedTuple):
    """Cells of one type. It is a name in `ELEMENTS`, or "simplex" beyond three dimensions."""

    kind: str
    dimension: int
    indices: Tensor  # (count, nodes per cell), on the device of the vertices

    @property
    def corners(self) -> int:
        return self.dimension + 1 if self.kind == "simplex" else ELEMENTS[self.kind].corners


def packed(blocks: list[Block], *, is_bare: bool) -> Tensor:
    like = blocks[0].indices
    sizes = [size for b in blocks for size in (b.corners, b.indices.shape[1], b.indices.shape[0])]
    head = [_MARK, int(is_bare), blocks[0].dimension, len(blocks), *sizes]
    parts = [like.new_full((1,), number) for number in head]
    return moved_cells(torch.cat([*parts, *[b.indices.flatten() for b in blocks]]), like.device)


def moved_cells(cells: Tensor, device: torch.device) -> Tensor:
    return cells.to("cpu" if device.type == "mps" else device).double()


def unpacked(cells: Tensor | None) -> list[Block]:
    """Of one mesh. The list is empty if it has no cells."""
    if cells is None or (head := cells[:4].tolist())[0] == 0:
        return []
    if head[0] != _MARK:
        raise ValueError(
            f"the cells of these Points begin with {head[0]}, not {_MARK}, so a map over their "
            "pytree has changed them. Use Points.to, or build the mesh again with from_mesh."
        )
    dimension, start, blocks = int(head[2]), 4 + 3 * int(head[3]), []
    for corners, nodes, count in cells[4:start].long().view(-1, 3).tolist():
        indices = cells[start : start + count * nodes].detach().long().view(count, nodes)
        blocks.append(Block(_KINDS.get((dimension, corners, nodes), "simplex"), dimension, indices))
        start += count * nodes
    return blocks


def as_given(cells: Tensor) -> Tensor | dict[str, Tensor] | None:
    """`Points.cells` for one mesh."""
    if not (blocks := unpacked(cells)):
        return None
    return blocks[0].indices if cells[1] else {block.kind: block.indices for block in blocks}


def as_digits(cells: Tensor) -> Tensor:
    """For a checkpoint, where small whole floats survive an average and half precision."""
    numbers = cells.detach().long().cpu()
    shifts = range(0, int(numbers.max()).bit_length(), _DIGIT_BITS)
    return torch.stack([numbers >> shift & (1 << _DIGIT_BITS) - 1 for shift in shifts]).float()


def from_digits(name: str, digits: Tensor) -> Tensor:
    rows = whole_numbers(name, digits, slack=0.4)
    return torch.stack([row << _DIGIT_BITS * k for k, row in enumerate(rows)]).sum(0).double()

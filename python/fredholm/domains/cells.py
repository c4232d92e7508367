"""Which vertices of a mesh share a cell."""

from typing import NamedTuple

import numpy as np


class Cells(NamedTuple):
    """The cells of a mesh's highest dimension.

    Attributes:
        dimension: their own, such as 2 for a surface in space.
        blocks: for each type of cell, (count, nodes per cell) int64 indices on the host.
    """

    dimension: int
    blocks: tuple[np.ndarray, ...]

"""Tensor-product grids."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .checks import Bounds, BoundsLike, check_bounds, check_counts, working_dtype
from .constants import cached_constants
from .domain import ORDINARY_VOLUME, Domain, box_from_key, box_key
from .rounding import Rounding, grid_rounding
from .rules import check_nodes, check_rule, nodes_and_weights

_MAX_NODES = 1 << 32
_CPU = torch.device("cpu")


class Grid(Domain):
    """The product of one quadrature rule per axis.

    Args:
        shape: the number of nodes on each axis; an integer means one axis.
        rule: left (the periodic grid), midpoint, trapezoid, corrected_trapezoid, simpson, boole,
            gauss or clenshaw_curtis.
        bounds: one (low, high) pair, or one per axis.

    `points` and `weights` are float64 on the CPU. Ops use cached copies that follow the function.

    >>> fh.Grid(3, rule="trapezoid", bounds=(0, 2)).weights
    tensor([0.5000, 1.0000, 0.5000], dtype=torch.float64)
    """

    bounds: Bounds

    def __init__(
        self, shape: int | Sequence[int], *, rule: str, bounds: BoundsLike = (0.0, 1.0)
    ) -> None:
        self.shape = check_counts("shape", shape)
        check_rule(rule)
        for nodes in self.shape:
            check_nodes(rule, nodes)
        if math.prod(self.shape) > _MAX_NODES:
            raise ValueError(f"shape is {self.shape}, but a grid has at most 2**32 nodes.")
        self.rule = rule
        self.bounds = check_bounds(bounds, len(self.shape))
        self._dimension = len(self.shape)
        self._box = box_key(self.bounds)

    @property
    def points(self) -> Tensor:  # type: ignore[override]
        return self._table("points", torch.float64, _CPU).clone()

    @property
    def weights(self) -> Tensor:  # type: ignore[override]
        return self._table("weights", torch.float64, _CPU).clone()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self._description() == other._description()

    def __hash__(self) -> int:
        return hash(self._description())

    def __repr__(self) -> str:
        return f"Grid({self.shape}, rule={self.rule!r}, bounds={self.bounds})"

    def _description(self) -> tuple[tuple[int, ...], str, str]:
        return self.shape, self.rule, self._box

    def _table(self, kind: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        lookup = _traced_table if torch.compiler.is_compiling() else _cached_table
        return lookup(kind, self.shape, self.rule, self._box, dtype, device)

    def _coordinates(self, like: Tensor) -> Tensor:
        return self._table("points", working_dtype(like.dtype), like.device)[None]

    def _rounding(self) -> Rounding:
        return grid_rounding(self.shape, self.bounds)

    def _measure(self, like: Tensor) -> Tensor:
        return self._table("weights", working_dtype(like.dtype), like.device).view(
            1, 1, *self.shape
        )

    def _scaled_measure(self, like: Tensor, p: float = 1) -> tuple[Tensor, Tensor | None]:
        sides = [high - low for low, high in self.bounds]
        if 1 / ORDINARY_VOLUME < math.prod(sides) < ORDINARY_VOLUME:
            return self._measure(like), None
        root = math.prod([side ** (1 / p) for side in sides])
        weights = unit_grid(self.shape, self.rule)._measure(like)
        return weights, like.new_full((1, 1), root, dtype=torch.float64)

    def _axis(self, axis: int, device: torch.device, kind: str = "points") -> Tensor:
        """One axis's nodes or weights on [0, 1], in float64."""
        return (
            unit_grid(self.shape[axis : axis + 1], self.rule)
            ._table(kind, torch.float64, device)
            .flatten()
        )


def unit_grid(shape: Sequence[int], rule: str) -> Grid:
    """A grid on the unit box, without checks: layers build one on every call."""
    grid = Grid.__new__(Grid)
    # A `jit.trace` holds the tables as constants, so it must refuse inputs of another shape.
    grid.shape = tuple(map(int, shape) if torch.jit.is_tracing() else shape)
    grid.rule = rule
    grid.bounds = ((0.0, 1.0),) * len(shape)
    grid._dimension = len(shape)
    grid._box = " ".join(["0.0,1.0"] * len(shape))
    return grid


@cached_constants
def _cached_table(
    kind: str, shape: Sequence[int], rule: str, box: str, dtype: torch.dtype, device: torch.device
) -> Tensor:
    axes = [
        (*nodes_and_weights(rule, n), *pair)
        for n, pair in zip(shape, box_from_key(box), strict=True)
    ]
    if kind == "points":
        nodes = [low * (1 - x) + high * x for x, _, low, high in axes]
        table = np.stack(np.meshgrid(*nodes, indexing="ij"), -1).reshape(-1, len(shape))
    else:
        weights = [w * (high - low) for _, w, low, high in axes]
        table = functools.reduce(np.multiply.outer, weights).ravel()
    return torch.from_numpy(table).to(device, dtype)


# An op, so that a compiled graph holds no table and serves every shape.
@torch.library.custom_op("fredholm::grid_table", mutates_args=())
def _traced_table(
    kind: str, shape: Sequence[int], rule: str, box: str, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return _cached_table(kind, tuple(shape), rule, box, dtype, device).clone()


@_traced_table.register_fake
def _(
    kind: str, shape: Sequence[int], rule: str, box: str, dtype: torch.dtype, device: torch.device
) -> Tensor:
    columns = (len(shape),) if kind == "points" else ()
    return torch.empty(math.prod(shape), *columns, dtype=dtype, device=device)


pytree.register_pytree_node(
    Grid,
    lambda grid: ([], [list(grid.shape), grid.rule, grid._box]),
    lambda _, context: Grid(context[0], rule=context[1], bounds=box_from_key(context[2])),
    flatten_with_keys_fn=lambda grid: ([], [list(grid.shape), grid.rule, grid._box]),
    serialized_type_name="fredholm.Grid",
)

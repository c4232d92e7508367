"""Tensor-product grids."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._common.checks import Bounds, BoundsLike, check_bounds, check_counts
from .axes.rules import check_nodes, check_rule, nodes_and_weights
from .axes.stencils import Axis
from .domain import ORDINARY_VOLUME, Domain, box_from_key, box_key
from .fixed import FixedDomain
from .rounding import Rounding, grid_rounding

_MAX_NODES = 1 << 32


class Grid(FixedDomain):
    """The product of one quadrature rule per axis.

    Args:
        shape: the number of nodes on each axis; an integer means one axis.
        rule: left (the periodic grid), midpoint, trapezoid, corrected_trapezoid, simpson, boole,
            gauss or clenshaw_curtis; or one of those for each axis.
        bounds: one (low, high) pair, or one per axis.

    Ops use cached copies of its points and weights, on the device of the function.

    >>> fh.Grid(3, rule="trapezoid", bounds=(0, 2)).weights
    tensor([0.5000, 1.0000, 0.5000], dtype=torch.float64)
    >>> channel = fh.Grid((64, 33), rule=("left", "gauss"))  # periodic on its first axis
    """

    _name = "grid"
    _is_fitted = False
    bounds: Bounds

    def __init__(
        self,
        shape: int | Sequence[int],
        *,
        rule: str | Sequence[str],
        bounds: BoundsLike = (0.0, 1.0),
    ) -> None:
        self.shape = check_counts("shape", shape)
        rules: Any = rule if isinstance(rule, tuple | list) else [rule] * len(self.shape)
        if len(rules) != len(self.shape):
            raise ValueError(
                f"rule is {rule!r}, but shape is {self.shape}. Give one rule, or one for each axis."
            )
        for own, nodes in zip(rules, self.shape, strict=True):
            check_rule(own)
            check_nodes(own, nodes)
        if math.prod(self.shape) > _MAX_NODES:
            raise ValueError(f"shape is {self.shape}, but a grid has at most 2**32 nodes.")
        self.rule = _shortened(rules)
        self.bounds = check_bounds(bounds, len(self.shape))
        self._dimension = len(self.shape)
        self._freeze()

    def __repr__(self) -> str:
        return f"Grid({self.shape}, rule={self.rule!r}, bounds={self.bounds})"

    @property
    def _rules(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.rule,) * len(self.shape) if isinstance(self.rule, str) else self.rule

    @property
    def _options(self) -> str:  # type: ignore[override]
        return f"{','.join(self._rules)}|{self._box}"

    @classmethod
    def _described(cls, shape: tuple[int, ...], options: str) -> "Grid":
        rules, box = options.split("|")
        return cls(shape, rule=rules.split(","), bounds=box_from_key(box))

    def _tabulated(self, kind: str) -> np.ndarray:
        axes = [
            (*nodes_and_weights(rule, count), *pair)
            for rule, count, pair in zip(self._rules, self.shape, self.bounds, strict=True)
        ]
        if kind == "points":
            nodes = [low * (1 - x) + high * x for x, _, low, high in axes]
            return np.stack(np.meshgrid(*nodes, indexing="ij"), -1).reshape(-1, len(axes))
        weights = [w * (high - low) for _, w, low, high in axes]
        return functools.reduce(np.multiply.outer, weights).ravel()

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"shape": self.shape, "rule": self.rule, "bounds": self.bounds}, {}

    def _rounding(self) -> Rounding:
        return grid_rounding(self.shape, self.bounds)

    def _scaled_measure(self, like: Tensor, p: float = 1) -> tuple[Tensor, Tensor | None]:
        sides = [high - low for low, high in self.bounds]
        if 1 / ORDINARY_VOLUME < math.prod(sides) < ORDINARY_VOLUME:
            return self._measure(like), None
        root = math.prod([side ** (1 / p) for side in sides])
        weights = unit_grid(self.shape, self.rule)._measure(like)
        return weights, like.new_full((1, 1), root, dtype=torch.float64)

    def _in_box(self, bounds: Bounds) -> "Grid":
        return unit_grid(self.shape, self.rule, bounds)


def unit_grid(
    shape: Sequence[int], rule: str | Sequence[str], bounds: Bounds | None = None
) -> Grid:
    """A grid, by default on the unit box, without checks: layers build one on every call."""
    grid = Grid.__new__(Grid)
    # A `jit.trace` holds the tables as constants, so it must refuse inputs of another shape.
    grid.shape = tuple(map(int, shape) if torch.jit.is_tracing() else shape)
    grid.rule = rule if isinstance(rule, str) else _shortened(rule)
    grid.bounds = bounds or ((0.0, 1.0),) * len(shape)
    grid._dimension = len(shape)
    grid._box = box_key(bounds) if bounds else " ".join(["0.0,1.0"] * len(shape))
    return grid


def _shortened(rules: Sequence[str]) -> str | tuple[str, ...]:
    return rules[0] if all(rule == rules[0] for rule in rules) else tuple(rules)


def axes_of(grid: Domain) -> list[Axis]:
    assert grid.bounds is not None
    return [
        Axis(rule, count, low, high, unit_grid((count,), rule))
        for rule, count, (low, high) in zip(grid._rules, grid.shape, grid.bounds, strict=True)
    ]

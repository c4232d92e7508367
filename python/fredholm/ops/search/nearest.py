"""The search for each query's nearest sources, and its twin in plain torch.

As in the radius search, a graph covers all meshes, and a search waits for the device once. Equal
distances go to the earlier source, and every path adds the same squares in the same order, so all
paths give the same graph.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.checks import WAITING
from ..._common.tiles import tiles
from ..dispatch import backend, faults, paths, trial
from ..dispatch.precision import without_autocast
from . import screening
from .cell_list import surely_near
from .kd_tree import BoxTree, are_one, box_tree, kd_order, levels_above
from .radius import MAX_EDGES, check_finite, check_shapes, reach_of, unknown_graph

LEAF = 16  # Nearest::kLeaf


class Cloud(NamedTuple):
    points: Tensor  # (meshes, n, d)
    present: Tensor  # (meshes, n)


@torch.library.custom_op("fredholm::nearest", mutates_args=(), tags=WAITING)
def nearest(
    x: Tensor, y: Tensor, x_present: Tensor, y_present: Tensor, count: int, radius: float | None
) -> tuple[Tensor, Tensor]:
    """Offsets and indices of the `count` nearest present y of each present x, nearest first."""
    check_shapes(x, y, x_present, y_present)
    finite = [t.isfinite().all() for t in (x, y)]
    if x.numel() == 0 or y.numel() == 0:
        check_finite(*torch.stack(finite).tolist())
        offsets = x.new_zeros(x.shape[0] * x.shape[1] + 1, dtype=torch.int64)
        return offsets, offsets.new_empty(0)
    is_native = trial.verified("nearest", x, lambda: _agrees_with_twin(x.device))
    paths.record("nearest", "native" if is_native else "reference")
    finder_type: type[Tree | Screen | AllDistances] = Tree if is_native else AllDistances
    most = min(count, y.shape[1])
    scale = _scale_of(x, y)
    sources = Cloud(y.to(scale.dtype) * scale, y_present)
    is_shared = are_one(x, y) and are_one(x_present, y_present)
    queries = sources if is_shared else Cloud(x.to(scale.dtype) * scale, x_present)
    if is_native and x.is_cpu and Screen.pays(queries, sources, most):
        finder_type = Screen
    finder, least = finder_type(queries, sources, most), x.new_zeros((), dtype=torch.int64)
    if radius is None:
        counts = (x_present * y_present.sum(1, keepdim=True).clamp(max=most)).flatten()
    else:
        reach = reach_of(x.to(scale.dtype), y.to(scale.dtype), radius)
        if len(x) * x.shape[1] * most > MAX_EDGES:
            least = surely_near(x, y, x_present, y_present, reach, most)
        squared = (reach * scale).square().nan_to_num(0)
        # No source lies within a negative square, so a search that will be refused takes no time.
        counts = finder.counts(squared.where(finite[0] & finite[1] & (least <= MAX_EDGES), -1))
    offsets = pad(counts.cumsum(0), (1, 0))
    x_finite, y_finite, edges = torch.stack([*finite, offsets[-1].maximum(least)]).tolist()
    check_finite(x_finite, y_finite)
    if edges > MAX_EDGES:
        raise ValueError(
            f"count is {count}, which joins {edges:.2g} pairs or more; the limit is 2**32. Use a "
            "smaller count, or no neighbours: a sum over all pairs stores nothing for them."
        )
    indices = offsets.new_empty(edges)
    if edges > 0:
        finder.fill(offsets, indices)
    return offsets, indices


@nearest.register_fake
def _(
    x: Tensor, y: Tensor, x_present: Tensor, y_present: Tensor, count: int, radius: float | None
) -> tuple[Tensor, Tensor]:
    return unknown_graph(x)


def _scale_of(x: Tensor, y: Tensor) -> Tensor:
    """The power of two that takes the largest coordinate to about 2**490, in float64 if the device
    has that. Squares then cannot overflow, and the smallest ones have the most room.
    """
    if x.is_mps:
        return x.new_ones(())
    largest = torch.maximum(x.abs().amax(), y.abs().amax()).double()
    bias, fraction_bits = 1023, 52  # of float64, whose exponent is read and written directly
    exponent = (largest.view(torch.int64) >> fraction_bits) - bias
    return (((490 - exponent).clamp(-bias, bias) + bias) << fraction_bits).view(torch.float64)


class Tree:
    """A k-d tree of the sources, in float64. It is built at first use, and never waits."""

    def __init__(self, queries: Cloud, sources: Cloud, most: int) -> None:
        self._queries, self._sources, self._most = queries, sources, most

    def counts(self, radius_squared: Tensor) -> Tensor:
        """How many sources each query has within the radius, up to `most`."""
        counts = radius_squared.new_empty(self._queries.present.numel(), dtype=torch.int64)
        self._run(counts, radius_squared=radius_squared)
        return counts

    def fill(self, offsets: Tensor, indices: Tensor) -> None:
        self._run(offsets, indices=indices)

    def _run(
        self,
        offsets: Tensor,
        *,
        indices: Tensor | None = None,
        radius_squared: Tensor | None = None,
    ) -> None:
        meshes, queries, dimension = self._queries.points.shape
        edges = 0 if indices is None else len(indices)
        sizes = (meshes, queries, self._sources.points.shape[1], dimension, self._most, edges)
        with faults.Blaming("nearest", offsets.device):
            arrays = (*self._arrays, offsets, indices, radius_squared)
            backend.call("nearest", self._sources.points, *arrays, *sizes)

    @cached_property
    def _arrays(self) -> tuple[Tensor, Tensor, BoxTree]:
        y = _in_leaves(self._sources)
        x = y if self._queries is self._sources else _in_leaves(self._queries)
        return x, y, tree_of(y)


def tree_of(rows: Tensor) -> BoxTree:
    """Of points as `_in_leaves` gives them."""
    leaves = rows.unflatten(1, (-1, LEAF))
    low, high = leaves.amin(2), leaves.nan_to_num(posinf=-math.inf).amax(2)
    return box_tree(low, high, levels_above(leaves.shape[1]))


def _in_leaves(cloud: Cloud) -> Tensor:
    """The points as csrc/integral/nearest_args.h describes them."""
    points = cloud.points.nan_to_num(0).where(cloud.present[..., None], math.inf)
    order = kd_order(points, LEAF)[..., None]
    rows = torch.cat([points.gather(1, order.expand_as(points)), order.double()], 2)
    return pad(rows, (0, 0, 0, -rows.shape[1] % LEAF), value=math.inf).contiguous()


class Screen:
    """`Tree` for many dimensions on the CPU. It leaves to a tree what `screened` cannot prove."""

    def __init__(self, queries: Cloud, sources: Cloud, most: int) -> None:
        shape = (*queries.present.shape, most)
        self._indices = queries.present.new_zeros(shape, dtype=torch.int64)
        self._squares = queries.points.new_full(shape, math.inf)
        for mesh in range(shape[0]):
            rows, columns = (own.present[mesh].nonzero()[:, 0] for own in (queries, sources))
            if (count := min(most, len(columns))) > 0 and len(rows) > 0:
                x, y = queries.points[mesh, rows], sources.points[mesh, columns]
                indices, self._squares[mesh, rows, :count] = self._ranked(x, y, count)
                self._indices[mesh, rows, :count] = (
                    columns[indices] + mesh * sources.points.shape[1]
                )

    @staticmethod
    def pays(queries: Cloud, sources: Cloud, most: int) -> bool:
        if (
            queries.points.shape[2] < screening.FEWEST_AXES
            or queries.present.numel() * most > 1 << 28
        ):
            return False
        x, y = (own.points[0, own.present[0]] for own in (queries, sources))
        is_finite = all(own.points.sum().isfinite() for own in (queries, sources))
        return is_finite and screening.pays(x, y, most)

    @staticmethod
    def _ranked(x: Tensor, y: Tensor, count: int) -> tuple[Tensor, Tensor]:
        with without_autocast(x.device):
            indices, squares, rows = screening.screened(x, y, count)
        if len(rows) > 0:
            clouds = (Cloud(t[None], torch.ones_like(t[None, :, 0]).bool()) for t in (x[rows], y))
            found = indices.new_empty(len(rows), count)
            Tree(next(clouds), next(clouds), count).fill(
                count * torch.arange(len(rows) + 1, device=x.device), found.view(-1)
            )
            indices[rows], squares[rows] = found, screening.squares_to(x[rows], y, found)
        return indices, squares

    def counts(self, radius_squared: Tensor) -> Tensor:
        return ((self._squares <= radius_squared) & self._squares.isfinite()).sum(2).flatten()

    def fill(self, offsets: Tensor, indices: Tensor) -> None:
        ranks = torch.arange(self._indices.shape[2], device=offsets.device)
        indices.copy_(self._indices.flatten(0, 1)[ranks < offsets.diff()[:, None]])


class AllDistances:
    """The twin of `Tree`."""

    def __init__(self, queries: Cloud, sources: Cloud, most: int) -> None:
        self._queries, self._sources, self._most = queries, sources, most

    def counts(self, radius_squared: Tensor) -> Tensor:
        counts = [(squares <= radius_squared).sum(1) for _, squares in self._tiles()]
        return torch.cat(counts).clamp(max=self._most)

    def fill(self, offsets: Tensor, indices: Tensor) -> None:
        ranked = offsets.new_empty(len(offsets) - 1, self._most)
        first = 0
        for mesh, squares in self._tiles():
            order = squares.argsort(dim=1, stable=True)[:, : self._most]
            ranked[first : first + len(order)] = order + mesh * squares.shape[1]
            first += len(order)
        is_kept = torch.arange(self._most, device=offsets.device) < offsets.diff()[:, None]
        indices.copy_(ranked[is_kept])

    def _tiles(self) -> Iterator[tuple[int, Tensor]]:
        """Squared distances, which are infinite where either point is absent."""
        (x, x_present), (y, y_present) = self._queries, self._sources
        for mesh, piece in itertools.product(range(len(x)), tiles(x.shape[1], y.shape[1])):
            squares = x.new_zeros(())
            for own, other in zip(x[mesh, piece].T, y[mesh].T, strict=True):
                squares = squares + (own[:, None] - other).square()
            yield mesh, squares.where(x_present[mesh, piece, None] & y_present[mesh], math.inf)


def _agrees_with_twin(device: torch.device) -> bool:
    """Whether both find the same lists there, with each form of the kernel and of its heap."""
    draws = torch.Generator("cpu").manual_seed(0)
    for dimension, most in ((2, 5), (3, 60), (4, 5)):
        x, y = (
            torch.randint(12, (2, count, dimension), generator=draws, device="cpu").to(device)
            for count in (70, 150)
        )
        queries, sources = (Cloud(t.double(), t[..., 0] != 5) for t in (x, y))
        squared = queries.points.new_full((1,), 30.5)
        ours, twin = Tree(queries, sources, most), AllDistances(queries, sources, most)
        counts = twin.counts(squared)
        if not torch.equal(ours.counts(squared), counts):
            return False
        offsets = pad(counts.cumsum(0), (1, 0))
        found, expected = offsets.new_empty(2, int(offsets[-1]))
        ours.fill(offsets, found)
        twin.fill(offsets, expected)
        if not torch.equal(found, expected):
            return False
    return True

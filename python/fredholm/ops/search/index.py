"""Searches that are set up once and asked many times: in points, along cells and inside cells.

Coordinates are float64 of an ordinary size, and all tensors lie on a device that `home` has given.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...domains.meshes.cells import Block
from ...domains.meshes.elements import ELEMENTS
from ...domains.meshes.reference import outline
from ..dispatch import backend, faults, trial
from .kd_tree import box_tree, kd_order, levels_above
from .nearest import LEAF, tree_of

RIVALRY = 0.25
_CELLS_IN_LEAF = 4  # Locate::kLeaf
_BULGE = 2.0  # bounds a curved cell's distance from the straight one, in that of its nodes


def home(device: torch.device) -> torch.device:
    """That device if the searches are right on it, or else the CPU."""
    if device.type == "cuda":
        like = torch.empty(0, dtype=torch.float64, device=device)
        if "nearest" not in faults.DISABLED and trial.verified(
            "index", like, lambda: _agrees_with_cpu(device)
        ):
            return device
    return torch.device("cpu")


def nearby_together(points: Tensor) -> Tensor:
    """The order of (..., n, d) points that `Index` needs, and that makes queries faster."""
    if points.numel() == 0:
        return points.new_empty(points.shape[:-1], dtype=torch.int64)
    meshes = points.reshape(-1, *points.shape[-2:])
    return (
        kd_order(meshes if meshes.is_cuda else meshes.cpu(), LEAF)
        .to(points.device)
        .view(points.shape[:-1])
    )


class Index:
    """Of (n, d) points that are in the order of `nearby_together`."""

    def __init__(self, points: Tensor) -> None:
        self._count, self._rows = len(points), _numbered(points)
        self._tree = tree_of(self._rows)

    def nearest(self, places: Tensor, count: int) -> Tensor:
        """(places, count), nearest first, or fewer if there are fewer points."""
        rows, count = len(places), min(count, self._count)
        found = places.new_empty(rows, count, dtype=torch.int64)
        if rows > 0:
            offsets = torch.arange(0, (rows + 1) * count, count, device=places.device)
            arrays = (_numbered(places), self._rows, self._tree, offsets, found, None)
            sizes = (1, rows, self._count, places.shape[1], count, rows * count)
            _call("nearest", self._rows, *arrays, *sizes)
        return found


class Graph(NamedTuple):
    """Nodes that cells join, as `Walk` in csrc/mesh/args.h describes them."""

    offsets: Tensor
    incident: Tensor
    cells: Tensor

    @staticmethod
    def of_cells(cells: Tensor, nodes: int) -> "Graph":
        owners, order = cells.flatten().sort()
        offsets = pad(owners.bincount(minlength=nodes).cumsum(0), (1, 0))
        return Graph(offsets, order // cells.shape[1], cells.contiguous())

    @staticmethod
    def of_steps(table: Tensor) -> "Graph":
        """Row i holds the nodes that are one step from node i."""
        numbers = torch.arange(len(table) + 1, device=table.device)
        return Graph(numbers, numbers, table)

    def in_steps(self, starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The start and the nodes in the fewest steps from it, padded with it, and those steps."""
        return self._walk(None, starts, None, count)

    def nearest(self, points: Tensor, starts: Tensor, places: Tensor, count: int) -> Tensor:
        """Those nodes nearest to the places that near nodes join to the starts, padded likewise."""
        return self._walk(points.contiguous(), starts, places.contiguous(), count)[0]

    def _walk(
        self, points: Tensor | None, starts: Tensor, places: Tensor | None, count: int
    ) -> tuple[Tensor, Tensor]:
        found = starts.new_empty(len(starts), count)
        keys = torch.empty_like(found, dtype=torch.float64)
        if len(starts) > 0:
            sizes = (
                len(starts),
                count,
                self.cells.shape[1],
                0 if points is None else len(points.T),
            )
            _call("walk", keys, (*self, points, starts.contiguous(), places, found, keys, *sizes))
        return found, keys


class Found(NamedTuple):
    """For each query, the nearest place on any cell."""

    squares: Tensor  # of its distance
    blocks: Tensor  # or -1 if there is none
    cells: Tensor  # rows of `Locator.blocks`
    faces: Tensor  # of the cell's `outline`
    places: Tensor  # (queries, 3), in the reference cell


class Locator:
    """For cells of `ELEMENTS`, in at most three dimensions."""

    def __init__(self, points: Tensor, blocks: list[Block]) -> None:
        self._is_solid = blocks[0].dimension == points.shape[1]
        self._points = pad(points, (0, 3 - points.shape[1])).contiguous()
        self.blocks, self._arrays = [], []
        for block in blocks:
            cells = block.indices[nearby_together(points[block.indices[:, : block.corners]].sum(1))]
            self.blocks.append(block._replace(indices=cells))
            self._arrays.append(self._prepared(block.kind, cells))

    def _prepared(self, kind: str, cells: Tensor) -> tuple[object, tuple[Tensor | None, ...]]:
        element, nodes, bulges = ELEMENTS[kind], self._points[cells], None
        low, high = nodes.amin(1), nodes.amax(1)
        if element.order > 1:
            straight = element.straight.to(nodes) @ nodes[:, : element.corners]
            bulges = (1 + _BULGE) * (nodes - straight).norm(dim=2).amax(1)
            low, high = low - bulges[:, None], high + bulges[:, None]
        spare = (0, 0, 0, -len(cells) % _CELLS_IN_LEAF)
        low = pad(low, spare, value=math.inf).view(1, -1, _CELLS_IN_LEAF, 3).amin(2)
        high = pad(high, spare, value=-math.inf).view(1, -1, _CELLS_IN_LEAF, 3).amax(2)
        exponents, faces, walls = outline(kind)
        tables = [t.to(cells.device) for t in (exponents, element.coefficients, faces, walls)]
        arrays = (self._points, cells, bulges, *[t.contiguous() for t in tables])
        return box_tree(low, high, levels_above(low.shape[1])), arrays

    def locate(self, queries: Tensor, nearest: Tensor | None = None) -> Found:
        """With the ways to the `nearest` places, their rivals up to `RIVALRY`, as `Locate` in
        csrc/mesh/args.h defines them. Otherwise a cell that holds a query is sought first.
        """
        spare = (0, 3 - queries.shape[1])
        queries = pad(queries, spare).contiguous()
        nearest = None if nearest is None else pad(nearest, spare).contiguous()
        squares = queries.new_full(queries.shape[:1], math.inf if nearest is None else RIVALRY)
        places, may_hold = torch.zeros_like(queries), self._is_solid and nearest is None
        found = queries.new_zeros(len(queries), 2, dtype=torch.int64)
        blocks = torch.full_like(found[:, 0], -1)
        for is_inside in (True, False)[not may_hold :] if len(queries) else ():
            for number, (block, (tree, arrays)) in enumerate(
                zip(self.blocks, self._arrays, strict=True)
            ):
                (_, faces, walls), before = outline(block.kind), squares.clone()
                sizes = (*block.indices.shape, 1 if is_inside else len(faces), len(walls))
                flags = (self._is_solid, block.indices.shape[1] == block.dimension + 1)
                results = (queries, nearest, squares, found, places, len(queries))
                _call("locate", queries, tree, (*arrays, *results, *sizes, *flags))
                blocks.masked_fill_(squares < before, number)
        return Found(squares, blocks, found[:, 0], found[:, 1], places)


def _call(kernel: str, like: Tensor, *args: object) -> None:
    with faults.Blaming("index", like.device):
        backend.call(kernel, like, *args)


def _numbered(points: Tensor) -> Tensor:
    numbers = torch.arange(len(points), dtype=points.dtype, device=points.device)
    rows = torch.cat([points, numbers[:, None]], 1)
    return pad(rows, (0, 0, 0, -len(rows) % LEAF), value=math.inf)[None].contiguous()


def _agrees_with_cpu(device: torch.device) -> bool:
    draws = torch.Generator("cpu").manual_seed(0)
    points, places = torch.rand(2, 100, 2, generator=draws, dtype=torch.float64, device="cpu")
    points = points[nearby_together(points)]
    cells = Index(points).nearest(points, 3)

    def results(points: Tensor, places: Tensor, cells: Tensor) -> Tensor:
        graph, locator = Graph.of_cells(cells, 100), Locator(points, [Block("triangle", 2, cells)])
        lists = (Index(points).nearest(places, 25), graph.nearest(points, cells[:, 0], places, 9))
        return torch.cat([*lists, locator.locate(places).squares[:, None]], 1).cpu()

    moved = [t.to(device) for t in (points, places, cells)]
    return torch.allclose(results(*moved), results(points, places, cells), 0, 1e-9)

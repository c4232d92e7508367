"""The shape functions of the cells that hold some places, or that are nearest to them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.arrays import on_host
from ...domains.meshes.cells import Block
from ...domains.meshes.reference import linear_weights, outline, shape_functions, shape_slopes
from ...domains.samples.probes import curve_segments
from .sites import Sites

_JOGGLE = 1e-7  # of the gap to the nearest point; it breaks the ties that make Qhull slow


class Mean(NamedTuple):
    """Weights that sum to 1, for some of the places."""

    rows: Tensor
    nodes: Tensor  # (rows, any)
    weights: Tensor
    shares: Tensor  # like the weights, but never negative
    ways: Tensor  # (rows, d), from each place to the mesh


def cell_means(
    sites: Sites, x: Tensor, at: Tensor, nearest: Tensor | None = None
) -> Iterator[Mean]:
    """One for each type of cell. They are differentiable in `at` and in the sites' places x.

    With the ways to the `nearest` places, they are at the rivals of those, where there are any.
    """
    found = sites.locator.locate(at.detach(), nearest)
    for number, (kind, m, cells) in enumerate(sites.locator.blocks):
        if len(rows := (found.blocks == number).nonzero()[:, 0]) == 0:
            continue
        nodes, places = cells[found.cells[rows]], found.places[rows, :m]
        offsets = x[nodes] - at[rows, None]
        if offsets.requires_grad:
            ways = outline(kind).faces.to(x.device)[found.faces[rows], 1 : 1 + m, :m]
            for _ in range(1 if nodes.shape[1] == m + 1 else 3):
                places = places + _newton_step(kind, offsets, places, ways)
        shares = linear_weights(kind, places)
        is_linear = nodes.shape[1] == sites.locator.blocks[number].corners
        weights = shares if is_linear else shape_functions(kind, places)
        ways = (weights[..., None] * offsets).sum(1) * (
            (found.squares[rows, None] > 0) | (nearest is not None)
        )
        yield Mean(rows, nodes, weights, shares, ways)


def _newton_step(kind: str, offsets: Tensor, places: Tensor, ways: Tensor) -> Tensor:
    """As in csrc/mesh/locate.h. From the solution, each step doubles the right derivatives."""
    left = (shape_functions(kind, places)[:, None] @ offsets)[:, 0]
    slopes, d = ways @ shape_slopes(kind, places) @ (offsets - offsets[:, :1]), offsets.shape[2]
    rows, step = torch.cat([slopes, ways], 2), torch.zeros_like(places)
    for _ in range(places.shape[1]):
        own, rows = rows[:, 0], rows[:, 1:]
        size = own[:, :d].square().sum(1, keepdim=True)
        dual = own[:, :d] / size.where(size > 0, 1)
        share = (dual * left).sum(1, keepdim=True)
        left, step = left - share * own[:, :d], step - share * own[:, d:]
        rows = rows - (rows[..., :d] @ dual[..., None]) * own[:, None]
    return step


def triangulated(sites: Sites) -> Sites:
    """Bare points with Delaunay's cells, in the least plane that holds them, or as a polyline."""
    if "triangulated" not in sites.results:
        if len(sites.axes) > 3:
            raise ValueError(
                f"method is 'linear', which needs points in at most 3 dimensions, but domain has "
                f"{len(sites.axes)}. Use 'auto' or 'nearest'."
            )
        cells = sites.firsts[_delaunay(sites).to(sites.device)]
        m = cells.shape[1] - 1
        block = Block(("line", "triangle", "tetra")[m - 1], m, cells)
        is_used = torch.zeros_like(sites.present).index_fill(0, cells.flatten(), value=True)
        sites.results["triangulated"] = Sites(sites.given, is_used, [block], splits=False)
    return sites.results["triangulated"]


def _delaunay(sites: Sites) -> Tensor:
    from scipy.spatial import Delaunay  # which takes a while to import

    x = sites.points - sites.points.mean(0)
    _, sizes, axes = torch.linalg.svd(x, full_matrices=False)
    noise = 16 * sites.rounding * sites.points.abs().max() * len(x) ** 0.5
    m = max(sites.dimension, int((sizes > noise.clamp(min=1e-12 * sizes[0])).sum()))
    x = x if m == x.shape[1] else x @ axes[:m].T
    if m == 1:
        return x[:, 0].argsort().unfold(0, 2, 1)
    if sites.dimension == 1:
        return curve_segments(sites.points, sites.index.nearest)
    gaps = sites.offsets(sites.index.nearest(sites.points, 2))[:, 1].norm(dim=1, keepdim=True)
    draws = torch.Generator("cpu").manual_seed(0)
    joggle = torch.rand(x.shape, generator=draws, dtype=x.dtype, device="cpu").to(x.device)
    cells = torch.from_numpy(Delaunay(on_host(x + _JOGGLE * gaps * joggle)).simplices).long()
    # The joggle adds cells without a volume, on the hull and between ties.
    edges = x.cpu()[cells[:, 1:]] - x.cpu()[cells[:, :1]]
    return cells[torch.linalg.det(edges).abs() > 1e-12 * edges.norm(dim=2).prod(1)]

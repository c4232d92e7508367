"""Product integration of (x - y)^(-alpha) against the hat functions of the nodes.

By parts, a node's weight is the mean of (x - y)^(1 - alpha) / (1 - alpha) over the cell before it,
less the mean over the cell after it. The integrand is held constant before the first node, and from
the last node up to x. Neighbouring means cancel, so all this is in float64.
"""

import torch
from torch import Tensor

from ...domains import Domain
from ..pairs import Tile
from .sides import Side, count_samples
from .tiled import TileSum


def check_abel(causal: bool | str, domain: Domain) -> None:
    if causal is not True or domain._dimension != 1:
        raise ValueError(
            f"causal is {causal!r} and the domain has {domain._dimension} dimensions, but an Abel "
            "kernel needs causal=True on a line."
        )


def abel_keys(domain: Domain, x: Tensor, sources: Side) -> tuple[Tensor, Tensor, Tensor]:
    """The keys of y <= x, and in place of each source's weight its cells: the start and the end of
    the one before it, and the end of the one after it.
    """
    meshes = count_samples(sources.points, sources.present)
    y = sources.points.double().expand(meshes, -1, -1)
    placed = y if sources.present is None else torch.where(sources.present, y, torch.inf)
    nodes, order = placed.sort(dim=1, stable=True)
    start = nodes[:, :1]
    if domain.bounds is not None:
        start = start.clamp(max=domain.bounds[0][0])
    cells = torch.cat(
        [
            torch.cat([start, nodes[:, :-1]], 1),
            torch.cat([start, nodes[:, 1:]], 1),
            torch.cat([nodes[:, 1:], torch.full_like(start, torch.inf)], 1),
        ],
        2,
    )
    cells = cells.gather(1, order.argsort(1).expand_as(cells))
    if sources.present is not None:
        cells = torch.where(sources.present, cells, y.detach())
    meshes = count_samples(x, sources.points)
    own, other = (
        torch.cat([t.detach().double(), torch.ones_like(t)], 2).expand(meshes, -1, -1)
        for t in (x, sources.points)
    )
    return own, other, cells


def abel_weights(x: Tensor, y: Tensor, cells: Tensor, alpha: Tensor) -> Tensor:
    """The arguments broadcast, with features last. Only pairs with y <= x have a meaning."""
    x, y, power = x.double(), y.double(), 1 - alpha

    def mean(start: Tensor, end: Tensor) -> Tensor:
        reached = (end <= x) & (start < x)
        far = torch.where(reached, x - start, 1)
        share = torch.where(reached, end - start, 0) / far
        inner = (share > 0) & (share < 1)
        safe = torch.where(inner, share, 0.5)
        drop = torch.where(inner, -torch.expm1((power + 1) * torch.log1p(-safe)), 1)
        ratio = torch.where(share > 0, drop / ((power + 1) * torch.where(share > 0, share, 1)), 1)
        return torch.where(reached, far**power / power * ratio, 0)

    start, end, following = cells.split(1, -1)
    return mean(start, end) - mean(y, following)


def abel_sum(inner: TileSum, alpha: Tensor, dtype: torch.dtype, placed: torch.dtype) -> TileSum:
    """`inner` with the product weights, for sources whose weights are their cells. It gets its
    coordinates in the dtype `placed`.
    """

    def tile_sum(tile: Tile, queries: Side, sources: Side) -> Tensor:
        x, y = tile.at_queries(queries.points), tile.at_sources(sources.points)
        factor = abel_weights(x, y, tile.at_sources(sources.weights), alpha)[..., 0].to(dtype)
        ones = factor.new_ones(1, sources.points.shape[1], 1)
        return inner(
            Tile(tile.rows, tile.columns, factor, tile.substitute),
            Side(queries.points.to(placed), *queries[1:]),
            Side(sources.points.to(placed), ones, *sources[2:]),
        )

    return tile_sum

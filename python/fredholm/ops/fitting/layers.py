"""Patches in layers of thin cells, which follow the mesh's own directions.

Short edges form columns across the layers. A patch takes some sites of the centre's own column and
of the columns around it. Where the layer bends by more than the patch is high, a site's coordinates
are the place of its column's foot in the centre's layer, and its height above that foot.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...domains.samples.probes import unit
from .frames import across_sheets, closest, turned
from .sites import Sites
from .taylor import Patches

_THIN = 2.5  # the least ratio of a cell's sides
_MOST_GROWTH = 6  # from one layer to the next
_STRAIGHT = 0.7  # the least cosine between edges of one column, and between near columns
_LAYERED_SHARE = 0.6  # of the columns around, or the short edge is chance


def layer_patches(
    sites: Sites, own: Tensor, degree: int, width: int
) -> Iterator[tuple[Tensor, Patches]]:
    """For those of the sites that lie in layers, with their places in `own`."""
    m, levels = sites.dimension, max(3, degree)
    height = degree + 1 + degree % 2
    count = min(1 + (width + 1 - height) // levels, height if m == 2 else width)
    beside = sites.table(_beside, 4 * m - 3)
    rows = (beside[own] != own[:, None]).any(1).nonzero()[:, 0]
    if len(rows) == 0:
        return
    around, steps = beside.in_steps(own[rows], 3 * count)
    around = _distinct(sites, around)
    offsets, way = sites.offsets(around), unit(_column_edges(sites, own[rows])[:, :1])
    across = across_sheets(offsets - offsets @ way.mT @ way, m - 1)
    feet = closest(around, steps, offsets @ turned(offsets, m - 1, across)[0], count, degree)
    feet[:, 2 * height :] = feet[:, 2 * height :].where(~across.any(1, keepdim=True), feet[:, :1])
    columns, signs, is_parallel = _columns(sites, feet, height)
    is_foot = feet != feet[:, :1]
    is_thin = (beside[feet] != feet[..., None]).any(2) & is_parallel
    is_layered = (is_thin & is_foot).sum(1) >= _LAYERED_SHARE * is_foot.sum(1)
    if not sites.blocks:  # two near points are no column
        is_layered &= signs[:, 0, 2] != 0

    def listed(t: Tensor, padding: Tensor) -> Tensor:
        others = t[:, 1:, :levels].where(is_foot[:, 1:, None], padding[..., None]).flatten(1)
        spare = padding.expand(-1, 1 + width - height - others.shape[1])
        return torch.cat([t[:, 0], others, spare], 1)

    centres, is_short = feet[:, :1], signs[:, 0, degree] == 0
    indices, bases = (listed(t, centres) for t in (columns, feet[..., None].expand_as(columns)))
    signs, along = listed(signs, torch.zeros_like(signs[:, 0, :1])), sites.offsets(bases)
    frames, is_flat = turned(along, m - 1, across)
    upward = (sites.offsets(indices[:, :height]) * signs[:, :height, None]).sum(1)[..., None]
    normal = unit((upward - frames @ (frames.mT @ upward)).mT).mT
    frames, is_flat = torch.cat([frames, normal], 2), torch.cat([is_flat, is_short[:, None]], 1)

    bend = (along - along @ frames[..., :-1] @ frames[..., :-1].mT).norm(dim=2).amax(1)
    is_bent = bend > sites.offsets(indices[:, :height]).norm(dim=2).amax(1) / 4
    is_bent &= is_thin.all(1)
    for is_chosen, chart in ((~is_bent, ()), (is_bent, (bases, signs))):
        if len(some := (is_chosen & is_layered).nonzero()[:, 0]) > 0:
            yield rows[some], Patches(indices, frames, is_flat, *chart).of(some)


def _ends(sites: Sites, own: Tensor) -> Tensor:
    """The nearest adjacent site, and the one that continues their column or else the own."""
    lists = sites.adjacent(own)
    offsets = sites.offsets(lists)
    lengths = offsets.norm(dim=2).masked_fill(lists == own[:, None], math.inf)
    step, first = lengths.min(1, keepdim=True)
    cosines = (unit(offsets) * unit(offsets.take_along_dim(first[..., None], 1))).sum(2)
    is_opposite = (cosines < -_STRAIGHT) & (lengths < _MOST_GROWTH * step)
    second = lengths.where(is_opposite, math.inf).argmin(1, keepdim=True)
    return lists.gather(1, torch.cat([first, second * is_opposite.any(1, keepdim=True)], 1))


def _column_edges(sites: Sites, own: Tensor) -> Tensor:
    return sites.points[sites.table(_ends, 2)[own]] - sites.points[own][..., None, :]


def _beside(sites: Sites, own: Tensor) -> Tensor:
    """The own site, and if it is thin, that site of each adjacent column which is in its layer."""
    lists, ends = sites.adjacent(own), sites.table(_ends, 2)
    offsets, edge = sites.offsets(lists), _column_edges(sites, own)[:, :1]
    lengths, step = offsets.norm(dim=2), edge.norm(dim=2)
    is_column = (lists[..., None] == ends[own][:, None]).any(2) | (lists == own[:, None])
    is_column |= ((unit(offsets) * unit(edge)).sum(2).abs() > 0.95) & (lengths < 12 * step)
    costs = _mismatch(sites, own[:, None], lists)
    is_open = ~is_column & (lengths > _THIN * step) & (not sites.blocks)
    while len((place := is_open.nonzero(as_tuple=True))[0]) > 0:  # a probe may hit any layer
        lower, way = _mismatch(sites, own[place[0], None], ends[lists[place]]).min(1)
        is_open[place] = is_lower = lower < costs[place]
        lists[place] = (
            ends[lists[place]].gather(1, way[:, None])[:, 0].where(is_lower, lists[place])
        )
        costs[place] = lower.minimum(costs[place])
    is_joined = (ends[lists][:, :, None] == lists[:, None, :, None]).any(3)
    is_beaten = is_joined & (costs[:, None] < costs[..., None])
    is_beaten |= (lists[:, None] == lists[..., None]).tril(-1)
    lengths = lengths.masked_fill(is_column | is_beaten.any(2), math.inf)
    lengths, places = lengths.topk(4 * sites.dimension - 4, largest=False)
    is_kept = lengths.isfinite() & (lengths[:, :1] > _THIN * step)
    return torch.cat([own[:, None], lists.gather(1, places * is_kept)], 1)


def _mismatch(sites: Sites, own: Tensor, others: Tensor) -> Tensor:
    """A site's layer has cells as high as its own, and among equal ones is at a right angle."""
    edges, theirs = _column_edges(sites, own), _column_edges(sites, others)
    heights, sizes = edges.norm(dim=3), theirs.norm(dim=3)
    way, ways = unit(edges[:, :, 0]), unit(theirs[:, :, 0])
    upward = way + ways * (ways * way).sum(2, keepdim=True).sign()
    rise = ((sites.points[others] - sites.points[own]) * upward).sum(2).abs() / heights[..., 0]
    least, both = sizes[..., 0] / heights[..., 0], sizes.sum(2) / heights.sum(2)
    return least.log().abs() + 0.05 * both.log().abs() + 0.01 * rise.asinh()


def _distinct(sites: Sites, lists: Tensor) -> Tensor:
    """Steps that have left the layer can reach a column twice. The own site replaces those."""
    offsets = sites.offsets(lists)
    least = offsets[:, 1].norm(dim=1)[:, None, None]
    is_again = (torch.cdist(offsets, offsets) < 0.3 * least).tril(-1).any(2)
    return lists.where(~is_again, lists[:, :1])


def _columns(sites: Sites, feet: Tensor, height: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sites around each foot, nearest first and padded with it; their sides, or 0; and whether
    its column is parallel to the first foot's.
    """
    ends, ways = sites.table(_ends, 2), unit(_column_edges(sites, feet)[:, :, 0])
    cosines = (ways * ways[:, :1]).sum(2)
    latest = ends[feet].where(cosines[..., None] > 0, ends[feet].flip(2))
    earlier, found = feet[..., None].expand_as(latest), [feet[..., None]]
    for _ in range(height - 1):
        found.append(latest.where(latest != earlier, found[0]))
        both = ends[latest]
        is_first, is_second = (both == earlier[..., None]).unbind(3)
        onward = both[..., 1].where(is_first, both[..., 0])
        earlier, latest = latest, onward.where((is_first | is_second) & (latest != earlier), latest)
    columns = torch.cat(found, 2)
    signs = ways.new_tensor([0, *[1, -1] * (height - 1)]) * (columns != feet[..., None])
    is_missing = signs == 0
    is_missing[..., 0] = False
    order = is_missing.byte().argsort(dim=2, stable=True)[..., :height]
    return columns.gather(2, order), signs.gather(2, order), cosines.abs() > _STRAIGHT

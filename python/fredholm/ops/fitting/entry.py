"""Applies the stencils of `Points` that can be read, and keeps them while the meshes stay the same.

A batch takes each mesh's stencils from its shelf, so a new batch of old meshes fits nothing.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._common.checks import is_fixed
from ..._common.constants import isolated
from ...domains import Domain, Points
from ...domains.domain import Sums
from ...domains.kept import Kept, are_equal, kept_for
from ...domains.meshes.cells import unpacked
from ..search.index import home, nearby_together
from .derivatives import derivative_stencils
from .interpolation import entries_for_each, interpolation_stencils
from .joins import into_own_cells
from .sites import Sites
from .stencils import Stencils, joined

_MOST_SHELVED = 1 << 22  # points on a device, of all meshes that keep their results for batches
_MOST_KEPT = (1 << 25, 1 << 28)  # weights for one query, at its first use and at a later one
_LEAST_APART = 2048  # points of a mesh, from which a call for each is cheaper than joining them
_KEPT_GRIDS = 4
_LEAST_CHUNK, _MOST_CHUNKS = 1 << 16, 16  # each chunk's backward passes over all values

_shelved: dict[torch.device, int] = {}


def differentiated(u: Tensor, domain: Points, sums: Sums) -> Tensor:
    """Those sums of partial derivatives, as (batch, channels, sums, n)."""
    if (count := domain.shape[0]) == 0:
        return u[:, :, None].expand(-1, -1, len(sums), -1).clone()
    kept, key = kept_for(domain), (str(sums), u.dtype)

    def of_mesh(sites: Sites, points: Tensor | None) -> Stencils:
        if points is not None:
            return derivative_stencils(sites, sums, u.dtype, points).to(u.device, u.dtype)
        if key not in sites.results:
            sites.results[key] = derivative_stencils(sites, sums, u.dtype).to(u.device, u.dtype)
        return sites.results[key]

    def build() -> tuple[list[Stencils], Tensor | None]:
        each = [of_mesh(*mesh) for mesh in _meshes(domain, kept)]
        are_apart = u.is_cpu and count >= _LEAST_APART
        return each if are_apart else [joined(each, count, count)], _centres(domain, kept)

    stencils, centres = kept.get(key, build) if is_fixed(domain.points) else build()
    values = _as_rows(u, domain, centres, meshes := domain._meshes())
    if len(stencils) == 1 and len(stencils[0].indices) == len(values):
        out = stencils[0].differences(values)
    else:
        outs = [own.differences(v) for own, v in zip(stencils, values.split(count), strict=True)]
        out = torch.cat([pad(t, (0, 0, 0, 0, 0, count - len(t))) for t in outs])
    out = _as_functions(out, u, meshes)
    return out if centres is None else out.gather(3, centres[:, :, None].expand_as(out))


def interpolated(u: Tensor, domain: Points, query: Domain, method: str) -> Tensor:
    """(batch, channels, q)"""
    kept, at = kept_for(domain), query._precise_points(u.device)
    count, meshes = domain.shape[0], 1 if domain._meshes() == len(at) == 1 else len(u)
    values = _as_rows(u, domain, _centres(domain, kept), meshes)
    is_kept = is_fixed(domain.points) and all(map(is_fixed, query._leaves()[:1]))

    def of_chunk(places: Tensor) -> Stencils:
        each = list(_meshes(domain, kept))
        pairs = zip(each * (meshes // len(each)), places.expand(meshes, -1, -1), strict=True)
        found = [interpolation_stencils(sites, own, method, x) for (sites, x), own in pairs]
        return joined([own.to(u.device, u.dtype) for own in found], count, places.shape[1])

    def plan(run: Callable[[Tensor], Stencils] = of_chunk) -> tuple[Tensor, Iterable[Stencils]]:
        """Where each place is among the results, and the chunks of those."""
        places = at if domain._cells is None else _on_own_sides(at, query)
        order = nearby_together(places.detach())
        size = max(_LEAST_CHUNK, -(-at.shape[1] // _MOST_CHUNKS))
        ranks = torch.arange(at.shape[1], device=at.device).expand_as(order)
        chunks = places.take_along_dim(order[..., None], 1).split(size, 1)
        return torch.empty_like(order).scatter(1, order, ranks), map(run, chunks)

    def whole() -> tuple[Tensor, Iterable[Stencils]]:
        ranks, chunks = plan()
        return ranks, list(chunks)

    def entries() -> int:
        return max(entries_for_each(sites) for sites, _ in _meshes(domain, kept))

    if not is_kept:
        ranks, chunks = plan()
    else:
        results, key = _for_query(kept, query, (method, meshes, u.dtype))
        limit = _MOST_KEPT[key in results]
        if meshes * at.shape[1] * kept.get("entries", entries) <= limit:
            ranks, chunks = kept.get(key, whole, results)
        else:
            results[key], aside = None, partial(isolated, device=u.device)
            ranks, chunks = aside(torch.no_grad()(plan), partial(aside, torch.no_grad()(of_chunk)))
    outs = [_as_functions(own.values(values), u, meshes)[:, :, 0] for own in chunks]
    out = outs[0] if len(outs) == 1 else torch.cat(outs, 2)
    return out.gather(2, ranks[:, None].expand_as(out))


def dimension_of(domain: Points) -> int:
    """Of the first mesh, which may be a curve or a surface."""
    kept = kept_for(domain)
    return kept.get("dimension", lambda: next(_meshes(domain, kept))[0].dimension)


def _on_own_sides(at: Tensor, query: Domain) -> Tensor:
    """Where a query's mesh has a crack too, its cells say which side a vertex reads."""
    if query._is_fixed or (cells := cast("Points", query)._cells) is None:
        return at
    rounding = torch.finfo(query.points.dtype).eps / 2
    each = zip(at.detach(), torch.atleast_2d(cells).expand(len(at), -1), strict=True)
    return at + torch.stack([into_own_cells(x, unpacked(own), rounding) for x, own in each])


def _for_query(kept: Kept, query: Domain, key: Hashable) -> tuple[dict[Any, Any], Hashable]:
    """A place for results, which lasts while both domains live and stay the same."""
    if not query._is_fixed:
        queries: Any = kept.table("queries", weakref.WeakKeyDictionary)
        results = queries.setdefault(kept_for(cast("Points", query)), {})
    else:
        results, key = kept.table("grids", dict), (query, key)
        if key not in results and len(results) >= _KEPT_GRIDS:
            results.pop(next(iter(results)), None)
    return results, key


def _meshes(domain: Points, kept: Kept) -> Iterator[tuple[Sites, Tensor | None]]:
    """With each one's points, if derivatives in those can be asked for."""
    points = None if is_fixed(domain.points) else domain.points.expand(domain._meshes(), -1, -1)
    for k, sites in enumerate(_sites(domain, kept)):
        yield sites, None if points is None else points[k]


def _sites(domain: Points, kept: Kept) -> list[Sites]:
    def build() -> list[Sites]:
        meshes = domain._meshes()
        points = domain.points.detach().expand(meshes, -1, -1)
        present = domain._present().expand(meshes, -1)
        ends = (present * torch.arange(1, 1 + present.shape[1], device=present.device)).amax(1)
        cells = [None] * meshes if domain._cells is None else domain._cells.expand(meshes, -1)
        origins = domain._origins() or [None] * meshes
        return [
            _from_shelf(origin, x[: max(1, end)], mask[: max(1, end)], own)
            for origin, x, mask, own, end in zip(
                origins, points, present, cells, ends.tolist(), strict=True
            )
        ]

    return kept.get("sites", build)


def _from_shelf(origin: Any, points: Tensor, present: Tensor, cells: Tensor | None) -> Sites:
    device = home(points.device)
    results, key = (
        ({}, None) if origin is None else (origin[0].results, (origin[1], points.device, device))
    )
    if (found := results.get(key)) is not None:
        sites, own = found
        given = (points.to(sites.device), present.to(sites.device))
        used = cells if cells is None or own is None else cells[: len(own)]
        if all(map(are_equal, (*given, used), (sites.given, sites.present, own))):
            return sites
    sites = Sites(points, present, unpacked(cells))
    if origin is not None and _shelved.get(device, 0) + len(points) <= _MOST_SHELVED:
        own = None if cells is None else cells[: int(cells.nonzero().max()) + 1 if cells[0] else 1]
        results[key] = sites, None if own is None else own.detach().clone()
        _count(device, len(points))
        weakref.finalize(sites, _count, device, -len(points))
    return sites


def _count(device: torch.device, points: int) -> None:
    _shelved[device] = _shelved.get(device, 0) + points


def _centres(domain: Points, kept: Kept) -> Tensor | None:
    """(meshes, 1, n): the first point at each one's place, or None if each is alone there."""

    def build() -> list[Tensor]:
        each = _sites(domain, kept)
        if all(sites.centres is None for sites in each):
            return []
        centres = torch.arange(domain.shape[0], device=domain.points.device).repeat(len(each), 1, 1)
        for row, sites in zip(centres, each, strict=True):
            if sites.centres is not None:
                row[0, : len(sites.centres)] = sites.centres
        return [centres]

    return next(iter(kept.get("centres", build)), None)


def _as_rows(u: Tensor, domain: Points, centres: Tensor | None, meshes: int) -> Tensor:
    """(points of all meshes, rows). A centre has the mean of all values at its place."""
    u = domain._masked(u)
    if centres is not None:
        counts = torch.zeros_like(centres).scatter_add(2, centres, torch.ones_like(centres))
        own = u.gather(2, centres.expand_as(u))  # so that equal values keep all their digits
        shares = (u - own) / counts.gather(2, centres)
        u = own.scatter_add(2, centres.expand_as(shares), shares)
    return (u.flatten(0, 1).T if meshes == 1 else u.mT.flatten(0, 1)).contiguous()


def _as_functions(out: Tensor, u: Tensor, meshes: int) -> Tensor:
    """From (points of all meshes, outputs, rows) to (batch, channels, outputs, points)."""
    if meshes == 1:
        return out.unflatten(2, u.shape[:2]).permute(2, 3, 1, 0)
    return out.unflatten(0, (meshes, len(out) // meshes)).permute(0, 3, 2, 1)

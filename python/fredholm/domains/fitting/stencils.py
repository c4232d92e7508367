"""Derivatives and interpolation on `Points`, as weights on the differences of neighbouring values.

Differences keep constants exact in float32, however large the weights of a thin cell are.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from ..._common.tiles import map_tiles, tiles
from ..domain import Domain, Gather, Sums
from .meshes import is_fixed, is_readable, kept_for, nearest, patches
from .patches import Patches
from .polynomials import Fit, terms_at

if TYPE_CHECKING:
    from ..points import Points

_MOST_TERMS = 35  # of the interpolating polynomial, which is a cubic up to four dimensions
_MOST_KEPT = 1 << 25  # weights of all of a mesh's coefficients
_KEPT_GRIDS = 4


def plain_gather(values: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """out[i, t] = sum_k weights[i, k, t] (values[indices[i, 1 + k]] - values[indices[i, 0]]).

    `values` is (points, rows), and the result (stencils, outputs, rows).
    """

    def some(piece: slice) -> Tensor:
        near = values[indices[piece]]
        return ((near[:, 1:] - near[:, :1])[:, :, None] * weights[piece, :, :, None]).sum(1)

    entries = weights.shape[1] * weights.shape[2] * values.shape[1]
    return torch.cat([some(piece) for piece in tiles(len(indices), entries)])


def differentiated(u: Tensor, domain: Points, sums: Sums, gather: Gather) -> Tensor:
    """Those sums of partial derivatives, as (batch, channels, sums, n)."""
    order = max([sum(e) for exponents in sums for e in exponents])
    found = patches(domain, order + 1, least=order)

    def combinations(fit: Fit, rows: slice) -> Tensor:
        return torch.stack([fit.derivatives(exponents).sum(2) for exponents in sums], 2)

    def build() -> Tensor:
        return _weights(domain, found, order + 1, combinations, u.dtype)

    is_kept = is_fixed(domain.points) and is_readable(domain.weights)
    weights = kept_for(domain).get((str(sums), u.dtype), build) if is_kept else build()
    meshes = domain._meshes()
    out = gather(_as_rows(u, domain, found, meshes), found.indices, weights)
    return _as_functions(out, u, meshes)


def interpolated(u: Tensor, domain: Points, query: Domain, at: Tensor, gather: Gather) -> Tensor:
    """The polynomial of the nearest point, at the query's points `at`: (batch, channels, q)."""
    if domain.shape[0] == 0:
        raise ValueError("domain has no points, so there is nothing to interpolate.")
    d, count = domain._dimension, domain.shape[0]
    degree = max([p for p in (1, 2, 3) if p == 1 or math.comb(d + p, p) <= _MOST_TERMS])
    found, meshes = (
        patches(domain, degree, least=0),
        1 if domain._meshes() == len(at) == 1 else len(u),
    )
    values = _as_rows(u, domain, found, meshes)
    is_kept = is_fixed(domain.points) and is_readable(domain.weights)

    def place() -> tuple[Tensor, Tensor, Tensor]:
        """Each query's patch, the rows of that patch's values, and its offset from the centre."""
        local = nearest(domain, at).expand(meshes, -1)
        starts = torch.arange(meshes, device=u.device)[:, None] * count
        own = (local if domain._meshes() == 1 else local + starts).flatten()
        indices = found.indices[own]
        if domain._meshes() != meshes:
            indices = indices + starts.expand_as(local).reshape(-1, 1)
        return own, indices, at.expand(meshes, -1, -1).flatten(0, 1) - _joined_points(domain)[own]

    def folded() -> tuple[Tensor, Tensor]:
        own, indices, offsets = place()

        def combinations(fit: Fit, rows: slice) -> Tensor:
            return terms_at(offsets[rows], fit.axes, fit.reach, degree)[..., None]

        return indices, _weights(domain, found, degree, combinations, u.dtype, own)

    given = query._leaves()[:2]
    if not is_kept:
        indices, weights = folded()
        change = gather(values, indices, weights)
    elif is_readable(*given) and all(map(is_fixed, given[:1])):
        indices, weights = _for_query(domain, query, (meshes, u.dtype), folded)
        change = gather(values, indices, weights)
    else:  # the weights stay constants, and derivatives in the query are those of monomials
        own, indices, offsets = place()
        weights, axes, reach = _coefficients(domain, found, degree, u.dtype, own)
        terms = terms_at(offsets, axes, reach, degree).to(u.dtype)
        change = (gather(values, indices, weights) * terms[..., None]).sum(1, keepdim=True)
    return _as_functions(values[indices[:, 0], None] + change, u, meshes)[:, :, 0]


def _for_query(
    domain: Points,
    query: Domain,
    key: tuple[object, ...],
    build: Callable[[], tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:
    """Kept while both domains live and stay the same."""
    kept = kept_for(domain)
    if not query._is_fixed:
        queries: Any = kept.get("queries", weakref.WeakKeyDictionary)
        results = queries.setdefault(kept_for(cast("Points", query)), {})
    else:
        results, key = kept.get("grids", dict), (query, *key)
        if key not in results and len(results) >= _KEPT_GRIDS:
            results.pop(next(iter(results)), None)
    return kept.get(key, build, results)


def _coefficients(
    domain: Points, found: Patches, degree: int, dtype: torch.dtype, own: Tensor
) -> list[Tensor]:
    """For those patches: the weights of all coefficients, the axes and the reach."""

    def build(rows: Tensor | None) -> list[Tensor]:
        def parts(fit: Fit, _: slice) -> tuple[Tensor, ...]:
            return fit.weights().to(dtype), fit.axes, fit.reach

        return _by_tiles(domain, found, degree, parts, rows)

    if found.indices.numel() * found.indices.shape[1] // 3 > _MOST_KEPT:
        return build(own)
    return [t[own] for t in kept_for(domain).get(("coefficients", dtype), lambda: build(None))]


def _weights(
    domain: Points,
    found: Patches,
    degree: int,
    combinations: Callable[[Fit, slice], Tensor],
    dtype: torch.dtype,
    own: Tensor | None = None,
) -> Tensor:
    def part(fit: Fit, rows: slice) -> tuple[Tensor, ...]:
        return (fit.weights(combinations(fit, rows)).to(dtype),)

    return _by_tiles(domain, found, degree, part, own)[0]


def _by_tiles(
    domain: Points,
    found: Patches,
    degree: int,
    function: Callable[[Fit, slice], tuple[Tensor, ...]],
    own: Tensor | None,
) -> list[Tensor]:
    """Joins the function's results for the fits of all patches, or of those in `own`."""
    points, width = _joined_points(domain), found.indices.shape[1]

    def on_tile(piece: slice) -> tuple[Tensor, ...]:
        rows = piece if own is None else own[piece]
        near = points[found.indices[rows]]
        return function(Fit(near[:, 1:] - near[:, :1], found.shape.of(rows), degree), piece)

    count = len(found.indices if own is None else own)
    if is_readable(points):
        results = map_tiles(on_tile, count, 2 * width * width)
    else:  # torch.func allows no recomputation
        results = map(on_tile, tiles(count, 2 * width * width))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _joined_points(domain: Points) -> Tensor:
    return domain._finite_points().double().expand(domain._meshes(), -1, -1).flatten(0, 1)


def _as_rows(u: Tensor, domain: Points, found: Patches, meshes: int) -> Tensor:
    """(points of all meshes, rows). A centre has the mean of all values at its place."""
    u, count = domain._masked(u), domain.shape[0]
    centres = found.indices[:, 0].view(domain._meshes(), 1, count) % max(1, count)

    def has_repeats() -> bool:
        return not torch.equal(centres, torch.arange(count, device=u.device).expand_as(centres))

    if not is_readable(domain.points, domain.weights) or kept_for(domain).get(
        "repeats", has_repeats
    ):
        counts = torch.zeros_like(centres).scatter_add(2, centres, torch.ones_like(centres))
        shares = u / counts.gather(2, centres)
        u = torch.zeros_like(shares).scatter_add(2, centres.expand_as(shares), shares)
    return u.flatten(0, 1).T if meshes == 1 else u.mT.flatten(0, 1)


def _as_functions(out: Tensor, u: Tensor, meshes: int) -> Tensor:
    """From (points of all meshes, outputs, rows) to (batch, channels, outputs, points)."""
    if meshes == 1:
        return out.unflatten(2, u.shape[:2]).permute(2, 3, 1, 0)
    return out.unflatten(0, (meshes, len(out) // meshes)).permute(0, 3, 2, 1)

"""The interpolant of the functions that a checkpoint of format 0.1 stores on `Points`.

Its model was trained with this one, and must still give the same outputs.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._common.tiles import cat_tiles, exact_distances

if TYPE_CHECKING:
    from ..points import Points


def linear_fit(u: Tensor, domain: Points, at: Tensor) -> Tensor:
    """The values at (1 or batch, q, d), by a plane through the nearest present points.

    Their influence is nearly infinite at distance 0 and vanishes at the farthest. A small ridge
    leaves alone the directions in which the points do not spread.
    """
    count, terms = domain.shape[0], domain._dimension + 1
    neighbours = min(count, 3 * terms + 1)
    sources, at, present = domain._finite_points().double(), at.double(), domain._present()
    meshes = torch.broadcast_shapes(sources.shape[:1], at.shape[:1], present.shape[:1])[0]
    sources, at, present = (t.expand(meshes, *t.shape[1:]) for t in (sources, at, present))
    mesh = torch.arange(meshes, device=u.device)[:, None, None]
    sample = torch.arange(len(u), device=u.device)[:, None, None]
    values = domain._masked(u).transpose(1, 2)

    def fit(piece: slice) -> Tensor:
        distances = exact_distances(at[:, piece].detach(), sources.detach())
        nearest = distances.masked_fill(~present[:, None], math.inf).topk(
            neighbours, largest=False
        )[1]
        usable = present[mesh, nearest]
        offsets = torch.where(usable[..., None], sources[mesh, nearest] - at[:, piece, None], 0)
        squares = offsets.square().sum(-1)
        # The margin keeps some influence for points that are all equally far.
        reach = 1.001 * squares.amax(-1, keepdim=True) + 1e-200
        # All but the nearest point's influence has the factor `gap`, which vanishes there. It is
        # cancelled by hand, since derivatives in `at` would lose all digits to it.
        gaps = squares / reach + 1e-16
        is_nearest = (offsets == offsets[..., :1, :]).all(-1)
        gap, taper = gaps[..., :1], usable * (1 - squares / reach).square()
        own = taper * is_nearest
        others = torch.where(is_nearest, 0, taper / torch.where(is_nearest, 1, gaps))
        total = (own + gap * others).sum(-1, keepdim=True).clamp_min(1e-300)
        own, others = own / total, others / total
        monomials = (offsets * reach.rsqrt()[..., None]).mT
        steps = monomials - monomials[..., :1]
        drift = (steps * others[..., None, :]).sum(-1, keepdim=True)
        centred = steps - gap[..., None] * drift
        mean = monomials[..., :1] + gap[..., None] * drift
        weighted = centred * others[..., None, :] - drift * own[..., None, :]
        gram = weighted @ centred.mT
        ridge = 1e-12 * gram.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True) + 1e-100
        definite = gram + ridge.expand(gram.shape[:-1]).diag_embed()
        slopes, _ = torch.linalg.solve_ex(definite, weighted)  # `solve` would wait for a GPU
        row = own + gap * others - (mean * slopes).sum(-2)
        return (row[..., None] * values[sample, nearest].double()).sum(2).to(u.dtype)

    entries = max(meshes * count, len(u) * neighbours * (u.shape[1] + terms))
    return cat_tiles(fit, at.shape[1], entries, 1).mT

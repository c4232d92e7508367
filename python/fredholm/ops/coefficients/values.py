"""The two transforms for a basis that gives only its values: matrix products, in tiles."""

import math

import torch
from torch import Tensor

from ..._common.tiles import map_tiles
from ...bases.basis import ValuedBasis
from ...domains import Domain
from ...domains.domain import rescaled
from ..resampling import moved, resample

_HIDDEN = 16  # a guess at the temporaries of a user's function, per value that it returns


def project_values(u: Tensor, basis: ValuedBasis, domain: Domain) -> Tensor:
    weights, volume = domain._scaled_measure(u)
    sums = _sums((domain._masked(u) * weights).flatten(2), basis, domain)
    return rescaled(sums.flatten(1), volume).to(sums.dtype).view_as(sums)


def _sums(weighted: Tensor, basis: ValuedBasis, domain: Domain) -> Tensor:
    with torch.autocast(weighted.device.type, enabled=False):
        if (samples := _sampled(basis, domain, weighted)) is not None:
            return weighted @ samples.mT
        x = domain._coordinates_for_users(weighted)
        parts = map_tiles(
            lambda piece: weighted[..., piece] @ basis._evaluate(x[:, piece], weighted.dtype).mT,
            x.shape[1],
            x.shape[0] * basis.shape[0] * _HIDDEN,
        )
        return sum(parts, next(parts))


def expand_values(
    coefficients: Tensor, basis: ValuedBasis, domain: Domain, query: Domain
) -> Tensor:
    with torch.autocast(coefficients.device.type, enabled=False):
        if (samples := _sampled(basis, query, coefficients)) is not None:
            out = coefficients @ samples
        else:
            x = query._coordinates_for_users(coefficients)
            parts = map_tiles(
                lambda piece: coefficients @ basis._evaluate(x[:, piece], coefficients.dtype),
                math.prod(query.shape),
                x.shape[0] * basis.shape[0] * _HIDDEN,
            )
            out = torch.cat(list(parts), 2)
    return out.unflatten(2, query.shape)


def _sampled(basis: ValuedBasis, domain: Domain, like: Tensor) -> Tensor | None:
    """A basis's stored functions on that domain, as (1 or batch, functions, n)."""
    if (samples := basis._samples(like)) is None:
        return None
    values, own = samples
    values = values.expand(1 if domain._meshes() == 1 else len(like), *values.shape)
    move = resample if like.is_cuda else moved  # whose comparison would be a wait
    return move(values, own, domain).flatten(2).to(like.dtype)

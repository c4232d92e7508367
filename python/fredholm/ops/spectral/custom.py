"""The two transforms for `Custom` bases: plain matrix products, in tiles of points."""

import math

import torch
from torch import Tensor

from ...bases import Custom
from ...domains import Domain
from ...domains.domain import rescaled
from ...domains.tiles import map_tiles

_HIDDEN = 16  # a guess at the temporaries of a user's function, per value that it returns


def _samples(basis: Custom, domain: Domain, like: Tensor) -> Tensor:
    assert basis.samples is not None
    if basis.samples.values.device != like.device:
        raise ValueError(
            f"the basis is on {basis.samples.values.device} but the function is on {like.device}. "
            "Move the basis with .to(device)."
        )
    return basis.samples.on(domain, len(like)).flatten(2).to(like.dtype)


def project_custom(u: Tensor, basis: Custom, domain: Domain) -> Tensor:
    weights, volume = domain._scaled_measure(u)
    sums = _sums((domain._masked(u) * weights).flatten(2), basis, domain)
    return rescaled(sums.flatten(1), volume).to(sums.dtype).view_as(sums)


def _sums(weighted: Tensor, basis: Custom, domain: Domain) -> Tensor:
    with torch.autocast(weighted.device.type, enabled=False):
        if basis.samples is not None:
            return weighted @ _samples(basis, domain, weighted).mT
        x = domain._coordinates_for_users(weighted)
        parts = map_tiles(
            lambda piece: weighted[..., piece] @ basis._evaluate(x[:, piece], weighted.dtype).mT,
            x.shape[1],
            x.shape[0] * basis.shape[0] * _HIDDEN,
        )
        return sum(parts, next(parts))


def expand_custom(coefficients: Tensor, basis: Custom, domain: Domain) -> Tensor:
    with torch.autocast(coefficients.device.type, enabled=False):
        if basis.samples is not None:
            out = coefficients @ _samples(basis, domain, coefficients)
        else:
            x = domain._coordinates_for_users(coefficients)
            parts = map_tiles(
                lambda piece: coefficients @ basis._evaluate(x[:, piece], coefficients.dtype),
                math.prod(domain.shape),
                x.shape[0] * basis.shape[0] * _HIDDEN,
            )
            out = torch.cat(list(parts), 2)
    return out.unflatten(2, domain.shape)

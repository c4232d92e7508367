"""The two transforms for a product basis whose subclass has changed its functions.

They are plain torch on the basis's own `_values`, with nothing cached, so its parameters train.
"""

import math

import torch
from torch import Tensor

from ..._common.checks import Bounds
from ..._common.tiles import map_tiles
from ...bases.basis import ProductBasis
from ...domains import Domain
from ..dispatch import paths
from ..spectral.sampling import Sampling


def project_subclassed(u: Tensor, basis: ProductBasis, domain: Domain) -> Tensor:
    paths.record("project", "reference")
    assert domain.bounds is not None
    box = domain.bounds
    with torch.autocast(u.device.type, enabled=False):
        if domain._rules:
            sampling = Sampling(basis, domain._rules, box, box, measuring=True)
            for axis, count in enumerate(domain.shape):
                u = u.movedim(2, -1) @ sampling.table(axis, count).to(u)
            return u
        weighted = (domain._masked(u) * domain._measure(u)).flatten(2)
        x = domain._precise_points(u.device)
        parts = map_tiles(
            lambda piece: weighted[..., piece] @ _matrix(basis, x[:, piece], box).to(u),
            x.shape[1],
            len(x) * math.prod(basis.shape),
        )
        return sum(parts, next(parts)).unflatten(2, basis.shape)


def expand_subclassed(c: Tensor, basis: ProductBasis, domain: Domain, query: Domain) -> Tensor:
    paths.record("expand", "reference")
    assert domain.bounds is not None
    box = domain.bounds
    with torch.autocast(c.device.type, enabled=False):
        if query._rules:
            sampling = Sampling(basis, query._rules, query.bounds or (), box, measuring=False)
            for axis, count in enumerate(query.shape):
                c = c.movedim(2, -1) @ sampling.table(axis, count).to(c).T
            return c
        x = query._precise_points(c.device)
        parts = map_tiles(
            lambda piece: c.flatten(2) @ _matrix(basis, x[:, piece], box).to(c).mT,
            x.shape[1],
            len(x) * math.prod(basis.shape),
        )
        return torch.cat(list(parts), 2).unflatten(2, query.shape)


def _matrix(basis: ProductBasis, x: Tensor, box: Bounds) -> Tensor:
    """(meshes, points, functions)"""
    matrix = torch.ones_like(x[..., :1])
    for axis, (low, high) in enumerate(box):
        values = basis._values(axis, (x[..., axis] - low) / (high - low)) / (high - low) ** 0.5
        matrix = (matrix[..., None] * values[..., None, :]).flatten(-2)
    return matrix

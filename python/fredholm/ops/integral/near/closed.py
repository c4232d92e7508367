"""The error of first order that flat cells leave in a double layer on a curved surface.

On a closed surface, Laplace's double layer of the density 1 is known. What the sum misses of it
goes to the near sources. Any other kernel misses a multiple of that, in the measure of its jump.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....kernels.laplace import Laplace
from ..geometry import Geometry
from .correction import Entries
from .integrals import Function, Problem, window

DOUBLE = Laplace("double")
_ASIDE = 1e-4  # of a source's radius

# That layer on a geometry, as (1 or batch, queries).
LayerOfOne = Callable[[Geometry], Tensor]


class Closure(NamedTuple):
    """For each entry of a correction."""

    laplace: Tensor  # (1, entries, 1): the value for Laplace's double layer
    jumps: Tensor  # like the kernel's values
    shares: Tensor  # (1, entries, 1), of its row; negative for a query on the surface


def jumps_of(problem: Problem) -> Tensor | None:
    """As multiples of Laplace's, (samples, sources, features). A matrix has no such number."""
    if problem.normals is None or not problem.mesh.dimension + 1 == problem.y.shape[1] <= 3:
        return None
    y, normals, radii = (t[:, None] for t in (problem.y, problem.normals, problem.mesh.radii))
    steps = _ASIDE * radii.detach()[..., None] * normals
    above, below = (problem.function(y + own, y, normals)[:, :, 0] for own in (steps, -steps))
    if above.dim() != 3:
        return None
    unit = 2 * DOUBLE(y + steps, y, normals=normals)[:, 0]
    return (above - below).where(unit != 0, 0) / unit.where(unit != 0, 1)


def with_laplace(function: Function) -> Function:
    """As a last feature, so that both share the rules."""

    def both(x: Tensor, y: Tensor, normals: Tensor | None) -> Tensor:
        k = function(x, y, normals)
        return torch.cat([k, DOUBLE(x, y, normals=normals).expand(*k.shape[:3], 1)], 3)

    return both


def shares_of(problem: Problem, x: Tensor, found: Entries, is_on: Tensor) -> Tensor:
    rows, columns = found[:2]
    squares = ((x[rows] - problem.y[columns]) / problem.mesh.radii[columns, None]).square().sum(1)
    shares = window(squares) ** 4 * problem.weights[columns] * problem.mesh.is_closed
    totals = x.new_zeros(len(x)).index_add(0, rows, shares)[rows]
    return (shares / totals.where(totals > 0, 1) * (1 - 2 * is_on[rows]))[None, :, None]


def completed(geometry: Geometry, closures: list[Closure], layer_of_one: LayerOfOne) -> Geometry:
    """From one closure for each mesh."""
    found = geometry.correction
    laplace, jumps, shares = (torch.cat(parts, 1) for parts in zip(*closures, strict=True))
    if not isinstance(found, Entries) or not shares.any():
        return geometry
    own = found._replace(values=laplace.to(found.values.real.dtype))
    sums = layer_of_one(geometry._replace(correction=own))
    sums = sums[0 if found.meshes is None else found.meshes, found.rows][None, :, None]
    missed = torch.where(shares < 0, -0.5, sums.detach().round()) - sums
    values = found.values + (missed * shares.abs() * jumps).to(found.values.dtype)
    return geometry._replace(correction=found._replace(values=values))

"""From functions on a domain to the present points of each of its meshes, in float64, and back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.checks import holds
from ...domains import Domain, Points
from ...domains.domain import check_function
from ...solvers.gaussian.observations import sorting


class Mesh(NamedTuple):
    x: Tensor  # (present, d)
    columns: Tensor  # the numbers of those among the domain's points
    rows: slice  # the samples on it

    def taken(self, t: Tensor) -> Tensor:
        """From (1 or batch, ..., points) to its samples and its points."""
        return (t if len(t) == 1 else t[self.rows]).index_select(-1, self.columns).double()

    def sorted(self) -> "Mesh":
        """In an order that does not depend on the given one."""
        order = sorting(self.x.detach())
        return Mesh(self.x[order], self.columns[order], self.rows)

    def spread(self, values: Tensor, domain: Domain) -> Tensor:
        """From (..., present) to (..., *domain.shape)."""
        zeros = values.new_zeros(*values.shape[:-1], math.prod(domain.shape))
        return zeros.index_copy(-1, self.columns, values).unflatten(-1, domain.shape)


def meshes_of(
    domain: Domain, device: torch.device, count: int = 1, *, is_query: bool = False
) -> list[Mesh]:
    """One for all samples, or one for each. With `count` above 1, always that many.

    The weight 0 marks a missing value, and that is just where a query wants its answer.
    """
    points, present = domain._precise_points(device), domain._presence()
    if is_query and isinstance(domain, Points):
        points = domain.points.double().reshape(points.shape)
        present = points.isfinite().all(2)
    count, found = max(count, domain._meshes()), []
    for k in range(count):
        is_present = (
            torch.ones_like(points[0, :, 0]) if present is None else present[k % len(present)]
        )
        columns, rows = is_present.nonzero()[:, 0], slice(None) if count == 1 else slice(k, k + 1)
        found.append(Mesh(points[k % len(points)][columns], columns, rows))
    return found


def checked_values(u: Tensor, domain: Domain) -> Tensor:
    """As (batch, channels, points)."""
    check_function(u, domain)
    if holds((values := domain._masked(u)).isfinite()) is False:
        place = tuple((~values.isfinite()).nonzero()[0].tolist())
        raise ValueError(
            f"u[{place[0]}] contains {values[place].item()}. Give a missing value's point the "
            "weight 0, as in fh.Points(points, weights * is_known)."
        )
    return values.flatten(2)


def noise_variances(noise: Tensor, u: Tensor, domain: Domain) -> Tensor:
    """As (1 or batch, points)."""
    n, own = math.prod(domain.shape), tuple(noise.shape)
    shapes = [(*lead, *domain.shape) for k in (1, len(u)) for lead in ((), (k,), (k, 1))]
    if noise.numel() != 1 and own not in (*shapes, (n,)):
        raise ValueError(
            f"noise has shape {own}, but the domain has shape {domain.shape}. Give one number, one "
            f"for each point, or (batch, 1, *shape) for the batch of {len(u)}."
        )
    noise = noise.to(u.device, torch.float64)
    noise = noise.reshape(1, 1).expand(1, n) if noise.numel() == 1 else noise.reshape(-1, n)
    present = domain._presence()
    noise = noise if present is None else noise.where(present, 0)
    if not (is_fine := (noise >= 0) & noise.isfinite()).all():
        raise ValueError(
            f"noise contains {noise[~is_fine][0].item()}, but a standard deviation must be finite "
            "and at least 0. To train it safely, give it a positive map with parametrize."
        )
    return noise.square()

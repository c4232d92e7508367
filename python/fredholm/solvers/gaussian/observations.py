"""The data on one mesh, without absent points, and with repeats of a point merged."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .covariance import Covariance
from .dense import Dense
from .iterative import Iterative

MOST_EXACT = 6000  # points
_JITTER = 1e-6  # of the variance, which keeps the iteration for a smooth sample short
LEAST_NOISE = 1e-10  # of the kernel's variance. Below it, rounding decides the result.


class Observations(NamedTuple):
    x: Tensor
    values: Tensor
    noises: Tensor
    # What the repeats add to -2 log p: a sum of squares for each column, and a number.
    scatter: Tensor
    logs: Tensor


def system_of(covariance: Covariance, x: Tensor, noises: Tensor, tol: float) -> Dense | Iterative:
    if len(x) <= MOST_EXACT:
        return Dense(covariance, x, noises)
    return Iterative(covariance, x, noises, tol)


def floored(noises: Tensor, variances: Tensor) -> Tensor:
    sizes = variances.detach()
    return noises.maximum(LEAST_NOISE * sizes.maximum(1e-6 * sizes.mean()) + 1e-300)


def sorting(x: Tensor) -> Tensor:
    """The order of the points by all their coordinates."""
    order = torch.arange(len(x), device=x.device)
    for axis in x.unbind(1):
        order = order[axis[order].argsort(stable=True)]
    return order


def distinct(x: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct points, and the number of each point among them."""
    if x[:, 0].sort().values.diff().all():
        return x, torch.arange(len(x), device=x.device)
    order = sorting(x)
    is_new = torch.cat([x.new_ones(1, dtype=torch.bool), x[order].diff(dim=0).any(1)])
    return x[order[is_new]], torch.empty_like(order).scatter(0, order, is_new.cumsum(0) - 1)


def merged(x: Tensor, values: Tensor, noises: Tensor) -> Observations:
    """A point's repeats act as their weighted mean. Those that may move apart stay apart."""
    zero = x.new_zeros(())
    if len(x) == 0 or (x.requires_grad and torch.is_grad_enabled()):
        return Observations(x, values, noises, zero, zero)
    points, numbers = distinct(x)
    if len(points) == len(x):
        return Observations(x, values, noises, zero, zero)
    precisions = x.new_zeros(len(points)).index_add(0, numbers, 1 / noises)
    means = (
        x.new_zeros(len(values), len(points)).index_add(1, numbers, values / noises) / precisions
    )
    scatter = ((values - means[:, numbers]).square() / noises).sum(1)
    return Observations(
        points, means, 1 / precisions, scatter, noises.log().sum() + precisions.log().sum()
    )


def log_density(covariance: Covariance, data: Observations, count: int, tol: float) -> Tensor:
    """For each column, of `count` observations before the merge."""
    own = system_of(covariance, data.x, data.noises, tol).deviance(data.values)
    return -(own + data.scatter + data.logs + count * math.log(2 * math.pi)) / 2


def prior_samples(
    covariance: Covariance, x: Tensor, columns: int, noises: Tensor | None = None
) -> Tensor:
    """They carry a little white noise, which stays far below the `noises` that they will meet."""
    points, numbers = distinct(x)
    sizes = covariance.variances(points)
    jitter = _JITTER * sizes * (len(points) > MOST_EXACT)
    if noises is not None and len(noises) > 0:
        jitter = jitter.minimum(noises.min() / 100)
    system = system_of(covariance, points, floored(jitter, sizes), tol=1)
    return system.colored(torch.randn(columns, len(points), dtype=x.dtype, device=x.device))[
        :, numbers
    ]

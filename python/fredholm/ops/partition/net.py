"""Covers of a set of functions, by farthest points."""

import math
from typing import Literal, overload

import torch
from torch import Tensor

from ..._common.checks import check_count, check_positive, checked_finite
from ...domains import Domain
from ...domains.domain import check_one_mesh
from ..dispatch import backend, paths
from ..dispatch.choice import takes_cpu_kernels
from ..norms import Norm
from .metric import Metric, check_vectors

_LONGEST = 128  # numbers in a sample, beyond which a step is no longer mostly overhead


@overload
def epsilon_net(
    samples: Tensor,
    domain: Domain | None,
    radius: float | Tensor | None = None,
    *,
    norm: Norm = 2,
    count: int | None = None,
    start: int = 0,
    return_radii: Literal[False] = False,
) -> Tensor: ...


@overload
def epsilon_net(
    samples: Tensor,
    domain: Domain | None,
    radius: float | Tensor | None = None,
    *,
    norm: Norm = 2,
    count: int | None = None,
    start: int = 0,
    return_radii: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def epsilon_net(
    samples: Tensor,
    domain: Domain | None,
    radius: float | Tensor | None = None,
    *,
    norm: Norm = 2,
    count: int | None = None,
    start: int = 0,
    return_radii: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The indices of samples that serve as centres: each is the farthest from those before it.

    It stops when every sample is nearer than `radius` to a centre, when there are `count` centres,
    or when only duplicates are left. The net covers these samples, not all that are like them.

    Args:
        samples, domain, norm: as in `fh.distances`.
        start: the first centre's index.
        return_radii: also give the covering radii. Entry k is the largest distance of a sample from
            the first k + 1 centres, so those cover the samples with any radius above it.

    >>> fh.epsilon_net(torch.tensor([[0.0], [1.0], [3.0], [8.0]]), None, 2, return_radii=True)
    (tensor([0, 3, 2]), tensor([8., 3., 1.]))
    """
    check_vectors("samples", samples, domain)
    check_one_mesh("samples", domain)
    if len(samples) == 0:
        raise ValueError(f"samples has shape {tuple(samples.shape)}. Give at least one sample.")
    if check_count("start", start, least=0) >= len(samples):
        raise ValueError(f"start is {start}, but there are only {len(samples)} samples.")
    most = len(samples) if count is None else check_count("count", count)
    metric = Metric(domain, norm, samples)
    points = metric.embed(samples.detach()).detach().contiguous()
    checked_finite("samples", points)
    # Other kernels round differently, and must still find every sample inside.
    slack = 1 - 256 * torch.finfo(points.dtype).eps
    radius = radius.tolist() if isinstance(radius, Tensor) else radius  # type: ignore[assignment]
    enough = 0 if radius is None else check_positive("radius", radius) * slack
    is_short = points[0].numel() <= _LONGEST and norm == 2 and takes_cpu_kernels("farthest", points)
    farthest = _in_one_call if is_short and points.numel() > 0 else _step_by_step
    with torch.no_grad():
        chosen, radii = farthest(metric, points, int(start), min(most, len(points)), enough)
    return (chosen, radii) if return_radii else chosen


def _step_by_step(
    metric: Metric, points: Tensor, index: int, most: int, enough: float
) -> tuple[Tensor, Tensor]:
    indices: list[int] = []
    radii, nearest = [], points.new_full((len(points),), torch.inf)
    while len(indices) < most:
        indices.append(index)
        nearest = nearest.minimum(metric.between(points, points[index : index + 1])[:, 0])
        index = int(nearest.argmax())
        radii.append(float(nearest[index]))
        if radii[-1] == 0 or radii[-1] < enough:
            break
    return torch.tensor(indices, device=points.device), points.new_tensor(radii)


def _in_one_call(
    metric: Metric, points: Tensor, start: int, most: int, enough: float
) -> tuple[Tensor, Tensor]:
    """Scaled by a power of two, so that no square overflows and small ones keep their room."""
    weights, root = metric.measure(points)
    top, heaviest = (float(t.abs().max()) or 1.0 for t in (points, weights))
    scale = 2.0 ** max(-900, min(900, 50 - math.frexp(top)[1]))
    x = (points.flatten(1).T.double() * scale).to(points.dtype).contiguous()
    unit = math.sqrt(heaviest) * root / scale
    indices, radii = x.new_full((most,), -1, dtype=torch.int64), x.new_empty(most)
    paths.record("farthest", "native")
    arrays = (x, (weights / heaviest).contiguous(), indices, radii)
    backend.call("farthest", x, *arrays, *x.shape, most, start, enough / unit)
    count = int((indices >= 0).sum())
    return indices[:count], (radii[:count].double() * unit).to(points.dtype)

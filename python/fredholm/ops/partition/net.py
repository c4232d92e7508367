"""Covers of a set of functions, by farthest points."""

from typing import Literal, overload

import torch
from torch import Tensor

from ..._common.checks import check_count, check_positive, checked_finite
from ...domains import Domain
from ...domains.domain import check_one_mesh
from ..norms import Norm
from .metric import Metric, check_vectors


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
    indices: list[int] = []
    radii, index = [], int(start)
    nearest = points.new_full((len(points),), torch.inf)
    with torch.no_grad():
        while len(indices) < most:
            indices.append(index)
            nearest = nearest.minimum(metric.between(points, points[index : index + 1])[:, 0])
            index = int(nearest.argmax())
            radii.append(float(nearest[index]))
            if radii[-1] == 0 or radii[-1] < enough:
                break
    chosen = torch.tensor(indices, device=samples.device)
    return (chosen, points.new_tensor(radii)) if return_radii else chosen

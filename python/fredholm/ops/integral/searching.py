"""`find_neighbors`, and the searches between the two sides of an integral."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._common.checks import check_count, check_positive
from ...domains import Domain
from ..search.nearest import nearest
from ..search.periodic import Box, search_periodic
from ..search.radius import search
from .edge_lists import like_points
from .neighbors import Facts, Neighbors, built, for_each_sample
from .sides import Side, count_samples, side_of

Periodic = bool | Sequence[bool]

_MOST_COUNT = 1 << 62  # an op's integers have 64 bits


def find_neighbors(
    domain: Domain,
    radius: float | None = None,
    *,
    query: Domain | None = None,
    count: int | None = None,
    periodic: Periodic = False,
) -> Neighbors:
    """The domain's points near each query point, for `kernel_integral(neighbors=)`.

    With `radius`, they are all points within that distance, in no particular order. With `count`,
    they are that many nearest ones, or fewer if there are fewer, and within `radius` if both are
    given. Those come nearest first, and of two at the same distance the earlier comes first.

    A point counts as its own neighbour. Absent points have no neighbours and are nobody's. The time
    is about linear in the points and the pairs, however the points cluster. The result lies on the
    points' device.

    Args:
        periodic: as in `fh.kernel_integral`. A sum over the result is periodic too.

    >>> fh.find_neighbors(fh.Grid(4, rule="left"), 0.25).offsets
    tensor([ 0,  2,  5,  8, 10])
    >>> fh.find_neighbors(fh.Grid(4, rule="left"), count=2).indices
    tensor([0, 1, 1, 0, 2, 1, 3, 2])
    """
    like = like_points(domain, query)
    if radius is None and count is None:
        raise ValueError("radius and count are both None. Give one of them, or both.")
    radius = None if radius is None else check_positive("radius", radius)
    count = None if count is None else check_count("count", count)
    sources = side_of(domain, like)
    queries = sources if query is None or query is domain else side_of(query, like)
    with torch.no_grad():
        box = box_of(domain, checked_periodic(periodic))
    return neighbors_of(queries, sources, radius, count, box)


def checked_periodic(periodic: Any) -> bool | tuple[bool, ...]:
    if isinstance(periodic, bool):
        return periodic
    flags = periodic.tolist() if isinstance(periodic, np.ndarray | np.bool_ | Tensor) else periodic
    if isinstance(flags, tuple | list) and all([isinstance(one, bool) for one in flags]):
        return tuple(flags) if any(flags) else False
    if not isinstance(flags, bool):
        raise TypeError(
            f"periodic is {periodic!r}, but it must be True, False, or one of them for each axis. "
            "The periods are the sides of the domain's bounds."
        )
    return flags


def box_of(domain: Domain, periodic: bool | tuple[bool, ...]) -> Box | None:
    if not periodic:
        return None
    if domain.bounds is None:
        raise ValueError(
            f"periodic is {periodic}, but the domain {domain} has no bounds, whose sides are the "
            "periods. Build it with bounds=."
        )
    if domain._bounds_need_gradient and torch.is_grad_enabled():
        raise ValueError(
            f"bounds is a tensor that needs a gradient, but the periods {domain.bounds} are plain "
            "numbers. Put the points in the unit box, and scale x - y inside the kernel."
        )
    flags = (True,) * len(domain.bounds) if periodic is True else periodic
    if len(flags) != len(domain.bounds):
        raise ValueError(
            f"periodic is {periodic}, but the domain has {len(domain.bounds)} axes. Give one flag "
            "for each."
        )
    periods = [(high - low) * flag for (low, high), flag in zip(domain.bounds, flags, strict=True)]
    return Box(tuple([low for low, _ in domain.bounds]), tuple(periods))


def neighbors_of(
    queries: Side, sources: Side, radius: float | None, count: int | None, box: Box | None
) -> Neighbors:
    if count is not None:
        count, (queries, sources) = min(count, _MOST_COUNT), _with_own_meshes(queries, sources)
    clouds = _searched(queries, sources)
    if box is not None:
        offsets, indices = search_periodic(*clouds, count, radius, *box)
    else:
        offsets, indices = (
            search(*clouds, radius) if count is None else nearest(*clouds, count, radius)
        )
    # A point need not be among the nearest of its own nearest.
    is_symmetric, (meshes, n) = count is None and queries is sources, clouds[1].shape[:2]
    periods = (0.0,) * sources.points.shape[2] if box is None else box.periods
    flags = tuple([period > 0 for period in periods])
    return built(offsets, indices, Facts(meshes * n, meshes, is_symmetric, flags))


def _with_own_meshes(queries: Side, sources: Side) -> tuple[Side, Side]:
    """With a mesh for each sample that has weights of its own. The sources that it lacks would
    otherwise take places among its nearest.
    """
    own, other = (count_samples(side.points, side.weights) for side in (queries, sources))
    if own != other and 1 not in (own, other):
        raise ValueError(
            f"domain has weights for {other} samples and query for {own}, but each must have one "
            "or the same number."
        )
    samples = count_samples(sources.present, queries.points, sources.points)
    return for_each_sample(queries, sources, samples)


def _searched(queries: Side, sources: Side) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The points of both sides, and then their masks."""
    meshes = count_samples(queries.points, sources.points)

    def cloud(side: Side) -> tuple[Tensor, Tensor]:
        x, present = side.points.detach().expand(meshes, -1, -1), side.anywhere
        x = x if x.device.type == "mps" else x.double()
        if present is None:
            return x, torch.ones_like(x[..., 0], dtype=torch.bool)
        return x, present[..., 0].expand(meshes, -1)

    y, y_present = cloud(sources)
    x, x_present = (y, y_present) if queries is sources else cloud(queries)
    return x, y, x_present, y_present

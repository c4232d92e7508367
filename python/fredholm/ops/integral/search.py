"""The radius search by a cell list, and the reversal of its graph.

A graph covers all meshes at once: queries and sources count through them.
"""

import itertools
import math

import torch
from torch import Tensor

from ...domains.tiles import exact_distances, tiles
from .. import backend, paths

MAX_EDGES = 1 << 32
_MAX_CELLS = 1 << 20  # per axis


@torch.library.custom_op("fredholm::search", mutates_args=())
def search(
    x: Tensor, y: Tensor, x_present: Tensor, y_present: Tensor, radius: float
) -> tuple[Tensor, Tensor]:
    """Offsets and indices of the present pairs with |x - y| <= radius, for (meshes, points, d)."""
    if (
        x.dim() != 3
        or y.shape[::2] != x.shape[::2]
        or x.dtype != y.dtype
        or (x_present.shape, y_present.shape) != (x.shape[:2], y.shape[:2])
    ):
        raise ValueError(
            f"x and y have shapes {tuple(x.shape)} and {tuple(y.shape)}, which do not suit each "
            "other or their masks."
        )
    for name, points in (("query", x), ("domain", y)):
        if not points.isfinite().all():
            raise ValueError(
                f"the {name} has a point that is not finite. Give that point the weight 0."
            )
    if x.numel() == 0 or y.numel() == 0:
        return _offsets(x.new_zeros(x.shape[0] * x.shape[1], dtype=torch.int64), radius)[
            0
        ], x.new_zeros(0, dtype=torch.int64)
    native = paths.forced != "reference" and backend.serves(x.device)
    paths.record("search", "native" if native else "reference")
    return (_native if native else _reference)(x, y, x_present, y_present, radius)


@search.register_fake
def _(
    x: Tensor, y: Tensor, x_present: Tensor, y_present: Tensor, radius: float
) -> tuple[Tensor, Tensor]:
    edges = torch.library.get_ctx().new_dynamic_size()
    return x.new_empty(x.shape[0] * x.shape[1] + 1, dtype=torch.int64), x.new_empty(
        edges, dtype=torch.int64
    )


def _offsets(counts: Tensor, radius: float) -> tuple[Tensor, int]:
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    edges = int(offsets[-1])
    _check_edges(edges, radius)
    return offsets, edges


def _check_edges(edges: float, radius: float) -> None:
    if edges > MAX_EDGES:
        raise ValueError(
            f"radius is {radius:g}, which joins {edges:.2g} pairs or more; the limit is 2**32. Use "
            "a smaller radius, or none: a sum over all pairs stores nothing for them."
        )


def _reference(
    x: Tensor, y: Tensor, x_present: Tensor, y_present: Tensor, radius: float
) -> tuple[Tensor, Tensor]:
    counts, indices = [], []
    for mesh, piece in itertools.product(range(len(x)), tiles(x.shape[1], y.shape[1])):
        near = exact_distances(x[mesh, piece], y[mesh]) <= radius
        near &= x_present[mesh, piece, None] & y_present[mesh]
        counts.append(near.sum(1))
        indices.append(near.nonzero()[:, 1] + mesh * y.shape[1])
    return _offsets(torch.cat(counts), radius)[0], torch.cat(indices)


def _cells(points: Tensor, present: Tensor, width: float, axes: int) -> tuple[Tensor, list[int]]:
    """Each point's cell number, or a negative one if it is absent, and the strides of the numbers.

    Cells are at least `width` wide on the longest axes, with an empty one at each end.
    """
    low, high = points.aminmax(dim=1, keepdim=True)
    extents, longest = (high - low).amax((0, 1)).topk(min(axes, points.shape[2]))
    most = min(_MAX_CELLS, int((2**61 / len(points)) ** (1 / len(longest))) - 4)
    sizes = (extents / most).clamp(min=width)
    counts = [int(count) + 4 for count in (extents / sizes).tolist()]
    strides = [math.prod(counts[axis:]) for axis in range(len(counts) + 1)]
    places = ((points - low)[..., longest] / sizes).long() + 1
    cells = (places * places.new_tensor(strides[1:])).sum(2)
    cells += torch.arange(len(points), device=points.device)[:, None] * strides[0]
    return torch.where(present, cells, -1), strides[1:]


def _native(
    x: Tensor, y: Tensor, x_present: Tensor, y_present: Tensor, radius: float
) -> tuple[Tensor, Tensor]:
    both, present = torch.cat([x, y], 1).double(), torch.cat([x_present, y_present], 1)
    sizes = [x.shape[1], y.shape[1]]
    if len(x) * sizes[0] * sizes[1] > MAX_EDGES:
        _check_edges(_surely_near(both, present, sizes, radius), radius)
    # A little wider than the radius, so that rounding cannot put a neighbour two cells away.
    cells, strides = _cells(both, present, radius * (1 + 1e-6), 3)
    (x_cells, x_order), (y_cells, y_order) = (
        part.flatten().sort(stable=True) for part in cells.split(sizes, 1)
    )
    shifts = [
        sum(step * stride for step, stride in zip(steps, strides, strict=False)) - 1
        for steps in itertools.product((-1, 0, 1), repeat=len(strides) - 1)
    ]
    arrays = (
        x.flatten(0, 1)[x_order].contiguous(),
        y.flatten(0, 1)[y_order].contiguous(),
        x_cells,
        y_cells,
        x_order,
        y_order,
    )
    rest = (x.new_full((1,), radius), len(x_order), len(y_order), x.shape[2], shifts)
    counts = torch.empty_like(x_order)
    backend.call("search", x, *arrays, counts, None, *rest)
    offsets, edges = _offsets(counts, radius)
    indices = offsets.new_empty(edges)
    if edges > 0:
        backend.call("search", x, *arrays, offsets, indices, *rest)
    return offsets, indices


def _surely_near(both: Tensor, present: Tensor, sizes: list[int], radius: float) -> float:
    """A quick lower bound on the edges: the pairs within boxes whose diagonal is the radius."""
    boxes = ((both - both.amin(1, keepdim=True)) * (both.shape[2] ** 0.5 / radius)).floor()
    owner = torch.arange(len(both), device=both.device)[:, None].expand_as(present)
    for place in boxes.unbind(2):
        owner = (owner * present.numel() + place.unique(return_inverse=True)[1]).unique(
            return_inverse=True
        )[1]
    queries, sources = (
        part[mask].bincount(minlength=present.numel()).double()
        for part, mask in zip(owner.split(sizes, 1), present.split(sizes, 1), strict=True)
    )
    return float(queries @ sources)


@torch.library.custom_op("fredholm::reverse_graph", mutates_args=())
def reverse_graph(offsets: Tensor, indices: Tensor, sources: int) -> tuple[Tensor, Tensor]:
    """The same edges, listed for each source."""
    ordered, order = indices.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(sources + 1, device=indices.device))
    return starts, torch.repeat_interleave(offsets.diff(), output_size=len(indices))[order]


@reverse_graph.register_fake
def _(offsets: Tensor, indices: Tensor, sources: int) -> tuple[Tensor, Tensor]:
    return offsets.new_empty(sources + 1), torch.empty_like(indices)

"""The radius search, and the reversal of its graph.

A graph covers all meshes at once: queries and sources count through them. A search waits for the
device once, to learn the number of pairs. Its checks are read in the same copy.
"""

import math
from typing import cast

import torch
from torch import Tensor

from ..._common.checks import WAITING
from ..dispatch import paths, trial
from .cell_list import AllPairs, CellList, agrees_with_twin, surely_near

MAX_EDGES = 1 << 32


def reach_of(x: Tensor, y: Tensor, radius: float) -> Tensor:
    """A little more than the radius, as (1,), for (meshes, points, d). It keeps nodes that lie
    exactly a radius apart, however their coordinates were rounded.
    """
    sizes = [usual_size(t.detach()) for t in (x, y) if t.numel() > 0]
    rounding = 2.0**-50 * torch.stack([x.new_zeros(()), *sizes]).amax(0, keepdim=True)
    return radius + rounding.nan_to_num(0).clamp(1e-11 * radius, radius / 128)


def usual_size(points: Tensor) -> Tensor:
    """The largest coordinate, unless it is an outlier's, which must not widen the others' reach."""
    sizes = points.abs().amax(2)
    places = torch.arange(32, device=points.device) * (points.shape[1] - 1) // 31
    upper_quartile = sizes[:, places].sort(dim=1).values[:, 24]
    return sizes.amax().minimum(4 * upper_quartile.amax())


def check_shapes(x: Tensor, y: Tensor, x_present: Tensor, y_present: Tensor) -> None:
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


def check_finite(x_finite: int, y_finite: int) -> None:
    if not (x_finite and y_finite):
        raise ValueError(
            f"the {'domain' if x_finite else 'query'} has a point that is not finite. Give "
            "that point the weight 0."
        )


def unknown_graph(x: Tensor) -> tuple[Tensor, Tensor]:
    """What a search from the queries x gives while it is traced."""
    offsets = x.new_empty(x.shape[0] * x.shape[1] + 1, dtype=torch.int64)
    return offsets, offsets.new_empty(torch.library.get_ctx().new_dynamic_size())


@torch.library.custom_op("fredholm::search", mutates_args=(), tags=WAITING)
def search(
    x: Tensor, y: Tensor, x_present: Tensor, y_present: Tensor, radius: float
) -> tuple[Tensor, Tensor]:
    """Offsets and indices of the present pairs with |x - y| <= radius, for (meshes, points, d)."""
    check_shapes(x, y, x_present, y_present)
    reach, unit = reach_of(x, y, radius), 2.0 ** (math.frexp(radius)[1] - 1)
    if x.dtype == torch.float64 and not 1e-100 < unit < 1e100:  # or squares would leave the range
        x, y, reach = x / unit, y / unit, reach / unit
    pending = _Search(x, y, x_present, y_present, radius, reach)
    pending.wait()
    return pending.graph()


@search.register_fake
def _(
    x: Tensor, y: Tensor, x_present: Tensor, y_present: Tensor, radius: float
) -> tuple[Tensor, Tensor]:
    return unknown_graph(x)


@torch.library.custom_op("fredholm::search_with_rim", mutates_args=(), tags=WAITING)
def search_with_rim(
    x: Tensor, y: Tensor, radius: float, doubt: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For (points, d) that are not empty, where a squared distance is uncertain by `doubt`.

    It gives the offsets and indices of all pairs that may lie within the radius, the queries with
    a pair that may not, and the most pairs that one of those has.
    """
    present = [t.new_ones(1, len(t), dtype=torch.bool) for t in (x, y)]
    # If the doubt exceeds the radius, the inner one is NaN, and no pair lies within that.
    inner, outer = ((radius**2 + share * doubt).sqrt().view(1) for share in (-1, 2))
    pending = _Search(x[None], y[None], present[0], present[1], radius, outer)
    on_rim = pending.counts > pending.finder.counts(inner)
    count, most = pending.wait(on_rim.sum(), (pending.counts * on_rim).max())
    rim = on_rim.to(torch.uint8).argsort(descending=True, stable=True)[:count]
    return *pending.graph(), rim, most


@search_with_rim.register_fake
def _(x: Tensor, y: Tensor, radius: float, doubt: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    (offsets, indices), unknown = unknown_graph(x[None]), torch.library.get_ctx().new_dynamic_size
    return offsets, indices, offsets.new_empty(unknown()), cast("int", unknown())


class _Search:
    """Counts each query's sources within `reach`, which errors call `radius`."""

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        x_present: Tensor,
        y_present: Tensor,
        radius: float,
        reach: Tensor,
    ) -> None:
        self.radius, self.reach, self.edges = radius, reach, 0
        self.finite = [t.isfinite().all() for t in (x, y)]
        self.least = x.new_zeros((), dtype=torch.int64)
        is_empty = x.numel() == 0 or y.numel() == 0
        is_native = trial.verified("search", x, lambda: agrees_with_twin(x))
        if not is_empty:
            paths.record("search", "native" if is_native else "reference")
            if is_native and len(x) * x.shape[1] * y.shape[1] > MAX_EDGES:
                self.least = surely_near(x, y, x_present, y_present, reach, y.shape[1])
        # A search that will be refused has no queries, so that it takes no time.
        x_present = x_present & (self.finite[0] & self.finite[1] & (self.least <= MAX_EDGES))
        self.finder = (
            CellList(x, y, x_present, y_present, reach)
            if is_native and not is_empty
            else AllPairs(x, y, x_present, y_present)
        )
        if isinstance(self.finder, CellList) and len(x) * x.shape[1] * y.shape[1] > MAX_EDGES:
            self.least = self.least.maximum(self.finder.give_up_beyond(MAX_EDGES, reach))
        self.counts = self.finder.counts(reach)
        self.offsets = torch.nn.functional.pad(self.counts.cumsum(0), (1, 0))

    def wait(self, *wanted: Tensor) -> list[int]:
        """Raises if the search is refused, and otherwise reads the `wanted` integers too."""
        numbers = [*self.finite, self.offsets[-1].maximum(self.least), *wanted]
        x_finite, y_finite, self.edges, *values = torch.stack(numbers).tolist()
        check_finite(x_finite, y_finite)
        if self.edges > MAX_EDGES:
            raise ValueError(
                f"radius is {self.radius:g}, which joins about {self.edges:.2g} pairs or more; "
                "the limit is 2**32. Use a smaller radius, or none: a sum over all pairs stores "
                "nothing for them."
            )
        return values

    def graph(self) -> tuple[Tensor, Tensor]:
        indices = self.offsets.new_empty(self.edges)
        if self.edges > 0:
            self.finder.fill(self.reach, self.offsets, indices)
        return self.offsets, indices


@torch.library.custom_op("fredholm::reverse_graph", mutates_args=())
def reverse_graph(offsets: Tensor, indices: Tensor, sources: int) -> tuple[Tensor, Tensor]:
    """The same edges, listed for each source."""
    ordered, order = indices.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(sources + 1, device=indices.device))
    return starts, torch.repeat_interleave(offsets.diff(), output_size=len(indices))[order]


@reverse_graph.register_fake
def _(offsets: Tensor, indices: Tensor, sources: int) -> tuple[Tensor, Tensor]:
    return offsets.new_empty(sources + 1), torch.empty_like(indices)

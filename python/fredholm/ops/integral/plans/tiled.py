"""Any kernel, called as written on one tile of pairs at a time."""

from torch import Tensor

from ...._common.checks import working_dtype
from ....kernels.description import Description
from ...dispatch import paths
from ..abel import abel_sum
from ..geometry import Geometry
from ..pairs import Pairs
from ..sides import Side
from ..tiled import integrand_sum, tiled_sum
from .base import Plan


class TiledPlan(Plan):
    sums_per_matrix = 1

    def __init__(
        self,
        description: Description,
        geometry: Geometry,
        precision: str,
        reason: str | None = None,
    ) -> None:
        super().__init__(description, geometry, precision)
        self.reason = reason  # why the kernel is not fused

    def _sum(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        u, geometry = sources.u, self.geometry
        assert u is not None
        paths.record("kernel_integral", "tiled", self.reason)
        tile_sum = integrand_sum(self.on_pairs(u.dtype), self.description.kernel._multiplies)
        width = self.pair_width(u.shape[2])
        if geometry.alpha is not None:
            dtype = working_dtype(u.dtype)
            tile_sum = abel_sum(tile_sum, geometry.alpha, dtype, geometry.placed(dtype))
            width *= 2
        return tiled_sum(tile_sum, queries, sources, pairs, width)

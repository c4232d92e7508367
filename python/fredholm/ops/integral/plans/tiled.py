"""Any kernel, called as written on one tile of pairs at a time."""

from torch import Tensor

from ..abel import abel_sum
from ..pairs import Pairs
from ..sides import Side
from ..tiled import integrand_sum, tiled_sum
from .base import Plan


class TiledPlan(Plan):
    def _sum(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        u, geometry = sources.u, self.geometry
        assert u is not None
        tile_sum = integrand_sum(self.on_pairs(u.dtype), self.description.kernel._multiplies)
        width = self.pair_width(u.shape[2])
        if geometry.alpha is not None:
            placed = geometry.placed(u.dtype)
            tile_sum, width = abel_sum(tile_sum, geometry.alpha, u.dtype, placed), 2 * width
        return tiled_sum(tile_sum, queries, sources, pairs, width)

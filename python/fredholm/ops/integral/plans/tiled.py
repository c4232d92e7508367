"""Any kernel, called as written on one tile of pairs at a time."""

import functools

import torch
from torch import Tensor

from ...._common.checks import real_part, working_dtype
from ....kernels.description import Description
from ...dispatch import paths
from ...formula.special import Refusing
from ...pairs import MOST_IN_TILE, Pairs
from ..abel import abel_sum
from ..geometry import Geometry
from ..inspection import findings, inspect, is_due
from ..reductions import finished
from ..sides import Side
from ..tiled import tiled_sum
from .base import Course, Plan


class TiledPlan(Plan):
    """`reason` says why the kernel is not fused."""

    usual = Course("tiled", sums_per_matrix=1)

    def __init__(
        self,
        description: Description,
        geometry: Geometry,
        precision: str,
        why_exact: str | None = None,
        reason: str | None = None,
    ) -> None:
        super().__init__(description, geometry, precision, why_exact)
        self.reason = reason

    def course(self, u: Tensor, u_query: Tensor | None = None) -> Course:
        return self.usual._replace(reason=self.reason)

    def inspect(self, like: Tensor) -> None:
        """Raises if the kernel mixes pairs."""
        if is_due(kernel := self.description.kernel, self.geometry, like):
            u = real_part(like).detach().to(working_dtype(like.dtype)).flatten(2).nan_to_num()
            function, edges = self.on_pairs(u.dtype), self.geometry.edge_values
            if edges is not None:
                function = functools.partial(
                    function, edge=edges[:1, :1, None].detach().nan_to_num()
                )
            inspect(kernel, function, self.geometry, u.mT, self._g)

    def _sum(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        return self._in_tiles(queries, sources, pairs, self.reason)

    def _in_tiles(self, queries: Side, sources: Side, pairs: Pairs, reason: str | None) -> Tensor:
        u, geometry = sources.u, self.geometry
        assert u is not None
        if geometry.inspect is not None:
            geometry.inspect()
        if not (found := findings(self.description.kernel, geometry)).fits_lists:
            raise ValueError(
                "the kernel runs in tiles, where causal, radius and skip_self give it x and y as "
                "lists of pairs, but its result then has another shape. Let x and y broadcast, and "
                "pass a value for each point as a further coordinate or channel."
            )
        paths.record("kernel_integral", "tiled", reason)
        tile_sum = self._tile_sum(self.on_pairs(u.dtype))
        if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
            self._check_derivatives(queries, sources)
        width = self.pair_width(u.shape[2])
        if self.reduction is not None:
            out = tiled_sum(tile_sum, queries, sources, pairs, 2 * width, is_additive=False)
            return finished(self.reduction, out)
        if geometry.alpha is not None:
            dtype = working_dtype(u.dtype)
            tile_sum = abel_sum(tile_sum, geometry.alpha, dtype, geometry.placed(dtype))
            width *= 2
        most = MOST_IN_TILE // max(1, min(width, found.width) * len(u))
        if pairs.offsets is not None or most == MOST_IN_TILE or u.shape[1] <= most:
            return tiled_sum(tile_sum, queries, sources, pairs, width)
        # Even one query with all sources is too much for so wide a function.
        parts = (slice(first, first + most + 1) for first in range(0, u.shape[1], most + 1))
        sums = [tiled_sum(tile_sum, queries, *_some(sources, pairs, part), width) for part in parts]
        return sum(sums[1:], sums[0])

    def _check_derivatives(self, queries: Side, sources: Side) -> None:
        """On one pair, whose value the compiler then drops."""
        assert sources.u is not None
        if (
            self.description.is_users
            and self.description.network is None
            and not self.description.reads_edges
        ):
            given = (queries.points, sources.points, queries.u, sources.u)
            x, y, u_x, u_y = (None if t is None else t[:, :1, None] for t in given)
            with Refusing():
                self.on_pairs(sources.u.dtype)(x, y, u_x, u_y)


def _some(sources: Side, pairs: Pairs, part: slice) -> tuple[Side, Pairs]:
    keys = None if pairs.source_keys is None else pairs.source_keys[:, part]
    places = pairs.places and (pairs.places[0], pairs.places[1][:, part])
    own = Side._make([None if t is None else t[:, part] for t in sources])
    return own, pairs._replace(source_keys=keys, places=places)

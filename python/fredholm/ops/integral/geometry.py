"""The points of an integral, and the pairs of them over which it runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._common.checks import holds, working_dtype
from ...domains import Domain
from ...domains.axes.rules import POLYNOMIAL_RULES
from ...domains.padding import filled
from ...domains.rounding import nan_if_merged
from ...kernels.description import Description
from ..pairs import Pairs
from ..search.periodic import Box
from .abel import abel_keys, check_abel
from .causal import causal_keys
from .coincidence import joined
from .near.correction import Entries, Stencil
from .neighbors import Neighbors, restricted, sides_for
from .searching import box_of, neighbors_of
from .sides import Side, centred, count_samples, side_of


class Reach(NamedTuple):
    """The caller's choice of pairs, and of what is done over them. With `radius` or `nearest`,
    `neighbors` must be what that search finds.
    """

    causal: bool | str = False
    radius: float | None = None
    neighbors: Neighbors | None = None
    skip_self: bool = False
    nearest: int | None = None  # how many
    periodic: bool | tuple[bool, ...] = False
    reduce: str = "sum"
    singular: bool = False


class Tolerance(NamedTuple):
    tol: float  # the relative L2 error that a sum may have
    uses: int = 1  # how many sums share its set-up


class Demands(NamedTuple):
    """All that a geometry must know of its kernel."""

    has_layer: bool
    is_layer: bool  # and nothing else, so that it is 0 at x = y
    reads_normals: bool
    is_singular: bool
    is_softmax: bool
    may_centre: bool  # whether it sees only x - y
    is_function: bool  # any code, in which a short wave may lose digits far from the origin

    @staticmethod
    def of(description: Description) -> "Demands":
        return Demands(
            description.layer is not None or description.holds_layer,
            description.layer is not None,
            description.reads_normals,
            description.is_singular,
            description.is_normalised,
            description.is_number_of_gap,
            description.is_users and description.network is None,
        )


class Geometry(NamedTuple):
    queries: Side
    sources: Side  # with the kernel's gain in the weights, which go with the keys
    keys: Pairs
    neighbors: Neighbors | None
    skip_self: bool
    may_centre: bool
    in_float64: bool  # whether the kernel needs its coordinates so
    volume: Tensor | None  # by which the weights were divided, if that changes the result
    normals: Tensor | None  # of the sources, if the kernel reads them
    box: Box | None  # if it is periodic
    reduce: str
    totals: Tensor | None = None  # for a mean, like the queries' weights: those of each one's pairs
    edge_values: Tensor | None = None  # as `Pairs` has them
    has_cell_shares: bool = False  # whether causal keys or weights depend on the nodes' cells
    grid: Domain | None = None  # if both sides are all its nodes, and those have equal steps
    alpha: Tensor | None = None  # the exponent of a singular factor, whose weights are cells
    correction: Entries | Stencil | None = None  # without the kernel's gain
    stand_ins: Tensor | None = None  # the queries' `places`, if some take that of a close source
    tolerance: Tolerance | None = None
    inspect: Callable[[], None] | None = None  # the kernel on the whole of which this is a part

    @property
    def dimension(self) -> int:
        return self.sources.points.shape[2]

    @property
    def is_symmetric(self) -> bool:
        """Whether there is a graph, and it is its own reverse."""
        return self.neighbors is not None and self.neighbors._facts.is_symmetric

    @property
    def has_all_pairs(self) -> bool:
        return self.neighbors is None and self.keys.query_keys is None

    @property
    def joined_meshes(self) -> int:
        """How many a graph counts through."""
        points = (self.queries.points, self.sources.points)
        return 1 if self.neighbors is None else count_samples(*points)

    def reduction(self, description: Description) -> str | None:
        """What takes the place of a sum of the kernel's terms."""
        if description.is_score:
            return "softmax"
        return None if self.reduce in ("sum", "mean") else self.reduce

    def places(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """From the kernel's coordinates to numbers that are equal where two points coincide."""
        if self.box is None and self.stand_ins is None:
            return x.detach(), y.detach()[..., : self.dimension]
        own = self.queries.points.detach() if self.stand_ins is None else self.stand_ins
        other = self.sources.points.detach()
        other = other if self.stand_ins is None else other.to(own.dtype)
        return (
            (own, other) if self.box is None else (self.box.wrapped(own), self.box.wrapped(other))
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        """The meshes, the queries and the sources."""
        meshes = count_samples(*self.queries, *self.sources)
        return meshes, self.queries.points.shape[1], self.sources.points.shape[1]

    def placed(self, dtype: torch.dtype) -> torch.dtype:
        """The precision of the coordinates, for values in `dtype`."""
        return torch.float64 if self.in_float64 else working_dtype(dtype)

    def coordinates(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """x and y as the kernel gets them."""
        x, y, dtype = self.queries.points, self.sources.points, self.placed(dtype)
        return centred(x, y, dtype) if self.may_centre else (x.to(dtype), y.to(dtype))

    def with_parameters(self, description: Description, like: Tensor) -> "Geometry":
        """With the kernel's gain and exponent as they are now."""
        geometry, gain, sources = self, description.gain, self.sources
        if description.exponent is not None:
            geometry = geometry._replace(alpha=description.exponent(like))
        if gain is None or self.reduction(description) is not None:  # whose values take it
            return geometry
        gain = gain.reshape(-1, 1, 1).to(sources.weights) if isinstance(gain, Tensor) else gain
        return geometry._replace(sources=sources._replace(weights=sources.weights * gain))

    def with_normals(self, y: Tensor) -> Tensor:
        """Normals travel as more coordinates of the sources, until `Plan.on_pairs` parts them."""
        if self.normals is None:
            return y
        return torch.cat(torch.broadcast_tensors(y, self.normals.to(y.dtype)), 2)

    def detached(self) -> "Geometry":
        """A copy without gradients, which stays as it is if the points move before backward."""
        points, weights = self.sources[:2]
        sources = self.sources._replace(
            points=points.detach().clone(), weights=weights.detach().clone()
        )
        is_shared = self.queries.points is self.sources.points
        points = sources.points if is_shared else self.queries.points.detach().clone()
        queries, correction = Side(points, *self.queries[1:]), self.correction
        return self._replace(
            queries=queries, sources=sources, correction=correction and correction.detached()
        )

    def part(
        self, rows: slice | Tensor, columns: slice | Tensor, meshes: slice | None = None
    ) -> "Geometry":
        queries = Side._make([_taken(t, rows) for t in self.queries])
        sources = Side._make([_taken(t, columns) for t in self.sources])
        keys = Pairs(_taken(self.keys.query_keys, rows), _taken(self.keys.source_keys, columns))
        found = self.neighbors and restricted(self.neighbors, rows, columns, meshes or slice(None))
        return self._replace(
            queries=queries,
            sources=sources,
            keys=keys,
            neighbors=found,
            normals=_taken(self.normals, columns),
            totals=_taken(self.totals, rows),
            correction=self.correction
            and self.correction.entries(rows).part(rows, columns, slice(None), self.shape),
            stand_ins=_taken(self.stand_ins, rows),
            grid=self.grid
            if all(type(t) is slice and t == slice(None) for t in (rows, columns))
            else None,
        )

    def of_samples(self, rows: slice) -> "Geometry":
        def own(t: Any) -> Any:
            return t if t is None or len(t) == 1 else t[rows]

        chosen = self._replace(
            queries=Side._make(map(own, self.queries)),
            sources=Side._make(map(own, self.sources)),
            keys=Pairs(*map(own, self.keys[:2])),
            normals=own(self.normals),
            correction=self.correction
            and self.correction.entries().part(slice(None), slice(None), rows, self.shape),
            stand_ins=own(self.stand_ins),
        )
        return chosen.part(slice(None), slice(None), rows)


def _taken(t: Tensor | None, index: slice | Tensor) -> Any:
    if t is None:
        return None
    return t[:, index] if isinstance(index, slice) else t.take_along_dim(index[..., None], 1)


def geometry_of(
    demands: Demands,
    domain: Domain,
    query: Domain,
    like: Tensor,
    reach: Reach,
    volume: Tensor | None = None,
) -> Geometry:
    causal, radius, neighbors = reach.causal, reach.radius, reach.neighbors
    sources = side_of(domain, like, volume)
    is_shared = query is domain or (query._is_fixed and query == domain)
    queries = sources if is_shared else side_of(query, like)
    if demands.has_layer:
        queries, sources = _for_layer(domain, queries, sources)
    box = box_of(domain, reach.periodic)
    if box is not None:
        box = Box(*[own[: sources.points.shape[2]] for own in box])
    if reach.skip_self or reach.singular or demands.has_layer:
        queries, sources = joined(domain, queries, sources)
    if neighbors is None and (radius is not None or reach.nearest is not None):
        neighbors = neighbors_of(queries, sources, radius, reach.nearest, box)
    if neighbors is not None:
        queries, sources = sides_for(neighbors, queries, sources, like.shape[0])

    keys, weights = Pairs(), sources.weights
    if demands.is_singular:
        check_abel(causal, domain)
        own, other, weights = abel_keys(domain, queries.points, sources)
        keys = Pairs(own, other)
    elif causal:
        own, other, weights = causal_keys(causal, domain, queries.points, sources, volume)
        if (
            (demands.is_softmax or reach.reduce not in ("sum", "logsumexp"))
            and causal is True
            and domain._rules
        ):
            # A mean over a vanishing interval has a limit, which a tiny share gives.
            order, shares = own.chunk(2, 2)
            own = torch.cat([order, shares.clamp(min=1e-9)], 2)
        keys = Pairs(own, other)
    sources = Side(sources.points, weights, *sources[2:])

    may_centre = demands.may_centre
    roundings = (domain._rounding(), query._rounding())
    in_float64 = not like.is_mps and any(
        one.loses_when_centred if may_centre else one.loses_in_place for one in roundings
    )
    if demands.is_function and not torch.compiler.is_compiling():
        in_float64 |= not like.is_mps and any(one.is_far for one in roundings)
    if roundings[0].is_guess and not (may_centre or in_float64 or like.dtype == torch.float64):
        sources = sources._replace(weights=weights + nan_if_merged(sources.points).to(weights))
    if demands.is_softmax or demands.is_singular or reach.reduce not in ("sum", "logsumexp"):
        volume = None
    return Geometry(
        queries,
        sources,
        keys,
        neighbors,
        reach.skip_self or (reach.singular and not demands.is_layer),
        may_centre,
        in_float64,
        volume,
        _normals_of(domain, sources) if demands.reads_normals else None,
        box,
        reach.reduce,
        has_cell_shares=demands.is_singular or (causal is True and len(domain._rules) > 0),
        grid=domain if has_equal_steps(domain) and is_shared else None,
    )


def has_equal_steps(domain: Domain) -> bool:
    return len(domain._rules) > 0 and not any([rule in POLYNOMIAL_RULES for rule in domain._rules])


def _for_layer(domain: Domain, queries: Side, sources: Side) -> tuple[Side, Side]:
    """A curve and a query whose third coordinates are all 0 pose a plane problem, so they lose
    those. Where that has to be guessed, a wrong guess gives NaN.
    """
    if domain._is_plane_curve is False or sources.points.shape[2] != 3:
        return queries, sources
    is_flat = (sources.points[..., 2] == 0).all() & (queries.points[..., 2] == 0).all()
    if (known := holds(is_flat)) is False:
        return queries, sources
    is_plane, is_shared = bool(domain._is_plane_curve), queries is sources
    if known is None:
        sources = sources._replace(weights=sources.weights.where(is_flat == is_plane, torch.nan))
    if is_plane:
        queries, sources = (s._replace(points=s.points[..., :2]) for s in (queries, sources))
    return sources if is_shared else queries, sources


def _normals_of(domain: Domain, sources: Side) -> Tensor:
    if (normals := domain._normals(sources.points.device)) is None:
        raise ValueError(
            f"the domain {domain} has no normals, but the kernel reads them. Build it with "
            "Points.from_mesh from a curve or a surface, or pass normals= to Points."
        )
    return filled(normals[..., : sources.points.shape[2]], sources.anywhere)

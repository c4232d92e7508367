"""What all plans do: apply g, place the points, and join the meshes of a graph."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._common.checks import in_precision, working_dtype
from ...._common.user_code import call_at_coordinates
from ....kernels.description import Description
from ....kernels.on_parts import joined_parts, split_parts
from ...formula.special import WithDerivatives
from ...modules import called_once, pinned, pinned_function
from ...pairs import Pairs
from ..geometry import Geometry
from ..inspection import findings
from ..near.correction import Entries
from ..reductions import reduced_tile, scoring
from ..sides import Side
from ..tiled import TileSum, integrand_of, summed_tile

_CHECKED_ROWS = 256


def checked_rows(count: int) -> slice:
    """A few hundred of so many queries, spread over all."""
    return slice(None, None, max(1, count // _CHECKED_ROWS) | 1)


class ForwardMode(Enum):
    """What a product with the derivative in u costs, against a difference of two sums."""

    FUSED = auto()  # about the same
    SLOW = auto()  # several times as much
    UNKNOWN = auto()  # the function may leave torch, and then only a difference sees its slope


class Course(NamedTuple):
    """How a plan sums some functions."""

    path: str
    reason: str | None = None  # why the kernel is not fused, or the sum exact
    is_approximate: bool = False  # whether it may have errors beyond rounding
    sums_per_matrix: float = 8  # about how many cost as much as storing a linear kernel
    forward_mode: ForwardMode = ForwardMode.UNKNOWN


class Plan:
    """One way to sum. Its functions are (batch, channels, points), in single or double precision.

    A subclass gives `usual` and `_sum`. No call changes a plan.

    Args:
        precision: that of a network's or attention's products.
        why_exact: why it ignores a tolerance that was asked for.
    """

    usual: Course

    def __init__(
        self,
        description: Description,
        geometry: Geometry,
        precision: str,
        why_exact: str | None = None,
    ) -> None:
        self.description, self.geometry, self.precision = description, geometry, precision
        self.why_exact, self.reduction = why_exact, geometry.reduction(description)
        self._g = None if description.g is None else pinned_function(description.g)

    def __call__(self, u: Tensor, u_query: Tensor | None = None) -> Tensor:
        return self.after_g(self.pointwise(u), u if u_query is None else u_query)

    def course(self, u: Tensor, u_query: Tensor | None = None) -> Course:
        """Of a call with these arguments, which is not made."""
        return self.usual

    def whole_matrix(self, values: Tensor) -> Tensor | None:
        """As `kernel_matrix` gives it, if a call is a product with it anyway."""
        return None

    def restricted(self, rows: slice | Tensor, columns: slice | Tensor) -> "Plan":
        """From some sources to some queries. Indices are (1 or meshes, count)."""
        return self.on(self.geometry.part(rows, columns))

    def on(self, geometry: Geometry) -> "Plan":
        return type(self)(self.description, geometry, self.precision)

    def needs_all_sources(self, u: Tensor) -> bool:
        """Whether the kernel is normalised over them, or closes over a value for each."""
        description = self.description
        if description.is_score:
            return True
        if not description.is_users or u.shape[2] == 1:
            return False
        x, y = (t[:, -1:, None] for t in self.geometry.coordinates(u.dtype))
        values = self.pointwise(u)[..., -1:].mT[:, None]
        values = values[..., : values.shape[3] // (1 + description.is_on_parts)]
        k = self.on_pairs(u.dtype)(x, y, u[..., -1:].mT[:, None], values)
        return k.dim() >= 4 and k.shape[2] != 1

    def deviation(self, u: Tensor) -> Tensor:
        """About the weighted norm of each sample's error, where the queries are the sources."""
        rows = checked_rows(u.shape[2])
        part = self.geometry.part(rows, slice(None))._replace(tolerance=None)
        errors = (self(u)[..., rows] - self.on(part)(u)).double()
        squares = errors.square() * part.queries.weights.mT
        return (squares.sum(1).mean(1) * u.shape[2]).sqrt()

    def pointwise(self, u: Tensor) -> Tensor:
        """g(u), or u if there is no g."""
        if self._g is None:
            return u
        given = self.geometry.sources.holding(u).u
        assert given is not None
        values = self._g(given)
        if not isinstance(values, Tensor) or values.shape[:-1] != given.shape[:-1]:
            raise ValueError(
                f"g gave {getattr(values, 'shape', values)} for u of shape {tuple(given.shape)}, "
                "but it must give a tensor that differs at most in its last size."
            )
        return in_precision(values, u.dtype).mT

    def after_g(self, values: Tensor, u_query: Tensor) -> Tensor:
        if self.description.is_on_parts:
            return split_parts(self._apply(joined_parts(values), u_query))
        return self._apply(values, u_query)

    def _apply(self, values: Tensor, u_query: Tensor) -> Tensor:
        geometry, queries = self.geometry, self.geometry.queries
        out = self._sum(*self._posed(values, u_query))
        if (meshes := geometry.joined_meshes) != 1:
            out = out[0].unflatten(0, (meshes, queries.points.shape[1]))
        if self.reduction == "argmax":  # from a rank
            n = geometry.sources.points.shape[1]
            out = torch.where(out == 0, -1, (meshes * n - out.long()) % max(1, n))
            out = out if queries.present is None else torch.where(queries.present, out, 0)
            return out.expand(values.shape[0], -1, -1).mT
        if (volume := geometry.volume) is not None:
            out = (out * volume if self.reduction is None else out + volume.log()).to(out.dtype)
        if geometry.totals is not None:
            out = out / geometry.totals
        if geometry.correction is not None:
            out = out + self.with_gain(self.near.applied(values, out.shape[1]))
        if queries.present is not None:
            # The weights are NaN where a compiled function has built the query from bad points.
            out = torch.where(queries.present, out, 0) + 0 * queries.weights.detach()
        return out.expand(values.shape[0], -1, -1).mT

    @functools.cached_property
    def near(self) -> Entries:
        """What `_sum` leaves of the geometry's correction."""
        assert self.geometry.correction is not None
        return self.geometry.correction.entries()

    def with_gain(self, t: Tensor) -> Tensor:
        if isinstance(gain := self.description.gain, Tensor):
            return t * gain.to(t.device, t.real.dtype).view(-1, *[1] * (t.dim() - 1))
        return t if gain is None else t * gain

    def on_pairs(
        self, dtype: torch.dtype, once: WithDerivatives | None = None
    ) -> Callable[..., Tensor]:
        """The kernel's `forward`, with its result in the precision of `dtype`.

        `once` watches a call that backward does not repeat.
        """
        kernel = self.description.kernel
        function, d = (
            pinned(kernel) if once is None else called_once(kernel),
            self.geometry.dimension,
        )

        def with_normals(x: Tensor, y: Tensor, normals: Tensor, *u: Any, **named: Tensor) -> Tensor:
            return function(x, y, *u, normals=normals, **named)

        def call(x: Tensor, y: Tensor, u_x: Any, u_y: Any, **named: Tensor) -> Tensor:
            own, places = function, [x, y]
            if self.description.reads_normals:
                own, places = with_normals, [x, y[..., :d], y[..., d:]]
            if (box := self.geometry.box) is not None:
                places[1] = box.image(x, places[1])
            own = functools.partial(own, **named) if named else own
            is_watched = self.description.is_users and not torch.compiler.is_dynamo_compiling()
            with once or (WithDerivatives() if is_watched else nullcontext()):
                k = call_at_coordinates(kernel, own, places, (u_x, u_y), working_dtype(dtype))
            return in_precision(k, dtype)

        return call

    def pair_width(self, channels: int) -> int:
        """About the numbers that plain torch holds per pair."""
        sizes = [size for p in self.description.kernel.parameters() for size in p.shape]
        return max([16, channels, findings(self.description.kernel, self.geometry).width, *sizes])

    def _tile_sum(self, function: Callable[..., Tensor]) -> TileSum:
        """For the kernel on pairs. With a reduction, its results go to `finished`."""
        integrand = integrand_of(function, self.description.kernel._multiplies)
        if self.reduction is None:
            return summed_tile(integrand)
        return reduced_tile(scoring(integrand, self.reduction), self.reduction)

    def _sum(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        """(1 or batch, queries, channels)"""
        raise NotImplementedError

    def _posed(self, values: Tensor, u_query: Tensor) -> tuple[Side, Side, Pairs]:
        """The arguments of `_sum`."""
        geometry, keys = self.geometry, list(self.geometry.keys[:2])
        if self.reduction is not None and (gain := self.description.gain) is not None:
            values = values * (
                gain.reshape(()).to(values.device) if isinstance(gain, Tensor) else gain
            )
        queries, sources = geometry.queries, geometry.sources.holding(values)
        queries = queries.holding(u_query) if self.description.reads_queries else queries
        edge_values = geometry.edge_values
        features = 0 if edge_values is None else edge_values.shape[2]
        self.description.kernel._check_suits(values, geometry.dimension, features)
        if geometry.alpha is None:  # product weights need the points as they are
            x, y = geometry.coordinates(values.dtype)
            queries, sources = Side(x, *queries[1:]), Side(geometry.with_normals(y), *sources[1:])
        neighbors, meshes = geometry.neighbors, geometry.joined_meshes
        places = geometry.places(queries.points, sources.points) if geometry.skip_self else None

        def joined(tensors: Any) -> list[Any]:
            """All meshes as one, as the graph counts them."""
            return [
                None if t is None else t.expand(meshes, -1, -1).flatten(0, 1)[None] for t in tensors
            ]

        if meshes != 1:
            queries, sources, keys = Side(*joined(queries)), Side(*joined(sources)), joined(keys)
            places = places and (*joined(places[:1]), *joined(places[1:]))
        offsets = None if neighbors is None else neighbors.offsets
        indices = None if neighbors is None else neighbors.indices
        return (
            queries,
            sources,
            Pairs(keys[0], keys[1], offsets, indices, None, places, edge_values),
        )


class Shortcut(Plan):
    """Serves many calls in place of an `exact` plan."""

    def __init__(self, exact: Plan) -> None:
        vars(self).update(vars(exact))
        self.exact = exact

    def on(self, geometry: Geometry) -> Plan:
        return self.exact.on(geometry)

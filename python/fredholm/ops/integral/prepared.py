"""A kernel on its domain and query, ready for any number of functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...domains import Domain, Grid
from ...kernels.abel import SmoothPart
from ...kernels.kernel import Kernel
from ...kernels.radial import Radial
from ...kernels.scaled import Scaled
from ..modules import pinned_function
from .abel import abel_keys, check_abel
from .causal import causal_keys
from .neighbors import Neighbors, check_neighbors, neighbors_of
from .pairs import Pairs
from .sides import Side, side_of
from .sums import Summand, is_attention, sum_on_graph, sum_pairs


class Integral(NamedTuple):
    """Its functions are (batch, channels, points), in float32 or float64."""

    kernel: Kernel  # without Hammerstein and Abel, which leave `g` and `alpha`
    g: Callable[[Tensor], Tensor] | None
    alpha: Tensor | None
    queries: Side
    sources: Side  # if causal, with the weights that go with the keys
    keys: Pairs
    radius: float | None
    neighbors: Neighbors | None
    in_float64: bool  # whether the kernel needs its coordinates so
    volume: Tensor | None  # by which the weights were divided
    precision: str = "float32"  # of a network's or attention's products

    @property
    def is_linear(self) -> bool:
        return self.g is None and self.kernel._is_linear

    @property
    def reads_queries(self) -> bool:
        return "u_x" in self.kernel._inputs

    def __call__(self, u: Tensor, u_query: Tensor | None = None) -> Tensor:
        return self.after_g(self.pointwise(u), u if u_query is None else u_query)

    def pointwise(self, u: Tensor) -> Tensor:
        """g(u), or u if there is no g."""
        if self.g is None:
            return u
        given = self.sources.holding(u).u
        assert given is not None
        values = self.g(given)
        if (
            not isinstance(values, Tensor)
            or values.shape[:-1] != given.shape[:-1]
            or values.is_complex()
        ):
            raise ValueError(
                f"g gave {getattr(values, 'shape', values)} for u of shape {tuple(given.shape)}, "
                "but it must give a real tensor that differs at most in its last size."
            )
        return values.to(u.dtype).mT

    def after_g(self, values: Tensor, u_query: Tensor) -> Tensor:
        queries = self.queries.holding(u_query) if self.reads_queries else self.queries
        summand = Summand(self.kernel, self.alpha, self.in_float64, self.precision)
        given = (summand, queries, self.sources.holding(values), self.keys)
        out = sum_pairs(*given) if self.neighbors is None else sum_on_graph(*given, self.neighbors)
        if self.volume is not None:
            out = (out * self.volume).to(out.dtype)
        if queries.present is not None:
            # The weights are NaN where a compiled function has built the query from bad points.
            out = torch.where(queries.present, out, 0) + 0 * queries.weights.detach()
        return out.expand(values.shape[0], -1, -1).mT

    def part(self, rows: slice | Tensor, columns: slice | Tensor) -> "Integral":
        """From some sources to some queries. Indices are (1 or meshes, count)."""
        queries = Side._make([_taken(t, rows) for t in self.queries])
        sources = Side._make([_taken(t, columns) for t in self.sources])
        keys = Pairs(_taken(self.keys.query_keys, rows), _taken(self.keys.source_keys, columns))
        found = None if self.radius is None else neighbors_of(queries, sources, self.radius)
        return self._replace(queries=queries, sources=sources, keys=keys, neighbors=found)


def _taken(t: Tensor | None, index: slice | Tensor) -> Any:
    if t is None:
        return None
    return t[:, index] if isinstance(index, slice) else t.take_along_dim(index[..., None], 1)


def prepare(
    kernel: Kernel,
    domain: Domain,
    query: Domain,
    like: Tensor,
    radius: float | None,
    causal: bool | str,
    neighbors: Neighbors | None = None,
    *,
    volume: Tensor | None = None,
) -> Integral:
    """With `volume`, the weights are divided by it, and the sums multiplied again."""
    sources = side_of(domain, like, volume)
    queries = sources if query is domain else side_of(query, like)
    if radius is not None:
        neighbors = neighbors_of(queries, sources, radius)
    elif neighbors is not None:
        check_neighbors(neighbors, queries, sources)

    gain = None
    if isinstance(kernel, Scaled):
        gain, kernel = kernel.gain.view(-1, 1, 1), kernel.kernel
    g, alpha = None, None
    while kernel._is(kernels.Hammerstein) or kernel._is(kernels.Abel):
        if isinstance(kernel, kernels.Abel):
            alpha = kernel._exponent(like)
        else:
            g = pinned_function(kernel.g)
        kernel = kernel.kernel
    if (abel := _abel_inside(kernel)) is not None:
        if torch.is_grad_enabled() and any(s.points.requires_grad for s in (queries, sources)):
            raise ValueError(
                f"the points need gradients, but this {type(kernel).__name__} has a hook or its "
                "own forward around an Abel factor. Make that change inside the Abel kernel."
            )
        alpha = abel._exponent(like)
        kernel = SmoothPart(kernel, alpha, sources.points.detach().mean())
    if alpha is not None:
        check_abel(causal, domain)
    roundings = (domain._rounding(), query._rounding())
    in_float64 = not like.is_mps and any(
        one.loses_when_centred if kernel._is(Radial) and alpha is None else one.loses_in_place
        for one in roundings
    )

    keys = Pairs()
    if causal:
        own, other, weights = (
            causal_keys(causal, domain, queries.points, sources, volume)
            if alpha is None
            else abel_keys(domain, queries.points, sources)
        )
        if is_attention(kernel) and causal is True and isinstance(domain, Grid):
            # A mean over a vanishing interval has a limit, which a tiny share gives.
            own = torch.cat(
                [own[..., : domain._dimension], own[..., domain._dimension :].clamp(min=1e-9)], 2
            )
        keys, sources = Pairs(own, other), Side(sources.points, weights, *sources[2:])
    if gain is not None:
        sources = Side(sources.points, gain * sources.weights, *sources[2:])
    if alpha is not None or is_attention(kernel):  # neither is proportional to those weights
        volume = None
    return Integral(kernel, g, alpha, queries, sources, keys, radius, neighbors, in_float64, volume)


def _abel_inside(kernel: Kernel) -> kernels.Abel | None:
    while isinstance(kernel, kernels.Hammerstein):
        kernel = kernel.kernel
    return kernel if isinstance(kernel, kernels.Abel) else None

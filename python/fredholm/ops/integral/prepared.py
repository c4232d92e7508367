"""A kernel on its domain and query, ready for any number of functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...domains import Domain, Grid
from ...kernels.kernel import Kernel
from ...kernels.scaled import Scaled
from ..modules import pinned
from .abel import abel_keys, check_abel
from .causal import causal_keys
from .neighbors import Neighbors, check_neighbors, neighbors_of
from .pairs import Pairs
from .sides import Side, side_of
from .sums import sum_on_graph, sum_pairs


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
        given = (self.kernel, self.alpha, queries, self.sources.holding(values), self.keys)
        out = (
            sum_pairs(*given, self.precision)
            if self.neighbors is None
            else sum_on_graph(*given, self.neighbors, self.precision)
        )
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
) -> Integral:
    sources = side_of(domain, like)
    queries = sources if query is domain else side_of(query, like)
    if radius is not None:
        neighbors = neighbors_of(queries, sources, radius)
    elif neighbors is not None:
        check_neighbors(neighbors, queries, sources)

    g, alpha, gain = None, None, None
    while isinstance(kernel, kernels.Hammerstein | kernels.Abel | Scaled):
        if isinstance(kernel, Scaled):
            gain = kernel.gain.view(-1, 1, 1)
        elif isinstance(kernel, kernels.Abel):
            check_abel(causal, domain)
            alpha = kernel._exponent(like)
        else:
            g = pinned(kernel.g) if isinstance(kernel.g, torch.nn.Module) else kernel.g
        kernel = kernel.kernel

    keys = Pairs()
    if causal:
        own, other, weights = (
            causal_keys(causal, domain, queries.points, sources.points, sources.weights)
            if alpha is None
            else abel_keys(domain, queries.points, sources)
        )
        if isinstance(kernel, kernels.Attention) and causal is True and isinstance(domain, Grid):
            # A mean over a vanishing interval has a limit, which a tiny share gives.
            own = torch.cat(
                [own[..., : domain._dimension], own[..., domain._dimension :].clamp(min=1e-9)], 2
            )
        keys, sources = Pairs(own, other), Side(sources.points, weights, *sources[2:])
    if gain is not None:
        sources = Side(sources.points, gain * sources.weights, *sources[2:])
    return Integral(kernel, g, alpha, queries, sources, keys, radius, neighbors)

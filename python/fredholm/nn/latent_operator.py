"""From a function on one mesh, through a latent one, to any queries."""

import math
from typing import Any

import torch
from torch import Tensor

from .._common.checks import (
    check_count,
    check_parameter,
    check_positive,
    check_real,
    holds_without_waiting,
    widened,
)
from .._common.module import State, saved_settings
from .._common.tiles import cat_tiles
from ..bases import Basis, Fourier
from ..domains import Domain, Points
from ..domains.domain import check_domain, check_function, check_same_space
from ..domains.points import unchecked_points
from ..domains.stored import DomainKeeper, take_domain
from ..kernels import Wendland
from ..ops import find_neighbors, kernel_integral
from ..ops.dispatch.precision import without_autocast
from .inputs import check_input, first_parameter, no_channels, required_domain
from .lifting import PointwiseNetwork
from .mesh_transformer import MeshTransformer
from .neural_operator import NeuralOperator

_STEPS = 2.0  # the radius on a grid
_MOST_MODES = {1: 32, 2: 16}  # and 8 beyond
_PADDING = 0.25
_THIN = 0.05  # of a usual latent point's mass, below which its mean fades
_FAINT = 1e-3  # the weight of the whole latent mean at a query, where a near point has up to 1
_MOST_UNSEEN = 0.01  # of the input's weight
_NEAR, _SIZE = 4.0, 2.0  # the distance in radii, and the coordinates' range, that the networks see


class LatentOperator(DomainKeeper):
    """Maps a function on one mesh to a function on any other, such as from a surface to a volume.

    `encode` lifts u, and gives each latent point a local mean of that by a smooth integral, with
    the place of the mesh around it. A `NeuralOperator` then runs on a latent grid, or a
    `MeshTransformer` on latent points. `decode` gives each query a local mean of the result, and a
    network reads that with the query's own features. The output is continuous in the query, and
    converges as the input mesh is refined. Units do not matter.

    Args:
        in_channels: may be 0, where the mesh is the only input. u may then be None.
        latent: a `Grid`, or one set of about evenly spread `Points`, that covers the input's points
            and the queries of interest. It is kept as `domain`, and in the `state_dict`.
        query_channels: those of `u_query`, such as a distance from the surface.
        condition_features, coordinates: as in `NeuralOperator`.
        basis: for a grid; by default up to 16 padded Fourier modes on each axis, or 8 in 3-D.
        radius: of the local means; by default two of the latent spacings.

    >>> model = fh.nn.LatentOperator(1, 2, 16, fh.Grid((8, 8), rule="midpoint"))
    >>> surface, air = (fh.Points(torch.rand(n, 2), torch.ones(n)) for n in (50, 300))
    >>> model(torch.randn(4, 1, 50), surface, air).shape
    torch.Size([4, 2, 300])
    """

    _restored = ("radii",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int,
        latent: Domain,
        *,
        query_channels: int = 0,
        condition_features: int = 0,
        coordinates: bool = True,
        n_layers: int = 4,
        basis: Basis | None = None,
        radius: float | None = None,
    ) -> None:
        super().__init__()
        check_domain("latent", latent)
        if latent._meshes() != 1:
            raise ValueError(f"latent is {latent}, but all samples share it. Pass (n, d) points.")
        latent = latent if latent._rules else _present_points(latent)
        self._keep_domain(latent)
        self.in_channels = check_count("in_channels", in_channels, least=0)
        self.query_channels = check_count("query_channels", query_channels, least=0)
        self.out_channels = check_count("out_channels", out_channels)
        self.coordinates, self.condition_features = coordinates, condition_features
        width, d = check_count("hidden_channels", hidden_channels), latent._dimension
        self.radii = _radii(latent) if radius is None else (check_positive("radius", radius),) * d
        self.lifting = PointwiseNetwork(max(1, in_channels + d * coordinates), width, width)
        sizes = (width + d + 2, width, width)
        options: Any = {"condition_features": condition_features, "coordinates": coordinates}
        self.processor: NeuralOperator | MeshTransformer
        if latent._rules:
            modes = [min(_MOST_MODES.get(d, 8), max(1, 2 * n // 3)) for n in latent.shape]
            options["padding"] = _PADDING * (basis is None)
            self.processor = NeuralOperator(*sizes, basis or Fourier(modes), n_layers, **options)
        elif basis is not None:
            raise ValueError(
                "basis is given, but latent points run attention. Pass a Grid, or no basis."
            )
        else:
            heads = math.gcd(width, max(1, width // 16))
            self.processor = MeshTransformer(
                *sizes, dimension=d, n_layers=n_layers, heads=heads, **options
            )
        self.mixing = PointwiseNetwork(width + query_channels + d * coordinates, 2 * width, width)
        self.projection = PointwiseNetwork(width, 2 * width, out_channels)

    def forward(
        self,
        u: Tensor | None,
        domain: Domain | None = None,
        query: Domain | None = None,
        u_query: Tensor | None = None,
        *,
        condition: Tensor | None = None,
    ) -> Tensor:
        state = self.encode(u, domain, condition=condition)
        return self.decode(state, required_domain(domain) if query is None else query, u_query)

    def encode(
        self, u: Tensor | None, domain: Domain | None, *, condition: Tensor | None = None
    ) -> Tensor:
        """The latent function, (batch, hidden_channels, *latent.shape)."""
        domain, like = required_domain(domain), first_parameter(self, torch.empty(0))
        u = no_channels(domain, condition, like) if u is None and not self.in_channels else u
        check_input(u, self.in_channels, like)
        assert u is not None
        check_function(u, domain)
        if domain._dimension != len(self.radii):
            raise ValueError(
                f"domain has {domain._dimension} dimensions, but latent has {len(self.radii)}. "
                "Both must lie in the same space."
            )
        given = widened(domain._masked(u)).flatten(2)
        (latent, nodes), sources = self._latent(given), self._in_radii(domain, given)
        self._check_covered(sources, nodes)
        y, x = sources.points.mT.expand(len(u), -1, -1), nodes.points.mT
        ones = torch.ones_like(y[:, :1])
        inputs = torch.cat([given, self._in_box(y)], 1)
        lifted = self.lifting(inputs if inputs.shape[1] else ones)
        with without_autocast(u.device):
            sums = kernel_integral(
                Wendland(1.0), torch.cat([lifted, y, ones], 1), sources, query=nodes
            )
            means, places, mass = sums.split([lifted.shape[1], y.shape[1], 1], 1)
            usual = mass.square().sum(2, keepdim=True) / mass.sum(2, keepdim=True).clamp(min=1e-30)
            total = (mass + _THIN * usual).clamp(min=1e-30)
            local = torch.cat([means, 4 * (places - x * mass), mass], 1) / total
            features = torch.cat([local, _distances(sources, nodes).expand(len(u), -1, -1)], 1)
        features = features.unflatten(2, latent.shape).to(u.dtype)
        return self.processor(features, latent, condition=condition)

    def decode(self, state: Tensor, query: Domain, u_query: Tensor | None = None) -> Tensor:
        """From what `encode` gave to (batch, out_channels, *query.shape), piece by piece."""
        check_real("state", state)
        latent, nodes = self._latent(state)
        check_function(state, latent, "state")
        if state.shape[1] != (width := self.processor.out_channels):
            raise ValueError(
                f"state has {state.shape[1]} channels, but hidden_channels is {width}. Pass what "
                "encode gave."
            )
        check_parameter(state, first_parameter(self, state), "the model", "state")
        check_same_space(latent, query)
        query._check_serves(state, "state", "query")
        own, v = self._checked_features(u_query, query, state), widened(state).flatten(2)
        x = self._in_radii(query, v).points
        mean, values = v.mean(2, keepdim=True), torch.cat([v, torch.ones_like(v[:, :1])], 1)

        def some(piece: slice) -> Tensor:
            part = _counted(x[:, piece])
            with without_autocast(v.device):
                sums = kernel_integral(Wendland(1.0), values, nodes, query=part)
            local = (sums[:, :-1] + _FAINT * mean) / (sums[:, -1:] + _FAINT)
            places = self._in_box(part.points.mT).expand(len(v), -1, -1)
            return self.projection(
                local + self.mixing(torch.cat([local, own[..., piece], places], 1))
            )

        out = cat_tiles(some, x.shape[1], max(1, len(v)) * v.shape[1] // 2, 2)
        return query._masked(out.unflatten(2, query.shape)).to(state.dtype)

    def _meaning(self) -> dict[str, Any]:
        return {"radii": self.radii, "coordinates": self.coordinates}

    def _prepare_for(self, state: State, prefix: str) -> None:
        if (latent := take_domain(state, prefix)) is not None:
            self._keep_domain(latent)
        self.radii = tuple(saved_settings(state, prefix).get("radii", self.radii))

    @property
    def _sides(self) -> list[float]:
        """Of the latent box, in radii."""
        assert self.domain is not None and self.domain.bounds is not None
        return [
            (high - low) / r for (low, high), r in zip(self.domain.bounds, self.radii, strict=True)
        ]

    def _latent(self, like: Tensor) -> tuple[Domain, Points]:
        """Also its points in radii, with the weights 1."""
        latent = self._domain_on(like.device)
        assert latent is not None
        return latent, _counted(self._in_radii(latent, like).points)

    def _in_radii(self, domain: Domain, like: Tensor) -> Points:
        """From the middle of the latent box, with weights that sum to 1."""
        assert self.domain is not None and self.domain.bounds is not None
        axes = zip(
            domain._own_points(like.device).unbind(2), self.domain.bounds, self.radii, strict=True
        )
        x = torch.stack([((t - (a + b) / 2) / r).clamp(-1e6, 1e6) for t, (a, b), r in axes], 2)
        weights = domain._scaled_measure(like)[0].flatten(1)
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-30)
        return unchecked_points([x.to(weights.dtype), weights], None)

    def _in_box(self, x: Tensor) -> Tensor:
        """From (samples, d, n) in radii to what a network sees of that, which is bounded."""
        scaled = [t * (2 * _SIZE / side) for t, side in zip(x.unbind(1), self._sides, strict=True)]
        return torch.stack(scaled, 1).clamp(-2 * _SIZE, 2 * _SIZE)[
            :, : x.shape[1] * self.coordinates
        ]

    def _check_covered(self, sources: Points, nodes: Points) -> None:
        latent, y, weights = self.domain, sources.points.detach(), sources.weights.detach()
        assert latent is not None and latent.bounds is not None
        beyond = [t.abs() - side / 2 for t, side in zip(y.unbind(2), self._sides, strict=True)]
        is_inside = holds_without_waiting((torch.stack(beyond).amax(0) <= 0.5) | (weights == 0))
        if is_inside is False:
            middles = [(low + high) / 2 for low, high in latent.bounds]
            axes = zip(y.flatten(0, 1).T, self.radii, middles, strict=True)
            spans = [f"({t.min() * r + m:.4g}, {t.max() * r + m:.4g})" for t, r, m in axes]
            raise ValueError(
                f"domain spans {', '.join(spans)}, outside the latent bounds {latent.bounds}, "
                "where the model would not see it. Build it on a larger latent, or check the units."
            )
        if is_inside is None or (latent._rules and self.radii == _radii(latent)):
            return
        ones = torch.ones_like(nodes.points[:, None, :, 0]).expand(
            max(len(y), len(weights)), -1, -1
        )
        with torch.no_grad():
            reach = kernel_integral(Wendland(1.0), ones, nodes, query=sources)[:, 0]
        if (unseen := (weights * (reach == 0)).sum(1)).gt(_MOST_UNSEEN).any():
            raise ValueError(
                f"{unseen.max():.0%} of domain lies beyond the radius {self.radii[0]:g} of every "
                "latent point, where the model would not see it. Add latent points there, or pass "
                "a larger radius."
            )

    def _checked_features(self, u_query: Tensor | None, query: Domain, state: Tensor) -> Tensor:
        wanted = (len(state), self.query_channels, *query.shape)
        if u_query is None and not self.query_channels:
            return widened(state).new_empty(len(state), 0, math.prod(query.shape))
        if not isinstance(u_query, Tensor) or tuple(u_query.shape) != wanted:
            raise ValueError(
                f"u_query is {getattr(u_query, 'shape', u_query)}, but the model has "
                f"query_channels={self.query_channels}, so it must have the shape {wanted}."
            )
        check_input(u_query, self.query_channels, state, "u_query")
        return widened(query._masked(u_query)).flatten(2)


def _counted(x: Tensor) -> Points:
    """(meshes, n, d) with the weights 1."""
    return unchecked_points([x, torch.ones_like(x[0, :, 0])], None)


def _distances(sources: Points, nodes: Points) -> Tensor:
    """From each latent point to the mesh, as (1 or batch, 1, nodes). They level off far away."""
    y, count = sources.points, max(len(sources.points), len(sources.weights))
    x = nodes.points.expand(count, -1, -1)
    if y.shape[1] == 0:
        return torch.ones_like(x[:, None, :, 0])
    y = y.expand(count, -1, -1).where(sources.weights[..., None] != 0, 1e6)
    nearest = find_neighbors(_counted(y), query=_counted(x), count=1).indices
    gaps = y.flatten(0, 1)[nearest].view(x.shape) - x
    return (gaps.norm(dim=2)[:, None] / _NEAR).tanh() * 2


def _present_points(latent: Domain) -> Points:
    x, weights = latent.points.detach().flatten(0, -2), latent.weights.detach().flatten()
    x, weights = x[weights != 0], weights[weights != 0]
    if len(x) < 2 or not (extents := x.amax(0) - x.amin(0)).any():
        raise ValueError(f"latent is {latent}, but it needs at least two distinct points.")
    margin = extents.max() * len(x) ** (-1 / x.shape[1])
    bounds = torch.stack([x.amin(0) - margin, x.amax(0) + margin], 1).tolist()
    return Points(x, weights, latent.bounds or bounds)


def _radii(latent: Domain) -> tuple[float, ...]:
    assert latent.bounds is not None
    if latent._rules:
        sides = zip(latent.bounds, latent.shape, strict=True)
        return tuple([_STEPS * (high - low) / n for (low, high), n in sides])
    x, d = latent.points.double(), latent._dimension
    found = find_neighbors(latent, count=4 * d + 1).indices.view(len(x), -1)[:, -1]
    reach = float((x[found] - x).norm(dim=1).quantile(0.9)) * math.sqrt(2)
    return (float(f"{reach or latent.bounds[0][1] - latent.bounds[0][0]:.3g}"),) * d

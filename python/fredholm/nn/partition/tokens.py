"""A permutation-equivariant network on (value, node, weight) tokens."""

import math

import torch
from torch import Tensor, nn

from ... import kernels
from ..._common.checks import widened
from ...domains import Domain
from ...ops import kernel_integral
from ...ops.calculus import integrate
from ...ops.resampling import moved
from ..inputs import first_parameter


class _Block(nn.Module):
    """Tokens are (batch, *shape, width). They meet by attention, or with no heads by their mean."""

    def __init__(self, width: int, heads: int | None) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = None if heads is None else kernels.Attention(width, heads=heads)
        self.pooled = nn.Sequential(nn.Linear(width, width), nn.GELU()) if heads is None else None
        self.message = nn.Linear(width, width)
        self.network = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor, sources: Tensor, domain: Domain, query: Domain) -> Tensor:
        """Updates the `tokens` on the query from the `sources` on the domain."""
        normed = self.norm(sources)
        if self.pooled is not None:
            total = integrate(self.pooled(normed).movedim(-1, 1), domain)
            mean = total / domain._measure(total).flatten(2).sum(2).clamp(min=1e-30).to(total.dtype)
            heard = mean.view(len(mean), *[1] * len(query.shape), mean.shape[1])
        else:
            assert self.attention is not None
            asking = None if tokens is sources else self.norm(tokens).movedim(-1, 1)
            heard = kernel_integral(
                self.attention, normed.movedim(-1, 1), domain, query=query, u_query=asking
            ).movedim(1, -1)
        tokens = tokens + self.message(heard)
        return tokens + self.network(tokens)


class TokenNetwork(nn.Module):
    """A transformer with integral attention or, without `heads`, Deep Sets.

    A token's value and node are embedded. Its weight enters the integrals alone, so the output
    converges as the mesh is refined. Query points are tokens of weight 0, which only listen.
    """

    # Each holds a shift and a scale.
    inputs: Tensor
    nodes: Tensor
    outputs: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        width: int,
        dimension: int,
        n_layers: int,
        heads: int | None,
    ) -> None:
        super().__init__()
        sizes = {"inputs": in_channels, "nodes": dimension, "outputs": out_channels}
        for name, size in sizes.items():
            self.register_buffer(name, torch.stack([torch.zeros(size), torch.ones(size)]))
        self.waves = nn.Linear(dimension, width)
        nn.init.normal_(self.waves.weight, std=1.5)
        nn.init.uniform_(self.waves.bias, -math.pi, math.pi)
        self.embedding = nn.Sequential(
            nn.Linear(in_channels + width, width), nn.GELU(), nn.Linear(width, width)
        )
        with torch.no_grad():  # the few values count as much as the many waves
            self.embedding[0].weight[:, :in_channels].normal_(std=in_channels**-0.5)  # type: ignore[index]
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(n_layers))
        self.projection = nn.Linear(width, out_channels)

    def standardize(self, inputs: Tensor, targets: Tensor, domain: Domain) -> None:
        weights = domain._measure(inputs).detach().double().flatten()
        points = domain._precise_points(inputs.device).mT
        for buffer, data in ((self.inputs, inputs), (self.nodes, points), (self.outputs, targets)):
            values = torch.where(weights > 0, data.detach().double().flatten(2), 0)
            mean = (values @ weights).mean(0) / weights.sum()
            variance = ((values - mean[:, None]).square() @ weights).mean(0) / weights.sum()
            varies = variance > (1e-12 * mean).square()
            buffer.copy_(torch.stack([mean, torch.where(varies, variance.sqrt(), 1)]))

    def forward(self, u: Tensor, domain: Domain, query: Domain | None = None) -> Tensor:
        sources = self._embed(u, domain)
        query = domain if query is None else query
        tokens = sources if query is domain else self._embed(moved(u, domain, query), query)
        for index, block in enumerate(self.blocks, 1):
            tokens = block(tokens, sources, domain, query)
            if query is not domain and index < len(self.blocks):
                sources = block(sources, sources, domain, domain)
            else:
                sources = tokens
        out = self.projection(tokens) * self.outputs[1] + self.outputs[0]
        return query._masked(out.movedim(-1, 1)).to(u.dtype, copy=True)  # FSDP2 could lose a view

    def _embed(self, u: Tensor, domain: Domain) -> Tensor:
        values = (widened(domain._masked(u)).movedim(1, -1) - self.inputs[0]) / self.inputs[1]
        nodes = (domain._precise_points(u.device) - self.nodes[0]) / self.nodes[1]
        dtype = first_parameter(self, otherwise=u).dtype
        waves = self.waves(nodes.to(dtype).unflatten(1, domain.shape)).sin()
        return self.embedding(
            torch.cat([values.to(dtype), waves.expand(*values.shape[:-1], -1)], -1)
        )

"""Attention among the parts of a learned partition of unity."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._common.checks import check_count, widened
from .._common.module import Module
from ..domains import Domain
from ..domains.domain import check_function, check_query
from ..ops.dispatch.precision import requested_precision, without_autocast
from ..ops.partition.slices import pool, spread
from ..ops.partition.tokens import TokenAttention
from ..ops.pointwise.channels import mapped
from ..ops.recomputation import recomputing, transient
from ..ops.resampling import resample
from .inputs import check_input, required_domain

_MOST_PARAMETERS = 1 << 31


class SliceAttention(Module):
    """Each point shares itself among a few slices, and attention runs among the slices.

    For each head, a key k and a value v are linear in u. With the quadrature weights w,

        s_jg = softmax over g of (A k_j + b)_g / temperature
        z_g = sum_j w_j s_jg v_j / sum_j w_j s_jg
        out_j = sum_g s_jg attention(z)_g

    and a linear map joins the heads. This is Transolver's physics attention with weights, so the
    result converges as a mesh is refined or graded. Time and memory are linear in the points, and
    backward keeps u alone. With a `query`, u is resampled there for the keys.

    Args:
        heads: they divide the channels among them, and share A and b.

    >>> layer = fh.nn.OperatorLayer(fh.nn.SliceAttention(16, slices=8, heads=4))
    >>> layer(torch.randn(2, 16, 100), fh.Points.from_samples(torch.rand(100, 2))).shape
    torch.Size([2, 16, 100])
    """

    def __init__(self, channels: int, *, slices: int = 32, heads: int = 8) -> None:
        super().__init__()
        self.in_channels = self.out_channels = channels = check_count("channels", channels)
        self.slices, self.heads = check_count("slices", slices), check_count("heads", heads)
        if channels % self.heads != 0:
            raise ValueError(
                f"channels is {channels}, which heads={heads} does not divide. Change one of them."
            )
        if max(3 * channels**2, self.heads * self.slices**2) > _MOST_PARAMETERS:
            raise ValueError(
                f"channels is {channels} and slices {slices}, which give matrices of more than "
                "2**31 numbers. Use fewer."
            )
        width = channels // self.heads
        self.key_weight, self.key_bias = _affine(channels, channels)
        self.value_weight, self.value_bias = _affine(channels, channels)
        self.slice_weight, self.slice_bias = _affine(self.slices, width)
        self.log_temperature = nn.Parameter(torch.empty(self.heads))
        self.token_weight = nn.Parameter(torch.empty(3 * width, width))  # queries, keys and values
        self.out_weight, self.out_bias = _affine(channels, channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the initial parameters again."""
        bound = self.in_channels**-0.5
        for own in (self.key_weight, self.value_weight, self.out_weight):
            nn.init.uniform_(own, -bound, bound)
        for own in (self.key_bias, self.value_bias, self.slice_bias, self.out_bias):
            nn.init.zeros_(own)
        nn.init.orthogonal_(self.slice_weight)
        nn.init.constant_(self.log_temperature, math.log(0.5))
        nn.init.xavier_uniform_(self.token_weight)

    def forward(
        self,
        u: Tensor,
        domain: Domain | None = None,
        query: Domain | None = None,
        *,
        modulation: Tensor | None = None,
    ) -> Tensor:
        """`modulation` is (batch, 2, channels): the tokens' scale less 1, and their shift."""
        domain = required_domain(domain)
        check_input(u, self.in_channels, self.key_weight)
        check_function(u, domain, sharded=True)
        v, target, at_query = widened(domain._masked(u)), domain, None
        if query is not None and query is not domain:
            check_query(u, domain, query)
            target, at_query = query, query._masked(resample(v, domain, query)).flatten(2)
        with recomputing():
            heads = self._heads(v.flatten(2), domain, at_query, modulation)
            out = mapped(heads, widened(self.out_weight), requested_precision(v))
        out = (out + widened(self.out_bias)[:, None]).unflatten(2, target.shape)
        return target._masked(out).to(u.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, slices={self.slices}, heads={self.heads}"

    def _meaning(self) -> dict[str, Any]:
        return {"slices": self.slices, "heads": self.heads}

    def _heads(
        self, u: Tensor, domain: Domain, at_query: Tensor | None, modulation: Tensor | None = None
    ) -> Tensor:
        """All but the last linear map, on finite (batch, channels, points)."""
        precision = requested_precision(u)

        def by_head(v: Tensor, weight: Tensor) -> Tensor:
            return transient(mapped, v, widened(weight), precision).unflatten(1, (self.heads, -1))

        with without_autocast(u.device):
            matrix = self._matrix()
            keys, weights = by_head(u, self.key_weight), domain._scaled_measure(u)[0].flatten(1)
            sums = pool(keys, matrix, by_head(u, self.value_weight), weights, precision)
            among = (widened(self.value_bias), widened(self.token_weight))
            tokens = TokenAttention(domain._summed(sums), *among, modulation).tokens
            keys = keys if at_query is None else by_head(at_query, self.key_weight)
            return transient(spread, keys, matrix, tokens, precision).flatten(1, 2)

    def _matrix(self) -> Tensor:
        weight, bias, key_bias = map(widened, (self.slice_weight, self.slice_bias, self.key_bias))
        return slice_matrix(weight, bias, key_bias, widened(self.log_temperature).exp())


def slice_matrix(weight: Tensor, bias: Tensor, key_bias: Tensor, temperatures: Tensor) -> Tensor:
    """(heads, slices, width + 1), for keys without their bias. That joins the last column."""
    heads = temperatures.shape[0]
    offsets = torch.addmm(bias, key_bias.view(heads, -1), weight.T)
    return (
        torch.cat([weight.expand(heads, -1, -1), offsets[..., None]], 2)
        / temperatures[:, None, None]
    )


def _affine(rows: int, columns: int) -> tuple[nn.Parameter, nn.Parameter]:
    return nn.Parameter(torch.empty(rows, columns)), nn.Parameter(torch.empty(rows))

"""The injective ReLU layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import widened
from ..._common.user_code import current
from ...bases import Basis
from ...domains import Domain
from ..certificates.certificate import Certificate, proved
from .base import Invertible, Pushed
from .finite_rank import BijectiveFiniteRank


class InjectiveReLU(Invertible):
    """[relu(g + z), relu(g - z)], with twice the channels, where z = W u + K u + b and g >= 0.

    One of each opposite pair is active, which gives z. The inverse takes the nearest point of the
    range, so it is exact on it.

    Args:
        options: for z, a `BijectiveFiniteRank` without an activation.

    >>> layer, u = fh.nn.InjectiveReLU(2, fh.bases.Cosine(6)), torch.randn(3, 2, 20)
    >>> layer(u).shape, torch.allclose(layer.inverse(layer(u)), u, atol=1e-5)
    (torch.Size([3, 4, 20]), True)
    """

    _is_square = False
    _takes_shards = True

    def __init__(
        self, channels: int, basis: Basis, coupling: str | None = None, **options: Any
    ) -> None:
        super().__init__()
        self.linear = BijectiveFiniteRank(
            channels, basis, coupling, activation="identity", **options
        )
        self.in_channels, self.out_channels = channels, 2 * channels
        self.overlap = nn.Parameter(torch.full((channels,), 0.1))  # g is its size

    def _overlap(self, like: Tensor) -> Tensor:
        return widened(current(self, "overlap")).abs().view(-1, *[1] * (like.dim() - 2))

    def _push(self, u: Tensor, domain: Domain, with_log: bool) -> Pushed:
        z, g = self.linear._pushed(u, domain, with_log=False)[0], self._overlap(u)
        return domain._masked(torch.cat([g + z, g - z], 1).relu()), None

    def _pull(self, v: Tensor, domain: Domain) -> Tensor:
        # In the plane of a pair, the range is a segment between two rays, and symmetric.
        (first, second), g = v.chunk(2, 1), self._overlap(v)
        sign = torch.where(first >= second, 1, -1)
        high, low = torch.where(sign > 0, first, second), torch.where(sign > 0, second, first)
        on_segment, on_ray = ((high - low) / 2).clamp(max=g), (high - g).clamp(min=g)
        miss = (g + on_segment - high) ** 2 + (g - on_segment - low) ** 2
        z = torch.where(miss < (g + on_ray - high) ** 2 + low**2, on_segment, on_ray)
        return self.linear._pulled(sign * z, domain)

    def _certify(self, domain: Domain, like: Tensor) -> Certificate:
        linear = self.linear._certify(domain, like)
        lower, upper = linear.lower * 0.5**0.5, linear.upper * 2**0.5
        return proved("injective", lower, upper, "opposite pairs", like)

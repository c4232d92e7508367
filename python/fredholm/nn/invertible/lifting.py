"""The injective map to more channels."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import check_count, widened
from ..._common.user_code import current
from ...domains import Domain
from ...ops.pointwise.linear import linear
from ..certificates.certificate import Certificate, proved
from .base import Invertible, Pushed
from .bounded import bounded, spread_for


class Lifting(Invertible):
    """W u + b at each point, where W has full column rank. Its inverse is least squares.

    Args:
        max_condition: bounds the ratio of W's singular values.

    >>> layer, grid = fh.nn.Lifting(1, 4), fh.Grid(9, rule="left")
    >>> layer.inverse(layer(torch.ones(2, 1, 9), grid), grid).shape
    torch.Size([2, 1, 9])
    """

    _is_square = False
    _takes_shards = True

    def __init__(self, in_channels: int, out_channels: int, *, max_condition: float = 10.0) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        size = self.out_channels = check_count("out_channels", out_channels, self.in_channels + 1)
        self.spread = spread_for(max_condition, 1, 1)
        self._max_condition = float(max_condition)
        raw = torch.randn(size, size) / size**0.5
        self.weight = nn.Parameter(raw - raw.T)  # a rotation, which spreads u over all channels
        self.bias = nn.Parameter(torch.zeros(size))

    @property
    def _condition(self) -> float:
        return self._max_condition

    def _meaning(self) -> dict[str, Any]:
        return {"in_channels": self.in_channels, "max_condition": self._max_condition}

    def _matrix(self) -> Tensor:
        return bounded(widened(current(self, "weight")), self.spread)[:, : self.in_channels]

    def _offset(self) -> Tensor:
        return widened(current(self, "bias"))

    def _push(self, u: Tensor, domain: Domain, with_log: bool) -> Pushed:
        return domain._masked(linear(u, self._matrix(), self._offset())), None

    def _pull(self, v: Tensor, domain: Domain) -> Tensor:
        q, r = torch.linalg.qr(self._matrix())
        left = torch.linalg.solve_triangular(r, q.T, upper=True)
        return domain._masked(linear(v, left, -left @ self._offset()))

    def _certify(self, domain: Domain, like: Tensor) -> Certificate:
        values = torch.linalg.svdvals(self._matrix().double()).tolist()
        return proved("injective", values[-1], values[0], "singular values", like)

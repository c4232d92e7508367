"""Orthonormal coordinates of functions on one mesh, in which matrices have their L2 meaning."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._common.tiles import tiles
from ...bases import Basis
from ...domains import Domain
from ...ops.coefficients.modes import Modes

Map = Callable[[Tensor], Tensor]

MOST_UNKNOWNS = 4096


class Space:
    """Coordinates are (batch, channels * count), with the channel as the leading index."""

    count: int

    def __init__(self, domain: Domain, channels: int, like: Tensor) -> None:
        self.domain, self.channels, self.like = domain, channels, like

    @property
    def size(self) -> int:
        return self.channels * self.count

    def coordinates(self, u: Tensor) -> Tensor:
        raise NotImplementedError

    def function(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def matrix(self, linear: Map, to: Map) -> Tensor:
        """Of a linear map of functions, into the coordinates that `to` gives."""
        eye = torch.eye(self.size, dtype=self.like.dtype, device=self.like.device)
        pieces = tiles(self.size, self.channels * math.prod(self.domain.shape))
        return torch.cat([to(linear(self.function(eye[piece]))) for piece in pieces]).T


class Nodes(Space):
    """All functions. `coordinates` takes any number of channels."""

    def __init__(self, domain: Domain, channels: int, like: Tensor) -> None:
        super().__init__(domain, channels, like)
        weights = domain._measure(like).flatten()
        self._present = weights.nonzero()[:, 0]
        self._roots, self.count = weights[self._present].sqrt(), len(self._present)

    def coordinates(self, u: Tensor) -> Tensor:
        return (u.flatten(2)[..., self._present] * self._roots).flatten(1)

    def function(self, x: Tensor) -> Tensor:
        values = x.unflatten(1, (-1, self.count)) / self._roots
        zeros = x.new_zeros(*values.shape[:2], math.prod(self.domain.shape))
        return zeros.index_copy(2, self._present, values).unflatten(2, self.domain.shape)


class Span(Space):
    """The functions of a basis."""

    def __init__(self, basis: Basis, domain: Domain, channels: int, like: Tensor) -> None:
        super().__init__(domain, channels, like)
        self.modes, self.count = Modes(basis, domain, like), math.prod(basis.shape)

    def coordinates(self, u: Tensor) -> Tensor:
        return self.modes.coordinates(u).flatten(1)

    def function(self, x: Tensor) -> Tensor:
        return self.modes.function(x.reshape(len(x), -1, *self.modes.basis.shape))

    def beyond(self, u: Tensor) -> Tensor:
        """The part of u that is orthogonal to the span. A second pass removes the first's error."""
        for _ in range(2):
            u = u - self.modes.function(self.modes.coordinates(u))
        return u


def span_name(basis: Basis) -> str:
    return f"the span of {type(basis).__name__}{list(basis.shape)}"


def noise(like: Tensor, *shape: int) -> Tensor:
    """The same on every call, and without touching torch's generator."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, dtype=like.dtype, device="cpu", generator=generator).to(like.device)

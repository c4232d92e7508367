"""The pointwise part of an invertible layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import widened
from ..._common.module import Module
from ..._common.user_code import current
from ...domains import Domain
from ...ops.pointwise.linear import linear
from ...ops.spectral.layer import layer
from ..fields import field
from .activations import Activation
from .base import Pushed
from .bounded import Memo, bounded, inverted, log_det


class Pointwise(Module):
    """activation(W (u + term) + b), with W from `bounded`.

    `weight` and `bias` are True to train one, False for none, or a module of the coordinates.
    """

    weight: Tensor | nn.Module | None
    bias: Tensor | nn.Module | None

    def __init__(
        self,
        channels: int,
        spread: float,
        activation: Activation,
        weight: bool | nn.Module,
        bias: bool | nn.Module,
    ) -> None:
        super().__init__()
        self.channels, self.spread, self.activation = channels, spread, activation
        self._memo = Memo()
        for name, given, shape in (
            ("weight", weight, (channels, channels)),
            ("bias", bias, (channels,)),
        ):
            if not isinstance(given, bool | nn.Module):
                raise TypeError(
                    f"{name} is {given!r}, but it must be True, False or a module of the "
                    "coordinates."
                )
            own = nn.Parameter(0.1 * torch.randn(shape) / channels**0.5) if given is True else None
            setattr(self, name, given if isinstance(given, nn.Module) else own)

    @property
    def is_uniform(self) -> bool:
        return not isinstance(self.weight, nn.Module) and not isinstance(self.bias, nn.Module)

    def matrix(self, domain: Domain, like: Tensor, inverse: bool = False) -> Tensor:
        """W or its inverse: (channels, channels), or (1 or batch, points, channels, channels)."""
        if (weight := current(self, "weight")) is None:
            return torch.eye(self.channels, dtype=like.dtype, device=like.device)

        def compute(raw: Tensor) -> Tensor:
            matrix = bounded(widened(raw), self.spread)
            return inverted(matrix) if inverse else matrix

        if isinstance(weight, Tensor):
            return self._memo(inverse, weight, lambda: compute(weight))
        raw = field("weight", weight, domain, like, (self.channels,) * 2)
        return compute(raw.flatten(3).movedim(3, 1))

    def offset(self, domain: Domain, like: Tensor) -> Tensor:
        """b: (channels,), or (1 or batch, channels, *domain.shape)."""
        if isinstance(bias := current(self, "bias"), nn.Module):
            return field("bias", bias, domain, like, (self.channels,))
        return like.new_zeros(self.channels) if bias is None else widened(bias)

    def push(
        self, u: Tensor, domain: Domain, with_log: bool, term: Tensor | None = None, spec: str = ""
    ) -> Pushed:
        """With a `spec`, which needs `is_uniform`, `term` is the fused layer's coefficients."""
        matrix, offset, activation = self.matrix(domain, u), self.offset(domain, u), self.activation
        is_fused = bool(spec) and not with_log and not activation.is_smooth
        if spec:
            assert term is not None
            name = activation.name if is_fused else "identity"
            z = layer(
                u, matrix, offset, linear(term, matrix), spec, name, activation.slope, "float32"
            )
        else:
            z = pointwise_product(matrix, u if term is None else u + term) + _spread_out(offset, u)
        v = domain._masked(z if is_fused else activation(z))
        if not with_log:
            return v, None
        logs = domain._masked(activation.log_slopes(z)).flatten(1).sum(1)
        present = (domain._measure(u) != 0).flatten(1)
        return v, domain._summed(logs + torch.where(present, log_det(matrix), 0).sum(1))

    def pull(self, v: Tensor, domain: Domain) -> Tensor:
        z = self.activation.inverse(v) - _spread_out(self.offset(domain, v), v)
        return domain._masked(pointwise_product(self.matrix(domain, v, inverse=True), z))

    def matrix_bounds(self, domain: Domain, like: Tensor) -> tuple[float, float]:
        values = torch.linalg.svdvals(self.matrix(domain, like).double())
        return float(values.min()), float(values.max())

    def bounds(self, domain: Domain, like: Tensor) -> tuple[float, float]:
        (low, high), slopes = self.matrix_bounds(domain, like), self.activation.bounds
        return low * slopes[0], high * slopes[1]

    def _meaning(self) -> dict[str, Any]:
        return {"activation": self.activation.name, "negative_slope": self.activation.slope}

    def extra_repr(self) -> str:
        return f"{self.channels}, activation={self.activation.name!r}"


def pointwise_product(matrix: Tensor, u: Tensor) -> Tensor:
    if matrix.dim() == 2:
        return linear(u, matrix)
    return torch.einsum("bnoi,bin->bon", matrix, u.flatten(2)).reshape(u.shape)


def _spread_out(offset: Tensor, like: Tensor) -> Tensor:
    return offset.view(-1, *[1] * (like.dim() - 2)) if offset.dim() == 1 else offset

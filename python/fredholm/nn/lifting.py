"""The pointwise ends of a model: its input with the coordinates, and the networks that follow."""

import torch
from torch import Tensor, nn

from .._common.checks import check_parameter, widened, working_dtype
from .._common.user_code import is_exactly
from ..domains import Domain
from ..ops.dispatch.precision import requested_precision
from ..ops.spectral.mlp import mlp
from .inputs import first_parameter


class PointwiseNetwork(nn.Module):
    """Linear, GELU, linear over the channels of (batch, channels, *shape)."""

    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = nn.Linear(in_channels, hidden_channels)
        self.second = nn.Linear(hidden_channels, out_channels)

    def forward(self, u: Tensor) -> Tensor:
        if (tensors := self._plain_parameters()) is None:
            return self._as_written(u)
        check_parameter(u, tensors[0], "the layer")
        return mlp(u, *map(widened, tensors), "gelu", 0.0, requested_precision(u))

    def _plain_parameters(self) -> tuple[Tensor, ...] | None:
        """Both weights with their biases, unless a layer must be called as written."""
        first, second = self.first, self.second
        if not (is_exactly(first, nn.Linear) and is_exactly(second, nn.Linear)):
            return None
        tensors = (first.weight, first.bias, second.weight, second.bias)
        return None if any(t is None for t in tensors) else tensors

    def _as_written(self, u: Tensor) -> Tensor:
        like = first_parameter(self, otherwise=u)
        check_parameter(u, like, "the layer")
        hidden = nn.functional.gelu(self.first(u.movedim(1, -1).to(like.dtype, copy=True)))
        return self.second(hidden).movedim(-1, 1).to(u.dtype).contiguous()


def with_coordinates(u: Tensor, domain: Domain, dimension: int, *, is_scaled: bool) -> Tensor:
    """As further channels, and with 0 at the absent points."""
    if domain._dimension != dimension:
        raise ValueError(
            f"domain has {domain._dimension} dimensions but the model was built for "
            f"{dimension}. Build it with dimension={domain._dimension}."
        )
    points = _in_unit_box(domain, u) if is_scaled else domain._coordinates(u)
    coordinates = points.mT.unflatten(2, domain.shape)
    v = torch.cat([widened(u), coordinates.expand(u.shape[0], *coordinates.shape[1:])], 1)
    return domain._masked(v)


def _in_unit_box(domain: Domain, like: Tensor) -> Tensor:
    """(1 or batch, n, d). They are rounded only after the shift, so a far box keeps its digits."""
    if domain.bounds is None:
        raise ValueError(
            "domain has bounds=None, but scale_coordinates=True needs a box. Use "
            "fh.Points(points, weights, bounds=(low, high))."
        )
    points = domain._coordinates(like if like.is_mps else like.new_empty(0, dtype=torch.float64))
    axes = zip(points.unbind(2), domain.bounds, strict=True)
    scaled = torch.stack([(x - low) / (high - low) for x, (low, high) in axes], 2)
    return scaled.to(working_dtype(like.dtype))

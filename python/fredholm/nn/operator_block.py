"""An operator layer with the parts that deep models add to it."""

from typing import Any

from torch import Tensor

from .._common.checks import widened
from .._common.user_code import is_exactly
from ..domains import Domain
from ..ops.dispatch.precision import requested_precision
from ..ops.pointwise.channels import normalised
from ..ops.resampling import resample
from ..ops.spectral.block import Block, block
from .finite_rank import FiniteRank
from .lifting import PointwiseNetwork
from .operator_layer import OperatorLayer


class OperatorBlock(OperatorLayer):
    """u + network(layer(norm(u))), of which each part but the layer may be left out."""

    def __init__(
        self,
        integral: FiniteRank,
        *,
        activation: str,
        condition_features: int,
        normalize: bool,
        residual: bool,
        channel_mlp: bool,
    ) -> None:
        super().__init__(integral, activation=activation, condition_features=condition_features)
        self.normalize, self.residual, width = normalize, residual, self.out_channels
        self.network = PointwiseNetwork(width, width, width) if channel_mlp else None

    def forward(  # type: ignore[override]
        self,
        u: Tensor,
        domain: Domain | None = None,
        query: Domain | None = None,
        *,
        condition: Tensor | None = None,
    ) -> Tensor:
        x, domain, modulation = self._checked(u, domain, query, {}, condition)
        x = widened(x)
        assert domain is not None
        skip, target = x if query is None else resample(x, domain, query), query or domain
        given, own = x, skip
        if self.normalize:
            given = normalised(x.flatten(2)).view(x.shape)
            own = given if query is None else normalised(skip.flatten(2)).view(skip.shape)
        term, spec = self._term(given, u.dtype, domain, query, {}, modulation)
        is_plain = is_exactly(self.network, PointwiseNetwork) and isinstance(self.activation, str)
        tail = self.network._plain_parameters() if self.network is not None and is_plain else None
        is_added = tail is not None and self.residual and not self.normalize
        if tail is not None and isinstance(self.weight, Tensor):
            head = (own, widened(self.weight), self._constant(self.bias, x), term)
            tensors: Any = (*head, *map(widened, tail), x.new_full((x.shape[1],), float(is_added)))
            stages = (f"{self.activation} gelu identity", [self.negative_slope, 0.0, 0.0])
            out = block(Block._make((*tensors, spec, *stages)), requested_precision(x))
        else:
            out = self._combine(own, term, spec, target)
            out = self.activation(out) if callable(self.activation) else out
            out, is_added = out if self.network is None else self.network(out), False
        out = out + skip if self.residual and not is_added else out
        return (out if self._is_inside else target._masked(out)).to(u.dtype)

"""Invertible layers in sequence."""

import itertools
import math
from typing import cast

import torch
from torch import Tensor, nn

from ...bases import Basis
from ...domains import Domain
from ...ops.dispatch.torch_state import is_eager
from ..certificates.certificate import Certificate, composed, unknown
from ..certificates.operators import certifies_itself
from .base import Invertible, Pushed
from .reversible import reversibly


class Chain(Invertible):
    """The layers one after another, with their inverses, determinants and bounds composed.

    Begin with `Lifting` or `InjectiveReLU` for more channels; the chain is then injective.

    Args:
        reversible: keep no activations for backward, which rebuilds them with the inverses. Memory
            then does not grow with the depth. Layers must be deterministic and own all their
            parameters. Where the inverses have drifted, backward runs the earlier layers again. A
            value within rounding of a kink may get the slope of its other side.

    >>> basis, u = fh.bases.Cosine(6), torch.randn(2, 1, 20)
    >>> chain = fh.nn.Chain(fh.nn.Lifting(1, 4), fh.nn.BijectiveFiniteRank(4, basis))
    >>> torch.allclose(chain.inverse(chain(u)), u, atol=1e-5)
    True
    """

    def __init__(self, *layers: Invertible, reversible: bool = False) -> None:
        super().__init__()
        if not layers:
            raise ValueError("layers is empty. Give at least one.")
        for index, layer in enumerate(layers):
            if not isinstance(layer, Invertible):
                raise TypeError(
                    f"layers[{index}] is a {type(layer).__name__}, which has no inverse. Use an "
                    "invertible layer of fh.nn, or wrap it in Coupling, Injectivized or "
                    "InverseAtlas."
                )
        sized = [(index, one) for index, one in enumerate(layers) if one.in_channels is not None]
        for (i, first), (j, second) in itertools.pairwise(sized):
            if first.out_channels != second.in_channels:
                raise ValueError(
                    f"layers[{i}] gives {first.out_channels} channels but layers[{j}] takes "
                    f"{second.in_channels}. For more channels, put a Lifting between them."
                )
        if sized:
            self.in_channels, self.out_channels = sized[0][1].in_channels, sized[-1][1].out_channels
        self.layers, self.reversible = nn.ModuleList(layers), reversible

    @property
    def _is_square(self) -> bool:  # type: ignore[override]
        return all(layer._is_square for layer in self._steps)

    @property
    def _takes_shards(self) -> bool:  # type: ignore[override]
        return all(layer._takes_shards for layer in self._steps)

    @property
    def _condition(self) -> float:
        return math.prod([layer._condition for layer in self._steps])

    @property
    def _steps(self) -> list[Invertible]:
        return cast(list[Invertible], list(self.layers))

    def _push(self, u: Tensor, domain: Domain, with_log: bool) -> Pushed:
        if self.reversible and torch.is_grad_enabled() and is_eager():
            return reversibly(self.layers, u, domain, with_log)
        total = u.new_zeros(1)
        for layer in self._steps:
            if with_log or layer._is_changed:
                u, log = layer._pushed(u, domain, with_log)
            else:  # a call checks what the layer before it gave
                u, log = layer(u, domain), None
            total = total if log is None else total + log
        return u, total if with_log else None

    def _pull(self, v: Tensor, domain: Domain) -> Tensor:
        for layer in reversed(self._steps):
            v = layer._pulled(v, domain)
        return v

    def _range_tolerance(self, eps: float) -> float:
        return max(layer._range_tolerance(eps) for layer in self._steps)

    def _certify_within(
        self, domain: Domain, like: Tensor, span: Basis | None, radius: float | None
    ) -> Certificate:
        parts = []
        for layer in self._steps:
            parts.append(
                layer._certify_within(domain, like, span, radius)
                if certifies_itself(layer)
                else unknown("it has forward hooks, or a forward of its own")
            )
            span = radius = None  # a layer's outputs need not keep to them
        return composed(parts)

    def extra_repr(self) -> str:
        return "reversible=True" * self.reversible

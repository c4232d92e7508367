"""A network that the native kernels take."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...pairs import Pairs
from ..containment import contained
from ..fused_mlp import fusable_sequence, mlp_sum
from ..sides import Side
from .base import Course, ForwardMode, Plan


class NetworkPlan(Plan):
    usual = Course("native", forward_mode=ForwardMode.SLOW)

    def _sum(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        network = self.description.network
        assert network is not None and sources.u is not None
        if sources.u.is_complex():
            parts = [Side(*sources[:3], part) for part in (sources.u.real, sources.u.imag)]
            return torch.complex(*[self._sum(queries, part, pairs) for part in parts])
        mixes = not self.description.is_linear_after_g or network.output == "matrix"
        fused = partial(self._fused, pairs=pairs)
        return contained(fused, queries, sources, pairs, mixes_channels=mixes)

    def _fused(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        network, x, u = self.description.network, queries.points, sources.u
        assert network is not None and u is not None
        layers = fusable_sequence(network.net)
        assert layers is not None
        given: dict[str, Any] = {"x": x, "y": sources.points, "u_x": queries.u, "u_y": u}
        inputs = [(name.endswith("x"), given[name]) for name in network.inputs]
        values = sources.weights if network.output == "integrand" else u * sources.weights
        return mlp_sum(layers, inputs, network.output, values, x.shape[1], pairs, self.precision)

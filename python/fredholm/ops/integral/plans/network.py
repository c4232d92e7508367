"""A network that the native kernels take."""

from functools import partial

import torch
from torch import Tensor

from ....domains.rounding import middle
from ...pairs import Pairs
from ..containment import contained
from ..fused_mlp import Input, fusable_sequence, mlp_sum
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
        y, box = sources.points, self.geometry.box
        given = {
            "x": Input(at_queries=x),
            "y": Input(at_sources=y),
            "u_x": Input(at_queries=queries.u),
            "u_y": Input(at_sources=u),
            "edge": Input(at_edges=pairs.values),
        }
        if pairs.indices is None:
            if "x-y" in network.inputs:
                origin = middle(y.detach()) if y.shape[1] > 0 else 0
                given["x-y"] = Input(x - origin, origin - y)
        elif "x-y" in network.inputs or (box is not None and "y" in network.inputs):
            # A short edge would lose its digits in the difference of two parts.
            own, other = x.index_select(1, pairs.rows()), y.index_select(1, pairs.indices)
            if box is not None:
                given["y"] = Input(at_edges=(other := box.image(own, other)))
            given["x-y"] = Input(at_edges=own - other)
        inputs = [given[name] for name in network.inputs]
        values = sources.weights if network.output == "integrand" else u * sources.weights
        return mlp_sum(layers, inputs, network.output, values, x.shape[1], pairs, self.precision)

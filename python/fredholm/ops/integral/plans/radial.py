"""A radial profile that the native kernels have."""

import math
from functools import partial

import torch
from torch import Tensor

from ...._common.checks import holds_without_waiting
from ...dispatch import paths
from ...pairs import Pairs
from ...radial.native import Layout
from ...radial.op import radial
from ..containment import contained
from ..sides import Side, count_samples
from .base import Course, Plan, Shortcut


class RadialPlan(Plan):
    usual = Course("native", sums_per_matrix=math.inf)

    def _sum(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        assert sources.u is not None
        if sources.u.is_complex():  # both parts are channels of one sum
            parts = torch.cat([sources.u.real, sources.u.imag], 2)
            out = self._sum(queries, Side(*sources[:3], parts), pairs)
            return torch.complex(*out.tensor_split(2, 2))
        fused = partial(self._fused, pairs=pairs)
        return contained(fused, queries, sources, pairs, mixes_channels=False)

    def _fused(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        profile = self.description.profile
        assert profile is not None and sources.u is not None
        x, y, scale = profile.in_units(queries.points, sources.points)
        if profile.name == "wendland" and pairs.offsets is None:
            x, y = _absent_apart(x, y, scale, queries, sources)
        dtype, values = sources.u.dtype, (sources.u * sources.weights).to(x.dtype)
        assert profile.name is not None
        own, other = (None if t is None else t.to(x.dtype) for t in pairs[:2])
        rest = (own, other, pairs.offsets, pairs.indices, profile.name, self.geometry.is_symmetric)
        meshes = count_samples(x, y)
        if meshes != 1:
            x, y = x.expand(meshes, -1, -1), y.expand(meshes, -1, -1)
            return radial(x, y, scale, values, *rest).to(dtype)
        # All samples' channels are rows of one sum, which evaluates the kernel once.
        batch, count, channels = values.shape
        rows = values.mT.flatten().view(batch * channels, count)  # torch 2.11 exports no reshape
        out = radial(x, y, scale, rows.T[None], *rest).to(dtype)
        return out[0].unflatten(1, (batch, channels)).transpose(0, 1)


def _absent_apart(
    x: Tensor, y: Tensor, scale: Tensor, queries: Side, sources: Side
) -> tuple[Tensor, Tensor]:
    """Strings the absent points out along a line, beyond each other's support.

    They all lie at one place, where a compact kernel would take every pair of them.
    """

    def strung_out(points: Tensor, present: Tensor | None) -> Tensor:
        if present is None or holds_without_waiting(present):
            return points
        return points + (~present).cumsum(1) * ~present * (2 / scale.detach()).nan_to_num(0, 0)

    moved = strung_out(y, sources.anywhere)
    is_shared = x is y and queries.present is sources.present
    return moved if is_shared else strung_out(x, queries.anywhere), moved


class LaidOutPlan(Shortcut):
    """Keeps the points' layout. That and torch's dispatch cost twice the sum on 512 points.

    Its queries are its sources. With gradients, `exact` serves.
    """

    usual = RadialPlan.usual

    def __init__(self, exact: Plan, like: Tensor) -> None:
        super().__init__(exact)
        queries, sources = self.geometry.queries, self.geometry.sources
        self._weights = sources.weights.mT
        self._present = [
            None if t is None or t.all() else t.mT for t in (queries.present, sources.present)
        ]
        profile, (x, y) = self.description.profile, self.geometry.coordinates(like.dtype)
        assert profile is not None and profile.name is not None
        self._meshes = count_samples(x, y)
        x, y, scale = profile.in_units(x, y)
        if profile.name == "wendland":
            x, y = _absent_apart(x, y, scale, queries, sources)
        x, y = (t.expand(self._meshes, -1, -1) for t in (x, y))
        self._layout = Layout(x, y, scale, self.geometry.keys, profile.name)

    def after_g(self, values: Tensor, u_query: Tensor) -> Tensor:
        if torch.is_grad_enabled() or values.is_complex():
            return self.exact.after_g(values, u_query)
        paths.record("radial", "native")
        (own, other), weighted = self._present, values * self._weights
        weighted = weighted if other is None else torch.where(other, weighted, 0)
        out = self._layout.run(weighted.reshape(self._meshes, -1, weighted.shape[2]))
        out = out.reshape(*weighted.shape[:2], -1)
        return out if own is None else torch.where(own, out, 0)

"""Tiles of a kernel that sees many coordinates only through |x - y|² and x·y."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._common.user_code import has_hooks
from ...dispatch import paths
from ...dispatch.torch_state import is_eager
from ...formula.special import WithDerivatives
from ..geometry import Geometry
from ..wide_pairs import InProducts, Unrecognised
from .base import Plan
from .dense import Watcher
from .tiled import TiledPlan

_REASON = "its sums over the coordinates are products of matrices"


class ProductPlan(TiledPlan):
    """`width` counts the numbers that it holds per pair."""

    def __init__(self, plain: Plan, geometry: Geometry, width: int) -> None:
        super().__init__(plain.description, geometry, plain.precision, plain.why_exact, _REASON)
        self._width = width

    @staticmethod
    def may_serve(plain: Plan, like: Tensor) -> bool:
        geometry, kernel = plain.geometry, plain.description.kernel
        is_plain = geometry.has_all_pairs and not geometry.skip_self and geometry.box is None
        if not (is_plain and paths.forced is None and is_eager()) or torch.jit.is_tracing():
            return False
        return like.numel() > 0 and not any(map(has_hooks, kernel.modules()))

    @staticmethod
    def instead_of(plain: Plan, like: Tensor, *, may_be_delicate: bool) -> Plan:
        """That plan itself, unless a call on a few pairs shows that products serve."""
        geometry, u = plain.geometry, like.flatten(2)[..., :3]
        if geometry.inspect is not None:
            geometry.inspect()
        x, y = (
            t[:, :count] for t, count in zip(geometry.coordinates(u.dtype), (2, 3), strict=True)
        )
        products, watcher = InProducts(x), Watcher()
        with torch.random.fork_rng([u.device] if u.is_cuda else []), paths.unrecorded():
            try:
                values = u[..., :2].mT[:, :, None], plain.pointwise(u).mT[:, None]
                products.run(plain.on_pairs(u.dtype, watcher), x[:, :, None], y[:, None], *values)
            except Exception:  # it needs all points, or the real call will raise too
                return plain
        if products.width == 0 or (watcher.is_delicate and not may_be_delicate):
            return plain
        return ProductPlan(plain, geometry, 2 * products.width)

    def on(self, geometry: Geometry) -> Plan:
        return ProductPlan(self, geometry, self._width)

    def pair_width(self, channels: int) -> int:
        return self._width

    def on_pairs(
        self, dtype: torch.dtype, once: WithDerivatives | None = None
    ) -> Callable[..., Tensor]:
        function = super().on_pairs(dtype, once)

        def call(x: Tensor, *args: Any) -> Tensor:
            try:
                return InProducts(x).run(function, x, *args)
            except Unrecognised:
                return function(x, *args)

        return call

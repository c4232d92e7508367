"""A radial sum for an iteration, without gradients and with its layout made once.

Layout and torch's dispatch otherwise cost twice as much as the sum itself on 512 points.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._user_code import is_exactly
from ...kernels.radial import Radial
from .. import paths
from .low_rank import low_rank_factor
from .prepared import Integral
from .radial_native import Layout
from .sides import centred, count_samples

Sum = Callable[[Tensor], Tensor]


def repeated_radial(integral: Integral, like: Tensor) -> Sum | None:
    """`integral.after_g`, if the native kernel on all pairs serves it."""
    if (kernel := _on_all_pairs(integral, like)) is None:
        return None
    x, y = centred(integral.queries.points, integral.sources.points, like.dtype)
    meshes = count_samples(x, y)
    x, y, scale = kernel._in_units(x.expand(meshes, -1, -1), y.expand(meshes, -1, -1))
    layout = Layout(x, y, scale, integral.keys, kernel._profile)

    def run(weighted: Tensor) -> Tensor:
        paths.record("radial", "native")
        out = layout.run(weighted.reshape(meshes, -1, weighted.shape[2]))
        return out.reshape(*weighted.shape[:2], -1)

    return _with_weights(run, integral)


def compressed_radial(integral: Integral, like: Tensor) -> Sum | None:
    """The same through a factor of low rank, if there is one. The queries must be the sources."""
    kernel, points = _on_all_pairs(integral, like), integral.sources.points
    if kernel is None or len(points) != 1 or integral.keys.query_keys is not None:
        return None
    points = points[0].double()
    if (factor := low_rank_factor(points, kernel._scale(points), kernel._profile, like)) is None:
        return None
    transposed = factor.T

    def run(weighted: Tensor) -> Tensor:
        return weighted.flatten(0, 1).mm(transposed).mm(factor).view(weighted.shape)

    return _with_weights(run, integral)


def _on_all_pairs(integral: Integral, like: Tensor) -> Radial | None:
    if (
        not is_exactly(integral.kernel, Radial)
        or (integral.in_float64 and like.dtype != torch.float64)
        or integral.alpha is not None
        or integral.neighbors is not None
        or paths.forced in ("reference", "matmul")
        or not like.is_cpu  # on a card, the op's trial decides
    ):
        return None
    return integral.kernel


def _with_weights(run: Sum, integral: Integral) -> Sum:
    weights = integral.sources.weights.mT
    own, other = (
        None if t is None or t.all() else t.mT
        for t in (integral.queries.present, integral.sources.present)
    )

    def apply(values: Tensor) -> Tensor:
        out = run(values * weights if other is None else torch.where(other, values * weights, 0))
        return out if own is None else torch.where(own, out, 0)

    return apply

"""Which plan serves a kernel on its geometry. Every threshold is here."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...domains import Domain
from ...kernels.abel import without_singularity
from ...kernels.description import Description
from ...kernels.kernel import Kernel
from .. import paths
from ..formula.op import has_back_end
from ..registration import may_break_graph
from .fused_mlp import fusable_sequence
from .geometry import Geometry, Reach, geometry_of
from .plans.attention import AttentionPlan
from .plans.base import Plan
from .plans.formula import FormulaPlan
from .plans.low_rank import ENTRY_ERROR, LowRankPlan, low_rank_factor
from .plans.network import NetworkPlan
from .plans.radial import LaidOutPlan, RadialPlan
from .plans.stored import StoredPlan
from .plans.tiled import TiledPlan

_MOST_STORED = 1 << 22


def prepare(
    kernel: Kernel,
    domain: Domain,
    query: Domain,
    like: Tensor,
    reach: Reach,
    *,
    precision: str = "float32",
    volume: Tensor | None = None,
) -> Plan:
    """For functions like these. With `volume`, the weights are divided by it until the end."""
    description = kernel._describe()
    geometry = geometry_of(description, domain, query, like, reach, volume)
    if description.holds_singularity:
        description = without_singularity(
            description, geometry.queries.points, geometry.sources.points
        )
    return select(description, geometry, like)(description, geometry, precision)


def select(description: Description, geometry: Geometry, like: Tensor) -> type[Plan]:
    profile, network = description.profile, description.network
    if description.softmax is not None:
        return AttentionPlan
    if description.is_singular:
        return TiledPlan
    is_forced = paths.forced == "formula"
    if not (geometry.skip_self or geometry.keys.is_differentiable or is_forced):
        if profile is not None and profile.name is not None:
            return RadialPlan
        if network is not None and like.shape[1] > 0 and fusable_sequence(network.net) is not None:
            return NetworkPlan
    if (
        paths.forced in ("reference", "matmul")
        or torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or (network is not None and not is_forced)  # torch's products are faster
        or 0
        in (*like.shape[:2], geometry.queries.points.shape[1], geometry.sources.points.shape[1])
        or not has_back_end(like)
    ):
        return TiledPlan
    return FormulaPlan


def leaves_graph(kernel: Kernel, reach: Reach) -> bool:
    """Whether a call that is being compiled should run as a formula, which needs Python."""
    if not torch.compiler.is_dynamo_compiling():
        return False
    description = kernel._describe()
    profile = description.profile
    is_native = profile is not None and profile.name is not None and not reach.skip_self
    is_function = description.network is None and not description.ties_sources and not is_native
    return is_function and may_break_graph()


def select_repeated(
    plan: Plan, like: Tensor, *, row: Sequence[int] | None = None, error: float = 0.0
) -> Plan:
    """The same integral for an iteration. Its queries must be its sources.

    Args:
        row: the shape of one row of a linear kernel's matrix, if the matrix may be stored.
        error: by how much each value of the kernel may be off.
    """
    geometry, profile = plan.geometry, plan.description.profile
    if not isinstance(plan, RadialPlan):
        is_small = row is not None and math.prod(row) * like.shape[2] <= _MOST_STORED
        return StoredPlan(plan, like) if is_small else plan
    if (
        torch.is_grad_enabled()
        or geometry.placed(like.dtype) != like.dtype
        or geometry.neighbors is not None
        or paths.forced in ("reference", "matmul")
        or not like.is_cpu  # on a card, the op's trial decides
    ):
        return plan
    assert profile is not None and profile.name is not None
    points = geometry.sources.points
    if ENTRY_ERROR[like.dtype] < error and len(points) == 1 and geometry.keys.query_keys is None:
        points = points[0].double()
        factor = low_rank_factor(points, profile.scale(points), profile.name, like)
        if factor is not None:
            return LowRankPlan(plan, factor)
    return LaidOutPlan(plan, like)

"""Which plan serves a kernel on its geometry. Every threshold is here."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._common.checks import is_readable
from ..._torch_private import may_break_graph
from ...domains import Domain
from ...domains.rounding import some_points
from ...kernels.abel import without_singularity
from ...kernels.description import Description, Profile
from ...kernels.kernel import Kernel
from ..dispatch import faults, paths
from ..formula.op import why_no_back_end
from ..summation.gap_kernel import DIPOLE, LAPLACE, kernel_of
from ..summation.op import FEW_POINTS, why_exact
from .fused_mlp import fusable_sequence
from .geometry import Geometry, Reach, Tolerance, geometry_of
from .inspection import is_due
from .plans.attention import AttentionPlan
from .plans.base import Plan
from .plans.formula import FormulaPlan
from .plans.laplace import LaplacePlan
from .plans.low_rank import ENTRY_ERROR, LowRankPlan, low_rank_factor
from .plans.multipole import MultipoleFormulaPlan, MultipolePlan
from .plans.network import NetworkPlan
from .plans.radial import LaidOutPlan, RadialPlan
from .plans.stored import StoredPlan
from .plans.tiled import TiledPlan
from .sides import count_samples

_MOST_STORED_AT_ONCE = 1 << 22
_MOST_STORED = 1 << 26
_SUMS_OF_AN_ITERATION = 12  # as a guess
_FEWEST_FAST_PAIRS = 1 << 25  # below which even the question costs too much
# Wendland's kernel has a kink at the rim of its support, which limits the accuracy of a far field.
_LEAST_FOR_COMPACT = 1e-4
_FEWEST_IN_SUPPORT = 1 << 13


def prepare(
    kernel: Kernel,
    domain: Domain,
    query: Domain,
    like: Tensor,
    reach: Reach,
    *,
    precision: str = "float32",
    volume: Tensor | None = None,
    tolerance: Tolerance | None = None,
) -> Plan:
    """For functions like these. With `volume`, the weights are divided by it until the end."""
    description = kernel._describe()
    geometry = geometry_of(description, domain, query, like, reach, volume)
    if description.holds_singularity:
        description = without_singularity(
            description, geometry.queries.points, geometry.sources.points
        )
    exact = select(description, geometry, like)(description, geometry, precision)
    if (
        description.is_users
        and isinstance(exact, TiledPlan)
        and is_due(description.kernel, geometry, like)
    ):
        whole = TiledPlan(description, geometry, precision)
        exact.geometry = geometry._replace(inspect=functools.partial(whole.inspect, like.detach()))
    if tolerance is None:
        return exact
    if (reason := _why_exact(exact, like, tolerance)) is None:
        return _fast(exact, tolerance)
    if not torch.compiler.is_compiling():
        paths.record("summation", "exact", reason)
    return exact


def select(description: Description, geometry: Geometry, like: Tensor) -> Callable[..., Plan]:
    profile, network = description.profile, description.network
    if description.softmax is not None:
        return AttentionPlan
    if description.is_singular:
        return TiledPlan
    is_forced = paths.forced == "formula"
    if description.layer is not None and geometry.has_all_pairs and not is_forced:
        return LaplacePlan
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
    ):
        return TiledPlan
    if reason := why_no_back_end(like):
        return functools.partial(TiledPlan, reason=reason)
    return FormulaPlan


def select_fast(exact: Plan, like: Tensor, tolerance: Tolerance) -> Plan:
    """The same integral to a tolerance, if that may pay."""
    return _fast(exact, tolerance) if _why_exact(exact, like, tolerance) is None else exact


def _fast(exact: Plan, tolerance: Tolerance) -> Plan:
    description, geometry = exact.description, exact.geometry._replace(tolerance=tolerance)
    profile = description.profile
    if description.layer is not None:
        return LaplacePlan(description, geometry, exact.precision)
    if profile is not None and profile.name is not None:
        return MultipolePlan(description, geometry, exact.precision)
    return MultipoleFormulaPlan(description, geometry, exact.precision)


def _why_exact(exact: Plan, like: Tensor, tolerance: Tolerance) -> str | None:
    description, geometry = exact.description, exact.geometry
    (x, y), profile = (geometry.queries.points, geometry.sources.points), description.profile
    name = LAPLACE if description.layer is not None else None if profile is None else profile.name
    if not geometry.has_all_pairs:
        return "a causal sum or one over neighbours has no fast plan"
    if not description.is_linear_after_g or description.network is not None:
        return f"this {type(description.kernel).__name__} has no fast plan"
    if name is None and not isinstance(exact, FormulaPlan):
        return "the kernel is not traced here"
    if name is not None and geometry.dimension > 3:
        return f"the points have {geometry.dimension} axes, and a tree at most 3"
    if name not in (None, "wendland") and torch.compiler.is_compiling():
        return None  # the op decides as it runs
    if x.shape[1] * y.shape[1] <= _FEWEST_FAST_PAIRS and paths.forced != "multipole":
        return FEW_POINTS
    if name in (None, "wendland") and not is_readable(x, y):
        return "the points cannot be read here"
    if name is None or (name == LAPLACE and geometry.dimension == 1):
        return None  # the trace decides, or the kernel's own check
    placed = like.new_empty(0, dtype=geometry.placed(like.dtype))
    recipe = DIPOLE if description.reads_normals else name
    kernel = kernel_of(recipe, geometry.dimension, int(profile is not None), placed.dtype)
    channels = like.shape[:2].numel() // max(1, count_samples(x, y))
    reason = why_exact(kernel, placed, x.shape[1], y.shape[1], channels, *tolerance)
    if reason is not None or profile is None or name != "wendland" or paths.forced == "multipole":
        return reason
    if tolerance.tol < _LEAST_FOR_COMPACT or _in_support(x, y, profile) < _FEWEST_IN_SUPPORT:
        return "the exact sum already skips what lies outside the support"
    return None


def _in_support(x: Tensor, y: Tensor, profile: Profile) -> float:
    """About how many sources a query has within a lengthscale."""
    with torch.no_grad():
        sample = y[:, :: -(-y.shape[1] // 4093)]
        gaps = (some_points(x)[:, :, None] - sample[:, None]) * profile.scale(y)
        is_inside = gaps.square().sum(3) < 1
    return float(is_inside.float().mean()) * y.shape[1] if is_readable(is_inside) else 0


def leaves_graph(kernel: Kernel, reach: Reach, *, has_tolerance: bool) -> bool:
    """Whether a call that is being compiled should run in Python, where it can be traced."""
    if not torch.compiler.is_dynamo_compiling():
        return False
    description = kernel._describe()
    profile = description.profile
    is_native = profile is not None and profile.name is not None and not reach.skip_self
    is_native |= description.layer is not None and reach == Reach(skip_self=reach.skip_self)
    is_function = description.network is None and not description.ties_sources and not is_native
    return (is_function or has_tolerance) and may_break_graph()


def select_repeated(
    plan: Plan, like: Tensor, *, row: Sequence[int] | None = None, error: float = 0.0
) -> Plan:
    """The same integral for an iteration. Its queries must be its sources.

    Args:
        row: the shape of one row of a linear kernel's matrix, if the matrix may be stored.
        error: the relative error that its sums may have.
    """
    geometry, profile = plan.geometry, plan.description.profile
    keeps_layout = (
        isinstance(plan, RadialPlan)
        and not torch.is_grad_enabled()
        and geometry.placed(like.dtype) == like.dtype
        and geometry.neighbors is None
        and paths.forced not in ("reference", "matmul", "multipole")
        and like.is_cpu  # on a card, the op's trial decides
        and faults.DISABLED.isdisjoint(("radial", "cholesky"))
    )
    points = geometry.sources.points
    if (
        keeps_layout
        and ENTRY_ERROR[like.dtype] < error
        and len(points) == 1
        and geometry.has_all_pairs
    ):
        assert profile is not None and profile.name is not None
        points = points[0].double()
        factor = low_rank_factor(points, profile.scale(points), profile.name, like)
        if factor is not None:
            return LowRankPlan(plan, factor)
    if error > 0:
        plan = select_fast(plan, like, Tolerance(error, _SUMS_OF_AN_ITERATION))
    if isinstance(plan, RadialPlan | MultipolePlan | LaplacePlan):  # no slower than a matrix
        return LaidOutPlan(plan, like) if keeps_layout and isinstance(plan, RadialPlan) else plan
    entries = math.inf if row is None else math.prod(row) * like.shape[2]
    if entries <= _MOST_STORED_AT_ONCE and plan.geometry.tolerance is None:
        return StoredPlan(plan, like, waits=False)
    if entries <= _MOST_STORED and geometry.neighbors is None and not torch.is_grad_enabled():
        return StoredPlan(plan, like, waits=True)
    return plan

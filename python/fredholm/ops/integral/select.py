"""Which plan serves a kernel on its geometry, and the thresholds of that choice."""

import functools
import math

import torch
from torch import Tensor

from ..._common.checks import is_readable
from ..._common.user_code import has_hooks
from ..._torch_private import may_break_graph
from ...domains import Domain
from ...domains.rounding import some_points
from ...kernels.description import Description, Network, Profile
from ...kernels.kernel import Kernel
from ..dispatch import faults, paths
from ..dispatch.torch_state import is_eager
from ..formula.columns import MOST_FEATURES
from ..formula.op import why_no_back_end
from ..summation.gap_kernel import DIPOLE, LAPLACE, kernel_of
from ..summation.op import FEW_POINTS, why_exact
from .fused_mlp import fusable_sequence
from .gap_forms import gap_form
from .geometry import Geometry, Reach, Tolerance, has_equal_steps
from .inspection import findings, is_due
from .lattices import lattice_of
from .matrices import kernel_matrix, row_shape
from .options import may_be_singular
from .plans.attention import AttentionPlan
from .plans.base import Plan
from .plans.close import ClosePlan
from .plans.dense import DensePlan
from .plans.fft import FFTPlan
from .plans.formula import FormulaPlan
from .plans.laplace import LaplacePlan
from .plans.low_rank import ENTRY_ERROR, LowRankPlan, low_rank_factor
from .plans.multipole import MultipoleFormulaPlan, MultipolePlan
from .plans.network import NetworkPlan
from .plans.products import ProductPlan
from .plans.radial import LaidOutPlan, RadialPlan
from .plans.stored import StoredPlan
from .plans.tiled import TiledPlan
from .sides import count_samples
from .wide_pairs import FEWEST_COORDINATES

# Pairs times their numbers, up to which plain torch ends before a fused op would begin.
_MOST_DENSE = 1 << 16
_WIDEST_DENSE = 16  # times as many, in the widest tensor of a user's function
_MOST_STORED_AT_ONCE = 1 << 22
_MOST_STORED = 1 << 26
_SUMS_OF_AN_ITERATION = 12  # as a guess
# In the time of one channel of one pair, where a pair's kernel takes six.
_LEAST_FOR_FFT, _PER_NODE_OF_FFT = 1 << 25, 300
_FEWEST_FAST_PAIRS = 1 << 25  # below which even the question costs too much
# Wendland's kernel has a kink at the rim of its support, which limits the accuracy of a far field.
_LEAST_FOR_COMPACT = 1e-4
_FEWEST_IN_SUPPORT = 1 << 13
_WIDEST_RADIAL = 160  # coordinates, from which products of matrices beat the native sum on a CPU


def select(
    description: Description,
    geometry: Geometry,
    like: Tensor,
    precision: str,
    tolerance: Tolerance | None,
) -> Plan:
    """For functions like these."""
    if geometry.stand_ins is not None:
        return _with_close_queries(description, geometry, like, precision, tolerance)
    kind, reason = _exact_kind(description, geometry, like)
    if description.is_users and kind in (DensePlan, FormulaPlan, TiledPlan):
        geometry, kind = _inspected(description, geometry, like, kind)
    why = tolerance and _why_exact(kind, description, geometry, like, tolerance)
    exact = (
        TiledPlan(description, geometry, precision, why, reason)
        if kind is TiledPlan
        else kind(description, geometry, precision, why)
    )
    if geometry.dimension >= FEWEST_COORDINATES and _products_pay(exact, like):
        return ProductPlan.instead_of(exact, like, may_be_delicate=not _is_traceable(exact))
    if (plan := on_lattice(exact, like)) is exact and tolerance is not None and why is None:
        return _fast(description, geometry, precision, tolerance)
    if isinstance(plan, FFTPlan) and tolerance is not None and geometry.has_all_pairs:
        return plan.unchecked(torch.float64)
    return plan


def _products_pay(plan: Plan, like: Tensor) -> bool:
    if isinstance(plan, RadialPlan):
        pays = plan.geometry.dimension >= _WIDEST_RADIAL * (1 if like.is_cpu else 4)
    else:
        pays = isinstance(plan, TiledPlan) and (like.is_cpu or not _is_traceable(plan))
    return pays and ProductPlan.may_serve(plan, like)


def _is_traceable(plan: Plan) -> bool:
    """A formula has derivatives where torch gives NaN, so tiles cannot always take its place."""
    return isinstance(plan, FormulaPlan) and plan.geometry.dimension <= MOST_FEATURES


def _with_close_queries(
    description: Description,
    geometry: Geometry,
    like: Tensor,
    precision: str,
    tolerance: Tolerance | None,
) -> Plan:
    assert geometry.stand_ins is not None
    is_close = (geometry.queries.points != geometry.stand_ins).any(2).any(0)
    rows, other_rows = (own.nonzero()[:, 0] for own in (is_close, ~is_close))
    is_fused = description.network is None and paths.forced != "reference"
    kind = FormulaPlan if is_fused and why_no_back_end(like) is None else TiledPlan
    exact = kind(description, geometry._replace(skip_self=True), precision)
    if len(other_rows) == 0:
        return exact
    rest = geometry.part(other_rows[None], slice(None))._replace(stand_ins=None)
    return ClosePlan(exact, select(description, rest, like, precision, tolerance), rows, other_rows)


def on_lattice(plan: Plan, like: Tensor) -> Plan:
    """The FFT in its place, where that applies and pays."""
    geometry, profile, forced = plan.geometry, plan.description.profile, paths.forced
    if forced not in (None, "fft") or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return plan
    pairs, channels = _count_pairs(geometry), like.shape[:2].numel()
    if pairs * (6 + channels) <= _LEAST_FOR_FFT * (forced is None) or not _may_convolve(plan, like):
        return plan
    if (lattice := lattice_of(geometry)) is None:
        return plan
    if profile is not None and profile.name == "wendland":  # whose sum skips the other pairs
        x, y = geometry.queries.points, geometry.sources.points
        pairs = x.shape[1] * min(y.shape[1], 4 * int(_in_support(x, y, profile)))
    both = zip(lattice.queries.shape, lattice.sources.shape, strict=True)
    nodes = math.prod(m + n for m, n in both)
    if forced is None and pairs * (6 + channels) <= _PER_NODE_OF_FFT * nodes * (2 + channels):
        return plan
    form = gap_form(plan, plan.pointwise(like.flatten(2)).detach())
    if form is None or (geometry.alpha is not None and (form.left, form.right) != (None, None)):
        return plan
    return FFTPlan.of(plan, lattice, form, like)


def _may_convolve(plan: Plan, like: Tensor) -> bool:
    geometry = plan.geometry
    if like.is_mps or like.numel() == 0 or not plan.description.is_linear_after_g:
        return False
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    if geometry.keys.query_keys is None:
        return geometry.neighbors is None and _count_pairs(geometry) > 0
    is_shared = geometry.queries.points is geometry.sources.points
    has_plain_shares = geometry.grid is not None or not geometry.has_cell_shares
    return geometry.neighbors is None and is_shared and has_plain_shares


def has_few_pairs(domain: Domain, query: Domain, reach: Reach, like: Tensor) -> bool:
    """Whether `DensePlan` may serve."""
    pairs = (
        math.prod(domain.shape) * math.prod(query.shape) * max(domain._meshes(), query._meshes())
    )
    return like.is_cpu and reach == Reach() and pairs <= _MOST_DENSE


def _exact_kind(
    description: Description, geometry: Geometry, like: Tensor
) -> tuple[type[Plan], str | None]:
    """Also gives the reason for tiles, if the device is the cause."""
    profile, network, forced = description.profile, description.network, paths.forced
    is_sum = geometry.reduction(description) is None
    if description.attention is not None:
        return AttentionPlan, None
    if description.is_singular:
        return TiledPlan, None
    is_plain = is_sum and geometry.box is None and forced != "formula"
    if description.layer is not None and geometry.has_all_pairs and is_plain:
        return LaplacePlan, None
    if forced is None and network is None and _is_dense(description, geometry, like):
        return DensePlan, None
    if is_sum and not (
        geometry.skip_self or geometry.keys.is_differentiable or forced == "formula"
    ):
        if profile is not None and profile.name is not None and is_plain:
            return RadialPlan, None
        if network is not None and like.shape[1] > 0 and _is_fusable(network, geometry):
            return NetworkPlan, None
    if (
        forced in ("reference", "matmul")
        or torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or (network is not None and forced != "formula")  # torch's products are faster
        or description.reads_edges
        or 0
        in (*like.shape[:2], geometry.queries.points.shape[1], geometry.sources.points.shape[1])
    ):
        return TiledPlan, None
    reason = why_no_back_end(like)
    return (FormulaPlan, None) if reason is None else (TiledPlan, reason)


def _is_fusable(network: Network, geometry: Geometry) -> bool:
    """Without a graph, nothing holds the image of y at each pair."""
    reads_images = geometry.box is not None and ("y" in network.inputs or "x-y" in network.inputs)
    return fusable_sequence(network.net) is not None and not (
        reads_images and geometry.neighbors is None
    )


def _is_dense(description: Description, geometry: Geometry, like: Tensor) -> bool:
    if not (like.is_cpu and is_eager()) or torch.jit.is_tracing():
        return False
    if not geometry.has_all_pairs or geometry.skip_self or description.reads_normals:
        return False
    if geometry.correction is not None:
        return False
    width = geometry.dimension + (
        0
        if description.is_linear_after_g and geometry.reduce in ("sum", "mean")
        else like.shape[:2].numel()
    )
    name = description.profile and description.profile.name
    if like.numel() == 0 or not 0 < _count_pairs(geometry) * width <= _most_dense(name):
        return False
    if description.profile is not None and name is not None:
        return description.profile.is_ordinary()
    return why_no_back_end(like) is None and not any(map(has_hooks, description.kernel.modules()))


def _most_dense(profile: str | None) -> int:
    """A trace takes longer to begin than a native sum, and a root is slow in plain torch."""
    if profile is None:
        return 4 * _MOST_DENSE
    return _MOST_DENSE if profile in ("gaussian", "cauchy") else _MOST_DENSE // 4


def _count_pairs(geometry: Geometry) -> int:
    x, y = geometry.queries.points, geometry.sources.points
    return count_samples(x, y) * x.shape[1] * y.shape[1]


def _inspected(
    description: Description, geometry: Geometry, like: Tensor, kind: type[Plan]
) -> tuple[Geometry, type[Plan]]:
    """A user's function is tried once before it sees real pairs. A trace may make that needless."""
    if is_due(description.kernel, geometry, like):
        whole = TiledPlan(description, geometry, "float32")
        if kind is not DensePlan:
            return geometry._replace(inspect=functools.partial(whole.inspect, like.detach())), kind
        whole.inspect(like)
    if kind is DensePlan:
        width = findings(description.kernel, geometry).width
        if _count_pairs(geometry) * width > _MOST_DENSE * _WIDEST_DENSE:
            return geometry, FormulaPlan
    return geometry, kind


def _fast(
    description: Description, geometry: Geometry, precision: str, tolerance: Tolerance
) -> Plan:
    geometry, profile = geometry._replace(tolerance=tolerance), description.profile
    if description.layer is not None:
        return LaplacePlan(description, geometry, precision)
    if profile is not None and profile.name is not None:
        return MultipolePlan(description, geometry, precision)
    return MultipoleFormulaPlan(description, geometry, precision)


def _why_exact(
    kind: type[Plan],
    description: Description,
    geometry: Geometry,
    like: Tensor,
    tolerance: Tolerance,
) -> str | None:
    """`kind` is that of the exact plan."""
    (x, y), profile = (geometry.queries.points, geometry.sources.points), description.profile
    name = LAPLACE if description.layer is not None else None if profile is None else profile.name
    if not geometry.has_all_pairs:
        return "a causal sum or one over neighbours has no fast plan"
    if geometry.box is not None or geometry.reduction(description) is not None:
        return "only a sum or a mean without periods has a fast plan"
    if not description.is_linear_after_g or description.network is not None:
        return f"this {type(description.kernel).__name__} has no fast plan"
    if name is None and kind not in (FormulaPlan, DensePlan, StoredPlan):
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


def leaves_graph(kernel: Kernel, domain: Domain, reach: Reach, *, has_tolerance: bool) -> bool:
    """Whether a call that is being compiled should run in Python, where it can be traced."""
    if not torch.compiler.is_dynamo_compiling():
        return False
    description = kernel._describe()
    if may_be_singular(description, domain, reach):
        return may_break_graph()
    profile = description.profile
    is_native = profile is not None and profile.name is not None and not reach.skip_self
    is_native |= description.layer is not None and reach == Reach(skip_self=reach.skip_self)
    is_native &= not reach.periodic and reach.reduce in ("sum", "mean")
    is_traced = description.network is None and description.attention is None
    is_function = is_traced and not description.is_singular and not is_native
    is_large_grid = has_equal_steps(domain) and 7 * math.prod(domain.shape) ** 2 > _LEAST_FOR_FFT
    may_convolve = is_large_grid and description.is_linear_after_g and reach.radius is None
    return (is_function or has_tolerance or may_convolve) and may_break_graph()


def select_repeated(plan: Plan, like: Tensor, error: float) -> Plan:
    """The same integral for an iteration, whose sums may have that relative error. Its queries must
    be its sources.
    """
    if isinstance(plan := on_lattice(plan.on(plan.geometry), like), FFTPlan):
        return plan.unchecked() if error > 0 and plan.geometry.has_all_pairs else plan
    description, geometry, profile = plan.description, plan.geometry, plan.description.profile
    points = geometry.sources.points
    keeps_layout = (
        isinstance(plan, RadialPlan)
        and not torch.is_grad_enabled()
        and geometry.placed(like.dtype) == like.dtype
        and geometry.neighbors is None
        and paths.forced not in ("reference", "matmul", "multipole")
        and like.is_cpu  # on a card, the op's trial decides
        and faults.DISABLED.isdisjoint(("radial", "cholesky"))
    )
    is_one_matrix = len(points) == 1 and geometry.has_all_pairs
    if keeps_layout and is_one_matrix and ENTRY_ERROR[like.dtype] < error:
        assert profile is not None and profile.name is not None
        points = points[0].double()
        factor = low_rank_factor(points, profile.scale(points), profile.name, like)
        if factor is not None:
            return LowRankPlan(plan, factor)
    tolerance = Tolerance(error, _SUMS_OF_AN_ITERATION)
    if error > 0 and _why_exact(type(plan), description, geometry, like, tolerance) is None:
        return _fast(description, geometry, plan.precision, tolerance)
    return LaidOutPlan(plan, like) if keeps_layout else plan


def stored_if_small(plan: Plan, like: Tensor) -> Plan:
    """For many sums of a linear kernel in float64, where even a native one is slower than that."""
    geometry = plan.geometry
    if isinstance(plan, FFTPlan) or geometry.neighbors is not None or paths.forced is not None:
        return plan
    if not 0 < _count_pairs(geometry) <= _MOST_STORED_AT_ONCE * 2:
        return plan
    if math.prod(row_shape(plan, like)) * geometry.shape[1] > _MOST_STORED_AT_ONCE * 2:
        return plan
    return StoredPlan(plan, kernel_matrix(plan, like))


def sums_before_storing(plan: Plan, like: Tensor, entries: int) -> float:
    """How often an iteration calls a linear kernel before it stores that many entries instead.

    A short one then stores nothing.
    """
    geometry = plan.geometry
    if plan.usual.sums_per_matrix == math.inf:  # no slower than a matrix
        return math.inf
    if entries <= _MOST_STORED_AT_ONCE and geometry.tolerance is None:
        return 0
    if entries <= _MOST_STORED and geometry.neighbors is None and not torch.is_grad_enabled():
        return plan.course(like).sums_per_matrix
    return math.inf

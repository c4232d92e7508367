"""The set-up of an integral as a value: its points, its pairs, and what follows from them alone."""

import functools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._common import constants
from ..._common.checks import is_readable, working_dtype
from ..._torch_private import current_stream, version
from ...domains import Domain
from ...domains.kept import are_equal
from ...kernels.abel import without_singularity
from ...kernels.description import Description
from ...kernels.kernel import Kernel
from ...kernels.radial import Cauchy
from ..dispatch import paths
from ..dispatch.torch_state import is_eager
from .constancy import state_of
from .geometry import Demands, Geometry, Reach, Tolerance, geometry_of
from .near.closed import DOUBLE
from .near.entry import corrected
from .neighbors import Neighbors
from .options import check_posed, is_singular
from .plans.base import Plan
from .plans.dense import DensePlan
from .select import has_few_pairs, select
from .sides import Side, count_samples, extreme_volume

_MOST_MATRICES = 4  # on one small mesh


class Owner:
    """For a `Binding` that has no other."""


class Binding(NamedTuple):
    """Where an integral runs. It serves any kernel, and reads that afresh for each plan.

    What it has set up stays with its `owner`, which is any object, until that dies or meets other
    points. The latest few small meshes are kept without one.
    """

    domain: Domain
    query: Domain
    reach: Reach
    owner: object = None
    trusts_versions: bool = False  # on a card, where comparing the points would be a wait

    def plan(self, kernel: Kernel, like: Tensor, tolerance: Tolerance | None = None) -> Plan:
        """For functions like these."""
        own = self._settled(description := kernel._describe(), like)
        return own._plan(
            kernel, description, like, tolerance, "float32", own._kept(like), rescales=False
        )

    def ready(
        self,
        kernel: Kernel,
        like: Tensor,
        tolerance: Tolerance | None,
        precision: str,
        edge_values: Tensor | None = None,
    ) -> Plan:
        """A plan that is only called. So it may divide extreme weights by their volume, or be the
        matrix of an earlier kernel with the same values.
        """
        if (own := self._settled(description := kernel._describe(), like)).reach.singular:
            kept = own._kept(like)
            return own._plan(kernel, description, like, tolerance, precision, kept, rescales=True)
        kept, state = self._kept(like), None
        if kept is not None and kept.is_small and kept.is_fixed and paths.forced is None:
            state, call = state_of(kernel), (like.shape, like.dtype, tolerance)
            for known, stored in kept.stored:
                if known == (call, state):
                    return stored
        plan = self._plan(
            kernel, description, like, tolerance, precision, kept, edge_values, rescales=True
        )
        if kept is None or state is None or not isinstance(plan, DensePlan):
            return plan
        if (found := plan.stored(like)) is not None:
            kept.stored = [((call, state), found), *kept.stored[: _MOST_MATRICES - 1]]
        return found or plan

    def _plan(
        self,
        kernel: Kernel,
        description: Description,
        like: Tensor,
        tolerance: Tolerance | None,
        precision: str,
        kept: "_Kept | None",
        edge_values: Tensor | None = None,
        *,
        rescales: bool,
    ) -> Plan:
        check_posed(kernel, description, self.reach, has_edge_values=edge_values is not None)
        demands = Demands.of(description)
        key = (demands, like.dtype, rescales, self.reach.nearest and like.shape[0])
        if kept is None or not kept.is_fixed:
            geometry = self._geometry(demands, like, kept, rescales=rescales)
        elif (found := kept.geometries.get(key)) is not None:
            geometry = found
        else:
            with torch.inference_mode(False):  # which autograd could not use later
                geometry = kept.copy._geometry(demands, like, kept, rescales=rescales)
            kept.geometries[key] = geometry
        if description.holds_singularity:
            points = (geometry.queries.points, geometry.sources.points)
            description = without_singularity(description, *points)
        if self.reach.singular and like.numel() > 0:
            geometry = self._corrected(description, geometry, like, tolerance, kept, key)
        if edge_values is not None:
            geometry = geometry._replace(edge_values=edge_values)
        geometry = geometry.with_parameters(description, like)
        return select(description, geometry, like, precision, tolerance)

    def _settled(self, description: Description, like: Tensor) -> "Binding":
        """With `singular` where that is the default."""
        if not is_singular(description, self.domain, self.reach, like):
            return self
        return self._replace(reach=self.reach._replace(singular=True))

    def _corrected(
        self,
        description: Description,
        geometry: Geometry,
        like: Tensor,
        tolerance: Tolerance | None,
        kept: "_Kept | None",
        key: Hashable,
    ) -> Geometry:
        """The latest one is kept, while the kernel provably stays the same."""

        def layer_of_one(geometry: Geometry) -> Tensor:
            ones = like.new_ones(
                geometry.shape[0], 1, geometry.shape[2], dtype=working_dtype(like.dtype)
            )
            with paths.unrecorded():
                return select(DOUBLE._describe(), geometry, ones, "float32", tolerance)(ones)[:, 0]

        given = (description, geometry, self.domain, like, self.reach.radius, layer_of_one)
        state = state_of(description.kernel) if kept is not None and kept.is_fixed else None
        if kept is None or state is None:
            return corrected(*given)
        fineness = tolerance.tol if tolerance and description.reads_normals else 0
        known = (key, like.shape[1], description.is_on_parts, paths.forced, state)
        if kept.corrected is None or kept.corrected[0] != known or kept.corrected[1] > fineness:
            with torch.inference_mode(False), torch.no_grad():
                kept.corrected = (known, fineness, corrected(*given))
        return kept.corrected[2]

    def _geometry(
        self, demands: Demands, like: Tensor, kept: "_Kept | None", *, rescales: bool
    ) -> Geometry:
        reach = self.reach
        if kept is not None and kept.neighbors is not None:
            reach = reach._replace(neighbors=kept.neighbors)
        volume = extreme_volume(self.domain, like) if rescales else None
        geometry = geometry_of(demands, self.domain, self.query, like, reach, volume)
        if kept is not None:
            kept.neighbors = geometry.neighbors
        return geometry._replace(totals=_totals(geometry)) if reach.reduce == "mean" else geometry

    def _kept(self, like: Tensor) -> "_Kept | None":
        if not is_eager() or (like.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        owner = self.owner
        if owner is None and has_few_pairs(self.domain, self.query, self.reach, like):
            owner = _anyone(self.domain.shape, self.query.shape)
        if owner is None and self.reach.singular:
            owner = _anyone_large(self.domain.shape, self.query.shape)
        if owner is None:
            return None
        leaves = self.domain._leaves() + ([] if self.query is self.domain else self.query._leaves())
        if not is_readable(like, *leaves):
            return None
        stream = current_stream(like.get_device()) if like.is_cuda else None
        sides = (_kind(self.domain), self.query is self.domain or _kind(self.query))
        kind = (self.reach, sides, like.device, stream, [t.requires_grad for t in leaves])
        if self.reach.singular and not self.domain._is_fixed:
            leaves = [*leaves, vars(self.domain)["_cells"]]
        kept = _owners.get(owner)
        if kept is None or not kept.suits(kind, leaves, trusts_versions=self.trusts_versions):
            _owners.pop(owner, None)
            is_small = has_few_pairs(self.domain, self.query, self.reach, like)
            others = () if is_small else _all_kept()  # layers share a search
            suiting = (one for one in others if one.suits(kind, leaves, trusts_versions=False))
            kept = _owners[owner] = next(suiting, None) or _Kept(self, kind, leaves, is_small)
        return kept


_ONE = Cauchy(1e300)  # at any distance


def _totals(geometry: Geometry) -> Tensor:
    """Those of a mean, with 1 in place of 0."""
    weights, (queries, sources) = geometry.sources.weights, geometry[:2]
    if geometry.has_all_pairs and not geometry.skip_self:
        totals = weights.sum(1, keepdim=True).expand(-1, queries.points.shape[1], -1)
    else:
        own, other = (Side(side.points.detach(), *side[1:]) for side in (queries, sources))
        box = geometry.box if geometry.skip_self else None
        plain = geometry._replace(queries=own, sources=other, normals=None, box=box, reduce="sum")
        samples = count_samples(*own, *other, geometry.keys.query_keys)
        ones = weights.new_ones(samples, 1, weights.shape[1])
        with paths.unrecorded():
            totals = select(_ONE._describe(), plain, ones, "float32", None)(ones).mT
    return totals.where(totals != 0, 1)


@functools.lru_cache(16)
def _anyone(shape: tuple[int, ...], query_shape: tuple[int, ...]) -> Owner:
    return Owner()


_anyone_large = functools.lru_cache(2)(_anyone.__wrapped__)


def _kind(domain: Domain) -> Hashable:
    """All that tells it from another, apart from its tensors."""
    return domain if domain._is_fixed else (domain.bounds, domain._is_plane_curve)


class _Kept:
    """It holds copies of the points, so that it notices any change, and keeps no graph alive."""

    def __init__(self, binding: Binding, kind: Any, leaves: list[Tensor], is_small: bool) -> None:
        with torch.inference_mode(False):
            domain = _copied(binding.domain)
            query = domain if binding.query is binding.domain else _copied(binding.query)
        self.copy, self.is_small = Binding(domain, query, binding.reach), is_small
        self._has_gradients = any(t.requires_grad for t in leaves)
        self._kind, self._copies = kind, domain._leaves() + query._leaves() * (query is not domain)
        self._copies += leaves[len(self._copies) :]  # any cells, which no user can change
        self._seen = [(weakref.ref(t), version(t)) for t in leaves if t.is_cuda]
        self.neighbors: Neighbors | None = None
        self.geometries: dict[Hashable, Geometry] = {}
        self.corrected: tuple[Any, float, Geometry] | None = None  # after its kernel and tolerance
        self.stored: list[tuple[Any, Plan]] = []  # by the kind of call and the kernel's state

    @property
    def is_fixed(self) -> bool:
        """Whether the copies can stand in for the points. Otherwise only the search is reused."""
        return not (self._has_gradients and torch.is_grad_enabled())

    def suits(self, kind: Any, leaves: list[Tensor], *, trusts_versions: bool) -> bool:
        if kind != self._kind:
            return False
        if not self._seen:
            return all(map(are_equal, leaves, self._copies))
        pairs = zip(leaves, self._seen, strict=True)
        if not all(t is seen() and version(t) == known for t, (seen, known) in pairs):
            return False
        if trusts_versions and not self._has_gradients:  # a fused optimiser counts no version
            return True
        both = zip(leaves, self._copies, strict=True)
        changes = [(~torch.isclose(t.detach(), old, 0, 0, equal_nan=True)).any() for t, old in both]
        return not torch.stack(changes).any()


def _all_kept() -> set[_Kept]:
    """Another thread may add one meanwhile."""
    owners = [owner for reference in _owners.keyrefs() if (owner := reference()) is not None]
    return {kept for owner in owners if (kept := _owners.get(owner)) is not None}


def _copied(domain: Domain) -> Domain:
    return domain._moved([t.detach().clone() for t in domain._leaves()])


_owners = weakref.WeakKeyDictionary[Any, _Kept]()
constants.on_clear.append(_owners.clear)

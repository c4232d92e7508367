"""Which pairs of points are summed directly, and which through the boxes of which level.

It goes down both trees, a level at a time. Two neighbouring boxes are summed directly if that is
cheaper than splitting both. Otherwise their children that lie apart interact through the level's
table, and the others are the next level's neighbours. So a sparse box next to a cluster is split
along with it, and only boxes of one size ever meet.

Two other plans are special cases. A narrow kernel has empty tables, which leaves a cut-off. A wide
one is smooth even between boxes that touch, which leaves a factor of low rank.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._common import constants
from ..blocks import Blocks
from ..formula.graph import ONE
from .accuracy import Sizes
from .costs import Prices, affordable_degree
from .gap_kernel import GapKernel
from .passes import Leaves, Product, products_of
from .polynomials import HIGHEST_DEGREE, count_terms
from .routes import Families, at, is_touching
from .tables import Request, Survey, Table, surveyed, table_of, usual_degree
from .tree import DEEPEST, Boxes, Tree

Result = TypeVar("Result")

# Of the tolerance, by dimension. Trees in fewer are deeper, and accuracy costs less there.
_SHARE_OF_LEVEL = {1: 0.02, 2: 0.05, 3: 0.15}
# Where boxes touch, the error gathers at the gap 0, and so do the pairs of surfaces and clusters.
_SHARE_IF_TOUCHING = 0.2
_CANCELLING = 4  # by how much the errors in a sum of one sign stay below their worst case
_MOST_IN_LEAF = 1024
_LARGEST_SHARED = 1 << 21  # numbers in a table that other meshes may find


class Problem(NamedTuple):
    kernel: GapKernel
    parameters: tuple[float, ...]
    tol: float
    prices: Prices


class Tier(NamedTuple):
    """One side's boxes on one level."""

    boxes: int
    parents: Tensor  # which boxes of the level above are split
    leaves: Leaves


class Level(NamedTuple):
    families: Families
    table: Table | None
    gain: float  # of the table
    queries: Tier
    sources: Tier
    products: list[Product]  # on a card, where listing them is a wait


class Layout(NamedTuple):
    waves: list[Blocks]  # of the direct sums
    levels: list[Level]  # from the first that has a table
    cost: float

    @property
    def name(self) -> str:
        return "cutoff" if not self.levels else "multipole" if self.waves else "low_rank"

    @property
    def degree(self) -> int:
        """One for all levels, so that passing between them is exact."""
        return max((level.table.degree for level in self.levels if level.table), default=0)


class _Side(NamedTuple):
    """One tree on one level."""

    tree: Tree
    level: int
    boxes: Boxes
    parents: Tensor | None = None
    children: Tensor | None = None  # of those parents

    def split(self, is_split: Tensor) -> "_Side":
        parents = is_split.nonzero()[:, 0]
        chosen = Boxes(self.boxes.runs[parents], self.boxes.places[parents])
        boxes, children = self.tree.children(chosen, self.level + 1)
        return _Side(self.tree, self.level + 1, boxes, parents, children)

    def tier(self, below: "_Side | None") -> Tier:
        assert self.parents is not None
        is_leaf = torch.ones_like(self.boxes.counts, dtype=torch.bool)
        if below is not None:
            is_leaf[below.parents] = False
        own = is_leaf.nonzero()[:, 0]
        leaves = Leaves(
            torch.column_stack([own, self.boxes.runs[own]]),
            self.tree.centres(self.boxes.places[own], self.level),
            self.tree.cube.side_at(self.level + 1),
        )
        return Tier(len(is_leaf), self.parents, leaves)


class _Step(NamedTuple):
    """A level, with the pairs of the level above that were split for it."""

    queries: _Side
    sources: _Side
    families: Families


class _Choice(NamedTuple):
    """How a level takes the pairs of its boxes."""

    request: Request
    survey: Survey
    is_last: bool  # whether it takes those that touch too
    gain: float = 1.0  # by which the table is multiplied


def layout_of(problem: Problem, sizes: Sizes, queries: Tree, sources: Tree) -> Layout:
    return _Descent(problem, sizes).from_roots(queries, sources)


class _Descent:
    def __init__(self, problem: Problem, sizes: Sizes) -> None:
        self.problem, self.sizes, self.prices = problem, sizes, problem.prices
        self.d = problem.kernel.dimension
        self.waves: list[Blocks] = []
        self.steps: list[tuple[_Step, Table | None, float]] = []
        self.latest: tuple[_Choice, Table] | None = None
        self.cost = 0.0

    def from_roots(self, query_tree: Tree, source_tree: Tree) -> Layout:
        queries, sources = (_Side(tree, 0, tree.root()) for tree in (query_tree, source_tree))
        partners = query_tree.order.new_full((1, 3**self.d), -1)
        partners[0, 3**self.d // 2] = 0
        while True:
            is_split, choice = self._decided(queries, sources, partners)
            self._sum_directly(queries, sources, partners.where(~is_split, -1))
            step = self._split(queries, sources, partners.where(is_split, -1), self._most_in_leaf())
            if step is None:
                break
            queries, sources = step.queries, step.sources
            partners = self._take(step, choice)
        levels, below = [], None
        for step, table, gain in reversed(self.steps):
            own = step.queries.tier(None if below is None else below.queries)
            other = step.sources.tier(None if below is None else below.sources)
            products = products_of(step.families, table) if table and table.matrices.is_cuda else []
            levels.append(Level(step.families, table, gain, own, other, products))
            below = step
        return Layout(self.waves, levels[::-1], self.cost)

    def _decided(
        self, queries: _Side, sources: _Side, partners: Tensor
    ) -> tuple[Tensor, _Choice | None]:
        """Which pairs to split, and the next level's choice. With none, far pairs are direct."""
        prices, never = self.prices, torch.zeros_like(partners, dtype=torch.bool)
        own = queries.boxes.counts.clamp(min=math.isqrt(prices.least_pairs))  # it fills a vector
        pairs = own[:, None] * at(sources.boxes.counts, partners)
        is_large = pairs > 2**self.d * 2 * prices.least_pairs
        has_table = self.latest is not None and self.problem.kernel.power is not None
        set_up = prices.level + (0 if has_table else prices.table)
        is_worthwhile = float((pairs * is_large).sum()) * prices.pair > 1.5 * set_up
        if queries.level == DEEPEST or not is_worthwhile:
            return never, None
        step = self._split(queries, sources, partners.where(is_large, -1), math.inf)
        assert step is not None
        points = step.families.by_offset(step.queries.boxes.counts, step.sources.boxes.counts)
        ones = (torch.ones_like(side.boxes.counts) for side in (step.queries, step.sources))
        boxes = step.families.by_offset(*ones)
        choice = self._closing(step, points, boxes)
        if choice is None:
            far = points * ~is_touching(self.d)
            if float(far.sum()) * prices.pair <= set_up / 2:
                return is_large, None
            if (choice := self._for_far_pairs(step, far, boxes)) is None:
                return never, None

        # About half of the pairs of points leave the direct sum, unless all do.
        each = float((boxes * prices.between_boxes(choice.survey.ranks)).sum() / boxes.sum())
        each = each if choice.is_last else 2 * (each + prices.least_pairs * prices.pair)
        own, other = (
            torch.zeros_like(side.boxes.counts).index_put_([below.parents], (table >= 0).sum(1))
            for side, below, table in zip(
                (queries, sources), step[:2], step.families[1:], strict=True
            )
        )
        return is_large & (pairs * prices.pair > own[:, None] * at(other, partners) * each), choice

    def _closing(self, step: _Step, points: Tensor, boxes: Tensor) -> _Choice | None:
        """A table for all offsets, if the kernel is smooth enough at 0 for that to pay."""
        if self.problem.kernel.mask is not ONE or self.problem.kernel.power is not None:
            return None
        request = self._request(step, points, share=_SHARE_IF_TOUCHING)
        highest = min(HIGHEST_DEGREE[self.d], usual_degree(self.d, self.problem.tol) + 2)
        if (survey := _survey(request, highest)) is None or survey.rough:
            return None
        saving = points * self.prices.pair - boxes * self.prices.between_boxes(survey.ranks)
        is_cheaper = saving[is_touching(self.d)].sum() > 0
        return _Choice(request, survey, is_last=True) if is_cheaper else None

    def _for_far_pairs(self, step: _Step, points: Tensor, boxes: Tensor) -> _Choice | None:
        request, gain = self._request(step, points, share=1), 1.0
        if (power := self.problem.kernel.power) is not None:  # one table then serves every size
            gain, offsets = request.side**power, (~is_touching(self.d)).nonzero()[:, 0]
            error = _rounded_down(request.error / gain)
            request = request._replace(side=1.0, error=error, offsets=tuple(offsets.tolist()))
            if self.latest is not None and (above := self.latest[0]).request.error <= error:
                cost = float((boxes * self.prices.between_boxes(above.survey.ranks)).sum())
                if cost * (1 - (above.request.error / error) ** 0.3) <= self.prices.table:
                    return above._replace(gain=gain)
        saving = float(points.sum()) * self.prices.pair
        survey = _survey(request, affordable_degree(self.d, self.problem.tol, self.prices, saving))
        return None if survey is None else _Choice(request, survey, is_last=False, gain=gain)

    def _request(self, step: _Step, points: Tensor, *, share: float) -> Request:
        """`points` counts the pairs of points that the table shall take at each offset."""
        problem, sizes = self.problem, self.sizes
        zone = max(1.0, float(points.sum() / step.queries.boxes.counts.sum()))
        size = min(sizes.random / math.sqrt(zone), _CANCELLING * sizes.coherent / zone)
        return Request(
            problem.kernel,
            problem.parameters,
            side=step.queries.tree.cube.side_at(step.queries.level),
            error=_rounded_down(share * _SHARE_OF_LEVEL[self.d] * problem.tol * size),
            offsets=tuple((points + points.flip(0)).nonzero()[:, 0].tolist()),
        )

    def _most_in_leaf(self) -> float:
        """Larger leaves would keep workers idle, and their sums would be long."""
        degrees = [table.degree for _, table, _ in self.steps if table is not None]
        if not degrees or self.steps[-1][0].queries.level == DEEPEST:
            return math.inf
        return max(_MOST_IN_LEAF, 8 * count_terms(self.d, max(degrees)))

    def _split(self, queries: _Side, sources: _Side, partners: Tensor, most: float) -> _Step | None:
        """Splits the boxes of those pairs, and any with more than `most` points."""
        own = (partners >= 0).any(1) | (queries.boxes.counts > most)
        other = torch.cat([sources.boxes.counts > most, own.new_zeros(1)])
        other[partners] = True
        other[-1] = False
        if not (own.any() or other.any()):
            return None
        queries, sources = queries.split(own), sources.split(other[:-1])
        assert queries.children is not None and sources.children is not None
        renumbered = torch.where(other, other.cumsum(0) - 1, -1)[partners[queries.parents]]
        return _Step(queries, sources, Families(renumbered, queries.children, sources.children))

    def _take(self, step: _Step, choice: _Choice | None) -> Tensor:
        """Accounts for a level's far pairs, and gives its partners."""
        families, table, like = step.families, None, step.queries.tree.points
        touching = is_touching(self.d).to(like.device)
        if not (families.partners >= 0).any():
            pass
        elif choice is None:
            apart = families.sources_at((~touching).nonzero()[:, 0])
            self._sum_directly(step.queries, step.sources, apart)
        elif choice.survey.ranks.any():
            if self.latest is None or self.latest[0].request != choice.request:
                self.latest = choice, _table(choice, like)
            table = self.latest[1]
            ones = (torch.ones_like(side.boxes.counts) for side in (step.queries, step.sources))
            each = self.prices.between_boxes(choice.survey.ranks)
            self.cost += float((families.by_offset(*ones) * each).sum())
        if choice is not None and choice.survey.rough and (families.partners >= 0).any():
            rough = families.sources_at(torch.tensor(choice.survey.rough, device=like.device))
            self._sum_directly(step.queries, step.sources, rough)
        if table is not None or self.steps:
            self.steps.append((step, table, 1.0 if choice is None else choice.gain))
        partners = families.sources_at(touching.nonzero()[:, 0])
        return partners.fill_(-1) if choice is not None and choice.is_last else partners

    def _sum_directly(self, queries: _Side, sources: _Side, partners: Tensor) -> None:
        own, columns = (partners >= 0).nonzero().unbind(1)
        if len(own) > 0:
            rectangles = queries.boxes.runs[own], sources.boxes.runs[partners[own, columns]]
            self.waves.append(Blocks.of_rectangles(*rectangles))
            pairs = rectangles[0].diff() * rectangles[1].diff()
            self.cost += float(pairs.sum()) * self.prices.pair


def _rounded_down(error: float) -> float:
    """To a power of the root of 2, so that similar meshes share their tables."""
    return 2.0 ** (math.floor(2 * math.log2(max(error, 1e-140))) / 2)


def _survey(request: Request, highest: int) -> Survey | None:
    return kept(
        ("survey", request, highest), lambda: surveyed(request, highest), torch.device("cpu")
    )


def _table(choice: _Choice, like: Tensor) -> Table:
    """A large one is kept only within its layout, or it would count twice against the cache."""
    build = functools.partial(table_of, choice.request, choice.survey, like)
    if choice.survey.ranks.square().sum() > _LARGEST_SHARED:
        return build()
    return kept(
        ("table", choice.request, choice.survey.degree, like.dtype, like.device), build, like.device
    )


def kept(key: tuple[object, ...], build: Callable[[], Result], device: torch.device) -> Result:
    """From the cache of all tables. `build` may give None."""
    if (found := constants.recall(key)) is None:
        found = constants.remember(key, (build(),), device)
    return found[0]

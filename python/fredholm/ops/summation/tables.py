"""How the boxes of one level interact, for one kernel and one error. All is on the host.

Seen from a box, each point of another box gives a function: the kernel. Their polynomial
coefficients are sampled, and the singular vectors of that sample are the level's basis. Each offset
between two boxes then needs only some leading vectors, and fewer the larger it is. A second sample
says how many. Errors are root mean squares over Chebyshev's distribution, which favours the faces
and corners of a box. So they hold for points on surfaces and in clusters too.

The native kernels fall steadily with the distance, so the nearest points are their worst. Any other
is also tested on *windows*, boxes of gaps that tile each offset's whole range, and `roughness`
bounds what lies between their nodes. An offset that fails is summed directly.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..formula.graph import ZERO
from . import polynomials
from .gap_kernel import GapKernel, reflected, unsigned, values_at
from .polynomials import HIGHEST_DEGREE, count_terms, exponents, lattice
from .roughness import rough_boxes

REACH = 3  # of an offset, in boxes along each axis

_TESTS = 6  # points for each offset and its opposite
_HARD_TESTS = 32  # that decide the degree
_FEWEST_SAMPLES = 256
_SHARE_OF_DEGREE = 1.0  # of the error, which the polynomials may have at the nearest offsets
_WINDOW_NODES = 10  # along an axis, at least
_WINDOW_SLACK = 64  # of the squared error, since the corners of a range have few of its pairs
_MOST_NUMBERS = 1 << 28  # in a table
_CHOICES = 6  # candidates for each point that stands for a box
_SLACK = 16  # numbers after the last matrix, which a vector may read
_CHUNK_NUMBERS = 1 << 16  # whose temporaries stay in the cache


class Request(NamedTuple):
    """All on which a table depends."""

    kernel: GapKernel
    parameters: tuple[float, ...]
    side: float  # of a box
    error: float  # allowed in the kernel's matrix at one pair, by its Frobenius norm
    offsets: tuple[int, ...]  # places in `offsets_in`; with each, its opposite is among them


class Survey(NamedTuple):
    """The cheap part of a table."""

    degree: int
    basis: Tensor  # (terms, rank), orthonormal
    ranks: Tensor  # for each offset; 0 where the kernel is negligible, or was not asked for
    rough: tuple[int, ...] = ()  # the offsets that were asked for, but that no table can take


class Table(NamedTuple):
    degree: int
    basis: Tensor  # (terms, rank): coefficients of the plain polynomials
    places: Tensor  # (7^d, 3) on the host: the start, the rows and the columns of each matrix
    matrices: Tensor  # end to end, by rank; each is (rank * inputs, rank * outputs)


@functools.cache
def offsets_in(d: int) -> Tensor:
    """From a source's box to a query's. The opposite of each is at the same place from the end."""
    return lattice(d, -REACH, REACH)


def usual_degree(d: int, tol: float) -> int:
    """About what a kernel that is singular at 0 needs."""
    return min(HIGHEST_DEGREE[d], 1 + math.ceil(1.9 * -math.log10(tol)))


class _Sampler:
    """The functions that points outside a box give inside it, as either side of the sum."""

    def __init__(self, request: Request) -> None:
        self.request, self.d = request, request.kernel.dimension
        self.nodes = request.kernel.both_ways
        self.weight = len(request.kernel.components) / max(1, len(self.nodes))  # of each square
        self.offsets = torch.tensor(request.offsets, device="cpu")
        self._draws = np.random.default_rng(0)

    def points_in(self, offsets: Tensor) -> Tensor:
        """One in the box at each offset. The units are half sides, from the centre of our box."""
        angles = torch.from_numpy(self._draws.uniform(0, math.pi, (len(offsets), self.d)))
        return angles.cos() - 2 * offsets_in(self.d)[offsets]

    def nearest_in(self, offsets: Tensor) -> Tensor:
        """Points of those boxes that are as near as they can be."""
        points, steps = self.points_in(offsets), offsets_in(self.d)[offsets]
        return torch.where(steps == 0, points, steps.sign() - 2 * steps)

    def drawn(self, count: int, among: Tensor) -> Tensor:
        """Offsets, of which the near ones are far likelier."""
        gaps = (offsets_in(self.d)[among].abs() - 1).clamp(min=0).square().sum(1)
        odds = (gaps.double() + 0.5).pow(-2.5).numpy()
        return among[self._draws.choice(len(among), count, p=odds / odds.sum())]

    def coefficients(self, points: Tensor, count: int) -> Tensor:
        """(components, points, count^d), in units of the allowed error."""
        d, request, grid = self.d, self.request, polynomials.nodes(count)
        parts = []
        for some in points.split(max(1, _CHUNK_NUMBERS // count**d)):
            gaps = [
                ((grid[:, None] - some[:, a]) * (request.side / 2))[(None,) * a].unflatten(
                    a, (count, *[1] * (d - 1 - a))
                )
                for a in range(d)
            ]
            values = values_at(self.nodes, gaps, request.parameters)
            parts.append(torch.stack([*map(polynomials.orthonormal_coefficients, values)]))
        return torch.cat(parts, 1).mul_(self.weight**0.5 / request.error)


def surveyed(request: Request, highest: int) -> Survey | None:
    """None unless polynomials of the `highest` degree resolve the kernel in a table that fits."""
    if request.kernel.native is not None or not request.kernel.components:
        return _sampled(request, highest)
    d, offsets = request.kernel.dimension, torch.tensor(request.offsets, device="cpu")
    points, windows = _windows(d, offsets)
    corners, most = (-1 - points.numpy()) * (request.side / 2), _WINDOW_SLACK**0.5 * request.error
    bad = rough_boxes(request.kernel.both_ways, request.parameters, corners, request.side, most)
    is_rough = torch.from_numpy(bad)[windows].any(1)
    if is_rough.all() or (is_rough & (offsets_in(d)[offsets].abs() <= 1).all(1)).any():
        return None
    survey = _sampled(request._replace(offsets=tuple(offsets[~is_rough].tolist())), highest)
    return survey and survey._replace(rough=tuple(offsets[is_rough].tolist()))


def _windows(d: int, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The corners of the boxes at those offsets, in the sampler's units, and each offset's own."""
    corners = (2 * lattice(d, 0, 1) - 1 - 2 * offsets_in(d)[offsets, None]).numpy()
    numbers = (corners + 2 * REACH + 1) @ (4 * REACH + 3) ** np.arange(d)
    _, firsts, own = np.unique(numbers.ravel(), return_index=True, return_inverse=True)
    points = torch.from_numpy(corners.reshape(-1, d)[firsts]).double()
    return points, torch.from_numpy(own).view(len(offsets), -1)


def _on_windows(sampler: _Sampler, offsets: Tensor, degree: int) -> tuple[Tensor, Tensor, Tensor]:
    """The coefficients up to the degree, the squared rest, and each offset's windows."""
    points, own = _windows(sampler.d, offsets)
    count = max(degree + 2, _WINDOW_NODES)
    found = sampler.coefficients(points, count)
    is_kept = lattice(sampler.d, 0, count - 1).sum(1) <= degree
    found /= _WINDOW_SLACK**0.5
    return found[..., is_kept], found[..., ~is_kept].square().sum((0, 2)), own


def _sampled(request: Request, highest: int) -> Survey | None:
    sampler, d = _Sampler(request), request.kernel.dimension
    ranks = torch.zeros(len(offsets_in(d)), dtype=torch.int64, device="cpu")
    degree = _degree(sampler, highest) if sampler.nodes else 0
    if degree is None:
        return None
    if not sampler.nodes:
        return Survey(0, torch.zeros(1, 0, dtype=torch.float64, device="cpu"), ranks)

    # The functions include their reflections, so an offset's opposite has the same rank.
    half, windows = sampler.offsets[2 * sampler.offsets < len(ranks)], None
    if request.kernel.native is None:
        while not (windows := _on_windows(sampler, half, degree))[1].max() <= 1:
            if degree >= highest:
                return None
            degree = min(highest, degree + 1 + degree // 3)
    terms, is_kept = count_terms(d, degree), lattice(d, 0, degree + 1).sum(1) <= degree
    places = [sampler.nearest_in(half), *[sampler.points_in(half) for _ in range(_TESTS - 1)]]
    tests = sampler.coefficients(torch.cat(places), degree + 2).unflatten(1, (_TESTS, -1))
    energies = tests.square().sum((0, 3)).mean(0)
    if windows is not None:
        energies = energies.maximum(windows[0].square().sum((0, 2))[windows[2]].amax(1))
    if not energies.isfinite().all():
        return None
    if len(needed := half[energies > 1]) == 0:
        return Survey(0, tests.new_zeros(1, 0), ranks)
    tests = tests[:, :, energies > 1]
    if tests[..., ~is_kept].square().sum((0, 3)).mean(0).max() > 16:  # a jump or a ridge
        return None

    count = max(_FEWEST_SAMPLES, terms) // len(sampler.nodes) + 16
    offsets = sampler.drawn(count, torch.cat([needed, len(ranks) - 1 - needed]))
    sample = sampler.coefficients(sampler.points_in(offsets), degree + 2)[..., is_kept]
    if not sample.isfinite().all():
        return None
    basis = _singular_vectors(sample.flatten(0, 1), d, degree)
    least = _least_ranks((tests[..., is_kept] @ basis).square().sum(0).mean(0))
    if windows is not None:
        own = _least_ranks((windows[0] @ basis).square().sum(0))
        least = least.maximum(own[windows[2][energies > 1]].amax(1))
    ranks[needed] = ranks[len(ranks) - 1 - needed] = _rounded(least).clamp(max=terms)
    if int(ranks.square().sum()) * request.kernel.inputs * request.kernel.outputs > _MOST_NUMBERS:
        return None
    return Survey(degree, basis[:, : _points_for(int(ranks.max()))].clone(), ranks)


def _least_ranks(shares: Tensor) -> Tensor:
    """For each row of squared coefficients, how many leave a rest within the error."""
    return (shares.flip(1).cumsum(1) > 1).sum(1).clamp(min=1)


def _degree(sampler: _Sampler, highest: int) -> int | None:
    d, offsets = sampler.d, sampler.drawn(_HARD_TESTS, sampler.offsets)
    near = _HARD_TESTS // 4
    points = torch.cat([sampler.nearest_in(offsets[:near]), sampler.points_in(offsets[near:])])
    touches = len(offsets_in(d)) // 2 in sampler.request.offsets
    count = min(10, highest + 3)
    while True:
        if touches:  # a point on a node shows any spike or pole at the gap 0
            points[0] = polynomials.nodes(count)[count // 2]
        squares = sampler.coefficients(points, count).square().sum(0).mean(0)
        by_degree = squares.new_zeros(d * count).index_add(
            0, lattice(d, 0, count - 1).sum(1), squares
        )
        tails = by_degree.flip(0).cumsum(0).flip(0)[1 : count - 1]
        if len(enough := (tails <= _SHARE_OF_DEGREE**2).nonzero()) > 0:
            return int(enough[0])
        if count == highest + 3 or not tails.isfinite().all():
            return None
        count = min(count * 3 // 2, highest + 3)


def _singular_vectors(sample: Tensor, d: int, degree: int) -> Tensor:
    """All of them, the most important first. The reflection of each function counts too, so even
    and odd terms do not mix, and each half is a smaller problem.
    """
    terms, is_odd = sample.shape[1], exponents(d, degree).sum(1) % 2 == 1
    basis, sizes = sample.new_zeros(terms, terms), sample.new_zeros(terms)
    for own in (is_odd.nonzero()[:, 0], (~is_odd).nonzero()[:, 0]):
        part = torch.cat(
            [sample[:, own], sample.new_zeros(max(0, len(own) - len(sample)), len(own))]
        )
        _, sizes[own], vectors = torch.linalg.svd(torch.linalg.qr(part, mode="r").R)
        basis[own[:, None], own] = vectors.T
    return basis[:, sizes.argsort(descending=True, stable=True)]


def _rounded(ranks: Tensor) -> Tensor:
    """Up to a few classes, each of which fills whole vectors."""
    steps = torch.exp2((ranks.double().log2().floor() - 1.5).ceil().clamp(min=2)).long()
    steps = torch.where(ranks > 64, (steps // 2).clamp(min=16), steps)
    return (ranks + steps - 1) // steps * steps


def _points_for(rank: int) -> int:
    """More than the rank, so that what the vectors miss does not fold into them."""
    return rank + min(rank // 2, 32) + 4


def table_of(request: Request, survey: Survey, like: Tensor) -> Table:
    """A function in the span of some leading vectors is known by its values at as many points. So
    each matrix comes from the kernel between those points of both boxes.
    """
    kernel, d, degree = request.kernel, request.kernel.dimension, survey.degree
    basis = survey.basis / polynomials.norms(exponents(d, degree))[:, None]
    classes = sorted(set(survey.ranks.tolist()) - {0})

    candidates = polynomials.nodes(degree + 2)[lattice(d, 0, degree + 1)]
    some = np.random.default_rng(0).permutation(len(candidates))[: _CHOICES * basis.shape[1]]
    candidates, vectors = candidates[some], polynomials.on_nodes(basis, d, degree, degree + 2)[some]
    chosen = _pivots(vectors)

    shapes = survey.ranks[:, None] * survey.ranks.new_tensor([kernel.inputs, kernel.outputs])
    sizes, order = shapes.prod(1), survey.ranks.argsort(stable=True)
    starts = torch.empty_like(sizes).index_copy_(0, order, sizes[order].cumsum(0) - sizes[order])
    matrices = like.new_zeros(int(sizes.sum()) + _SLACK, device="cpu")
    for rank in classes:
        own, offsets = chosen[: _points_for(rank)], (survey.ranks == rank).nonzero()[:, 0]
        weights = torch.linalg.inv(vectors[own, : len(own)])[:rank]
        stored = matrices[int(starts[offsets[0]]) :][: len(offsets) * int(sizes[offsets[0]])]
        shape = (len(offsets), rank, kernel.inputs, rank, kernel.outputs)
        _fill(stored.view(shape), request, offsets, candidates[own], weights)
    kept = basis[:, : classes[-1]].contiguous().to(like)
    return Table(degree, kept, torch.column_stack([starts, shapes]), matrices.to(like.device))


def _pivots(vectors: Tensor) -> Tensor:
    """Rows of which the first k interpolate the first k columns well, for every k."""
    order = list(range(len(vectors)))
    for row, other in enumerate(torch.linalg.lu_factor_ex(vectors).pivots.tolist()):
        order[row], order[other - 1] = order[other - 1], order[row]
    return torch.tensor(order[: vectors.shape[1]], device="cpu")


def _fill(out: Tensor, request: Request, offsets: Tensor, points: Tensor, weights: Tensor) -> None:
    """`out` is (offsets, source's vector, inputs, query's vector, outputs). The opposite offset has
    the transposed matrix of the reflected kernel, so half of them are computed.
    """
    kernel, half = request.kernel, torch.arange((len(offsets) + 1) // 2, device="cpu")
    nodes, between = kernel.both_ways, (points[:, None] - points).permute(2, 0, 1)[:, None]
    for places in half.split(max(1, _CHUNK_NUMBERS // len(points) ** 2)):
        steps = 2 * offsets_in(kernel.dimension)[offsets[places]].T[:, :, None, None]
        gaps = (between + steps).mul_(request.side / 2).unbind()
        values = values_at(nodes, gaps, request.parameters)
        blocks = {n: weights @ k @ weights.T for n, k in zip(nodes, values, strict=True)}
        first, end = int(places[0]), int(places[-1]) + 1
        for o, row in enumerate(kernel.entries):
            for b, node in enumerate(row):
                if node is not ZERO:
                    (own, sign), (other, other_sign) = unsigned(node), unsigned(reflected(node))
                    opposite = out[len(out) - end : len(out) - first]
                    opposite[:, :, b, :, o] = other_sign * blocks[other].flip(0)
                    out[first:end, :, b, :, o] = sign * blocks[own].mT

"""A layer's local inverses on one domain."""

import functools

import torch
from torch import Tensor, nn

from ...domains import Domain
from ...ops import distances, partition_of_unity
from ...ops.pointwise.linear import linear
from ...ops.resampling import resample
from ...solvers.chord import Inverse
from ..certificates.spaces import noise
from ..operator_layer import OperatorLayer
from .bounded import inverted
from .square import check_size, jacobians, run_square

_LOST_RATE = 0.05  # what the truncation may add to the rate of convergence


class Charts:
    """The anchors, moved from their `own` domain, with their images and inverse Jacobians.

    `state` holds the tensors on which these depend.
    """

    def __init__(
        self, layer: nn.Module, anchors: Tensor, own: Domain, domain: Domain, state: list[Tensor]
    ) -> None:
        check_size(len(anchors), anchors.new_empty(0, anchors.shape[1], *domain.shape))
        self.domain, self._state = domain, [t.detach().clone() for t in state]
        self.anchors = domain._masked(
            anchors if _is_same(own, domain) else resample(anchors, own, domain)
        )
        self.images = run_square(layer, self.anchors, domain)
        # Each inverse is `pointwise` at every point, plus the product of its factors.
        self.pointwise = anchors.new_zeros(anchors.shape[1], anchors.shape[1])
        if isinstance(layer, OperatorLayer) and isinstance(layer.weight, Tensor):
            self.pointwise = torch.linalg.pinv(layer.weight.to(anchors.dtype), rtol=1e-3)
        present = (domain._measure(anchors) != 0).flatten().to(anchors.dtype)
        spread = self.pointwise.contiguous().kron(present.diag())
        matrices = jacobians(layer, self.anchors, domain)
        self.factors = _factors(inverted(matrices).nan_to_num_(0, 0, 0).sub_(spread), matrices)
        # Each ball reaches at least to the nearest other image.
        gaps = distances(self.images, self.images, domain).fill_diagonal_(torch.inf).amin(1)
        self.radius = float(gaps.nan_to_num(0, 0).max()) or 1.0

    def suit(self, domain: Domain, like: Tensor) -> bool:
        is_alike = (self.anchors.dtype, self.anchors.device) == (like.dtype, like.device)
        return is_alike and _is_same(self.domain, domain)

    def were_made_from(self, state: list[Tensor]) -> bool:
        return _are_equal(self._state, state)

    def near(self, g: Tensor) -> tuple[Tensor, Inverse]:
        """A start from the blended anchors, and the product with each sample's nearest inverse."""
        weights = partition_of_unity(g, self.images, self.domain, self.radius, outside="widen")
        nearest = weights.argmax(1)

        def inverse(residual: Tensor, rows: Tensor) -> Tensor:
            moves = _grouped(residual.flatten(1), nearest[rows], self.factors)
            return moves.view(residual.shape).add_(linear(residual, self.pointwise))

        gap = g.flatten(2) - (weights @ self.images.flatten(1)).view(g.flatten(2).shape)
        start = inverse(gap, torch.arange(len(g), device=g.device))
        start = start + (weights @ self.anchors.flatten(1)).view(start.shape)
        return start.nan_to_num(0, 0, 0), inverse


def _factors(rest: Tensor, matrices: Tensor) -> list[Tensor]:
    """The transposes of `rest`, as two thin factors each if that hardly slows the iteration.

    Beyond its pointwise part, the inverse of W + K is as compact as K.
    """
    rank, size, effect = 8, rest.shape[1], rest @ matrices
    while 4 * rank <= size:
        frame = torch.linalg.qr(effect @ (effect.mT @ (effect @ noise(rest, size, rank)))).Q
        if torch.linalg.matrix_norm(effect - frame @ (frame.mT @ effect)).max() < _LOST_RATE:
            return [rest.mT @ frame, frame.mT.contiguous()]
        rank *= 2
    # Subnormal entries would slow every product.
    return [rest.masked_fill_(rest.abs() < 1e-20 * rest.abs().max(), 0).mT]


def _grouped(rows: Tensor, groups: Tensor, factors: list[Tensor]) -> Tensor:
    """Each row times the factors of its group."""
    counts, order = groups.bincount(minlength=len(factors[0])), groups.argsort()
    longest = int(counts.max())
    if len(factors) == 1 or len(counts) * longest > 8 * len(rows):
        moves = [
            functools.reduce(torch.mm, [stack[j] for stack in factors], part)
            for j, part in enumerate(rows[order].split(counts.tolist()))
            if len(part)
        ]
        return torch.cat(moves)[order.argsort()]
    # Thin products are so small that padding all groups to one length costs less than a loop.
    places = groups * longest + order.argsort() - (counts.cumsum(0) - counts)[groups]
    padded = rows.new_zeros(len(counts) * longest, rows.shape[1]).index_copy_(0, places, rows)
    products = functools.reduce(torch.bmm, factors, padded.view(len(counts), longest, -1))
    return products.flatten(0, 1).index_select(0, places)


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        (a.dtype, a.device) == (b.dtype, b.device) and a.equal(b)
        for a, b in zip(first, second, strict=True)
    )


def _is_same(first: Domain, second: Domain) -> bool:
    if first._is_fixed or second._is_fixed:
        return first == second
    return first.bounds == second.bounds and _are_equal(
        *[[one._precise_points(one.points.device), one.weights] for one in (first, second)]
    )

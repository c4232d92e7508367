"""`distances`: every norm of `fh.norm`, as Lp distances between a function's derivatives."""

import math

import torch
from torch import Tensor

from ..._common.checks import check_real, widened, working_dtype
from ...domains import Domain, Points, Sharded
from ...domains.collectives import joined_norms
from ...domains.domain import check_function, rescaled
from ..calculus import derivatives
from ..distance.lp import lp_distances
from ..norms import Holder, Norm, highest_terms, norm_terms, order_and_exponent, sharded_exponent
from .holder import seminorm_distances


def distances(u: Tensor, centers: Tensor, domain: Domain | None, *, norm: Norm = 2) -> Tensor:
    """`fh.norm(u[i] - centers[j], domain, norm)` for all pairs, as (batch, count).

    Nothing of size batch x count x points is stored, and near-equal functions keep their digits. At
    the distance 0 the gradient is 0.

    Args:
        u, centers: (batch, channels, *domain.shape) and (count, channels, *domain.shape). With
            `domain=None`, they are (batch, ...) and (count, ...), with unit weights.

    >>> fh.distances(torch.tensor([[3.0, 4.0]]), torch.tensor([[0.0, 0.0], [3.0, 3.0]]), None)
    tensor([[5., 1.]])
    """
    return working_distances(u, centers, domain, norm).to(u.dtype)


def working_distances(u: Tensor, centers: Tensor, domain: Domain | None, norm: Norm) -> Tensor:
    """The same before it is rounded to half precision."""
    if isinstance(domain, Sharded):
        p = sharded_exponent(norm)
        return joined_norms(working_distances(u, centers, domain.local, p), p, domain.group)
    _check_pair(u, centers, domain)
    if domain is None or domain._meshes() == 1:
        metric = Metric(domain, norm, u)
        return metric.between(metric.embed(u), metric.embed(centers))
    points, weights = (
        domain.points.expand(len(u), -1, -1),
        domain.weights.expand(len(u), -1),
    )
    rows = [
        working_distances(u[i : i + 1], centers, Points(points[i], weights[i]), norm)
        for i in range(len(u))
    ]
    return torch.cat([widened(u).new_zeros(0, len(centers)), *rows])


def check_vectors(name: str, u: Tensor, domain: Domain | None) -> None:
    if domain is not None:
        return check_function(u, domain, name)
    check_real(name, u)
    if u.dim() == 0:
        raise ValueError(f"{name} has shape (), but its first axis must count the samples.")


def _check_pair(u: Tensor, centers: Tensor, domain: Domain | None) -> None:
    check_vectors("u", u, domain)
    check_real("centers", centers)
    if centers.dim() > 0 and centers.shape[0] == 0:
        raise ValueError(
            f"centers has shape {tuple(centers.shape)}, so it is empty. Give at least one centre; "
            "fh.epsilon_net chooses them from samples."
        )
    if centers.dim() != u.dim() or centers.shape[1:] != u.shape[1:]:
        raise ValueError(
            f"centers has shape {tuple(centers.shape)} but u has {tuple(u.shape)}. They may differ "
            "only in their first size; fh.resample moves functions to another domain."
        )
    if centers.device != u.device:
        raise ValueError(
            f"centers is on {centers.device} but u is on {u.device}. Use centers.to(u.device)."
        )
    if working_dtype(centers.dtype) != working_dtype(u.dtype):
        raise TypeError(f"centers is {centers.dtype} but u is {u.dtype}. Use centers.to(u.dtype).")


class Metric:
    """A norm on one mesh. `embed` does what depends on a single function, once."""

    def __init__(self, domain: Domain | None, norm: Norm, like: Tensor) -> None:
        self.domain, self.norm = domain, norm
        self.order, self.p = order_and_exponent(norm)
        if domain is None and (self.order > 0 or isinstance(norm, Holder)):
            raise ValueError(f"norm is {norm}, which needs points, but domain is None. Pass one.")
        if domain is None:
            self._weights, self._root = like.new_ones(1, dtype=working_dtype(like.dtype)), None
        else:
            self._weights, self._root = domain._scaled_measure(like, self.p)

    def embed(self, u: Tensor) -> Tensor:
        """(batch, channels, terms, n)"""
        wide = widened(u)
        if self.domain is None:
            return wide.reshape(u.shape[0], 1, 1, math.prod(u.shape[1:]))
        if u.numel() == 0:
            count = math.comb(self.domain._dimension + self.order, self.order)
            return wide.flatten(2)[:, :, None].expand(-1, -1, count, -1)
        if self.order == 0:
            return derivatives(wide, self.domain, 0)
        # In float32, the derivatives' rounding would swamp those of a small difference.
        terms = norm_terms(u.double(), self.domain, self.norm)
        # They take the root now, since on a tiny box they would overflow without it.
        return rescaled(terms, self._root).to(wide.dtype)

    def weights_of(self, x: Tensor) -> Tensor:
        return self._weights.flatten().expand(x.shape[1:]).flatten()

    def measure(self, x: Tensor) -> tuple[Tensor, float]:
        """The weights of an embedded function's numbers, and a further factor of its norm."""
        root = None if self.order > 0 else self._root
        return self.weights_of(x), 1.0 if root is None else float(root)

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        domain, weights = self.domain, self.weights_of(y)
        out = lp_distances(x.flatten(1), y.flatten(1), weights, float(self.p))
        if self.order == 0 and self._root is not None:
            out = rescaled(out, self._root).to(out.dtype)
        if not isinstance(self.norm, Holder) or x.numel() == 0:
            return out
        assert domain is not None
        x, y = (highest_terms(t, domain, self.order) for t in (x, y))
        return out + seminorm_distances(x, y, domain, self.norm.alpha)

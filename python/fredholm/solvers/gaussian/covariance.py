"""A positive definite kernel, as small matrices and as products with large ones."""

import torch
from torch import Tensor

from ..._common.tiles import cat_tiles
from ..._common.user_code import call_at_coordinates
from ...domains import Points
from ...kernels.description import Description
from ...kernels.kernel import Kernel
from ...ops.formula.special import WithDerivatives
from ...ops.integral.binding import Binding
from ...ops.integral.geometry import Reach, Tolerance
from ...ops.modules import pinned
from ...ops.radial.blocks import Term, radial_matrices
from ..operator import Map

_SAMPLE = 192
_MOST_PROBED = 32  # axes. Probing the kernel along each takes time and memory of their square
_DOUBT = 1e-6  # of the variance, by which rounding may break the symmetry or the sign


class NotDefinite(ValueError):
    def __init__(self, symptom: str = "its matrix has a negative eigenvalue") -> None:
        super().__init__(
            f"kernel is not positive definite on these points: {symptom}. Use a covariance, such "
            "as Matern or Gaussian, or a sum or a product of those with positive factors."
        )


def may_be_covariance(description: Description) -> bool:
    is_plain = not (description.ties_sources or description.reads_edges)
    is_finite = description.layer is None and not description.holds_layer
    return description.is_linear and is_plain and is_finite


class Covariance:
    """`kernel` must be in float64. Each term of a sum keeps its own fast path."""

    def __init__(self, kernel: Kernel) -> None:
        self._terms = [(factor, term, term._describe()) for factor, term in kernel._terms()]

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        """From (blocks, m, d) and (blocks, n, d) to (blocks, m, n)."""
        radial, others = [], []
        for given, term, description in self._terms:
            factor, profile = _real(x.new_ones(()) * given), description.profile
            if profile is not None and profile.name is not None:
                radial.append(Term(factor, profile.name, profile.scale(x)))
            else:
                others.append(factor * _called(term, x[:, :, None], y[:, None]))
        return sum(others, radial_matrices(radial, x, y))

    def matrix(self, x: Tensor, y: Tensor) -> Tensor:
        """From (m, d) and (n, d), of any size."""
        return cat_tiles(
            lambda rows: self.between(x[None, rows], y[None])[0], len(x), len(y) * entries_for(y), 0
        )

    def variances(self, x: Tensor) -> Tensor:
        """k(x, x)"""
        return cat_tiles(lambda rows: self.between(*[x[rows, None]] * 2)[:, 0, 0], len(x), 64, 0)

    def product(self, x: Tensor, y: Tensor, tolerance: Tolerance | None) -> Map:
        """From functions on y to sums at x."""
        sources = Points(y, y.new_ones(len(y)))
        queries = sources if x is y else Points(x, x.new_ones(len(x)))
        binding, like = Binding(sources, queries, Reach()), y.new_zeros(1, 1, len(y))
        plans = [(factor, binding.plan(term, like, tolerance)) for factor, term, _ in self._terms]

        def summed(v: Tensor) -> Tensor:
            first, *others = [factor * plan(v[None])[0] for factor, plan in plans]
            return sum(others, first)

        return summed

    @torch.no_grad()
    def check(self, x: Tensor) -> None:
        """Without noise, which could hide a fault, on points that are spread and that are close."""
        samples = [x[:: -(-len(x) // _SAMPLE)]] if len(x) > 0 else []
        if len(x) > _SAMPLE:
            gaps = (x - x[len(x) // 2]).square().sum(1)
            samples.append(x[gaps.topk(_SAMPLE, largest=False).indices])
        for some in samples:
            k = self.between(some[None], some[None])[0]
            doubt = _DOUBT * k.abs().max()
            if not doubt.isfinite():
                raise NotDefinite("it is not finite on all pairs")
            if (k - k.T).abs().max() > doubt:
                raise NotDefinite("k(x, y) differs from k(y, x)")
            raised = k + (doubt + 1e-300) * torch.eye(len(k), dtype=k.dtype, device=k.device)
            if torch.linalg.cholesky_ex(raised).info != 0:
                raise NotDefinite

    @torch.no_grad()
    def in_own_units(self, points: Tensor, x: Tensor | None = None) -> Tensor:
        """The points, stretched so that among x the kernel decays about equally along all axes."""
        x = points if x is None else x
        extents, (n, d) = x.amax(0) - x.amin(0), x.shape
        if d == 1 or not extents.any():
            return points - x.mean(0)
        if d > _MOST_PROBED:
            profile = self._terms[0][2].profile
            return (points - x.mean(0)) * (1 if profile is None else profile.scale(x))
        some, shares = x[:: -(-n // 16), None], 2 ** torch.arange(-20, 0.1, 0.25).to(x)
        steps = (shares[:, None, None] * extents.diag()).flatten(0, 1)
        moved = some + torch.where(some < x.mean(0), steps, -steps)
        own = self.between(some, some)[:, 0] + self.variances(moved.flatten(0, 1)).view(
            len(some), -1
        )
        drops = (own - 2 * self.between(some, moved)[:, 0]).nanmean(0).view(-1, d).cummax(0).values
        level = drops[-1].max() / 8
        # An axis along which it never drops so far is extrapolated, as for a smooth kernel.
        beyond = (level / drops[-1]).sqrt().clamp(1, 1e3).nan_to_num(1)
        lengths = extents * shares[(drops < level).sum(0).clamp(max=len(shares) - 1)] * beyond
        return (points - x.mean(0)) / lengths.where(lengths > 0, 1)


def entries_for(x: Tensor) -> int:
    """What a pair counts in `tiles`. On a CPU, a tile's temporaries then stay in the cache."""
    return x.shape[-1] + 14 * x.is_cpu


def _called(kernel: Kernel, x: Tensor, y: Tensor) -> Tensor:
    with WithDerivatives():
        k = _real(call_at_coordinates(kernel, pinned(kernel), (x, y), (), x.dtype))
    if k.dim() > 4 or k.shape[-1] != 1:
        raise ValueError(
            f"kernel gives features of shape {tuple(k.shape[3:])}, but a covariance is one number "
            "for each pair. Use a process for each channel."
        )
    return k[..., 0].to(x.dtype)


def _real(k: Tensor) -> Tensor:
    if k.is_complex():
        raise NotDefinite("it is complex")
    return k

"""A linear integral between the roots of its two sides' weights, on flat real rows in float64.

There, its adjoint is its transpose.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..domains import Domain
from ..kernels.kernel import Kernel, check_kernel
from ..ops.frozen import frozen, frozen_domain
from ..ops.integral.adjoint import transposed_product
from ..ops.integral.binding import Binding
from ..ops.integral.geometry import Tolerance
from ..ops.integral.options import checked_reach
from ..ops.integral.plans.base import Plan
from ..ops.integral.select import stored_if_small
from ..ops.modules import doubled
from .operator import Map, transposed

_OPTIONS = ("radius", "causal", "neighbors", "skip_self", "periodic", "singular")
_FINEST, _USES = 1e-13, 20


def check_linear(kernel: Kernel, name: str) -> None:
    check_kernel(kernel)
    if not kernel._is_linear:
        raise ValueError(
            f"kernel is this {type(kernel).__name__}, but {name} needs one that is linear in u."
        )


class Whitened:
    """It keeps the kernel and the points as they are now. A complex number is two entries."""

    def __init__(
        self,
        kernel: Kernel,
        domain: Domain,
        query: Domain,
        channels: int,
        device: torch.device,
        tol: float,
        options: dict[str, Any],
        *,
        is_complex: bool = False,
    ) -> None:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise TypeError(f"{unknown[0]} is no option here. They are {', '.join(_OPTIONS)}.")
        own = frozen_domain(domain)
        self._binding = Binding(
            own, own if query is domain else frozen_domain(query), checked_reach(**options)
        )
        self._kernel, self._tolerance = doubled(frozen(kernel)), Tolerance(max(tol, _FINEST), _USES)
        self._like = torch.zeros(1, channels, *domain.shape, dtype=torch.float64, device=device)
        self._is_complex, self._transposes = is_complex, dict[int, Map]()
        self.roots, self.query_roots = (
            _roots(side._measure(self._like)) for side in self._binding[:2]
        )
        self._like = self._like.expand(
            max(len(self.roots), len(self.query_roots)), *self._like.shape[1:]
        )

        with torch.no_grad():
            self._fixed = self._binding.plan(self._kernel, self._like.flatten(2), self._tolerance)
            self._fixed = stored_if_small(self._fixed, self._like.flatten(2))
        self.is_corrected = self._fixed.geometry.correction is not None

    def __call__(self, v: Tensor) -> Tensor:
        """With gradients, it sets up anew."""
        like, is_fixed = self._like.flatten(2), not torch.is_grad_enabled()
        plan = self._fixed if is_fixed else self._binding.plan(self._kernel, like, self._tolerance)
        return self._by(plan, v)

    def transposed(self, v: Tensor) -> Tensor:
        zeros = v.new_zeros(len(v), self._like[0].numel() * (1 + self._is_complex))
        if torch.is_grad_enabled():
            return transposed_product(self, zeros, v)
        if len(v) not in self._transposes:
            self._transposes[len(v)] = transposed(functools.partial(self._by, self._fixed), zeros)
        return self._transposes[len(v)](v)

    def _by(self, plan: Plan, v: Tensor) -> Tensor:
        u = self.unwhitened(self.functions(v, self._like.shape[2:]))
        return self.rows(plan(u.flatten(2)) * self.query_roots.flatten(2))

    def unwhitened(self, u: Tensor) -> Tensor:
        return u * torch.where(self.roots != 0, 1 / self.roots.where(self.roots != 0, 1), 0)

    def functions(self, v: Tensor, shape: Sequence[int]) -> Tensor:
        v = torch.view_as_complex(v.unflatten(1, (-1, 2)).contiguous()) if self._is_complex else v
        return v.unflatten(1, (-1, *shape))

    def rows(self, u: Tensor) -> Tensor:
        return (torch.view_as_real(u) if u.is_complex() else u).flatten(1)


def _roots(weights: Tensor) -> Tensor:
    return torch.where(weights != 0, weights.where(weights != 0, 1).sqrt(), 0)

"""The Fredholm determinant."""

import math
from typing import Literal, overload

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._common.checks import (
    check_count,
    checked_finite,
    widened,
)
from ..domains import Domain
from ..domains.domain import check_domain, check_function
from ..kernels.kernel import Kernel, check_kernel
from ..ops.dispatch.precision import full_precision
from ..ops.frozen import frozen, frozen_domain
from ..ops.integral.binding import Binding
from ..ops.integral.causal import CausalOrder
from ..ops.integral.geometry import Reach
from ..ops.integral.matrices import implied, jacobian, zero_function
from ..ops.integral.neighbors import Neighbors
from ..ops.integral.options import checked_reach
from ..ops.integral.plans.base import Plan
from ..ops.integral.searching import Periodic
from ..ops.modules import doubled
from .direct import Factors, by_matrix
from .marching import BLOCK
from .operator import MOST_DENSE, KernelOperator
from .setting import eager, iterating
from .trace import check_finite_derivative, estimate

_MOST_CONDITION = 1e3  # in float32


@overload
def logdet(
    kernel: Kernel,
    domain: Domain,
    u: Tensor | None = None,
    *,
    causal: bool | str = False,
    radius: float | None = None,
    skip_self: bool = False,
    neighbors: Neighbors | None = None,
    periodic: Periodic = False,
    singular: bool = False,
    method: str = "auto",
    probes: int = 32,
    generator: torch.Generator | None = None,
    return_error: Literal[False] = False,
) -> Tensor: ...


@overload
def logdet(
    kernel: Kernel,
    domain: Domain,
    u: Tensor | None = None,
    *,
    causal: bool | str = False,
    radius: float | None = None,
    skip_self: bool = False,
    neighbors: Neighbors | None = None,
    periodic: Periodic = False,
    singular: bool = False,
    method: str = "auto",
    probes: int = 32,
    generator: torch.Generator | None = None,
    return_error: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@eager
def logdet(
    kernel: Kernel,
    domain: Domain,
    u: Tensor | None = None,
    *,
    causal: bool | str = False,
    radius: float | None = None,
    skip_self: bool = False,
    neighbors: Neighbors | None = None,
    periodic: Periodic = False,
    singular: bool = False,
    method: str = "auto",
    probes: int = 32,
    generator: torch.Generator | None = None,
    return_error: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """log |det(I - K'(u))| for the equation of `fh.solve`, as (batch,). It is differentiable.

    Args:
        u: where K is linearised. A linear kernel needs none: then it has one channel unless it
            gives more, and the precision of its parameters, or else of the domain.
        causal, radius, skip_self, neighbors, periodic, singular: as in `fh.kernel_integral`.
        method: exact, stochastic, or auto. That is exact, unless a sample's matrix would have over
            2**28 numbers and you ask for the error. A causal kernel that does not read u(x) needs
            no whole matrix.
        probes: how many directions the estimate takes exactly, and how many at random. Its
            gradient is an unbiased estimate too.
        return_error: also give the standard error, which is 0 for an exact value.

    >>> fh.logdet(fh.kernels.Linear(lambda x, y: -x * y), fh.Grid(2, rule="gauss")).exp()
    tensor([1.3333], dtype=torch.float64)
    """
    check_kernel(kernel)
    reach = checked_reach(causal, radius, neighbors, skip_self, None, periodic, "sum", singular)
    check_domain("domain", domain)
    check_method("method", method)
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator is {generator!r}, but it must be a torch.Generator or None.")
    probes = check_count("probes", probes, least=2)
    u = _zero_function(kernel, domain) if u is None else u
    check_function(u, domain)
    if torch.is_grad_enabled():  # backward evaluates a large matrix again
        kernel, domain = frozen(kernel), frozen_domain(domain)
    options = (reach, method, probes, generator, return_error)
    try:
        value, error = _logdet(kernel, domain, u, *options)
    except _Spoiled:
        value, error = _logdet(doubled(kernel), domain, u.double(), *options)
    value, error = (t.expand(len(u)).to(u.dtype).contiguous() for t in (value, error))
    return (value, error) if return_error else value


class _Spoiled(Exception):
    """A matrix is too ill-conditioned for float32."""


def _logdet(
    kernel: Kernel,
    domain: Domain,
    u: Tensor,
    reach: Reach,
    method: str,
    probes: int,
    generator: torch.Generator | None,
    return_error: bool,
) -> tuple[Tensor, Tensor]:
    point = checked_finite("u", widened(domain._masked(u)).flatten(2))
    value, error = point.sum((1, 2)), point.new_zeros(len(u))
    if u.numel() > 0:
        tracks = torch.is_grad_enabled()
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(tracks),
            full_precision(u.device),
        ):
            point = point.clone()
            plan = Binding(domain, domain, reach).plan(kernel, point)
            with iterating(u):
                operator = KernelOperator(plan, point.detach(), stores=False)
            shape = operator.dense_shape
            if operator.is_linear and shape[0] == 1:
                point = point[:1]
            fits = math.prod(shape[1:]) <= MOST_DENSE
            with iterating(u):
                is_triangular = bool(reach.causal) and not (
                    plan.description.reads_queries or plan.needs_all_sources(point)
                )
            if method != "stochastic" and is_triangular:
                value = _by_blocks(plan, point, shape)
            elif method == "stochastic" or (method == "auto" and return_error and not fits):
                roots = domain._measure(point).detach().flatten(2).sqrt()
                value, error = estimate(plan, point, roots, probes, generator)
            else:
                value = _by_samples(plan, point, shape)
    return value, error


def check_method(name: str, method: str) -> None:
    if method not in ("auto", "exact", "stochastic"):
        raise ValueError(f"{name} is {method!r}, but it must be auto, exact or stochastic.")


def _by_samples(plan: Plan, u: Tensor, shape: tuple[int, ...]) -> Tensor:
    """As many at a time as fit. `shape` is that of all the matrices."""
    if (count := MOST_DENSE // math.prod(shape[1:])) == 0:
        raise ValueError(
            f"an exact determinant of {shape[3]} unknowns needs matrices of shape {shape[1:]}, "
            "more than 2**28 numbers. For a random estimate, pass method='stochastic' to logdet, "
            "or logdet_method='stochastic' to Contractive."
        )
    if count >= shape[0]:
        return _exact(plan, u)

    def some(rows: slice) -> Tensor:
        with full_precision(u.device):
            logs = _exact(plan.on(plan.geometry.of_samples(rows)), u[rows])
        if len(logs) > len(u[rows]):
            raise ValueError(
                f"the batch of {len(u)} needs matrices of more than 2**28 numbers, and the kernel "
                "closes over a tensor for all its samples. Use a smaller batch."
            )
        return logs.expand(len(u[rows]))

    pieces = [slice(first, first + count) for first in range(0, len(u), count)]
    return torch.cat([checkpoint(some, rows, use_reentrant=False) for rows in pieces])


def _exact(plan: Plan, u: Tensor) -> Tensor:
    derivative = jacobian(plan, u)
    check_finite_derivative(derivative)
    _, groups, size, _ = derivative.shape
    factors = Factors(derivative.detach())
    if u.dtype == torch.float32 and not u.is_mps:
        norm, inverse_norm = factors.norms()
        if (inverse_norm > _MOST_CONDITION / norm).any():
            raise _Spoiled
    logs = factors.log_determinants()
    del factors
    if derivative.requires_grad:  # a singular matrix's NaN would reach all gradients
        singular = logs.isinf()
        matrix = derivative.masked_fill(singular[..., None, None], 0).neg_()
        matrix.diagonal(0, 2, 3).add_(1)
        logs = by_matrix(torch.linalg.slogdet, matrix)[1].masked_fill(singular, -math.inf)
    return logs.sum(1) * (u[0].numel() // (groups * size))


def _by_blocks(plan: Plan, u: Tensor, shape: tuple[int, ...]) -> Tensor:
    """In causal order the matrix is block triangular, so only its diagonal blocks count."""
    order = CausalOrder(plan.geometry.keys, plan.geometry.sources)
    plan, u = plan.restricted(order.indices, order.indices), order.sort(u)
    total, first = u.new_zeros(1), 0
    while first < u.shape[2]:
        rows = order.block(first, max(1, BLOCK // u.shape[1]))
        size = shape[3] // u.shape[2] * (rows.stop - first)
        block = _by_samples(plan.restricted(rows, rows), u[..., rows], (*shape[:2], size, size))
        total, first = total + block, rows.stop
    return total


def _zero_function(kernel: Kernel, domain: Domain) -> Tensor:
    """With the samples, channels, precision and device that a linear kernel implies."""
    if not kernel._is_linear:
        raise ValueError(
            f"u is None, but this {type(kernel).__name__} is not linear, so its determinant "
            "depends on u. Pass u, such as the value of fh.solve."
        )
    return zero_function(kernel, domain, domain, implied(kernel, domain, domain))

"""An estimate of log |det(I - K')|, as the real part of the trace of log(I - K').

The trace is taken exactly on the directions that K' stretches most, and by random signs on the
rest, where an integral operator has little left. Each z · log(I - K') z comes from Arnoldi's small
matrix, so K' need not be a contraction. The same spaces give (I - K')⁻¹ z for the gradient.
"""

import numpy as np
import torch
from torch import Tensor

from ..ops.integral.matrices import OrdinaryTensors
from ..ops.integral.plans.base import Plan
from .adjoint import attached
from .arnoldi import Krylov, arnoldi
from .failure import ConvergenceError
from .operator import KernelOperator, Map
from .progress import Numbers, norms
from .setting import iterating

_AT_ONCE = 16
_MOST_VECTORS = 200


def estimate(
    plan: Plan,
    u: Tensor,
    roots: Tensor,
    probes: int,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """The estimate and its standard error."""

    def weighted(products: Map) -> Map:
        """On (batch, directions, size), in the coordinates in which the norm has no weights."""
        scale = roots[:, None]
        inverse = scale.reciprocal().where(scale > 0, 0)
        return lambda v: (products(v.unflatten(2, u.shape[1:]) * inverse) * scale).flatten(2)

    def signs() -> Tensor:
        shape = (len(u), probes, u[0].numel())
        device = u.device if generator is None else generator.device
        bits = torch.randint(2, shape, generator=generator, device=device, dtype=torch.int8)
        return 2 * bits.to(u.device, u.dtype) - 1

    with iterating(u):
        operator = KernelOperator(plan, u.detach())
        leading, step = signs(), None
        if not plan.description.is_linear_after_g:
            step = _best_step(operator, u.detach(), leading.unflatten(2, u.shape[1:]), roots)
        derivative = weighted(operator.derivatives(u.detach(), step))
        for _ in range(2):
            stretched = torch.cat([derivative(some) for some in leading.split(_AT_ONCE, 1)], 1)
            check_finite_derivative(stretched)
            leading = torch.linalg.qr(stretched.mT).Q.mT
        rest = signs()
        vectors = torch.cat([leading, rest - rest @ leading.mT @ leading], 1)
        parts = [_forms(derivative, some) for some in vectors.split(_AT_ONCE, 1)]
        forms = np.concatenate([form for form, _ in parts], 1)
        exact, sampled = forms[:, :-probes], forms[:, -probes:]
        value = u.new_tensor(exact.sum(1) + sampled.mean(1))
        error = u.new_tensor(sampled.std(1, ddof=1) / probes**0.5)
        vectors[:, -probes:] /= probes
    if not torch.is_grad_enabled():
        return value, error
    derivative = weighted(KernelOperator(plan, u).derivatives(u, step))
    terms = [
        (some * derivative(solved)).sum((1, 2))
        for some, (_, solved) in zip(vectors.split(_AT_ONCE, 1), parts, strict=True)
    ]
    return attached(-torch.stack(terms).sum(0), value, lambda grad: grad), error


def _best_step(operator: KernelOperator, u: Tensor, signs: Tensor, roots: Tensor) -> Tensor:
    """The least step of central differences that agrees with exact transposed products.

    Exact products would need a second derivative for the gradient, which stores every pair.
    """
    with OrdinaryTensors():
        transposed = operator.transposed(u)
        tests = [roots.sign() * one for one in (*signs[:, :3].unbind(1), torch.ones_like(u))]
        pulled = torch.stack([transposed(test) for test in tests], 1)
    check_finite_derivative(pulled)
    direction = (
        pulled[:, -1].sign() + pulled[:, 0].sign() / 2
    )  # so that the sums below do not cancel
    exact = (pulled * direction[:, None]).sum((2, 3))
    size = u.abs().amax((1, 2), keepdim=True)
    powers = torch.arange(-14, 1, device=u.device).div(2).to(u.dtype).view(-1, 1, 1, 1)
    steps = torch.cat([10**powers * size.where(size > 0, 1), 10 ** powers.expand(-1, len(u), 1, 1)])

    def error(step: Tensor) -> Tensor:
        change = operator.central_derivative(u, step)(direction)
        found = torch.stack([(test * change).sum((1, 2)) for test in tests], 1)
        return (found - exact).norm(dim=1).nan_to_num(torch.inf) / exact.norm(dim=1).clamp(
            min=1e-30
        )

    errors = torch.stack([error(step) for step in steps])
    least = errors.amin(0)
    if (least > 1e-2).any():
        raise ConvergenceError(
            f"logdet's estimate failed for sample {int(least.argmax())}: no difference of the "
            "kernel matches its derivative at this precision. Use method='exact', or float64."
        )
    is_good = errors <= (2 * least).clamp(min=torch.finfo(u.dtype).eps ** 0.7)
    return steps.where(is_good[..., None, None], torch.inf).amin(0)


def check_finite_derivative(values: Tensor) -> None:
    finite = values.isfinite().flatten(1).all(1)
    if not finite.all():
        raise ValueError(
            f"kernel has a derivative that is not finite, in sample {int(finite.int().argmin())}. "
            "Check its parameters. If it is infinite at x = y, pass skip_self=True, or in a causal "
            "equation use fh.kernels.Abel."
        )


def _forms(derivative: Map, vectors: Tensor) -> tuple[Numbers, Tensor]:
    """z · log(I - K') z and (I - K')⁻¹ z, for each of (batch, count, size)."""
    first = vectors.flatten(0, 1)
    space = arnoldi(
        lambda v: v - derivative(v.reshape(vectors.shape)).flatten(0, 1),
        first,
        torch.finfo(first.dtype).eps ** 0.7 * norms(first),
        np.full(len(first), _MOST_VECTORS),
    )
    if not space.reached.all():
        raise ConvergenceError(
            f"logdet's estimate failed for sample {space.reached.argmin() // vectors.shape[1]}: "
            f"{_MOST_VECTORS} products did not invert I - K', which is singular or has many "
            "eigenvalues near 0. Use method='exact', or float64."
        )
    return _quadrature(space).reshape(vectors.shape[:2]), space.solution().view(vectors.shape)


def _quadrature(space: Krylov) -> Numbers:
    matrix, diagonal = space.hessenberg[:, :-1].copy(), np.arange(space.hessenberg.shape[2])
    if len(diagonal) == 0:
        return np.zeros(len(matrix))
    unused = diagonal >= space.lengths[:, None]
    matrix[unused] = 0
    matrix[:, diagonal, diagonal] += unused
    values, vectors = np.linalg.eig(matrix)
    shares = vectors[:, 0] * np.linalg.inv(vectors)[:, :, 0]
    return space.sizes**2 * (shares * np.log(values.astype(complex))).sum(1).real

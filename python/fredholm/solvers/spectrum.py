"""`eigen`: a block Lanczos method with restarts, on the operator between the weights' roots."""

import math
from typing import Any

import torch
from torch import Tensor

from .._common.checks import check_count
from ..domains import Domain
from ..domains.domain import check_domain, check_one_mesh
from ..kernels.kernel import Kernel
from ..ops.integral.matrices import implied, zero_function
from .adjoint import attached
from .conjugate import conjugate_gradients
from .failure import ConvergenceError
from .linear import Whitened, check_linear
from .operator import Map
from .options import checked_tolerance
from .setting import eager, iterating

_BLOCKS = 8  # in the basis, before a restart
_MOST_STEPS = 500
_MOST_ENTRIES = 1 << 30  # of the basis


@eager
def eigen(
    kernel: Kernel, domain: Domain, count: int, *, tol: float | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues of a symmetric kernel's integral, and their functions.

    The values are (count,) and fall. The functions are (count, channels, *domain.shape),
    orthonormal in L2, and positive where they first grow large. Both have gradients, and the
    precision of the kernel's parameters, or else of the points.

    Args:
        tol: bounds |K f - value f| over the norm of K; by default 1e-7, or 1e-11 in float64.
        options: radius, periodic, skip_self, singular or neighbors, as in `fh.kernel_integral`.

    >>> brownian = fh.kernels.Linear(torch.minimum)
    >>> fh.eigen(brownian, fh.Grid(400, rule="midpoint"), 2)[0].rsqrt() / torch.pi
    tensor([0.5000, 1.5000], dtype=torch.float64)
    """
    check_linear(kernel, "eigen")
    check_domain("domain", domain)
    check_one_mesh("the eigenfunctions", domain)
    count, like = check_count("count", count), implied(kernel, domain, domain)
    tol = checked_tolerance(tol) or (1e-11 if like.dtype == torch.float64 else 1e-7)
    shape = zero_function(kernel, domain, domain, like).shape
    operator = Whitened(kernel, domain, domain, shape[1], like.device, tol / 10, options)
    is_used = (operator.roots != 0).expand(1, *shape[1:]).flatten()
    width, size = count + max(4, count // 4), int(is_used.sum())
    if count > size or min(_BLOCKS * width, size) * size > _MOST_ENTRIES:
        raise ValueError(
            f"count is {count}, but it can be at most the {size} unknowns, and the iteration holds "
            "ten times as many functions, up to 2**30 numbers. Ask for fewer."
        )

    with iterating(like):
        seeded = torch.Generator().manual_seed(0)
        shape_of_start = (size if size <= _BLOCKS * width else width, len(is_used))
        start = torch.randn(shape_of_start, generator=seeded, dtype=torch.float64, device="cpu")
        start = _orthonormal(start.to(like.device) * is_used)
        apply = _symmetric(operator, start[:2], tol)
        values, vectors, norm = _largest(apply, start, count, tol)
        is_large = vectors.abs() > vectors.abs().amax(1, keepdim=True) / 2.5
        vectors = vectors * vectors.gather(1, is_large.byte().argmax(1, keepdim=True)).sign()

    def pull(grad: Tensor) -> Tensor:
        return grad[:, :1] * vectors + _turned(apply, values, vectors, grad[:, 1:], tol * norm)

    both = torch.cat([values[:, None], vectors], 1)
    if torch.is_grad_enabled() and (image := apply(vectors)).requires_grad:
        both = attached(image, both, pull)
    functions = operator.unwhitened(both[:, 1:].unflatten(1, shape[1:]))
    return both[:, 0].to(like.dtype, copy=True), functions.to(like.dtype)


def _symmetric(operator: Whitened, trials: Tensor, tol: float) -> Map:
    """Integration near a singularity is not quite symmetric, so there it takes the mean."""
    if operator.is_corrected:
        return lambda v: (operator(v) + operator.transposed(v)) / 2
    images = operator(trials)
    if images.shape != trials.shape:
        raise ValueError(
            "kernel is complex or changes the number of channels, but eigen needs a real symmetric "
            "one."
        )
    if not images.isfinite().all():
        raise ValueError("kernel is not finite on all pairs. Pass singular=True or skip_self=True.")
    smooth = operator(images)
    gap = (trials[0] @ smooth[-1] - images[0] @ images[-1]).abs()
    skew = (trials[0] @ images[-1] - trials[-1] @ images[0]).abs()
    if (skew / images.norm()).maximum(gap / images.norm() ** 2) > max(100 * tol, 1e-5):
        raise ValueError(
            "kernel is not symmetric on these points: k(x, y) differs from k(y, x). Use the mean "
            "of both, or torch.linalg.eig on fh.IntegralOperator(kernel, domain).matrix()."
        )
    return operator


def _orthonormal(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.T).Q.T


def _largest(apply: Map, basis: Tensor, count: int, tol: float) -> tuple[Tensor, Tensor, float]:
    """Also gives the operator's norm. A block as wide as the count finds repeated values too."""
    width, images, norm, worst = len(basis), apply(basis), 0.0, math.inf
    small = basis @ images.T
    for _ in range(_MOST_STEPS):
        values, mix = (t.flip(-1) for t in torch.linalg.eigh((small + small.T) / 2))
        norm, kept = max(norm, float(values.abs().max())), mix[:, :width].T
        vectors = kept @ basis
        residuals = (kept @ images).addcmul_(vectors, -values[:width, None])
        sizes = residuals.norm(dim=1)
        if (worst := float(sizes[:count].max())) <= tol * norm or width == basis.shape[1]:
            return values[:count], vectors[:count], norm
        if len(basis) > (_BLOCKS - 1) * width:
            kept = mix[:, : 3 * width].T
            basis, images, small = kept @ basis, kept @ images, values[: 3 * width].diag()
        new = residuals[sizes > tol * norm / 4]
        for _ in range(2):  # one pass loses orthogonality
            new = _orthonormal(new.addmm(new @ basis.T, basis, alpha=-1))
        basis, images = torch.cat([basis, new]), torch.cat([images, own := apply(new)])
        border = basis @ own.T
        small = torch.cat([torch.cat([small, border[: len(small)].T]), border], 1)
    raise ConvergenceError(
        f"eigen has the residual {worst / norm:.2g} after {_MOST_STEPS} steps, with tol={tol:g}. "
        "The largest eigenvalues lie very close together. Raise tol or count; for the most "
        "negative ones, pass -kernel."
    )


def _turned(apply: Map, values: Tensor, vectors: Tensor, grad: Tensor, doubt: float) -> Tensor:
    """For each vector, the inverse of value - K on what is orthogonal to its own eigenspace."""
    gaps, overlaps = values[:, None] - values, grad @ vectors.T
    inside = torch.where(gaps.abs() > 10 * doubt, overlaps / gaps, 0) @ vectors

    def shifted(v: Tensor) -> Tensor:
        out = values[:, None] * v - apply(v)
        return out - out @ vectors.T @ vectors

    wanted = 10 * doubt / values.abs().max() * grad.norm(dim=1)
    found = conjugate_gradients(shifted, grad - overlaps @ vectors, wanted, 4 * _MOST_STEPS)
    if not found.is_reached.all() or (found.solution.norm(dim=1) * 10 * doubt > found.sizes).any():
        raise ConvergenceError(
            f"count is {len(values)}, but the last eigenvalue equals the next one, so its function "
            "has no derivative. Choose a count that keeps equal eigenvalues together."
        )
    return inside + found.solution

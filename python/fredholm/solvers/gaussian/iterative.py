"""C for many points: conjugate gradients on A = U C Uᵀ, with fast sums and the sparse factor U."""

import functools

import torch
from torch import Tensor

from ..._common.tiles import tiles
from ...ops.integral.geometry import Tolerance
from ..adjoint import attached
from ..conjugate import Descent, conjugate_gradients
from ..failure import ConvergenceError
from ..operator import Map
from .clusters import variances_nearby
from .covariance import Covariance, NotDefinite
from .factor import SparseFactor

_SHARE = 0.05  # of the tolerance of the mean, which is that of the whitened residual
_LOOSE = 1e-3  # the residual for a density or a sample
_PROBED = 400_000  # points times probes, for an error of about 0.001 in log p for each point
_FINEST, _FINER = 1e-13, 30  # the least tolerance of a sum; and the step to that of a check
_USES, _MOST_STEPS = 12, 2000


class Iterative:
    def __init__(self, covariance: Covariance, x: Tensor, noises: Tensor, tol: float) -> None:
        self._covariance, self._x, self._noises, self._tol = covariance, x, noises, tol
        self.tolerance = Tolerance(max(_FINEST, tol / 4))

    def solve(self, v: Tensor, *, is_rough: bool = False) -> Tensor:
        """Its gradient is another solve. A rough one is enough for a sample."""
        with torch.no_grad():
            if is_rough:
                found = self._iterated(self._factor(v), _LOOSE, self._sum_tol(_LOOSE))
                return self._factor.transposed(found.solution)
            solution = self._solved(v)
        if not torch.is_grad_enabled():
            return solution
        image = self._product(self._sum_tol(self._tol))(solution)
        return attached(v - image, solution, self._solved)

    def deviance(self, v: Tensor) -> Tensor:
        """Vecchia's determinant, corrected by that of A, which fixed random signs estimate."""
        n, factor = len(self._x), SparseFactor(self._covariance, self._x, self._noises)
        vars(self)["_factor"] = factor
        shape, seeded = (min(64, max(4, _PROBED // n)), n), torch.Generator().manual_seed(0)
        signs = (2 * torch.randint(2, shape, generator=seeded, device="cpu") - 1).to(v)
        tol, sparse = self._sum_tol(_LOOSE), -2 * factor.diagonal.log().sum()
        with torch.no_grad():
            whitened = factor(v)
            found = self._iterated(torch.cat([signs, whitened]), _LOOSE, tol)
            probes, own = found.solution.split([len(signs), len(v)])
            logs = (found.first_column(torch.log)[:, 0] * found.sizes)[: len(signs)]
            value, weights = sparse + logs.mean() + (whitened * own).sum(1), factor.transposed(own)
        if not torch.is_grad_enabled():
            return value
        # This has the same first derivatives.
        images = self._product(tol)(torch.cat([factor.transposed(signs), weights]))
        trace = (factor.transposed(probes) * images[: len(signs)]).sum() / len(signs)
        carrier = sparse + trace + (weights * (2 * v - images[len(signs) :])).sum(1)
        return attached(carrier, value, lambda grad: grad)

    def colored(self, white: Tensor) -> Tensor:
        """C Uᵀ A^(-1/2) has the square C."""
        tol, parts = self._sum_tol(_LOOSE), []
        for columns in tiles(len(white), 2 * white.shape[1]):
            found = self._iterated(white[columns], _LOOSE, tol, keeps_basis=True)
            total = torch.zeros_like(found.solution)
            for vector, mix in zip(found.basis, found.first_column(torch.rsqrt).T, strict=True):
                total.addcmul_(vector, mix[:, None])
            parts.append(self._product(tol)(self._factor.transposed(total)))
        return torch.cat(parts)

    def variances(self, queries: Tensor) -> Tensor:
        return variances_nearby(self._covariance, self._x, self._noises, queries)

    @functools.cached_property
    def _factor(self) -> SparseFactor:
        with torch.no_grad():
            return SparseFactor(self._covariance, self._x, self._noises)

    def _sum_tol(self, tol: float) -> float:
        """Whitening magnifies a sum's error by the variance over the conditional one."""
        with torch.no_grad():
            gain = (self._covariance.variances(self._x) * self._factor.diagonal.square()).mean()
        return max(_FINEST, tol / max(1.0, float(gain)))

    def _product(self, tol: float) -> Map:
        summed = self._covariance.product(self._x, self._x, Tolerance(tol, _USES))
        return lambda v: summed(v).addcmul(v, self._noises)

    def _iterated(
        self, right: Tensor, tol: float, sum_tol: float, *, keeps_basis: bool = False
    ) -> Descent:
        factor, product = self._factor, self._product(sum_tol)
        found = conjugate_gradients(
            lambda v: factor(product(factor.transposed(v))),
            right,
            tol * right.norm(dim=1),
            _MOST_STEPS,
            keeps_basis=keeps_basis,
        )
        if not found.is_definite:
            raise NotDefinite("an eigenvalue is negative, or the noise is lost in rounding")
        if not found.is_reached.all():
            raise ConvergenceError(
                f"the covariance is too ill-conditioned: after {_MOST_STEPS} steps, the residual "
                f"is {float((found.residuals / found.sizes).max()):.2g}. Raise noise or tol, or "
                "take a rougher kernel."
            )
        return found

    def _solved(self, v: Tensor) -> Tensor:
        """Finer sums check each result, and mend it."""
        factor, tol = self._factor, _SHARE * self._tol
        solution, sum_tol, residual = torch.zeros_like(v), self._sum_tol(tol), factor(v)
        sizes, left = residual.norm(dim=1), 1.0
        while left > 2 * tol:
            step = self._iterated(residual, tol / left, sum_tol).solution
            solution += factor.transposed(step)
            sum_tol, earlier = max(_FINEST, sum_tol / _FINER), left
            missed = v - self._product(sum_tol)(solution)
            residual = factor(missed)
            left = float((residual.norm(dim=1) / sizes).nan_to_num(0).max())
            if left > earlier / 2:  # rounding, which spoils dense algebra no less
                if (missed.norm(dim=1) <= tol * v.norm(dim=1)).all():
                    break
                raise ConvergenceError(
                    f"tol is {self._tol:g}, but rounding holds the residual at {left:.2g}. Raise "
                    "tol or noise."
                )
        return solution

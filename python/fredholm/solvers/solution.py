"""The result of `solve` and of `tikhonov`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from ..domains import Domain
from .setting import uncompiled


@dataclass(frozen=True, eq=False)
class Solution:
    """What `fh.solve` or `fh.tikhonov` found.

    Attributes:
        value: u, shaped like f. A failed sample holds its best iterate, or NaN if it has none.
        residual: |f + K(u) - u| over the larger of |f| and |u|, in weighted L2, (batch,).
        converged, steps: (batch,).
        failure: the likely cause and the remedy, or None if every sample converged.
    """

    value: Tensor
    residual: Tensor
    converged: Tensor
    steps: Tensor
    failure: str | None
    _at: Callable[["Solution", Domain, Tensor | None], Tensor] = field(repr=False)

    @uncompiled
    def at(self, query: Domain, f: Tensor | None = None) -> Tensor:
        """u on other points, by Nyström's formula f(x) + K(u)(x). It is differentiable.

        If the kernel reads u(x), that is an equation at each x, which is solved to the same
        tolerance. A failed sample gives NaN. The kernel and the points are those of the solve.

        Args:
            f: its values on the query. Without them f is resampled, which adds that error, and
                refuses a query far outside a grid.

        >>> kernel, grid = fh.kernels.Linear(lambda x, y: -x * y), fh.Grid(2, rule="gauss")
        >>> fh.solve(kernel, grid.points.T[None].float(), grid).at(fh.Grid(2, rule="midpoint"))
        tensor([[[0.1875, 0.5625]]])
        """
        return self._at(self, query, f)

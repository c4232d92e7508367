"""A layer whose output solves an integral equation."""

from typing import Any

from torch import Tensor

from .._common.checks import check_count, real_part
from .._common.module import Module
from ..domains import Domain
from ..kernels.kernel import Kernel
from ..ops.integral import Neighbors
from ..ops.integral.searching import Periodic
from ..solvers import Solution
from ..solvers.entry import solve_for
from ..solvers.options import Options
from ..solvers.setting import uncompiled
from .inputs import check_input, required_domain


class IntegralEquation(Module):
    """Maps f to the u with u = f + K(u). It raises `fh.ConvergenceError` if it finds none.

    Args:
        channels: `OperatorLayer` reads them, and calls check them.
        causal, method, tol, max_steps, radius, damping, skip_self, periodic, singular: as in
            `fh.solve`.

    A call may pass `initial`, and `neighbors` in place of the search for `radius`.
    With a `query`, it gives `Solution.at(query)`.

    >>> kernel = fh.kernels.Gaussian(torch.nn.Parameter(torch.tensor(0.1)))
    >>> layer = fh.nn.IntegralEquation(fh.kernels.Hammerstein(kernel, torch.tanh))
    >>> layer(torch.randn(4, 1, 40), fh.Grid(40, rule="gauss")).shape
    torch.Size([4, 1, 40])
    """

    def __init__(
        self,
        kernel: Kernel,
        channels: int | None = None,
        *,
        causal: bool | str = False,
        method: str = "auto",
        tol: float | None = None,
        max_steps: int | None = None,
        radius: float | None = None,
        damping: float = 1.0,
        skip_self: bool = False,
        periodic: Periodic = False,
        singular: bool = False,
    ) -> None:
        super().__init__()
        self._options = Options.checked(
            kernel,
            causal,
            method,
            tol,
            max_steps,
            radius,
            damping,
            skip_self,
            None,
            periodic,
            singular,
        )
        self.kernel = kernel
        if channels is None:
            channels = getattr(kernel, "in_channels", None)
        self.in_channels = None if channels is None else check_count("channels", channels)
        self.out_channels = self.in_channels

    def forward(
        self,
        u: Tensor,
        domain: Domain | None = None,
        query: Domain | None = None,
        *,
        initial: Tensor | None = None,
        neighbors: Neighbors | None = None,
    ) -> Tensor:
        solution = self.solve(u, domain, initial=initial, neighbors=neighbors)
        return solution.value if query is None or query is domain else solution.at(query)

    @uncompiled
    def solve(self, f: Tensor, domain: Domain | None, **options: Any) -> Solution:
        """The whole `Solution`. `options`, such as throw=False, go to `fh.solve`."""
        domain = required_domain(domain)
        if self.in_channels is not None:
            check_input(real_part(f), self.in_channels, real_part(f))
        named = {name: options.pop(name) for name in ("initial", "throw") if name in options}
        if options.get("neighbors") is not None:
            options.setdefault("radius", None)
        checked = Options.checked(self.kernel, **vars(self._options) | options)
        return solve_for(self.kernel, f, domain, checked, self, **named)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={value!r}"
            for name, value in vars(self._options).items()
            if name != "neighbors"
        )

    def _meaning(self) -> dict[str, Any]:
        return {
            name: getattr(self._options, name)
            for name in ("causal", "radius", "skip_self", "periodic", "singular")
        }

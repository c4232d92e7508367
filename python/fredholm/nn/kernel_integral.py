"""A kernel integral as a layer."""

from typing import Any

from torch import Tensor

from .._common.checks import check_count, real_part
from .._common.module import Module
from ..domains import Domain
from ..kernels.kernel import Kernel, check_kernel
from ..ops.integral import Neighbors
from ..ops.integral.binding import Binding
from ..ops.integral.entry import integral
from ..ops.integral.geometry import Reach
from ..ops.integral.options import checked_reach, checked_tolerance
from ..ops.integral.searching import Periodic
from ..ops.resampling import resample
from .inputs import check_input, required_domain


class KernelIntegral(Module):
    """`fh.kernel_integral` with its kernel and options, for use inside `OperatorLayer`.

    Args:
        in_channels, out_channels: `OperatorLayer` reads them, and calls check them. Without
            `out_channels` it is `in_channels`. An `Attention` kernel knows both.
        radius, causal, tol, skip_self, reduce, periodic, singular: as in `fh.kernel_integral`.
        count: sums over that many nearest points, as in `fh.find_neighbors`.

    A call may also pass `neighbors`, which replaces the search, `edge_values` and `u_query`. If the
    kernel reads u(x) on a separate query and there is no `u_query`, u is resampled onto the query.

    >>> integral = fh.nn.KernelIntegral(fh.kernels.Gaussian(0.1), 3, radius=0.4)
    >>> fh.nn.OperatorLayer(integral)(torch.randn(2, 3, 40), fh.Grid(40, rule="gauss")).shape
    torch.Size([2, 3, 40])
    """

    def __init__(
        self,
        kernel: Kernel,
        in_channels: int | None = None,
        out_channels: int | None = None,
        *,
        radius: float | None = None,
        causal: bool | str = False,
        tol: float | None = None,
        skip_self: bool = False,
        count: int | None = None,
        reduce: str = "sum",
        periodic: Periodic = False,
        singular: bool = False,
    ) -> None:
        super().__init__()
        check_kernel(kernel)
        reach = checked_reach(causal, radius, None, skip_self, count, periodic, reduce, singular)
        if in_channels is None:
            in_channels = getattr(kernel, "in_channels", None)
        if out_channels is None:
            out_channels = getattr(kernel, "out_channels", in_channels)
        self.kernel = kernel
        self.in_channels = None if in_channels is None else check_count("in_channels", in_channels)
        self.out_channels = (
            None if out_channels is None else check_count("out_channels", out_channels)
        )
        self.radius, self.count, self.periodic = reach.radius, reach.nearest, reach.periodic
        self.causal, self.skip_self, self.reduce = causal, skip_self, reduce
        self.singular = singular
        self.tol = None if (tolerance := checked_tolerance(tol)) is None else tolerance.tol

    def forward(
        self,
        u: Tensor,
        domain: Domain | None = None,
        query: Domain | None = None,
        *,
        u_query: Tensor | None = None,
        neighbors: Neighbors | None = None,
        edge_values: Tensor | None = None,
    ) -> Tensor:
        domain = required_domain(domain)
        if self.in_channels is not None:
            check_input(real_part(u), self.in_channels, real_part(u))
        if (
            u_query is None
            and query is not None
            and query is not domain
            and "u_x" in self.kernel._inputs
        ):
            u_query = resample(u, domain, query)
        reach = self._reach(neighbors)
        owner = (
            None if reach.radius is None and reach.nearest is None else self
        )  # which keeps the search
        binding = Binding(domain, domain if query is None else query, reach, owner)
        out = integral(self.kernel, u, u_query, binding, checked_tolerance(self.tol), edge_values)
        if self.out_channels is not None and self.out_channels != out.shape[1]:
            raise ValueError(
                f"the kernel gives {out.shape[1]} channels but the layer has "
                f"out_channels={self.out_channels}. Build it with out_channels={out.shape[1]}."
            )
        return out

    def _reach(self, neighbors: Neighbors | None = None) -> Reach:
        radius, count = (self.radius, self.count) if neighbors is None else (None, None)
        rest = (self.skip_self, count, self.periodic, self.reduce, self.singular)
        return checked_reach(self.causal, radius, neighbors, *rest)

    def _meaning(self) -> dict[str, Any]:
        names = ("radius", "causal", "skip_self", "count", "periodic", "reduce", "singular")
        return {name: getattr(self, name) for name in names}

    def extra_repr(self) -> str:
        given = {"skip_self": self.skip_self, "count": self.count, "periodic": self.periodic}
        given |= {"singular": self.singular}
        options = "".join(f", {name}={value}" for name, value in given.items() if value)
        options += "" if self.reduce == "sum" else f", reduce={self.reduce!r}"
        accuracy = "" if self.tol is None else f", tol={self.tol:g}"
        pairs = f"radius={self.radius}, causal={self.causal!r}"
        return f"{self.in_channels}, {self.out_channels}, {pairs}{options}{accuracy}"

"""A kernel integral as a layer."""

from typing import Any

from torch import Tensor

from .._common.checks import check_count, check_flag, check_positive, real_part
from .._common.module import Module
from ..domains import Domain
from ..kernels.kernel import Kernel, check_kernel
from ..ops.integral import Neighbors
from ..ops.integral.binding import Binding
from ..ops.integral.entry import check_causal, checked_options, checked_tolerance, integral
from ..ops.resampling import resample
from .inputs import check_input, required_domain


class KernelIntegral(Module):
    """`fh.kernel_integral` with its kernel and options, for use inside `OperatorLayer`.

    Args:
        in_channels, out_channels: `OperatorLayer` reads them, and calls check them. Without
            `out_channels` it is `in_channels`. An `Attention` kernel knows both.
        radius, causal, tol, skip_self: as in `fh.kernel_integral`.

    A call may also pass `neighbors`, which replaces the search for `radius`, and `u_query`. If the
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
    ) -> None:
        super().__init__()
        check_kernel(kernel)
        check_causal(causal)
        check_flag("skip_self", skip_self)
        if in_channels is None:
            in_channels = getattr(kernel, "in_channels", None)
        if out_channels is None:
            out_channels = getattr(kernel, "out_channels", in_channels)
        self.kernel = kernel
        self.in_channels = None if in_channels is None else check_count("in_channels", in_channels)
        self.out_channels = (
            None if out_channels is None else check_count("out_channels", out_channels)
        )
        self.radius = None if radius is None else check_positive("radius", radius)
        self.causal, self.skip_self = causal, skip_self
        self.tol = None if tol is None else checked_tolerance(tol)

    def forward(
        self,
        u: Tensor,
        domain: Domain | None = None,
        query: Domain | None = None,
        *,
        u_query: Tensor | None = None,
        neighbors: Neighbors | None = None,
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
        radius = self.radius if neighbors is None else None
        reach, tolerance = checked_options(radius, self.causal, neighbors, self.tol, self.skip_self)
        owner = None if radius is None else self  # which keeps the search
        binding = Binding(domain, domain if query is None else query, reach, owner)
        out = integral(self.kernel, u, u_query, binding, tolerance)
        if self.out_channels is not None and self.out_channels != out.shape[1]:
            raise ValueError(
                f"the kernel gives {out.shape[1]} channels but the layer has "
                f"out_channels={self.out_channels}. Build it with out_channels={out.shape[1]}."
            )
        return out

    def _meaning(self) -> dict[str, Any]:
        return {"radius": self.radius, "causal": self.causal, "skip_self": self.skip_self}

    def extra_repr(self) -> str:
        pairs = f"radius={self.radius}, causal={self.causal!r}{', skip_self=True' * self.skip_self}"
        accuracy = "" if self.tol is None else f", tol={self.tol:g}"
        return f"{self.in_channels}, {self.out_channels}, {pairs}{accuracy}"

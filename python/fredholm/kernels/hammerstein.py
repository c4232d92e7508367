"""A pointwise nonlinearity in front of a linear kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._common.checks import in_precision
from .._common.module import activation_name
from .._common.user_code import call_on_copies
from .description import Description
from .kernel import Kernel, check_callable, check_kernel
from .softmax import check_not_score


class Hammerstein(Kernel):
    """k(x, y) g(u(y)). g runs once per point, and the linear `kernel` keeps its own fast path.

    g maps (..., channels) to (..., any number), so it may be a network over the channels.

    >>> kernel = fh.kernels.Hammerstein(fh.kernels.Gaussian(0.1), torch.tanh)
    >>> fh.kernel_integral(kernel, torch.randn(4, 2, 50), fh.Grid(50, rule="midpoint")).shape
    torch.Size([4, 2, 50])
    """

    _inputs = ("x", "y", "u_y")
    _multiplies = False

    def __init__(self, kernel: Kernel, g: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        check_kernel(kernel)
        check_callable("g", g, "g(u)")
        if not kernel._is_linear:
            raise ValueError(
                f"kernel is this {type(kernel).__name__}, which is not linear in u. Use a radial "
                "kernel, Linear, or an MLP of x and y with a diagonal or matrix output."
            )
        self.kernel = kernel
        self.g = g

    def forward(
        self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None, **named: Tensor
    ) -> Tensor:
        values = call_on_copies(self.g, u_y)
        k = call_on_copies(self.kernel, x, y, None, values, **named)
        k = in_precision(k, values.dtype)
        k, values = (t.to(torch.result_type(k, values)) for t in (k, values))
        return (k @ values[..., None])[..., 0] if k.dim() > x.dim() else k * values

    def _meaning(self) -> dict[str, Any]:
        return super()._meaning() | {"g": activation_name(self.g)}

    def _describe(self) -> Description:
        inner = self.kernel._describe()
        if self._is(Hammerstein):
            return inner._replace(g=self.g)
        check_not_score(inner, self)
        return Description(
            self,
            exponent=inner.exponent,
            holds_singularity=inner.is_singular,
            holds_layer=inner.layer is not None or inner.holds_layer,
            reads_normals=inner.reads_normals,
            reads_edges=inner.reads_edges,
        )

"""Kernels from any function or module.

Its arguments are (batch or 1, queries or 1, sources or 1, features) and broadcast. It is traced
into a formula. If that fails, it sees one tile of pairs at a time, and runs again in backward.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._common.checks import check_flag
from .description import Description
from .kernel import INPUTS, Kernel, check_callable, with_features


class Linear(Kernel):
    """k(x, y) u(y). The arguments of k broadcast, with features last.

    k gives a number per pair, as (...) or (..., 1); one per channel, (..., channels); or a matrix,
    (..., out_channels, channels). With `normals`, it is k(x, y, n), for the domain's normal n at y.

    >>> grid = fh.Grid(3, rule="simpson")
    >>> fh.kernel_integral(fh.kernels.Linear(lambda x, y: x * y), torch.ones(1, 1, 3), grid)
    tensor([[[0.0000, 0.2500, 0.5000]]])
    """

    def __init__(self, k: Callable[..., Any], *, normals: bool = False) -> None:
        super().__init__()
        check_callable("k", k, "k(x, y)")
        check_flag("normals", normals)
        self.k, self.normals = k, normals

    def forward(
        self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None, **named: Tensor
    ) -> Tensor:
        if self.normals and "normals" not in named:
            raise ValueError("normals is missing, but this kernel reads the normals at y.")
        return with_features(self.k(x, y, named["normals"]) if self.normals else self.k(x, y), x)

    def _describe(self) -> Description:
        return Description(self, is_ours=self._is(Linear), reads_normals=self.normals)


class Urysohn(Kernel):
    """g(x, y, u(y)), which gives (..., out_channels). Arguments broadcast, with features last.

    >>> kernel = fh.kernels.Urysohn(lambda x, y, u_y: x * u_y**2)
    >>> fh.kernel_integral(kernel, torch.full((1, 1, 2), 3.0), fh.Grid(2, rule="trapezoid"))
    tensor([[[0., 9.]]])
    """

    _inputs = ("x", "y", "u_y")
    _multiplies = False

    def __init__(self, g: Callable[[Tensor, Tensor, Tensor], Any]) -> None:
        super().__init__()
        check_callable("g", g, "g(x, y, u_y)")
        self.g = g

    def forward(self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None) -> Tensor:
        return with_features(self.g(x, y, u_y), x)


class Nonlinear(Kernel):
    """g(x, y, u(x), u(y)), which gives (..., out_channels). Arguments broadcast, features last.

    >>> kernel = fh.kernels.Nonlinear(lambda x, y, u_x, u_y: u_y - u_x)
    >>> fh.kernel_integral(kernel, torch.tensor([[[0.0, 2.0]]]), fh.Grid(2, rule="trapezoid"))
    tensor([[[ 1., -1.]]])
    """

    _inputs = INPUTS
    _multiplies = False

    def __init__(self, g: Callable[[Tensor, Tensor, Tensor, Tensor], Any]) -> None:
        super().__init__()
        check_callable("g", g, "g(x, y, u_x, u_y)")
        self.g = g

    def forward(self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None) -> Tensor:
        return with_features(self.g(x, y, u_x, u_y), x)

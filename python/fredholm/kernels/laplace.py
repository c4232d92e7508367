"""The fundamental solution of Laplace's equation, and its normal derivative."""

import math
from typing import Any

import torch
from torch import Tensor

from .description import Description
from .kernel import Kernel


class Laplace(Kernel):
    """The single or the double layer potential of u, in two or three dimensions.

    With r = |x - y|, the single layer is u(y) times 1 / (4 pi r) in 3-D, or -log(r) / (2 pi) in
    2-D. The double layer is its derivative in y along the normal n(y), which an integral takes from
    `domain.normals`. That is n . (x - y) / (4 pi r³), or n . (x - y) / (2 pi r²). Both are 0 where
    x = y.

    >>> x, y, up = torch.tensor([[0.0, 0.0, 2.0], [0.0, 0.0, 0.0], [0.0, 0.0, 1.0]])
    >>> 4 * torch.pi * fh.kernels.Laplace()(x, y)
    tensor([0.5000])
    >>> 4 * torch.pi * fh.kernels.Laplace("double")(x, y, normals=up)
    tensor([0.2500])
    """

    def __init__(self, layer: str = "single") -> None:
        super().__init__()
        if layer not in ("single", "double"):
            raise ValueError(f"layer is {layer!r}, but it must be 'single' or 'double'.")
        self.layer = layer

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        u_x: Any = None,
        u_y: Any = None,
        *,
        normals: Tensor | None = None,
    ) -> Tensor:
        gaps = x - y
        _check_dimension(dimension := gaps.shape[-1])
        square = gaps.square().sum(-1, keepdim=True)
        is_apart = square != 0
        square = torch.where(is_apart, square, 1)
        if self.layer == "single":
            value = square.rsqrt() if dimension == 3 else -square.log()
        elif normals is None:
            raise ValueError("normals is None, but the double layer needs the normals at y.")
        else:
            slope = (normals * gaps).sum(-1, keepdim=True) / square
            value = slope * square.rsqrt() if dimension == 3 else 2 * slope
        return torch.where(is_apart, value / (4 * math.pi), 0)

    def extra_repr(self) -> str:
        return f"layer={self.layer!r}"

    def _meaning(self) -> dict[str, Any]:
        return super()._meaning() | {"layer": self.layer}

    def _describe(self) -> Description:
        is_ours = self._is(Laplace)
        layer = self.layer if is_ours else None
        return Description(self, is_ours, layer=layer, reads_normals=self.layer == "double")

    def _check_suits(self, u: Tensor, dimension: int, edge_features: int = 0) -> None:
        _check_dimension(dimension)


def _check_dimension(dimension: int) -> None:
    if dimension not in (2, 3):
        raise ValueError(
            f"the points have {dimension} coordinates, but Laplace needs 2 or 3. Write the kernel "
            "of another space with fh.kernels.Linear."
        )

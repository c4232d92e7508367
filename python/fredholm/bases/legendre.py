"""The Legendre polynomials."""

import math

import torch
from torch import Tensor

from .basis import ProductBasis


class Legendre(ProductBasis):
    """Per axis the polynomials of degree below `modes`, positive at the right end.

    They are orthonormal on `Grid(n, rule="gauss")` for n >= modes. They have no default grid.

    >>> grid = fh.Grid(2, rule="trapezoid")
    >>> fh.synthesize(torch.tensor([[[0.0, 1.0]]]), fh.bases.Legendre(2), grid)
    tensor([[[-1.7321,  1.7321]]])
    """

    _name, _code = "legendre", 3
    _alternates = True

    def _values(self, axis: int, x: Tensor, order: int = 0) -> Tensor:
        t = 2 * x - 1
        previous = torch.zeros_like(t)
        current = torch.full_like(t, math.prod(4.0 * i - 2 for i in range(1, order + 1)))
        columns = [previous] * min(order, self.shape[axis])
        for k in range(order, self.shape[axis]):
            columns.append(math.sqrt(2 * k + 1) * current)
            following = ((2 * k + 1) * t * current - (k + order) * previous) / (k - order + 1)
            previous, current = current, following
        return torch.stack(columns, -1)

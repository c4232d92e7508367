"""Weighted L2 distances and their gradients by torch's products.

The expanded square |x|² + |y|² - 2 x·y cancels between close functions. So it is taken in float64
and about the centres' mean, which also keeps it from TF32. The few pairs for which it still cancels
are summed again from their differences. Listing them waits for the device.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..lengths import lebesgue
from ..pointwise.products import chunks

# A square below this share of |x|² + |y|² has lost digits that the result's dtype would show.
_CANCELLED = {torch.float32: 1e-7, torch.float64: 1e-2}
_LEAST_SQUARE = 1e-280


def is_possible(x: Tensor) -> bool:
    return not (x.is_mps or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


class _Centred:
    """Both sets less the origin, in float64. A chunk of x is converted when it is needed."""

    def __init__(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        self.x, self.weights = x, weights.double()
        self.origin = y.mean(0, dtype=torch.float64).nan_to_num_(0, 0, 0)
        self.y = y - self.origin
        self.y_squares = self.y.square() @ self.weights

    def rows(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk, its rows of x, and |x|² + |y|² for its pairs."""
        for rows in chunks(len(self.x), 4 * max(self.y.shape), self.x):
            x = self.x[rows] - self.origin
            yield rows, x, (x.square() @ self.weights)[:, None] + self.y_squares

    def is_sound(self, squares: Tensor, sums: Tensor) -> Tensor:
        """False for NaN too."""
        return squares > _CANCELLED[self.x.dtype] * sums.abs() + _LEAST_SQUARE


def _listed(chosen: Tensor, x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The rows, the columns and the differences of some pairs, in chunks."""
    rows, columns = chosen.nonzero(as_tuple=True)
    for piece in chunks(len(rows), 4 * x.shape[1], x):
        yield rows[piece], columns[piece], x[rows[piece]] - y[columns[piece]]


def distances(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    centred, out = _Centred(x, y, weights), x.new_empty(len(x), len(y))
    is_sound = torch.empty_like(out, dtype=torch.bool)
    for rows, own, sums in centred.rows():
        squares = torch.addmm(sums, own * centred.weights, centred.y.T, alpha=-2)
        is_sound[rows] = centred.is_sound(squares, sums)
        out[rows] = squares.sqrt_()
    for i, j, differences in _listed(~is_sound, x, y):
        out[i, j] = lebesgue(differences[:, None], weights[None, None], 2)
    return out


def gradients(
    grad: Tensor, x: Tensor, y: Tensor, weights: Tensor, out: Tensor, *, need_x: bool, need_y: bool
) -> tuple[Tensor, Tensor]:
    """Those of x and of y, or an empty tensor for one that is not needed."""
    centred = _Centred(x, y, weights)
    others = centred.y.nan_to_num_(0, 0, 0)
    of_x = x.new_empty(x.shape if need_x else 0)
    of_y = others.new_zeros(y.shape if need_y else 0)
    is_sound = torch.empty_like(out, dtype=torch.bool)
    for rows, own, sums in centred.rows():
        lengths = out[rows].double()
        is_sound[rows] = centred.is_sound(lengths.square(), sums)
        shares, own = torch.where(is_sound[rows], grad[rows] / lengths, 0), own.nan_to_num_(0, 0, 0)
        if need_x:
            of_x[rows] = torch.addmm(own * shares.sum(1, keepdim=True), shares, others, alpha=-1)
        if need_y:
            of_y.addcmul_(others, shares.sum(0)[:, None]).addmm_(shares.T, own, alpha=-1)
    of_y = of_y.to(x.dtype)
    for i, j, differences in _listed(~is_sound & (grad != 0) & (out != 0), x, y):
        terms = differences.div_(out[i, j, None]).mul_(grad[i, j, None])
        if need_x:
            of_x.index_add_(0, i, terms)
        if need_y:
            of_y.index_add_(0, j, terms, alpha=-1)
    return of_x.mul_(weights) if need_x else of_x, of_y.mul_(weights) if need_y else of_y

"""Conjugate gradients, whose steps also give functions of the matrix by Lanczos's method."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .operator import Map


class Descent(NamedTuple):
    solution: Tensor
    sizes: Tensor  # the norms of the right sides
    residuals: Tensor  # and of what is left
    is_reached: Tensor
    is_definite: bool
    steps: Tensor
    diagonals: tuple[list[Tensor], list[Tensor]]  # of Lanczos's matrix, padded with the identity
    basis: list[Tensor]  # if it is kept

    def first_column(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Of function(A) times the right side, in the basis."""
        main, beside = self.diagonals
        matrix = torch.stack(main or [torch.ones_like(self.sizes)], 1).diag_embed()
        if len(beside) > 1:
            matrix += torch.stack(beside[:-1], 1).diag_embed(-1)
        values, vectors = torch.linalg.eigh(matrix)
        mix = (vectors * (function(values) * vectors[:, 0])[:, None]).sum(2)
        return mix * self.sizes[:, None]


def conjugate_gradients(
    apply: Map, right: Tensor, wanted: Map | Tensor, most: int, *, keeps_basis: bool = False
) -> Descent:
    """For each row, until its residual's norm is `wanted`, which may depend on the solution."""
    solution, residual, direction = torch.zeros_like(right), right.clone(), right.clone()
    squares = first = right.square().sum(1)
    carried, steps = torch.zeros_like(first), torch.zeros_like(first, dtype=torch.int64)
    main, beside, basis, is_definite = list[Tensor](), list[Tensor](), list[Tensor](), True

    def are_open() -> Tensor:
        return ~(squares.sqrt() <= (wanted if isinstance(wanted, Tensor) else wanted(solution)))

    active = are_open()
    while len(main) < most and active.any():
        if keeps_basis:
            unit = torch.where(active, squares.rsqrt() * (-1) ** len(basis), 0)
            basis.append((residual * unit[:, None]).float())
        image = apply(direction)
        curvature = (direction * image).sum(1)
        if not (is_definite := bool((curvature > 0)[active].all())):
            break
        length = torch.where(active, squares / curvature, 0)
        solution.addcmul_(direction, length[:, None])
        residual.addcmul_(image, -length[:, None])
        squares, earlier = residual.square().sum(1), squares
        ratio = torch.where(active, squares / earlier, 0)
        direction = residual.addcmul(direction, ratio[:, None])
        main.append(torch.where(active, 1 / length + carried, 1))
        steps, active, carried = steps + active, active & are_open(), ratio / length
        beside.append(torch.where(active, ratio.sqrt() / length, 0))
    norms = (first.sqrt(), squares.sqrt())
    return Descent(solution, *norms, ~active, is_definite, steps, (main, beside), basis)

"""Products of Chebyshev polynomials on [-1, 1]^d, up to a total degree. All is in float64.

Terms are in the lexicographic order of their exponents.
"""

import functools
import math

import torch
from torch import Tensor

# Beyond these, a kernel counts as not resolved. csrc/summation/args.h limits them.
HIGHEST_DEGREE = {1: 64, 2: 40, 3: 24}


def count_terms(d: int, degree: int) -> int:
    return math.comb(degree + d, d)


def lattice(d: int, low: int, high: int) -> Tensor:
    """All integer vectors between two bounds, in lexicographic order."""
    axis = torch.arange(low, high + 1, device="cpu")
    return torch.cartesian_prod(*[axis] * d).view(-1, d)


@functools.lru_cache(64)
def exponents(d: int, degree: int) -> Tensor:
    every = lattice(d, 0, degree)
    return every[every.sum(1) <= degree]


def nodes(count: int) -> Tensor:
    """Those of Gauss and Chebyshev."""
    return torch.cos(
        (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) * math.pi / count
    )


def along_axis(t: Tensor, degree: int) -> Tensor:
    """Each polynomial of one variable, along a new last axis."""
    columns = [torch.ones_like(t), t]
    while len(columns) <= degree:
        columns.append(2 * t * columns[-1] - columns[-2])
    return torch.stack(columns[: degree + 1], -1)


def basis_at(points: Tensor, degree: int) -> Tensor:
    """From (points, d) to (points, terms)."""
    table, powers = along_axis(points, degree), exponents(points.shape[1], degree)
    factors = (table[:, axis, own] for axis, own in enumerate(powers.to(points.device).T))
    return functools.reduce(torch.mul, factors)


def norms(powers: Tensor) -> Tensor:
    """The root mean square of each term on the nodes."""
    return 0.5 ** ((powers > 0).sum(1).double() / 2)


@functools.lru_cache(64)
def _analysis(count: int) -> Tensor:
    """(nodes, terms) on one axis, for polynomials whose root mean square is 1."""
    return along_axis(nodes(count), count - 1) / (count * norms(lattice(1, 0, count - 1)))


def orthonormal_coefficients(values: Tensor) -> Tensor:
    """From values on a grid of nodes, (count, ..., count, functions), to (functions, count^d)."""
    count, functions = values.shape[0], values.shape[-1]
    for _ in range(values.dim() - 1):
        values = values.reshape(count, -1).T @ _analysis(count)
    return values.view(functions, -1)


def on_nodes(coefficients: Tensor, d: int, degree: int, count: int) -> Tensor:
    """From (terms, functions) to their values on a grid of nodes, (count^d, functions)."""
    values = coefficients.new_zeros((degree + 1) ** d, coefficients.shape[1])
    values[lattice(d, 0, degree).sum(1) <= degree] = coefficients
    synthesis = along_axis(nodes(count), degree).T
    for _ in range(d):
        values = values.reshape(degree + 1, -1).T @ synthesis
    return values.view(coefficients.shape[1], -1).T


def shifts(d: int, degree: int) -> Tensor:
    """(2^d, terms, terms): the expansion in each child of each of its parent's polynomials."""
    count, powers = degree + 1, exponents(d, degree)
    analysis = _analysis(count) / norms(lattice(1, 0, degree))
    halves = [
        (along_axis((nodes(count) + side) / 2, degree).T @ analysis).tril() for side in (-1, 1)
    ]
    on_axes = [[half[own][:, own] for half in halves] for own in powers.T]
    children = lattice(d, 0, 1).tolist()
    factors = ([on_axes[axis][side] for axis, side in enumerate(child)] for child in children)
    return torch.stack([functools.reduce(torch.mul, own) for own in factors])

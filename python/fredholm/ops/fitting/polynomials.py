"""Monomials, their order, and products of truncated series."""

import functools
import itertools

import torch
from torch import Tensor

Exponents = list[tuple[int, ...]]


def multi_indices(dimension: int, degree: int) -> Exponents:
    """The exponents of all monomials up to `degree`, by increasing degree."""
    exponents, level = [], [(0,) * dimension]
    for _ in range(degree + 1):
        exponents += level
        level = [
            (*e[:axis], e[axis] + 1, *e[axis + 1 :])
            for e in level
            for axis in range(max([0, *[a for a, power in enumerate(e) if power]]), dimension)
        ]
    return exponents


@functools.cache
def terms_of(dimension: int, degree: int) -> Exponents:
    """Without the constant."""
    return multi_indices(dimension, degree)[1:]


@functools.cache
def factors_of(dimension: int, degree: int) -> list[tuple[int, int]]:
    """Each term is an axis times an earlier term, or times 1, which has the number -1."""
    numbers, factors = {e: t for t, e in enumerate(terms_of(dimension, degree))}, []
    for e in numbers:
        axis = next(a for a, power in enumerate(e) if power)
        factors.append((axis, numbers.get((*e[:axis], e[axis] - 1, *e[axis + 1 :]), -1)))
    return factors


def monomials(x: Tensor, degree: int) -> Tensor:
    """From (..., m) to (..., terms)."""
    terms = list(x.unbind(-1))
    for axis, earlier in factors_of(x.shape[-1], degree)[x.shape[-1] :]:
        terms.append(terms[axis] * terms[earlier])
    return torch.stack(terms, -1)


def powers(series: Tensor, dimension: int, degree: int) -> Tensor:
    """`monomials` of m truncated series in `dimension` variables, given as (rows, terms, m)."""
    left, right, target = series.new_tensor(_products(dimension, degree)).long().view(-1, 3).T
    terms = list(series.unbind(2))
    for axis, earlier in factors_of(series.shape[2], degree)[series.shape[2] :]:
        parts = terms[axis][:, left] * terms[earlier][:, right]
        terms.append(torch.zeros_like(terms[0]).index_add(1, target, parts))
    return torch.stack(terms, 2)


@functools.cache
def _products(dimension: int, degree: int) -> list[tuple[int, int, int]]:
    numbers = {e: t for t, e in enumerate(terms_of(dimension, degree))}
    return [
        (numbers[a], numbers[b], numbers[tuple(map(sum, zip(a, b, strict=True)))])
        for a, b in itertools.product(terms_of(dimension, degree - 1), repeat=2)
        if sum(a) + sum(b) <= degree
    ]

"""The shape of a site's surroundings, and choices among them that do not depend on stretching."""

import math

import torch
from torch import Tensor

from ...domains.samples.probes import common_directions, unit
from .polynomials import monomials

_ON_A_QUADRIC = 1e-5  # the squared share by which it may miss the points
_TWO_HEIGHTS = 0.98  # the least cosine between the heights and their squares


def tangents(offsets: Tensor, dimension: int) -> Tensor | None:
    """(rows, d, dimension), or None if that is d."""
    return common_directions(offsets)[..., :dimension] if dimension < offsets.shape[2] else None


def principal(offsets: Tensor, dimension: int) -> Tensor:
    """Such frames, along the longest axis of the offsets first."""
    given = tangents(offsets, dimension)
    local = offsets if given is None else offsets @ given
    axes = torch.linalg.eigh(local.mT @ local)[1].flip(2)
    return axes if given is None else given @ axes


def whitened(local: Tensor) -> Tensor:
    """For coordinates in principal frames."""
    return unit(local.mT).mT


def across_sheets(offsets: Tensor, dimension: int) -> Tensor:
    """Where the points lie on two sheets, as in a mesh one cell thick: the way across, or else 0.

    Then a quadric holds them all, which is curved in that way alone.
    """
    frames, m = principal(offsets, dimension), dimension
    local = offsets @ frames
    terms = monomials(whitened(local), 2)
    sizes = terms.norm(dim=1).clamp(min=1e-100)
    left, quadrics = torch.linalg.eigh((terms / sizes[:, None]).mT @ (terms / sizes[:, None]))
    rows = (left[:, 0] < _ON_A_QUADRIC).nonzero()[:, 0]
    first, second = torch.triu_indices(m, m, device=offsets.device)
    curvature = local.new_zeros(len(rows), m, m)
    curvature[:, first, second] = (quadrics[rows, :, 0] / sizes[rows])[:, m:]
    values, vectors = torch.linalg.eigh(curvature + curvature.mT)
    way = vectors.take_along_dim(values.abs().argmax(1)[:, None, None], 2)
    way = way / local[rows].norm(dim=1).clamp(min=1e-100)[..., None]
    heights = unit((local[rows] @ way)[..., 0])
    has_two = (heights * unit(heights.square())).sum(1, keepdim=True).abs() > _TWO_HEIGHTS
    across = torch.zeros_like(offsets[:, 0])
    across[rows] = unit((frames[rows] @ way)[..., 0]) * has_two
    return across


def turned(offsets: Tensor, dimension: int, across: Tensor) -> tuple[Tensor, Tensor]:
    """`principal` frames that end with the way across, if any, and which of their axes that is."""
    frames, is_flat = principal(offsets, dimension), across.new_zeros(len(across), dimension) > 0
    if len(rows := across.any(1).nonzero()[:, 0]) > 0:
        way = across[rows, :, None]
        along = offsets[rows] - offsets[rows] @ way @ way.mT
        is_beside = along.norm(dim=2) > 1e-6 * offsets[rows].norm(dim=2)  # or it is all rounding
        others = principal(along * is_beside[..., None], dimension - 1)
        frames[rows], is_flat[rows, -1] = torch.cat([others, way], 2), True
    return frames, is_flat


def closest(lists: Tensor, steps: Tensor, local: Tensor, count: int, degree: int) -> Tensor:
    """From each list: the own site, near ones that fix a polynomial of that degree, and then the
    nearest others. Among those in equally many steps, distances count as if the list were round.
    """
    local = whitened(local)
    squares = local.square().sum(2)
    squares = steps.clamp(1, 100) + 0.9 * squares / squares.amax(1, keepdim=True).clamp(min=1e-30)
    decay = squares ** (-2 * degree - 2)
    left = unit((monomials(local, degree) * decay[..., None]).mT).mT
    squares = squares.masked_fill(lists == lists[:, :1], math.inf)
    squares[:, 0] = -2
    for _ in range(left.shape[2]):
        size, place = left.square().sum(2).max(1, keepdim=True)
        way = unit(left.take_along_dim(place[..., None], 1))
        left = left - left @ way.mT @ way
        squares.scatter_(1, place * (size > 1e-20), -1 - (size <= 1e-20).double())
    return lists.gather(1, squares.topk(count, largest=False).indices)

"""The three steps of the far field: from points to boxes, between boxes, and back to points.

They have no derivatives of their own, so they are not registered with torch. csrc/summation/args.h
says what they compute. Each has a form in torch's products beside it, which is its twin.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.constants import cached_constants
from ..dispatch import backend, paths
from ..pointwise.products import chunks
from . import polynomials
from .routes import Families, routes_in
from .tables import Table


class Leaves(NamedTuple):
    """The boxes of one level that are not split."""

    rows: Tensor  # (leaves, 3): the box, and where its points begin and end
    centres: Tensor  # in float64
    half_width: float


@cached_constants
def _exponents(d: int, degree: int, device: torch.device) -> Tensor:
    return polynomials.exponents(d, degree).to(device)


def write_moments(leaves: Leaves, degree: int, points: Tensor, values: Tensor, out: Tensor) -> None:
    """From (points, rows) to the leaves' entries of (boxes, rows, terms)."""
    if paths.forced != "matmul":
        return _expand("moments", leaves, degree, points, values, out)
    for box, own, basis in _bases(leaves, degree, points):
        out[box] = values[own].T @ basis


def add_values(
    leaves: Leaves, degree: int, points: Tensor, expansions: Tensor, out: Tensor
) -> None:
    """The transpose."""
    if paths.forced != "matmul":
        return _expand("evaluation", leaves, degree, points, out, expansions)
    for box, own, basis in _bases(leaves, degree, points):
        out[own] += basis @ expansions[box].T


def _expand(
    kernel: str, leaves: Leaves, degree: int, points: Tensor, values: Tensor, coefficients: Tensor
) -> None:
    if len(leaves.rows) > 0:
        d = points.shape[1]
        arrays = (*leaves[:2], _exponents(d, degree, points.device), points, values, coefficients)
        sizes = (len(leaves.rows), *coefficients.shape[1:], d, degree, leaves.half_width)
        backend.call(kernel, points, (*arrays, *sizes))


def _bases(leaves: Leaves, degree: int, points: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
    for (box, begin, end), centre in zip(leaves.rows.tolist(), leaves.centres, strict=True):
        inside = (points[begin:end] - centre) / leaves.half_width
        yield box, slice(begin, end), polynomials.basis_at(inside, degree).to(points.dtype)


class Product(NamedTuple):
    """The matrices of one rank lie end to end. So one product takes all their offsets, boxes and
    channels, and its long sums suit tensor cores.
    """

    start: int  # among the table's numbers
    depth: int
    width: int
    sources: Tensor  # (query boxes, offsets)


def products_of(families: Families, table: Table) -> list[Product]:
    (starts, depths, widths), found = table.places.unbind(1), []
    for depth in sorted(set(depths.tolist()) - {0}):
        offsets = (depths == depth).nonzero()[:, 0]
        sources = families.sources_at(offsets.to(table.matrices.device)).int()
        found.append(Product(int(starts[offsets[0]]), depth, int(widths[offsets[0]]), sources))
    return found


def translated(
    families: Families,
    table: Table,
    moments: Tensor,
    boxes: int,
    width: int,
    products: Sequence[Product] = (),
) -> Tensor:
    """From (source boxes, channels, rank * inputs) to (boxes, channels, width) at the queries."""
    out = moments.new_zeros(boxes, moments.shape[1], width)
    if backend.name_for(moments) == "cuda" or paths.forced == "matmul":
        _add_by_products(products or products_of(families, table), table, moments, out)
        return out
    routes = routes_in(families.dimension, moments.device)
    arrays = (moments, out, *families, routes, table.places, table.matrices)
    sizes = (len(families.partners), *moments.shape[1:], width, families.dimension)
    backend.call("translation", moments, (*arrays, *sizes))
    return out


def _add_by_products(
    products: Sequence[Product], table: Table, moments: Tensor, out: Tensor
) -> None:
    padded = torch.cat([moments, moments.new_zeros(1, *moments.shape[1:])]).transpose(0, 1)
    for start, depth, width, sources in products:
        stacked = table.matrices[start : start + sources.shape[1] * depth * width].view(-1, width)
        for boxes in chunks(len(out), len(padded) * len(stacked), out):
            gathered = padded[:, sources[boxes], :depth].flatten(2)
            out[boxes, :, :width] += (gathered @ stacked).transpose(0, 1)

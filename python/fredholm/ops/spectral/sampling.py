"""A product basis on a grid, named by text, and the twins of the two transforms.

Ops cannot take Python objects. They take a `spec`, "basis|rules|grid's box|basis's box|role", and
build their tables at run time, so one compiled graph serves every grid size. In the role "measure"
the table includes the quadrature weights; in the role "evaluate" it does not.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._common.checks import Bounds
from ..._common.constants import cached_constants
from ...bases import Product
from ...bases.basis import FAMILIES, ProductBasis
from ...domains import Domain
from ...domains.axes.rules import check_nodes, nodes_and_weights
from ...domains.domain import box_from_key

MAX_TABLE = 1 << 28


def grid_spec(basis_key: str, grid: Domain, box: str, role: str) -> str:
    return "|".join([basis_key, grid._options, box, role])


@functools.lru_cache(256)
def from_key(key: str) -> ProductBasis:
    if "*" in key:
        return Product(*map(from_key, key.split("*")))
    name, sizes, *options = key.split()
    return FAMILIES[name]([int(size) for size in sizes.split(",")], *options)


class Sampling(NamedTuple):
    basis: ProductBasis
    rules: tuple[str, ...]
    bounds: Bounds
    box: Bounds
    measuring: bool
    is_complex: bool = False

    @property
    def coefficient_shape(self) -> tuple[int, ...]:
        return (*self.basis.shape, 2) if self.is_complex else self.basis.shape

    def spanning_rule(self, axis: int) -> str | None:
        return self.rules[axis] if self.bounds[axis] == self.box[axis] else None

    def nodes(self, axis: int, count: int) -> tuple[Tensor, Tensor]:
        """The nodes in the basis's unit box, and the factor of each one in the table."""
        check_nodes(self.rules[axis], count)
        x, weights = map(torch.from_numpy, nodes_and_weights(self.rules[axis], count))
        (start, end), (low, high) = self.bounds[axis], self.box[axis]
        factors = weights * (end - start) if self.measuring else torch.ones_like(weights)
        side = high - low
        return (start - low) / side + (end - start) / side * x, factors / side**0.5

    def table(self, axis: int, count: int) -> Tensor:
        """(nodes, functions) in double precision."""
        check_table(self.basis.shape[axis], count)
        x, factors = self.nodes(axis, count)
        return (
            self.basis._on_grid(axis, x, self.spanning_rule(axis), self.measuring)
            * factors[:, None]
        )


@functools.lru_cache(256)
def parse(spec: str) -> Sampling:
    key, rules, bounds, box, role = spec.split("|")
    basis, boxes = from_key(key), (box_from_key(bounds), box_from_key(box))
    is_complex = any(family._is_complex for family, _ in basis._families())
    return Sampling(basis, tuple(rules.split(",")), *boxes, role == "measure", is_complex)


def check_table(functions: int, nodes: int) -> None:
    if functions * nodes > MAX_TABLE:
        raise ValueError(
            f"the basis has {functions} functions on an axis of {nodes} nodes, but this path takes "
            "at most 2**28 in their product. Keep fewer modes, or use a trigonometric or wavelet "
            "basis on its own uniform grid."
        )


@cached_constants
def _tables(
    spec: str, nodes: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> list[list[Tensor]]:
    """Each axis's real and any imaginary part. The twins stay real, as exporters need it."""
    tables = [parse(spec).table(axis, count) for axis, count in enumerate(nodes)]
    each = [(t.real, t.imag) if t.is_complex() else (t,) for t in tables]
    return [[part.contiguous().to(dtype).to(device) for part in parts] for parts in each]


def _along_first_axis(x: list[Tensor], table: list[Tensor]) -> list[Tensor]:
    """The product of two complex factors, given by their parts. That axis moves to the end."""
    x = [part.movedim(2, -1) for part in x]
    if len(x) == 1 or len(table) == 1:
        return [a @ b for a in x for b in table]
    return [x[0] @ table[0] - x[1] @ table[1], x[0] @ table[1] + x[1] @ table[0]]


def project_reference(u: Tensor, spec: str) -> Tensor:
    tables = _tables(spec, tuple(map(int, u.shape[2:])), u.dtype, u.device)
    parts = functools.reduce(_along_first_axis, tables, [u])
    return torch.stack(parts, -1) if len(parts) == 2 else parts[0]


def expand_reference(coefficients: Tensor, spec: str, nodes: list[int]) -> Tensor:
    """The real part of the conjugate's product with the transposed tables."""
    parts = [coefficients]
    if parse(spec).is_complex:
        parts = [coefficients[..., 0], -coefficients[..., 1]]
    *leading, last = _tables(spec, tuple(map(int, nodes)), coefficients.dtype, coefficients.device)
    for table in leading:
        parts = _along_first_axis(parts, [part.T for part in table])
    terms = [x.movedim(2, -1) @ part.T for x, part in zip(parts, last, strict=False)]
    return terms[0] - terms[1] if len(terms) == 2 else terms[0]

"""A product basis on a grid, named by text, and the twins of the two transforms.

Ops cannot take Python objects. They take a `spec`, "basis|rule|grid's box|basis's box|role", and
build their tables at run time, so one compiled graph serves every grid size. In the role "measure"
the table includes the quadrature weights; in the role "evaluate" it does not.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...bases import Cosine, Fourier, Legendre, Sine, Wavelet
from ...bases.basis import ProductBasis
from ...bases.trigonometric import Spectrum
from ...domains import Grid
from ...domains.checks import Bounds
from ...domains.constants import cached_constants
from ...domains.domain import box_from_key
from ...domains.rules import check_nodes, nodes_and_weights

MAX_TABLE = 1 << 28

_FAMILIES = {kind._name: kind for kind in (Fourier, Cosine, Sine, Legendre, Wavelet, Spectrum)}


def grid_spec(basis_key: str, grid: Grid, box: str, role: str) -> str:
    return "|".join([basis_key, grid.rule, grid._box, box, role])


@functools.lru_cache(256)
def from_key(key: str) -> ProductBasis:
    name, sizes, *options = key.split()
    return _FAMILIES[name]([int(size) for size in sizes.split(",")], *options)


class Sampling(NamedTuple):
    basis: ProductBasis
    rule: str
    bounds: Bounds
    box: Bounds
    measuring: bool

    @property
    def is_complex(self) -> bool:
        return isinstance(self.basis, Spectrum)

    @property
    def coefficient_shape(self) -> tuple[int, ...]:
        return (*self.basis.shape, 2) if self.is_complex else self.basis.shape

    def spanning_rule(self, axis: int) -> str | None:
        return self.rule if self.bounds[axis] == self.box[axis] else None

    def nodes(self, axis: int, count: int) -> tuple[Tensor, Tensor]:
        """The nodes in the basis's unit box, and the factor of each one in the table."""
        check_nodes(self.rule, count)
        x, weights = map(torch.from_numpy, nodes_and_weights(self.rule, count))
        (start, end), (low, high) = self.bounds[axis], self.box[axis]
        factors = weights * (end - start) if self.measuring else torch.ones_like(weights)
        return (start - low) / (high - low) + (end - start) / (high - low) * x, factors / (
            high - low
        ) ** 0.5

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
    key, rule, bounds, box, role = spec.split("|")
    return Sampling(from_key(key), rule, box_from_key(bounds), box_from_key(box), role == "measure")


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
) -> list[Tensor]:
    sampling = parse(spec)
    dtype = dtype.to_complex() if sampling.is_complex else dtype
    return [sampling.table(axis, count).to(dtype).to(device) for axis, count in enumerate(nodes)]


def project_reference(u: Tensor, spec: str) -> Tensor:
    for table in _tables(spec, tuple(u.shape[2:]), u.dtype, u.device):
        u = u.movedim(2, -1).to(table.dtype) @ table
    return torch.view_as_real(u) if u.is_complex() else u


def expand_reference(coefficients: Tensor, spec: str, nodes: list[int]) -> Tensor:
    out = torch.complex(*coefficients.unbind(-1)) if parse(spec).is_complex else coefficients
    for table in _tables(spec, tuple(nodes), coefficients.dtype, coefficients.device):
        out = out.movedim(2, -1) @ table.T.conj_physical()
    return out.real

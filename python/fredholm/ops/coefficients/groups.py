"""The couplings with one matrix over the channels for each group of functions.

The diagonal coupling has a group for each function. A convolution has one for each frequency, or
on the sphere for each degree, so that it commutes with shifts or with rotations. The matrices act
on a *spectrum*: the coefficients themselves, or for frequencies the complex half of them.
"""

import math

import torch
from torch import Tensor

from ..._common.constants import cached_constants
from ...bases import Basis
from ...bases.basis import ProductBasis
from ...bases.trigonometric import spectrum_key
from ...domains import Domain
from ...domains.grid import unit_grid
from ..dispatch.precision import without_autocast
from ..spectral.mix import mix
from ..spectral.sampling import grid_spec
from ..spectral.transform import expand, project
from .analysis import from_coefficients, to_coefficients


class Groups:
    """A group for each function.

    Attributes:
        shape: the groups' own.
        parts: (2,) for complex numbers, or else ().
        key: by which the ops on a grid know the spectrum, or "" if they do not.
    """

    parts: tuple[int, ...] = ()

    def __init__(self, basis: Basis) -> None:
        self.basis, self.shape = basis, basis.shape
        self.key = basis._key if basis._form == "axes" else ""

    def grouped(self, coefficients: Tensor) -> Tensor:
        return coefficients

    def ungrouped(self, spectrum: Tensor) -> Tensor:
        return spectrum

    def analysed(self, u: Tensor, domain: Domain, frame: Domain | None = None) -> Tensor:
        """The basis lives on the box of `frame`. That has the same points, unless it is a grid."""
        frame = domain if frame is None else frame
        if self.key and domain._rules:
            return project(u, grid_spec(self.key, domain, frame._box, "measure"))
        return self.grouped(to_coefficients(u, self.basis, frame))

    def of_one(self, frame: Domain, like: Tensor) -> Tensor | None:
        """The spectrum of the function 1, if the basis is known to hold it."""
        families = {part.split()[0] for part in self.basis._key.split("*")} if self.key else {""}
        if not families <= {"fourier", "cosine", "legendre"} or frame.bounds is None:
            return None
        grid = unit_grid(self.basis.shape, self.basis._square_rules)
        root = math.sqrt(math.prod([high - low for low, high in frame.bounds]))
        return self.analysed(like.new_full((1, 1, *grid.shape), root), grid)

    def synthesized(self, spectrum: Tensor, domain: Domain, query: Domain) -> Tensor:
        if self.key and query._rules:
            spec = grid_spec(self.key, query, domain._box, "evaluate")
            return expand(spectrum, spec, query.shape)
        return from_coefficients(self.ungrouped(spectrum), self.basis, domain, query)

    def mixed(self, spectrum: Tensor, weight: Tensor, precision: str = "float32") -> Tensor:
        """`weight` is (in, out, *shape, *parts)."""
        return mix(spectrum, weight, is_complex=bool(self.parts), precision=precision)

    def acting(self, matrices: Tensor) -> Tensor:
        """From (*shape, out, in, *parts) to the real or complex matrices that act on functions."""
        return matrices

    def for_each_entry(self, values: Tensor) -> Tensor:
        """From (*shape, ...) to what belongs to each entry of a spectrum."""
        return values

    def for_each_function(self, values: Tensor) -> Tensor:
        """(*shape, count), flattened, with each group as often as it has functions."""
        return self.for_each_entry(values).flatten()


class Frequencies(Groups):
    """They run from -K to K on the periodic axes, but from 0 on the last of those."""

    parts = (2,)

    def __init__(self, basis: ProductBasis) -> None:
        self.basis, self._periodic = basis, basis._periodic_axes
        shape, keys, real, half, rules = [], [], [], [], []
        for axis, ((family, _), size) in enumerate(
            zip(basis._families(), basis.shape, strict=True)
        ):
            if axis not in self._periodic:
                own, wave = family._key_for([size]) if basis._key else "", f"cosine {size}"
            elif axis == self._periodic[-1]:
                size = size // 2 + 1
                own = wave = spectrum_key([size], [0], "masked")
            else:
                own = wave = spectrum_key([size], [-(size // 2)], "leading")
            shape.append(size)
            keys.append(own)
            half.append(wave)
            real.append(f"{'fourier' if family._is_periodic else 'cosine'} {basis.shape[axis]}")
            rules.append("left" if family._is_periodic else "midpoint")
        self.shape, self.key = tuple(shape), "*".join(keys) if basis._key else ""
        # The grid with one node per function converts exactly between the two forms. On the other
        # axes any orthogonal map does, so cosines stand in.
        self._grid, self._real, self._half = unit_grid(basis.shape, rules), real, half

    def grouped(self, coefficients: Tensor) -> Tensor:
        return self._converted(coefficients, self._real, self._half)

    def ungrouped(self, spectrum: Tensor) -> Tensor:
        return self._converted(spectrum, self._half, self._real)

    def _converted(self, x: Tensor, source: list[str], target: list[str]) -> Tensor:
        grid = self._grid
        values = expand(x, grid_spec("*".join(source), grid, grid._box, "evaluate"), grid.shape)
        return project(values, grid_spec("*".join(target), grid, grid._box, "measure"))

    def acting(self, matrices: Tensor) -> Tensor:
        """Where the last frequency is 0, k and -k are one."""
        *leading, last = self._periodic
        matrices = torch.complex(*matrices.unbind(-1))
        plane, rest = matrices.tensor_split([1], last)
        return torch.cat([(plane + plane.flip(leading).conj()) / 2, rest], last)

    def for_each_function(self, values: Tensor) -> Tensor:
        last = self._periodic[-1]
        return torch.cat([values, values.tensor_split([1], last)[1]], last).flatten()


class Degrees(Groups):
    """Runs of consecutive functions."""

    def __init__(self, basis: Basis) -> None:
        self.basis, self.shape, self.key = basis, (len(basis._multiplicities),), ""

    def mixed(self, spectrum: Tensor, weight: Tensor, precision: str = "float32") -> Tensor:
        """One batched product, on runs that are padded to the longest."""
        (batch, channels, _), runs = spectrum.shape, self.basis._multiplicities
        _, sources, places = _run_tables(runs, spectrum.device)
        padded = spectrum.permute(2, 0, 1).index_select(0, sources)
        with without_autocast(spectrum.device):
            out = padded.view(len(runs), max(runs) * batch, channels) @ weight.permute(2, 0, 1)
        out = out.view(len(sources), batch, weight.shape[1]).index_select(0, places)
        return out.permute(1, 2, 0)

    def for_each_entry(self, values: Tensor) -> Tensor:
        return values.index_select(0, _run_tables(self.basis._multiplicities, values.device)[0])


def _run_tables(runs: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each function's run, the function at each padded place, and each function's place."""
    build = _built_run_tables if torch.compiler.is_compiling() else _cached_run_tables
    return build(runs, device)


def _built_run_tables(runs: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    lengths, longest = torch.tensor(runs, device=device), max(runs)
    ends, functions = lengths.cumsum(0), torch.arange(sum(runs), device=device)
    owners, starts = torch.bucketize(functions, ends, right=True), ends - lengths
    sources = torch.minimum(
        starts[:, None] + torch.arange(longest, device=device), ends[:, None] - 1
    )
    return owners, sources.flatten(), owners * longest + functions - starts[owners]


_cached_run_tables = cached_constants(_built_run_tables)


def has_convolution(basis: Basis) -> bool:
    return bool(basis._periodic_axes or basis._multiplicities)


def groups_of(basis: Basis, coupling: str) -> Groups:
    if coupling != "convolution":
        return Groups(basis)
    return Degrees(basis) if basis._multiplicities else Frequencies(basis)  # type: ignore[arg-type]

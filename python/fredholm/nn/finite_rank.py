"""The finite-rank integral operator: project, mix, expand."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..bases import Basis, Fourier
from ..bases.basis import ProductBasis
from ..domains import Domain, Grid
from ..domains.checks import check_count, widened
from ..domains.domain import check_query
from ..ops.precision import requested_precision
from ..ops.spectral import analysis
from ..ops.spectral.mix import mix
from ..ops.spectral.sampling import grid_spec
from ..ops.spectral.whole import finite_rank
from .inputs import check_input

_COUPLINGS = ("dense", "low_rank", "diagonal", "convolution")
_MAX_PARAMETERS = 1 << 31


class FiniteRank(nn.Module):
    """K u = synthesize(C analyze(u)), a linear integral operator of finite rank.

    With N functions in the basis, `coupling` chooses C:

    - dense: any matrix; `weight` is (in, N, out, N).
    - low_rank: the product of `left`, (in, N, rank), and `right`, (rank, out, N).
    - diagonal: a matrix per function; `weight` is (in, out, *basis.shape). The default.
    - convolution: a complex matrix per frequency, as in an FNO. `Fourier` only, and its default.
      `weight` is (in, out, *frequencies, 2), with -K..K on the leading axes and 0..K on the last.

    It maps (batch, in_channels, *domain.shape) to (batch, out_channels, *query.shape). The query
    defaults to the domain, and uses the domain's box.

    >>> layer = fh.nn.FiniteRank(3, 5, fh.bases.Fourier((8, 8)))
    >>> layer(torch.randn(2, 3, 20, 20), query=fh.Grid((31, 31), rule="left")).shape
    torch.Size([2, 5, 31, 31])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        basis: Basis,
        coupling: str | None = None,
        *,
        rank: int | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        coupling = self.coupling = checked_coupling(basis, coupling, rank)
        self.basis = basis
        size = math.prod(basis.shape)
        shapes: dict[str, tuple[int, ...]]
        if coupling == "dense":
            shapes = {"weight": (in_channels, size, out_channels, size)}
        elif coupling == "low_rank":
            rank = checked_rank(rank, min(in_channels, out_channels) * size)
            shapes = {"left": (in_channels, size, rank), "right": (rank, out_channels, size)}
        elif coupling == "diagonal":
            shapes = {"weight": (in_channels, out_channels, *basis.shape)}
        else:
            assert isinstance(basis, Fourier)
            frequencies = analysis.half_spectrum(basis)[0]
            shapes = {"weight": (in_channels, out_channels, *frequencies, 2)}
        check_parameter_count(coupling, sum(math.prod(shape) for shape in shapes.values()))
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        self.reset_parameters()

    weight: Tensor
    left: Tensor
    right: Tensor
    _key: str  # by which the ops know the basis, or "" if they do not

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "basis":
            checked_coupling(value, self.coupling, rank=None)
            if self.coupling == "convolution":
                self._key = analysis.half_spectrum(value)[1]
            else:
                self._key = value._key if isinstance(value, ProductBasis) else ""
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Normal entries that shrink a coefficient fiftyfold.

        Modes that the data hardly excite keep their first values, as noise in the trained model.
        """
        if self.coupling == "low_rank":
            nn.init.normal_(self.left, std=math.prod(self.left.shape[:2]) ** -0.5)
            nn.init.normal_(self.right, std=0.02 * len(self.right) ** -0.5)
        else:
            terms = {"dense": self.weight.shape[1], "diagonal": 1, "convolution": 2}[self.coupling]
            nn.init.normal_(self.weight, std=0.02 * (terms * self.in_channels) ** -0.5)

    def forward(
        self, u: Tensor, domain: Domain | None = None, query: Domain | None = None
    ) -> Tensor:
        domain = self._checked_domain(u, domain)
        if query is None:
            query = domain
        else:
            check_query(u, domain, query, sharded=True)
        if specs := self._specs(domain, query):
            x, matrices = widened(u), widened(self.weight)
            out = finite_rank(x, matrices, query.shape, *specs, requested_precision(u))[0]
            return out if x is u else out.to(u.dtype)
        mixed = self._mixed(widened(u), domain)
        if isinstance(self.basis, Fourier) and self.coupling == "convolution":
            return analysis.from_spectrum(mixed, self.basis, self._key, domain, query).to(u.dtype)
        return analysis.from_coefficients(mixed, self.basis, domain, query).to(u.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, coupling={self.coupling!r}"

    def _checked_domain(self, u: Tensor, domain: Domain | None) -> Domain:
        check_input(u, self.in_channels, self.left if self.coupling == "low_rank" else self.weight)
        return analysis.checked_domain(u, self.basis, domain)

    def _mixed(self, u: Tensor, domain: Domain) -> Tensor:
        """The output's coefficients, or its half spectrum."""
        precision = requested_precision(u)
        if isinstance(self.basis, Fourier) and self.coupling == "convolution":
            spectrum = analysis.to_spectrum(u, self.basis, self._key, domain)
            return mix(spectrum, widened(self.weight), is_complex=True, precision=precision)
        coefficients = analysis.to_coefficients(u, self.basis, domain)
        if self.coupling == "diagonal":
            return mix(coefficients, widened(self.weight), is_complex=False, precision=precision)
        flat = coefficients.flatten(1)
        if self.coupling == "dense":
            flat = flat @ widened(self.weight).flatten(2).flatten(0, 1)
        else:
            flat = flat @ widened(self.left).flatten(0, 1) @ widened(self.right).flatten(1)
        return flat.to(u.dtype).unflatten(1, (self.out_channels, *self.basis.shape))

    def _specs(self, domain: Domain, query: Domain) -> tuple[str, str] | None:
        """Those of both transforms, if the whole layer is one op."""
        if self.coupling not in ("diagonal", "convolution") or not isinstance(domain, Grid):
            return None
        if not (synthesis := self._expansion(domain, query)):
            return None
        return grid_spec(self._key, domain, domain._box, "measure"), synthesis

    def _expansion(self, domain: Domain, query: Domain) -> str:
        """The spec with which the fused layer can expand `_mixed`, or "" if it cannot."""
        if not self._key or not self.basis._key or not isinstance(query, Grid):
            return ""
        return grid_spec(self._key, query, domain._box, "evaluate")


def checked_coupling(basis: Basis, coupling: str | None, rank: int | None) -> str:
    analysis.check_basis(basis)
    if coupling is None:
        coupling = "convolution" if isinstance(basis, Fourier) else "diagonal"
    if coupling not in _COUPLINGS:
        raise ValueError(
            f"coupling is {coupling!r}, but it must be one of {', '.join(_COUPLINGS)}."
        )
    if rank is not None and coupling != "low_rank":
        raise ValueError(
            f"rank is {rank!r}, but coupling is {coupling!r}. Use coupling='low_rank'."
        )
    if coupling == "convolution" and not isinstance(basis, Fourier):
        raise ValueError(
            f"coupling is 'convolution', which needs a Fourier basis, not {basis}. Use 'diagonal'."
        )
    return coupling


def checked_rank(rank: int | None, size: int) -> int:
    return min(32, size) if rank is None else check_count("rank", rank)


def check_parameter_count(coupling: str, count: int) -> None:
    if count > _MAX_PARAMETERS:
        raise ValueError(
            f"coupling {coupling!r} would have {count} parameters here, and the limit is 2**31. "
            "Use fewer modes or channels, or the low_rank or diagonal coupling."
        )

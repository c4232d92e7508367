"""The finite-rank integral operator: project, mix, expand."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._common.checks import check_count, check_positive, widened
from .._common.module import Module
from ..bases import Basis
from ..domains import Domain
from ..domains.domain import check_domain, check_query
from ..ops.coefficients import analysis
from ..ops.coefficients.groups import groups_of, has_convolution
from ..ops.dispatch.precision import requested_precision
from ..ops.spectral.sampling import grid_spec
from ..ops.spectral.whole import Specs, finite_rank
from .inputs import check_input

_COUPLINGS = ("dense", "low_rank", "diagonal", "convolution")
_MAX_PARAMETERS = 1 << 31


class FiniteRank(Module):
    """K u = synthesize(C analyze(u)), a linear integral operator of finite rank.

    With N functions in the basis, `coupling` chooses C:

    - dense: any matrix; `weight` is (in, N, out, N).
    - low_rank: the product of `left`, (in, N, rank), and `right`, (rank, out, N).
    - diagonal: a matrix per function; `weight` is (in, out, *basis.shape). The default, unless the
      basis has a convolution.
    - convolution: with `Fourier` axes, a complex matrix per frequency, as in an FNO. `weight` is
      (in, out, *frequencies, 2), with 0..K on the last such axis and -K..K on the others. With
      `Harmonics`, a matrix per degree, which commutes with rotations; `weight` is
      (in, out, degree).

    It maps (batch, in_channels, *domain.shape) to (batch, out_channels, *query.shape). The query
    defaults to the domain, and uses the domain's box.

    `padding` is for data that is not periodic. It lengthens the period of each `Fourier` axis by
    that share of the box, so that little wraps around from one wall to the other. Unlike a diagonal
    coupling of cosines, a convolution can shift a function.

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
        padding: float = 0.0,
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        coupling = self.coupling = checked_coupling(basis, coupling, rank)
        self.basis, self.padding = basis, _checked_padding(padding, basis)
        size = math.prod(basis.shape)
        shapes: dict[str, tuple[int, ...]]
        if coupling == "dense":
            shapes = {"weight": (in_channels, size, out_channels, size)}
        elif coupling == "low_rank":
            rank = checked_rank(rank, min(in_channels, out_channels) * size)
            shapes = {"left": (in_channels, size, rank), "right": (rank, out_channels, size)}
        else:
            groups = groups_of(basis, coupling)
            shapes = {"weight": (in_channels, out_channels, *groups.shape, *groups.parts)}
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
            self._key = groups_of(value, self.coupling).key
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Normal entries that shrink a coefficient fiftyfold.

        Modes that the data hardly excite keep their first values, as noise in the trained model.
        """
        if self.coupling == "low_rank":
            nn.init.normal_(self.left, std=math.prod(self.left.shape[:2]) ** -0.5)
            nn.init.normal_(self.right, std=0.02 * len(self.right) ** -0.5)
        else:
            parts = math.prod(groups_of(self.basis, self.coupling).parts)
            terms = self.weight.shape[1] if self.coupling == "dense" else parts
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
            out = finite_rank(x, matrices, query.shape, Specs(*specs, requested_precision(u)))[0]
            return out if x is u else out.to(u.dtype)
        mixed = self._mixed(widened(u), domain)
        return (
            groups_of(self.basis, self.coupling)
            .synthesized(mixed, self._frame(domain), query)
            .to(u.dtype)
        )

    def extra_repr(self) -> str:
        padding = f", padding={self.padding}" if self.padding else ""
        return f"{self.in_channels}, {self.out_channels}, coupling={self.coupling!r}{padding}"

    def _meaning(self) -> dict[str, Any]:
        return {"coupling": self.coupling, "padding": self.padding}

    def _checked_domain(self, u: Tensor, domain: Domain | None) -> Domain:
        check_input(u, self.in_channels, self.left if self.coupling == "low_rank" else self.weight)
        return analysis.checked_domain(u, self.basis, domain)

    def _frame(self, domain: Domain) -> Domain:
        """One whose box is that of the basis."""
        if not self.padding:
            return domain
        check_domain("domain", domain)
        assert domain.bounds is not None
        periodic = self.basis._periodic_axes
        bounds = [
            (low, high + self.padding * (high - low) * (axis in periodic))
            for axis, (low, high) in enumerate(domain.bounds)
        ]
        return domain._in_box(tuple(bounds))

    def _mixed(self, u: Tensor, domain: Domain) -> Tensor:
        """The output's spectrum."""
        groups = groups_of(self.basis, self.coupling)
        spectrum = groups.analysed(u, domain, self._frame(domain))
        if self.coupling in ("diagonal", "convolution"):
            return groups.mixed(spectrum, widened(self.weight), requested_precision(u))
        flat = spectrum.flatten(1)
        if self.coupling == "dense":
            flat = flat @ widened(self.weight).flatten(2).flatten(0, 1)
        else:
            flat = flat @ widened(self.left).flatten(0, 1) @ widened(self.right).flatten(1)
        return flat.to(u.dtype).unflatten(1, (self.out_channels, *self.basis.shape))

    def _specs(self, domain: Domain, query: Domain) -> tuple[str, str] | None:
        """Those of both transforms, if the whole layer is one op."""
        if self.coupling not in ("diagonal", "convolution") or not domain._rules:
            return None
        if not (synthesis := self._expansion(domain, query)):
            return None
        return grid_spec(self._key, domain, self._frame(domain)._box, "measure"), synthesis

    def _expansion(self, domain: Domain, query: Domain) -> str:
        """The spec with which the fused layer can expand `_mixed`, or "" if it cannot."""
        if not self._key or not self.basis._key or not query._rules:
            return ""
        return grid_spec(self._key, query, self._frame(domain)._box, "evaluate")


def checked_coupling(basis: Basis, coupling: str | None, rank: int | None) -> str:
    analysis.check_basis(basis)
    if coupling is None:
        coupling = "convolution" if has_convolution(basis) else "diagonal"
    if coupling not in _COUPLINGS:
        raise ValueError(
            f"coupling is {coupling!r}, but it must be one of {', '.join(_COUPLINGS)}."
        )
    if rank is not None and coupling != "low_rank":
        raise ValueError(
            f"rank is {rank!r}, but coupling is {coupling!r}. Use coupling='low_rank'."
        )
    if coupling == "convolution" and not has_convolution(basis):
        raise ValueError(
            f"coupling is 'convolution', which needs a Fourier basis on some axis, or Harmonics, "
            f"not {basis}. Use 'diagonal'."
        )
    return coupling


def _checked_padding(padding: float, basis: Basis) -> float:
    if padding == 0:
        return 0.0
    if not (basis._periodic_axes and basis._key):
        raise ValueError(f"padding is {padding!r}, but it needs fh.bases.Fourier on some axis.")
    return check_positive("padding", padding)


def checked_rank(rank: int | None, size: int) -> int:
    return min(32, size) if rank is None else check_count("rank", rank)


def check_parameter_count(coupling: str, count: int) -> None:
    if count > _MAX_PARAMETERS:
        raise ValueError(
            f"coupling {coupling!r} would have {count} parameters here, and the limit is 2**31. "
            "Use fewer modes or channels, or the low_rank or diagonal coupling."
        )

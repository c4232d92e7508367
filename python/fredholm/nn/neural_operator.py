"""Lifting, finite-rank layers and projection."""

from typing import Any

from torch import Tensor, nn

from .._common.checks import check_count
from ..bases import Basis, Harmonics
from ..domains import Domain
from ..ops.spectral.analysis import check_basis, checked_domain
from .finite_rank import FiniteRank
from .inputs import check_input
from .lifting import LiftedModel, PointwiseNetwork
from .operator_layer import OperatorLayer


class NeuralOperator(LiftedModel):
    """A neural operator of finite-rank layers; with a `Fourier` basis, an FNO.

    The coordinates are appended to u. A two-layer pointwise network of twice the hidden width lifts
    it, `n_layers` of `OperatorLayer` follow, and a like network projects. Activations are GELU; the
    last `OperatorLayer` has none, and is the one that moves to the `query`.

    Args:
        coupling, rank: as in `FiniteRank`.
        dimension: the number of coordinates, needed only for a `Custom` basis without samples.
        scale_coordinates: whether the lifting sees the coordinates mapped from the domain's bounds
            to the unit box, so that their unit and origin do not matter. By default it does
            where the domain has bounds, except with `Harmonics`. Training fixes that choice, and a
            `state_dict` restores it.

    >>> model = fh.nn.NeuralOperator(1, 2, 16, fh.bases.Fourier((12, 12)))
    >>> model(torch.randn(4, 1, 32, 32)).shape
    torch.Size([4, 2, 32, 32])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int,
        basis: Basis,
        n_layers: int = 4,
        *,
        coupling: str | None = None,
        rank: int | None = None,
        dimension: int | None = None,
        scale_coordinates: bool | None = None,
    ) -> None:
        super().__init__(in_channels, _dimension(basis, dimension), scale_coordinates)
        self.out_channels = check_count("out_channels", out_channels)
        width = check_count("hidden_channels", hidden_channels)
        depth = check_count("n_layers", n_layers)
        self._reads_directions = isinstance(basis, Harmonics)
        self._first_basis = (basis,)  # in a tuple, since the layers own it
        self.lifting = PointwiseNetwork(in_channels + self.dimension, 2 * width, width)
        for linear in (self.lifting.first, self.lifting.second):
            nn.init.kaiming_uniform_(linear.weight)
        self.layers = nn.ModuleList(
            OperatorLayer(
                FiniteRank(width, width, basis, coupling, rank=rank),
                activation="gelu" if index < depth - 1 else "identity",
            )
            for index in range(depth)
        )
        for layer in self.layers:
            vars(layer)["_is_inside"] = True
        self.projection = PointwiseNetwork(width, 2 * width, out_channels)

    @property
    def basis(self) -> Basis:
        try:
            return next(iter(self.layers)).integral.basis  # type: ignore[union-attr,return-value]
        except AttributeError:  # the user has wrapped or replaced that layer
            return self._first_basis[0]

    def _meaning(self) -> dict[str, Any]:
        return super()._meaning() | {"n_layers": len(self.layers)}

    def forward(
        self, u: Tensor, domain: Domain | None = None, query: Domain | None = None
    ) -> Tensor:
        check_input(u, self.in_channels, u)
        domain = checked_domain(u, self.basis, domain)
        v = self._lifted(u, domain)
        *earlier, last = self.layers
        for layer in earlier:
            v = layer(v, domain, None)
        out = self.projection(last(v, domain, query))
        return (domain if query is None else query)._masked(out).to(u.dtype)


def _dimension(basis: Basis, given: int | None) -> int:
    check_basis(basis)
    known = basis._dimension
    if known is None and given is None:
        raise ValueError(
            "dimension is None, and this Custom basis does not tell it. Pass the number of "
            "coordinates."
        )
    if known is not None and given not in (None, known):
        raise ValueError(f"dimension is {given!r}, but the basis has {known}. Leave it out.")
    return check_count("dimension", known if given is None else given)

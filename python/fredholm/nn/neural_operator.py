"""Lifting, finite-rank layers and projection."""

import functools
from typing import Any

from torch import Tensor, nn

from .._common.checks import check_count, check_flag
from .._common.user_code import is_exactly
from ..bases import Basis, Harmonics
from ..domains import Domain
from ..ops.coefficients.analysis import check_basis, checked_domain
from ..ops.dispatch.precision import requested_precision
from .finite_rank import FiniteRank
from .lifting import LiftedModel, PointwiseNetwork
from .operator_block import OperatorBlock
from .operator_layer import OperatorLayer

_WIDEST_NARROW = 128  # hidden channels, beyond which the products outweigh the traffic


class NeuralOperator(LiftedModel):
    """A neural operator of finite-rank layers; with a `Fourier` basis, an FNO.

    The coordinates are appended to u. A two-layer pointwise network of twice the hidden width lifts
    it, `n_layers` of `OperatorLayer` follow, and a like network projects. Activations are GELU; the
    last `OperatorLayer` has none, and is the one that moves to the `query`.

    Args:
        in_channels: may be 0, where the mesh is the only input. u may then be None.
        coupling, rank, padding: as in `FiniteRank`.
        condition_features: how many numbers a call passes as `condition`, (batch, features), such
            as parameters or a time step. Give them a size of about 1. A small network turns them
            into a scale and a shift in each layer.
        coordinates: False leaves them out. With `Fourier`, the model then commutes with shifts.
        normalize: each layer reads channels that are normalised at each point.
        residual: each layer adds its result to its input.
        channel_mlp: each layer ends with a pointwise network.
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
        padding: float = 0.0,
        condition_features: int = 0,
        coordinates: bool = True,
        normalize: bool = False,
        residual: bool = False,
        channel_mlp: bool = False,
    ) -> None:
        super().__init__(
            in_channels,
            _dimension(basis, dimension),
            scale_coordinates,
            coordinates=coordinates,
            condition_features=condition_features,
        )
        extras: Any = {"normalize": normalize, "residual": residual, "channel_mlp": channel_mlp}
        for name, flag in extras.items():
            check_flag(name, flag)
        self._extras = extras
        kind: Any = (
            functools.partial(OperatorBlock, **extras) if any(extras.values()) else OperatorLayer
        )
        self.out_channels = check_count("out_channels", out_channels)
        width = check_count("hidden_channels", hidden_channels)
        depth = check_count("n_layers", n_layers)
        self._reads_directions = isinstance(basis, Harmonics)
        self._first_basis = (basis,)  # in a tuple, since the layers own it
        self._build_ends(width)
        for linear in (self.lifting.first, self.lifting.second):
            nn.init.kaiming_uniform_(linear.weight)
        self.layers = nn.ModuleList(
            kind(
                FiniteRank(width, width, basis, coupling, rank=rank, padding=padding),
                activation="gelu" if index < depth - 1 or channel_mlp else "identity",
                condition_features=width if condition_features else 0,
            )
            for index in range(depth)
        )
        for layer in self.layers:
            vars(layer)["_is_inside"] = True
        self.projection = PointwiseNetwork(width, 2 * width, out_channels)

    @property
    def basis(self) -> Basis:
        """That of its layers."""
        try:
            return next(iter(self.layers)).integral.basis  # type: ignore[union-attr,return-value]
        except AttributeError:  # the user has wrapped or replaced that layer
            return self._first_basis[0]

    def _meaning(self) -> dict[str, Any]:
        return super()._meaning() | {"n_layers": len(self.layers)} | self._extras

    def forward(
        self,
        u: Tensor | None,
        domain: Domain | None = None,
        query: Domain | None = None,
        *,
        condition: Tensor | None = None,
    ) -> Tensor:
        u = self._given(u, domain, condition)
        domain = checked_domain(u, self.basis, domain)
        is_plain = query is None and condition is None and requested_precision(u) == "bfloat16"
        options = {"narrows": True} if is_plain and self._is_bound_by_memory(domain) else {}
        v, named = self._lifted(u, domain, **options), self._embedded(condition, u)
        *earlier, last = self.layers
        for layer in earlier:
            v = layer(v, domain, None, **named)
        out = self.projection(last(v, domain, query, **named))
        return (domain if query is None else query)._masked(out).to(u.dtype)

    def _is_bound_by_memory(self, domain: Domain) -> bool:
        """Whether all its steps are passes that read and write bfloat16 as it is."""
        ends = (self.lifting, self.projection)
        if not all([is_exactly(end, PointwiseNetwork) and end._plain_parameters() for end in ends]):
            return False
        return self.lifting.second.out_features <= _WIDEST_NARROW and all(
            [is_exactly(layer, OperatorLayer) and layer._specs(domain) for layer in self.layers]
        )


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

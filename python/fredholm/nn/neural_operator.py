"""Lifting, finite-rank layers and projection."""

import torch
from torch import Tensor, nn

from .._user_code import is_exactly
from ..bases import Basis, Custom
from ..domains import Domain
from ..domains.checks import check_count, check_flag, check_parameter, widened, working_dtype
from ..ops.precision import requested_precision
from ..ops.spectral.analysis import check_basis, checked_domain
from ..ops.spectral.mlp import mlp
from .finite_rank import FiniteRank
from .inputs import check_input, first_parameter
from .operator_layer import OperatorLayer


class PointwiseNetwork(nn.Module):
    """Linear, GELU, linear over the channels of (batch, channels, *shape)."""

    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = nn.Linear(in_channels, hidden_channels)
        self.second = nn.Linear(hidden_channels, out_channels)

    def forward(self, u: Tensor) -> Tensor:
        first, second = self.first, self.second
        if is_exactly(first, nn.Linear) and is_exactly(second, nn.Linear):
            tensors = (first.weight, first.bias, second.weight, second.bias)
            if tensors[1] is not None and tensors[3] is not None:
                check_parameter(u, tensors[0], "the layer")
                return mlp(u, *[widened(t) for t in tensors], "gelu", 0.0, requested_precision(u))
        return self._as_written(u)

    def _as_written(self, u: Tensor) -> Tensor:
        like = first_parameter(self, otherwise=u)
        check_parameter(u, like, "the layer")
        hidden = nn.functional.gelu(self.first(u.movedim(1, -1).to(like.dtype, copy=True)))
        return self.second(hidden).movedim(-1, 1).to(u.dtype).contiguous()


class NeuralOperator(nn.Module):
    """A neural operator of finite-rank layers; with a `Fourier` basis, an FNO.

    The coordinates are appended to u. A two-layer pointwise network of twice the hidden width lifts
    it, `n_layers` of `OperatorLayer` follow, and a like network projects. Activations are GELU; the
    last `OperatorLayer` has none, and is the one that moves to the `query`.

    Args:
        coupling, rank: as in `FiniteRank`.
        dimension: the number of coordinates, needed only for a `Custom` basis without samples.
        scale_coordinates: whether the lifting sees the coordinates mapped from the domain's bounds
            to the unit box, so that their unit and origin do not matter. A `state_dict` does not
            record it.

    >>> model = fh.nn.NeuralOperator(1, 2, 16, fh.bases.Fourier((12, 12)))
    >>> model(torch.randn(4, 1, 32, 32)).shape
    torch.Size([4, 2, 32, 32])
    """

    scale_coordinates = False  # for models that were pickled without it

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
        scale_coordinates: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        width = check_count("hidden_channels", hidden_channels)
        depth = check_count("n_layers", n_layers)
        self.dimension = _dimension(basis, dimension)
        check_flag("scale_coordinates", scale_coordinates)
        self.scale_coordinates = scale_coordinates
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
        self.projection = PointwiseNetwork(width, 2 * width, out_channels)

    @property
    def basis(self) -> Basis:
        try:
            return next(iter(self.layers)).integral.basis  # type: ignore[union-attr,return-value]
        except AttributeError:  # the user has wrapped or replaced that layer
            return self._first_basis[0]

    def forward(
        self, u: Tensor, domain: Domain | None = None, query: Domain | None = None
    ) -> Tensor:
        check_input(u, self.in_channels, u)
        domain = checked_domain(u, self.basis, domain)
        if domain._dimension != self.dimension:
            raise ValueError(
                f"domain has {domain._dimension} dimensions but the model was built for "
                f"{self.dimension}. Build it with dimension={domain._dimension}."
            )
        points = _in_unit_box(domain, u) if self.scale_coordinates else domain._coordinates(u)
        coordinates = points.mT.unflatten(2, domain.shape)
        v = torch.cat([widened(u), coordinates.expand(u.shape[0], *coordinates.shape[1:])], 1)
        v = self.lifting(domain._masked(v))
        *earlier, last = self.layers
        for layer in earlier:
            v = layer(v, domain, None)
        return self.projection(last(v, domain, query)).to(u.dtype)


def _in_unit_box(domain: Domain, like: Tensor) -> Tensor:
    """(1 or batch, n, d). They are rounded only after the shift, so a far box keeps its digits."""
    if domain.bounds is None:
        raise ValueError(
            "domain has bounds=None, but scale_coordinates=True needs a box. Use "
            "fh.Points(points, weights, bounds=(low, high))."
        )
    points = domain._coordinates(like if like.is_mps else like.new_empty(0, dtype=torch.float64))
    axes = zip(points.unbind(2), domain.bounds, strict=True)
    scaled = torch.stack([(x - low) / (high - low) for x, (low, high) in axes], 2)
    return scaled.to(working_dtype(like.dtype))


def _dimension(basis: Basis, given: int | None) -> int:
    check_basis(basis)
    known: int | None = len(basis.shape)
    if isinstance(basis, Custom):
        stored = None if basis.samples is None else basis.samples.domain
        known = None if stored is None else stored._dimension
    if known is None and given is None:
        raise ValueError(
            "dimension is None, and this Custom basis does not tell it. Pass the number of "
            "coordinates."
        )
    if known is not None and given not in (None, known):
        raise ValueError(f"dimension is {given!r}, but the basis has {known}. Leave it out.")
    return check_count("dimension", known if given is None else given)

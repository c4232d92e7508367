"""The bijective finite-rank layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import check_count, working_dtype
from ..._common.user_code import current
from ...bases import Basis
from ...domains import Domain
from ...domains.domain import check_domain, check_one_mesh
from ...ops.coefficients.modes import Modes
from ...ops.dispatch.precision import full_precision
from ...ops.pointwise.linear import linear
from ...ops.spectral.layer import layer
from ...ops.spectral.sampling import grid_spec
from ..certificates.certificate import Certificate, proved
from ..certificates.spaces import MOST_UNKNOWNS, Map, Nodes
from .activations import Activation
from .base import Invertible, Pushed
from .bounded import spread_for
from .mixing import Mixing
from .pointwise import Pointwise, pointwise_product


class BijectiveFiniteRank(Invertible):
    """activation(W u + K u + b), with a closed-form inverse and log-determinant.

    K is W Ψ (B - I) Ψᵀ, where Ψ is the basis made orthonormal on the domain. So the linear part
    applies B to the kept modes and then W everywhere. Both are a rotation times a bounded stretch.

    Args:
        coupling, rank: of B, as in `FiniteRank`. With low_rank, B acts on one trained subspace.
        activation: leaky_relu, smooth_leaky_relu or identity.
        max_condition: bounds the certificate's upper / lower. What the activation leaves of it is
            shared equally by W and B. So a layer scales u by at most its root, up or down.
        weight: True, False for W = I, or a module from coordinates (..., d) to the free parameters
            of W(x), (..., channels * channels), which give the identity at 0.
        bias: True, False, or a module from (..., d) to (..., channels).

    >>> layer, u = fh.nn.BijectiveFiniteRank(3, fh.bases.Fourier(8)), torch.randn(2, 3, 30)
    >>> torch.allclose(layer.inverse(layer(u)), u, atol=1e-5)
    True
    """

    _takes_shards = True

    def __init__(
        self,
        channels: int,
        basis: Basis,
        coupling: str | None = None,
        *,
        rank: int | None = None,
        activation: str = "leaky_relu",
        negative_slope: float = 0.5,
        max_condition: float = 100.0,
        weight: bool | nn.Module = True,
        bias: bool | nn.Module = True,
    ) -> None:
        super().__init__()
        channels = self.in_channels = self.out_channels = check_count("channels", channels)
        sigma = Activation.checked(activation, negative_slope)
        spread = spread_for(max_condition, sigma.condition, 1 if weight is False else 2)
        self._max_condition = float(max_condition)
        self.mixing = Mixing(channels, basis, coupling, rank, spread)
        self.pointwise = Pointwise(channels, spread, sigma, weight, bias)

    @property
    def basis(self) -> Basis:
        """That of K."""
        return self.mixing.basis

    @torch.no_grad()
    def singular_values(self, domain: Domain) -> Tensor:
        """Those of W + K in weighted L2: one per channel and point, descending, in float64.

        If W varies with x, they need the dense matrix, of at most 4,096 rows.
        """
        check_domain("domain", domain)
        check_one_mesh("the singular values", domain)
        weight = current(self.mixing, "weight")
        like = weight.new_empty(0, dtype=working_dtype(weight.dtype))
        with full_precision(like.device):
            return self._singular_values(domain, like)

    @property
    def _condition(self) -> float:
        return self._max_condition

    def _meaning(self) -> dict[str, Any]:
        return {"max_condition": self._max_condition}

    def _singular_values(self, domain: Domain, like: Tensor) -> Tensor:
        modes, nodes = Modes(self.basis, domain, like), Nodes(domain, self.mixing.channels, like)
        matrix = self.pointwise.matrix(domain, like)
        if self._is_closed_form:
            rest = torch.linalg.svdvals(matrix.double()).repeat(
                nodes.count - math.prod(self.basis.shape)
            )
            return torch.cat([self.mixing.singular_values(matrix.double()), rest]).sort(
                descending=True
            )[0]
        if nodes.size > MOST_UNKNOWNS:
            raise ValueError(
                f"domain gives {nodes.size} unknowns, but this layer's singular values need a "
                f"dense matrix, of at most {MOST_UNKNOWNS}. Use certify for bounds on them."
            )

        def linear_part(u: Tensor) -> Tensor:
            return pointwise_product(
                matrix, u + modes.function(self.mixing.change(modes.coordinates(u)))
            )

        return torch.linalg.svdvals(nodes.matrix(linear_part, nodes.coordinates).double())

    @property
    def _is_closed_form(self) -> bool:
        is_small = self.mixing.coupling != "low_rank" or self.mixing.size <= MOST_UNKNOWNS
        return is_small and not isinstance(self.pointwise.weight, nn.Module)

    def _fused(self, modes: Modes, *, inverse: bool) -> tuple[Map, Map, str] | None:
        """For the fused layer, if it applies: the analysis, the term from that, and its spec."""
        basis, grid, mixing = self.basis, modes.domain, self.mixing
        if not (basis._form == "axes" and grid._rules and self.pointwise.is_uniform):
            return None
        if mixing.coupling == "convolution" and modes.is_plain:
            groups = mixing.groups
            return (
                lambda u: groups.analysed(u, grid),
                lambda spectrum: mixing.change_of_spectrum(spectrum, inverse),
                grid_spec(groups.key, grid, grid._box, "evaluate"),
            )
        return (
            modes.coordinates,
            lambda a: modes.coefficients(mixing.change(a, inverse)),
            grid_spec(basis._key, grid, grid._box, "evaluate"),
        )

    def _push(self, u: Tensor, domain: Domain, with_log: bool) -> Pushed:
        modes = Modes(self.basis, domain, u)
        if (fused := self._fused(modes, inverse=False)) is None:
            term, spec = modes.function(self.mixing.change(modes.coordinates(u))), ""
        else:
            analysed, changed, spec = fused
            term = changed(analysed(u))
        v, log = self.pointwise.push(u, domain, with_log, term, spec)
        return v, None if log is None else log + self.mixing.log_det()

    def _pull(self, v: Tensor, domain: Domain) -> Tensor:
        modes = Modes(self.basis, domain, v)
        if (fused := self._fused(modes, inverse=True)) is None:
            x = self.pointwise.pull(v, domain)
            return x + modes.function(self.mixing.change(modes.coordinates(x), inverse=True))
        # W⁻¹ and b act on the few coordinates first, so that one fused pass does all the rest.
        analysed, changed, spec = fused
        z = self.pointwise.activation.inverse(v)
        matrix = self.pointwise.matrix(domain, v, inverse=True)
        offset = -matrix @ self.pointwise.offset(domain, v)
        of_ones = analysed(v.new_ones(1, 1, *domain.shape))
        a = linear(analysed(z), matrix).addcmul(
            of_ones, offset.view(-1, *[1] * (of_ones.dim() - 2))
        )
        return layer(z, matrix, offset, changed(a), spec, "identity", 0.0, "float32")

    def _certify(self, domain: Domain, like: Tensor) -> Certificate:
        Modes(self.basis, domain, like)
        low, high = self.pointwise.matrix_bounds(domain, like)
        if self._is_closed_form:
            values = self.mixing.singular_values(self.pointwise.matrix(domain, like).double())
            least, most = float(values.min()), float(values.max())
            has_rest = (domain._measure(like) != 0).flatten(1).sum(1).max() > math.prod(
                self.basis.shape
            )
            low, high = (min(low, least), max(high, most)) if has_rest else (least, most)
        else:
            least, most = self.mixing.bounds()
            low, high = low * least, high * most
        slopes = self.pointwise.activation.bounds
        return proved(
            "bijective", low * slopes[0], high * slopes[1], "singular values and slopes", like
        )

"""Any operator, made injective by writing its input into its output's highest modes."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import check_positive
from ..._common.constants import cached_constants
from ..._common.module import State
from ..._common.user_code import call_on_copies
from ...bases import Basis
from ...domains import Domain
from ...domains.domain import check_function
from ...ops.coefficients.analysis import check_basis
from ...ops.coefficients.modes import Modes, degrees
from ...ops.modules import widened_module
from ...solvers.fixed_point import fixed_point
from ..certificates.certificate import Certificate, proved
from ..certificates.operators import operator_bound
from ..certificates.spaces import span_name
from ..inputs import channels_of, takes_domain
from .base import Invertible, Pushed


class Injectivized(Invertible):
    """An operator G, changed so that inputs in the span of `basis` can be read off its output.

    U puts the input's coordinates a into the highest modes of `out_basis`. The output differs from
    G(u) by at most delta |u| + |Uᵀ G(u)|, and the inverse magnifies noise by 1 / delta. The
    inverse reads this watermark. It does not solve an inverse problem from measured data.

    Args:
        operator: G, a module called as (u, domain) or (u).
        basis: the inputs lie in its span. Of others, `project=True` gives the part in it.
        out_basis: it needs as many spare modes, over all channels, as a has entries. Choose it so
            large that G leaves those empty.
        method: spare_modes gives (I - U Uᵀ) G(u) + delta U a. projection is Kato's rotation of the
            graph, with sqrt(alpha) = delta. It keeps as much of Uᵀ G(u) as a proved Lipschitz bound
            of G allows, which may double the magnification, and none without a bound. That share is
            a power of two, so it jumps if G is trained further, and a hook or an adapter in G
            voids the bound.
        in_channels, out_channels: needed only if `operator` has no such attributes.

    >>> model = fh.nn.NeuralOperator(1, 1, 8, fh.bases.Cosine(4))
    >>> layer = fh.nn.Injectivized(model, fh.bases.Cosine(4), fh.bases.Cosine(30))
    >>> torch.allclose(layer.inverse(layer(torch.ones(1, 1, 32))), torch.ones(1), atol=1e-3)
    True
    """

    _is_square = False
    _when_to_project = "For noisy data, or inputs outside the span of basis"

    def __init__(
        self,
        operator: nn.Module,
        basis: Basis,
        out_basis: Basis,
        *,
        delta: float = 0.01,
        method: str = "spare_modes",
        in_channels: int | None = None,
        out_channels: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(operator, nn.Module):
            raise TypeError(f"operator is {operator!r}, but it must be a module.")
        check_basis(basis)
        check_basis(out_basis)
        if method not in ("spare_modes", "projection"):
            raise ValueError(f"method is {method!r}, but it must be spare_modes or projection.")
        if check_positive("delta", delta) >= 1:
            raise ValueError(f"delta is {delta}, but it must be below 1.")
        self.in_channels = channels_of(operator, "in_channels", in_channels)
        self.out_channels = channels_of(operator, "out_channels", out_channels)
        self.basis, self.out_basis, self.operator = basis, out_basis, operator
        self.delta, self.method = float(delta), method
        self._shapes = (self.in_channels, *basis.shape), (self.out_channels, *out_basis.shape)
        needed, available = map(math.prod, self._shapes)
        if needed >= available:
            raise ValueError(
                f"out_basis has {available} coordinates over its channels, but the input alone "
                f"takes {needed}. Give it more modes."
            )

    def _meaning(self) -> dict[str, Any]:
        return {"delta": self.delta, "method": self.method}

    def _prepare_for(self, state: State, prefix: str) -> None:
        state.pop(f"{prefix}spare", None)  # format 0.1 stores what the shapes determine
        super()._prepare_for(state, prefix)

    def _spare(self, like: Tensor) -> Tensor:
        return _highest(self._shapes[1], math.prod(self._shapes[0]), like.device)

    def _run(self, u: Tensor, domain: Domain) -> Tensor:
        operator = widened_module(self.operator)
        out = call_on_copies(operator, u, *([domain] if takes_domain(operator) else []))
        check_function(out, domain, "the output of operator")
        if out.shape[:2] != (len(u), self.out_channels):
            raise ValueError(
                f"operator gave shape {tuple(out.shape)}, but out_channels is {self.out_channels}."
            )
        return domain._masked(out).to(u.dtype)

    def _read(self, v: Tensor, outer: Modes) -> Tensor:
        return outer.coordinates(v).flatten(1)[:, self._spare(v)]

    def _factors(self, domain: Domain, like: Tensor) -> tuple[float, float, float]:
        """Those of a and of Uᵀ G(u) in the spare modes, and the Lipschitz bound behind the last."""
        if self.method == "spare_modes":
            return self.delta, 0, 0
        # The bound reads a number from each weight, so tracing it would only break graphs.
        rotate = self._factors_of_rotation
        rotate = torch.compiler.disable(rotate) if torch.compiler.is_compiling() else rotate
        return rotate(domain, like)

    def _factors_of_rotation(self, domain: Domain, like: Tensor) -> tuple[float, float, float]:
        slope = operator_bound(self.operator, domain, like)
        if slope == math.inf:
            return -self.delta, 0, 0
        # A power of two, so that the share is constant for the gradients, and mostly over time.
        allowed = 2.0 ** math.floor(math.log2(self.delta / 2 / max(slope, 1e-30)))
        return -self.delta, min(math.sqrt(1 - self.delta**2), allowed), slope

    def _push(self, u: Tensor, domain: Domain, with_log: bool) -> Pushed:
        inner, outer = Modes(self.basis, domain, u), Modes(self.out_basis, domain, u)
        of_input, kept, _ = self._factors(domain, u)
        out = self._run(u, domain)
        written = of_input * inner.coordinates(u).flatten(1) + (kept - 1) * self._read(out, outer)
        placed = written.new_zeros(len(u), math.prod(self._shapes[1])).index_copy(
            1, self._spare(u), written
        )
        return out + outer.function(placed.unflatten(1, self._shapes[1])), None

    def _pull(self, v: Tensor, domain: Domain) -> Tensor:
        inner, outer = Modes(self.basis, domain, v), Modes(self.out_basis, domain, v)
        of_input, kept, _ = self._factors(domain, v)

        def function(a: Tensor) -> Tensor:
            return inner.function(a.reshape(len(v), *self._shapes[0]))

        def correction(operator: nn.Module, a: Tensor) -> Tensor:
            assert isinstance(operator, Injectivized)
            return self._read(operator._run(function(a), domain), outer)[:, None] * (
                -kept / of_input
            )

        a = self._read(v, outer)[:, None] / of_input
        return function(fixed_point(self, correction, a) if kept else a)

    def _range_tolerance(self, eps: float) -> float:
        return min(0.1, max(eps**0.5, 30 * eps / self.delta))

    def _certify(self, domain: Domain, like: Tensor) -> Certificate:
        Modes(self.basis, domain, like), Modes(self.out_basis, domain, like)
        _, kept, slope = self._factors(domain, like)
        upper = operator_bound(self.operator, domain, like) + self.delta
        scope = span_name(self.basis)
        lower = self.delta - kept * slope
        return proved("injective", lower, upper, "the input in spare modes", like, scope)


@cached_constants
def _highest(shape: tuple[int, ...], count: int, device: torch.device) -> Tensor:
    """The flat indices of the `count` highest modes among (channels, *modes)."""
    return degrees(shape[1:]).repeat(shape[0]).argsort(stable=True)[-count:].to(device)

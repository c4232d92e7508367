"""The balls of a model, and the pairs of a sample and a ball that holds it."""

from typing import Any

import torch
from torch import Tensor

from ..._common.checks import check_parameter, check_real, widened
from ..._common.module import State, saved_settings
from ..._common.saved import decoded
from ..._common.user_code import current
from ...domains import Domain
from ...ops.norms import Holder, Norm, Sobolev, order_and_exponent
from ...ops.partition import distances
from ...ops.partition.metric import check_vectors
from ...ops.partition.unity import Radius, check_outside, checked_radii, working_weights
from ...ops.resampling import moved
from .centers import check_samples
from .functions import Functions
from .resizable import Resizable


class Cover(Resizable):
    """Centres on their domain, with a radius each."""

    first_radii: Tensor
    growth: Tensor  # the logarithm of each radius over its first value
    _restored = ("norm",)

    def __init__(
        self, kind: str, norm: Norm, outside: str, count: int = 0, channels: int = 0
    ) -> None:
        super().__init__()
        order_and_exponent(norm)
        check_outside(outside)
        self.norm, self.outside = norm, outside
        self.centers = Functions(kind, count, channels)
        self._declare("first_radii", count)
        if kind != "fixed":
            self._declare("growth", count, trains=True)

    def fill(self, centers: Tensor, domain: Domain | None, radius: Radius) -> None:
        check_samples("centers", centers, domain)
        radii = checked_radii(radius, widened(centers), len(centers)).detach()
        self.centers.fill(centers, domain)
        if self.centers.kind == "network":  # each ball must still hold the one that was asked for
            assert domain is not None
            with torch.no_grad():
                misfit = self.centers() - widened(centers)
                radii = radii + distances(misfit, misfit[:1] * 0, domain, norm=self.norm)[:, 0]
        self._put("first_radii", radii)
        if self.centers.kind != "fixed":
            self._put("growth", torch.zeros_like(radii))

    def radii(self) -> Tensor:
        radii = widened(self.first_radii)
        if self.centers.kind == "fixed":
            return radii
        return radii * widened(current(self, "growth")).exp()

    def own_input(self, u: Tensor, domain: Domain | None) -> Tensor:
        """u on the centres' domain, after all checks."""
        if len(self.centers) == 0:
            raise ValueError(
                "the model has no centres yet. Build it with from_data, or load a state_dict."
            )
        check_real("u", u)
        stored, own = current(self.centers, "values"), self.centers.own_domain
        check_parameter(u, stored, "the model")
        shape = stored.shape[1:] if own is None else (stored.shape[1], *own.shape)
        if domain is None and (u.dim() == 0 or u.shape[1:] != shape):
            raise ValueError(
                f"u has shape {tuple(u.shape)}, but the model's centres have {tuple(shape)} after "
                "their count. For functions on other points, pass their domain."
            )
        if domain is None:
            return u
        if own is None:
            raise ValueError(f"domain is {domain}, but the model was built on plain vectors.")
        check_vectors("u", u, domain)
        if u.shape[1] != shape[0] or domain._dimension != own._dimension:
            raise ValueError(
                f"u has {u.shape[1]} channels in {domain._dimension} dimensions, but the model's "
                f"centres have {shape[0]} in {own._dimension}."
            )
        return moved(u, domain, own)

    def forward(self, u: Tensor, centers: Tensor | None = None) -> Tensor:
        """The weights of an input on the centres' domain."""
        centers = self.centers() if centers is None else centers
        domain = self.centers.own_domain
        return working_weights(u, centers, domain, self.radii(), self.norm, self.outside)

    def _meaning(self) -> dict[str, Any]:
        """The norm is its order, p, and alpha or else 0; and then any other length than 1."""
        order, p = order_and_exponent(self.norm)
        alpha = self.norm.alpha if isinstance(self.norm, Holder) else 0
        length = [float(self.norm.length)] if isinstance(self.norm, Sobolev) else []
        norm = [int(order), float(p), float(alpha), *[one for one in length if one != 1]]
        return {"center_kind": self.centers.kind, "norm": norm}

    def _prepare_for(self, state: State, prefix: str) -> None:
        norm: Any = saved_settings(state, prefix).get("norm")
        # Format 0.1 holds the three numbers themselves, and 0.2 their text.
        if (older := state.pop(f"{prefix}_extra_state", None)) is not None:
            norm = older.tolist() if len(older) == 3 else decoded("norm", older)
        if norm is not None:
            k, (p, alpha, *length) = round(norm[0]), norm[1:]
            self.norm = Holder(k, alpha) if alpha else Sobolev(k, p, *length) if k else p
        super()._prepare_for(state, prefix)

    def extra_repr(self) -> str:
        return f"norm={self.norm}, outside={self.outside!r}"


def active_pairs(weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The samples, centres and weights of the pairs whose weight is not 0, centre by centre."""
    columns, rows = weights.T.nonzero(as_tuple=True)
    return rows, columns, weights[rows, columns]


def sum_shares(values: Tensor, rows: Tensor, shares: Tensor, batch: int) -> Tensor:
    """Adds up each sample's shares of the pairs' values."""
    terms = widened(values) * shares.view(-1, *[1] * (values.dim() - 1))
    return terms.new_zeros(batch, *terms.shape[1:]).index_add_(0, rows, terms)

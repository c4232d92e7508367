"""A set of functions that a model owns: fixed, trainable, or given by a coordinate network."""

import math

import torch
from torch import Tensor

from ..._common.checks import widened
from ..._common.module import State
from ..._common.user_code import current
from ...domains import Domain
from ...domains.domain import check_query
from ...domains.stored import DomainKeeper, take_domain
from ...ops.resampling import moved
from .resizable import Resizable

KINDS = ("fixed", "trainable", "network")

_WIDTH = 128  # of the network, for each coordinate
# Of its angles and its sines. An optimiser's steps in all of a function's weights add up, and would
# otherwise throw a centre out of its ball.
_GAIN = 1 / 32


def onto(v: Tensor, own: Domain | None, query: Domain | None) -> Tensor:
    """A model's output, from the domain on which it was computed to the query, if there is one."""
    if own is None and query is not None:
        raise ValueError(f"query is {query}, but the model's outputs are plain vectors.")
    return v if own is None else moved(v, own, query or own)


class Functions(Resizable, DomainKeeper):
    """`count` functions of `channels` each, where 0 leaves a size to the data.

    The network has one hidden layer of sines, shared by all the functions. Parameters are in units
    of `scale`, a power of two, so that one learning rate suits data of any size.
    """

    values: Tensor  # on the domain; for a network, (count, channels, width) weights of its sines
    scale: Tensor
    frequencies: Tensor
    phases: Tensor
    box: Tensor

    def __init__(self, kind: str, count: int = 0, channels: int = 0) -> None:
        super().__init__()
        if kind not in KINDS:
            raise ValueError(f"center_kind is {kind!r}, but it must be one of {', '.join(KINDS)}.")
        self.kind = kind
        self._declare("values", count, channels, trains=kind != "fixed")
        self._declare("scale")
        if kind == "network":
            self._declare("frequencies", trains=True)
            self._declare("phases", trains=True)
            self._declare("box")

    def __len__(self) -> int:
        return self.values.shape[0]

    @property
    def own_domain(self) -> Domain | None:
        return self._domain_on(self.values.device)

    def fill(self, values: Tensor, domain: Domain | None) -> None:
        values = values.detach().double()
        values = values if domain is None else domain._masked(values)
        spread = float((values - values.mean(0)).square().mean().sqrt())
        scale = 2.0 ** math.frexp(spread)[1] if self.kind != "fixed" else 1.0
        self._keep_domain(domain)
        self._put("scale", values.new_tensor(scale))
        if self.kind != "network":
            return self._put("values", values / scale)
        if domain is None:
            raise ValueError("center_kind is 'network', which needs points, but domain is None.")
        self._fit(values.flatten(2) / scale, domain)

    def forward(self) -> Tensor:
        """(count, channels, *shape) on their own domain."""
        if self.kind == "fixed":
            return widened(self.values)
        if self.kind == "trainable":
            return widened(self.values) * self.scale
        domain = self.own_domain
        assert domain is not None
        return self._evaluate(widened(self.values), domain)

    def combine(self, coefficients: Tensor, query: Domain | None) -> Tensor:
        """sum_j coefficients[i, j] f_j, on the query or else on their own domain."""
        own = self.own_domain
        sums = torch.tensordot(coefficients, widened(current(self, "values")), 1)
        if own is None or self.kind != "network":
            return onto(sums * self.scale, own, query)
        check_query(sums, own, query or own)
        return self._evaluate(sums, query or own)

    def extra_repr(self) -> str:
        return f"{len(self)}, {self.kind!r}, domain={self.domain}"

    def _prepare_for(self, state: State, prefix: str) -> None:
        domain = take_domain(state, prefix)
        if f"{prefix}values" in state:
            self._keep_domain(domain)
        super()._prepare_for(state, prefix)

    def _sines(self, domain: Domain, dtype: torch.dtype) -> Tensor:
        """(meshes, n, width)"""
        middle, extent = self.box
        x = ((domain._precise_points(self.box.device) - middle) / extent).to(dtype)
        angles = x @ self.frequencies.to(dtype) + self.phases.to(dtype)
        return torch.sin(angles * _GAIN) * _GAIN

    def _evaluate(self, weights: Tensor, domain: Domain) -> Tensor:
        with torch.autocast(weights.device.type, enabled=False):
            out = weights @ self._sines(domain, weights.dtype).mT * self.scale
        return domain._masked(out.unflatten(2, domain.shape))

    def _fit(self, values: Tensor, domain: Domain) -> None:
        """Least squares for the last layer, at the lowest bandwidth that is nearly the best."""
        weights = domain._measure(values).flatten().detach()
        points = domain._precise_points(values.device)[0, weights > 0].detach()
        low, high = points.aminmax(dim=0)
        self._put("box", torch.stack([(low + high) / 2, torch.where(high > low, high - low, 1)]))
        width, weights = _WIDTH * domain._dimension, weights / weights.sum()
        directions = 2 * torch.rand(domain._dimension, width).to(values) - 1
        phases = 2 * math.pi * torch.rand(width)
        directions[:, 0], phases[0] = 0, math.pi / 2  # the constant
        self._put("phases", phases / _GAIN)
        # The ridge keeps the weights small enough to train. It spares the constant.
        ridge = values.new_full((width,), 1e-6 * _GAIN**2)
        ridge[0] *= 1e-8
        nyquist = math.pi * len(points) ** (1 / domain._dimension)
        fits = []
        for step in range(12):
            self._put("frequencies", directions * nyquist ** ((step + 1) / 12) / _GAIN)
            with torch.no_grad():
                sines = self._sines(domain, values.dtype)[0]
            weighted = sines * weights[:, None]
            last = torch.linalg.solve(
                weighted.T @ sines + ridge.diag(), values @ weighted, left=False
            )
            error = ((last @ sines.T - values).square() @ weights).mean().sqrt()
            fits.append((float(error), self.frequencies.detach(), last))
        enough = max(1.5 * min(fit[0] for fit in fits), 1e-4)
        _, frequencies, last = next(fit for fit in fits if fit[0] <= enough)
        self._put("frequencies", frequencies)
        self._put("values", last)

"""The inverse of a layer that is no contraction, from local inverses at anchors."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import check_count, widened
from ..._common.module import State
from ...bases import Basis
from ...domains import Domain
from ...domains.domain import check_function, check_one_mesh
from ...domains.stored import DomainKeeper, take_domain
from ...ops import epsilon_net
from ...solvers.chord import chord
from ...solvers.fixed_point import fixed_point
from ...solvers.options import checked_tolerance
from ...solvers.progress import Progress
from ...solvers.setting import eager, iterating
from ...solvers.strategy import solve_nonlinear
from ..certificates.certificate import Certificate
from ..certificates.judge import certificate_of
from ..certificates.subject import split_activation
from ..inputs import channels_of
from ..partition.resizable import Resizable
from .activations import Activation
from .base import Invertible, Pushed
from .bounded import log_det
from .charts import Charts
from .square import check_size, jacobians, repeated, run_square


class InverseAtlas(Invertible, Resizable, DomainKeeper):
    """A square layer, inverted by the chord iteration u <- u - A⁻¹ (F(u) - v).

    A is the Jacobian at the anchor whose image is nearest to v, and Anderson's method mixes the
    steps. The anchors are factored on the first call with a domain, and again only if the layer has
    changed and the iteration fails. The residual is always checked. The layer is not made
    injective: see `certify`.

    Args:
        layer: a deterministic module of (u, domain) or (u) that treats each sample by itself.
        channels: needed only if `layer` has no `in_channels`.
        tol: as in `fh.solve`.
        fallback: give Newton's method the samples on which the chord iteration fails. Without it,
            they raise `fh.ConvergenceError`.

    >>> kernel, grid = fh.kernels.Urysohn(lambda x, y, u: u**2), fh.Grid(2, rule="gauss")
    >>> layer = fh.nn.OperatorLayer(fh.nn.KernelIntegral(kernel, 1), activation="identity")
    >>> _ = torch.nn.init.ones_(layer.weight)
    >>> u = torch.rand(50, 1, 2)
    >>> atlas = fh.nn.InverseAtlas.from_data(layer, u, grid, 4)
    >>> torch.allclose(atlas.inverse(atlas(u, grid), grid), u, atol=1e-4)
    True
    """

    anchors: Tensor

    def __init__(
        self,
        layer: nn.Module,
        channels: int | None = None,
        *,
        tol: float | None = None,
        fallback: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(layer, nn.Module):
            raise TypeError(f"layer is {layer!r}, but it must be a module.")
        self.in_channels = self.out_channels = channels_of(layer, "in_channels", channels)
        if getattr(layer, "out_channels", None) not in (None, self.in_channels):
            raise ValueError(
                f"layer maps {self.in_channels} channels to {layer.out_channels}, but an atlas "
                "needs as many as it takes."
            )
        self.layer, self.tol, self.fallback = layer, checked_tolerance(tol), fallback
        self._declare("anchors", 0, self.in_channels)
        if (parameter := next(layer.parameters(), None)) is not None:
            self.anchors = self.anchors.to(parameter.device, widened(parameter).dtype)
        self._charts: Charts | None = None

    @classmethod
    def from_data(
        cls, layer: nn.Module, samples: Tensor, domain: Domain, count: int = 16, **options: Any
    ) -> "InverseAtlas":
        """Its anchors are up to `count` of these inputs, whose images cover the others'."""
        check_function(samples, domain, "samples")
        check_one_mesh("samples", domain)
        atlas = cls(layer, samples.shape[1], **options)
        u = atlas._checked("samples", samples, domain, atlas.in_channels)[0].detach()
        check_size(min(check_count("count", count), len(u)), u)
        with torch.no_grad():
            images = atlas._inner(u, domain) if len(u) else u
        atlas.anchors = u[epsilon_net(images, domain, count=count)]
        atlas._keep_domain(domain)
        return atlas

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_charts": None}

    def _prepare_for(self, state: State, prefix: str) -> None:
        self._keep_domain(take_domain(state, prefix) or self.domain)
        self._charts = None
        super()._prepare_for(state, prefix)

    def _parts(self) -> tuple[nn.Module, Activation]:
        """A leaky ReLU is inverted exactly, which spares the iteration its kinks."""
        parts = split_activation(self.layer)
        if parts is not None and parts[1][0] == "leaky_relu" and parts[1][1] > 0:
            return parts[0], Activation(*parts[1])
        return self.layer, Activation("identity", 1.0)

    def _inner(self, u: Tensor, domain: Domain) -> Tensor:
        return run_square(self._parts()[0], u, domain)

    def _push(self, u: Tensor, domain: Domain, with_log: bool) -> Pushed:
        if not with_log:
            return run_square(self.layer, u, domain), None
        check_one_mesh("an atlas's inputs", domain)
        check_size(len(u), u)
        inner, activation = self._parts()
        z = run_square(inner, u, domain)
        log = domain._masked(activation.log_slopes(z)).flatten(1).sum(1)
        return activation(z), log + log_det(jacobians(inner, u, domain)) if len(u) else log

    @property
    def _condition(self) -> float:
        return 1  # it checks its own result, and a moved v may find another preimage

    @eager
    def _pull(self, v: Tensor, domain: Domain) -> Tensor:
        check_one_mesh("an atlas's inputs", domain)
        inner, activation = self._parts()
        g = activation.inverse(v)
        if g.numel() == 0:
            return g.clone()
        with iterating(v):
            charts = self._charts
            if charts is None or not charts.suit(domain, v):
                charts = self._factor(domain, v)
            start, inverse = charts.near(g.detach())

        def method(progress: Progress) -> None:
            function = repeated(inner, domain, v)
            chord(progress, function, inverse)
            if not progress.solved.all() and not charts.were_made_from(self._state()):
                restart, fresh = self._factor(domain, v).near(g.detach())
                progress.restart(restart)
                chord(progress, function, fresh)
            if not progress.solved.all() and self.fallback:
                progress.move_start()
                solve_nonlinear(progress, damping=1.0, is_near=True, thorough=True)
            progress.advice = _ADVICE[self.fallback]

        def rest(layer: nn.Module, u: Tensor) -> Tensor:
            return u - run_square(layer, u.view(-1, *v.shape[1:]), domain).flatten(2)

        roots = domain._measure(v).flatten(2).sqrt()
        # One sample tells whether the last evaluation, which serves only the gradients, is needed.
        tracks = torch.is_grad_enabled() and (
            g.requires_grad or rest(inner, start[:1].clone()).requires_grad
        )
        with torch.set_grad_enabled(tracks):
            u = fixed_point(
                inner, rest, g.flatten(2), roots=roots, start=start, tol=self.tol, method=method
            )
        return u.view(v.shape)

    def _state(self) -> list[Tensor]:
        return [*self.parameters(), *self.buffers()]

    def _factor(self, domain: Domain, like: Tensor) -> Charts:
        own = self._domain_on(like.device)
        if own is None or self.anchors.numel() == 0:
            raise ValueError(
                "the atlas has no anchors yet. Build it with from_data, or load a state_dict."
            )
        anchors = self.anchors.to(like.device, like.dtype, copy=True)
        self._charts = Charts(self._parts()[0], anchors, own, domain, self._state())
        return self._charts

    def _certify_within(
        self, domain: Domain, like: Tensor, span: Basis | None, radius: float | None
    ) -> Certificate:
        return certificate_of(self.layer, domain, like, self.in_channels, span, radius)


_ADVICE = {
    False: "It is too far from every anchor for the chord iteration. Add anchors, or pass "
    "fallback=True.",
    True: "The layer may take this value nowhere, or be singular on the way. Check it with "
    "certify, add anchors, or raise tol.",
}

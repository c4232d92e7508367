"""A normalising flow on functions, whose likelihood does not depend on the grid."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..._common.checks import check_count, check_parameter, checked_finite, holds, widened
from ..._common.module import Module, State, saved_settings
from ...bases import Basis, Cosine
from ...domains import Domain, Grid
from ...domains.domain import check_domain
from ...domains.grid import unit_grid
from ...ops.coefficients import analysis
from ...ops.coefficients.modes import Modes, degrees
from ...ops.dispatch.precision import full_precision
from ..conditioning import unrounded_condition
from .base import Invertible
from .bounded import log_det
from .chain import Chain
from .coupling import Coupling
from .gaussian import GaussianReference


class Flow(Module):
    """A measure on functions: a Gaussian whose coefficients in `basis` pass through `layers`.

    The layers never see your grid. They get the whitened coefficients as a function on `flow.grid`,
    which has one node per mode. So any bijective layer gives the same likelihood on every domain
    that resolves the basis. Higher modes stay Gaussian, and drop out of the likelihood.

    Args:
        layers: a bijective layer from data to noise, or how many affine couplings of modes to
            build. These start as the identity, and have networks of `hidden_features`.
        covariance: of the Gaussian, full or diagonal.
        decoder: an injective layer, which then follows on your domain. The measure lives on its
            range, and `channels` are those of its input.
        condition_features: how many numbers each call passes as `condition`, (batch, features),
            such as observations or an encoder's summary of them. The Gaussian's mean is linear in
            them, and the couplings read them too. So the flow is a posterior.

    >>> u = torch.randn(200, 1, 32).cumsum(2)
    >>> flow = fh.nn.Flow.from_data(u, None, fh.bases.Cosine(6))
    >>> flow.log_prob(u).shape, flow.sample(5, fh.Grid(100, rule="gauss")).shape
    (torch.Size([200]), torch.Size([5, 1, 100]))
    """

    volume: float | None = None  # of the box on which it was fitted
    _restored = ("volume",)

    def __init__(
        self,
        basis: Basis,
        channels: int = 1,
        layers: Invertible | int = 6,
        *,
        hidden_features: int = 64,
        covariance: str = "full",
        decoder: Invertible | None = None,
        condition_features: int = 0,
    ) -> None:
        super().__init__()
        analysis.check_basis(basis)
        self.basis, self.channels = basis, check_count("channels", channels)
        features = self.condition_features = check_count(
            "condition_features", condition_features, 0
        )
        self.reference = GaussianReference(channels * math.prod(basis.shape), covariance, features)
        self._latent = basis if basis._square_rules else Cosine(basis.shape)
        self.grid: Grid = unit_grid(basis.shape, self._latent._square_rules)
        if not isinstance(layers, nn.Module):
            width = check_count("hidden_features", hidden_features)
            layers = _couplings(
                self._latent, channels, check_count("layers", layers), width, features
            )
        _check_layer("layers", layers, channels)
        if not layers._is_square:
            raise ValueError(
                f"layers is this {type(layers).__name__}, which is injective but not bijective. "
                "Pass such a layer as the decoder."
            )
        _check_resolved(layers, self.grid)
        if decoder is not None:
            _check_layer("decoder", decoder, channels)
        self.layers, self.decoder = layers, decoder

    @classmethod
    def from_data(
        cls,
        samples: Tensor,
        domain: Domain | None,
        basis: Basis,
        layers: Invertible | int = 6,
        *,
        floor: float = 1e-4,
        condition: Tensor | None = None,
        **options: Any,
    ) -> "Flow":
        """Fits the Gaussian, in the precision of the samples and on their device.

        `floor` is the deviation that every coefficient gets on top, as a share of the largest one
        in its channel. With each sample's `condition`, it is fitted by regression. For a linear
        Gaussian problem, that is the posterior already. An encoder that will be trained would
        invalidate that regression, so for one pass only `condition_features`.
        """
        domain = analysis.checked_domain(samples, basis, domain)
        channels = getattr(options.get("decoder"), "in_channels", None) or samples.shape[1]
        if getattr(condition, "grad_fn", None) is not None:
            raise ValueError(
                "condition has a grad_fn, so training may change it and spoil its regression. "
                "Detach fixed observations. For an encoder, pass only condition_features."
            )
        if (condition := unrounded_condition(condition, None, samples)) is not None:
            options.setdefault("condition_features", _finite(condition).shape[1])
            unrounded_condition(condition, options["condition_features"], samples)
        flow = cls(basis, channels, layers, **options).to(samples.device, widened(samples).dtype)
        flow.volume = _volume(basis, domain)
        with torch.no_grad(), full_precision(samples.device):
            a = flow._coefficients("samples", samples, domain, project=True)[0]
            flow.reference.fit(a.unflatten(1, (channels, -1)), floor, condition)
        return flow

    def log_prob(
        self,
        u: Tensor,
        domain: Domain | None = None,
        *,
        relative: bool | None = False,
        project: bool = False,
        condition: Tensor | None = None,
    ) -> Tensor:
        """The log-density of each function, as (batch,). Calling the flow gives the same.

        Args:
            relative: True for the density relative to the Gaussian, so that 0 is no gain over it.
                Otherwise it is that of the coefficients, or with a decoder that on its range, in
                the L2 volume.
            project: take a u outside the decoder's range as the decoder's inverse does.
        """
        return self(u, domain, relative=relative, project=project, condition=condition)

    def forward(
        self,
        u: Tensor,
        domain: Domain | None = None,
        *,
        relative: bool | None = False,
        project: bool = False,
        condition: Tensor | None = None,
    ) -> Tensor:
        if relative and self.decoder is not None:
            raise ValueError(
                "relative is True, but a decoder's range has no mass under the Gaussian. Leave it "
                "out."
            )
        domain = analysis.checked_domain(u, self.basis, domain)
        with full_precision(u.device):
            a, latent = self._coefficients("u", u, domain, project)
            standard, layers = self._conditioned(condition, a)
            z = self.reference.whiten(a, standard)
            noise, log = layers._pushed(self._on_grid(z), self.grid, with_log=True)
            assert log is not None
            energy = self._off_grid(noise).square().sum(1) / 2
            if relative:
                return log - energy + z.square().sum(1) / 2
            log = log - energy - self.reference.log_normaliser()
            return log if self.decoder is None else log - self._log_volume(latent, domain)

    def sample(
        self,
        count: int,
        domain: Domain,
        *,
        generator: torch.Generator | None = None,
        condition: Tensor | None = None,
    ) -> Tensor:
        """(count, channels, *domain.shape), without the modes beyond the basis. Gradients reach
        the parameters. A `condition` has one row, or `count`.
        """
        check_domain("domain", domain)
        mean = widened(self.reference.mean)
        shape = (check_count("count", count, least=0), len(mean))
        noise = torch.randn(shape, generator=generator, dtype=mean.dtype, device=mean.device)
        with full_precision(mean.device):
            standard, layers = self._conditioned(condition, noise)
            z = self._off_grid(layers._pulled(self._on_grid(noise), self.grid))
            a = self.reference.colour(z, standard).unflatten(1, (self.channels, *self.basis.shape))
            u = domain._masked(analysis.synthesize(a * self._stretch(domain), self.basis, domain))
            return u if self.decoder is None else self.decoder(u, domain)

    def _meaning(self) -> dict[str, Any]:
        return {"volume": self.volume}

    def _prepare_for(self, state: State, prefix: str) -> None:
        self.volume = saved_settings(state, prefix).get("volume")

    def _stretch(self, domain: Domain) -> float:
        """From the flow's coefficients to those of the same values on that domain's box."""
        own = _volume(self.basis, domain)
        return 1.0 if own is None or self.volume is None else math.sqrt(own / self.volume)

    def _conditioned(
        self, condition: Tensor | None, like: Tensor
    ) -> tuple[Tensor | None, Invertible]:
        """The standardised condition, and the layers that read it."""
        if (condition := unrounded_condition(condition, self.condition_features, like)) is None:
            return None, self.layers
        standard = self.reference.standardised(_finite(condition)).to(like.dtype)
        return standard, self.layers._given(standard, like, may_ignore=True)

    def _coefficients(
        self, name: str, u: Tensor, domain: Domain, project: bool
    ) -> tuple[Tensor, Tensor]:
        """By least squares, which is exact in the span on any domain; and their function."""
        check_domain("domain", domain, self.decoder is None)
        check_parameter(u, self.reference.mean, "the flow", name)
        channels = getattr(self.decoder, "out_channels", None) or self.channels
        if u.shape[1] != channels:
            raise ValueError(
                f"{name} has shape {tuple(u.shape)}, but this Flow has {channels} channels. "
                "Functions are (batch, channels, *domain.shape)."
            )
        given, u = u.dtype, checked_finite(name, widened(domain._masked(u)))
        modes, decoder = Modes(self.basis, domain, u), self.decoder
        latent = u if decoder is None else decoder._pulled(u, domain)
        coordinates = modes.coordinates(latent)
        if decoder is not None:
            latent = modes.function(coordinates)
            if not project:
                latent = decoder._in_range(name, latent, u, domain, given, decoder._pushed)
        return modes.coefficients(coordinates).flatten(1) / self._stretch(domain), latent

    def _on_grid(self, z: Tensor) -> Tensor:
        z = z.unflatten(1, (self.channels, *self.basis.shape))
        return Modes(self._latent, self.grid, z).function(z)

    def _off_grid(self, u: Tensor) -> Tensor:
        return Modes(self._latent, self.grid, u).coordinates(u).flatten(1)

    def _log_volume(self, latent: Tensor, domain: Domain) -> Tensor:
        """log det(Jᵀ Dw J) / 2, where J is the decoder's derivative in the coefficients."""
        decoder, batch, size = self.decoder, len(latent), len(self.reference.mean)
        assert decoder is not None
        if batch == 0:
            return latent.new_zeros(0)
        rows = torch.arange(batch, device=latent.device).repeat_interleave(size)
        each = domain._of_samples(rows)
        eye = torch.eye(size, dtype=latent.dtype, device=latent.device).repeat(batch, 1)
        directions = eye.unflatten(1, (self.channels, *self.basis.shape)) * self._stretch(domain)
        directions = each._masked(analysis.synthesize(directions, self.basis, each))
        moves = torch.func.jvp(
            lambda u: decoder._pushed(u, each, with_log=False)[0], (latent[rows],), (directions,)
        )[1]
        weighted = moves * each._measure(moves)
        moves, weighted = (t.flatten(1).unflatten(0, (batch, size)) for t in (moves, weighted))
        return log_det(moves @ weighted.mT) / 2


def _volume(basis: Basis, domain: Domain) -> float | None:
    """Of the box on which the basis is normalised, if it is."""
    if basis._form != "axes" or domain.bounds is None:
        return None
    return math.prod([high - low for low, high in domain.bounds])


def _finite(condition: Tensor) -> Tensor:
    if holds(is_finite := condition.isfinite().all(1)) is False:
        raise ValueError(
            f"condition[{int(is_finite.int().argmin())}] contains NaN or infinity. For a missing "
            "reading, pass 0 and a further feature that flags it."
        )
    return condition


def _check_layer(name: str, layer: Any, channels: int) -> None:
    if not isinstance(layer, Invertible):
        raise TypeError(
            f"{name} is a {type(layer).__name__}, which has no inverse. Use an invertible layer of "
            "fh.nn, or a Chain of them."
        )
    if layer.in_channels not in (None, channels):
        raise ValueError(f"{name} takes {layer.in_channels} channels, but channels is {channels}.")


def _check_resolved(layers: Invertible, grid: Grid) -> None:
    for layer in layers.modules():
        basis = getattr(layer, "basis", None)
        if isinstance(layer, Invertible) and basis is not None and basis._form != "values":
            try:
                Modes(basis, grid, torch.empty(0, device="cpu"))
            except ValueError:
                raise ValueError(
                    f"layers has the basis {basis}, which does not suit the flow's own {grid}. "
                    "Give the layers a Cosine basis of at most that shape."
                ) from None


def _couplings(basis: Basis, channels: int, count: int, width: int, features: int) -> Chain:
    """Mostly the low modes set the law of the higher ones, as in a field's cascade."""
    size = channels * math.prod(basis.shape)
    if size == 1:
        raise ValueError("basis has one function, which cannot be coupled. Pass your own layers.")
    places = degrees(basis.shape).repeat(channels).argsort(stable=True).argsort()
    fifth, half = max(1, size // 5), size // 2
    masks = [places < half, places % 2 == 0, places < fifth, places % 2 == 1]
    layers = []
    for index in range(count):
        keep = masks[index % len(masks)]
        kept, last = int(keep.sum()), nn.Linear(width, 2 * int((~keep).sum()))
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        network = nn.Sequential(
            nn.Linear(kept + features, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), last
        )
        layers.append(Coupling(network, keep.view(channels, *basis.shape), basis, max_log_scale=2))
    return Chain(*layers)

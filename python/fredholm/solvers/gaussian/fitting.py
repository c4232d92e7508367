"""A process's parameters by the greatest likelihood.

For many points that is Vecchia's, on a sample of its blocks. Each block's conditional density is
exact, so neither approximation biases the estimates. A small sample finds the region and the
curvature, and a larger one then needs few steps.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._common.tiles import tiles
from ...kernels.trainable import Trainable
from ...ops.graphs import leaves_beside
from ...ops.modules import doubled
from .blocks import Blocks, blocks_of
from .covariance import Covariance, NotDefinite, entries_for
from .dense import deviance
from .factor import on_blocks
from .observations import LEAST_NOISE, Observations, distinct, merged

_MOST_EXACT = 600  # points
_STAGES = ((100, 60), (700, 25))  # the blocks, and the most steps
_ENOUGH = 0.1  # the gain in log p, over the last two steps
_PRIOR = (
    3.0  # the spread of each logarithm around its start. It holds those that the data leave open.
)
_FLOOR = 10 * LEAST_NOISE
_SHARES_OF_EXTENT = (0.3, 0.1, 0.03, 0.01, 0.003)
_NOISES = (0.03, 0.3)


class Fitted(NamedTuple):
    mean: Tensor  # for each channel
    scale: Tensor
    noise: Tensor  # a factor of the given one


class Sample(NamedTuple):
    """Of one mesh. The noises are variances, before their common factor."""

    x: Tensor
    values: Tensor  # (samples, channels, n)
    noises: Tensor


class _Search:
    """All that is fitted, as one vector that is 0 at the start."""

    def __init__(self, logarithmic: Sequence[Tensor], plain: Sequence[Tensor]) -> None:
        self.leaves = [*logarithmic, *plain]
        self._is_log = np.repeat(
            [True, False], [sum(map(torch.numel, t)) for t in (logarithmic, plain)]
        )
        self._start = _flat(self.leaves)
        sizes = [float(t.detach().abs().max()) or 1.0 for t in self.leaves]
        self._units = np.repeat(sizes, [t.numel() for t in self.leaves])

    def __len__(self) -> int:
        return len(self._start)

    @torch.no_grad()
    def move(self, place: NDArray[np.float64]) -> NDArray[np.float64]:
        """Gives each number's slope in its entry."""
        grown = self._start * np.exp(place.clip(-40, 40))
        values = np.where(self._is_log, grown, self._start + self._units * place)
        parts = torch.from_numpy(values).split([t.numel() for t in self.leaves])
        for leaf, own in zip(self.leaves, parts, strict=True):
            leaf.copy_(own.view(leaf.shape))
        return np.where(self._is_log, grown, self._units)


def _flat(tensors: Sequence[Tensor]) -> NDArray[np.float64]:
    return np.concatenate([t.detach().double().cpu().numpy().ravel() for t in tensors])


class _Likelihood:
    def __init__(self, model: Trainable, samples: Sequence[Sample], noise: float | None) -> None:
        self.model, channels, like = model, samples[0].values.shape[1], samples[0].x
        self.mean = like.new_zeros(channels).requires_grad_()
        self.scale = like.new_ones(channels).requires_grad_(channels > 1 and noise is None)
        self.noise = like.new_tensor(noise or 0.1).requires_grad_(noise is None)
        self._data = [_without_copies(sample) for sample in samples]
        self._variance = samples[0].values.square().mean()
        self.some = like[:: -(-len(like) // 64)]
        self.parts: list[tuple[Observations, int, Blocks]] = []

    def covariance(self) -> Covariance:
        return Covariance(doubled(self.model.kernel))

    def choose(self, most: int) -> int:
        """About so many blocks. Gives the count of their values."""
        covariance, total = self.covariance(), sum(len(data.x) for data, _ in self._data)
        self.parts = []
        for data, repeats in self._data[:: -(-10 * len(self._data) // most)]:
            if total <= _MOST_EXACT:
                blocks = Blocks(torch.arange(len(data.x), device=data.x.device)[None], 0)
            else:
                share = max(10, most // len(self._data))
                blocks = blocks_of(covariance.in_own_units(data.x), share)
            self.parts.append((data, repeats, blocks))
        return sum(
            _count_own(blocks, len(data.x)) * len(data.values) for data, _, blocks in self.parts
        )

    def noise_variance(self, covariance: Covariance, noises: Tensor) -> Tensor:
        """A smaller kernel must not lower the floor, or exact data would reward that."""
        size = covariance.variances(self.some).mean().maximum(self._variance)
        return self.noise.square() * noises + _FLOOR * size

    def terms(self) -> list[Callable[[], Tensor]]:
        """They sum to -2 log p, and each has a graph of its own."""

        def of_blocks(data: Observations, indices: Tensor, head: int) -> Tensor:
            covariance, (mean, scale) = self.covariance(), self._for_columns(data)
            is_used, own = indices < len(data.x), indices.clamp(max=len(data.x) - 1)
            noises = self.noise_variance(covariance, data.noises[own])
            values = (data.values.T[own] - mean) / scale * is_used[..., None]
            total = deviance(
                on_blocks(covariance, data.x[own], noises, is_used), values, head
            ).sum()
            return total + 2 * is_used[:, head:].sum() * scale.log().sum()

        def of_repeats(data: Observations, repeats: int, blocks: Blocks) -> Tensor:
            variances = (self.noise * self._for_columns(data)[1]).square()
            whole = (data.scatter / variances + repeats * variances.log()).sum()
            return whole * _count_own(blocks, len(data.x)) / len(data.x)

        terms: list[Callable[[], Tensor]] = []
        for data, repeats, blocks in self.parts:
            each = blocks.indices.shape[1] ** 2 * entries_for(data.x) // 2
            for piece in tiles(len(blocks.indices), each):
                terms.append(functools.partial(of_blocks, data, blocks.indices[piece], blocks.head))
            terms += [functools.partial(of_repeats, data, repeats, blocks)] * (repeats > 0)
        return terms

    def value(self) -> float:
        try:
            with torch.no_grad():
                found = sum(float(term()) for term in self.terms())
        except NotDefinite:
            return math.inf
        return found if math.isfinite(found) else math.inf

    def _for_columns(self, data: Observations) -> tuple[Tensor, Tensor]:
        samples = len(data.values) // len(self.mean)
        return self.mean.repeat(samples), self.scale.repeat(samples)


def _count_own(blocks: Blocks, n: int) -> int:
    return int((blocks.indices[:, blocks.head :] < n).sum())


def _without_copies(sample: Sample) -> tuple[Observations, int]:
    """Also counts the repeats. If none differs from its original, they are rows that were saved
    twice, which must not prove that there is no noise.
    """
    x, values, noises = sample.x, sample.values.flatten(0, 1), sample.noises
    data = merged(x, values, noises)
    if len(data.x) < len(x):
        rows, _ = distinct(torch.cat([x, noises[:, None], values.T], 1))
        if len(rows) == len(data.x):
            d = x.shape[1]
            return merged(rows[:, :d], rows[:, d + 1 :].T, rows[:, d]), 0
    return data, len(x) - len(data.x)


def fit(
    model: Trainable, samples: Sequence[Sample], noise: float | None, tick: Callable[[], Any]
) -> Fitted:
    """Changes the model in place. The values must be about standard, and so are the results.

    Args:
        noise: its factor, if that is known.
    """
    likelihood = _Likelihood(model, samples, noise)
    likelihood.covariance().check(samples[0].x)
    _start(likelihood, samples[0].x)
    positive = [*model.factors, *model.lengthscales, likelihood.noise, likelihood.scale]
    positive = [t for t in positive if t.requires_grad]
    found = leaves_beside(likelihood.terms()[0](), positive)
    search = _Search(positive, list(found))
    place, spread, earlier = np.zeros(len(search)), None, 0
    for blocks, steps in _STAGES:
        if (count := likelihood.choose(blocks)) == earlier:
            break
        spread = (
            np.eye(len(search)) * min(1, 4 / count) if spread is None else spread * earlier / count
        )
        place, spread = _descended(likelihood, search, place, spread, steps, tick)
        earlier = count
    with torch.no_grad():
        noise_factor = likelihood.noise_variance(
            likelihood.covariance(), samples[0].x.new_ones(())
        ).sqrt()
    return Fitted(likelihood.mean.detach(), likelihood.scale.detach(), noise_factor)


@torch.no_grad()
def _start(likelihood: _Likelihood, x: Tensor) -> None:
    """The best of a few lengths and noises, with the variance of the data."""
    model, extent = likelihood.model, float((x.amax(0) - x.amin(0)).max())
    variance = likelihood.covariance().variances(likelihood.some).mean()
    for factor in model.factors if variance > 0 else ():
        factor.div_(variance.to(factor))
    likelihood.choose(_STAGES[0][0])
    given = [t.clone() for t in model.lengthscales]
    shortest = min([float(t.max()) for t in given], default=0)
    stretches = [
        1,
        *[share * extent / shortest for share in _SHARES_OF_EXTENT if shortest * extent],
    ]
    noises = _NOISES if likelihood.noise.requires_grad else (float(likelihood.noise),)

    def tried(choice: tuple[float, float]) -> float:
        for own, start in zip(model.lengthscales, given, strict=True):
            own.copy_(start * choice[0])
        likelihood.noise.fill_(choice[1])
        return likelihood.value()

    if tried(min(itertools.product(stretches, noises), key=tried)) == math.inf:
        raise NotDefinite


def _descended(
    likelihood: _Likelihood,
    search: _Search,
    start: NDArray[np.float64],
    spread: NDArray[np.float64],
    steps: int,
    tick: Callable[[], Any],
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """By BFGS. `spread` guesses the inverse of the curvature, and it gives a better guess."""
    from scipy.optimize import minimize  # which takes a while to import

    sizes, axes = np.linalg.eigh(spread)
    axes, terms, history = axes * np.sqrt(sizes.clip(1e-12)), likelihood.terms(), [math.inf] * 2

    def objective(step: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        place = start + axes @ step
        slopes, total, gradient = (
            search.move(place),
            place @ place / _PRIOR**2,
            2 * place / _PRIOR**2,
        )
        tick()
        try:
            for term in terms:
                value = term()
                own = torch.autograd.grad(value, search.leaves, materialize_grads=True)
                total, gradient = total + value.item(), gradient + _flat(own) * slopes
        except NotDefinite:
            total = math.inf
        if not math.isfinite(total + gradient.sum()):  # which shortens the step
            return 1e12, np.zeros_like(step)
        return total / 2, axes.T @ gradient / 2

    def watch(intermediate_result: Any) -> None:
        history.append(intermediate_result.fun)
        if history[-3] - history[-1] < _ENOUGH:
            raise StopIteration

    options = {"maxiter": steps, "gtol": 1e-3}
    result = minimize(
        objective, 0 * start, jac=True, method="BFGS", callback=watch, options=options
    )
    search.move(place := start + axes @ result.x)
    return place, axes @ result.hess_inv @ axes.T

"""How large a sum is, and whether a fast one has met its tolerance, from exact sums at a few
queries, the *probes*. Sizes are medians, which a few nearly coincident points do not move.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._common.constants import cached_constants
from ..formula.graph import apply, total
from .gap_kernel import GapKernel, values_at

# From a kernel and values to the sums at the probes.
AtProbes = Callable[[GapKernel, Tensor], Tensor]

_PROBES = 64
_DRAWS = 4  # of random signs
_SIGN_PERIOD = 65521
_LEAST_ALIGNED = 2.0**-8


class Sizes(NamedTuple):
    """Of a typical query's sum, if all values are 1 with random signs, or with one sign."""

    random: float
    coherent: float


@cached_constants
def probes_among(count: int, device: torch.device) -> Tensor:
    """One from each of equal runs of the tree's order."""
    places = (np.arange(_PROBES) + np.random.default_rng(0).random(_PROBES)) * count / _PROBES
    return torch.from_numpy(np.unique(places.astype(np.int64))).to(device)


def sizes_of(kernel: GapKernel, sources: Tensor, exact: AtProbes, least: float) -> Sizes:
    square = total(node * node for node in kernel.components)
    both = kernel._replace(entries=((square,), (apply("sqrt", square),)), native=None)
    sums = exact(both, sources.new_ones(len(sources), 1, 1))
    squares, coherent = _median(sums[..., 0]).tolist()
    return Sizes(max(math.sqrt(squares), least), max(coherent, least))


def least_size(kernel: GapKernel, parameters: tuple[float, ...], side: float, count: int) -> float:
    """A narrow kernel may leave most queries with nothing. Some query is then near a source."""
    spacing = side * count ** (-1 / kernel.dimension)
    gaps = torch.full((kernel.dimension, 1), spacing / 2, dtype=torch.float64, device="cpu")
    values = values_at(kernel.components, gaps.unbind(), parameters)
    return math.sqrt(sum(float(value.nan_to_num(0, 0, 0)) ** 2 for value in values) / count)


def aligned(sizes: Sizes, kernel: GapKernel, values: Tensor, exact: AtProbes) -> Sizes:
    """Several inputs may cancel within each pair, as the normals of a smooth surface do in a double
    layer. This takes their directions into account, but neither their lengths nor their signs.
    """
    if kernel.inputs == 1 or sizes.random == 0:
        return sizes
    directions = values[:, :, :1].double().nan_to_num(0, 0, 0)
    lengths = directions.norm(dim=1, keepdim=True)
    largest = directions.gather(1, directions.abs().argmax(1, keepdim=True))
    directions = directions / lengths.where(lengths > 0, 1) * largest.sign()
    share = float(with_random_signs(kernel, directions.to(values.dtype), exact)) / sizes.random
    share = 2.0 ** math.floor(math.log2(max(_LEAST_ALIGNED, min(1.0, 1.5 * share))))
    return Sizes(share * sizes.random, math.sqrt(share) * sizes.coherent)


def with_random_signs(kernel: GapKernel, values: Tensor, exact: AtProbes) -> Tensor:
    """The typical length of a query's sum, for each channel."""
    places = torch.arange(len(values), device=values.device) % _SIGN_PERIOD
    signs = _signs(values.device)[places][:, None, None]
    sums = exact(kernel, (values[..., None] * signs).flatten(2)).unflatten(2, (-1, _DRAWS))
    return _median(sums.double().square().sum(1).mean(2)).sqrt()


@cached_constants
def _signs(device: torch.device) -> Tensor:
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (_SIGN_PERIOD, _DRAWS))
    return torch.from_numpy(signs).to(device)


class Check:
    """Judges results, each channel by itself."""

    def __init__(self, kernel: GapKernel, values: Tensor, sizes: Sizes, exact: AtProbes) -> None:
        self._expected = exact(kernel, values).double()
        self._lengths = self._expected.norm(dim=1)
        self._usual = sizes.random * _root_mean_square(values)
        self._uncancelled = functools.cache(lambda: with_random_signs(kernel, values, exact))

    def excess(
        self, out: Tensor, probes: Tensor, *, error: float, shortfall: float, least: float
    ) -> float:
        """The larger of two measures, each in units of what it may be.

        The error is the largest relative one, where a sum that has cancelled counts as at least
        `least` times that with random signs. The shortfall is how many times smaller the result is
        than the layout has assumed, as it is far from a localised source. It counts where a few
        queries hold most of the result, which the probes may miss.
        """
        errors, whole = (out[probes] - self._expected).norm(dim=1), _root_mean_square(out)
        # This is never above the whole result's size. It stays far below that where nearly
        # coincident points make a few entries huge.
        size = (typical := _median(self._lengths)).maximum(self._usual).fmin(whole)
        whole = whole.clamp(min=torch.finfo(out.dtype).tiny)
        usual = self._usual.where(2 * typical < whole, 0)

        def measured(size: Tensor, whole: Tensor) -> float:
            ratio = (usual / whole).nan_to_num(0, 0).max()
            return float((self._relative(errors, size) / error).maximum(ratio / shortfall))

        if (found := measured(size, whole)) <= 1:
            return found
        return measured(size.fmax(least * self._uncancelled()), whole.fmax(self._uncancelled()))

    def _relative(self, errors: Tensor, size: Tensor) -> Tensor:
        """A channel whose exact sum is not finite has no error."""
        shares = torch.where(errors == 0, 0, errors / self._lengths.fmax(size))
        found = shares.square().mean(0).sqrt().nan_to_num(math.inf, math.inf)
        return found.where(self._lengths.isfinite().all(0), 0).max()


def _root_mean_square(rows: Tensor) -> Tensor:
    """Of the length of a row of (rows, parts, channels), for each channel."""
    return rows.double().square().sum(0).sum(0).div_(len(rows)).sqrt_()


def _median(rows: Tensor) -> Tensor:
    """`Tensor.median` also gives indices, which deterministic algorithms refuse on CUDA."""
    return rows.quantile(0.5, 0, interpolation="lower")

"""The derivatives of a sphere's interpolant at its own nodes, wave by wave around the circles."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import gammaln, xlogy
from torch import Tensor
from torch.nn.functional import pad

from .domain import Sums
from .sphere_series import Series

LAPLACIAN: Sums = [[(2, 0, 0), (0, 2, 0), (0, 0, 2)]]
_NEGLIGIBLE = 1e-13


def meridian_matrices(series: Series, heights: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """The slope to the south, and the Laplacian's part along the meridian, for both parities."""
    angles, is_pole = torch.from_numpy(np.arctan2(radii, heights)), radii == 0
    first, second = (series.down_to(angles, order).numpy() for order in (1, 2))
    turning = (heights / np.where(is_pole, 1, radii))[:, None] * first
    return np.stack([first, second + np.where(is_pole[:, None], second, turning)])


def wave_factors(series: Series, heights: np.ndarray, radii: np.ndarray, count: int) -> np.ndarray:
    """The fields of `Calculus` from `kept` on."""
    orders, is_pole = np.arange(count // 2 + 1), (radii == 0)[:, None]
    # Near a pole, high orders hold nothing but rounding, which 1 / radius would magnify.
    reach = max(series.matrices.shape[1], count // 2) * radii[:, None] / 2
    kept = xlogy(orders, reach) - gammaln(orders + 1) > math.log(_NEGLIGIBLE)
    speeds = orders / np.where(is_pole, np.inf, radii[:, None])
    way = series.direction * (2 * orders < count)
    sloping = ~is_pole | (orders == 1)
    return np.stack([kept, way * speeds, -(speeds**2), sloping, way * is_pole * heights[:, None]])


class Calculus(NamedTuple):
    """For functions (..., latitudes, longitudes) on an open sphere."""

    matrices: Tensor  # from `meridian_matrices`
    frame: Tensor  # the unit vectors to the south and to the east, (2, 3, latitudes, longitudes)
    has_poles: bool
    kept: Tensor  # this and the rest are (latitudes, orders)
    speeds: Tensor
    bends: Tensor
    sloping: Tensor  # at a pole, only the first order has a slope
    turning: Tensor  # and that to the east is the one to the south, a quarter turn further

    def slopes(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """To the south and to the east."""
        waves = self._waves(u)
        down, across = _by_parity(self.matrices[0], waves), waves * self.speeds
        if self.has_poles:
            down = down * self.sloping
            across = across + down * self.turning
        return torch.fft.irfft(down, u.shape[-1]), torch.fft.irfft(across * 1j, u.shape[-1])

    def gradient(self, u: Tensor) -> Tensor:
        """With its components on a new axis 2."""
        down, across = (t.unsqueeze(-3) for t in self.slopes(u))
        return torch.addcmul(down * self.frame[0], across, self.frame[1]).movedim(-3, 2)

    def divergence_or_curl(self, v: Tensor, *, is_curl: bool) -> Tensor:
        (down, across), (south, east) = self.slopes(v), self.frame
        if is_curl:
            return torch.addcmul(down * east, across, south, value=-1).sum(2)
        return torch.addcmul(down * south, across, east).sum(2)

    def laplacian(self, u: Tensor) -> Tensor:
        waves = self._waves(u)
        waves = _by_parity(self.matrices[1], waves) + waves * self.bends
        out: Tensor = torch.fft.irfft(waves * self.kept if self.has_poles else waves, u.shape[-1])
        return out

    def derivatives(self, u: Tensor, sums: Sums) -> Tensor:
        """Of a tangent tensor's components, as (batch, channels, sums, latitudes, longitudes)."""
        tensors = [u]
        for order in range(highest_order(sums)):
            t = self.gradient(tensors[-1])
            for axis in range(3, 3 + order):  # the older components become tangent again
                t, normal = t.movedim(axis, -3), torch.linalg.cross(*self.frame, dim=0)
                t = (t - normal * (t * normal).sum(-3, keepdim=True)).movedim(-3, axis)
            tensors.append(t)

        def component(exponent: tuple[int, ...]) -> Tensor:
            axes = [axis for axis, power in enumerate(exponent) for _ in range(power)]
            every = sorted(set(itertools.permutations(axes)))
            by_component = tensors[len(axes)].movedim((0, 1), (-4, -3))
            terms = [by_component[one] for one in every]
            return terms[0] if len(terms) == 1 else sum(terms[1:], terms[0]) / len(terms)

        each = [[component(e) for e in exponents] for exponents in sums]
        return torch.stack([sum(terms[1:], terms[0]) for terms in each], 2)

    def _waves(self, u: Tensor) -> Tensor:
        """Without a constant, whose rounding would swamp small changes."""
        waves: Tensor = torch.fft.rfft(u - u[..., :1, :1].detach()) * self.kept
        return waves


def highest_order(sums: Sums) -> int:
    return max([sum(e) for exponents in sums for e in exponents])


def _by_parity(matrices: Tensor, waves: Tensor) -> Tensor:
    """One matrix along the meridians for the even orders, and one for the odd."""
    orders = waves.shape[-1]
    paired = pad(waves, (0, orders % 2)).unflatten(-1, (-1, 2)).movedim((-1, -3), (0, 1))
    columns = torch.view_as_real(paired.contiguous())
    out = torch.view_as_complex((matrices @ columns.flatten(2)).view(columns.shape))
    return out.movedim((0, 1), (-1, -3)).flatten(-2)[..., :orders]

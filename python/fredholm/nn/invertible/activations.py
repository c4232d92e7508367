"""The bi-Lipschitz activations."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..._common.checks import check_positive

NAMES = ("identity", "leaky_relu", "smooth_leaky_relu")


@dataclass(frozen=True)
class Activation:
    """Slopes run from `slope` on the left to 1 on the right. The smooth one is the hyperbola
    ((1 + slope) z + (1 - slope) (sqrt(z² + 1) - 1)) / 2.
    """

    name: str
    slope: float

    @classmethod
    def checked(cls, name: str, slope: float) -> "Activation":
        if name not in NAMES:
            raise ValueError(
                f"activation is {name!r}, but it must be one of {', '.join(NAMES)}. Only a "
                "bi-Lipschitz one has a stable inverse on all of L2."
            )
        return cls(name, 1.0 if name == "identity" else check_positive("negative_slope", slope))

    @property
    def bounds(self) -> tuple[float, float]:
        return min(1, self.slope), max(1, self.slope)

    @property
    def condition(self) -> float:
        return max(self.slope, 1 / self.slope)

    @property
    def is_smooth(self) -> bool:
        return self.name == "smooth_leaky_relu"

    def __call__(self, z: Tensor) -> Tensor:
        if self.is_smooth:
            bend = z * (z / (torch.hypot(z, z.new_ones(())) + 1))  # no cancellation near 0
            return (1 + self.slope) / 2 * z + (1 - self.slope) / 2 * bend
        return z if self.name == "identity" else functional.leaky_relu(z, self.slope)

    def inverse(self, v: Tensor) -> Tensor:
        if not self.is_smooth:
            return v if self.name == "identity" else functional.leaky_relu(v, 1 / self.slope)
        mean, half = (1 + self.slope) / 2, (1 - self.slope) / 2
        root = torch.hypot(v + half, v.new_full((), self.slope**0.5))
        return v * (mean - half * (v + 2 * half) / (root + mean)) / self.slope

    def log_slopes(self, z: Tensor) -> Tensor:
        if self.is_smooth:
            turn = z / torch.hypot(z, z.new_ones(()))
            return ((1 + self.slope) / 2 + (1 - self.slope) / 2 * turn).log()
        return z * 0 + (z <= 0).to(z.dtype) * math.log(self.slope)

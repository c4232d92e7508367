"""A Gaussian measure on a basis's coefficients."""

import math

import torch
from torch import Tensor, nn

from ..._common.checks import check_positive, widened

_MOST_COEFFICIENTS = 4096


class GaussianReference(nn.Module):
    """a = mean + root z for standard normal z, where `root` is triangular or a diagonal.

    With a condition c, the mean also has `slopes` times the standardised c.
    """

    mean: Tensor
    root: Tensor
    slopes: Tensor
    usual: Tensor  # the condition's mean, and its deviation

    def __init__(self, size: int, covariance: str, features: int = 0) -> None:
        super().__init__()
        if covariance not in ("full", "diagonal"):
            raise ValueError(f"covariance is {covariance!r}, but it must be full or diagonal.")
        if covariance == "full" and size > _MOST_COEFFICIENTS:
            raise ValueError(
                f"basis has {size} coefficients over the channels, but a full covariance takes at "
                f"most {_MOST_COEFFICIENTS}. Use covariance='diagonal'."
            )
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("root", torch.eye(size) if covariance == "full" else torch.ones(size))

        if features:
            self.register_buffer("slopes", torch.zeros(features, size))
            self.register_buffer(
                "usual", torch.stack([torch.zeros(features), torch.ones(features)])
            )

    def standardised(self, condition: Tensor) -> Tensor:
        """In the finer of the two precisions, which an offset may need."""
        return (condition - widened(self.usual[0])) / self.usual[1]

    def fit(self, a: Tensor, floor: float, condition: Tensor | None = None) -> None:
        """`a` is (count, channels, coefficients)."""
        check_positive("floor", floor)
        channels, a = a.shape[1], a.flatten(1)
        is_full = self.root.dim() == 2
        features = 0 if condition is None else condition.shape[1]
        if len(a) <= (a.shape[1] if is_full else 1) + features:
            raise ValueError(
                f"samples has {len(a)} functions, too few for the covariance of {a.shape[1]} "
                f"coefficients and {features} conditions. Give more, use fewer modes, or pass "
                "covariance='diagonal'."
            )
        a = a.detach().double()
        mean, variances = a.mean(0), a.var(0, correction=0)
        if not variances.any():
            raise ValueError("samples has one function many times. Give some that differ.")
        peaks = variances.view(channels, -1).amax(1).repeat_interleave(len(mean) // channels)
        least = floor**2 * peaks.where(peaks > 0, peaks.max())
        rest = a - mean
        if condition is not None:
            rest, mean = self._regressed(rest, mean, condition.detach())
        root = (rest.square().mean(0) + least).sqrt()
        if is_full:  # QR keeps the digits that forming the covariance would lose
            r = torch.linalg.qr(torch.cat([rest / len(a) ** 0.5, least.sqrt().diag()]), "r").R
            root = r.T * r.diagonal().sign()
        self.mean.copy_(mean)
        self.root.copy_(root)

    def _regressed(self, a: Tensor, mean: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """What the condition leaves open, enlarged to the errors that new samples would have, and
        the mean at the stored usual condition.
        """
        spread, middle = torch.std_mean(condition.double(), 0)
        is_varying = spread > 2 * torch.finfo(condition.dtype).eps * middle.abs()
        self.usual.copy_(torch.stack([middle, spread.where(is_varying, 1 + middle.abs())]))
        own = self.standardised(condition.double()) * is_varying
        own, offset = own - own.mean(0), own.mean(0)  # that of the stored one's rounding
        self.slopes.copy_(slopes := torch.linalg.pinv(own, rtol=1e-6) @ a)
        count, features = own.shape
        growth = math.sqrt((count + features) / (count - features))
        return (a - own @ slopes) * growth, mean - offset @ slopes

    def _mean(self, standard: Tensor | None) -> Tensor:
        return self.mean if standard is None else self.mean + standard @ widened(self.slopes)

    def whiten(self, a: Tensor, standard: Tensor | None = None) -> Tensor:
        a, root = a - self._mean(standard), widened(self.root)
        if root.dim() == 1:
            return a / root
        return torch.linalg.solve_triangular(root.T, a, upper=True, left=False)

    def colour(self, z: Tensor, standard: Tensor | None = None) -> Tensor:
        root = widened(self.root)
        return self._mean(standard) + (z * root if root.dim() == 1 else z @ root.T)

    def log_normaliser(self) -> Tensor:
        scales = widened(self.root if self.root.dim() == 1 else self.root.diagonal())
        return scales.log().sum() + len(scales) / 2 * math.log(2 * math.pi)

"""A Gaussian measure on a basis's coefficients."""

import math

import torch
from torch import Tensor, nn

from ..._common.checks import check_positive, widened

_MOST_COEFFICIENTS = 4096


class GaussianReference(nn.Module):
    """a = mean + root z for standard normal z, where `root` is triangular or a diagonal."""

    mean: Tensor
    root: Tensor

    def __init__(self, size: int, covariance: str) -> None:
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

    def fit(self, a: Tensor, floor: float) -> None:
        """`a` is (count, channels, coefficients)."""
        check_positive("floor", floor)
        channels, a = a.shape[1], a.flatten(1)
        is_full = self.root.dim() == 2
        if len(a) <= (a.shape[1] if is_full else 1):
            raise ValueError(
                f"samples has {len(a)} functions, too few for the covariance of {a.shape[1]} "
                "coefficients. Give more, use fewer modes, or pass covariance='diagonal'."
            )
        a = a.detach().double()
        mean, variances = a.mean(0), a.var(0, correction=0)
        if not variances.any():
            raise ValueError("samples has one function many times. Give some that differ.")
        peaks = variances.view(channels, -1).amax(1).repeat_interleave(len(mean) // channels)
        least = floor**2 * peaks.where(peaks > 0, peaks.max())
        root = (variances + least).sqrt()
        if is_full:  # QR keeps the digits that forming the covariance would lose
            r = torch.linalg.qr(torch.cat([(a - mean) / len(a) ** 0.5, least.sqrt().diag()]), "r").R
            root = r.T * r.diagonal().sign()
        self.mean.copy_(mean)
        self.root.copy_(root)

    def whiten(self, a: Tensor) -> Tensor:
        a, root = a - self.mean, widened(self.root)
        if root.dim() == 1:
            return a / root
        return torch.linalg.solve_triangular(root.T, a, upper=True, left=False)

    def colour(self, z: Tensor) -> Tensor:
        root = widened(self.root)
        return self.mean + (z * root if root.dim() == 1 else z @ root.T)

    def log_normaliser(self) -> Tensor:
        scales = widened(self.root if self.root.dim() == 1 else self.root.diagonal())
        return scales.log().sum() + len(scales) / 2 * math.log(2 * math.pi)

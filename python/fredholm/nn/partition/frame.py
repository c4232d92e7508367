"""Orthonormal coordinates on the affine span of some functions."""

import torch
from torch import Tensor

from ..._common.checks import widened
from ...domains import Domain
from .functions import Functions
from .resizable import Resizable


def principal_components(
    samples: Tensor, domain: Domain | None, rank: int | None, *, complete: bool = False
) -> tuple[Tensor, Tensor]:
    """The mean followed by `rank` orthogonal directions, and the norm that those all have.

    That norm is the samples' deviation along the first. Directions in which the samples vary only
    by rounding are left out if there is no `rank`, and else are 0 unless `complete`. No Gram matrix
    is inverted, so dependent samples do no harm.
    """
    rows = samples.detach().double()
    if domain is None:
        root = rows.new_ones(rows.shape[1:]).flatten()
    else:
        rows = domain._masked(rows)
        root = domain._measure(rows).detach().expand(1, *rows.shape[1:]).flatten().sqrt()
    rows, present = rows.reshape(len(rows), -1), root > 0
    mean = rows.mean(0)
    centred = ((rows - mean) * root)[:, present]
    padding = max(0, (rank or 0) - len(rows)) if complete else 0
    _, sizes, axes = torch.linalg.svd(
        torch.nn.functional.pad(centred, (0, 0, 0, padding)), full_matrices=False
    )
    rounding = max(torch.finfo(samples.dtype).eps, 1e-14) * (rows * root).norm()
    varying = int((sizes > rounding).sum())
    spread = sizes[0] / len(rows) ** 0.5 if varying else sizes.new_ones(())
    rank = varying if rank is None else rank
    axes = axes[: rank if complete else min(rank, varying)]
    axes = axes * axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()
    out = rows.new_zeros(1 + rank, rows.shape[1])
    out[0], out[1 : 1 + len(axes), present] = mean, spread * axes / root[present]
    return out.view(1 + rank, *samples.shape[1:]), spread


class Frame(Resizable):
    """Maps functions to `rank` coordinates of about unit size, and back."""

    spread: Tensor

    def __init__(self, kind: str = "fixed", rank: int | None = None, channels: int = 0) -> None:
        super().__init__()
        self.rank = rank
        self.functions = Functions(kind, 0 if rank is None else 1 + rank, channels)
        self._declare("spread")

    def fit(self, samples: Tensor, domain: Domain | None) -> None:
        self.fill(*principal_components(samples, domain, self.rank), domain)

    def fill(self, functions: Tensor, spread: Tensor, domain: Domain | None) -> None:
        self.functions.fill(functions, domain)
        self._put("spread", spread)

    def encode(self, u: Tensor) -> Tensor:
        """From functions on the frame's own domain to (batch, rank)."""
        functions, domain = self.functions(), self.functions.own_domain
        offsets = (widened(u) - functions[0]) / self.spread
        if domain is not None:
            offsets = domain._masked(offsets) * domain._measure(offsets)
        return torch.tensordot(offsets, functions[1:] / self.spread, [list(range(1, u.dim()))] * 2)

    def decode(self, coordinates: Tensor, query: Domain | None) -> Tensor:
        return self.functions.combine(torch.nn.functional.pad(coordinates, (1, 0), value=1), query)

"""A linear kernel on complex functions, as the real one that the solvers need. It is not public."""

import torch
from torch import Tensor

from .description import Description
from .kernel import Kernel


class OnParts(Kernel):
    """Its functions have the real parts of all channels, and then the imaginary parts."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def _describe(self) -> Description:
        inner = self.kernel._describe()
        is_real_number = inner.layer is not None or (
            inner.profile is not None and inner.profile.name is not None
        )
        return inner._replace(is_on_parts=not is_real_number)


def split_parts(u: Tensor) -> Tensor:
    """From (batch, channels, ...) to twice the channels."""
    return torch.cat([u.real, u.imag if u.is_complex() else torch.zeros_like(u)], 1)


def joined_parts(u: Tensor) -> Tensor:
    return torch.complex(*u.tensor_split(2, 1))


def matrix_on_parts(k: Tensor, channels: int) -> Tensor:
    """From a kernel's values, as `kernel_matrix` has them, to those on the parts."""
    if k.dim() == 4 and not k.is_complex():
        return k if k.shape[3] == 1 else torch.cat([k, k], 3)
    k = k if k.dim() == 5 else k.expand(-1, -1, -1, channels).diag_embed()
    real, imag = k.real, k.imag if k.is_complex() else torch.zeros_like(k)
    return torch.cat([torch.cat([real, -imag], 4), torch.cat([imag, real], 4)], 3)

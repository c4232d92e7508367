"""The precisions at which ours and the baselines meet."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Precision:
    name: str
    tolerance: float  # the relative L2 difference allowed in each output and gradient
    allows_tf32: bool
    convolves_in_tf32: bool
    autocast: torch.dtype | None = None

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Holds for forward and backward."""
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        before = matmul.allow_tf32, cudnn.allow_tf32
        matmul.allow_tf32, cudnn.allow_tf32 = self.allows_tf32, self.convolves_in_tf32
        try:
            yield
        finally:
            matmul.allow_tf32, cudnn.allow_tf32 = before

    def lowered(self, forward: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
        """`forward` under autocast, which torch wants around the forward pass alone."""
        if self.autocast is None:
            return forward
        return functools.partial(_under_autocast, device.type, self.autocast, forward)


def _under_autocast(
    device: str, dtype: torch.dtype, forward: Callable[..., Any], *args: Any
) -> Any:
    with torch.autocast(device, dtype):
        return forward(*args)


FLOAT32 = Precision("float32", 1e-4, allows_tf32=False, convolves_in_tf32=False)
# What torch does unless told: cuDNN has a switch of its own, which starts on.
DEFAULT = Precision("default", 1e-2, allows_tf32=False, convolves_in_tf32=True)
TF32 = Precision("tf32", 1e-2, allows_tf32=True, convolves_in_tf32=True)
# Autocast leaves complex products alone, and whoever accepts bfloat16 accepts TF32 for those.
BFLOAT16 = Precision(
    "bfloat16", 8e-2, allows_tf32=True, convolves_in_tf32=True, autocast=torch.bfloat16
)
PRECISIONS = (FLOAT32, DEFAULT, TF32, BFLOAT16)

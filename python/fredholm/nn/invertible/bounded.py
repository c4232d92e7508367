"""Square matrices whose singular values lie within bounds for every value of their parameters."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._common.checks import check_positive
from ...ops.dispatch.torch_state import is_eager
from ...solvers.direct import by_matrix

Result = TypeVar("Result")

_LARGEST = 30  # the norm that parameters saturate at, so that no inverse below loses many digits


def inverted(matrices: Tensor) -> Tensor:
    return by_matrix(torch.linalg.inv_ex, matrices)[0]


def log_det(matrices: Tensor) -> Tensor:
    return by_matrix(torch.linalg.slogdet, matrices)[1]


def identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def bounded(raw: Tensor, spread: float) -> Tensor:
    """Q P, with singular values in [1 / spread, spread]. It is the identity at 0.

    The skew part of `raw` gives the rotation Q by Cayley's transform. The symmetric part gives P,
    as a rational function of a square. Unlike a clipped SVD, this is smooth at equal values.
    """
    eye, parts = (
        identity_like(raw),
        torch.view_as_real(raw).flatten(-2) if raw.is_complex() else raw,
    )
    raw = raw * (1 + parts.square().sum((-2, -1), keepdim=True) / _LARGEST**2).rsqrt()
    root = eye - (raw + raw.mH) / 2
    stretch = eye / spread + (spread - 1 / spread) * inverted(eye + spread * root @ root)
    return 2 * inverted(eye - (raw - raw.mH) / 4) @ stretch - stretch


def spread_for(max_condition: Any, taken: float, factors: int) -> float:
    """For each of `factors` matrices, when the rest of the layer has the condition `taken`."""
    if check_positive("max_condition", max_condition) < taken:
        raise ValueError(
            f"max_condition is {max_condition}, but the layer's other parts may already have "
            f"{taken:g}. Raise it, or bring negative_slope nearer to 1."
        )
    return (max_condition / taken) ** (0.5 / factors)


class Memo:
    """Results that depend on one parameter alone, kept while it has the same values and needs no
    gradient. A version counter would miss edits through `.data`.
    """

    def __init__(self) -> None:
        self._kept: dict[Any, tuple[Tensor, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def __call__(self, key: Any, raw: Tensor, compute: Callable[[], Result]) -> Result:
        if (
            (raw.requires_grad and torch.is_grad_enabled())
            or not is_eager()
            or (raw.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            return compute()
        kept = self._kept.get(key)
        if kept is None or not (
            (kept[0].dtype, kept[0].device) == (raw.dtype, raw.device) and kept[0].equal(raw)
        ):
            with torch.inference_mode(False), torch.no_grad():
                kept = self._kept[key] = (raw.clone(), compute())
        return kept[1]

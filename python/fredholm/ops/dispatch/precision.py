"""The precision of matrix products.

An op with a `precision` argument may round the factors of its products to that dtype: float32,
bfloat16 or float16. Its sums stay in float32. The argument is fixed when the op is
called, so backward and compiled graphs keep it. Whether float32 means TF32 is read when it runs.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor

# What the kernels get, in the order of the enum in csrc/common/context.h.
PRECISIONS = ("full", "tf32", "bfloat16", "float16")
HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def requested_precision(like: Tensor) -> str:
    """The dtype of CUDA autocast, where it applies to `like`."""
    if like.is_cuda and like.dtype != torch.float64 and torch.is_autocast_enabled("cuda"):
        for name, dtype in HALVES.items():
            if torch.get_autocast_dtype("cuda") == dtype:
                return name
    return "float32"


def check_precision(precision: str) -> None:
    if precision != "float32" and precision not in HALVES:
        raise ValueError(f"precision is {precision!r}, not float32, bfloat16 or float16.")


def card_precision(precision: str, dtype: torch.dtype) -> str:
    """One of `PRECISIONS`: what an op's argument means on a card, under torch's present setting."""
    if dtype == torch.float64:
        return "full"
    if precision in HALVES:
        return precision
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "full"


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """For whatever promises a tolerance: no autocast, and no TF32 on a card.

    On a card, `torch.compile` leaves the function that enters this to run eagerly.
    """
    return _WithoutTf32() if device.type == "cuda" else without_autocast(device)


class _WithoutTf32:
    """torch's setting holds for the whole process, so the last thread to leave restores it."""

    _lock = threading.Lock()
    _entered = 0
    _restore: ClassVar[list[Callable[[], None]]] = []

    def __enter__(self) -> None:
        _uncompiled(self._enter)()

    def __exit__(self, *error: Any) -> None:
        _uncompiled(self._exit)(*error)

    def _enter(self) -> None:
        with self._lock:
            _WithoutTf32._entered += 1
            if torch.backends.cuda.matmul.fp32_precision == "tf32":
                self._restore.append(_switch_tf32_off())
        self._autocast = torch.autocast("cuda", enabled=False)
        self._autocast.__enter__()

    def _exit(self, *error: Any) -> None:
        self._autocast.__exit__(*error)
        with self._lock:
            _WithoutTf32._entered -= 1
            while self._entered == 0 and self._restore:
                self._restore.pop()()


def _uncompiled(function: Callable[..., None]) -> Callable[..., None]:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _switch_tf32_off() -> Callable[[], None]:
    """Returns the way back. torch has two forms of the setting, and raises if they are mixed."""
    card, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    try:
        level, on_cpu = torch.get_float32_matmul_precision(), cpu.fp32_precision
    except RuntimeError:  # the user has set only the newer form
        card.fp32_precision = "ieee"
        return lambda: setattr(card, "fp32_precision", "tf32")

    def restore() -> None:
        torch.set_float32_matmul_precision(level)
        cpu.fp32_precision = on_cpu

    torch.set_float32_matmul_precision("highest")
    return restore

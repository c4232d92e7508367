"""Plain data in a `state_dict`.

Users average checkpoints and cast them to half precision. Small whole floats survive both, where
integer tensors overflow or truncate, and other floats drift.
"""

import json
import operator
from typing import Any

import torch
from torch import Tensor

_SHIFTS = (0, 2, 4, 6)


def encoded(settings: Any) -> Tensor:
    """Its JSON text in digits from 0 to 3, which even a mean in bfloat16 keeps apart."""
    text = json.dumps(settings)
    text += " " * (-len(text) % 64)  # so that the shape seldom depends on the settings
    digits = [code >> shift & 3 for code in text.encode() for shift in _SHIFTS]
    return torch.tensor(digits, dtype=torch.float32, device="cpu")


def decoded(name: str, saved: Tensor) -> Any:
    codes = whole_numbers(name, saved, slack=0.1).tolist()
    if max(codes, default=0) <= 3:  # formats 0.1 and 0.2 hold the characters' codes themselves
        each = zip(*[codes[k :: len(_SHIFTS)] for k in range(len(_SHIFTS))], strict=False)
        codes = [sum(map(operator.lshift, digits, _SHIFTS)) for digits in each]
    try:
        return json.loads(bytes(codes))
    except ValueError:
        raise _mixed(name, saved, "the codes of a text") from None


def whole_numbers(name: str, saved: Tensor, slack: float = 0.05) -> Tensor:
    """Those of a checkpoint, as int64, without the rounding errors of an average."""
    nearest = saved.double().round()
    if not ((saved - nearest).abs() < slack).all():
        raise _mixed(name, saved, "whole numbers")
    return nearest.long()


def _mixed(name: str, saved: Tensor, wanted: str) -> ValueError:
    return ValueError(
        f"the checkpoint's {name} begins with {saved.flatten()[:4].tolist()}, but it must hold "
        f"{wanted}. Average only checkpoints of one model, with weights that sum to 1."
    )

"""Plain data in a `state_dict`.

Users average checkpoints and cast them to half precision. Small whole floats survive both, where
integer tensors overflow or truncate, and other floats drift.
"""

import json
from typing import Any

import torch
from torch import Tensor


def encoded(settings: Any) -> Tensor:
    """The character codes of its JSON text."""
    text = json.dumps(settings)
    text += " " * (-len(text) % 64)  # so that the shape seldom depends on the settings
    return torch.tensor(list(text.encode()), dtype=torch.float32, device="cpu")


def decoded(name: str, codes: Tensor) -> Any:
    try:
        return json.loads(bytes(whole_numbers(name, codes).tolist()))
    except json.JSONDecodeError:
        raise _mixed(name, codes, "the codes of a text") from None


def whole_numbers(name: str, saved: Tensor) -> Tensor:
    """Those of a checkpoint, as int64, without the rounding errors of an average."""
    nearest = saved.double().round()
    if not ((saved - nearest).abs() < 0.05).all():
        raise _mixed(name, saved, "whole numbers")
    return nearest.long()


def _mixed(name: str, saved: Tensor, wanted: str) -> ValueError:
    return ValueError(
        f"the checkpoint's {name} is {saved}, but it must hold {wanted}. Average only checkpoints "
        "of one model, with weights that sum to 1."
    )

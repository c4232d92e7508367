"""Functions that stay in bfloat16 between the ops of a model, which halves a card's traffic.

Such an op takes its `u` and its `grad` in bfloat16 or float32, beside other tensors in float32. A
rule says whether its first output is *narrow*, that is in bfloat16. It computes in float32. Kernels
on tensor cores convert as they load and store, and all other paths get and give copies.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .signature import Arguments, with_leaves

FIELDS = ("u", "grad")
Rule = Callable[[Any], bool]


def is_narrow(t: Tensor) -> bool:
    return t.dtype == torch.bfloat16


def in_single(function: Callable[[Arguments], Any], rule: Rule, a: Arguments) -> Any:
    """The call, for a function that knows no narrow tensors."""
    out = function(with_leaves(a, lambda n, t: t.float() if n in FIELDS and is_narrow(t) else t))
    if out is None or not rule(a):
        return out
    return out.bfloat16() if isinstance(out, Tensor) else (out[0].bfloat16(), *out[1:])

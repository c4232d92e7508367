"""A formula's whole numbers are in float64, where sums are exact, but not all products."""

from typing import Any

import torch
from torch import Tensor

from ..._common.checks import holds
from .columns import Columns, Untraceable
from .rules import IN_PLACE, VIEWS, named

WHOLE = (torch.bool, torch.int32, torch.int64)
_LARGEST_WHOLE = 2**48  # which leaves room for sums, and for small factors
_OVERFLOWING = set(named("add sub subtract rsub __rsub__ mul multiply"))
_MULTIPLYING = set(named("mul multiply addcmul matmul einsum vecdot cross"))
_RAISING = set(named("square pow __pow__ __rpow__ prod"))


def check_whole(columns: Columns, func: Any, args: Any, kwargs: Any, given: list[Tensor]) -> None:
    """For a call on pairs. It widens the formula's precision, or leaves the call to tiles."""
    if not given or any(t.dtype not in WHOLE for t in given):
        return
    if any(t.dtype != torch.bool for t in given) and func not in VIEWS:
        columns.dtype = torch.float64
    plain = [v for v in (*args, *kwargs.values()) if isinstance(v, int | float | complex)]
    if not all(isinstance(v, int) for v in plain):
        return
    real = [v for t in given if isinstance(v := getattr(t, "value", t), Tensor)]
    is_short = (
        any(t.dtype == torch.int32 for t in given) and IN_PLACE.get(func, func) in _OVERFLOWING
    )
    if (
        is_short
        or any(abs(v) > _LARGEST_WHOLE for v in plain)
        or not all(
            t.dtype == torch.bool or holds(t.abs() <= _LARGEST_WHOLE) is not False for t in real
        )
    ):
        raise Untraceable("it has whole numbers that may overflow, or that no float holds")
    factors = sum(t.dtype != torch.bool for t in given) + sum(abs(v) > 16 for v in plain)
    func = IN_PLACE.get(func, func)
    if (func in _MULTIPLYING and factors > 1) or (func in _RAISING and factors > 0):
        raise Untraceable("it multiplies whole numbers, which a float may not hold")

"""Checks of arguments that every part of the package shares."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

Bounds = tuple[tuple[float, float], ...]
BoundsLike = Sequence[float] | Sequence[Sequence[float]] | Tensor

# The tags of an op that reads values on the host, which keep it out of a compiler's CUDA graphs.
WAITING = (torch.Tag.cudagraph_unsafe,)

_PRECISIONS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Returns `value` as an integer, which may be symbolic."""
    if not isinstance(value, int | torch.SymInt) or isinstance(value, bool):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, not {value!r}.")
        value = operator.index(value)
    if value < least:
        raise ValueError(f"{name} is {value}, but it must be at least {least}.")
    return value


def check_counts(name: str, value: Any) -> tuple[int, ...]:
    """One positive integer per axis; a lone integer means one axis."""
    if not isinstance(value, tuple | list):
        return (check_count(name, value),)
    if len(value) == 0:
        raise ValueError(f"{name} is empty. Give one integer per axis.")
    return tuple([check_count(f"each entry of {name}", entry) for entry in value])


def check_real(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        remedy = " Use torch.from_numpy." if isinstance(value, np.ndarray) else ""
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}.{remedy}")
    if value.dtype not in _PRECISIONS or value.layout != torch.strided:
        remedy = "stack its real and imaginary parts" if value.is_complex() else "use .float()"
        raise TypeError(
            f"{name} is a {value.layout} tensor of {value.dtype}, but it must be dense and of "
            f"float32, float64, float16 or bfloat16; {remedy}."
        )


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")


def check_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(
        value, int | float | numbers.Real | torch.SymFloat
    ):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {value}, but it must be finite and above 0.")
    return float(value)


def checked_finite(name: str, u: Tensor) -> Tensor:
    """Raises if a sample has NaN or infinity, where values can be read."""
    if holds(u.detach().sum().isfinite()) is False:  # a sum is the cheapest pass, but can overflow
        places = u.isfinite().logical_not().nonzero()
        if len(places) > 0:
            raise ValueError(
                f"{name}[{int(places[0, 0])}] contains NaN or infinity. Remove that sample, or "
                "give such points the weight 0."
            )
    return u


def check_parameter(u: Tensor, parameter: Tensor, owner: str, name: str = "u") -> None:
    """A complex parameter suits every precision: `Module.double()` does not convert it."""
    if u.device != parameter.device:
        raise ValueError(
            f"{name} is on {u.device} but {owner} is on {parameter.device}. Move one of them "
            "with .to()."
        )
    if not parameter.is_complex() and working_dtype(u.dtype) != working_dtype(parameter.dtype):
        raise TypeError(
            f"{name} is {u.dtype} but {owner}'s parameters are {parameter.dtype}. "
            f"Use {name}.to({parameter.dtype}), or convert {owner}."
        )


def check_bounds(bounds: Any, dimension: int) -> Bounds:
    """One (low, high) pair per axis, from one pair or from one per axis."""
    given = bounds.tolist() if hasattr(bounds, "tolist") else bounds
    try:
        per_axis = given if isinstance(given[0], tuple | list) else [given] * dimension
        pairs = tuple([(float(low), float(high)) for low, high in per_axis])
    except (TypeError, ValueError, IndexError):
        pairs = ()
    if len(pairs) != dimension:
        raise ValueError(
            f"bounds is {given!r}, but it must be one (low, high) pair, or one pair for each of "
            f"the {dimension} axes."
        )
    if not all(-math.inf < low < high < math.inf for low, high in pairs):
        raise ValueError(f"bounds is {given!r}, but each pair must be finite, with low < high.")
    return pairs


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision in which values of `dtype` are summed."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def in_precision(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """In the working precision of `dtype`, and complex if it was."""
    own, dtype = tensor.dtype, working_dtype(dtype)
    if own == dtype:
        return tensor
    return tensor.to(torch.promote_types(dtype, torch.complex64) if own.is_complex else dtype)


def widened_dtype(dtype: torch.dtype) -> torch.dtype:
    """What to compare where half and single precision may meet, as they do under autocast."""
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    is_wide = tensor.dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)
    return tensor if is_wide else tensor.float()


def real_part(value: Any) -> Any:
    """What stands for a complex tensor in checks. Anything else stays as it is."""
    is_complex = isinstance(value, Tensor) and value.dtype in (torch.complex64, torch.complex128)
    return value.real if is_complex else value


def is_exporting_to_onnx() -> bool:
    """Then only standard operators may run, and tables become constants."""
    is_traced = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return is_traced and torch.onnx.is_in_onnx_export()


def holds(condition: Tensor) -> bool | None:
    """Whether `condition` is true everywhere, or None where values cannot be read."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    if condition.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    try:
        return bool(condition.all())
    except RuntimeError:  # under vmap, or on the meta device
        return None


def holds_without_waiting(condition: Tensor) -> bool | None:
    """`holds` for checks in a training step. It is None on CUDA, where reading stalls the host."""
    return None if condition.is_cuda else holds(condition)


def is_readable(*tensors: Tensor | None) -> bool:
    """Whether they are plain tensors with values, which no compiler or transform has wrapped."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return all(
        type(t) in (Tensor, torch.nn.Parameter)
        and not t.is_meta
        and torch.func.debug_unwrap(t, recurse=False) is t
        for t in tensors
        if t is not None
    )


def is_fixed(t: Tensor) -> bool:
    """Whether it can be read, and no derivative in it can be asked for."""
    if not is_readable(t) or (t.requires_grad and torch.is_grad_enabled()):
        return False
    return forward_ad.unpack_dual(t).tangent is None

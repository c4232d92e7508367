"""The functions of torch that would silently spoil a kernel's real tensors. Most are special
functions that have no derivative, and give none.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._common.nested import tensors_in
from .graph import OPERATIONS

_s = torch.special
_REPLACED = {
    _s.bessel_j0: lambda x: OPERATIONS["bessel_j"](x, 0),
    _s.bessel_j1: lambda x: OPERATIONS["bessel_j"](x, 1) * x,
    _s.bessel_y0: lambda x: OPERATIONS["bessel_y"](x, 0),
    _s.bessel_y1: lambda x: OPERATIONS["bessel_y"](x, 1),
    _s.modified_bessel_k0: lambda x: OPERATIONS["bessel_k"](x, 0),
    _s.modified_bessel_k1: lambda x: OPERATIONS["bessel_k"](x, 1),
    _s.modified_bessel_i0: _s.i0,
    _s.modified_bessel_i1: _s.i1,
    _s.spherical_bessel_j0: lambda x: (x / math.pi).sinc(),
}
_KINDS = ("bessel", "polynomial", "airy")
_WITHOUT_DERIVATIVE = {getattr(_s, n) for n in dir(_s) if any(kind in n for kind in _KINDS)}


def called(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call, with its derivative, or an error if one is needed and there is none."""
    if func is functional.batch_norm and kwargs.get("training"):
        raise ValueError(
            "the kernel uses batch normalisation in training mode, so its value at one pair of "
            "points depends on the other pairs. Use LayerNorm, or call eval() on that part."
        )
    if func in _WITHOUT_DERIVATIVE:
        given = list(tensors_in((args, kwargs)))
        if all(type(t) in (Tensor, nn.Parameter) for t in given) or torch.compiler.is_exporting():
            if func in _REPLACED and len(given) == 1 and given[0].is_floating_point():
                return _REPLACED[func](given[0])
            if torch.is_grad_enabled() and any(t.requires_grad for t in given):
                raise ValueError(
                    f"the kernel passes a tensor that needs a gradient to torch.special."
                    f"{func.__name__.removeprefix('special_')}, which has no derivative. Write it "
                    "with other functions, or detach its argument."
                )
    return func(*args, **kwargs)


class WithDerivatives(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_usual = func is not functional.batch_norm and func not in _WITHOUT_DERIVATIVE
        return func(*args, **(kwargs or {})) if is_usual else called(func, args, kwargs or {})


class Refusing(TorchFunctionMode):
    """For the compiler, which applies no mode inside a tile's checkpoint."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WITHOUT_DERIVATIVE and any(t.requires_grad for t in tensors_in(args)):
            raise ValueError(
                "the kernel uses a function of torch.special that has no derivative in a whole "
                "compiled graph. Compile without fullgraph=True."
            )
        return func(*args, **(kwargs or {}))

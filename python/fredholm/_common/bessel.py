"""Bessel functions from elementary operations, on a graph's nodes or on tensors alike.

Their polynomials are fitted to SciPy's values at first use. torch's own functions have no
derivatives, and some have only seven digits in float64.

Near 0, each function is a polynomial in x², beside the known logarithm and pole. Farther out, it
is a wave or an exponential, times a polynomial in 1 / x over the root of x.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.polynomial import chebyshev
from scipy import special
from torch import Tensor

Call = Callable[..., Any]  # from an operation's name and its operands

_SPLIT = {"j": 4.0, "y": 4.0, "k": 2.0}
_NODES = 40
_OWN_NAMES: dict[str, Call] = {"select": lambda condition, a, b: torch.where(condition != 0, a, b)}


def bessel_of_tensor(kind: str, a: Tensor, order: int) -> Tensor:
    """With all digits in any precision, since autograd's derivatives lose some."""

    def call(op: str, *operands: Any) -> Tensor:
        tensors = [t if isinstance(t, Tensor) else a.new_full((), t) for t in operands]
        return (_OWN_NAMES.get(op) or getattr(torch, op))(*tensors)

    return bessel(call, kind, order, a, is_double=True)


def bessel(call: Call, kind: str, order: int, x: Any, *, is_double: bool) -> Any:
    """J(x) / x^order, which is even and has no pole in any derivative, or Y(x), or K(x)."""
    split = _SPLIT[kind]
    x = call("select", call("lt", x, 0), -x, x) if kind == "j" else x  # abs would have a kink
    is_far = call("lt", split, x)
    near, far = call("select", is_far, split, x), call("select", is_far, x, split)
    square, inverse = near * near * (2 / split**2) - 1, 1 / far

    def polynomial(part: str, t: Any) -> Any:
        first, *others = _coefficients(kind, order, part, is_double)
        return functools.reduce(lambda total, c: total * t + c, others, first)

    inner = polynomial("regular", square)
    if kind != "j":
        logarithm = call("log", call("select", near, near, 1) if order == 1 else near)
        inner = inner + logarithm * polynomial("logarithm", square)
        inner = inner * near + _pole(kind) / near if order == 1 else inner
    t, size = inverse * (2 * split) - 1, call("sqrt", inverse)
    if kind == "k":
        return call("select", is_far, polynomial("decay", t) * size * call("exp", -far), inner)
    angle = call("min", far, 1e38)  # so that the value at infinity is 0
    wave = polynomial("cos", t) * call("cos", angle) + polynomial("sin", t) * call("sin", angle)
    size = math.prod([inverse] * order, start=size) if kind == "j" else size
    return call("select", is_far, wave * size, inner)


def _pole(kind: str) -> float:
    return 1.0 if kind == "k" else -2 / math.pi


@functools.cache
def _coefficients(kind: str, order: int, part: str, is_double: bool) -> list[float]:
    """The highest power first, for a variable in [-1, 1]."""
    angles = math.pi * (np.arange(_NODES) + 0.5) / _NODES
    share = np.cos(angles / 2) ** 2
    is_near = part in ("regular", "logarithm")
    x = _SPLIT[kind] * (np.sqrt(share) if is_near else 1 / share)
    series = chebyshev.chebfit(np.cos(angles), _values(kind, order, part, x), _NODES * 2 // 3)
    is_small = np.abs(series) < (1e-15 if is_double else 1e-8) * np.abs(series).max()
    count = next((k for k in range(2, len(series)) if is_small[k : k + 2].all()), len(series))
    return chebyshev.cheb2poly(series[:count])[::-1].tolist()


def _values(kind: str, order: int, part: str, x: Any) -> Any:
    if part == "decay":
        return special.kve(order, x) * np.sqrt(x)
    if part in ("cos", "sin"):
        amplitude = special.hankel1e(order, x) * np.sqrt(x) * (-1j if kind == "y" else 1)
        return amplitude.real if part == "cos" else -amplitude.imag
    if kind == "j":
        return special.jv(order, x) / x**order
    if kind == "y":
        whole, factor = special.yv(order, x), 2 / math.pi * special.jv(order, x)
    else:
        whole, factor = special.kv(order, x), (2 * order - 1) * special.iv(order, x)
    rest = whole - np.log(x) * factor - order * _pole(kind) / x
    return (factor if part == "logarithm" else rest) / x**order

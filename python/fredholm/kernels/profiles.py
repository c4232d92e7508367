"""The radial profiles as functions of s = r², in plain torch."""

import math

import torch
from torch import Tensor

from .._common.bessel import bessel_of_tensor

# In the order of the enum in csrc/common/profile.h.
PROFILES = ("gaussian", "matern12", "matern32", "matern52", "cauchy", "wendland")

# The coefficients of r² to r⁵ at 0.
_SERIES = {
    "matern32": (-1 / 2, 1 / 3, -1 / 8, 1 / 30),
    "matern52": (-1 / 6, 0.0, 1 / 24, -1 / 45),
    "wendland": (-10.0, 20.0, -15.0, 4.0),
}


_EULER = 0.5772156649015329


def _root(s: Tensor, name: str) -> Tensor:
    """r, with derivative 0 at s = 0, and cut off where the profile has vanished."""
    at_zero = s == 0
    return torch.where(
        at_zero, 0, torch.where(at_zero, 1, s).clamp(max=1 if name == "wendland" else 1e8).sqrt()
    )


def profile(name: str, s: Tensor) -> Tensor:
    if name == "gaussian":
        return torch.exp(-s / 2)
    if name == "cauchy":
        return 1 / (1 + s)
    r = _root(s, name)
    if name == "matern12":
        return torch.exp(-r)
    if name == "wendland":
        far = (1 - r) ** 4 * (4 * r + 1)
    else:
        far = (1 + r + r * r / 3 if name == "matern52" else 1 + r) * torch.exp(-r)
    # Near 0, autograd through r loses the second derivative. The series keeps it.
    is_near = s < torch.finfo(s.dtype).eps ** 0.5
    c2, c3, c4, c5 = _SERIES[name]
    s = torch.where(is_near, s, 0)
    return torch.where(is_near, 1 + s * (c2 + c3 * r + s * (c4 + c5 * r)), far)


def profile_slope(name: str, s: Tensor) -> Tensor:
    """The derivative in s."""
    if name == "gaussian":
        return -torch.exp(-s / 2) / 2
    if name == "cauchy":
        return -((1 + s) ** -2)
    r = _root(s, name)
    if name == "wendland":
        return -10 * (1 - r) ** 3
    if name == "matern12":
        return torch.where(r == 0, 0, -torch.exp(-r) / (2 * torch.where(r == 0, 1, r)))
    return -torch.exp(-r) * (1 / 2 if name == "matern32" else (1 + r) / 6)


def matern(nu: float, s: Tensor) -> Tensor:
    """For a whole or half-whole nu of at least 1. Each step to the next nu adds positive terms."""
    is_near = s < torch.finfo(s.dtype).eps ** 0.5
    # Where exp(-t) leaves the range, the kernel has vanished, but its slope in exp(-t) overflows.
    is_gone = s > math.log(torch.finfo(s.dtype).tiny) ** 2
    near, far = torch.where(is_near, s, 0), torch.where(is_near | is_gone, 1, s)
    t = far.sqrt()
    if nu % 1 == 0:
        order, lower = 2.0, t * _bessel_k(1, t)
        value = lower if nu == 1 else lower + far / 2 * _bessel_k(0, t)
    else:
        order, lower = 1.5, torch.exp(-t)
        value = (1 + t) * lower
    for step in range(max(0, int(nu - order))):
        lower, value = value, value + far * lower / (4 * (order + step) * (order + step - 1))
    # Near 0, autograd through t loses the derivatives. The series keeps them.
    if nu > 2:
        series = 1 - near / (4 * (nu - 1)) * (1 - near / (8 * (nu - 2)))
    else:
        log = torch.where(near > 0, near, 4).log() + (2 * _EULER - math.log(4))
        series = 1 + near / 4 * (
            log - 1 + near / 8 * (log - 2.5) if nu == 1 else -1 - near / 8 * (log - 1.5)
        )
    return torch.where(is_near, series, torch.where(is_gone, 0, value))


def _bessel_k(order: int, t: Tensor) -> Tensor:
    """torch's own has no derivative, but the tracer of formulas knows it."""
    if type(t) is not Tensor and not torch.compiler.is_compiling():
        return getattr(torch.special, f"modified_bessel_k{order}")(t)
    return bessel_of_tensor("k", t, order)

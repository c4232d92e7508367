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
_HANKEL_FROM = 60.0


def _root(s: Tensor, name: str) -> Tensor:
    """r, with derivative 0 at s = 0, and cut off where the profile has vanished."""
    at_zero = s == 0
    return torch.where(
        at_zero, 0, torch.where(at_zero, 1, s).clamp(max=1 if name == "wendland" else 1e8).sqrt()
    )


def _of_root(name: str, r: Tensor) -> Tensor:
    if name == "matern12":
        return torch.exp(-r)
    if name == "wendland":
        return (1 - r) ** 4 * (4 * r + 1)
    return (1 + r + r * r / 3 if name == "matern52" else 1 + r) * torch.exp(-r)


def profile_value(name: str, s: Tensor) -> Tensor:
    """In a third of the steps of `profile`, but without its derivatives at 0."""
    if name == "gaussian":
        return torch.exp(-s / 2)
    if name == "cauchy":
        return 1 / (1 + s)
    return _of_root(name, s.clamp(max=1 if name == "wendland" else 1e8).sqrt_())


def profile(name: str, s: Tensor) -> Tensor:
    if name in ("gaussian", "cauchy"):
        return profile_value(name, s)
    far = _of_root(name, r := _root(s, name))
    if name == "matern12":
        return far
    # Near 0, autograd through r loses the second derivative. The series keeps it.
    is_near = s < torch.finfo(s.dtype).eps ** 0.5
    c2, c3, c4, c5 = _SERIES[name]
    s = torch.where(is_near, s, 0)
    return torch.where(is_near, 1 + s * (c2 + c3 * r + s * (c4 + c5 * r)), far)


def log_or_lowest(value: Tensor) -> Tensor:
    """-inf at 0, with the slope 0."""
    return torch.where(value == 0, -math.inf, torch.where(value == 0, 1, value).log())


def log_profile(name: str, s: Tensor) -> Tensor:
    if name == "gaussian":
        return -s / 2
    if name == "cauchy":
        return -s.log1p()
    if name == "wendland":
        return log_or_lowest(profile(name, s))
    r = torch.where(s == 0, 0, torch.where(s == 0, 1, s).sqrt())
    if name == "matern12":
        return -r
    is_near = s < torch.finfo(s.dtype).eps ** 0.5  # as in `profile`
    near, (c2, c3, *_) = torch.where(is_near, s, 0), _SERIES[name]
    series = near * (c2 + c3 * r + near * (-1 / 4 if name == "matern32" else 1 / 36))
    return torch.where(is_near, series, (r + s / 3 if name == "matern52" else r).log1p() - r)


def log_matern(nu: float, s: Tensor) -> Tensor:
    """Far out, Hankel's series gives K at the two lowest orders, and their ratios lead up to nu."""
    is_far = s > _HANKEL_FROM**2
    t, order = torch.where(is_far, s, _HANKEL_FROM**2).sqrt(), nu % 1

    def hankel(order: float) -> Tensor:
        series = torch.ones_like(t)
        for k in range(10, 0, -1):
            series = 1 + series * ((4 * order**2 - (2 * k - 1) ** 2) / (8 * k)) / t
        return series

    product = hankel(order)
    ratio = hankel(order + 1) / product
    logs = (nu - 0.5) * t.log() - t + (1 - nu) * math.log(2) - math.lgamma(nu)
    for step in range(1, int(nu) + 1):
        product, ratio = product * ratio, 1 / ratio + 2 * (order + step) / t
        if step % 32 == 0:  # before it overflows
            logs, product = logs + product.log(), torch.ones_like(t)
    far = logs + product.log() + math.log(math.pi / 2) / 2
    return torch.where(is_far, far, matern(nu, torch.where(is_far, 1, s)).log())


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

"""Kernels that depend on the distance alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.checks import check_positive, check_real, holds, holds_without_waiting, is_readable
from .._common.module import unless_tensor
from .description import Description, Profile
from .kernel import Kernel
from .profiles import PROFILES, log_matern, log_or_lowest, log_profile, matern, profile

Lengthscale = float | Sequence[float] | Tensor

_MOST_NU = 100  # above it, exp(-t) leaves float32 where the kernel has not yet vanished


class Radial(Kernel):
    """A profile of r = |(x - y) / lengthscale|, times u(y)."""

    _profile: str | None = None  # its name among the native ones. Any other gives `_value`.
    _gain = 1.0  # of r, before the profile
    lengthscale: float | tuple[float, ...] | Tensor

    def __init__(self, lengthscale: Lengthscale) -> None:
        super().__init__()
        if isinstance(lengthscale, Tensor):
            check_real("lengthscale", lengthscale)
            if lengthscale.dim() > 1:
                raise ValueError(
                    f"lengthscale has shape {tuple(lengthscale.shape)}. Give one, or one per axis."
                )
            self._keep("lengthscale", lengthscale)
            _checked(lengthscale, holds)
        elif isinstance(lengthscale, tuple | list):
            self.lengthscale = tuple(check_positive("lengthscale", one) for one in lengthscale)
        else:
            self.lengthscale = check_positive("lengthscale", lengthscale)

    def forward(self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None) -> Tensor:
        return self._value(self._square(x, y))

    def extra_repr(self) -> str:
        value = self.lengthscale
        return f"lengthscale={value.tolist() if isinstance(value, Tensor) else value}"

    def _meaning(self) -> dict[str, Any]:
        return super()._meaning() | {"lengthscale": unless_tensor(self.lengthscale)}

    def _square(self, x: Tensor, y: Tensor) -> Tensor:
        x, y, scale = self._in_units(x, y)
        return ((x - y) * scale).square().sum(-1, keepdim=True)

    def _log_value(self, x: Tensor, y: Tensor) -> Tensor:
        return self._logarithm(self._square(x, y)) if self._is(Radial) else super()._log_value(x, y)

    def _logarithm(self, s: Tensor) -> Tensor:
        """That of `_value`, also where that has underflowed."""
        return (
            log_or_lowest(self._value(s))
            if self._profile is None
            else log_profile(self._profile, s)
        )

    def _value(self, s: Tensor) -> Tensor:
        """The profile, as a function of s = r²."""
        assert self._profile is not None
        return profile(self._profile, s)

    def _describe(self) -> Description:
        if not self._is(Radial):
            return Description(self)
        is_bump = type(self) in (Gaussian, Matern, Cauchy, Wendland)
        form = Profile(
            self._profile, self._scale, self._in_units, self._is_ordinary, self.lengthscale, is_bump
        )
        return Description(self, is_ours=True, profile=form)

    def _in_units(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Both sets of points and their scale, in a power of two near the lengthscale as the unit.

        That rounds nothing, and keeps the factors of each gradient far from overflow.
        """
        if self._is_ordinary():
            return x, y, self._scale(x)
        precise = self._lengths(x if x.is_mps else x.new_empty(x.shape[-1], dtype=torch.float64))
        most = 100 if x.dtype == torch.float32 else 900
        units = torch.exp2(precise.detach().log2().round().clamp(-most, most))
        scale = (self._gain / (precise / units)).clamp(max=torch.finfo(x.dtype).max)
        units = units.to(x.dtype)
        return x / units, y / units, scale.to(x.dtype)

    def _is_ordinary(self) -> bool:
        given: Any = self.lengthscale
        if isinstance(given, Tensor):
            if not (given.is_cpu and is_readable(given)):
                return False
            given = given.tolist()
        lengths = given if isinstance(given, tuple | list) else (given,)
        return all(2.0**-20 < length < 2.0**20 for length in lengths)

    def _scale(self, x: Tensor) -> Tensor:
        """What multiplies each axis's difference."""
        return self._gain / self._lengths(x)

    def _lengths(self, x: Tensor) -> Tensor:
        given = self.lengthscale
        if isinstance(given, Tensor):
            lengths = given if self._is_ordinary() else _checked(given, holds_without_waiting)
            lengths = lengths.to(x.device, x.dtype)
        elif isinstance(given, tuple):  # no copy from the host, which a CUDA graph cannot hold
            lengths = torch.cat([x.new_zeros(0), *[x.new_ones(1) * one for one in given]])
        else:
            lengths = x.new_ones(1) * given
        if 1 != lengths.numel() != x.shape[-1]:
            raise ValueError(
                f"lengthscale has {lengths.numel()} entries but the points have {x.shape[-1]} "
                "coordinates. Give one, or one per axis."
            )
        return lengths.expand(x.shape[-1])


def _checked(lengths: Tensor, read: Callable[[Tensor], bool | None]) -> Tensor:
    """Raises on a bad length, or makes it NaN where `read` cannot tell."""
    usable = (lengths > 0) & (lengths < math.inf)
    verdict = read(usable)
    if verdict is None:
        return torch.where(usable, lengths, torch.nan)
    if not verdict:
        raise ValueError(
            f"lengthscale is {lengths.tolist()}, but it must be finite and above 0. To train it "
            "safely, give it a positive map with torch.nn.utils.parametrize."
        )
    return lengths


class Gaussian(Radial):
    """exp(-r² / 2) u(y), where r = |(x - y) / lengthscale|.

    `lengthscale` is one number or one per axis. It may be a tensor or an `nn.Parameter`.

    >>> fh.kernels.Gaussian(0.5)(torch.tensor([1.0]), torch.tensor([0.0]))
    tensor([0.1353])
    """

    _profile = "gaussian"


class Matern(Radial):
    """The Matérn kernel of smoothness `nu`, times u(y). `nu` is 0.5, 1, 1.5, 2, ... up to 100.

    With t = sqrt(2 nu) |(x - y) / lengthscale|, it is t^nu K_nu(t), scaled to be 1 at t = 0. For
    0.5, 1.5 and 2.5, that is exp(-t) times 1, 1 + t and 1 + t + t² / 3. For nu = 0.5, the gradient
    at x = y is taken as 0.

    >>> fh.kernels.Matern(1.0, 0.5)(torch.tensor([1.0]), torch.tensor([0.0]))
    tensor([0.3679])
    """

    def __init__(self, lengthscale: Lengthscale, nu: float) -> None:
        super().__init__(lengthscale)
        if not 0.5 <= check_positive("nu", nu) <= _MOST_NU or 2 * nu % 1 != 0:
            raise ValueError(
                f"nu is {nu!r}, but it must be one of 0.5, 1, 1.5, 2, ... up to {_MOST_NU}. "
                "Gaussian is the smooth limit."
            )
        self.nu = float(nu)
        self._profile = name if (name := f"matern{int(2 * nu)}2") in PROFILES else None
        self._gain = math.sqrt(2 * nu)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, nu={self.nu}"

    def _meaning(self) -> dict[str, Any]:
        return super()._meaning() | {"nu": self.nu}

    def _value(self, s: Tensor) -> Tensor:
        return matern(self.nu, s) if self._profile is None else super()._value(s)

    def _logarithm(self, s: Tensor) -> Tensor:
        return log_matern(self.nu, s) if self._profile is None else super()._logarithm(s)


class Cauchy(Radial):
    """u(y) / (1 + r²), where r = |(x - y) / lengthscale|.

    >>> fh.kernels.Cauchy(0.5)(torch.tensor([1.0]), torch.tensor([0.0]))
    tensor([0.2000])
    """

    _profile = "cauchy"


class Wendland(Radial):
    """(1 - r)⁴ (4 r + 1) u(y) for r = |(x - y) / lengthscale| < 1, and 0 beyond.

    It is twice differentiable. The integral skips points outside the support by itself.

    >>> fh.kernels.Wendland(2.0)(torch.tensor([1.0]), torch.tensor([0.0]))
    tensor([0.1875])
    """

    _profile = "wendland"

"""What all kernels have in common."""

from typing import Any

import torch
from torch import Tensor, nn

from .._common.checks import check_parameter, in_precision
from .._common.module import Module, kind_of
from .._common.user_code import call_on_copies, is_exactly
from .description import Description
from .profiles import log_or_lowest

INPUTS = ("x", "y", "u_x", "u_y")


class Kernel(Module):
    """The base of `fh.kernels`. For your own formula, use `Linear`, `Urysohn` or `Nonlinear`.

    Linear kernels add, subtract and multiply, and scale by a number, a tensor or a parameter.

    >>> kernel = 2 * fh.kernels.Gaussian(0.5) - fh.kernels.Cauchy(0.5)
    >>> kernel(torch.tensor([1.0]), torch.tensor([0.0]))
    tensor([0.0707])
    """

    __array_ufunc__ = None  # so that numpy's numbers leave a product to the kernel

    _inputs: tuple[str, ...] = ("x", "y")  # what `forward` reads
    _multiplies = True  # whether it gives a factor of u(y), or the whole integrand

    def forward(self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None) -> Any:
        """The kernel on pairs: arguments broadcast, with features last."""
        raise NotImplementedError

    def __mul__(self, other: "Kernel | complex | Tensor") -> "Kernel":
        from .algebra import Product, multiple  # which are kernels themselves

        return Product(self, other) if isinstance(other, Kernel) else multiple(self, other)

    def __rmul__(self, factor: complex | Tensor) -> "Kernel":
        return self.__mul__(factor)

    def __truediv__(self, divisor: complex | Tensor) -> "Kernel":
        from .algebra import multiple

        return multiple(self, divisor, divides=True)

    def __neg__(self) -> "Kernel":
        return -1 * self

    def __add__(self, other: "Kernel") -> "Kernel":
        from .algebra import Sum

        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, start: int) -> "Kernel":
        """For `sum`, which starts from 0."""
        return self if isinstance(start, int) and start == 0 else NotImplemented

    def __sub__(self, other: "Kernel") -> "Kernel":
        return self + -other if isinstance(other, Kernel) else NotImplemented

    @property
    def _is_linear(self) -> bool:
        return self._multiplies and "u_x" not in self._inputs and "u_y" not in self._inputs

    def _terms(self) -> list[tuple[Any, "Kernel"]]:
        """The factors and the kernels of which it is the sum."""
        return [(1.0, self)]

    def _log_value(self, x: Tensor, y: Tensor) -> Tensor:
        """The logarithm of a positive kernel, if possible also where that has underflowed."""
        return log_or_lowest(call_on_copies(self, x, y))

    def _meaning(self) -> dict[str, Any]:
        return {"kernel": kind_of(self)}

    def _describe(self) -> Description:
        """A class that knows more says so, unless a hook or a subclass has changed it."""
        return Description(self)

    def _check_suits(self, u: Tensor, dimension: int, edge_features: int = 0) -> None:
        """Raises if it is known not to take (batch, channels, points) in that space."""

    def _check_parameters(self, u: Tensor) -> None:
        if u.is_complex() and not self._is_linear:
            raise TypeError(
                f"u is {u.dtype}, but this {type(self).__name__} feeds it to real layers. Stack "
                "its real and imaginary parts as channels."
            )
        for parameter in self.parameters():
            if parameter.is_floating_point():
                check_parameter(u, parameter, "the kernel")

    def _is(self, kind: type["Kernel"]) -> bool:
        """Whether it computes just what `kind` does. The kernels inside it need their own check."""
        return is_exactly(self, kind)

    def _keep(self, name: str, value: Any) -> None:
        """A plain tensor becomes a buffer, so that it moves and is saved with the module."""
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self.register_buffer(name, value)
        else:
            setattr(self, name, value)


def check_kernel(kernel: Any) -> None:
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"kernel is a {type(kernel).__name__}, but it must be one of fh.kernels. Wrap a "
            "network in fh.kernels.MLP, and a function in Linear, Urysohn or Nonlinear."
        )


def check_callable(name: str, value: Any, form: str) -> None:
    if not callable(value) or isinstance(value, type):
        raise TypeError(f"{name} is {value!r}, but it must be a function or a module: {form}.")


def with_features(value: Any, x: Tensor) -> Tensor:
    """A callable's result as a tensor with a feature axis, which it may leave out."""
    if isinstance(value, int | float):
        return x.new_full((1,), value)
    if isinstance(value, complex):
        return x.new_ones(1) * value
    if not isinstance(value, Tensor):
        raise TypeError(
            f"the kernel's function returned {type(value).__name__}, but it must give a tensor."
        )
    return in_precision(value[..., None] if value.dim() in (0, x.dim() - 1) else value, x.dtype)


def concatenated(parts: list[Tensor]) -> Tensor:
    shape = torch.broadcast_shapes(*[part.shape[:-1] for part in parts])
    return torch.cat([part.expand(*shape, part.shape[-1]) for part in parts], -1)

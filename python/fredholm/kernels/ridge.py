"""Sums of sigmoid or WIRE ridges."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._common.checks import check_positive, check_real
from .._common.module import unless_tensor
from .._common.user_code import call_on_copies
from .description import Description, Ridges
from .kernel import Kernel, with_features

Coefficient = float | Tensor | Callable[[Tensor, Tensor], Any]


class Ridge(Kernel):
    """sum_l c_l act(a_l t + b_l) u(y) in each channel, where t is u(y) or u(x).

    Args:
        c, a, b: each a number; a tensor or `nn.Parameter`, (terms,) or (channels, terms); or a
            function or module of (x, y) that gives (..., terms) or (..., channels, terms).
        activation: sigmoid, or wire for sin(omega z) exp(-z²).
        argument: u_y or u_x. Only with u_y does the operator have a Lipschitz bound.

    >>> kernel = fh.kernels.Ridge(0.5, -1.0, 20.0)
    >>> fh.kernel_integral(kernel, torch.full((1, 1, 2), 20.0), fh.Grid(2, rule="midpoint"))
    tensor([[[5., 5.]]])
    """

    def __init__(
        self,
        c: Coefficient,
        a: Coefficient,
        b: Coefficient,
        *,
        activation: str = "sigmoid",
        argument: str = "u_y",
        omega: float = 1.0,
    ) -> None:
        super().__init__()
        if activation not in ("sigmoid", "wire"):
            raise ValueError(f"activation is {activation!r}, but it must be sigmoid or wire.")
        if argument not in ("u_x", "u_y"):
            raise ValueError(f"argument is {argument!r}, but it must be u_x or u_y.")
        for name, value in (("c", c), ("a", a), ("b", b)):
            if not callable(value) and not isinstance(value, int | float):
                check_real(name, value)
                if value.dim() > 2:
                    raise ValueError(
                        f"{name} has shape {tuple(value.shape)}, but it must be (terms,) or "
                        "(channels, terms)."
                    )
            self._keep(name, value)
        self.activation = activation
        self.argument = argument
        self.omega = check_positive("omega", omega)
        self._inputs = ("x", "y", argument)

    def _meaning(self) -> dict[str, Any]:
        names = ("c", "a", "b", "activation", "argument", "omega")
        return super()._meaning() | {name: unless_tensor(getattr(self, name)) for name in names}

    def forward(self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None) -> Tensor:
        t = (u_x if self.argument == "u_x" else u_y)[..., None]
        c, a, b = self._coefficients(x, y)
        try:
            torch.broadcast_shapes(c.shape, a.shape, b.shape, t.shape)
        except RuntimeError:
            raise ValueError(
                f"c, a and b end in shapes {[tuple(v.shape[-2:]) for v in (c, a, b)]}, but all "
                f"must have one number of terms, and 1 or {t.shape[-2]} channels."
            ) from None
        z = a * t + b
        ridge = (
            z.sigmoid()
            if self.activation == "sigmoid"
            else torch.sin(self.omega * z) * torch.exp(-z * z)
        )
        return (c * ridge).sum(-1)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, argument={self.argument!r}"

    def _describe(self) -> Description:
        if not self._is(Ridge):
            return Description(self)
        are_constant = not any(callable(getattr(self, name)) for name in "cab")
        form = Ridges(self._coefficients, are_constant, self.activation, self.omega)
        return Description(self, is_ours=True, ridges=form)

    def _coefficients(self, x: Tensor, y: Tensor) -> list[Tensor]:
        return [self._coefficient(name, x, y) for name in "cab"]

    def _coefficient(self, name: str, x: Tensor, y: Tensor) -> Tensor:
        given = getattr(self, name)
        if isinstance(given, Tensor):
            return given.to(x.dtype)
        value = with_features(call_on_copies(given, x, y) if callable(given) else given, x)
        return value[..., None, :] if value.dim() == x.dim() else value

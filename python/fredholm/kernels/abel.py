"""A weak singularity on the diagonal of a Volterra kernel."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._common.checks import check_real, holds, holds_without_waiting
from .._common.module import unless_tensor
from .._common.user_code import call_on_copies, current
from .attention import Attention
from .description import Description
from .kernel import Kernel, check_kernel
from .softmax import Softmax


class Abel(Kernel):
    """(x - y)^(-alpha) times another kernel, on a line and with `causal=True`.

    The singular factor is integrated exactly against the piecewise-linear interpolant of the other,
    from the domain's lower bound, or else its first point. That replaces the domain's weights. For
    smooth u the order is 2 at the nodes, and 2 - alpha between them.

    Args:
        alpha: at least 0 and below 1. It may be a tensor or an `nn.Parameter`.

    >>> kernel, grid = fh.kernels.Abel(fh.kernels.Linear(lambda x, y: 1)), fh.Grid(2, rule="left")
    >>> fh.kernel_integral(kernel, torch.ones(1, 1, 2), grid, causal=True)  # 2 sqrt(x)
    tensor([[[0.0000, 1.4142]]])
    """

    alpha: float | Tensor

    def __init__(self, kernel: Kernel, alpha: float | Tensor = 0.5) -> None:
        super().__init__()
        check_kernel(kernel)
        if any(isinstance(part, Abel | Attention | Softmax) for part in kernel.modules()):
            raise ValueError(
                f"kernel is {kernel}, but it must be a smooth formula on single pairs, without "
                "Abel, Attention or Softmax."
            )
        if isinstance(alpha, Tensor):
            check_real("alpha", alpha)
        elif isinstance(alpha, bool) or not isinstance(alpha, numbers.Real):
            raise TypeError(f"alpha must be a number or a tensor, not {alpha!r}.")
        self.kernel = kernel
        self._keep("alpha", alpha if isinstance(alpha, Tensor) else float(alpha))
        self._inputs, self._multiplies = kernel._inputs, kernel._multiplies
        self._checked_alpha(holds)

    def forward(self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None) -> Tensor:
        k = call_on_copies(self.kernel, x, y, u_x, u_y)
        singular = (x - y) ** -self._exponent(x).to(x.dtype)
        return k * (singular[..., None] if k.dim() > x.dim() else singular)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha.tolist() if isinstance(self.alpha, Tensor) else self.alpha}"

    def _describe(self) -> Description:
        if self._is(Abel):
            inner = self.kernel._describe()  # a gain cannot join the product weights
            inner = inner if inner.gain is None else Description(self.kernel)
            return inner._replace(exponent=self._exponent)
        return Description(self, exponent=self._exponent, holds_singularity=True)

    def _exponent(self, like: Tensor) -> Tensor:
        alpha = self._checked_alpha(holds_without_waiting)
        if isinstance(self.alpha, int | float):  # a CUDA graph cannot hold a copy from the host
            return like.new_full((), self.alpha, dtype=torch.float64)
        return alpha.to(like.device)

    def _meaning(self) -> dict[str, Any]:
        return super()._meaning() | {"alpha": unless_tensor(self.alpha)}

    def _checked_alpha(self, read: Callable[[Tensor], bool | None]) -> Tensor:
        """Raises on a bad alpha, or makes it NaN where `read` cannot tell."""
        given = current(self, "alpha")
        device = given.device if isinstance(given, Tensor) else "cpu"
        alpha = torch.as_tensor(given, dtype=torch.float64, device=device)
        usable = (alpha >= 0) & (alpha < 1)
        if alpha.numel() != 1 or read(usable) is False:
            raise ValueError(
                f"alpha is {alpha.tolist()}, but it must be one number, at least 0 and below 1. To "
                "train it safely, give it a sigmoid with torch.nn.utils.parametrize."
            )
        return torch.where(usable, alpha, torch.nan).reshape(())


def without_singularity(description: Description, x: Tensor, y: Tensor) -> Description:
    """For a kernel that `holds_singularity`, between the points x and y."""
    kernel, exponent = description.kernel, description.exponent
    assert exponent is not None
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        raise ValueError(
            f"the points need gradients, but this {type(kernel).__name__} has a hook or its own "
            "forward around an Abel factor. Make that change inside the Abel kernel."
        )
    smooth = _SmoothPart(kernel, exponent(y), y.detach().mean())
    return description._replace(kernel=smooth, holds_singularity=False)


class _SmoothPart(Kernel):
    """A kernel with an Abel factor somewhere inside, called as written and divided by that factor.

    Where x = y, one of the two moves towards `inside` by a few units of rounding.
    """

    alpha: Tensor
    inside: Tensor

    def __init__(self, kernel: Kernel, alpha: Tensor, inside: Tensor) -> None:
        super().__init__()
        self.kernel, self.alpha, self.inside = kernel, alpha, inside
        self._inputs, self._multiplies = kernel._inputs, kernel._multiplies

    def forward(self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None) -> Tensor:
        limits = torch.finfo(x.dtype)
        step = (2 * limits.eps * x.abs() + limits.tiny**0.5) * (x <= y)
        is_low = x <= self.inside
        x, y = x + step * is_low, y - step * ~is_low
        k, factor = call_on_copies(self.kernel, x, y, u_x, u_y), (x - y) ** self.alpha.to(x.dtype)
        return k * (factor[..., None] if k.dim() > x.dim() else factor)

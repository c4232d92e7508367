"""Multiples, sums and products of kernels. Users get them from the operators of `Kernel`."""

import cmath
import numbers
from typing import Any

import torch
from torch import Tensor

from .._common.checks import in_precision
from .._common.user_code import call_on_copies, current
from .description import Description
from .kernel import Kernel
from .softmax import check_not_score

Factor = float | complex | Tensor


def multiple(kernel: Kernel, factor: Any, *, divides: bool = False) -> Kernel:
    if not isinstance(factor, Tensor | numbers.Complex) or isinstance(factor, bool):
        return NotImplemented
    if isinstance(factor, Tensor) and factor.numel() != 1:
        raise ValueError(
            f"the factor has shape {tuple(factor.shape)}, but a kernel is scaled by one number. "
            "For one for each channel, multiply by fh.kernels.Linear(lambda x, y: factor)."
        )
    if not isinstance(factor, Tensor):
        factor = float(factor) if isinstance(factor, numbers.Real) else complex(factor)
        if not cmath.isfinite(factor) or (divides and factor == 0):
            raise ValueError(
                f"the factor is {factor}, but it must be finite, and as a divisor not 0."
            )
    _check_linear(kernel)
    return Scaled(kernel, factor, divides=divides)


def _check_linear(kernel: Kernel) -> None:
    if not kernel._is_linear:
        raise ValueError(
            f"this {type(kernel).__name__} is not linear in u, but only linear kernels add and "
            "multiply. Combine the kernels inside it, or the results of kernel_integral."
        )


class _Composed(Kernel):
    """Without a description of its own, it is one formula in the values of its parts."""

    def _parts(self) -> list[Kernel]:
        raise NotImplementedError

    def _values(self, x: Tensor, y: Tensor, u_y: Any, named: dict[str, Tensor]) -> list[Tensor]:
        def value(part: Kernel) -> Tensor:
            inner = part._describe()
            reads = {"normals": inner.reads_normals, "edge": inner.reads_edges}
            own = {name: t for name, t in named.items() if reads[name]}
            k = in_precision(call_on_copies(part, x, y, None, u_y, **own), x.dtype)
            return k[(None,) * (x.dim() - k.dim())]

        return [value(part) for part in self._parts()]

    def _as_formula(self, *, is_exact: bool) -> Description:
        inner = [part._describe() for part in self._parts()]
        for own in inner:
            check_not_score(own, self)
        return Description(
            self,
            is_ours=is_exact and all([own.is_ours and own.network is None for own in inner]),
            holds_layer=any([own.layer is not None or own.holds_layer for own in inner]),
            reads_normals=any([own.reads_normals for own in inner]),
            reads_edges=any([own.reads_edges for own in inner]),
            exponent=inner[0].exponent,
            holds_singularity=inner[0].is_singular,
        )

    def _check_suits(self, u: Tensor, dimension: int, edge_features: int = 0) -> None:
        for part in self._parts():
            part._check_suits(u, dimension, edge_features)


class Scaled(_Composed):
    """A real `factor` joins the quadrature weights, so the kernel keeps its path. An Abel factor
    has weights of its own.

    The invertible layers pass one for each mesh, with any kernel but `Attention`.
    """

    factor: Factor

    def __init__(self, kernel: Kernel, factor: Factor, *, divides: bool = False) -> None:
        super().__init__()
        self.kernel, self.divides = kernel, divides
        self._keep("factor", factor)
        self._inputs, self._multiplies = kernel._inputs, kernel._multiplies

    def forward(
        self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None, **named: Tensor
    ) -> Tensor:
        (k,), factor = self._values(x, y, u_y, named), self.factor
        factor = 1 / factor if self.divides else factor
        return k * (factor.reshape(()) if isinstance(factor, Tensor) else factor)

    def extra_repr(self) -> str:
        factor = self.factor.tolist() if isinstance(self.factor, Tensor) else self.factor
        return f"factor={factor}{', divides=True' * self.divides}"

    def _parts(self) -> list[Kernel]:
        return [self.kernel]

    def _terms(self) -> list[tuple[Any, Kernel]]:
        if not self._is(Scaled):
            return super()._terms()
        factor: Any = current(self, "factor")
        factor = factor.reshape(()) if isinstance(factor, Tensor) else factor
        factor = 1 / factor if self.divides else factor
        return [(factor * own, term) for own, term in self.kernel._terms()]

    def _log_value(self, x: Tensor, y: Tensor) -> Tensor:
        if not self._is(Scaled):
            return super()._log_value(x, y)
        factor = self.factor if isinstance(self.factor, Tensor) else x.new_ones(()) * self.factor
        return self.kernel._log_value(x, y) + factor.reshape(()).log() * (-1 if self.divides else 1)

    def _meaning(self) -> dict[str, Any]:
        factor = None if isinstance(self.factor, Tensor) else repr(self.factor)
        return super()._meaning() | {"factor": factor, "divides": self.divides}

    def _describe(self) -> Description:
        factor: Any = current(self, "factor")
        factor = 1 / factor if self.divides else factor
        inner, is_exact = self.kernel._describe(), self._is(Scaled) or not self._is_linear
        is_complex = (
            factor.is_complex() if isinstance(factor, Tensor) else isinstance(factor, complex)
        )
        if not is_exact or (is_complex and not inner.is_score) or inner.is_singular:
            return self._as_formula(is_exact=is_exact)
        return inner._replace(gain=factor if inner.gain is None else factor * inner.gain)


class _Pair(_Composed):
    def __init__(self, first: Kernel, second: Kernel) -> None:
        super().__init__()
        for part in (first, second):
            _check_linear(part)
            check_not_score(part._describe(), self)
            if part._describe().is_singular:
                raise ValueError(
                    f"{part} has an Abel factor, which takes its own quadrature. Combine the "
                    "kernels inside Abel, or the results of kernel_integral."
                )
        self.first, self.second = first, second

    def _parts(self) -> list[Kernel]:
        return [self.first, self.second]

    def _mismatch(self, a: Tensor, b: Tensor, rank: int) -> ValueError:
        return ValueError(
            f"the kernels give features of the shapes {tuple(a.shape[rank - 1 :])} and "
            f"{tuple(b.shape[rank - 1 :])}, which have no {type(self).__name__.lower()}. Let both "
            "give the same shape, or one of them a single number."
        )


class Sum(_Pair):
    """The sum of two operators. Beside a matrix, a number or a vector is a diagonal."""

    def forward(
        self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None, **named: Tensor
    ) -> Tensor:
        a, b = self._values(x, y, u_y, named)
        a, b = (a, b) if a.dim() >= b.dim() else (b, a)
        if a.dim() > b.dim():
            if a.shape[-2] != a.shape[-1] or b.shape[-1] not in (1, a.shape[-1]):
                raise self._mismatch(a, b, x.dim())
            return a + b[..., None] * torch.eye(a.shape[-1], dtype=x.dtype, device=x.device)
        if a.shape[x.dim() - 1 :] != b.shape[x.dim() - 1 :] and (
            a.dim() > x.dim() or 1 not in (a.shape[-1], b.shape[-1])
        ):
            raise self._mismatch(a, b, x.dim())
        return a + b

    def _describe(self) -> Description:
        return self._as_formula(is_exact=self._is(Sum))

    def _terms(self) -> list[tuple[Any, Kernel]]:
        return self.first._terms() + self.second._terms() if self._is(Sum) else super()._terms()

    def _log_value(self, x: Tensor, y: Tensor) -> Tensor:
        parts = self._parts()
        if not self._is(Sum) or any([_may_be_negative(part) for part in parts]):
            return super()._log_value(x, y)
        return torch.logaddexp(*[part._log_value(x, y) for part in parts])


class Product(_Pair):
    """The product of two kernels' values, entry by entry."""

    def forward(
        self, x: Tensor, y: Tensor, u_x: Any = None, u_y: Any = None, **named: Tensor
    ) -> Tensor:
        a, b = self._values(x, y, u_y, named)
        shapes = [tuple(k.shape[x.dim() - 1 :]) for k in (a, b)]
        if shapes[0] != shapes[1] and (1,) not in shapes:
            raise self._mismatch(a, b, x.dim())
        rank = max(a.dim(), b.dim())
        return (a if a.dim() == rank else a[..., None]) * (b if b.dim() == rank else b[..., None])

    def _describe(self) -> Description:
        return self._as_formula(is_exact=self._is(Product))

    def _log_value(self, x: Tensor, y: Tensor) -> Tensor:
        if not self._is(Product):
            return super()._log_value(x, y)
        return self.first._log_value(x, y) + self.second._log_value(x, y)


def _may_be_negative(kernel: Kernel) -> bool:
    """As a part of a difference is."""
    factors = [part.factor for part in kernel.modules() if isinstance(part, Scaled)]
    return any([isinstance(factor, float) and factor < 0 for factor in factors])

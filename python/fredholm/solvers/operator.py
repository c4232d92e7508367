"""K, and its products with its derivative in memory linear in the points."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..ops.dispatch.torch_state import pushed_forward
from ..ops.integral.inspection import findings
from ..ops.integral.matrices import kernel_matrix, pointwise_slopes, row_shape
from ..ops.integral.plans.base import Course, ForwardMode, Plan
from ..ops.integral.plans.stored import StoredPlan
from ..ops.integral.select import select_repeated, sums_before_storing

Map = Callable[[Tensor], Tensor]

MOST_DENSE = 1 << 28


class Operator:
    """Any map of functions that treats each sample by itself.

    Args:
        course: it tells how a kernel that is not linear after g is summed.
    """

    is_approximate = False  # whether its sums may have errors beyond rounding

    def __init__(
        self, apply: Map, *, is_linear: bool = False, course: Callable[[], Course] | None = None
    ) -> None:
        self._apply, self.is_linear, self._course = apply, is_linear, course

    def __call__(self, u: Tensor) -> Tensor:
        return self._apply(u)

    @functools.cached_property
    def forward_mode(self) -> ForwardMode:
        return ForwardMode.UNKNOWN if self._course is None else self._course().forward_mode

    def derivative(self, u: Tensor, image: Tensor, *, at_any_cost: bool = False) -> Map:
        """v -> K'(u) v, where `image` is K(u).

        It is exact where that is fused, or possible and wanted `at_any_cost`. Otherwise, and where
        the slope is infinite, it is a difference, which is enough where a residual checks it.
        """
        if self.is_linear:
            return self
        by_difference, mode = self._difference(u, image), self.forward_mode
        if mode is ForwardMode.UNKNOWN or (mode is ForwardMode.SLOW and not at_any_cost):
            return by_difference

        def product(v: Tensor) -> Tensor:
            try:
                exact = pushed_forward(self, u, v)
            except RuntimeError:  # an op without forward mode, or another thread in that mode
                return by_difference(v)
            is_finite = exact.isfinite().all((1, 2), keepdim=True)
            return exact if is_finite.all() else exact.where(is_finite, by_difference(v))

        return product

    def _difference(self, u: Tensor, image: Tensor) -> Map:
        reach = _peak(u).maximum(_peak(image))
        reach = reach.where(reach > 0, 1)
        size = _peak(u).maximum(reach.clamp(max=1))  # over which K' is taken to change
        step = (torch.finfo(u.dtype).eps * reach).sqrt() * size.sqrt()

        def product(v: Tensor) -> Tensor:
            length = _peak(v)
            return (self(u + v / length.where(length > 0, 1) * step) - image) / step * length

        return product

    def central_derivative(self, u: Tensor, step: Tensor) -> Map:
        def product(v: Tensor) -> Tensor:
            length = _peak(v)
            move = v / length.where(length > 0, 1) * step
            return (self(u + move) - self(u - move)) / (2 * step) * length

        return product

    def transposed(self, u: Tensor) -> "Operator":
        return transposed(self, u)


def transposed(function: Map, u: Tensor) -> Operator:
    """The transpose of the derivative at u. It keeps one graph, which is made now."""
    leaf = u.detach().requires_grad_()
    with torch.enable_grad():
        image = function(leaf)

    def product(v: Tensor) -> Tensor:
        if not image.requires_grad:
            return torch.zeros_like(leaf)
        return torch.autograd.grad(image, leaf, v, retain_graph=True, materialize_grads=True)[0]

    return Operator(product, is_linear=True)


def _peak(u: Tensor) -> Tensor:
    return u.detach().abs().amax((1, 2), keepdim=True)


class KernelOperator(Operator):
    """An integral whose queries are its sources.

    Args:
        stores: whether a linear kernel may be evaluated once and kept.
        error: the relative error that its sums may have.
    """

    def __init__(self, plan: Plan, like: Tensor, *, stores: bool = True, error: float = 0) -> None:
        description, (batch, channels, points) = plan.description, like.shape
        if not description.is_number_of_gap:
            row = plan.restricted(slice(-1, None), slice(None))
            _check_channels(row(like, like[..., -1:]), like)
        if findings(description.kernel, plan.geometry).is_random:
            raise ValueError(
                f"kernel is this {type(description.kernel).__name__}, which is random, so it "
                "defines no one equation. Turn dropout off, with eval() on that part."
            )
        self._shape = row_shape(plan, like) if description.is_linear_after_g else None
        self.plan = plan = select_repeated(plan, like, error)
        course = None if description.is_linear_after_g else functools.partial(plan.course, like)
        super().__init__(plan, is_linear=description.is_linear, course=course)
        self.is_approximate = plan.usual.is_approximate or (
            plan.geometry.tolerance is not None and plan.course(like).is_approximate
        )
        self._like, self._sums_left = like, math.inf  # before the kernel is stored
        self._tracks = torch.is_grad_enabled()
        if stores and self._shape is not None:
            self._sums_left = sums_before_storing(plan, like, math.prod(self._shape) * points)
        if self._sums_left == 0:
            self._next_plan()
        # That of `matrices.jacobian`.
        self.dense_shape = (batch, 1, channels * points, channels * points)
        if self._shape is not None and self.is_linear:
            samples = self._shape[0]
            self.dense_shape = (
                (samples, self._shape[3], points, points)
                if len(self._shape) == 4
                else (samples, *self.dense_shape[1:])
            )

    def __call__(self, u: Tensor) -> Tensor:
        out = self._next_plan()(u)
        _check_channels(out, u)
        return out

    def derivative(self, u: Tensor, image: Tensor, *, at_any_cost: bool = False) -> Map:
        if self._shape is None:
            return super().derivative(u, image, at_any_cost=at_any_cost)
        products = self.derivatives(u)
        return lambda v: products(v[:, None])[:, 0]

    def derivatives(self, u: Tensor, step: Tensor | None = None) -> Map:
        """The same for (batch, directions, channels, points). Unless the kernel is linear after g,
        it takes central differences over `step`.
        """
        if step is not None:
            product = self.central_derivative(u, step)
            return lambda v: torch.stack([product(one) for one in v.unbind(1)], 1)
        slopes = None if self.plan.description.g is None else pointwise_slopes(self.plan, u)
        is_scalar = self._shape is not None and self._shape[3:] == (1,)

        def products(v: Tensor) -> Tensor:
            if slopes is not None and slopes.shape[2:] == (1, 1):
                v = v * slopes[:, None, None, :, 0, 0]
            elif slopes is not None:
                v = torch.einsum("bnoc,bdcn->bdon", slopes, v)
            if is_scalar:  # the directions are more channels, which share the kernel's evaluation
                return self._next_plan().after_g(v.flatten(1, 2), u).unflatten(1, v.shape[1:3])
            return torch.stack([self._next_plan().after_g(one, u) for one in v.unbind(1)], 1)

        return products

    def _next_plan(self) -> Plan:
        if self._sums_left == 0:
            with torch.set_grad_enabled(self._tracks):
                matrix = kernel_matrix(self.plan, self.plan.pointwise(self._like))
            self.plan = StoredPlan(self.plan, matrix)
        self._sums_left -= 1
        return self.plan

    def check_dense(self) -> None:
        if math.prod(self.dense_shape) > MOST_DENSE:
            raise ValueError(
                f"method is 'direct', which would store matrices of shape {self.dense_shape}, "
                "more than 2**28 numbers. Use method='gmres', or a smaller batch."
            )


class ComplexKernel(TypeError):
    """`solve` answers it by making a linear equation complex."""


def _check_channels(out: Tensor, u: Tensor) -> None:
    if out.is_complex():
        raise ComplexKernel(
            f"kernel gives {out.dtype}, but only `solve` takes a complex kernel, and only a linear "
            "one. Make the real and imaginary parts channels of a real kernel."
        )
    if out.shape[1] != u.shape[1]:
        raise ValueError(
            f"kernel maps {u.shape[1]} channels to {out.shape[1]}, but u = f + K(u) needs as many "
            "as it takes. Change the kernel's output, or the function's channels."
        )

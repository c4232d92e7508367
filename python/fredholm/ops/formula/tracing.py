"""Runs a torch function on stand-ins for its arguments, to learn its formula for one pair.

What depends on the queries alone, or on the sources alone, really runs, once for each point and
with autograd as usual. So it may use any of torch. Only where the two sides meet do values become
graphs, by the `rules`.
"""

import numbers
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._common import user_code
from ..._common.nested import tensors_in
from ..._torch_private import (
    is_forward_mode_enabled,
    tensor_without_memory,
    untraced,
    without_subclasses,
)
from ..dispatch.torch_state import is_inside_compiled_call, may_vary
from .columns import Columns, Untraceable
from .graph import Node
from .integers import WHOLE, check_whole
from .rules import IN_PLACE, POINTWISE, RULES, VIEWS, Pairwise, is_of_features, named
from .special import called

MOST_NODES = 2048
_AXES = {"query": 1, "source": 2}
_PRECISIONS = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_PROPERTIES = ("dtype", "device", "ndim", "layout", "is_cpu", "is_cuda", "is_mps", "is_nested")
_FACTS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.dim, Tensor.is_complex, Tensor.is_floating_point),
    *(torch.is_complex, torch.is_floating_point),
}
_SIZES = {Tensor.shape.__get__, Tensor.size, Tensor.__len__}  # type: ignore[attr-defined]
QUESTIONS = _FACTS | _SIZES
_FACTORIES = {
    Tensor.new_empty,
    Tensor.new_full,
    Tensor.new_ones,
    Tensor.new_tensor,
    Tensor.new_zeros,
}
_CONVERSIONS = {Tensor.to, Tensor.type_as}
_PRODUCTS = set(named("linear matmul"))
_COPIES = {Tensor.clone, Tensor.to, Tensor.double, *VIEWS}
_DETACHING = set(named("detach detach_ data"))


class ReadsSizes(Untraceable):
    """With the sizes of both sides, a function could allocate a number for every pair."""


class Traced(Tensor):
    """A tensor without memory. Its `value` is one side's real tensor, or a formula for pairs."""

    owner: "Trace"
    value: Tensor | Pairwise
    side: str | None
    has_views: bool  # whether another tensor would see a change in place

    # These spare the rules a dispatch for each question.
    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value.dtype

    def dim(self) -> int:
        return self.value.nodes.ndim if isinstance(self.value, Pairwise) else self.value.dim()

    def is_complex(self) -> bool:
        return self.value.dtype.is_complex

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_inside_compiled_call():
            raise Untraceable("it is wrapped in torch.compile")
        given = list(tensors_in((args, kwargs)))
        traced = [t for t in given if isinstance(t, Traced)]
        if any(t.owner.is_over for t in traced):
            return func(*map(_kept, args), **{k: _kept(t) for k, t in (kwargs or {}).items()})
        trace = traced[0].owner
        try:
            return trace.call(func, args, kwargs or {}, given)
        except Untraceable as reason:
            trace.failure = trace.failure or reason  # in case the function catches it
            raise

    @classmethod
    def __torch_dispatch__(cls, func: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise Untraceable(f"it calls {func} from compiled code")


class Trace:
    """Tensors are (samples, queries, sources, *features), and each of the first three may be 1."""

    def __init__(self, columns: Columns, *, may_read_sizes: bool) -> None:
        self.columns, self._may_read_sizes = columns, may_read_sizes
        self.failure: Untraceable | None = None
        self.is_over = False
        self._given_out: list[weakref.ref[Traced]] = []
        self.computes_gradients = False  # whether a side does more than copy what needs them
        self.detaches = False  # whether derivatives miss a part of how the value changes
        self.may_mix = False  # whether a side runs a function that could read its other points
        self._modes = _gradient_modes()
        self._lifted: dict[int, tuple[Tensor, Any]] = {}
        self._viewed: set[str | None] = set()  # the sides of which there is a view for all pairs
        self._spent, self._samples = 0, 1

    def argument(self, side: str, t: Tensor | None) -> Traced | None:
        """For (1 or samples, points, features)."""
        return None if t is None else self._wrapped(t.unsqueeze(3 - _AXES[side]), side)

    def result(self, function: Callable[..., Any], args: Sequence[Any]) -> Pairwise:
        try:
            out = function(*args)
            if self.failure is not None:
                raise self.failure
            return Pairwise(self.nodes(out, max(4, out.dim())), out.dtype)
        except (Untraceable, torch.OutOfMemoryError):
            raise
        except Exception as error:  # if the function itself is at fault, its tiles raise it again
            raise self.failure or Untraceable(f"tracing it raised {error!r}") from error
        finally:
            self.failure, self.is_over = None, True

    def check_released(self) -> None:
        """Call it once the arguments are gone. What a function keeps for later must be real."""
        if any(one() is not None for one in self._given_out):
            raise Untraceable("it keeps a tensor for later, in an attribute or by checkpoint")

    def call(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        if func in _FACTS or (func in _SIZES and self._may_read_sizes):
            with without_subclasses():
                return func(*args, **kwargs)
        if func in _SIZES:
            raise ReadsSizes("it reads the sizes of its arguments")
        if self.failure is not None:
            raise self.failure
        if _gradient_modes() != self._modes:
            raise Untraceable("it uses no_grad, enable_grad or a custom autograd function")
        self.detaches |= func in _DETACHING
        if func is Tensor.to and len(args) == 2 and args[1] is args[0].dtype and not kwargs:
            return args[0]
        if func in _CONVERSIONS and not isinstance(args[0], Traced):  # as in `weight.to(x)`
            return func(*map(_blank, args), **{name: _blank(t) for name, t in kwargs.items()})
        if func in _FACTORIES:
            return func(_blank(args[0]), *args[1:], **kwargs)
        if (side := self._only_side(func, given)) is not None:
            out = self._on_one_side(func, args, kwargs, side)
            if out is not None:
                return out
        return self._on_pairs(func, args, kwargs, given)

    def nodes(self, operand: Any, rank: int) -> Any:
        """A tensor or a number as an array of that rank, whose first three sizes are 1."""
        if isinstance(operand, numbers.Complex):
            number = operand if isinstance(operand, numbers.Real) else complex(operand)
            return np.full((1,) * rank, self.columns.number(number), dtype=object)  # type: ignore[arg-type]
        t = operand.value if isinstance(operand, Traced) else operand
        if isinstance(t, Pairwise):
            if t.nodes.ndim != rank:
                raise Untraceable("it broadcasts an axis of points against one of features")
            return t.nodes
        if t.dim() == 0 and t.is_cpu and not may_vary(t):
            return self.nodes(t.item(), rank)
        if not isinstance(operand, Traced) or t.dim() != rank:
            return self._leaves(t[(None,) * (rank - t.dim())], is_scalar=t.dim() == 0)
        if id(t) not in self._lifted:
            self._lifted[id(t)] = (t, self._leaves(_unexpanded(t), is_scalar=False))
        return self._lifted[id(t)][1]

    def spend(self, operations: int) -> None:
        self._spent += operations
        if self._spent > MOST_NODES:
            raise Untraceable(f"it takes more than {MOST_NODES} operations for each pair")

    def _leaves(self, t: Tensor, *, is_scalar: bool) -> Any:
        if t.device != self.columns.like.device and not is_scalar:
            raise Untraceable(f"it reads a tensor on {t.device}")
        side = "query" if t.shape[1] > 1 else "source"
        points = t.squeeze(3 - _AXES[side])
        if (
            points.dim() == t.dim()
            or points.shape[1] not in (1, self.columns.counts[side])
            or len(t) not in (1, len(self.columns.like))
        ):
            raise Untraceable(f"it reads a tensor of shape {tuple(t.shape)}, with a value per pair")
        if not is_scalar:
            self._needs(t.dtype if t.dtype not in WHOLE[1:] else torch.float64)
        self._samples = max(self._samples, len(t))
        own = points.reshape(*points.shape[:2], -1).clone()  # the function may change it later
        return self.columns.add(side, own).reshape(1, 1, 1, *t.shape[3:])

    def _needs(self, dtype: torch.dtype) -> None:
        if dtype not in _PRECISIONS and dtype not in WHOLE:
            raise Untraceable(f"it computes in {dtype}")
        if dtype in (torch.float64, torch.complex128):
            self.columns.dtype = torch.float64

    def _only_side(self, func: Any, given: list[Tensor]) -> str | None:
        """The side on which all of them lie. A tensor from outside may hold one value per point."""
        traced = [t for t in given if isinstance(t, Traced)]
        side = traced[0].side
        if side is None or any(t.side != side for t in traced):
            return None
        if func in _PRODUCTS and given[0].dim() > 3 and all(t.dim() <= 2 for t in given[1:]):
            return side  # a layer's width may equal the number of points
        other = "source" if side == "query" else "query"
        place, count = _AXES[other] - traced[0].dim(), self.columns.counts[other]
        for t in given:
            if not isinstance(t, Traced) and t.dim() >= -place > 0 and t.shape[place] == count > 1:
                return None
        return side

    def _on_one_side(self, func: Any, args: Any, kwargs: dict[str, Any], side: str) -> Any:
        is_in_place = func in IN_PLACE or user_code.is_in_place(func, kwargs)
        if is_in_place and side in self._viewed:
            raise Untraceable(f"it uses {_name(func)} in place after a view for all pairs")
        is_pick = func is Tensor.__getitem__ and is_of_features(args[0], args[1])
        self.may_mix |= not (is_pick or func in POINTWISE or func in _CONVERSIONS)
        out = called(func, _real(args), {name: _real(t) for name, t in kwargs.items()})
        if out is None and func is Tensor.__setitem__ and isinstance(args[0], Traced):
            out = args[0].value
        results = list(out) if isinstance(out, tuple | list) else [out]
        if not all(isinstance(t, Tensor) for t in results) or func is Tensor.requires_grad_:
            raise Untraceable(f"it uses {_name(func)}")
        counts = tuple(self.columns.counts.values())
        if min(counts) > 1 and any(
            t.shape[1:3] == counts and t.stride(1) * t.stride(2) for t in results
        ):
            raise Untraceable(f"{_name(func)} makes a tensor with a value per pair")
        if min(counts) > 1 and any(t.shape[1:3] == counts for t in results):
            return None  # a view for all pairs, on which nothing may really run
        if is_in_place or (isinstance(args[0], Traced) and out is args[0].value):
            self._lifted.clear()  # it may have changed in place
        if func not in _COPIES and any(t.is_floating_point() and may_vary(t) for t in results):
            self.computes_gradients = True
        wrapped = [self._wrapped(t, side) for t in results]
        return type(out)(wrapped) if isinstance(out, tuple | list) else wrapped[0]

    def _on_pairs(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        kwargs = dict(kwargs)
        is_in_place = kwargs.pop("inplace", False) or func in IN_PLACE
        rule = RULES.get(IN_PLACE.get(func, func))
        if rule is None or kwargs.pop("out", None) is not None:
            raise Untraceable(f"it uses {_name(func)} on values that depend on both points")
        check_whole(self.columns, func, args, kwargs, given)
        first = args[0] if args and isinstance(args[0], Traced) else None
        if is_in_place and (first is None or first.side is not None or first.has_views):
            raise Untraceable(f"it uses {_name(func)} in place on a view or on one point's values")
        try:
            out = rule(self, *args, **kwargs)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise Untraceable(f"it uses {_name(func)} in a way that is not fused") from error
        if isinstance(out, Tensor):  # the rule has called other functions
            return out
        if is_in_place:
            assert first is not None and isinstance(first.value, Pairwise)
            if (out.nodes.shape, out.dtype.is_complex) != (
                first.value.nodes.shape,
                first.is_complex(),
            ):
                raise Untraceable(f"{_name(func)} changes a shape or a dtype in place")
            first.value = out._replace(dtype=first.dtype)
            return first
        is_view = func in VIEWS
        for t in given if is_view else ():
            if isinstance(t, Traced):
                t.has_views = True
                self._viewed.add(t.side)
        if isinstance(out, Pairwise):
            return self._wrapped(out, None, has_views=is_view)
        return type(out)([self._wrapped(one, None, has_views=is_view) for one in out])

    def _wrapped(
        self, value: Tensor | Pairwise, side: str | None, *, has_views: bool = False
    ) -> Traced:
        if isinstance(value, Pairwise):
            self._needs(value.dtype)
            shape = (self._samples, *self.columns.counts.values(), *value.nodes.shape[3:])
            device = self.columns.like.device
        else:
            shape, device = value.shape, value.device
        out = tensor_without_memory(Traced, shape, dtype=value.dtype, device=device)
        out.owner, out.value, out.side, out.has_views = self, value, side, has_views
        self._given_out.append(weakref.ref(out))
        return out


def formula_of(
    function: Callable[[Tensor], Tensor], argument: Node, dtype: torch.dtype
) -> tuple[Node, list[float]]:
    """For a function of one number. Also gives the numbers that the formula reads."""
    with untraced():
        columns = Columns(1, 1, torch.empty(1, 0, dtype=dtype, device="cpu"))
        trace = Trace(columns, may_read_sizes=True)
        given = trace._wrapped(Pairwise(np.full((1, 1, 1, 1), argument), dtype), None)
        return trace.result(function, [given]).nodes.item(), list(columns.numbers)


def _gradient_modes() -> tuple[bool, bool]:
    """A custom autograd function turns off both, so it shows under `no_grad` too."""
    return torch.is_grad_enabled(), is_forward_mode_enabled()


def _unexpanded(t: Tensor) -> Tensor:
    """One side's tensor, without the view that repeats it for the other side's points."""
    if t.shape[1] > 1 and t.shape[2] > 1 and 0 in t.stride()[1:3]:
        return t[:, :1] if t.stride(1) == 0 else t[:, :, :1]
    return t


def _real(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_real, value))
    return value.value if isinstance(value, Traced) else value


def _blank(value: Any) -> Any:
    """In place of a stand-in of which only the dtype and the device are read."""
    if not isinstance(value, Traced):
        return value
    return torch.empty(0, dtype=value.dtype, device=value.device)


def _kept(value: Any) -> Any:
    """A stand-in that outlives its trace acts as its real tensor, if it has one."""
    if type(value) in (tuple, list):
        return type(value)(map(_kept, value))
    if not (isinstance(value, Traced) and value.owner.is_over):
        return value
    if isinstance(value.value, Pairwise):
        raise RuntimeError(
            "This tensor has no values, because a kernel's function kept it while it was traced. "
            "Call the function yourself to see its values on pairs of points."
        )
    return value.value


def _name(func: Any) -> str:
    """A property arrives as its getter."""
    name = getattr(func, "__name__", str(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name.strip("_")

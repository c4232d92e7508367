"""Takes a kernel's |x - y|² and x·y over many coordinates as products of matrices.

Between x - y, or x * y, and the sum over the last axis, the kernel gets a blank of the right shape.
Any other use of a blank raises `Unrecognised`, and the kernel must then be called as written.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._common.checks import holds_without_waiting, is_readable
from ..._common.nested import tensors_in
from ..dispatch.torch_state import may_vary
from ..distance.lp import lp_distances
from ..formula.rules import named

FEWEST_COORDINATES = 40

_DIFFERENCES, _PRODUCTS = set(named("sub __sub__")), set(named("mul __mul__ __rmul__"))
_QUOTIENTS, _POWERS = set(named("div __truediv__")), set(named("pow __pow__"))
_SQUARES, _SUMS, _MEANS = (set(named(name)) for name in ("square", "sum", "mean"))
_NORMS = {Tensor.norm, torch.norm, torch.linalg.norm, torch.linalg.vector_norm}
_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "requires_grad")
_QUESTIONS = {Tensor.dim, Tensor.size, *[getattr(Tensor, name).__get__ for name in _ATTRIBUTES]}


class Unrecognised(Exception):
    pass


class _Terms(NamedTuple):
    """scale (x - y), its square, or scale x y, for (queries, d) and (sources, d)."""

    x: Tensor
    y: Tensor
    kind: str
    tracks: bool  # a custom autograd function would get the blank without a gradient
    scale: Tensor

    def total(self, *, is_rooted: bool) -> Tensor:
        if self.kind == "product":
            return (self.x * self.scale) @ self.y.T
        x, y, scale = self.x.detach(), self.y.detach(), self.scale.detach()
        largest = scale.abs().amax().clamp(min=torch.finfo(x.dtype).tiny)
        lengths = lp_distances(x, y, (scale / largest).square().expand(x.shape[1]), 2) * largest
        if not any(map(may_vary, (self.x, self.y, self.scale))):
            return lengths if is_rooted else lengths.square()
        if x.dtype == torch.float64:
            raise Unrecognised
        # The derivatives are those of the expanded square, which keeps its digits in float64.
        origin = y.mean(0, dtype=torch.float64)
        a, b = ((t - origin) * self.scale for t in (self.x, self.y))
        own, other = a.square().sum(1, keepdim=True), b.square().sum(1)
        expanded = torch.addmm(own, a, b.T, alpha=-2) + other
        squares = lengths.square() + (expanded - expanded.detach()).to(x.dtype)
        return squares.where(squares != 0, 1).sqrt() * (squares != 0) if is_rooted else squares


class InProducts(TorchFunctionMode):
    """For one call of a kernel, in `run`. `width` is its widest tensor's for each pair."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._nan, self._pairs, self.width = like.new_full((), torch.nan), (0, 0), 0
        self._blanks: dict[int, tuple[Tensor, _Terms]] = {}

    def run(self, kernel: Callable[..., Tensor], *args: Any) -> Tensor:
        with self:
            out = kernel(*args)
        if self._is_blank(out):
            raise Unrecognised
        return out

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _QUESTIONS:
            return func(*args, **kwargs)
        if self._blanks and any(map(self._is_blank, tensors_in((args, kwargs)))):
            out = self._continued(func, args, kwargs)
        elif (func in _DIFFERENCES or func in _PRODUCTS) and not kwargs and self._are_sides(*args):
            out = self._begun("gap" if func in _DIFFERENCES else "product", *args)
        else:
            out = func(*args, **kwargs)
        if isinstance(out, _Terms):
            blank = self._nan.expand(1, len(out.x), len(out.y), out.x.shape[1])
            self._blanks[id(blank)], self._pairs = (blank, out), (len(out.x), len(out.y))
            return blank
        for t in tensors_in(out):
            if t.shape[1:3] == self._pairs:
                self.width = max(self.width, len(t) * t.shape[3:].numel())
        return out

    def _is_blank(self, t: Any) -> bool:
        is_plain = isinstance(t, Tensor) and t.layout == torch.strided and is_readable(t)
        return is_plain and t.data_ptr() == self._nan.data_ptr()

    def _are_sides(self, *both: Any) -> bool:
        if not all(isinstance(t, Tensor) and t.dim() == 4 and len(t) == 1 for t in both):
            return False
        a, b = both
        is_alike = a.dtype == b.dtype == self._nan.dtype and a.shape[3] == b.shape[3]
        is_outer = 1 == a.shape[2] == b.shape[1] or 1 == a.shape[1] == b.shape[2]
        return is_alike and is_outer and a.shape[3] >= FEWEST_COORDINATES and a.shape != b.shape

    def _begun(self, kind: str, a: Tensor, b: Tensor) -> _Terms:
        """The sign of a gap never shows."""
        x, y = (a, b) if 1 == a.shape[2] == b.shape[1] else (b, a)
        return _Terms(x[0, :, 0], y[0, 0], kind, torch.is_grad_enabled(), x.new_ones(()))

    def _continued(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | _Terms:
        first, *rest = args[::-1] if func in _PRODUCTS and id(args[0]) not in self._blanks else args
        if id(first) not in self._blanks:
            raise Unrecognised
        terms = self._blanks[id(first)][1]
        if terms.tracks != torch.is_grad_enabled():
            raise Unrecognised
        if func in _SUMS or func in _MEANS or func in _NORMS:
            return _reduced(func, terms, rest, kwargs)
        if kwargs:
            raise Unrecognised
        is_square = func in _SQUARES or (
            func in _POWERS and type(rest[0]) is not Tensor and rest == [2]
        )
        if terms.kind == "gap" and (is_square or (func in _PRODUCTS and rest[0] is first)):
            return terms._replace(kind="square")
        if (func in _PRODUCTS or func in _QUOTIENTS) and _is_scale(rest[0], terms.x):
            if terms.kind == "square":
                return terms._replace(scale=terms.scale * _root(func, rest[0], terms.x))
            return terms._replace(scale=func(terms.scale, rest[0]).flatten())
        raise Unrecognised


def _is_scale(value: Any, x: Tensor) -> bool:
    if not isinstance(value, Tensor):
        return type(value) in (int, float)
    is_vector = value.dim() <= 4 and value.shape[:-1].numel() == 1
    return is_vector and value.numel() in (1, x.shape[1]) and torch.result_type(x, value) == x.dtype


def _root(func: Any, factor: Tensor | float, x: Tensor) -> Tensor:
    """What a gap is multiplied by, where its square gets this factor or divisor."""
    given = func(x.new_ones(()), factor).flatten()
    if not holds_without_waiting((given > 0) & given.isfinite()):
        raise Unrecognised
    return given.sqrt()


def _reduced(func: Any, terms: _Terms, rest: list[Any], kwargs: dict[str, Any]) -> Tensor:
    is_norm = func in _NORMS
    names = ("p", "dim", "keepdim") if is_norm else ("dim", "keepdim")
    options = {
        k: v for k, v in (dict(zip(names, rest, strict=False)) | kwargs).items() if v is not None
    }
    dim, keepdim = options.pop("dim", None), options.pop("keepdim", False)
    is_euclidean = options.pop("p", options.pop("ord", 2)) in (2, "fro")
    if options or dim not in (-1, 3) or not is_euclidean or is_norm != (terms.kind == "gap"):
        raise Unrecognised
    total = terms.total(is_rooted=is_norm)[None]
    total = total / terms.x.shape[1] if func in _MEANS else total
    return total[..., None] if keepdim else total

"""So few pairs that one call of the kernel on all of them takes less than the way to a fused op."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...._common.checks import in_precision
from ...._common.nested import tensors_in
from ....domains.padding import filled
from ....kernels.description import Description
from ....kernels.kernel import Kernel
from ...dispatch import paths
from ...formula.rules import named
from ...formula.special import WithDerivatives
from ...formula.tracing import QUESTIONS
from ...pairs import Pairs
from ..reductions import finished
from ..sides import Side
from ..tiled import check_features
from .base import Course, Plan
from .formula import FormulaPlan
from .stored import StoredPlan, applied

_POWERS = set(named("pow __pow__"))
_SMOOTH = {
    *named("add sub mul div neg square exp sin cos tanh sigmoid sum linear matmul"),
    *named("__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __neg__"),
    *named("__getitem__ clone to expand reshape unsqueeze stack cat tolist numel"),
    *QUESTIONS,
}


class _Delicate(Exception):
    pass


class Watcher(WithDerivatives):
    """A formula has derivatives where torch gives NaN or 0, as behind a `where` or for the root of
    a squared distance. So only smooth functions may meet a gradient here.
    """

    is_delicate = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SMOOTH or (func in _POWERS and _is_natural(args[-1] if args else None)):
            return func(*args, **(kwargs or {}))
        if torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in((args, kwargs))):
            self.is_delicate = True
        return super().__torch_function__(func, types, args, kwargs)


def _is_natural(exponent: Any) -> bool:
    return type(exponent) is int and exponent > 0


class DensePlan(Plan):
    """For all pairs, on the CPU. Autograd keeps what it needs of them."""

    usual = Course("dense", sums_per_matrix=1)

    def course(self, u: Tensor, u_query: Tensor | None = None) -> Course:
        try:
            self._dense(self.pointwise(u), u if u_query is None else u_query)
        except _Delicate:
            return self._traced().course(u, u_query)
        if self.description.is_linear_after_g:
            return self.usual
        return self.usual._replace(forward_mode=self._traced().course(u, u_query).forward_mode)

    def after_g(self, values: Tensor, u_query: Tensor) -> Tensor:
        try:
            out = self._dense(values, u_query)
        except _Delicate:
            return self._traced().after_g(values, u_query)
        paths.record("kernel_integral", "dense")
        return out

    def whole_matrix(self, values: Tensor) -> Tensor | None:
        try:
            return self._matrix(values)
        except _Delicate:
            return None

    def stored(self, like: Tensor) -> Plan | None:
        """For a kernel that stays as it is, unless it is random. The result does not hold it."""
        if not self.description.is_linear:
            return None
        before, is_tracking = torch.get_rng_state(), torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_tracking):
            matrix = self.whole_matrix(like.flatten(2))
        if matrix is None or matrix.requires_grad or not torch.equal(before, torch.get_rng_state()):
            return None
        blank = Plan(Description(Kernel()), self.geometry, self.precision, self.why_exact)
        return StoredPlan(blank, matrix)

    def _traced(self) -> Plan:
        return FormulaPlan(self.description, self.geometry, self.precision)

    def _dense(self, values: Tensor, u_query: Tensor) -> Tensor:
        k = self._matrix(values)
        return super().after_g(values, u_query) if k is None else applied(k, values)

    def _matrix(self, values: Tensor) -> Tensor | None:
        description, geometry = self.description, self.geometry
        is_linear = (
            description.is_ours and description.is_linear_after_g and geometry.reduce == "sum"
        )
        has_all = geometry.queries.present is None and geometry.sources.present is None
        if not (is_linear and has_all and geometry.volume is None) or description.is_on_parts:
            return None
        description.kernel._check_suits(values, geometry.dimension)
        x, y = geometry.coordinates(values.dtype)
        x, y, weights = x.unsqueeze(2), y.unsqueeze(1), geometry.sources.weights.unsqueeze(1)
        shape = (len(values), x.shape[1], y.shape[2])
        k = self._values(values.dtype, x, y, None, None)
        k = check_features(k, x, y, shape, values.shape[1], multiplies=True)
        k = k * (weights if k.dim() == 4 else weights[..., None])
        return k if k.shape[1] == shape[1] else k.expand(-1, shape[1], *k.shape[2:])

    def _values(self, dtype: torch.dtype, x: Tensor, y: Tensor, *u: Tensor | None) -> Tensor:
        profile = self.description.profile
        if profile is not None and profile.name is not None:  # ours, which changes no argument
            y = y if self.geometry.box is None else self.geometry.box.image(x, y)
            return in_precision(self.description.kernel.forward(x, y), dtype)
        k = self.on_pairs(dtype, watcher := Watcher())(x, y, *u)
        if watcher.is_delicate:
            raise _Delicate
        return k

    def _sum(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        assert sources.u is not None
        function, m = functools.partial(self._values, sources.u.dtype), queries.points.shape[1]
        own, other = (Side(filled(s.points, s.present), *s[1:]) for s in (queries, sources))
        out = self._tile_sum(function)(pairs.tile(slice(None), m, own.points.device), own, other)
        return (out if self.reduction is None else finished(self.reduction, out)).expand(-1, m, -1)

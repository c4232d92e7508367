"""A kernel of x - y on a lattice, as a convolution with the table of its values."""

import copy
import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._common import constants
from ...._common.checks import holds_without_waiting, is_fixed
from ...convolution.op import convolution
from ...dispatch import paths
from ...dispatch.torch_state import is_eager
from ...pairs import Pairs
from ..gap_forms import GapForm
from ..gap_tables import Table, axes_of, quick_length, values_on
from ..lattices import Lattice
from ..matrices import kernel_matrix
from ..near.correction import Stencil
from ..sides import Side
from .base import Course, ForwardMode, Plan, Shortcut


class FFTPlan(Shortcut):
    usual = Course("fft", sums_per_matrix=math.inf, forward_mode=ForwardMode.FUSED)

    def __init__(self, exact: Plan, lattice: Lattice, form: GapForm, table: Table) -> None:
        super().__init__(exact)
        self._lattice, self._form, self._table = lattice, form, table
        self.why_exact, self._is_checked = None, True
        if isinstance(stencil := exact.geometry.correction, Stencil):
            self.near = stencil.rest()

    @staticmethod
    def of(exact: Plan, lattice: Lattice, form: GapForm, like: Tensor) -> Plan:
        """`exact` serves if the kernel is not finite at some gap, which no pair may have."""
        geometry = exact.geometry
        stencil = geometry.correction.inner if isinstance(geometry.correction, Stencil) else None
        axes = axes_of(lattice, geometry.box and geometry.box.periods, _tie(geometry.keys))
        if geometry.alpha is not None:
            table = Table.of(_with_product_weights(exact, like.flatten(2)), like.dtype)
        else:
            key = (form.name, axes, like.dtype, like.device, stencil is None or _content(stencil))
            is_kept = form.name is not None and key[-1] and is_eager()
            if not is_kept or (table := constants.recall(key)) is None:
                is_tracking = torch.is_grad_enabled()
                with torch.inference_mode(False), torch.set_grad_enabled(is_tracking):
                    table = Table.of(values_on(form, axes, stencil, like.device), like.dtype)
                if is_kept and table is not None:
                    constants.remember(key, table, like.device)
        return exact if table is None else FFTPlan(exact, lattice, form, table)

    def unchecked(self, dtype: torch.dtype | None = None) -> "FFTPlan":
        """One FFT, in that precision. Its errors are small only beside the whole result."""
        plan = copy.copy(self)
        if dtype is not None:
            plan._table = self._table._replace(values=self._table.values.to(dtype))
        plan._is_checked, plan.usual = False, self.usual._replace(is_approximate=True)
        return plan

    def deviation(self, u: Tensor) -> Tensor:
        errors = self(u) - FFTPlan(self.exact, self._lattice, self._form, self._table)(u)
        return (errors.double().square() * self.geometry.queries.weights.mT).sum((1, 2)).sqrt()

    def _posed(self, values: Tensor, u_query: Tensor) -> tuple[Side, Side, Pairs]:
        return self.geometry.queries, self.geometry.sources.holding(values), self.geometry.keys

    def _sum(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        assert sources.u is not None
        u = sources.u.mT
        paths.record("kernel_integral", "fft")
        if pairs.query_keys is None:
            return self._convolved(u * sources.weights.mT).mT
        if holds_without_waiting(u.sum().isfinite()):
            return self._causal(u).mT
        is_bad = ~u.isfinite()
        is_reached = self._reached(is_bad.any(1, keepdim=True) if self._form.is_matrix else is_bad)
        return (self._causal(u.where(~is_bad, 0)) + torch.where(is_reached, torch.nan, 0.0)).mT

    def _causal(self, u: Tensor) -> Tensor:
        if self.geometry.alpha is not None:  # the first source has no cell before it
            first = self.exact.restricted(slice(None), slice(1))
            start = first._sum(*first._posed(u[..., :1], u)).mT
            return start + self._convolved(pad(u[..., 1:], (1, 0)))
        own, other = self._end_factors
        return self._convolved(u * (self.geometry.sources.weights.mT * other)) * own

    @functools.cached_property
    def _end_factors(self) -> tuple[Tensor | float, Tensor | float]:
        """Of the queries and of the sources. A grid's first and last nodes have other shares."""
        keys, shape = self.geometry.keys.query_keys, self._lattice.sources.shape
        if keys is None or not self.geometry.has_cell_shares or self.geometry.alpha is not None:
            return 1.0, 1.0
        own, other = keys.new_ones(2, *shape)
        for axis, count in enumerate(shape):
            own.select(axis, 0).mul_(2 * keys[0, 0, len(shape) + axis])
            other.select(axis, -1).mul_(2 * keys[0, -1, len(shape) + axis] if count > 1 else 1)
        return own.flatten(), other.flatten()

    def _reached(self, is_bad: Tensor) -> Tensor:
        present = self.geometry.sources.present
        counts = self._lattice.sources.spread(
            (is_bad if present is None else is_bad & present.mT).int()
        )
        is_strict = _tie(self.geometry.keys) == 0
        for axis in range(2, counts.dim()):
            counts = counts.cumsum(axis) - counts * is_strict
        return self._lattice.queries.gathered(counts) * self._end_factors[0] != 0

    def _convolved(self, u: Tensor) -> Tensor:
        (table, samples, groups, parts), form, batch = self._table, self._form, len(u)
        # As (batch, groups, inputs, channels, points).
        if form.is_matrix:
            v = u[:, None, :, None]
        else:
            v = u[:, None, None] if groups == 1 else u.expand(-1, groups, -1)[:, :, None, None]
        if form.right is not None:
            v = (v[:, :, :, None] * form.right[:, None, None, :, None]).flatten(2, 3)
        is_complex, axis = parts == 2 or v.is_complex(), 2 if parts == 2 else 3
        if is_complex:
            v = torch.cat([v.real, v.imag if v.is_complex() else torch.zeros_like(v)], axis)
        v = v.flatten(0, 1) if samples > 1 else v.permute(1, 2, 0, 3, 4).flatten(2, 3)
        _, _, queries, sources = self._lattice
        out = convolution(table, sources.spread(v.to(table.dtype)), queries.shape, self._is_checked)
        out = queries.gathered(out).to(v.dtype)
        out = (
            out.unflatten(0, (batch, -1))
            if samples > 1
            else out.unflatten(2, (batch, -1)).movedim(2, 0)
        )
        out = torch.complex(*out.tensor_split(2, axis)) if is_complex else out
        if form.left is not None:
            out = out.unflatten(2, (-1, form.left.shape[1])) * form.left[:, None, None, :, None]
            out = out.sum(3)
        return out.flatten(1, 3)


def _content(stencil: Tensor) -> bytes | None:
    return (
        stencil.numpy().tobytes()
        if stencil.is_cpu and is_fixed(stencil) and not stencil.requires_grad
        else None
    )


def _tie(keys: Pairs) -> float | None:
    """The last query has a share on all axes, unless the sum is strict."""
    if keys.query_keys is None:
        return None
    return 0.5 * bool(keys.query_keys[0, -1].chunk(2)[1].any())


def _with_product_weights(exact: Plan, like: Tensor) -> Tensor:
    """On equal steps, the last query has the weights of all."""
    values = exact.pointwise(like).detach()
    values = values[:, : values.shape[1] // (1 + exact.description.is_on_parts)]
    last = exact.geometry.part(slice(-1, None), slice(None))
    plain = Plan(exact.description._replace(is_on_parts=False), last, exact.precision)
    k = kernel_matrix(plain, values)[:, 0, 1:].flip(1).movedim(1, -1)
    k = k[:, None, :, None, :, None] if k.dim() == 4 else k[:, :, None, None, None, None]
    return pad(k, (0, quick_length(2 * values.shape[2] - 1) - k.shape[-1]))

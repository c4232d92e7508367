"""Kernels of x - y to a tolerance, by the `gap_sum` op. That also finds cut-offs and low ranks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...dispatch import paths
from ...formula.graph import Node
from ...formula.scalars import Complex, as_complex
from ...formula.tracing import Trace
from ...pairs import Pairs
from ...summation.fast import Declined
from ...summation.gap_kernel import APART
from ...summation.op import gap_sum, why_exact
from ...summation.recognition import GapFormula
from ..geometry import Tolerance
from ..sides import Side, count_samples
from .base import Course, ForwardMode, Plan
from .formula import FormulaPlan, Staged

FAST = Course(
    "multipole", is_approximate=True, sums_per_matrix=math.inf, forward_mode=ForwardMode.FUSED
)


def summed(
    x: Tensor,
    y: Tensor,
    parameters: Tensor | None,
    values: Tensor,
    recipe: str,
    tolerance: Tolerance | None,
) -> Tensor:
    """From (batch, sources, inputs, channels) to (batch, queries, outputs, channels).

    The values may be complex. Samples that share a mesh become channels of one sum.
    """
    if values.is_complex():
        parts = torch.cat([values.real, values.imag], 3)
        return torch.complex(*summed(x, y, parameters, parts, recipe, tolerance).tensor_split(2, 3))
    (batch, _, _, channels), meshes = values.shape, count_samples(x, y, parameters)
    rows = values if meshes != 1 else values.permute(1, 2, 0, 3).flatten(2)[None]
    x, y = x.expand(meshes, -1, -1), y.expand(meshes, -1, -1)
    out = gap_sum(x, y, parameters, rows.to(x.dtype), recipe, *(tolerance or Tolerance(0.0)))
    out = out.to(values.dtype)
    return out if meshes != 1 else out[0].unflatten(2, (batch, channels)).permute(2, 0, 1, 3)


class MultipolePlan(Plan):
    """For a radial profile that the native kernels have."""

    usual = FAST

    def _sum(self, queries: Side, sources: Side, pairs: Pairs) -> Tensor:
        profile = self.description.profile
        assert profile is not None and profile.name is not None and sources.u is not None
        x, y, scale = profile.in_units(queries.points, sources.points)
        if profile.is_isotropic:
            scale = scale[:1]
        else:  # the boxes are cubes, which suit a kernel that is about as wide along each axis
            units = torch.exp2((scale.detach() / scale.detach().max()).log2().round())
            x, y, scale = x * units, y * units, scale / units
        recipe = profile.name + APART * self.geometry.skip_self
        values = (sources.u * sources.weights)[:, :, None]
        return summed(x, y, scale[None], values, recipe, self.geometry.tolerance)[:, :, 0]


class MultipoleFormulaPlan(FormulaPlan):
    """For a linear function, if its trace shows one of x - y."""

    def _of_trace(self, trace: Trace, k: Any, queries: Side, sources: Side, pairs: Pairs) -> Staged:
        if self.geometry.tolerance is None:
            return super()._of_trace(trace, k, queries, sources, pairs)
        try:
            return FAST, self._fast(trace, k, queries, sources)
        except Declined as error:
            reason = str(error)
        course, exact = super()._of_trace(trace, k, queries, sources, pairs)

        def run() -> Tensor:
            paths.record("summation", "exact", reason)
            return exact()

        return course._replace(reason=reason), run

    def _fast(self, trace: Trace, k: Any, queries: Side, sources: Side) -> Callable[[], Tensor]:
        assert sources.u is not None
        is_complex = any(isinstance(z, Complex) for z in k.flat)
        found = GapFormula(
            trace, [part for z in k.flat for part in _parts(z, is_complex=is_complex)]
        )
        if self.geometry.skip_self and not _are_as_given(found, queries, sources):
            raise Declined("skip_self is set, and the kernel does not subtract x and y as they are")
        values = sources.u * sources.weights
        if k.ndim == 2:
            whole = self._by_matrix(found, k.tolist(), values[..., None], is_complex=is_complex)
            return lambda: whole()[..., 0]
        values = values[:, :, None]
        channels = [values] if len(k) == 1 else values.expand(-1, -1, -1, len(k)).split(1, 3)
        each = zip(k, channels, strict=True)
        sums = [self._by_matrix(found, [[z]], own, is_complex=is_complex) for z, own in each]
        return lambda: torch.cat([one() for one in sums], 3)[:, :, 0]

    def _by_matrix(
        self, found: GapFormula, rows: Any, values: Tensor, *, is_complex: bool
    ) -> Callable[[], Tensor]:
        """The real and the imaginary part of a row are two outputs."""
        split = (zip(*[_parts(z, is_complex=is_complex) for z in row], strict=True) for row in rows)
        entries = tuple(part for parts in split for part in parts)
        kernel, tolerance = (
            found.kernel(entries, skips_self=self.geometry.skip_self),
            self.geometry.tolerance,
        )
        assert tolerance is not None
        channels = values[:, 0, 0].numel() // count_samples(found.x, found.y, found.parameters)
        counts = (found.x.shape[1], found.y.shape[1])
        if (reason := why_exact(kernel, found.x, *counts, channels, *tolerance)) is not None:
            raise Declined(reason)

        def run() -> Tensor:
            out = summed(found.x, found.y, found.parameters, values, kernel.recipe(), tolerance)
            return out[:, :, ::2] + 1j * out[:, :, 1::2] if is_complex else out

        return run


def _parts(z: Any, *, is_complex: bool) -> tuple[Node, ...]:
    return (as_complex(z).real, as_complex(z).imag) if is_complex else (z,)


def _are_as_given(found: GapFormula, queries: Side, sources: Side) -> bool:
    """Whether the formula's gap is 0 exactly where x = y."""

    def axes(x: Tensor, y: Tensor) -> list[tuple[Tensor, Tensor]]:
        return list(zip(x.double().unbind(2), y.double().unbind(2), strict=True))

    own, given = axes(found.x, found.y), axes(queries.points, sources.points)
    is_among = (any(all(map(torch.equal, axis, other)) for other in own) for axis in given)
    return len(own) <= len(given) and all(is_among)

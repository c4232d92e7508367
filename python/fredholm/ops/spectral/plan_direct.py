"""The truncated transform: native products with one small table per axis.

The kernels halve their work on tables whose functions are even or odd about the middle node, and
want the even ones first. So they get such functions, and a `Remap` turns the result into the
basis's coefficients. Any wave is a combination of a cosine and a sine about that middle.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._common.checks import working_dtype
from ...bases.trigonometric import Trigonometric
from ..dispatch import backend
from .remap import Remap, Sparse, kronecker, real_rows
from .sampling import Sampling, check_table


class CoreAxis(NamedTuple):
    to_basis: Sparse  # (the basis's functions, these functions)
    even: int | None  # how many come first and are even; None without symmetry
    table: Callable[[], Tensor]  # (nodes, these functions)


def core_axis(sampling: Sampling, axis: int, count: int) -> CoreAxis:
    family, own = sampling.basis._families()[axis]
    if isinstance(family, Trigonometric):
        return _centred_waves(sampling, family, own, axis, count)
    size = family.shape[own]
    mirrored = family._alternates and sampling.spanning_rule(axis) not in (None, "left")
    order = np.r_[0:size:2, 1:size:2] if mirrored else np.arange(size)
    to_basis = Sparse(order, np.arange(size), np.ones(size), (size, size))
    return CoreAxis(
        to_basis,
        (size + 1) // 2 if mirrored else None,
        lambda: sampling.table(axis, count)[:, order],
    )


def _centred_waves(
    sampling: Sampling, family: Trigonometric, own: int, axis: int, count: int
) -> CoreAxis:
    """For the grid's `axis`, which is the axis `own` of its family."""
    x, factors = sampling.nodes(axis, count)
    centre = float(x[0] + x[-1]) / 2
    if sampling.spanning_rule(axis) not in (None, "left"):
        centre = 0.5  # exactly, so that each cosine or sine keeps a single term
    functions, half_cycles, amplitudes = family._waves(own)
    gains = family._gains(own, sampling.spanning_rule(axis), count, sampling.measuring).numpy()
    values = amplitudes * gains[functions] * np.exp(1j * np.pi * np.fmod(half_cycles * centre, 2))
    # Column f is cos(pi f (x - centre)), and column top + f is the sine.
    speeds, top = np.abs(half_cycles), int(np.abs(half_cycles).max()) + 1
    terms = Sparse(
        np.tile(functions, 2),
        np.r_[speeds, top + speeds],
        np.r_[values, 1j * np.sign(half_cycles) * values],
        (family.shape[own], 2 * top),
    ).merged()
    used = np.unique(terms.columns) if len(terms.columns) else np.zeros(1, int)
    to_basis = Sparse(
        terms.rows,
        np.searchsorted(used, terms.columns),
        terms.values,
        (family.shape[own], len(used)),
    )

    def table() -> Tensor:
        sine, speed = (torch.from_numpy(part).double() for part in np.divmod(used, top))
        phase = ((x - centre)[:, None] * speed).fmod(2) - sine / 2
        return torch.cos(math.pi * phase) * factors[:, None]

    return CoreAxis(to_basis, int((used < top).sum()), table)


def direct_cost(axes: Sequence[CoreAxis], nodes: Sequence[int]) -> float:
    """Multiply-adds per channel."""
    cost, size = 0.0, float(math.prod(nodes))
    for axis, count in zip(axes, nodes, strict=True):
        modes = axis.to_basis.shape[1]
        cost += size * modes * (1 if axis.even is None else 0.5)
        size *= modes / count
    return cost


class DirectPlan:
    def __init__(
        self,
        sampling: Sampling,
        axes: Sequence[CoreAxis],
        nodes: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.nodes = tuple(nodes)
        self.modes = tuple(axis.to_basis.shape[1] for axis in axes)
        self.coefficient_shape = sampling.coefficient_shape
        for modes, count in zip(self.modes, nodes, strict=True):
            check_table(modes, count)
        matrix = real_rows(kronecker([axis.to_basis for axis in axes]), sampling.is_complex)
        self.to_basis = Remap(matrix, dtype, device)
        self.from_basis = Remap(matrix.transposed(), dtype, device)
        self.axes: list[tuple[Any, ...]] = []  # the fields of Axis in csrc/spectral/args.h
        for axis, modes, count in zip(axes, self.modes, nodes, strict=True):
            pitch = 16 * (-(-count // 16) | 1)  # an odd number of cache lines uses every cache set
            table = (
                torch.nn.functional.pad(axis.table().T, (0, pitch - count))
                .contiguous()  # first, since nothing would wait for a kernel on this thread
                .to(device, dtype)
            )
            even = modes if axis.even is None else axis.even
            self.axes.append((table, modes, count, pitch, even, axis.even is not None))

    def project(self, u: Tensor) -> Tensor:
        core = _transform(u, (*u.shape[:2], *self.modes), self.axes, 2, expand=False)
        return self.to_basis(core, (*u.shape[:2], *self.coefficient_shape))

    def expand(self, coefficients: Tensor, onto: Tensor | None = None) -> Tensor:
        """It may add its result to a contiguous tensor, in place."""
        leading = coefficients.shape[:2]
        core = self.from_basis(coefficients, (*leading, *self.modes))
        return _transform(core, (*leading, *self.nodes), self.axes, 2, expand=True, onto=onto)

    def expand_leading(self, coefficients: Tensor) -> Tensor:
        """Expands all axes but the last: (batch, *leading nodes, last modes, channels)."""
        batch, channels = coefficients.shape[:2]
        core = self.from_basis(coefficients, (batch, *self.modes, channels), to_last=True)
        return _transform(
            core,
            (batch, *self.nodes[:-1], self.modes[-1], channels),
            self.axes[:-1],
            1,
            expand=True,
        )

    def project_leading(self, term: Tensor) -> Tensor:
        """The transpose of `expand_leading`."""
        batch, channels = term.shape[0], term.shape[-1]
        core = _transform(term, (batch, *self.modes, channels), self.axes[:-1], 1, expand=False)
        return self.to_basis(core, (batch, channels, *self.coefficient_shape), from_last=True)


def _transform(
    x: Tensor,
    shape: Sequence[int],
    axes: Sequence[Any],
    first: int,
    *,
    expand: bool,
    onto: Tensor | None = None,
) -> Tensor:
    """Transforms the axes of `x` from `first` on, one per table."""
    if not axes:
        return x
    x = x.contiguous()
    out = x.new_empty(shape, dtype=working_dtype(x.dtype)) if onto is None else onto
    planes, inner = math.prod(shape[:first]), math.prod(shape[first + len(axes) :])
    backend.call("transform", x, x, out, planes, inner, expand, onto is not None, axes)
    return out

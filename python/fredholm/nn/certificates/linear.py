"""The linear part of a layer, as blocks between orthonormal coordinates."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..._common.user_code import is_exactly
from ...domains import Domain
from ...kernels.kernel import Kernel
from ...ops.coefficients.groups import Groups, groups_of
from ...ops.modules import pinned, snapshot
from ...solvers.direct import by_matrix
from ..finite_rank import FiniteRank
from ..kernel_integral import KernelIntegral
from ..operator_layer import OperatorLayer
from .operators import mode_blocks
from .spaces import MOST_UNKNOWNS, Map, Nodes, Space, Span, noise

_MOST_ENTRIES = 2 * MOST_UNKNOWNS**2


class Part(NamedTuple):
    """Its action on subspaces that it keeps apart. A row's leading index is its channel."""

    matrices: Tensor  # (blocks, rows, columns)
    read: Callable[[Tensor], Tensor]  # one function to (blocks, rows, copies)
    write: Callable[[Tensor], Tensor]  # (blocks, columns, copies) to one function
    copies: int = 1


class Affine:
    """u -> A u + bias, with `bias` as (1, out, *domain.shape)."""

    def __init__(self, parts: list[Part], bias: Tensor) -> None:
        self.parts, self.bias = parts, bias
        self.is_square = all(part.matrices.shape[1] == part.matrices.shape[2] for part in parts)

    @functools.cached_property
    def bounds(self) -> tuple[float, float]:
        return singular_bounds([part.matrices for part in self.parts])

    @functools.cached_property
    def _inverses(self) -> list[Tensor]:
        return [by_matrix(torch.linalg.inv_ex, part.matrices)[0] for part in self.parts]

    def least_on(self, mixing: Tensor) -> float:
        """The lower bound after a matrix over the output channels."""
        mixed = [
            torch.einsum("po,borc->bprc", mixing.to(m.dtype), m.unflatten(1, (mixing.shape[1], -1)))
            for m in (part.matrices for part in self.parts)
        ]
        return singular_bounds([m.flatten(1, 2) for m in mixed])[0]

    def by_channel(self) -> Tensor:
        """All numbers that make each output channel, as (out, any)."""
        rows = [
            part.matrices.unflatten(1, (self.bias.shape[1], -1)).transpose(0, 1)
            for part in self.parts
        ]
        return torch.cat(
            [(torch.view_as_real(r) if r.is_complex() else r).flatten(1) for r in rows], 1
        )

    def weakest(self) -> Tensor:
        """A function on which A has its least singular value."""
        least = [_least_values(part.matrices) for part in self.parts]
        part, values = min(zip(self.parts, least, strict=True), key=lambda pair: pair[1].min())
        block = int(values.argmin())
        vectors = part.matrices.new_zeros(len(values), part.matrices.shape[2], part.copies)
        vectors[block] = null_vector(part.matrices[block])[:, None] * noise(vectors, part.copies)
        return part.write(vectors)

    def solve(self, z: Tensor) -> Tensor:
        """The u with A u + bias = z, if A is square."""
        pieces = [
            part.write(inverse @ part.read(z - self.bias))
            for part, inverse in zip(self.parts, self._inverses, strict=True)
        ]
        return torch.stack(pieces).sum(0)


def null_vector(matrix: Tensor) -> Tensor:
    """The unit vector with the least image."""
    return torch.linalg.svd(matrix, full_matrices=len(matrix) < matrix.shape[1]).Vh[-1].conj()


def singular_bounds(blocks: list[Tensor]) -> tuple[float, float]:
    """The least is lowered by its own error, so that it is above 0 only for an injective map."""
    least, most = math.inf, 0.0
    for matrices in blocks:
        if matrices.shape[-2] == 0:
            return 0.0, math.inf
        values = torch.linalg.svdvals(matrices)
        is_wide = matrices.shape[-2] < matrices.shape[-1]
        least, most = (
            min(least, 0 if is_wide else float(values.min())),
            max(most, float(values.max())),
        )
    return max(0.0, least - 1e-12 * most), most


def _least_values(matrices: Tensor) -> Tensor:
    return torch.linalg.svdvals(matrices)[:, -1] * (matrices.shape[1] >= matrices.shape[2])


def is_linear(integral: nn.Module, space: Space) -> bool:
    if is_exactly(integral, FiniteRank):
        return True
    if not is_exactly(integral, KernelIntegral) or not integral.kernel._is_linear:
        return False
    if integral.reduce not in ("sum", "mean"):
        return False
    description = integral.kernel._describe()
    is_known = description.is_ours and not description.is_singular
    return is_known or _ignores_u(integral.kernel, space)


def _ignores_u(kernel: Kernel, space: Space) -> bool:
    """A subclass or a hook is handed u(y) too. A tensor without values shows whether it looks."""
    x, formula = space.domain._coordinates(space.like)[:, :2], pinned(kernel)
    u = noise(x, 1, 1, x.shape[1], space.channels)
    try:
        blind, seeing = (formula(x[:, :, None], x[:, None], None, t) for t in (u.to("meta"), u))
    except (RuntimeError, TypeError):
        return False
    return not blind.is_meta and torch.allclose(blind, seeing, rtol=0, atol=0, equal_nan=True)


def affine_of(layer: nn.Module, space: Space) -> Affine | None:
    """For a linear layer without an activation. None if it is too large."""
    domain = space.domain
    bias = domain._masked(layer(space.like.new_zeros(1, space.channels, *domain.shape), domain))
    linear = linear_map(layer, domain)
    parts = _on_modes(layer, linear, space, bias.shape[1]) if isinstance(space, Nodes) else None
    if parts is None:
        outputs = Nodes(space.domain, bias.shape[1], space.like)
        if space.size > MOST_UNKNOWNS or space.size * outputs.size > _MOST_ENTRIES:
            return None
        parts = [dense_part(linear, space, outputs.coordinates)]
    return Affine(parts, bias)


def dense_part(linear: Map, space: Space, to: Map) -> Part:
    return Part(
        space.matrix(linear, to)[None],
        lambda z: to(z)[..., None],
        lambda x: space.function(x[..., 0]),
    )


def linear_map(layer: nn.Module, domain: Domain) -> Map:
    """The layer without its bias. Subtracting that would lose digits, and exact pairs."""
    layer = snapshot(layer)
    if parametrize.is_parametrized(layer, "bias"):  # whose class computes it
        layer.__class__ = type("WithoutBias", (type(layer),), {"bias": None})
    elif isinstance(layer, OperatorLayer):
        layer.bias = None
    return lambda u: domain._masked(layer(u, domain))


def spectral_form(layer: nn.Module) -> tuple[Tensor, FiniteRank] | None:
    """W and K, if W is constant and K is a `FiniteRank`."""
    if isinstance(layer, FiniteRank):
        return next(layer.parameters()).new_zeros(layer.out_channels, layer.in_channels), layer
    weight, integral = getattr(layer, "weight", None), getattr(layer, "integral", None)
    if isinstance(weight, Tensor) and is_exactly(integral, FiniteRank):
        return weight, integral
    return None


def _on_modes(layer: nn.Module, linear: Map, nodes: Nodes, out: int) -> list[Part] | None:
    """W + K keeps the span of the basis, and acts as W on all that is orthogonal to it."""
    if (form := spectral_form(layer)) is None:
        return None
    weight, integral = form
    if integral.padding:
        return None
    try:
        span = Span(integral.basis, nodes.domain, nodes.channels, nodes.like)
    except ValueError:  # too coarse for the modes, so only the dense matrix tells
        return None
    if span.modes.is_plain and integral.coupling in ("diagonal", "convolution"):
        groups = groups_of(integral.basis, integral.coupling)
        parts = [_block_part(groups.for_each_entry(weight + mode_blocks(integral)), groups, span)]
    elif span.count * max(nodes.channels, out) <= MOST_UNKNOWNS:
        parts = [dense_part(linear, span, span.coordinates)]
    else:
        return None
    if nodes.count > span.count:
        shape = nodes.domain.shape
        parts.append(
            Part(
                weight[None],
                lambda z: span.beyond(z).flatten(2),
                lambda x: span.beyond(nodes.domain._masked(x.unflatten(2, shape))),
                math.prod(shape),
            )
        )
    return parts


def _block_part(blocks: Tensor, groups: Groups, span: Span) -> Part:
    modes = span.modes

    def read(z: Tensor) -> Tensor:
        a = modes.coordinates(z)
        if blocks.is_complex():
            a = torch.complex(*groups.grouped(a).unbind(-1))
        return a[0].flatten(1).T[..., None]

    def write(x: Tensor) -> Tensor:
        a = x[..., 0].T.reshape(1, -1, *blocks.shape[:-2])
        if blocks.is_complex():
            a = groups.ungrouped(torch.stack([a.real, a.imag], -1))
        return modes.function(a)

    return Part(blocks.flatten(0, -3), read, write)

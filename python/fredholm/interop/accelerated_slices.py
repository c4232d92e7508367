"""The slice attention of PhysicsNeMo's Transolver on irregular meshes, with a faster forward.

Importing this module needs PhysicsNeMo.
"""

import functools

import torch
from physicsnemo.nn.module.physics_attention import (
    PhysicsAttentionBase,
    PhysicsAttentionIrregularMesh,
)
from torch import Tensor, nn

from .._common.checks import widened
from .._common.constants import isolated
from .._common.user_code import is_exactly, overrides
from ..nn.slice_attention import slice_matrix
from ..ops.dispatch import paths
from ..ops.dispatch.precision import requested_precision, without_autocast
from ..ops.partition.slices import pool, spread
from ..ops.pointwise.channels import mapped
from ..ops.recomputation import recomputing, transient

__all__ = ["AcceleratedPhysicsAttention", "PhysicsAttentionBase", "obstacle"]

_TEMPERATURES = (0.5, 5.0)  # between which the original clamps its own
_EMPTY = 1e-2  # which it adds to each slice's number of points
_REPLACED = (
    "forward",
    "project_input_onto_slices",
    "_compute_slices_from_projections",
    "_project_attention_outputs",
)


class AcceleratedPhysicsAttention(PhysicsAttentionIrregularMesh):
    """`accelerate` makes a layer an instance of this, which changes nothing but `forward`."""

    def forward(self, x: Tensor) -> Tensor:
        projections = (self.in_project_x, self.in_project_fx, self.in_project_slice)
        is_plain = all(is_exactly(one, nn.Linear) and one.bias is not None for one in projections)
        is_usual = x.dim() == 3 and x.shape[2] == self.dim and not hasattr(x, "redistribute")
        return self._fused(x) if is_plain and is_usual else super().forward(x)

    def _fused(self, x: Tensor) -> Tensor:
        u, precision, slicing = widened(x).mT, requested_precision(x), self.in_project_slice

        def by_head(linear: nn.Linear) -> Tensor:
            return transient(mapped, u, widened(linear.weight), precision).unflatten(
                1, (self.heads, -1)
            )

        with recomputing():
            with without_autocast(x.device):
                temperatures = self.temperature.flatten().clamp(*_TEMPERATURES)
                given = (slicing.weight, slicing.bias, self.in_project_x.bias, temperatures)
                matrix, keys = slice_matrix(*map(widened, given)), by_head(self.in_project_x)
                ones = u.new_ones(1, u.shape[2])
                sums = pool(keys, matrix, by_head(self.in_project_fx), ones, precision)
                masses, bias = (
                    sums[..., -1:],
                    widened(self.in_project_fx.bias).view(self.heads, 1, -1),
                )
                tokens = (sums[..., :-1] + masses * bias) / (masses + _EMPTY)
            tokens = widened(self._compute_slice_attention_sdpa(tokens.to(x.dtype)))
            heads = transient(spread, keys, matrix, tokens, precision).flatten(1, 2)
            out = self.out_linear(transient(_channels_last, heads, x.dtype))
        return self.out_dropout(out)


def _channels_last(u: Tensor, dtype: torch.dtype) -> Tensor:
    return u.mT.to(dtype, memory_format=torch.contiguous_format, copy=True)


def obstacle(layer: nn.Module) -> str | None:
    """Why the layer must stay as it is."""
    if type(layer) is not PhysicsAttentionIrregularMesh:
        return f"it is a {type(layer).__name__}, and only PhysicsAttentionIrregularMesh is fused"
    if overrides(layer, PhysicsAttentionIrregularMesh, _REPLACED):
        return "one of its methods has been replaced"
    if layer.plus:
        return "it is Transolver++, whose shares are random"
    if layer.use_te:
        return "it uses Transformer Engine; build it with use_te=False"
    if not _agrees(PhysicsAttentionIrregularMesh.forward):
        return "the installed PhysicsNeMo computes something else than fredholm's ops"
    return None


@functools.cache
def _agrees(forward: object) -> bool:
    """No version number is trusted. A small layer on the CPU runs both ways."""
    return isolated(_compare)


def _compare() -> bool:
    noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    try:
        with torch.device("meta"):  # which draws no random numbers
            layer = PhysicsAttentionIrregularMesh(6, heads=3, dim_head=2, slice_num=4, use_te=False)
        state = {
            name: noise(t.shape, dtype=torch.float64) for name, t in layer.state_dict().items()
        }
        state["temperature"].view(-1).copy_(torch.tensor([0.1, 1.0, 9.0]))
        layer.load_state_dict(state, assign=True)
        x = noise(2, 5, 6, dtype=torch.float64)
        with torch.no_grad(), paths.unrecorded():
            expected = layer.forward(x)
            layer.__class__ = AcceleratedPhysicsAttention
            return torch.allclose(layer._fused(x), expected, rtol=1e-8, atol=1e-8)
    except (RuntimeError, ValueError, TypeError, AttributeError, KeyError):
        return False

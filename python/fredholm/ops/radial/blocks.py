"""Sums of radial kernels as matrices, for many blocks of points at once.

The native kernel has no derivative, so it is not registered with torch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._common.checks import is_fixed
from ...kernels.profiles import PROFILES, profile, profile_slope, profile_value
from ..dispatch import backend, faults, paths


class Term(NamedTuple):
    factor: Tensor
    profile: str
    scale: Tensor  # for each axis


class _Profile(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Tensor, name: str) -> Tensor:
        ctx.name = name
        ctx.save_for_backward(s)
        return profile_value(name, s)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (s,) = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return grad * profile_slope(ctx.name, s), None
        return torch.autograd.grad(profile(ctx.name, s), s, grad, create_graph=True)[0], None


def radial_matrices(terms: Sequence[Term], x: Tensor, y: Tensor) -> Tensor:
    """From (blocks, m, d) and (blocks, n, d) to (blocks, m, n)."""
    out = x.new_zeros(len(x), x.shape[1], y.shape[1])
    if not terms or out.numel() == 0:
        return out
    tensors = [x, y, *[t for term in terms for t in (term.factor, term.scale)]]
    is_native = x.is_cpu and paths.forced != "reference" and "covariances" not in faults.DISABLED
    if is_native and all(map(is_fixed, tensors)):
        paths.record("covariances", "native")
        points = (x.detach().contiguous(), y.detach().mT.contiguous())
        for factor, name, scale in terms:
            numbers = (*out.shape, x.shape[2], PROFILES.index(name), float(factor.detach()))
            backend.call("covariances", x, *points, scale.detach().contiguous(), out, *numbers)
        return out
    own, other = (t.permute(2, 0, 1).contiguous() for t in (x, y))
    squares = (own[..., None] - other[:, :, None]).square()
    for factor, name, scale in terms:
        out = out.addcmul(_Profile.apply(torch.tensordot(scale.square(), squares, 1), name), factor)
    return out

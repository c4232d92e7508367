"""A square layer as an iteration needs it: its values, and its dense Jacobian."""

import torch
from torch import Tensor, nn

from ..._common.tiles import tiles
from ..._common.user_code import is_exactly
from ...domains import Domain
from ...ops.integral.binding import Binding
from ...ops.integral.matrices import OrdinaryTensors, jacobian
from ...ops.integral.plans.base import Plan
from ...ops.integral.select import select_repeated
from ...ops.pointwise.linear import linear
from ...solvers.operator import MOST_DENSE, Map
from ...solvers.setting import eager
from ..certificates.spaces import MOST_UNKNOWNS
from ..certificates.subject import run
from ..kernel_integral import KernelIntegral
from ..operator_layer import OperatorLayer


def run_square(layer: nn.Module, u: Tensor, domain: Domain) -> Tensor:
    out = run(layer, u, domain)
    if out.shape != u.shape:
        raise ValueError(
            f"layer gave shape {tuple(out.shape)} for {tuple(u.shape)}, but an atlas needs as many "
            "channels as it takes."
        )
    return out.to(u.dtype)


def check_size(count: int, like: Tensor) -> None:
    size = like.shape[1:].numel()
    if size > MOST_UNKNOWNS or count * size**2 > MOST_DENSE:
        raise ValueError(
            f"domain gives {size} unknowns, but the atlas takes at most {MOST_UNKNOWNS}, and 2**28 "
            f"numbers for its {count} Jacobians. Use fewer points or anchors, or fh.solve."
        )


def _kernel_form(layer: nn.Module, domain: Domain, like: Tensor) -> tuple[Tensor, Plan] | None:
    """W and K, if the layer is W u + K(u) + b with a constant W and a kernel integral."""
    if (
        is_exactly(layer, OperatorLayer)
        and layer.activation == "identity"
        and isinstance(layer.weight, Tensor)
        and is_exactly(inner := layer.integral, KernelIntegral)
        and inner.reduce == "sum"
    ):
        plan = Binding(domain, domain, inner._reach()).plan(inner.kernel, like)
        return layer.weight.to(like.dtype).contiguous(), plan
    return None


def repeated(layer: nn.Module, domain: Domain, like: Tensor) -> Map:
    """The layer on (batch, channels, points), for many calls without gradients."""

    def whole(u: Tensor) -> Tensor:
        return run_square(layer, u.unflatten(2, domain.shape), domain).flatten(2)

    form = _kernel_form(layer, domain, like)
    if form is None or isinstance(layer.bias, nn.Module) or getattr(layer.integral, "tol", None):
        return whole
    with torch.no_grad():
        weight, plan = form[0], select_repeated(form[1], like.flatten(2), error=0)
    bias = None if layer.bias is None else layer.bias.to(like.dtype)
    present = (domain._measure(like) != 0).flatten()

    def fused(u: Tensor) -> Tensor:
        out = linear(u, weight, bias).add_(plan(u))
        return out if plan.geometry.sources.present is None else out.where(present, 0)

    return fused


@eager
def jacobians(layer: nn.Module, u: Tensor, domain: Domain) -> Tensor:
    """(batch, size, size) in the order of `u.flatten(1)`, with the identity at absent points."""
    channels, points = u.shape[1], u[0, 0].numel()
    present = (domain._measure(u) != 0).flatten().repeat(channels)
    if (form := _kernel_form(layer, domain, u)) is not None:
        weight, plan = form
        blocks = jacobian(plan, u.flatten(2))
        if blocks.shape[2] != channels * points:  # one block for each channel
            eye = torch.eye(channels, dtype=u.dtype, device=u.device)
            blocks = blocks[:, :, :, None] * eye[:, None, :, None]
        eye = torch.eye(points, dtype=u.dtype, device=u.device)
        matrices = blocks.reshape(-1, *[channels * points] * 2) + weight.kron(eye)
        matrices = matrices.expand(len(u), -1, -1)
    else:
        matrices = torch.stack([_by_rows(layer, one, domain) for one in u.split(1)])
    return torch.where(present & present[:, None], matrices, (~present).diag().to(u.dtype))


def _by_rows(layer: nn.Module, u: Tensor, domain: Domain) -> Tensor:
    """One backward pass gives a row for each copy of u in its batch."""
    tracked = torch.is_grad_enabled()
    rows: list[Tensor] = []
    eye = torch.eye(u.numel(), dtype=u.dtype, device=u.device)
    for piece in tiles(len(eye), 16 * len(eye)):
        picks = eye[piece].view(-1, *u.shape[1:])
        with torch.inference_mode(False), torch.enable_grad(), OrdinaryTensors():
            copies = u.expand_as(picks).clone()
            copies = copies if copies.requires_grad else copies.requires_grad_()
            out = run(layer, copies, domain)
            rows += torch.autograd.grad(out, copies, picks, create_graph=tracked)
    return torch.cat(rows).flatten(1)

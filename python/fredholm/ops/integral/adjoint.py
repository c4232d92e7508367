"""The adjoint of a linear integral, in the weighted inner products of its two sides."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from ..._common.checks import in_precision, real_part, widened
from ...kernels.kernel import Kernel
from ..dispatch.precision import without_autocast
from ..dispatch.torch_state import is_eager
from ..graphs import leaves_beside
from ..modules import doubled
from .binding import Binding
from .entry import integral
from .geometry import Tolerance
from .matrices import OrdinaryTensors, one_value
from .options import may_be_singular
from .sides import extreme_volume


def adjoint(
    kernel: Kernel, v: Tensor, binding: Binding, tolerance: Tolerance | None, channels: int | None
) -> Tensor:
    """`channels` are those of u, if they are known."""
    domain, query, reach = binding[:3]
    description = kernel._describe()
    is_plain = not (reach.causal or may_be_singular(description, domain, reach))
    if is_plain and reach.neighbors is None and reach.reduce == "sum":
        if query is domain and description.is_number_of_gap and not description.reads_normals:
            return integral(kernel, v, None, binding, tolerance)
        if reach.radius is None and not reach.periodic and description.is_radial:
            return integral(kernel, v, None, Binding(query, domain, reach), tolerance)

    given = widened(query._masked(v))
    if any(extreme_volume(side, real_part(given)) is not None for side in (domain, query)):
        kernel, given = doubled(kernel), in_precision(given, torch.float64)
    k = one_value(kernel, domain, query, like := real_part(given), channels, v.shape[1])
    given = given.to(torch.promote_types(given.dtype, torch.complex64)) if k.is_complex() else given
    own, other = (side._measure(like) for side in (domain, query))
    zeros = given.new_zeros(len(v), channels_of_u(k, channels, v.shape[1], "v"), *domain.shape)
    # Each product with a weight is followed by a division, so that tiny ones do not multiply.
    size = other.detach().abs().flatten(1).sum(1).view(-1, *[1] * (v.dim() - 1))
    weighted = given * (other / size.where(size > 0, 1))
    with without_autocast(v.device):
        out = transposed_product(
            lambda u: integral(kernel, u, None, binding, tolerance), zeros, weighted
        )
    out = domain._masked(out / own.where(own != 0, 1) * size.view(-1, *[1] * (out.dim() - 1)))
    return in_precision(out, v.dtype) if out.is_complex() else out.to(v.dtype)


def channels_of_u(k: Tensor, known: int | None, outputs: int, name: str) -> int:
    """From a value of the kernel and the channels of the result, which has that name."""
    if k.shape[3:] == (1,):
        return outputs
    if k.shape[3] != outputs:
        raise ValueError(
            f"{name} has {outputs} channels, but the kernel gives features of shape "
            f"{tuple(k.shape[3:])}. Pass a function like the operator's result."
        )
    return known or k.shape[-1]


def transposed_product(linear: Callable[[Tensor], Tensor], zeros: Tensor, v: Tensor) -> Tensor:
    if not is_eager():
        return torch.func.vjp(linear, zeros)[1](v)[0]
    is_tracked = torch.is_grad_enabled()
    copying = OrdinaryTensors() if torch.is_inference_mode_enabled() else nullcontext()
    with torch.inference_mode(False), torch.enable_grad():
        u = zeros.clone().requires_grad_()
        with copying:
            image = linear(u)
        is_tracked = is_tracked and (
            v.requires_grad or any(True for _ in leaves_beside(image, [u]))
        )
        return torch.autograd.grad(image, u, v.clone(), create_graph=is_tracked)[0]

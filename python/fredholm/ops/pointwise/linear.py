"""Products over the channel axis of (batch, channels, *shape), in plain torch."""

import torch
from torch import Tensor

from .products import long_product, product


def linear(u: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = weight @ u.flatten(2)
    return (out if bias is None else out + bias[:, None]).unflatten(2, u.shape[2:])


def linear_gradients(grad: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the weight and the bias."""
    flat = grad.flatten(2)
    return torch.matmul(flat, u.flatten(2).mT).sum(0), flat.sum((0, 2))


def input_gradient(grad: Tensor, weight: Tensor, needed: bool) -> Tensor:
    """Backward ops return an empty tensor for a gradient that is not needed."""
    return linear(grad, weight.T) if needed else grad.new_zeros(0)


# The forms for the matmul paths. They take (batch, channels, points) and factors of one dtype, give
# float32 for half factors, and are not differentiable.


def affine(u: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return product(weight, u).add_(bias[:, None])


def weight_gradient(grad: Tensor, u: Tensor) -> Tensor:
    return long_product(grad, u).sum(0)

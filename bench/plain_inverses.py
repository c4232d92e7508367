"""The inverse of a `BijectiveFiniteRank` in plain torch, from matrices prepared beforehand.

The layer is activation(W (u + Ψ (B - I) Ψᵀ u) + b). With x = W⁻¹ (activation⁻¹(v) - b), its inverse
is x + Ψ (B⁻¹ - I) Ψᵀ x.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fredholm as fh

from . import baselines

Map = Callable[[Tensor], Tensor]


def inverse(layer: Any, domain: fh.Domain, like: Tensor) -> Map:
    matrix = layer.pointwise.matrix(domain, like, inverse=True)
    offset = -matrix @ layer.pointwise.offset(domain, like)
    undo = layer.pointwise.activation.inverse  # a few elementwise torch calls
    build = {"convolution": _convolution, "low_rank": _low_rank, "diagonal": _diagonal}
    change = build[layer.mixing.coupling](layer.mixing, layer.mixing._weight(inverse=True), domain)

    def pull(v: Tensor) -> Tensor:
        x = baselines.pointwise(undo(v), matrix, offset)
        return x + change(x)

    return pull


def _convolution(mixing: Any, weight: Tensor, grid: fh.Domain) -> Map:
    convolve = baselines.truncated_matmul(grid.shape, weight.shape[2:-1], weight.device)
    return lambda x: convolve(x, weight)


def _low_rank(mixing: Any, weight: Tensor, grid: fh.Domain) -> Map:
    """For a basis that is orthonormal on the grid. The subspace is stored as functions."""
    coefficients = mixing._frame().T.reshape(len(weight), mixing.channels, *mixing.basis.shape)
    functions = fh.synthesize(coefficients, mixing.basis, grid).flatten(1)
    scaled = weight * grid.weights.flatten()[0].item()
    return lambda x: (x.flatten(1) @ functions.T @ scaled @ functions).view_as(x)


def _diagonal(mixing: Any, weight: Tensor, mesh: fh.Domain) -> Map:
    per_mode = weight.flatten(2).permute(2, 0, 1).contiguous()
    units = torch.eye(len(per_mode), device=weight.device).view(1, -1, *mixing.basis.shape)
    samples = fh.synthesize(units, mixing.basis, mesh)[0].double()
    factor = torch.linalg.cholesky(samples * mesh.weights @ samples.T)
    functions = torch.linalg.solve_triangular(factor, samples, upper=False).float()
    measuring = (functions * mesh.weights).T.contiguous()

    def change(x: Tensor) -> Tensor:
        mixed = torch.bmm((x @ measuring).permute(2, 0, 1).contiguous(), per_mode)
        return mixed.permute(1, 2, 0).contiguous() @ functions

    return change

"""The models that plates.py can train, and their input."""

import math

import torch
from torch import Tensor, nn

import fredholm as fh

NAMES = ("polar", "finite_rank", "slices")


def _rim(offsets: Tensor, weights: Tensor) -> Tensor:
    """The void's radius in each point's direction: a soft minimum over the nearby directions."""

    def score(x: Tensor, y: Tensor) -> Tensor:
        cosine = (x * y).sum(-1) / (x.norm(dim=-1) * y.norm(dim=-1) + 1e-9)
        return cosine / 0.06**2 - y.norm(dim=-1) / 0.01

    mesh, radius = fh.Points(offsets, (weights > 0).float()), offsets.norm(dim=2)
    return fh.kernel_integral(fh.kernels.Softmax(score), radius[:, None], mesh)[:, 0] - 0.015


def prepared(name: str, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The model's input channels, and the points and weights of its domain in the unit square.

    For `polar`, those points are the angle and the share of the way from the void to the edge.
    """
    offsets = points - 0.5
    radius, angle = offsets.norm(dim=2), offsets[..., 1].atan2(offsets[..., 0])
    rim, edge = _rim(offsets, weights), 0.5 / angle.cos().abs().maximum(angle.sin().abs())
    thickness = (edge - rim).clamp(min=0.01)
    way = ((radius - rim) / thickness).clamp(0, 1)
    sizes = 3 * (weights * weights.shape[1]).clamp(min=0.1).log() + 1
    own = [8 * (radius - 0.45), 4 * way - 2, 20 * (rim - 0.29), 2 * (-8 * way).exp(), sizes]
    phases = [k * math.pi * points for k in range(1, 4)]
    waves = torch.cat(phases + [k * angle[..., None] for k in range(1, 8)], 2)
    u = torch.cat([3.5 * offsets, torch.stack(own, 2), waves.cos(), waves.sin()], 2).mT.contiguous()
    if name != "polar":
        return u, points, weights
    weights = weights / (2 * math.pi * radius.clamp(min=0.01) * thickness)
    return u, torch.stack([angle / (2 * math.pi) % 1, way], 2), weights


def built(name: str, channels: int) -> nn.Module:
    if name == "slices":
        return fh.nn.MeshTransformer(channels, 1, 32, dimension=2, n_layers=4, heads=2)
    around = fh.bases.Product(fh.bases.Fourier(48), fh.bases.Legendre(3))
    basis = around if name == "polar" else fh.bases.Cosine((10, 10))
    return fh.nn.NeuralOperator(
        channels, 1, 40, basis, coupling="diagonal", residual=True, channel_mlp=True
    )

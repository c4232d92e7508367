"""The models that plates.py can train, and their input."""

import math

import torch
from torch import Tensor, nn

import fredholm as fh

NAMES = ("finite_rank", "slices", "local", "finite_rank+slices", "finite_rank+local")
WIDTH, MODES, RADIUS = 40, 10, 0.06


def features(points: Tensor) -> Tensor:
    """From (plates, n, 2) to (plates, channels, n): waves along the axes and around the centre."""
    offsets = points - 0.5
    radius, angle = offsets.norm(dim=2, keepdim=True), offsets[..., 1:].atan2(offsets[..., :1])
    phases = [k * math.pi * points for k in range(1, 4)] + [k * angle for k in range(1, 8)]
    waves = torch.cat(phases, 2)
    return torch.cat([3.5 * offsets, 8 * (radius - 0.45), waves.cos(), waves.sin()], 2).mT


class Stencil(nn.Module):
    """A kernel near x that is linear in x - y, so each channel learns a mean and a slope."""

    def __init__(self) -> None:
        super().__init__()
        self.level = nn.Parameter(torch.randn(WIDTH))
        self.slopes = nn.Parameter(torch.randn(2, WIDTH))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        gap = (x - y) / RADIUS
        window = (1 - gap.square().sum(-1, keepdim=True)) / (math.pi * RADIUS**2)
        return window * (self.level + gap @ self.slopes)


def local_layer() -> nn.Module:
    integral = fh.nn.KernelIntegral(fh.kernels.Linear(Stencil()), WIDTH, radius=RADIUS)
    return fh.nn.OperatorLayer(integral)


def built(name: str, channels: int) -> nn.Module:
    if name == "slices":
        return fh.nn.MeshTransformer(channels, 1, 32, dimension=2, n_layers=4, heads=2)
    model = fh.nn.NeuralOperator(channels, 1, WIDTH, fh.bases.Cosine((MODES, MODES)))
    if name == "local":
        model.layers = nn.ModuleList(local_layer() for _ in model.layers)
    elif name == "finite_rank+slices":
        model.layers.insert(2, fh.nn.OperatorLayer(fh.nn.SliceAttention(WIDTH, slices=16, heads=2)))
    elif name == "finite_rank+local":
        model.layers.insert(2, local_layer())
    return model

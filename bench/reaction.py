"""The Fisher-KPP problem and its bijective model, for the benchmark and `examples/inversion.py`.

The map takes u(0) to u(1) under u_t = 0.0002 u_xx + u (1 - u), on a periodic interval.
"""

import math

import torch
from torch import Tensor, nn

import fredholm as fh

BASIS = fh.bases.Fourier(24)
DEVIATIONS = 0.08 / (1 + ((torch.arange(25) + 1) // 2 / 4) ** 2) ** 0.75  # of the coefficients


def initial_states(count: int, grid: fh.Grid) -> Tensor:
    return (0.5 + fh.synthesize(torch.randn(count, 1, 25) * DEVIATIONS, BASIS, grid)).clamp(min=0)


def evolve(u: Tensor, steps: int = 50) -> Tensor:
    """Exact steps of diffusion and of growth, in turn."""
    cycles = torch.arange(u.shape[2] // 2 + 1)
    damping, growth = (
        torch.exp(-0.0002 * (2 * math.pi * cycles) ** 2 / steps),
        math.exp(1 / steps),
    )
    for _ in range(steps):
        u = torch.fft.irfft(torch.fft.rfft(u) * damping, u.shape[2])
        u = growth * u / (1 + (growth - 1) * u)
    return u


def bijective_model() -> fh.nn.Chain:
    """Like the solver, it alternates a convolution with a concave map of the values."""
    layers = [
        fh.nn.BijectiveFiniteRank(1, BASIS, activation="smooth_leaky_relu", negative_slope=3)
        for _ in range(2)
    ]
    return fh.nn.Chain(*layers, fh.nn.BijectiveFiniteRank(1, BASIS, activation="identity"))


def standardised(u: Tensor) -> Tensor:
    """To about unit size, where the activations bend."""
    return 4 * (u - 0.5)


def train(model: nn.Module, u: Tensor, v: Tensor, steps: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps)
    for batch in torch.randint(len(u), (steps, 32), device=u.device):
        optimizer.zero_grad()
        (model(u[batch]) - v[batch]).norm(dim=2).mean().backward()
        optimizer.step()
        schedule.step()
    model.requires_grad_(False)

"""The partition ops as dense formulas, on one mesh."""

import math

import torch

import fredholm as fh


def distances(u, centers, domain, *, norm=2):
    if isinstance(norm, fh.Sobolev | fh.Holder):
        return torch.stack([fh.norm(u - center, domain, norm) for center in centers], 1)
    weights = 1 if domain is None else domain.weights.view(domain.shape)
    sizes = (u[:, None] - centers).abs()
    if norm == math.inf:
        return sizes.flatten(2).amax(2)
    return (weights * sizes**norm).flatten(2).sum(2) ** (1 / norm)


def partition_of_unity(u, centers, domain, radius, *, norm=2, outside="raise"):
    d = distances(u, centers, domain, norm=norm)
    if outside == "widen":
        radius = radius * (1.25 * (d / radius).amin(1, keepdim=True)).clamp(min=1)
    hats = (radius - d).relu()
    return hats / hats.sum(1, keepdim=True)


def leray_schauder(u, centers, *args, **options):
    return torch.tensordot(partition_of_unity(u, centers, *args, **options), centers, 1)


def bumps(count, domain, dtype=torch.float64):
    """A family of three parameters, as (count, 1, *domain.shape)."""
    height, place, width = torch.rand(3, count, 1, 1, dtype=torch.float64)
    x = domain.points.mean(1)
    values = (1 + height) * torch.exp(-(((x - 0.3 - 0.4 * place) / (0.2 + 0.1 * width)) ** 2))
    return values.view(count, 1, *domain.shape).to(dtype)

"""Car-like bodies, and the pressure of a potential flow around them."""

import math
from typing import NamedTuple

import torch
from scipy.spatial import ConvexHull
from torch import Tensor
from tqdm import trange

import fredholm as fh

BOUNDS = ((-3.6, 3.6), (-1.8, 1.8), (-1.8, 1.8))  # in metres. The wind blows along the first axis.
VERTICES, PROBES = 700, 1500


class Cars(NamedTuple):
    points: Tensor  # (cars, vertices, 3)
    weights: Tensor
    normals: Tensor
    probes: Tensor  # (cars, probes, 3), in the air
    heights: Tensor  # (cars, 1, probes), their distances from the body
    pressure: Tensor  # like those, as a share of the wind's dynamic pressure

    def take(self, index: slice | Tensor) -> "Cars":
        return Cars(*(t[index] for t in self))


def _body(directions: Tensor, shape: Tensor) -> Tensor:
    """A rounded box with a cabin and a tapering tail, from 7 numbers in [0, 1]."""
    length, width, height, boxiness, cabin, place, taper = shape.tolist()
    x, y, z = (directions / directions.norm(2 + 1.5 * boxiness, 1, keepdim=True)).unbind(1)
    roof = (
        1
        + (0.2 + 0.7 * cabin)
        * (-(((x - 0.6 * place + 0.25) / 0.45) ** 2)).exp()
        * (4 * z).sigmoid()
    )
    narrow = 1 - 0.3 * taper * x
    sizes = (1.6 + 0.8 * length, (0.65 + 0.3 * width) * narrow, (0.4 + 0.25 * height) * roof)
    return torch.stack([t * size for t, size in zip((x, y, z), sizes, strict=True)], 1)


def _pressure(surface: fh.Points, probes: Tensor) -> Tensor:
    """The potential is the wind's plus its own double layer. Bernoulli's law does the rest."""
    layer = fh.kernels.Laplace("double")
    potential = fh.solve(2 * layer, 2 * surface.points[None, None, :, 0], surface).value
    air = fh.Points(x := probes.clone().requires_grad_(), torch.ones(len(probes)))
    total = x[:, 0] + fh.kernel_integral(layer, potential, surface, query=air)
    return 1 - torch.autograd.grad(total.sum(), x)[0].square().sum(1)


def generated(count: int) -> Cars:
    steps = torch.arange(VERTICES)
    x, angle = 1 - (2 * steps + 1) / VERTICES, math.pi * (3 - math.sqrt(5)) * steps
    sphere = torch.cat([x[None], (1 - x**2).sqrt() * torch.stack([angle.cos(), angle.sin()])]).T
    cells, cars = torch.from_numpy(ConvexHull(sphere).simplices), []
    for _ in trange(count, desc="solving flows", leave=False):
        surface = fh.Points.from_mesh(_body(sphere, torch.rand(7)), cells)
        assert surface.normals is not None
        rows = torch.multinomial(surface.weights, PROBES, replacement=True)
        heights = 0.15 + 0.8 * torch.rand(PROBES, 1) ** 2
        probes = surface.points[rows] + heights * surface.normals[rows]
        own = (surface.points, surface.weights, surface.normals, probes, heights.T)
        cars.append((*own, _pressure(surface, probes)[None]))
    return Cars(*map(torch.stack, zip(*cars, strict=True)))

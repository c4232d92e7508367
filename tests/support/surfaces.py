"""Closed meshes on which layer potentials are known."""

import math

import torch
from scipy.spatial import ConvexHull

import fredholm as fh


def sphere(count):
    steps = torch.arange(count, dtype=torch.float64)
    z, angle = 1 - (2 * steps + 1) / count, math.pi * (3 - math.sqrt(5)) * steps
    x, y = (1 - z**2).sqrt() * torch.stack([angle.cos(), angle.sin()])
    vertices = torch.stack([x, y, z], 1)
    return vertices, torch.from_numpy(ConvexHull(vertices).simplices).long()


def circle(count):
    angle = 2 * math.pi * torch.arange(count, dtype=torch.float64) / count
    ends = torch.arange(count)
    return torch.stack([angle.cos(), angle.sin()], 1), torch.stack([ends, ends.roll(-1)], 1)


def cube(count):
    """The surface of the unit cube, in quadrilaterals."""
    index = torch.arange((count + 1) ** 3).view([count + 1] * 3)
    faces = [index.select(axis, side) for axis in range(3) for side in (0, -1)]
    quads = [torch.stack([f[:-1, :-1], f[1:, :-1], f[1:, 1:], f[:-1, 1:]], 2) for f in faces]
    used, cells = torch.cat(quads).view(-1, 4).unique(return_inverse=True)
    return fh.Grid([count + 1] * 3, rule="trapezoid").points[used], {"quad": cells}


def at(points):
    return fh.Points(points, points.new_ones(points.shape[:-1]))

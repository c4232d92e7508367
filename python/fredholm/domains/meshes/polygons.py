"""Cuts polygons into triangles, whether they are convex or not."""

import torch
from torch import Tensor

from ..._common.tiles import tiles


def triangulated(polygons: Tensor, vertices: Tensor) -> Tensor:
    """From (count, k) to (count * (k - 2), 3), for (n, 2) or (n, 3) vertices."""
    pieces = tiles(len(polygons), 9 * polygons.shape[1] ** 2)
    return torch.cat([_by_ears(polygons[piece], vertices) for piece in pieces])


def _by_ears(polygons: Tensor, vertices: Tensor) -> Tensor:
    """Each step cuts off the corner with the best shape among those that hold no other corner."""
    x = torch.nn.functional.pad(vertices[polygons].double(), (0, 3 - vertices.shape[1]))
    x = x - x[:, :1]
    x = x / x.abs().amax((1, 2), keepdim=True).clamp(min=1e-300)
    normal = torch.linalg.cross(x, x.roll(-1, 1)).sum(1, keepdim=True)
    normal = torch.nn.functional.normalize(normal, dim=2, eps=1e-300)
    triangles = []
    for k in range(polygons.shape[1], 3, -1):
        corners = torch.stack([x.roll(1, 1), x, x.roll(-1, 1)], 2)
        edges = corners.roll(-1, 2) - corners
        inward = torch.linalg.cross(normal[:, :, None].expand_as(edges), edges)
        area = (inward[:, :, 0] * edges[:, :, 1]).sum(2)
        depths = inward @ x.mT[:, None] - (inward * corners).sum(3, keepdim=True)
        is_corner = (corners[..., None] == x.mT[:, None, None]).all(3).any(2)
        is_inside = (depths.amin(2) >= -1e-9 * area[..., None]) & ~is_corner
        quality = area / edges.square().sum((2, 3)).clamp(min=1e-300)
        ear = (quality - is_inside.any(2).double()).argmax(1, keepdim=True)
        steps = torch.arange(-1, k, device=x.device)
        triangles.append(polygons.gather(1, (ear + steps[:3]) % k))
        others = (ear + steps[2:]) % k
        polygons, x = polygons.gather(1, others), x.take_along_dim(others[..., None], 1)
    return torch.stack([*triangles, polygons], 1).flatten(0, 1)

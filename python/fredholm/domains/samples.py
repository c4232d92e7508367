"""Quadrature weights from geometry: Voronoi cells of samples, and simplices of a mesh."""

import math

import torch
from torch import Tensor

from .checks import Bounds
from .tiles import exact_distances, tiles


def voronoi_volumes(points: Tensor, bounds: Bounds | None) -> Tensor:
    """The volume of each point's cell within the box. Equal points share their cell."""
    if len(points) == 0:
        raise ValueError("points is empty, so there are no cells to measure. Give some points.")
    sites, owner, repeats = points.double().unique(dim=0, return_inverse=True, return_counts=True)
    low, high = sites.aminmax(dim=0) if bounds is None else sites.new_tensor(bounds).T
    if not (low < high).all():
        raise ValueError(
            f"points span the flat box from {low.tolist()} to {high.tolist()}, which has no "
            "volume. Pass bounds, or use Points.from_mesh for curves and surfaces."
        )
    sites = sites.clamp(low, high)
    if sites.shape[1] == 1:
        volumes = torch.cat([low, (sites[1:, 0] + sites[:-1, 0]) / 2, high]).diff()
    else:
        volumes = _cast_rays(sites - low, high - low)
        volumes *= (high - low).prod() / volumes.sum()
    return (volumes / repeats)[owner]


def _directions(dimension: int) -> Tensor:
    """Unit vectors spread over the sphere, none of them along a face of the box."""
    if dimension == 2:
        angle = (torch.arange(128, device="cpu").double() + 0.5) * (math.pi / 64)
        return torch.stack([angle.cos(), angle.sin()], 1)
    uniform = torch.quasirandom.SobolEngine(dimension, scramble=True, seed=0).draw(256)
    normal = torch.special.ndtri(uniform.double().clamp(1e-6, 1 - 1e-6))
    return torch.nn.functional.normalize(torch.cat([normal, -normal]), dim=1)


def _cast_rays(sites: Tensor, extent: Tensor) -> Tensor:
    """Volumes up to a factor: the mean of reach**d over rays from a site to its cell's wall."""
    count, dimension = sites.shape
    rays = _directions(dimension).to(sites.device)
    volumes = sites.new_empty(count)
    pending = torch.arange(count, device=sites.device)
    neighbours = 16 * dimension
    while len(pending) > 0:
        neighbours = min(neighbours, count)
        unsure = []
        for piece in tiles(len(pending), max(count, neighbours * len(rays))):
            own = sites[pending[piece]]
            distance, nearest = exact_distances(own, sites).topk(neighbours, largest=False)
            offsets = sites[nearest] - own[:, None]
            # One over the distance along each ray to a bisector, and to the box.
            bisectors = (
                2 * offsets @ rays.T / distance.square().clamp_min(1e-300)[..., None]
            ).amax(1)
            faces = (
                rays.abs() / torch.where(rays > 0, extent - own[:, None], own[:, None]).abs()
            ).amax(-1)
            reach = 1 / torch.maximum(bisectors, faces)
            volumes[pending[piece]] = reach.pow(dimension).mean(1)
            # A site more than twice as far as the wall cannot cut the cell.
            unsure.append((2 * reach.amax(1) > distance[:, -1]) & (neighbours < count))
        pending = pending[torch.cat(unsure)]
        neighbours *= 4
    return volumes

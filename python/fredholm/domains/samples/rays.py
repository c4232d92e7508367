"""Estimates of Voronoi volumes in four and more dimensions, where exact cells cost too much."""

import torch
from torch import Tensor

from ..._common.tiles import exact_distances, tiles


def _directions(dimension: int) -> Tensor:
    """Unit vectors spread over the sphere, none of them along a face of the box."""
    uniform = torch.quasirandom.SobolEngine(dimension, scramble=True, seed=0).draw(256)
    normal = torch.special.ndtri(uniform.double().clamp(1e-6, 1 - 1e-6))
    return torch.nn.functional.normalize(torch.cat([normal, -normal]), dim=1)


def cast_rays(sites: Tensor, extent: Tensor) -> Tensor:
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

"""The trigonometric interpolant of a periodic grid at many points, by the scattered transform."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...domains import Domain
from ...domains.grid import unit_grid
from ..spectral.sampling import grid_spec
from ..spectral.scattered import by_mesh, expand_points
from ..spectral.transform import project

_FEWEST_POINTS, _FEWEST_PAIRS = 256, 1 << 20


def pays(shape: Sequence[int], query: Domain) -> bool:
    """Over the dense weights. A line has a way of its own, which rounds no place."""
    count = math.prod(query.shape)
    is_large = count >= _FEWEST_POINTS and count * math.prod(shape) >= _FEWEST_PAIRS
    return 2 <= len(shape) <= 4 and is_large


def at_points(u: Tensor, turns: Sequence[Tensor], query: Domain) -> Tensor:
    """`turns` has the query's places on each axis, as (1 or batch, q) in periods."""
    is_precise = query._own_points(u.device).dtype == torch.float64  # then so are its places
    x, grid = u.double() if is_precise else u, unit_grid(u.shape[2:], "left")
    key = "fourier " + ",".join([str(n // 2 * 2 + 1) for n in grid.shape])
    coefficients = project(x, grid_spec(key, grid, grid._box, "evaluate"))
    for place, count in enumerate(grid.shape, 2):
        # On the nodes, the Nyquist cosine has twice the square of the other functions.
        waves = (torch.arange(coefficients.shape[place], device=u.device) + 1) // 2
        is_nyquist = 2 * waves == count
        shares = (1 - is_nyquist.to(x.dtype) / 2) / count
        coefficients = coefficients * shares.view(-1, *[1] * (u.dim() - place - 1))
    places = torch.stack([t - t.detach().round() for t in turns], 2).to(x.dtype)
    out = expand_points(by_mesh(coefficients, places), places, key, [0] * len(turns))
    return out.view(*u.shape[:2], -1).to(u.dtype)

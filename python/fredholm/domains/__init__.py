"""Domains: points with quadrature weights, and what plain torch computes on them."""

import torch

from .axes.node_count import quadrature_nodes
from .batches import collate
from .domain import Domain
from .grid import Grid
from .kept import shelf_named
from .points import Points
from .rounding import Rounding
from .sharded import Sharded
from .sphere import Sphere
from .stored import StoredFunctions

# So that `torch.load` takes them by default. They hold tensors and plain data alone.
torch.serialization.add_safe_globals([Grid, Points, Sphere, Rounding, StoredFunctions, shelf_named])

__all__ = [
    "Domain",
    "Grid",
    "Points",
    "Sharded",
    "Sphere",
    "collate",
    "quadrature_nodes",
]

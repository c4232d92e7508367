"""Domains: points with quadrature weights, and what plain torch computes on them."""

from .axes.node_count import quadrature_nodes
from .batches import collate
from .domain import Domain, integrate
from .grid import Grid
from .points import Points
from .sharded import Sharded
from .sphere import Sphere

__all__ = [
    "Domain",
    "Grid",
    "Points",
    "Sharded",
    "Sphere",
    "collate",
    "integrate",
    "quadrature_nodes",
]

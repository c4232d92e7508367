"""What torch's functions do to a formula for the pairs, by acting on an array of its nodes.

The array's first three axes stand for the samples, the queries and the sources, and have the size
1. A rule takes the trace and then the function's own arguments. It raises on any that it does not
know, and the kernel then runs in tiles.
"""

from . import elementwise, moves, products, reductions  # noqa: F401  (they fill the table)
from .table import IN_PLACE, POINTWISE, RULES, VIEWS, Pairwise, is_of_features, named

__all__ = ["IN_PLACE", "POINTWISE", "RULES", "VIEWS", "Pairwise", "is_of_features", "named"]

"""Kernel integrals. Below `plans.base.Plan`, tensors are (1 or batch, points, features)."""

from .entry import kernel_integral
from .neighbors import Neighbors
from .operator import IntegralOperator
from .searching import find_neighbors

__all__ = ["IntegralOperator", "Neighbors", "find_neighbors", "kernel_integral"]

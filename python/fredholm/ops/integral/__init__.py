"""Kernel integrals. Below `plans.base.Plan`, tensors are (1 or batch, points, features)."""

from .entry import kernel_integral
from .neighbors import Neighbors, find_neighbors

__all__ = ["Neighbors", "find_neighbors", "kernel_integral"]

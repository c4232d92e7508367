"""Kernel integrals. Below `plans.base.Plan`, tensors are (1 or batch, points, features)."""

from .entry import kernel_integral
from .neighbors import Neighbors, find_neighbors
from .operator import IntegralOperator

__all__ = ["IntegralOperator", "Neighbors", "find_neighbors", "kernel_integral"]

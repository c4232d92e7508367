"""Fused PyTorch ops for learning maps between functions."""

from . import bases, interop, kernels, nn
from .domains import Domain, Grid, Points, integrate, quadrature_nodes, resample
from .ops import (
    Holder,
    Neighbors,
    Sobolev,
    analyze,
    find_neighbors,
    force_path,
    kernel_integral,
    norm,
    record_paths,
    synthesize,
)

__version__ = "0.1.0"

__all__ = [
    "Domain",
    "Grid",
    "Holder",
    "Neighbors",
    "Points",
    "Sobolev",
    "analyze",
    "bases",
    "find_neighbors",
    "force_path",
    "integrate",
    "interop",
    "kernel_integral",
    "kernels",
    "nn",
    "norm",
    "quadrature_nodes",
    "record_paths",
    "resample",
    "synthesize",
]

"""Fused PyTorch ops for learning maps between functions."""

from . import bases, interop, nn
from .domains import Domain, Grid, Points, integrate, quadrature_nodes, resample
from .ops import Holder, Sobolev, analyze, force_path, norm, record_paths, synthesize

__version__ = "0.1.0"

__all__ = [
    "Domain",
    "Grid",
    "Holder",
    "Points",
    "Sobolev",
    "analyze",
    "bases",
    "force_path",
    "integrate",
    "interop",
    "nn",
    "norm",
    "quadrature_nodes",
    "record_paths",
    "resample",
    "synthesize",
]

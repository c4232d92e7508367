"""The ops: checks, registration with torch, native calls and plain-torch twins."""

from .integral import Neighbors, find_neighbors, kernel_integral
from .norms import Holder, Sobolev, norm
from .paths import force_path, record_paths
from .spectral import analyze, synthesize

__all__ = [
    "Holder",
    "Neighbors",
    "Sobolev",
    "analyze",
    "find_neighbors",
    "force_path",
    "kernel_integral",
    "norm",
    "record_paths",
    "synthesize",
]

"""The ops: checks, registration with torch, native calls and plain-torch twins."""

from .calculus import curl, divergence, gradient, integrate, laplacian
from .coefficients import analyze, synthesize
from .dispatch.paths import force_path, record_paths
from .gavurin import gavurin_integral
from .integral import IntegralOperator, Neighbors, find_neighbors, kernel_integral
from .norms import Holder, Sobolev, norm, relative_error
from .partition import Patches, blend, distances, epsilon_net, leray_schauder, partition_of_unity
from .resampling import resample

__all__ = [
    "Holder",
    "IntegralOperator",
    "Neighbors",
    "Patches",
    "Sobolev",
    "analyze",
    "blend",
    "curl",
    "distances",
    "divergence",
    "epsilon_net",
    "find_neighbors",
    "force_path",
    "gavurin_integral",
    "gradient",
    "integrate",
    "kernel_integral",
    "laplacian",
    "leray_schauder",
    "norm",
    "partition_of_unity",
    "record_paths",
    "relative_error",
    "resample",
    "synthesize",
]

"""Fused PyTorch ops for learning maps between functions."""

from . import bases, interop, kernels, nn
from ._common.constants import clear_caches
from .domains import Domain, Grid, Points, Sharded, Sphere, collate, quadrature_nodes
from .nn.certificates import Certificate, certify
from .ops import (
    Holder,
    IntegralOperator,
    Neighbors,
    Patches,
    Sobolev,
    analyze,
    blend,
    curl,
    distances,
    divergence,
    epsilon_net,
    find_neighbors,
    force_path,
    gavurin_integral,
    gradient,
    integrate,
    kernel_integral,
    laplacian,
    leray_schauder,
    norm,
    partition_of_unity,
    record_paths,
    relative_error,
    resample,
    synthesize,
)
from .ops.dispatch.faults import check_disabled as _check_disabled
from .solvers import ConvergenceError, Solution, eigen, logdet, solve, tikhonov

_check_disabled()

__version__ = "0.3.0"

__all__ = [
    "Certificate",
    "ConvergenceError",
    "Domain",
    "Grid",
    "Holder",
    "IntegralOperator",
    "Neighbors",
    "Patches",
    "Points",
    "Sharded",
    "Sobolev",
    "Solution",
    "Sphere",
    "analyze",
    "bases",
    "blend",
    "certify",
    "clear_caches",
    "collate",
    "curl",
    "distances",
    "divergence",
    "eigen",
    "epsilon_net",
    "find_neighbors",
    "force_path",
    "gavurin_integral",
    "gradient",
    "integrate",
    "interop",
    "kernel_integral",
    "kernels",
    "laplacian",
    "leray_schauder",
    "logdet",
    "nn",
    "norm",
    "partition_of_unity",
    "quadrature_nodes",
    "record_paths",
    "relative_error",
    "resample",
    "solve",
    "synthesize",
    "tikhonov",
]

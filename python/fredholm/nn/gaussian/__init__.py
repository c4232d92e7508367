"""Gaussian processes. Their linear algebra is in `solvers/gaussian`."""

from .posterior import Posterior
from .process import GaussianProcess

__all__ = ["GaussianProcess", "Posterior"]

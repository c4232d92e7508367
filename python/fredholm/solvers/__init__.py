"""Integral equations u = f + K(u).

Below the public functions, a function is (batch, channels, points), is 0 at absent points, and
keeps its place in the batch, since a kernel may close over a tensor per sample. Numbers per sample
are numpy arrays: each step has to bring them to the host anyway.
"""

from .determinant import logdet
from .entry import solve
from .failure import ConvergenceError
from .regularization import tikhonov
from .solution import Solution
from .spectrum import eigen

__all__ = ["ConvergenceError", "Solution", "eigen", "logdet", "solve", "tikhonov"]

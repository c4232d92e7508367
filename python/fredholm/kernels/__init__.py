"""Kernels for `kernel_integral`. x is the query point, and y the point integrated over."""

from .abel import Abel
from .attention import Attention
from .callables import Linear, Nonlinear, Urysohn
from .hammerstein import Hammerstein
from .kernel import Kernel
from .laplace import Laplace
from .mlp import MLP
from .radial import Cauchy, Gaussian, Matern, Wendland
from .ridge import Ridge
from .softmax import Softmax

__all__ = [
    "MLP",
    "Abel",
    "Attention",
    "Cauchy",
    "Gaussian",
    "Hammerstein",
    "Kernel",
    "Laplace",
    "Linear",
    "Matern",
    "Nonlinear",
    "Ridge",
    "Softmax",
    "Urysohn",
    "Wendland",
]

"""Real bases, orthonormal on a domain's box or on the sphere."""

import torch

from .basis import Basis
from .custom import Custom
from .harmonics import Harmonics
from .legendre import Legendre
from .product import Product
from .trigonometric import Cosine, Fourier, Sine
from .wavelet import Wavelet

# So that `torch.load` takes them by default, as among a checkpoint's hyperparameters.
torch.serialization.add_safe_globals(
    [Cosine, Custom, Fourier, Harmonics, Legendre, Product, Sine, Wavelet, torch.nn.ModuleList]
)

__all__ = [
    "Basis",
    "Cosine",
    "Custom",
    "Fourier",
    "Harmonics",
    "Legendre",
    "Product",
    "Sine",
    "Wavelet",
]

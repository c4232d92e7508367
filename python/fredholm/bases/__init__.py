"""Real bases, orthonormal on a domain's box or on the sphere."""

from .basis import Basis
from .custom import Custom
from .harmonics import Harmonics
from .legendre import Legendre
from .product import Product
from .trigonometric import Cosine, Fourier, Sine
from .wavelet import Wavelet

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

"""Real bases, orthonormal on a domain's box. `.shape` counts the functions on each axis."""

from .basis import Basis
from .custom import Custom
from .legendre import Legendre
from .trigonometric import Cosine, Fourier, Sine
from .wavelet import Wavelet

__all__ = ["Basis", "Cosine", "Custom", "Fourier", "Legendre", "Sine", "Wavelet"]

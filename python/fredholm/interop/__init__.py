"""Adapters for models built with neuraloperator or PhysicsNeMo, which fredholm does not need."""

from .acceleration import accelerate
from .spectral_conv import SpectralConv

__all__ = ["SpectralConv", "accelerate"]

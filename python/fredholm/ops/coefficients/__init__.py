"""From any basis on any domain to the spectral ops."""

from .analysis import analyze, synthesize

__all__ = ["analyze", "synthesize"]

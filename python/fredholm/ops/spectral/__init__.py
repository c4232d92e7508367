"""Transforms between functions and a basis's coefficients, and the layers fused with them."""

from .analysis import analyze, synthesize

__all__ = ["analyze", "synthesize"]

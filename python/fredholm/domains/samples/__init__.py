"""Weights for points that come without cells."""

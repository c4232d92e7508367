"""Derivatives and interpolation on grids, axis by axis."""

"""Weighted Lp distances between the rows of two matrices."""

"""Weights and normals from the cells of a mesh."""

"""Values and derivatives on scattered points, from a polynomial around each point.

`patches` chooses each point's neighbours on the host, once for a mesh. `polynomials` fits to them
in torch, so that gradients reach the points. `stencils` turns fits into weights, and keeps those.
"""

"""The quadrature rules of a grid's axes, with their interpolants and derivatives."""

"""The quadrature rules of a grid's axes, and the weights of their interpolants."""

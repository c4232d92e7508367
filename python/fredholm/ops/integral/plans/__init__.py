"""A plan is a kernel bound to its geometry. Each file holds one way to evaluate the sum."""

"""The sum over pairs of a radial profile that the native kernels have."""

"""The sum over pairs of a small network, with its first and second derivatives."""

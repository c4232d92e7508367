"""Convolutions on a lattice that are as accurate, entry by entry, as the direct sum."""

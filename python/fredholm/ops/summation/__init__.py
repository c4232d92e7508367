"""Sums of kernels that depend on the gap x - y alone, in linear time and to a tolerance.

`op.py` is the way in. `fast.py` runs a `layout` and checks its result.
"""

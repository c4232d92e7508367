"""Weakly singular kernels, by one sparse correction of the plain sum.

A smooth window eta(|x - y| / radius(y)) parts the kernel, and the plain sum is accurate for
k (1 - eta). So the correction is the integral of k eta against each node's shape function, less
what the sum has counted for it. A sharp cut would leave an error of low order at its seam.
"""

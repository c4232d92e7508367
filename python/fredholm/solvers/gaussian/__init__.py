"""The linear algebra of Gaussian processes: C = k(x_i, x_j) + diag(noises), in float64.

Points are (n, d), and all are present. Functions are (columns, n). `noises` are variances.
"""

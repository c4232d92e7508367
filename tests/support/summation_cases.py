"""Point sets and kernels for sums to a tolerance, and their errors against plain torch."""

import torch

import fredholm as fh
from fredholm.kernels import Cauchy, Gaussian, Laplace, Linear, Matern, Wendland

F64 = torch.float64
SETS = ("cube", "sphere", "clusters", "flat", "lattice", "coincident", "outlier")


def points_of(kind, count, dimension):
    x = torch.rand(count, dimension, dtype=F64)
    if kind == "sphere" and dimension > 1:
        x = torch.nn.functional.normalize(torch.randn_like(x))
    if kind == "clusters":
        widths = 10 ** (-1 - 3 * torch.rand(count, 1, dtype=F64))
        x = x[torch.randint(12, (count,))] + widths * torch.randn_like(x)
    if kind == "flat" and dimension > 1:
        x[:, -1] = 0
    if kind == "lattice":  # on the faces of boxes, and repeated
        x = (x * 2 ** (12 // dimension)).round() / 2 ** (12 // dimension)
    if kind == "coincident":
        x[: count // 10] = x[-1]
        x[count // 10 : count // 8] = x[-count // 8 :][: count // 8 - count // 10] * (1 + 1e-13)
    if kind == "outlier":
        x[0] = 1e5
    return x


def mesh_of(kind, count, dimension):
    x = points_of(kind, count, dimension)
    directions = x if kind == "sphere" else torch.randn_like(x)
    normals = torch.nn.functional.normalize(directions)
    return fh.Points(x, (0.5 + torch.rand(count, dtype=F64)) / count, normals=normals)


def yukawa(x, y):
    r = (x - y).norm(dim=-1)
    return torch.exp(-5 * r) / r


def skewed(x, y):
    """Neither even nor odd."""
    gap = y - x
    return (1 + 3 * gap[..., 0]) / (0.01 + gap.square().sum(-1)).sqrt()


# Each with its options.
KERNELS = {
    "single": (Laplace(), {}),
    "double": (Laplace("double"), {}),
    "narrow": (Gaussian(0.01), {}),
    "gaussian": (Gaussian(0.08), {}),
    "wide": (Gaussian(1.0), {}),
    "matern12": (Matern(0.1, 0.5), {}),
    "matern52": (Matern(0.03, 2.5), {"skip_self": True}),
    "cauchy": (Cauchy(0.05), {}),
    "wendland": (Wendland(0.3), {}),
    "yukawa": (Linear(yukawa), {"skip_self": True}),
    "skewed": (Linear(skewed), {}),
}


def fast(kernel, u, domain, tol, **options):
    """The sum on a tree however few the points are, and the plans that were recorded."""
    with fh.force_path("multipole"), fh.record_paths() as taken:
        out = fh.kernel_integral(kernel, u, domain, tol=tol, **options)
    return out, plans_in(taken)


def plans_in(taken):
    return [path for op, path in taken if op == "summation"]


def exact(kernel, u, domain, **options):
    """By the kernel's own `forward`, in plain torch."""
    with fh.force_path("reference"):
        return fh.kernel_integral(kernel, u, domain, **options)


def relative(found, expected, dim=None):
    found, expected = found.cpu(), expected.cpu()
    sizes = [torch.linalg.vector_norm(t, dim=dim) for t in (found - expected, expected)]
    return (sizes[0] / sizes[1]).max().item()

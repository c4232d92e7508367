"""Every invertible layer, the domains that it is tried on, and a dense Jacobian."""

import torch
from torch import nn

import fredholm as fh

F64 = torch.float64


def network(inputs, outputs, width=8):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def scattered(count, absent=0, meshes=()):
    points = (torch.arange(count) + torch.rand(*meshes, count, dtype=F64))[..., None] / count
    weights = (0.5 + torch.rand(*meshes, count, dtype=F64)) / count
    weights[..., :absent] = 0
    return fh.Points(points, weights, bounds=(0, 1))


DOMAINS = {
    "midpoint": lambda: fh.Grid(12, rule="midpoint"),
    "left": lambda: fh.Grid(16, rule="left", bounds=(-1, 2)),
    "gauss": lambda: fh.Grid(13, rule="gauss"),
    "points": lambda: scattered(15, absent=1),
}


def finite_rank(basis, coupling=None, **options):
    return lambda: fh.nn.BijectiveFiniteRank(2, basis, coupling, **options)


def ridge(activation):
    c, a, b = (nn.Parameter(torch.randn(2, 3)) for _ in range(3))
    return fh.kernels.Ridge(c, a, b, activation=activation)


def operator(inputs, outputs):
    return fh.nn.NeuralOperator(inputs, outputs, 4, fh.bases.Cosine(3), 2)


def mode_mask():
    return torch.arange(8).view(2, 4) % 3 == 0


KERNELS = {
    "gaussian": lambda: fh.kernels.Gaussian(0.05),
    "matrix": lambda: fh.kernels.MLP(network(2, 4), ("x", "y"), "matrix"),
    "diagonal": lambda: fh.kernels.MLP(network(2, 2), ("y", "x"), "diagonal"),
    "urysohn": lambda: fh.kernels.MLP(network(4, 2), ("x", "u_y", "y")),
    "hammerstein": lambda: fh.kernels.Hammerstein(fh.kernels.Matern(0.4, 1.5), network(2, 2)),
    "sigmoid": lambda: ridge("sigmoid"),
    "wire": lambda: ridge("wire"),
}
BIJECTIVE = {
    "convolution": finite_rank(fh.bases.Fourier(5)),
    "diagonal": finite_rank(fh.bases.Cosine(4), activation="smooth_leaky_relu"),
    "dense": finite_rank(fh.bases.Legendre(4), "dense", negative_slope=2.0),
    "low_rank": finite_rank(fh.bases.Sine(4), "low_rank", rank=3, activation="identity"),
    "wavelet": finite_rank(fh.bases.Wavelet(4, "db2"), weight=False, bias=False),
    "fields": lambda: finite_rank(fh.bases.Cosine(4), weight=network(1, 4), bias=network(1, 2))(),
    **{f"contractive_{name}": lambda k=k: fh.nn.Contractive(k()) for name, k in KERNELS.items()},
    "contractive_both": lambda: fh.nn.Contractive(
        fh.kernels.MLP(network(6, 2)), 2, activation="leaky_relu", radius=0.4
    ),
    "volterra": lambda: fh.nn.Volterra(KERNELS["urysohn"](), 2, activation="smooth_leaky_relu"),
    "volterra_linear": lambda: fh.nn.Volterra(KERNELS["matrix"]()),
    "channels": lambda: fh.nn.Coupling(operator(1, 1), [False, True]),
    "channels_affine": lambda: fh.nn.Coupling(operator(1, 2), [True, False], max_log_scale=1),
    "modes": lambda: fh.nn.Coupling(network(3, 5), mode_mask(), fh.bases.Cosine(4)),
    "modes_affine": lambda: fh.nn.Coupling(
        operator(2, 4), mode_mask(), fh.bases.Legendre(4), max_log_scale=1
    ),
    "chain": lambda: fh.nn.Chain(
        *[BIJECTIVE[name]() for name in ("diagonal", "contractive_urysohn", "channels")]
    ),
}
INJECTIVE = {
    "relu": lambda: fh.nn.InjectiveReLU(2, fh.bases.Cosine(4)),
    "lifting": lambda: fh.nn.Lifting(2, 3),
    "lifted_chain": lambda: fh.nn.Chain(
        INJECTIVE["relu"](), fh.nn.Lifting(4, 5), fh.nn.BijectiveFiniteRank(5, fh.bases.Cosine(3))
    ),
}
LAYERS = BIJECTIVE | INJECTIVE


def built(name, spread=0.5):
    """In float64, and far from the identity at which most layers start."""
    layer = LAYERS[name]().double()
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += spread * torch.randn_like(parameter)
    return layer


def functions(domain, count=3, channels=2):
    u = torch.randn(count, channels, *domain.shape, dtype=F64)
    return u * (domain.weights != 0).view(-1, 1, *domain.shape)


def dense_jacobian(layer, u, domain):
    """Of one function, between the orthonormal coordinates of the present points."""
    matrix = torch.autograd.functional.jacobian(lambda x: layer(x, domain), u[None])
    matrix = matrix.reshape(-1, len(domain.weights), len(u), len(domain.weights))
    present = domain.weights != 0
    roots = domain.weights[present].sqrt()
    matrix = matrix[:, present][..., present] * roots[:, None, None] / roots
    return matrix.flatten(2).flatten(0, 1)


def assert_bounds_hold(layer, domain, found, u):
    """On far pairs, near pairs, and the directions in which the Jacobian is most extreme."""
    starts = torch.cat([u, 30 * u, 0.01 * u])
    steps = [starts.roll(1, 0) - starts, 1e-3 * starts.flip(0)]
    present = domain.weights != 0
    extremes = u.new_zeros(2, u.shape[1], len(present))
    directions = torch.linalg.svd(dense_jacobian(layer, u[0], domain), False).Vh[[0, -1]]
    extremes[..., present] = directions.view(2, u.shape[1], -1) / domain.weights[present].sqrt()
    starts = torch.cat([starts, starts, u[:1], u[:1]])
    steps = torch.cat([*steps, 1e-4 * extremes.view(2, *u.shape[1:])])
    with torch.no_grad():
        images = layer(starts, domain)
        change = fh.norm(layer(starts + steps, domain) - images, domain)
    length, rounding = fh.norm(steps, domain), 1e-12 * fh.norm(images, domain)
    assert (change >= found.lower * length - rounding).all()
    assert (change <= found.upper * length + rounding).all()

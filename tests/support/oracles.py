"""Dense float64 formulas that share no code with the ops, and the comparison against them."""

import math

import numpy as np
import torch
from scipy import special
from torch.nn import functional

import fredholm as fh

RULES = [
    "left",
    "midpoint",
    "trapezoid",
    "corrected_trapezoid",
    "simpson",
    "boole",
    "gauss",
    "clenshaw_curtis",
]
ACTIVATIONS = {
    "identity": lambda z: z,
    "relu": torch.relu,
    "leaky_relu": lambda z: functional.leaky_relu(z, 0.2),
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def linear(u, weight, bias):
    return (u.movedim(1, -1) @ weight.T + bias).movedim(-1, 1)


def valid_count(rule, count):
    """The first node count from `count` on that the rule takes."""
    least, step = {"simpson": (3, 2), "boole": (5, 4), "corrected_trapezoid": (3, 1)}.get(
        rule, (1 + (rule in ("trapezoid", "clenshaw_curtis")), 1)
    )
    return least + max(0, math.ceil((count - least) / step)) * step


def axis_functions(basis, count, x):
    """(..., count) on [0, 1], and each function's half cycles."""
    if isinstance(basis, fh.bases.Legendre):
        p = [x**0, 2 * x - 1]
        for k in range(1, count):
            p.append(((2 * k + 1) * p[1] * p[k] - k * p[k - 1]) / (k + 1))
        return torch.stack([p[k] * math.sqrt(2 * k + 1) for k in range(count)], -1), [0] * count
    waves = {
        fh.bases.Fourier: [(2 * ((k + 1) // 2), k > 0 and k % 2 == 0) for k in range(count)],
        fh.bases.Cosine: [(k, False) for k in range(count)],
        fh.bases.Sine: [(k + 1, True) for k in range(count)],
    }[type(basis)]
    columns = [
        (torch.sin if sine else torch.cos)(math.pi * f * x) * (math.sqrt(2) if f else 1)
        for f, sine in waves
    ]
    return torch.stack(columns, -1), [f for f, _ in waves]


def basis_matrix(basis, points, bounds, cells=None):
    """(..., n, functions). With `cells`, modes at or above the Nyquist frequency are 0."""
    matrix = torch.ones_like(points[..., :1])
    factors = basis.bases if isinstance(basis, fh.bases.Product) else [basis]
    families = [factor for factor in factors for _ in factor.shape]
    for axis, (low, high) in enumerate(bounds):
        values, half_cycles = axis_functions(
            families[axis], basis.shape[axis], (points[..., axis] - low) / (high - low)
        )
        if cells is not None:
            values = values * (torch.tensor(half_cycles) < cells[axis])
        matrix = (matrix[..., None] * values[..., None, :]).flatten(-2) / math.sqrt(high - low)
    return matrix


def analyze(u, basis, domain):
    cells = None
    if isinstance(domain, fh.Grid):
        rules = [domain.rule] * len(domain.shape) if isinstance(domain.rule, str) else domain.rule
        cells = [
            math.inf if rule in ("gauss", "clenshaw_curtis") else n - (rule not in RULES[:2])
            for rule, n in zip(rules, domain.shape, strict=True)
        ]
    weighted = u.flatten(2) * domain.weights[..., None, :]
    return (weighted @ basis_matrix(basis, domain.points, domain.bounds, cells)).unflatten(
        2, basis.shape
    )


def synthesize(c, basis, domain, bounds=None):
    matrix = basis_matrix(basis, domain.points, bounds or domain.bounds)
    return (c.flatten(2) @ matrix.mT).unflatten(2, domain.shape)


def harmonics(degree, points):
    """SciPy's, made real, at unit vectors (..., n, 3): (..., n, degree²)."""
    x, y, z = np.moveaxis(points.detach().double().numpy()[..., None], -2, 0)
    n = np.sqrt(np.arange(degree**2)).astype(int)
    m = np.arange(degree**2) - n * n - n
    values = special.sph_harm_y(n, abs(m), np.arctan2(np.hypot(x, y), z), np.arctan2(y, x))
    parts = np.where(m < 0, values.imag, values.real) * (-1.0) ** m
    return torch.from_numpy(parts * np.where(m == 0, 1, math.sqrt(2)))


def assert_close(actual, expected, tolerance=None):
    """Equal up to rounding in the precision of `actual`, relative to the largest expected entry."""
    if tolerance is None:
        tolerance = 2e-12 if actual.dtype == torch.float64 else 2e-5
    assert actual.shape == expected.shape
    if expected.numel() > 0:
        # A handful of sums can all cancel, and then say nothing about the size of their terms.
        scale = max(expected.abs().max().item(), 1e-2 if expected.numel() > 8 else 0.5)
        torch.testing.assert_close(
            actual.cpu().to(expected.dtype), expected.cpu(), rtol=0, atol=tolerance * scale
        )


def assert_matches(function, oracle, inputs, dtype, device, tolerance=None):
    """Compares values, and all gradients under a random cotangent. Returns the paths taken."""
    ours = [x.detach().to(device, dtype).requires_grad_() for x in inputs]
    exact = [x.detach().to("cpu", torch.float64).requires_grad_() for x in ours]
    expected = oracle(*exact)
    cotangent = torch.randn_like(expected)
    with fh.record_paths() as taken:
        actual = function(*ours)
        gradients = torch.autograd.grad(actual, ours, cotangent.to(device, dtype))
    assert actual.dtype == dtype
    assert_close(actual, expected, tolerance)
    for gradient, wanted in zip(
        gradients, torch.autograd.grad(expected, exact, cotangent), strict=True
    ):
        assert_close(gradient, wanted, tolerance)
    return {path for _, path in taken}


def as_function(module, *args, **kwargs):
    """The module as a function of its input and parameters, and those parameters."""
    names, parameters = zip(*module.named_parameters(), strict=True)

    def call(u, *values):
        return torch.func.functional_call(
            module, dict(zip(names, values, strict=True)), (u, *args), kwargs
        )

    return call, list(parameters)


def random_points(*shape, bounds=(0.0, 1.0), dtype=torch.float64):
    """`shape` is (n, d) or (batch, n, d). The values are exact in float32."""
    points = bounds[0] + (bounds[1] - bounds[0]) * torch.rand(shape)
    return fh.Points(points.to(dtype), (torch.rand(shape[:-1]) / shape[-2]).to(dtype), bounds)

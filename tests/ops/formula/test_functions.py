"""Each traced function has torch's values and derivatives, alone and in random formulas."""

import math
import random

import pytest
import torch
from torch.nn import functional

import fredholm as fh
from formula_oracles import assert_fused, fused_sum, inputs, listed
from fredholm.ops.formula import scalars

MATRIX = (3, 3)
TABLES = (scalars.ARITHMETIC, scalars.PIECEWISE, scalars.ELEMENTARY, scalars.TESTS)
POSITIVE = ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "acosh", "arccosh", "pow", "polar")
WITHIN_ONE = ("asin", "arcsin", "acos", "arccos", "atanh", "arctanh")


@pytest.mark.parametrize(("name", "function", "count"), [*listed(*TABLES)])
def test_real_functions(name, function, count):
    def formula(x, y, u):
        a = 5 * (x - y)
        a = a.abs() + 1.1 if name in POSITIVE else a / 6 if name in WITHIN_ONE else a
        return function(*[a, x * y + 0.5, y + x + 0.6][:count]) * u

    if name == "hardsigmoid":  # torch has only its first derivative, and that to 8 digits
        assert_fused(formula, inputs(), orders=1, dtype=torch.float32)
    else:
        assert_fused(formula, inputs())


@pytest.mark.parametrize(
    ("name", "function", "count"), [*listed(scalars.ARITHMETIC, scalars.COMPLEX)]
)
def test_complex_functions(name, function, count):
    def formula(x, y, u):
        return function(*[torch.complex(x - y, x * u - 0.4), y * 1j + x, u + x][:count]) * u

    assert_fused(formula, inputs())


def in_place(x, y, u, a):
    gap = x - y
    gap *= 2
    x -= 0.5
    gap += x
    return functional.leaky_relu(gap.square_() - 0.3, 0.2, inplace=True)


def assigning(x, y, u, a):
    gap = x - y
    k = torch.zeros_like(gap, dtype=torch.complex128, device=gap.device)
    k[..., 0] = -gap[..., 1] * 1j
    k[..., 1:] = (gap * u + 0j)[..., :2]
    k[..., 2:] = x[..., :1] * 2j
    k[gap.norm(dim=-1) < 0.5] = 0.3
    k[gap > 0.4] = a[0, 0] + 1j
    return k * u


FORMULAS = {
    "assigning": lambda x, y, u, a: assigning(x + 0 * u, y, u, a),
    "layers": lambda x, y, u, a: functional.dropout(
        functional.prelu(functional.layer_norm(x - y, (3,), a[0], a[1]), a[2, :1]), training=False
    ),
    "distance": lambda x, y, u, a: functional.pairwise_distance(x, y, eps=0.1),
    "repeats": lambda x, y, u, a: 2.5 ** (1j * (x - y).repeat_interleave(2, -1)),
    "operators": lambda x, y, u, a: (
        (1 - (x - y)) / 3 + 2 / (x + y) - 2 ** (x * y) + (-(x * u)) ** 3
    ),
    "powers": lambda x, y, u, a: (x + y) ** -2.5 + (x * y) ** 0.3 + (x + y) ** a[0] + (x - y) ** 0,
    "remainders": lambda x, y, u, a: (x - y) % 0.3 + ((x - y).detach() // 0.3) * u,
    "truth": lambda x, y, u, a: (((x > y) & ~(x > 2 * y)) | ((x == y) ^ (u < x))) * u,
    "counts": lambda x, y, u, a: (2 * (x > y).sum(-1, keepdim=True) - 1) * u + ((x > y) + (x > u)),
    "where": lambda x, y, u, a: (
        torch.where(x > y, u, 0.3) + (x * y).where(x < y, x) + (x - y).masked_fill(u > 0.5, 2)
    ),
    "casts": lambda x, y, u, a: (
        (4 * (x - y)).long() * u + (x < y).double() + (x * y).to(u).type_as(u)
    ),
    "keywords": lambda x, y, u, a: (
        torch.add(x, y, alpha=0.3).clamp(max=0.9)
        + functional.gelu(x - y, approximate="tanh")
        + functional.softplus(x - y, beta=3, threshold=1)
    ),
    "index": lambda x, y, u, a: (
        (x - y)[..., 0] * (x * y)[:, :, :, -1] + (x - u * y)[..., [2, 0]][..., 1:].squeeze(-1)
    ),
    "stack": lambda x, y, u, a: torch.stack([(x - y).flip(-1), x * y], -1).flatten(3).roll(1, -1),
    "cat": lambda x, y, u, a: torch.cat(torch.broadcast_tensors(x, y), -1).sin(),
    "expand": lambda x, y, u, a: torch.cat([t.expand(2, 7, 9, 3).exp() for t in (x, y, u)], -1),
    "unbind": lambda x, y, u, a: math.prod((x - y).unbind(-1)) + (x + y).chunk(3, -1)[1][..., 0],
    "reshape": lambda x, y, u, a: (
        lambda d: (d[..., None] * d.unsqueeze(3)).tril().reshape(*d.shape[:3], 9)
    )(x - y),
    "sums": lambda x, y, u, a: (
        (x - y).mean(-1)
        + (x * y).prod(3)
        + (x - y).logsumexp(dim=-1)
        + (x > y).any(-1)
        + (x * u).sum(axis=-1)
    ),
    "extremes": lambda x, y, u, a: (
        (x - y).amax(-1)
        + (x * y).amin(-1)
        + (x + y).max(-1).values
        + torch.min(x - y, -1)[1]
        + torch.max(x, y)[..., 0]
    ),
    "norms": lambda x, y, u, a: (
        sum(torch.linalg.vector_norm(x - y, p, dim=-1) for p in (1, 2, 2.7, math.inf))
        + (x * y).norm(dim=-1)
        + torch.linalg.norm(x + y, ord=3, dim=-1)
    ),
    "softmax": lambda x, y, u, a: (x - y).softmax(-1) + functional.log_softmax(x * y, dim=-1),
    "angles": lambda x, y, u, a: (
        functional.normalize(x - y, dim=-1) * functional.cosine_similarity(x, y, dim=-1)[..., None]
    ),
    "cross": lambda x, y, u, a: torch.linalg.cross(x - y, u) * torch.linalg.vecdot(x, y)[..., None],
    "matrix": lambda x, y, u, a: (
        ((x - y) @ a).tanh() @ a[0] + functional.linear(x * y, a, a[1]).sum(-1)
    ),
    "batched": lambda x, y, u, a: (
        ((x - y)[..., None, :] @ (a * u[..., None]) @ a.T)[..., 0, :]
        + (a @ (x + y)[..., None])[..., 0]
    ),
    "einsum": lambda x, y, u, a: (
        torch.einsum("...i,ij,...j->...", x - y, a, x - y) + torch.einsum("sijd,sijd->sij", x, y)
    ),
    "each_side": lambda x, y, u, a: (
        torch.special.i0(x @ a) * (y.cumsum(-1) + u.sort(-1).values.lgamma())
    ),
    "one_side": lambda x, y, u, a: x.sin() * a[0],
    "factories": lambda x, y, u, a: (
        (x - y).new_ones(3) * torch.full_like(x - y, 0.7) * u + x.new_tensor([1, 2, 3])
    ),
    "waves": lambda x, y, u, a: (
        lambda r: torch.exp(2.3j * r) / r + (1 + 1j) ** 2 * (r + 1j) ** -2
    )((x - y).norm(dim=-1)),
    "complex_sums": lambda x, y, u, a: (
        ((x - 1j * y) @ (a * (1 + 2j))).sum(-1) + (x + 1j * y).norm(dim=-1)
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas(name, dtype):
    assert_fused(FORMULAS[name], inputs(MATRIX), dtype=dtype)


def test_operations_in_place():
    assert_fused(lambda x, *rest: in_place(x.clone(), *rest), inputs(MATRIX), orders=0)


@pytest.mark.parametrize("name", ["clamp", "relu", "hardtanh", "abs", "amax", "max", "norm"])
def test_gradients_at_kinks_are_those_of_torch(name):
    function = {
        "clamp": lambda d: d.clamp(0, 1),
        "amax": lambda d: d.amax(-1),
        "max": lambda d: d.max(-1).values + torch.maximum(d[..., 0], d[..., 1]),
        "norm": lambda d: d.norm(dim=-1) + d.norm(p=1, dim=-1),
        "hardtanh": functional.hardtanh,
    }.get(name) or getattr(torch, name)
    x, y, *others = inputs(queries=20, sources=20)
    assert_fused(lambda x, y, u: function(x - y), [x.round(), y.round(), *others], orders=1)


SPECIAL = [0, 1e-30, 1e-8, 0.3, 1, 2.5, 17, 80, 200, 1e5, 1e30, math.inf]


@pytest.mark.parametrize(
    "name",
    [
        "exp",
        "expm1",
        "log",
        "log1p",
        "sin",
        "cos",
        "tanh",
        "sigmoid",
        "erf",
        "erfc",
        "sqrt",
        "floor",
        "round",
        "atan",
        "sinh",
        "asinh",
    ],
)
def test_the_whole_range_and_special_values(name, dtype, device):
    x = torch.tensor([*SPECIAL, *[-v for v in SPECIAL], math.nan], dtype=dtype)
    x = torch.cat([x, 3 * torch.randn(300, dtype=dtype)])
    function, n = getattr(torch, name), len(x)
    kernel = fh.kernels.Nonlinear(lambda x, y, u_x, u_y: function(u_x * u_y))
    one = fh.Points(torch.zeros(1, 1), torch.ones(1)).to(device)
    options = {"query": fh.Grid(n, rule="left"), "u_query": x.to(device)[None, None]}
    found = fh.kernel_integral(kernel, x.new_ones(1, 1, 1).to(device), one, **options)[0, 0]
    limits, expected = torch.finfo(dtype), function(x.double()).to(dtype)
    torch.testing.assert_close(
        found.cpu(), expected, rtol=64 * limits.eps, atol=limits.tiny, equal_nan=True
    )


UNARY = [torch.sin, torch.tanh, torch.erf, functional.silu, torch.atan, torch.neg, torch.square]
UNARY += [lambda a: (a * a + 0.5).rsqrt(), lambda a: (a * a).log1p(), lambda a: torch.exp(-a * a)]
UNARY += [lambda a: a.clamp(min=0.4), lambda a: a.roll(1, -1), lambda a: a * -1.7, lambda a: 2 - a]
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: a / (b * b + 1)]
BINARY += [
    lambda a, b: torch.where(a < 0.9 * b, a, b * b),
    lambda a, b: a * b.norm(dim=-1, keepdim=True),
]


def random_formula(seed):
    """Later steps reuse earlier ones, so the graph has shared terms."""

    def formula(x, y, u, a, b):
        draws = random.Random(seed)
        values = [x, y, u, a[0], b * u, x - y, (x * y) @ a]
        for _ in range(12):
            first = draws.choice(values[-3:])
            if draws.random() < 0.45:
                values.append(draws.choice(UNARY)(first))
            else:
                pair = draws.sample([first, draws.choice(values)], 2)
                values.append(draws.choice(BINARY)(*pair))
        return values[-1] + values[-2] * x

    return formula


@pytest.mark.parametrize("seed", range(60))
def test_random_formulas(seed):
    sizes = random.Random(seed).choices([1, 2, 15, 17, 70], k=2)
    assert_fused(random_formula(seed), inputs(MATRIX, (), queries=sizes[0], sources=sizes[1]))


@pytest.mark.parametrize("seed", range(60, 63))
def test_random_formulas_on_every_back_end(seed, dtype, device):
    tensors = inputs(MATRIX, (), queries=70, sources=37)
    assert_fused(random_formula(seed), tensors, dtype=dtype, device=device)


def test_a_branch_that_is_not_taken_has_no_gradient():
    def coulomb(x, y, u):
        r = (x - y).norm(dim=-1, keepdim=True)
        return torch.where(r > 0, u / r, 0)

    _, y, weights, u = (t.requires_grad_() for t in inputs())
    found = torch.autograd.grad(fused_sum(coulomb, y, y, weights, u).sum(), [y, u])
    plain = fused_sum(
        lambda x, y, u: u / (x - y).norm(dim=-1, keepdim=True), y, y, weights, u, skip_self=True
    )
    torch.testing.assert_close(found, torch.autograd.grad(plain.sum(), [y, u]))


def test_factors_whose_product_is_out_of_range():
    def in_si_units(x, y, u):
        return (x * y * 1e20) * 6.6e-34 * 1e-14 / 1e-20 / 1e-20 * 1e-13

    assert_fused(in_si_units, inputs(), orders=0, dtype=torch.float32)

"""Every rule on special values, against torch in float64, and where torch fails, against truth."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import special

import fredholm as fh
from formula_oracles import assert_fused, fused_sum, inputs, listed
from fredholm.ops.formula import scalars

SIZES = [0, 1e-30, 1e-8, 0.3, 1, 2, 3, 17, 89, 200, 1e5, 1e30, math.inf]
VALUES = [*SIZES, *[-size for size in SIZES[1:]], math.nan]
TABLES = (scalars.ARITHMETIC, scalars.PIECEWISE, scalars.ELEMENTARY, scalars.TESTS)
ONE = fh.Points(torch.zeros(1, 1), torch.ones(1))


def fused(function, given):
    """function(*given) for (arguments, n), with each argument as a value of the pair."""
    kernel = fh.kernels.Nonlinear(lambda x, y, u_x, u_y: function(*(u_x * u_y).split(1, -1)))
    query = fh.Grid(given.shape[1], rule="left")
    ones = given.new_ones(1, len(given), 1)
    return fh.kernel_integral(kernel, ones, ONE.to(given.device), query=query, u_query=given[None])[
        0, 0
    ]


def orders(function, given):
    """The values, the first derivatives, and the second ones in the first argument."""
    given = given.clone().requires_grad_()
    found = [function(given)[None]]
    for _ in range(2):
        if not found[-1].requires_grad:
            return [*found, torch.zeros_like(given)]
        options = {"create_graph": True, "materialize_grads": True}
        found += torch.autograd.grad(found[-1][0].sum(), given, **options)
    return found


# In their place, since torch's derivatives are missing, or wrong for some arguments.
TRUE_FORMS = {
    "hardsigmoid": lambda a: torch.nn.functional.relu6(a + 3) / 6,
    "polar": lambda a, b: torch.complex(a * b.cos(), a * b.sin()),
}


def real(z):
    return z.real + 2 * z.imag if z.is_complex() else z


@pytest.mark.parametrize(("name", "function", "count"), [*listed(*TABLES)])
def test_rules_on_special_values(name, function, count, dtype):
    values = VALUES if count < 3 else VALUES[::2]
    given = torch.tensor([*itertools.product(values, repeat=count)], dtype=dtype).T.contiguous()
    with fh.record_paths() as taken:
        found = orders(lambda t: fused(lambda *a: real(function(*a)), t), given)
    assert ("kernel_integral", "formula") in taken
    plain = TRUE_FORMS.get(name, function)
    own, exact = (orders(lambda t: real(plain(*t)).to(t.dtype), t) for t in (given, given.double()))
    limits, is_finite = torch.finfo(dtype), given.isfinite().all(0)
    # Where torch's derivatives cancel, pass a kink or are themselves rounded to whole numbers.
    is_open = {
        "sinc": given[0].abs() < 1e-7,
        "pow": given[-1].abs() > 1e29,
        "fmod": (given[0] / given[-1]).abs() > 1e3,
        **dict.fromkeys(["clamp", "clip"], given[count // 2] == given[-1]),
        **dict.fromkeys(["elu", "celu", "selu"], given[0] == 0),
        **dict.fromkeys(["hypot", "atan2", "arctan2"], given.abs().amax(0) < 1e-7),
    }.get(name, False)
    for order, (ours, same, best) in enumerate(zip(found, own, exact, strict=False)):
        slack = {"rtol": 1e3 * limits.eps, "atol": 8 * limits.eps if order else 1e-36}
        is_right = ours.isclose(same, **slack, equal_nan=True) | ours.isclose(
            best.to(dtype), **slack
        )
        is_right |= ~(is_finite | ours.isfinite() | same.isfinite())  # inf for NaN, or the reverse
        if order > 0:  # where there is no value or no derivative, a convention will do
            is_defined = (same.abs() < limits.max / 4) & own[order - 1].isfinite().all(0)
            is_right |= ~(is_defined & is_finite & own[0].isfinite()) | is_open
        assert given[:, ~is_right.all(0)].T.tolist() == [], f"in the derivative of order {order}"


ROWS = {
    "norms": lambda t: sum(t.norm(p=p, dim=-1) for p in (0.5, 1, 3, math.inf)),
    "norm": lambda t: t.norm(dim=-1),
    "extremes": lambda t: t.amax(-1) + 2 * t.amin(-1) + t.max(-1).values,
    "logsumexp": lambda t: t.logsumexp(-1),
    "softmax": lambda t: t.softmax(-1)[..., 0],
    "log_softmax": lambda t: t.log_softmax(-1)[..., 0],
    "prod": lambda t: t.prod(-1) + t.mean(-1),
    "normalize": lambda t: torch.nn.functional.normalize(t, dim=-1)[..., 0],
}


@pytest.mark.parametrize("name", ROWS)
def test_reductions_on_special_values(name):
    values = [0, 1e-30, -0.3, 1, -1, 200, 1e30, math.inf, -math.inf, math.nan]
    given = torch.tensor([*itertools.product(values, repeat=3)], dtype=torch.float64).T.contiguous()
    found = orders(lambda t: fused(lambda *a: ROWS[name](torch.cat(a, -1)), t), given)
    expected = orders(lambda t: ROWS[name](t.T), given)
    torch.testing.assert_close(found[0], expected[0], equal_nan=True)
    is_defined = expected[1].isfinite() & (given.abs() < 1e30).all(0)  # where torch loses ties
    torch.testing.assert_close(found[1][is_defined], expected[1][is_defined])


BESSEL = {
    torch.special.bessel_j0: lambda x, n: special.jvp(0, x, n),
    torch.special.bessel_j1: lambda x, n: special.jvp(1, x, n),
    torch.special.bessel_y0: lambda x, n: special.yvp(0, x, n),
    torch.special.bessel_y1: lambda x, n: special.yvp(1, x, n),
    torch.special.modified_bessel_k0: lambda x, n: special.kvp(0, x, n),
    torch.special.modified_bessel_k1: lambda x, n: special.kvp(1, x, n),
}


@pytest.mark.parametrize("path", ["formula", "reference"])
@pytest.mark.parametrize("function", BESSEL)
def test_bessel_functions_and_two_derivatives(function, path, dtype, device):
    x = torch.cat([torch.logspace(-5, 4, 300), torch.linspace(1, 9, 81)]).to(dtype)
    x = torch.cat([x, -x, x[:1] * 0]) if "j" in function.__name__[-2:] else x
    with fh.force_path(path):
        found = orders(lambda t: fused(function, t), x[None].to(device))
    for order, ours in enumerate(found):
        expected = torch.from_numpy(BESSEL[function](x.double().numpy(), order))
        size = expected.abs() + (1e-25 if "k" in function.__name__ else 1 / (1 + x.abs()).sqrt())
        most = (
            30
            if path == "formula"
            else 30 * 1000**order * (1 if dtype == torch.float64 else 30.0**-order)
        ) * torch.finfo(dtype).eps
        assert ((ours[0].cpu() - expected).abs() / size).max() < 3 * most


@pytest.mark.parametrize("function", BESSEL)
def test_bessel_functions_at_the_ends_of_their_range(function):
    x = torch.tensor([[0, -1, math.nan, 1e200]], dtype=torch.float64)
    expected = getattr(special, function.__name__[-2:])(x[0, :3].numpy())
    np.testing.assert_allclose(fused(function, x), [*expected, 0], atol=1e-14)


def test_a_bessel_function_of_one_side_or_of_a_parameter_has_its_derivative():
    def formula(x, y, u, a):
        return torch.special.bessel_j0(x) * torch.special.modified_bessel_k1(a) * (y + u)

    tensors = [t.requires_grad_() for t in inputs((), queries=2, sources=3, batch=1)]
    assert torch.autograd.gradcheck(lambda *t: fused_sum(formula, *t), tensors)
    with pytest.raises(ValueError, match="airy_ai, which has no derivative"):
        fused_sum(lambda x, y, u, a: torch.special.airy_ai(x - y), *tensors)


def of_distance(function, x, y, distance=lambda gap: gap.norm(dim=-1, keepdim=True)):
    ones = y.new_ones(1, 1, len(y))
    return fused_sum(lambda x, y, u: function(distance(x - y)) * u, x, y, ones[0, 0], ones).sum()


DISTANCES = {
    "norm": lambda gap: gap.norm(dim=-1, keepdim=True),
    "sqrt": lambda gap: gap.square().sum(-1, keepdim=True).sqrt(),
    "power": lambda gap: (gap * gap).sum(-1, keepdim=True) ** 0.5,
    "form": lambda gap: (gap @ torch.eye(2).double() * gap).sum(-1, keepdim=True).sqrt(),
    "hypot": lambda gap: torch.hypot(*gap.split(1, -1)),
}


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize(
    ("function", "curvature"),
    [
        (lambda r: torch.exp(-((r / 0.3) ** 2) / 2), -1 / 0.09),
        (lambda r: (1 + 2.2 * r) * torch.exp(-2.2 * r), -(2.2**2)),
        (torch.cos, -1),
        (torch.special.bessel_j0, -1 / 2),
        (lambda r: r**3, 0),
    ],
)
def test_a_smooth_function_of_a_distance_has_its_curvature_at_zero(function, curvature, distance):
    y = torch.tensor([[0.3, 0.4]], dtype=torch.float64)

    def total(x):
        return of_distance(function, x[None], y, DISTANCES[distance])

    assert not torch.autograd.functional.jacobian(total, y[0]).any()
    found = torch.autograd.functional.hessian(total, y[0])
    torch.testing.assert_close(found, curvature * torch.eye(2, dtype=torch.float64))


def test_the_root_of_a_gap_keeps_its_infinite_slope():
    x = torch.zeros(1, 1, requires_grad=True)
    total = of_distance(torch.sqrt, x, x.detach(), lambda gap: gap)
    assert torch.autograd.grad(total, x)[0] == math.inf


@pytest.mark.parametrize("unit", [1e8, 1e-8])
@pytest.mark.parametrize(
    "function", [lambda s: s**-1.5, lambda s: s.sqrt() ** -3, lambda s: s**-1.4, torch.rsqrt]
)
def test_the_slope_of_a_negative_power_stays_in_range(function, unit):
    x, y = unit * torch.randn(2, 30, 3)
    grads = []
    for own in (x.requires_grad_(), x.double()):
        total = of_distance(function, own, y.to(own), lambda g: g.square().sum(-1, keepdim=True))
        grads += torch.autograd.grad(total, own)
    assert (grads[0] - grads[1]).norm() < 1e-4 * grads[1].norm()


def test_remainders_are_those_of_torch_to_the_last_bit(dtype, device):
    a = torch.cat([torch.arange(-50, 50, dtype=dtype) / 10, 1e9 * torch.randn(100, dtype=dtype)])
    for b in (0.1, -0.3):
        given = torch.stack([a, torch.full_like(a, b)])
        for function in (torch.remainder, torch.fmod, torch.floor_divide):
            count = 100 if function is torch.floor_divide else 200
            found = fused(function, given[:, :count].to(device)).cpu()
            assert torch.equal(found, function(*given[:, :count]))


@pytest.mark.parametrize(
    "function",
    [
        lambda n: n * n % 101,
        lambda n: n**2 % 101,
        lambda n: (n + 2**25) % 7,
        lambda n: n * 10**15 % 7,
        lambda n: (n + 17 * 10**17) % 7,
        lambda n: (n.int() + (2**31 - 99)) % 7,
    ],
)
def test_whole_numbers_are_exact(function):
    given = torch.randint(9000, (1, 50)).float()
    assert torch.equal(
        fused(lambda t: function(t.long()), given), function(given[0].long()).float()
    )


def test_a_factor_of_xlogy_that_is_zero_has_a_gradient():
    tensors = [*inputs(), torch.zeros((), dtype=torch.float64)]
    assert_fused(lambda x, y, u, c: torch.xlogy(c, x + y) * u, tensors, orders=1)


def test_a_whole_compiled_graph_drops_no_gradient_of_a_bessel_function():
    k, grid = torch.ones((), requires_grad=True), fh.Grid(5, rule="left")
    kernel = fh.kernels.Linear(lambda x, y: k * torch.special.bessel_j0(k * (x - y)))
    whole = torch.compile(
        lambda u: fh.kernel_integral(kernel, u, grid), fullgraph=True, backend="eager"
    )
    with pytest.raises(Exception, match="no derivative in a whole"):
        whole(torch.ones(1, 1, 5))

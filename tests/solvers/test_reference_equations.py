"""Integral equations whose solutions are known."""

import math

import pytest
import torch

import fredholm as fh
from equations import constant, nodes
from fredholm.kernels import Abel, Cauchy, Hammerstein, Linear, Nonlinear, Urysohn


def at(*places):
    points = torch.tensor(places, dtype=torch.float64)[:, None]
    return fh.Points(points, torch.ones(len(places)))


def values(solution, f, *places):
    query = at(*places)
    return solution.at(query, f(nodes(query))).flatten().tolist()


def order(error, n):
    return math.log2(error(n) / error(2 * n))


def trapezoid(cells, **options):
    return fh.Grid(cells + 1, rule="trapezoid", **options)


@pytest.mark.parametrize("method", ["auto", "direct", "gmres", "picard", "anderson", "newton"])
@pytest.mark.parametrize(
    ("sign", "expected"),
    [
        (1, [1.919031993127, 1.639695221798, 1.820784982833]),
        (-1, [0.657411533787, 0.755718116647, 0.691207065063]),
    ],
)
def test_love(sign, expected, method):
    grid = fh.Grid(32, rule="gauss", bounds=(-1, 1))
    kernel = Linear(lambda x, y: sign / math.pi * Cauchy(1.0)(x, y))
    solution = fh.solve(kernel, torch.ones_like(nodes(grid)), grid, method=method)
    found = [
        *values(solution, torch.ones_like, 0, 1),
        fh.integrate(solution.value, grid).item() / 2,
    ]
    assert found == pytest.approx(expected, abs=1e-10)


CHANDRASEKHAR = {
    0.5: [1.072368762030, 1.187735132670, 1.251259563383],
    0.9: [1.172143053516, 1.556033802021, 1.850098516770],
    1: [1.247350442494, 2.012778769997, 2.907810529079],
}


def cubed_gauss():
    grid = fh.Grid(100, rule="gauss")
    return fh.Points(grid.points**3, 3 * grid.points[:, 0] ** 2 * grid.weights)


@pytest.mark.parametrize("method", ["auto", "picard", "anderson", "newton"])
@pytest.mark.parametrize("c", [0.5, 0.9])
def test_chandrasekhar(c, method):
    domain, kernel = cubed_gauss(), Nonlinear(lambda x, y, h, g: c / 2 * x * h * g / (x + y))
    solution = fh.solve(kernel, torch.ones_like(nodes(domain)), domain, method=method)
    found = values(solution, torch.ones_like, 0.1, 0.5, 1)
    assert found == pytest.approx(CHANDRASEKHAR[c], abs=1e-10)
    mass = fh.integrate(solution.value, domain).item()
    assert mass == pytest.approx(2 / c * (1 - math.sqrt(1 - c)), abs=1e-10)


@pytest.mark.parametrize("options", [{}, {"method": "picard", "damping": 0.5}], ids=str)
def test_chandrasekhar_without_absorption(options):
    domain = cubed_gauss()
    kernel = Hammerstein(Linear(lambda x, y: y / (x + y) / 2), torch.reciprocal)
    zero = torch.zeros_like(nodes(domain))
    solution = fh.solve(kernel, zero, domain, initial=zero + 1, **options)
    found = [1 / value for value in values(solution, torch.zeros_like, 0.1, 0.5, 1)]
    assert found == pytest.approx(CHANDRASEKHAR[1], abs=1e-10)


def bratu(strength):
    return Hammerstein(Linear(lambda x, y: strength * (x.minimum(y) - x * y)), torch.exp)


@pytest.mark.parametrize(
    ("height", "expected"), [(None, 0.140539214400), (1, 0.140539214400), (4, 4.091467246189)]
)
def test_both_branches_of_bratu_at_second_order(height, expected):
    def error(cells):
        x = nodes(grid := trapezoid(cells))
        initial = height and height * torch.sin(math.pi * x)
        u = fh.solve(bratu(1), 0 * x, grid, initial=initial).value
        return abs(u[0, 0, cells // 2].item() - expected)

    assert order(error, 64) == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("method", ["auto", "picard", "anderson", "newton"])
def test_bratu_has_no_solution_above_its_critical_value(method):
    grid = trapezoid(100)
    zero = 0 * nodes(grid)
    assert fh.solve(bratu(3.5), zero, grid, method=method).converged
    with pytest.raises(fh.ConvergenceError, match=r"no solution|diverged"):
        fh.solve(bratu(3.53), zero, grid, method=method)


@pytest.mark.parametrize("method", ["auto", "marching", "picard", "newton"])
@pytest.mark.parametrize(
    ("kernel", "exact"),
    [(Urysohn(lambda x, y, u: -(u**2)), torch.tanh), (Linear(lambda x, y: y - x), torch.sin)],
    ids=["tanh", "sin"],
)
def test_volterra_at_second_order_and_extrapolated(kernel, exact, method):
    def errors(cells):
        x = nodes(grid := trapezoid(cells))
        u = fh.solve(kernel, x, grid, causal=True, method=method).value
        return (u - exact(x))[..., :: cells // 10]

    coarse, fine = errors(200), errors(400)
    assert math.log2(coarse.norm() / fine.norm()) == pytest.approx(2, abs=0.01)
    assert ((4 * fine - coarse) / 3).abs().max() < 1e-10


@pytest.mark.parametrize("method", ["auto", "direct"])
def test_abel(method):
    def errors(cells):
        x = nodes(grid := trapezoid(cells))
        u = fh.solve(Abel(constant(-1)), x**0, grid, causal=True, method=method).value
        return (u - torch.special.erfcx((math.pi * x).sqrt())).abs()

    coarse, fine = errors(400), errors(800)
    assert math.log2(coarse[0, 0, -1] / fine[0, 0, -1]) == pytest.approx(1.5, abs=0.05)
    assert math.log2(coarse.max() / fine.max()) == pytest.approx(1, abs=0.05)
    grid = trapezoid(400)
    solution = fh.solve(Abel(constant(-1)), nodes(grid) ** 0, grid, causal=True, method=method)
    found = values(solution, torch.ones_like, 0.25, 1)
    assert found == pytest.approx([0.460789288392, 0.282059176176], abs=5e-5)


def amari(rate, cells, start, method):
    """The bump's width and peak, from a bump of the width `start`."""
    x = nodes(grid := fh.Grid(cells, rule="midpoint", bounds=(-5, 5)))
    hat = Linear(lambda x, y: (1 - (x - y).abs()) * torch.exp(-(x - y).abs()))
    initial = sum(t * torch.exp(-t.abs()) for t in (start / 2 + x, start / 2 - x))
    u = fh.solve(Hammerstein(hat, rate), 0 * x, grid, initial=initial, method=method).value
    return (u > 0.25).sum().item() * 10 / cells, u.max().item()


@pytest.mark.parametrize("method", ["auto", "picard"])
@pytest.mark.parametrize("start", [1.5, 2.5])
def test_the_stable_amari_bump(start, method):
    cell = 10 / 500
    # A sharp step pins the edges to the nodes, up to 4.2 cells off. One a cell wide does not.
    width, peak = amari(lambda u: torch.sigmoid((u - 0.25) / cell * 2), 500, start, method)
    assert abs(width - 2.153292364110) < 2 * cell
    assert peak == pytest.approx(0.733705043616, abs=1e-3)
    width, _ = amari(lambda u: (u > 0.25).to(u.dtype), 500, start, method)
    assert abs(width - 2.153292364110) < 4.3 * cell


def test_newton_reaches_the_unstable_amari_bump():
    width, peak = amari(lambda u: torch.sigmoid((u - 0.25) * 400), 2000, 0.37, "newton")
    assert (width, peak) == pytest.approx((0.357402956181, 0.298915939765), abs=0.01)


def test_separable_kernels():
    x, product = nodes(grid := fh.Grid(12, rule="gauss")), Linear(lambda x, y: x * y)
    assert (fh.solve(product, x.exp(), grid).value - x.exp() - 1.5 * x).abs().max() < 1e-10
    starts = torch.cat([0.75 * x, 1.8 * x, 2.2 * x, 9 * x])
    f = 0.75 * x.expand(4, 1, -1)
    found = fh.solve(Hammerstein(product, torch.square), f, grid, initial=starts).value
    assert (found - torch.cat([x, x, 3 * x, 3 * x])).abs().max() < 1e-10


def test_brownian_kernel():
    kernel = Linear(lambda x, y: -x.minimum(y))

    def error(cells):
        x = nodes(grid := fh.Grid(cells, rule="midpoint"))
        return (fh.solve(kernel, x, grid).value - x.sinh() / math.cosh(1)).abs().max()

    def excess(cells):
        return fh.logdet(kernel, fh.Grid(cells, rule="midpoint")).item() - 0.433780830483

    assert order(error, 100) == pytest.approx(2, abs=0.02)
    assert order(excess, 100) == pytest.approx(2, abs=0.02)
    assert excess(100) == pytest.approx(-3.2e-6, abs=1e-7)


def test_second_kind_equation_and_its_determinant():
    x, kernel = nodes(grid := fh.Grid(5, rule="gauss")), Linear(lambda x, y: -x * y)
    assert (fh.solve(kernel, x, grid).value - 0.75 * x).abs().max() < 1e-14
    assert fh.logdet(kernel, grid).item() == pytest.approx(math.log(4 / 3), abs=1e-14)

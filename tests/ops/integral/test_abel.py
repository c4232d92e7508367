"""Product integration, against the fractional integrals of powers."""

import math

import pytest
import torch

import fredholm as fh
from equations import constant, nodes, padded_meshes
from fredholm.kernels import Abel, Attention, Gaussian, Hammerstein, Urysohn
from oracles import assert_close


def of_power(x, k, alpha):
    return (
        x ** (k + 1 - alpha) * math.gamma(k + 1) * math.gamma(1 - alpha) / math.gamma(k + 2 - alpha)
    )


@pytest.mark.parametrize("alpha", [0, 0.3, 0.5, 0.95])
def test_linear_functions_are_exact_on_a_shuffled_graded_mesh(alpha, dtype):
    points = (torch.randperm(400).double() / 399)[:, None] ** 5
    x = nodes(mesh := fh.Points(points, torch.ones(400)))
    found = fh.kernel_integral(Abel(constant(1), alpha), (2 - x).to(dtype), mesh, causal=True)
    assert_close(found, (2 * of_power(x, 0, alpha) - of_power(x, 1, alpha)).to(dtype))


@pytest.mark.parametrize(("between", "expected"), [(False, 2), (True, 1.7)])
def test_the_order(between, expected):
    def error(cells):
        grid = fh.Grid(cells + 1, rule="trapezoid")
        query = fh.Grid(cells, rule="midpoint") if between else grid
        found = fh.kernel_integral(
            Abel(constant(1), 0.3), nodes(grid) ** 2, grid, query=query, causal=True
        )
        return (found - of_power(nodes(query), 2, 0.3)).abs().max()

    assert math.log2(error(400) / error(800)) == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize("rule", ["left", "midpoint", "gauss"])
def test_it_starts_at_the_lower_bound(rule):
    x = nodes(grid := fh.Grid(7, rule=rule, bounds=(100, 102)))
    found = fh.kernel_integral(Abel(constant(1)), x**0, grid, causal=True)
    assert_close(found, 2 * (x - 100).sqrt())


@pytest.mark.parametrize("shared", [False, True])
def test_absent_points_are_as_if_removed_and_all_nestings_agree(shared):
    domain = padded_meshes(shared, d=1)
    u = torch.randn(3, 2, 9, dtype=torch.float64).where(domain.weights[:, None] > 0, math.nan)
    smooth = Gaussian(0.4)
    forms = [
        Abel(Hammerstein(smooth, torch.sin)),
        Hammerstein(Abel(smooth), torch.sin),
        Abel(Urysohn(lambda x, y, u: smooth(x, y) * u.sin())),
    ]
    for kernel in forms:
        found = fh.kernel_integral(kernel, u, domain, causal=True)
        for i, kept in enumerate(domain.weights > 0):
            mesh = fh.Points(domain.points.expand(3, -1, -1)[i, kept], torch.ones(8))
            alone = fh.kernel_integral(forms[0], u[i : i + 1, :, kept], mesh, causal=True)
            assert_close(found[i : i + 1, :, kept], alone)
            assert not found[i, :, ~kept].any()


def test_gradients_of_the_points_and_the_exponent():
    def integral(u, points, alpha):
        mesh = fh.Points(points, torch.ones(6), (0, 1))
        return fh.kernel_integral(Abel(Gaussian(0.5), alpha), u, mesh, causal=True)

    inputs = [torch.randn(2, 1, 6), 0.1 + torch.rand(6, 1) / 2, torch.tensor(0.4)]
    assert torch.autograd.gradcheck(integral, [t.double().requires_grad_() for t in inputs])


def test_bad_input():
    for alpha in (1, -0.1, math.nan, torch.ones(2) / 2):
        with pytest.raises(ValueError, match="alpha is"):
            Abel(constant(1), alpha)
    with pytest.raises(TypeError, match="alpha must be"):
        Abel(constant(1), "half")
    for inner in (Attention(1), Hammerstein(Abel(constant(1)), torch.sin)):
        with pytest.raises(ValueError, match="without Abel"):
            Abel(inner)
    for shape, causal in (((3,), "strict"), ((3, 3), True)):
        with pytest.raises(ValueError, match="needs causal=True on a line"):
            u, grid = torch.ones(1, 1, *shape), fh.Grid(shape, rule="left")
            fh.kernel_integral(Abel(constant(1)), u, grid, causal=causal)


@pytest.mark.parametrize("singular", [False, True])
def test_many_tiles_give_the_same_as_one(singular, monkeypatch):
    def results():
        out = fh.kernel_integral(kernel, u, grid, causal=True)
        return out, *torch.autograd.grad(out.sin().sum(), [u, gain])

    gain, grid = (
        torch.tensor(0.7, dtype=torch.float64, requires_grad=True),
        fh.Grid(40, rule="gauss"),
    )
    kernel = Urysohn(lambda x, y, u: (gain * u).sin() * (x - y).sqrt())
    kernel = Abel(kernel) if singular else kernel
    u = torch.randn(2, 2, 40, dtype=torch.float64, requires_grad=True)
    expected = results()
    monkeypatch.setattr("fredholm._common.tiles._TILE_ENTRIES", 10000)
    for pair in zip(results(), expected, strict=True):
        assert_close(*pair)

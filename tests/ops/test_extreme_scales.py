"""Norms, distances and transforms in float32, where the result fits but a weight does not."""

import math

import pytest
import torch

import fredholm as fh

SIDES = [1e-15, 1e15]
PATHS = ["native", "matmul", "reference"]
NORMS = [1.5, 2, 3, math.inf, fh.Sobolev(1), fh.Sobolev(3), fh.Holder(1, 0.5)]


def assert_digits(actual, expected, tolerance=2e-5):
    """Relative to the largest expected entry, however small that is."""
    scale = expected.abs().max().item()
    assert actual.dtype == torch.float32 and 1e-37 < scale < 1e38
    torch.testing.assert_close(
        actual.cpu().double() / scale, expected / scale, rtol=0, atol=tolerance
    )


def cube(side, kind, device="cpu", rule="gauss"):
    grid = fh.Grid((5, 5, 5), rule=rule, bounds=(0, side))
    return grid if kind == "grid" else fh.Points(grid.points, grid.weights, (0, side)).to(device)


def test_the_norm_of_one_on_a_tiny_box(where):
    grid = fh.Grid((8, 8, 8), rule="left", bounds=(0, 1e-15))
    found = fh.norm(torch.ones(1, 1, 8, 8, 8, device=where), grid)
    assert found.item() == pytest.approx(1e-15**1.5, rel=1e-6, abs=0)


@pytest.mark.parametrize("kind", ["grid", "points"])
@pytest.mark.parametrize("side", SIDES)
def test_integrals_and_their_norms(side, kind):
    domain = cube(side, kind)
    u = torch.full((2, 1, *domain.shape), 1 / side)
    for found in (fh.integrate(u, domain)[:, 0], fh.norm(u, domain, 1)):
        assert_digits(found, torch.full((2,), side**2, dtype=torch.float64))


@pytest.mark.parametrize("causal", [False, True, "strict"])
@pytest.mark.parametrize("kind", ["grid", "points"])
@pytest.mark.parametrize("side", SIDES)
def test_kernel_integrals(side, kind, causal, where):
    u = torch.rand(2, 1, *cube(1, kind).shape, device=where)

    def integral(kernel, u, side):
        return fh.kernel_integral(kernel, u, cube(side, kind, where), causal=causal)

    expected = integral(fh.kernels.Gaussian(0.3), u.double(), 1).cpu() * side**2
    assert_digits(integral(fh.kernels.Gaussian(0.3 * side), u / side, side), expected)
    attention = fh.kernels.Attention(1).to(where)
    assert_digits(integral(attention, u, side), integral(attention, u, 1).cpu().double())


def test_float32_weights_whose_sum_overflows():
    domain, u = fh.Points(torch.rand(100, 1), torch.full((100,), 1e37)), torch.ones(1, 1, 100)
    for found in (fh.norm(u, domain), fh.distances(u, 0 * u, domain)[0]):
        assert_digits(found, torch.tensor([1e39**0.5], dtype=torch.float64))


@pytest.mark.parametrize("kind", ["grid", "points"])
@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("norm", NORMS, ids=str)
def test_norms_and_distances_with_their_gradients(norm, side, kind):
    domain = cube(side, kind)
    u, centers = torch.randn(2, 1, *domain.shape), torch.randn(1, 1, *domain.shape)

    def results(measure, dtype):
        x = u.to(dtype, copy=True).requires_grad_()
        out = measure(x, centers.to(dtype))
        return out, torch.autograd.grad(out.sum(), x)[0]

    def by_norm(x, c):
        return fh.norm(x - c, domain, norm)

    def by_distances(x, c):
        return fh.distances(x, c, domain, norm=norm)[:, 0]

    expected = results(by_norm, torch.float64)
    for measure in (by_norm, by_distances):
        for pair in zip(results(measure, torch.float32), expected, strict=True):
            assert_digits(*pair)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("side", SIDES)
def test_a_cover_is_that_of_the_unit_box(side, path, device):
    u = torch.randn(9, 1, 5, 5, 5, device=device)

    def cover(side):
        grid, radius = cube(side, "grid"), 1.45 * side**1.5
        centers = u[fh.epsilon_net(u, grid, radius)]
        return fh.leray_schauder(u, centers, grid, radius)

    with fh.force_path(path):
        assert_digits(cover(side), cover(1.0).cpu().double())


@pytest.mark.parametrize("path", [*PATHS, "fft"])
@pytest.mark.parametrize("kind", ["grid", "points"])
@pytest.mark.parametrize("side", SIDES)
def test_analysis_inverts_synthesis(side, kind, path, where):
    domain = cube(side, kind, where, "midpoint")
    stored = fh.bases.Custom.from_values(torch.randn(3, *domain.shape, device=where), domain)
    for basis in (fh.bases.Cosine((2, 3, 4)), fh.bases.Fourier((2, 3, 4)), stored):
        coefficients = side**1.5 * torch.randn(2, 1, *basis.shape)
        with fh.force_path(path):
            u = fh.synthesize(coefficients.to(where), basis, domain)
            assert_digits(fh.analyze(u, basis, domain), coefficients.double())
        assert_digits(fh.norm(u, domain), coefficients.double().flatten(1).norm(dim=1))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("far", [1e6, 1e25, math.inf])
@pytest.mark.parametrize("p", [1, 2, 3])
def test_the_gradient_of_the_weights_beside_a_far_centre(p, far, path, device):
    u, centers, weights = torch.randn(7, 1, 37), torch.randn(6, 1, 37), torch.rand(37) + 0.1
    u[0], centers[-1] = centers[0], far
    exact = weights.double().requires_grad_()
    powers = ((u[:, None] - centers[:-1]).double().abs() ** p * exact).sum((2, 3))
    (expected,) = torch.autograd.grad((powers[powers > 0] ** (1 / p)).sum(), exact)

    weights = weights.to(device).requires_grad_()
    domain = fh.Points(torch.rand(37, 1, device=device), weights)
    with fh.force_path(path):
        found = fh.distances(u.to(device), centers.to(device), domain, norm=p)
        assert_digits(torch.autograd.grad(found[:, :-1].sum(), weights)[0], expected)


@pytest.mark.parametrize("path", ["native", "reference"])
@pytest.mark.parametrize(("reach", "radius"), [(1, 1e-25), (1e20, 1), (1e25, 1e-25), (1e30, 1e25)])
def test_the_gradients_under_widening(reach, radius, path, device):
    centers = reach * torch.tensor([[-1.0], [1.1], [-1.15], [9.0]])
    given = torch.zeros(1, 1), radius * torch.tensor([1.0, 1.2, 1.1, 1.0])

    u, radii = (t.double().requires_grad_() for t in given)
    distances = (u - centers.T).abs()
    heights = (radii * 1.25 * (distances / radii).min() - distances).relu()
    share = heights[0, 0] / heights.sum()
    expected = [share, *torch.autograd.grad(share, (u, radii))]

    def results(radii):
        u, radii = (t.to(device, copy=True).requires_grad_() for t in (given[0], radii))
        with fh.force_path(path):
            share = fh.partition_of_unity(u, centers.to(device), None, radii, outside="widen")[0, 0]
            return [share, *torch.autograd.grad(share, (u, radii))]

    for pair in zip(results(given[1]), expected, strict=True):
        assert_digits(*pair)
    assert results(given[1][0])[2] == 0  # one radius for all changes no widened weight


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_the_gradient_of_the_logarithm_of_an_extreme_distance(size, p, path, device):
    given = [size * torch.randn(count, 1, 150) for count in (7, 9)]
    given[0][0], given[1][0] = torch.randn(2, 1, 150)  # one ordinary pair among them
    grid = fh.Grid(150, rule="gauss")

    u, centers = (t.double().requires_grad_() for t in given)
    logs = ((u - centers[:, 0]).abs() ** p @ grid.weights).log() / p
    expected = torch.autograd.grad(logs.sum(), (u, centers))

    u, centers = (t.to(device).requires_grad_() for t in given)
    with fh.force_path(path):
        found = torch.autograd.grad(
            fh.distances(u, centers, grid, norm=p).log().sum(), (u, centers)
        )
    for ours, exact in zip(found, expected, strict=True):
        assert_digits(ours[0], exact[0])
        assert_digits(ours[1:], exact[1:])

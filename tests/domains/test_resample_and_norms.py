import math

import pytest
import torch

import fredholm as fh
from oracles import RULES, assert_close, random_points


def sample(f, domain):
    points = domain.points if domain.points.dim() == 3 else domain.points[None]
    return f(*points.unbind(-1)).view(-1, 1, *domain.shape)


def wave(x, y):
    return torch.sin(2 * math.pi * (y - x)) + torch.cos(4 * math.pi * x)


@pytest.mark.parametrize("rule", RULES)
def test_resample_reproduces_what_the_rule_can_represent(rule):
    f = wave if rule == "left" else lambda x, y: x**3 * y - 2 * y**3 + 1
    grid = fh.Grid((9, 5), rule=rule)
    u = sample(f, grid).expand(2, 3, -1, -1)
    queries = [
        fh.Grid((7, 16), rule="left"),
        fh.Grid((9, 3), rule="trapezoid", bounds=(0.25, 0.75)),
        fh.Grid((5, 5), rule=rule),
        random_points(2, 30, 2),
        fh.Points(grid.points, grid.weights),
    ]
    for query in queries:
        assert_close(fh.resample(u, grid, query), sample(f, query).expand(2, 3, *query.shape))


def test_change_of_resolution_equals_direct_sampling():
    coarse, fine = fh.Grid((8, 8), rule="left"), fh.Grid((16, 16), rule="left")
    for source, target in ((coarse, fine), (fine, coarse)):
        assert_close(fh.resample(sample(wave, source), source, target), sample(wave, target))


def test_periodic_resampling_interpolates_the_nyquist_mode():
    grid, u = fh.Grid(6, rule="left"), torch.randn(1, 1, 6, dtype=torch.float64)
    for count in (4, 9, 12):
        query = fh.Grid(count, rule="left")
        assert_close(
            fh.resample(u, grid, query),
            fh.resample(u, grid, fh.Points(query.points, query.weights)),
        )
    assert_close(fh.resample(u, grid, fh.Grid(12, rule="left"))[..., ::2], u)


def test_resample_from_points_interpolates_and_converges():
    errors = []
    for count in (400, 6400):
        cloud, query = random_points(count, 2), fh.Grid((20, 20), rule="midpoint")
        errors.append(
            fh.norm(fh.resample(sample(wave, cloud), cloud, query) - sample(wave, query), query)
        )
    assert errors[1] < errors[0] / 8
    cloud = random_points(2, 50, 2)
    u = torch.randn(2, 3, 50, dtype=torch.float64)
    assert_close(fh.resample(u, cloud, fh.Points(cloud.points, cloud.weights)), u, 1e-8)


def test_resample_on_a_plane_in_space_ignores_absent_points():
    def plane(count):
        return torch.rand(count, 2).double() @ torch.tensor([[1.0, 0, 2], [0, 1, -1]]).double()

    points, query = plane(40), fh.Points(plane(9) / 2 + plane(99).mean(0) / 2, torch.ones(9))
    u, weights = points.sum(1)[None, None], torch.ones(40)
    weights[:5], points[:3], u[..., :5] = 0, math.nan, math.nan
    assert_close(
        fh.resample(u, fh.Points(points, weights), query), query.points.sum(1)[None, None], 1e-8
    )


@pytest.mark.parametrize(
    "domain",
    [*(fh.Grid((5, 4), rule=rule) for rule in ("left", "midpoint", "gauss")), random_points(20, 2)],
    ids=str,
)
def test_resample_gradients(domain):
    u = torch.randn(1, 2, *domain.shape, dtype=torch.float64, requires_grad=True)
    points = torch.rand(6, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda u, p: fh.resample(u, domain, fh.Points(p, torch.ones(6))), (u, points)
    )


@pytest.mark.parametrize("p", [1, 2, 3.5])
def test_lebesgue_norms(p):
    grid = fh.Grid(40, rule="gauss")
    u = sample(lambda x: x**2, grid) * torch.tensor([1.0, -2.0])[:, None]
    assert fh.norm(u, grid, p).item() == pytest.approx(((1 + 2**p) / (2 * p + 1)) ** (1 / p))
    assert fh.norm(1e30 * u.float(), grid, p).item() == pytest.approx(
        1e30 * fh.norm(u, grid, p).item()
    )


@pytest.mark.parametrize("rule", RULES)
def test_sobolev_norm_of_a_wave(rule):
    grid = fh.Grid((65, 61), rule=rule, bounds=[(0, 1), (0, 2)])
    u = sample(lambda x, y: torch.sin(2 * math.pi * x + math.pi * y), grid)
    a, b = 4 * math.pi**2, math.pi**2
    assert fh.norm(u, grid, fh.Sobolev(2)).item() == pytest.approx(
        math.sqrt(1 + a + b + a * a + a * b + b * b), rel=1e-4
    )


def test_sobolev_norm_on_points_is_exact_for_quadratics():
    grid = fh.Grid((8, 8), rule="gauss")
    cloud = fh.Points(grid.points, grid.weights)
    u = sample(lambda x, y: x * y + x**2, grid)
    assert_close(fh.norm(u.flatten(2), cloud, fh.Sobolev(1)), fh.norm(u, grid, fh.Sobolev(1)), 1e-6)


def test_holder_norms():
    grid = fh.Grid(3001, rule="trapezoid")
    assert fh.norm(sample(torch.sqrt, grid), grid, fh.Holder(0, 0.5)).item() == pytest.approx(2)
    assert fh.norm(sample(lambda x: x, grid), grid, fh.Holder(0, 0.5)).item() == pytest.approx(
        2
    )  # the farthest pair
    assert fh.norm(sample(torch.square, grid), grid, fh.Holder(1, 1)).item() == pytest.approx(4)


NORMS = [1, 2, math.inf, fh.Sobolev(1), fh.Holder(0, 0.5), fh.Holder(1, 1)]


@pytest.mark.parametrize("norm", NORMS, ids=str)
def test_norms_ignore_absent_points(norm):
    cloud, u = random_points(30, 2), torch.randn(2, 2, 30, dtype=torch.float64)
    padded = fh.Points(
        torch.cat([cloud.points, torch.full((4, 2), math.nan)]),
        torch.cat([cloud.weights, torch.zeros(4)]),
    )
    v = torch.cat([u, torch.full((2, 2, 4), math.nan)], 2).requires_grad_()
    size = fh.norm(v, padded, norm)
    assert_close(size, fh.norm(u, cloud, norm), 1e-9)
    size.sum().backward()
    assert v.grad.isfinite().all() and (v.grad[..., 30:] == 0).all()


@pytest.mark.parametrize("norm", NORMS, ids=str)
def test_norm_gradients_also_at_zero_and_empty(norm):
    grid = fh.Grid((5, 6), rule="midpoint")
    u = torch.randn(2, 2, 5, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda u: fh.norm(u, grid, norm), u)
    assert (torch.autograd.grad(fh.norm(0 * u, grid, norm).sum(), u)[0] == 0).all()
    assert fh.norm(u[:0], grid, norm).shape == (0,)
    assert fh.norm(u * math.nan, grid, norm).isnan().all()


@pytest.mark.parametrize("scale", [0.0, 1e-35, 1.0, 1e35])
def test_the_fused_norm_and_its_derivatives_equal_those_in_float64(scale):
    mesh = fh.Points(torch.rand(20_001, 1), torch.rand(2, 20_001) / 20_001)
    u = scale * torch.randn(2, 3, 20_001)

    def results(u):
        out = fh.norm(u.requires_grad_(), mesh)
        (slope,) = torch.autograd.grad(out.sum(), u, create_graph=scale == 1)
        second = torch.autograd.grad(slope[..., 0].sum(), u) if scale == 1 else ()
        return out / (scale or 1), slope, *second

    for found, expected in zip(results(u), results(u.detach().double()), strict=True):
        assert (found - expected).norm() <= 1e-6 * expected.norm()

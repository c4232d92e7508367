"""Gaussian processes against dense algebra, on the exact path and on that for many points."""

import math
import pickle

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal

import fredholm as fh
from fredholm.solvers.gaussian import observations
from oracles import assert_close
from surfaces import at

K, F64, Process = fh.kernels, torch.float64, fh.nn.GaussianProcess
KERNELS = {
    "matern": lambda a: 2 * K.Matern(a, 1.5),
    "sum": lambda a: K.Gaussian(a) + 0.3 * K.Matern((0.1, 0.6), 0.5),
    "formula": lambda a: K.Linear(
        lambda x, y: (1 + (x * y).sum(-1)) / (1 + ((x - y) / a).square().sum(-1))
    ),
}


@pytest.fixture(params=["exact", "iterative"])
def is_exact(request, monkeypatch):
    if request.param == "iterative":
        monkeypatch.setattr(observations, "MOST_EXACT", 40)
    return request.param == "exact"


def with_gap(count):
    x = torch.rand(2 * count, 2, dtype=F64)
    return x[(x - 0.4).norm(dim=1) > 0.2][:count]


def dense(kernel, noise, x, u, queries):
    """The density, the mean and the covariance, for u as (columns, points)."""
    own, cross, prior = (
        kernel(a[:, None], b)[..., 0] for a, b in ((x, x), (queries, x), (queries, queries))
    )
    own = own + torch.eye(len(x)) * noise**2
    mix = torch.linalg.solve(own, cross.T)
    return MultivariateNormal(0 * u[0], own).log_prob(u), u @ mix, prior - cross @ mix


@pytest.mark.parametrize("name", KERNELS)
def test_the_density_and_the_posterior_with_their_gradients(name, is_exact):
    x, queries = with_gap(900), torch.rand(150, 2, dtype=F64)
    x[:60] = x[60:120]
    a, noise = torch.tensor(0.2, dtype=F64), 0.1 + 0.2 * torch.rand(900, dtype=F64)
    u = (6 * x.T).sin()[None] + 3 + noise * torch.randn(2, 2, 900)
    leaves = [t.requires_grad_() for t in (a, noise, u)]
    process = Process(KERNELS[name](a), noise, 3.0)
    density, mean, covariance = dense(process.kernel, noise, x, u.flatten(0, 1) - 3, queries)
    found, posterior = process.log_prob(u, at(x)), process.posterior(u, at(x))
    assert (found - density.view(2, 2).sum(1)).abs().max() < (1e-7 if is_exact else 2)
    own = posterior.mean(at(queries)).flatten(0, 1) - 3
    assert_close(own, mean, 1e-9 if is_exact else 1e-4)
    ratios = posterior.variance(at(queries)) / covariance.diagonal()
    assert (ratios - 1).abs().quantile(1 if is_exact else 0.95) < (1e-8 if is_exact else 0.05)
    for pair in ((found.sum(), density.sum()), (own.square().sum(), mean.square().sum())):
        gradients = [torch.autograd.grad(t, leaves, retain_graph=True) for t in pair]
        for one, other in zip(*gradients, strict=True):
            assert_close(one, other, 1e-7 if is_exact else 5e-2)


def test_second_derivatives_of_an_exact_density():
    x, u = torch.rand(7, 2, dtype=F64), torch.randn(1, 1, 7, dtype=F64)
    leaves = [t.requires_grad_() for t in (x, u, torch.tensor(0.4, dtype=F64))]
    assert torch.autograd.gradgradcheck(
        lambda x, u, a: Process(K.Matern(a, 2.5), a).log_prob(u, at(x)), leaves
    )


def test_samples_have_the_right_moments(is_exact):
    x, kernel, count = with_gap(70), KERNELS["matern"](0.2), 3000
    queries, u = torch.cat([x[:10], torch.rand(50, 2, dtype=F64)]), torch.randn(1, 1, 70, dtype=F64)
    process = Process(kernel, 0.3, mean=1.0)
    _, mean, covariance = dense(kernel, 0.3, x, u[0] - 1, queries)
    prior = (process.sample(count, at(x))[:, 0] - 1, kernel(x[:, None], x)[..., 0])
    posterior = (
        process.posterior(u, at(x)).sample(count, at(queries))[:, 0] - 1 - mean,
        covariance,
    )
    for samples, expected in (prior, posterior):
        white = torch.linalg.solve_triangular(
            torch.linalg.cholesky(expected), samples.T, upper=False
        )
        assert (white @ white.T / count - torch.eye(len(white))).abs().max() < 0.11


def test_a_mesh_for_each_sample_and_absent_points():
    meshes = [at(torch.rand(n, 2)) for n in (9, 0, 14)]
    stacked, u = fh.Points.stack(meshes), torch.randn(3, 2, 14)
    u[0, :, 9:], grid = torch.nan, fh.Grid((3, 4), rule="left")
    process = Process(
        K.Gaussian(0.3), 0.1, torch.tensor([1.0, 2.0]), scale=torch.tensor([1.0, 5.0])
    )
    whole = process.posterior(u, stacked)
    for k, mesh in enumerate(meshes):
        own = u[k, None, :, : len(mesh.points)]
        torch.testing.assert_close(process.log_prob(u, stacked)[k], process.log_prob(own, mesh)[0])
        torch.testing.assert_close(whole.mean(grid)[k], process.posterior(own, mesh).mean(grid)[0])
    assert whole.variance(grid)[1, 1].eq(25).all()
    assert whole.sample(5, grid).shape == (15, 2, 3, 4)


def test_the_posterior_answers_in_the_gaps_of_its_own_mesh():
    x, u = torch.rand(20, 2).double(), 280 + torch.randn(1, 1, 20).double()
    x[19], u[..., 15:] = torch.nan, torch.nan
    mesh = fh.Points(x, (torch.arange(20) < 15).double())
    posterior = Process(K.Gaussian(0.3), 0.1, 280.0).posterior(u, mesh)
    k = (-(torch.cdist(x[:19], x[:15]) ** 2) / 0.18).exp()
    gains = torch.linalg.solve(k[:15] + 0.01 * torch.eye(15).double(), k.T)
    for query in (None, mesh):
        mean, variance = posterior.mean(query)[0, 0], posterior.variance(query)[0, 0]
        torch.testing.assert_close(mean[:19], 280 + (u[0, 0, :15] - 280) @ gains)
        torch.testing.assert_close(variance[:19], 1 - (k.T * gains).sum(0))
        assert mean[19] == 0 and variance[19] == 0


def test_the_fit_does_not_depend_on_the_order_of_the_points():
    x = fh.Grid((40, 40), rule="left").points[torch.randperm(1600)[:800]]  # with many ties
    u = (9 * x).sin().prod(1)[None, None] + 0.2 * torch.randn(800)
    order = torch.randperm(800)
    first, second = Process.from_data(u, at(x)), Process.from_data(u[..., order], at(x[order]))
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_a_posterior_keeps_what_it_was_given():
    length, x, u = nn.Parameter(torch.tensor(0.3)), torch.rand(9, 1), torch.randn(1, 1, 9)
    process = Process(K.Gaussian(length), 0.1)
    expected, posterior = process.posterior(u, at(x)).mean(), process.posterior(u, at(x))
    with torch.no_grad():
        length.mul_(2), x.mul_(2), u.mul_(2)
    torch.testing.assert_close(posterior.mean(), expected)


@pytest.mark.parametrize(
    ("count", "unit", "size", "offset"), [(400, 1, 1, 0), (1500, 1e6, 1e-7, 1e-3)]
)
def test_from_data_finds_the_model_in_any_units(count, unit, size, offset):
    x, stretch = torch.rand(count + 500, 2, dtype=F64), torch.tensor([unit, 1 / unit], dtype=F64)
    f = Process(K.Matern(0.15, 1.5), 0).sample(1, at(x))
    u = offset + size * (f[..., :count] + 0.2 * torch.randn(count))
    seen, hidden = at(x[:count] * stretch + 5 * stretch), at(x[count:] * stretch + 5 * stretch)
    process = Process.from_data(u, seen)
    assert abs(process.noise / size - 0.2) < 0.04
    posterior = pickle.loads(pickle.dumps(process)).posterior(u, seen)
    errors = (posterior.mean(hidden) - offset - size * f[..., count:]) / posterior.variance(
        hidden
    ).sqrt()
    assert 0.8 < errors.std() < 1.25 and not errors.requires_grad


def test_from_data_without_noise_with_copies_and_with_unlike_channels(is_exact):
    x, queries = torch.rand(700, 2, dtype=F64), at(torch.rand(99, 2, dtype=F64) * 0.9)

    def field(x):
        return torch.stack(
            [(4 * x[:, 0]).sin() * x[:, 1], 1e5 + 300 * (3 * x.sum(1)).cos(), 0 * x[:, 0]]
        )[None]

    twice = at(torch.cat([x, x[:300]]))
    process = Process.from_data(field(twice.points), twice)
    errors = process.posterior(field(twice.points), twice).mean(queries) - field(queries.points)
    assert (errors[0].abs().amax(1) < torch.tensor([3e-3, 1, 1e-12])).all()
    noisy = field(x)[:, :1] + 0.1 * torch.randn(700)
    assert (
        abs(Process.from_data(torch.cat([noisy, noisy[..., :300]], 2), twice).noise - 0.1) < 0.015
    )


def test_from_data_fits_a_copy_of_a_given_kernel():
    line, period = fh.Grid(300, rule="left", bounds=(0, 50)), nn.Parameter(torch.tensor(2.02))
    u = (math.pi * line.points.T[None]).sin() * 7 + 0.5 * torch.randn(300)
    fixed = nn.Parameter(torch.tensor(40.0), requires_grad=False)
    kernel = K.Gaussian(fixed) * K.Linear(lambda x, y: (2 * math.pi * (x - y) / period).cos())
    process = Process.from_data(u, line, kernel, noise=0.5)
    assert abs(period - 2) < 0.005 and process.noise == 0.5
    assert process.kernel.kernel.first.lengthscale == 40
    given = K.Matern(1e-3, 2.5)
    assert Process.from_data(u, line, given).kernel.kernel.lengthscale > 0.3
    assert given.lengthscale == 1e-3


@pytest.mark.parametrize(
    "kernel",
    [
        K.Linear(lambda x, y: ((x - y).norm(dim=-1) < 0.3) * 1.0),
        K.Linear(lambda x, y: (x - 2 * y).sum(-1).cos()),
        K.Gaussian(0.3) - 0.5 * K.Gaussian(0.1),
        K.Laplace(),
    ],
)
def test_a_kernel_that_is_no_covariance_is_named_under_any_noise(kernel):
    mesh, u = at(torch.rand(300, 2)), torch.randn(1, 1, 300)
    with pytest.raises(ValueError, match="not positive definite"):
        Process(kernel, 100.0).posterior(u, mesh)
    with pytest.raises(ValueError, match="not positive definite"):
        Process.from_data(u, mesh, kernel)


@pytest.mark.parametrize(
    ("options", "value", "message"),
    [
        ({"noise": -1}, 0, "noise is -1"),
        ({"noise": torch.ones(4)}, 0, "noise has shape"),
        ({"noise": 1, "mean": torch.ones(5)}, 0, "mean has shape"),
        ({"noise": 1}, math.nan, "weight 0"),
    ],
)
def test_refusals(options, value, message):
    with pytest.raises(ValueError, match=message):
        Process(K.Gaussian(1), **options).log_prob(
            torch.full((1, 1, 5), value * 1.0), fh.Grid(5, rule="left")
        )


def test_rounded_readings_that_repeat_are_no_copies():
    x, u = torch.arange(40.0).repeat(12)[:, None], (torch.rand(1, 1, 480) < 0.1).float()
    process = Process.from_data(u, at(x))
    assert abs(process.noise - u.std()) < 0.02 and abs(process.mean - u.mean()) < 0.03
    process.noise = 0.5
    assert process.noise == 0.5


def test_exact_smooth_data_leave_honest_intervals_in_a_gap():
    x, gap = (
        torch.linspace(0, 100, 1500, dtype=F64),
        at(torch.linspace(42, 58, 50, dtype=F64)[:, None]),
    )
    mesh, u = fh.Points(x[:, None], ((x - 50).abs() > 9).double()), x.sin()[None, None]
    posterior = Process.from_data(u, mesh, K.Gaussian(1.0)).posterior(u, mesh)
    assert (
        (posterior.mean(gap) - gap.points.T.sin()).abs() < 3 * posterior.variance(gap).sqrt()
    ).all()

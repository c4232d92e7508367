"""Likelihoods of functions."""

import math

import pytest
import torch
from torch import nn

import fredholm as fh
from invertible_cases import F64, built, scattered

BASIS, GRID = fh.bases.Cosine(4), fh.Grid(8, rule="midpoint")


def coefficients(count, channels=2):
    a = torch.randn(count, channels, 4, dtype=F64)
    return torch.cat([a[..., :2], a[..., :2] ** 2 + 0.1 * a[..., 2:]], 2)


def shaken(flow):
    with torch.no_grad():
        for parameter in flow.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return flow


def test_doubling_one_coefficient():
    gains = [fh.nn.Contractive(fh.kernels.Linear(lambda x, y, k=k: k)) for k in (0.6, 0.25)]
    flow = fh.nn.Flow(fh.bases.Cosine(1), layers=fh.nn.Chain(*gains)).double()
    a = torch.tensor([0.0, 0.7, -2.0], dtype=F64)
    u = a.view(3, 1, 1).expand(3, 1, 8)
    torch.testing.assert_close(flow.log_prob(u, relative=True), math.log(2) - 1.5 * a**2)
    expected = torch.distributions.Normal(0, 0.5).log_prob(a)
    torch.testing.assert_close(flow.log_prob(u), expected)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_it_starts_as_the_fitted_gaussian(covariance):
    a = coefficients(50)
    u = fh.synthesize(a, BASIS, GRID)
    flow = fh.nn.Flow.from_data(u, GRID, BASIS, covariance=covariance, floor=1e-9)
    matrix = a.flatten(1).T.cov(correction=0)
    matrix = matrix if covariance == "full" else matrix.diag().diag()
    gaussian = torch.distributions.MultivariateNormal(a.flatten(1).mean(0), matrix)
    torch.testing.assert_close(flow.log_prob(u), gaussian.log_prob(a.flatten(1)))
    assert flow.log_prob(u, relative=True).abs().max() < 1e-12


@pytest.mark.parametrize("layers", [4, "diagonal", "contractive_urysohn", "volterra", "chain"])
def test_the_likelihood_is_the_same_at_every_resolution(layers):
    a, layers = coefficients(30), built(layers, 0.1) if isinstance(layers, str) else layers
    flow = shaken(fh.nn.Flow.from_data(fh.synthesize(a, BASIS, GRID), GRID, BASIS, layers))
    domains = [fh.Grid(n, rule="midpoint") for n in (8, 32, 128)]
    domains += [fh.Grid(9, rule="gauss"), scattered(20, 2, (30,))]
    first, *others = (flow.log_prob(fh.synthesize(a, BASIS, one), one) for one in domains)
    assert first.abs().max() > 0.1 and all((other - first).abs().max() < 1e-9 for other in others)


def test_the_density_has_mass_one_and_samples_follow_it():
    basis = fh.bases.Legendre(2)
    flow = shaken(fh.nn.Flow(basis, layers=3, hidden_features=8).double())
    axis = torch.linspace(-12, 12, 201, dtype=F64)
    a, grid = torch.cartesian_prod(axis, axis), fh.Grid(3, rule="gauss")
    with torch.no_grad():
        mass = (
            flow.log_prob(fh.synthesize(a[:, None], basis, grid), grid, relative=False).exp()
            * 0.12**2
        )
        drawn = fh.analyze(flow.sample(40_000, grid), basis, grid)[:, 0]
    assert mass.sum() == pytest.approx(1, 1e-6)
    torch.testing.assert_close(drawn.mean(0), mass @ a, atol=0.03, rtol=0)
    torch.testing.assert_close(drawn.square().mean(0), mass @ a**2, atol=0, rtol=0.05)


def test_training_beats_the_gaussian_and_survives_a_reload():
    train, test = (fh.synthesize(coefficients(n, 1), BASIS, GRID).float() for n in (500, 100))
    flow = fh.nn.Flow.from_data(train, GRID, BASIS, 2, hidden_features=16)
    optimizer = torch.optim.Adam(flow.parameters(), 2e-2)
    for _ in range(120):
        optimizer.zero_grad()
        (-flow(train).mean()).backward()
        optimizer.step()
    loaded = fh.nn.Flow(BASIS, layers=2, hidden_features=16)
    loaded.load_state_dict(flow.state_dict())
    assert loaded.log_prob(test, relative=True).median() > 2 and loaded(test).equal(flow(test))


@pytest.mark.parametrize("name", ["lifted_chain", "contractive_urysohn", "channels"])
def test_a_decoder_gives_a_density_on_its_range(name):
    decoder, domain, a = built(name, 0.2), scattered(12, 1), coefficients(3)
    flow = shaken(fh.nn.Flow(BASIS, 2, 2).double())
    decoded = fh.nn.Flow(BASIS, 2, flow.layers, decoder=decoder).double()

    def decode(a):
        return decoder(fh.synthesize(a, BASIS, domain), domain)

    j = torch.autograd.functional.jacobian(lambda a: decode(a) * domain.weights.sqrt(), a[:1])
    volume = torch.linalg.svdvals(j.reshape(-1, 8)).log().sum()
    expected = flow.log_prob(fh.synthesize(a, BASIS, GRID), relative=False)[0] - volume
    v = decode(a).detach()
    log = decoded.log_prob(v, domain)
    assert abs(log[0] - expected) < 1e-9
    assert all(g.any() for g in torch.autograd.grad(log.sum(), list(decoder.parameters())[:1]))
    assert decoded.log_prob(decoded.sample(4, domain), domain).isfinite().all()
    noisy = v + 0.01 * torch.randn_like(v)
    with pytest.raises(ValueError, match=r"u\[0\] lies outside the range"):
        decoded.log_prob(noisy, domain)
    assert decoded.log_prob(noisy, domain, project=True).isfinite().all()


def test_bad_input():
    flow, u = fh.nn.Flow(BASIS), torch.ones(3, 1, 8)
    for call, message in [
        (lambda: flow(u * torch.nan), r"u\[0\] contains NaN"),
        (lambda: flow(u[..., :3]), "too coarse"),
        (lambda: flow(u.repeat(1, 2, 1)), "has 1 channels"),
        (lambda: fh.nn.Flow.from_data(u, GRID, BASIS), "too few for the covariance"),
        (lambda: fh.nn.Flow(BASIS, 1, fh.nn.Lifting(1, 2)), "as the decoder"),
        (lambda: fh.nn.Flow(BASIS, 1, nn.Tanh()), "has no inverse"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_a_sine_basis_and_channels_in_different_units():
    basis, units = fh.bases.Sine(4), torch.tensor([[1e5], [1.0]])
    u = fh.synthesize(torch.randn(2000, 2, 4) * units, basis, GRID)
    drawn = fh.nn.Flow.from_data(u, GRID, basis).sample(2000, GRID)
    torch.testing.assert_close(drawn.std((0, 2)), u.std((0, 2)), rtol=0.05, atol=0)
    with pytest.raises(ValueError, match="does not suit the flow's own Grid"):
        fh.nn.Flow(basis, 2, fh.nn.BijectiveFiniteRank(2, basis))

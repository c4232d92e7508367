"""Couplings and flows that take a condition, against a posterior in closed form."""

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal

import fredholm as fh
from oracles import assert_close

F64, BASIS, LINE = torch.float64, fh.bases.Cosine(5), fh.Grid(16, rule="midpoint")


def test_a_linear_gaussian_problem_has_its_exact_posterior():
    spread, seen = 1 / torch.arange(1, 6, dtype=F64), [1, 6, 13]
    matrix = fh.synthesize(torch.eye(5, dtype=F64)[:, None], BASIS, LINE)[:, 0, seen]
    a = spread * torch.randn(20_000, 5, dtype=F64)
    data, u = a @ matrix + 0.2 * torch.randn(20_000, 3), fh.synthesize(a[:, None], BASIS, LINE)
    odd = torch.cat(
        [1e5 * data + 1e7, 0 * data[:, :1], data[:, :1]], 1
    )  # with a constant and a repeat
    flow = fh.nn.Flow.from_data(u, LINE, BASIS, condition=odd)
    covariance = torch.linalg.inv(spread.pow(-2).diag() + matrix @ matrix.T / 0.04)
    exact = MultivariateNormal(data[:50] @ matrix.T @ covariance / 0.04, covariance)
    assert (
        flow.log_prob(u[:50], LINE, condition=odd[:50]) - exact.log_prob(a[:50])
    ).abs().max() < 0.2
    samples = fh.analyze(flow.sample(9000, LINE, condition=odd[:1]), BASIS, LINE)[:, 0]
    assert (samples.mean(0) - exact.mean[0]).abs().max() < 0.02
    assert_close(samples.T.cov(), covariance, 0.06)


def test_training_finds_a_posterior_that_is_not_linear():
    c = 2 * torch.rand(4000, 1) - 1
    a = c.square() + 0.05 * torch.randn(4000, 5)
    u = fh.synthesize(a[:, None], BASIS, LINE)
    flow = fh.nn.Flow.from_data(u, LINE, BASIS, 4, condition=c)
    optimizer = torch.optim.Adam(flow.parameters(), 3e-3)
    for rows in torch.randint(4000, (300, 128)):
        optimizer.zero_grad()
        (-flow.log_prob(u[rows], LINE, condition=c[rows]).mean()).backward()
        optimizer.step()
    samples = fh.analyze(flow.sample(500, LINE, condition=torch.tensor([[0.8]])), BASIS, LINE)
    assert abs(samples.mean() - 0.64) < 0.06 and samples.std() < 0.12


def test_the_default_density_is_absolute():
    u = torch.randn(300, 1, 16)
    flow = fh.nn.Flow.from_data(u, LINE, BASIS)
    assert flow.log_prob(10 * u, LINE).mean() < flow.log_prob(u, LINE).mean() - 100
    assert flow.log_prob(10 * u, LINE, relative=True).abs().max() < 1e-2


@pytest.mark.parametrize("reversible", [False, True])
def test_a_chain_passes_it_to_each_coupling(reversible):
    named = fh.nn.NeuralOperator(1, 2, 4, BASIS, 1, condition_features=3)
    chain = fh.nn.Chain(
        fh.nn.Coupling(named, [True, False], max_log_scale=1),
        fh.nn.BijectiveFiniteRank(2, BASIS),
        fh.nn.Coupling(nn.Conv1d(4, 1, 1), [False, True]),
        reversible=reversible,
    ).double()
    u, c = torch.randn(2, 2, 16, dtype=F64), torch.randn(2, 3, dtype=F64, requires_grad=True)
    assert_close(chain.inverse(chain(u, LINE, condition=c), LINE, condition=c), u, 1e-10)
    assert torch.autograd.gradcheck(lambda c: chain(u, LINE, condition=c), [c], fast_mode=True)
    chain.reversible = False
    matrix = torch.autograd.functional.jacobian(lambda v: chain(v, LINE, condition=c[:1]), u[:1])
    assert_close(
        chain.log_jacobian(u, LINE, condition=c)[0], matrix.view(32, 32).slogdet()[1], 1e-9
    )
    assert not any("condition" in key for key in chain.state_dict())
    with pytest.raises(ValueError, match="no Coupling"):
        chain.layers[1](u, LINE, condition=c)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_an_offset_in_the_condition_changes_nothing(dtype):
    u = fh.synthesize(torch.randn(500, 1, 5, dtype=dtype), BASIS, LINE)
    readings = u[:, 0, ::5].double() + 0.1 * torch.randn(500, 4)
    near, far = (
        fh.nn.Flow.from_data(u, LINE, BASIS, condition=c).log_prob(u, LINE, condition=c)
        for c in (readings, readings + 1.7e9 / 30)
    )
    assert_close(far, near, 1e-3)


def test_the_size_of_the_box_changes_nothing():
    u, wide = torch.randn(50, 1, 16), fh.Grid(16, rule="midpoint", bounds=(0, 1000))
    flow = fh.nn.Flow(BASIS)
    flow.load_state_dict(fh.nn.Flow.from_data(u, wide, BASIS).state_dict())
    assert_close(flow.log_prob(u, LINE), flow.log_prob(u, wide), 1e-5)
    draws = (flow.sample(3, d, generator=torch.Generator().manual_seed(0)) for d in (LINE, wide))
    assert_close(*draws, 1e-5)


def test_an_encoder_trains_with_the_flow():
    u = fh.synthesize(torch.randn(500, 1, 5), BASIS, LINE)
    encoder = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 16))
    readings = u[:, 0, [3, 12]] + 0.1 * torch.randn(500, 2)
    with pytest.raises(ValueError, match=r"grad_fn.*Detach.*condition_features"):
        fh.nn.Flow.from_data(u, LINE, BASIS, 2, condition=encoder(readings))
    flow, losses = fh.nn.Flow.from_data(u, LINE, BASIS, 2, condition_features=16), []
    optimizer = torch.optim.Adam([*flow.parameters(), *encoder.parameters()], 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        losses.append(-flow.log_prob(u, LINE, condition=encoder(readings)).mean())
        losses[-1].backward()
        optimizer.step()
    assert max(losses) <= losses[0] + 0.1 and losses[-1] < losses[0] - 1

"""Injectivisation by spare modes, and by the projection B."""

import math

import pytest
import torch

import fredholm as fh
from invertible_cases import DOMAINS, F64, operator

INNER, OUTER = fh.bases.Cosine(3), fh.bases.Cosine(9)
GRID = fh.Grid(12, rule="midpoint")


def in_span(domain, count=4):
    u = fh.synthesize(torch.randn(count, 1, 3, dtype=F64), INNER, domain)
    return u * (domain.weights != 0)


def moving_up(factor):
    """G = factor U: the input's three modes become the output's highest."""
    layer = fh.nn.FiniteRank(1, 1, OUTER, "dense").double()
    with torch.no_grad():
        layer.weight.zero_()[0, :3, 0, 6:] = factor * torch.eye(3, dtype=F64)
    return layer


@pytest.mark.parametrize("method", ["spare_modes", "projection"])
@pytest.mark.parametrize("where", DOMAINS)
def test_any_operator_becomes_injective(method, where):
    domain = DOMAINS[where]()
    layer = fh.nn.Injectivized(operator(1, 2), INNER, OUTER, method=method).double()
    u = in_span(domain).requires_grad_()
    v, found = layer(u, domain), layer.certify(domain)
    back = layer.inverse(v, domain)
    assert (back - u).abs().max() < 1e-9
    pull = in_span(domain) * domain.weights
    miss = torch.autograd.grad(back, u, pull)[0] - pull
    assert (miss * in_span(domain)).sum(2).abs().max() < 1e-8
    assert found.verdict == "injective" and "span of Cosine" in found.scope and found.lower > 0.0049
    ratios = fh.norm(v[1:] - v[:1], domain) / fh.norm(u[1:] - u[:1], domain)
    assert found.lower <= ratios.min() and ratios.max() <= found.upper
    with pytest.raises(ValueError, match="outside the range"):
        layer.inverse(v + 1e-3 * torch.randn_like(v), domain)


@pytest.mark.parametrize("method", ["spare_modes", "projection"])
def test_the_perturbation_is_delta_and_noise_grows_by_its_inverse(method):
    inner = fh.nn.FiniteRank(1, 1, fh.bases.Cosine(6)).double()
    layer, u = fh.nn.Injectivized(inner, INNER, OUTER, delta=0.1, method=method), in_span(GRID)
    torch.testing.assert_close(fh.norm(layer(u) - inner(u), GRID), 0.1 * fh.norm(u, GRID))
    noise = moving_up(1)(in_span(GRID))
    error = layer.inverse(layer(u) + noise, project=True) - u
    torch.testing.assert_close(fh.norm(error, GRID), 10 * fh.norm(noise, GRID))


def test_the_projection_is_katos_rotation():
    s, c, inner = 0.1, math.sqrt(0.99), moving_up(0.01)
    with torch.no_grad():
        inner.weight += 0.001 * torch.randn_like(inner.weight)
    eye, u = torch.eye(12, dtype=F64), in_span(GRID)
    vectors = c * eye[:, :3] + s * eye[:, 9:]
    p, p0 = eye - vectors @ vectors.T, eye[:, 3:] @ eye[3:]
    assert torch.linalg.matrix_norm(p - p0, 2) == pytest.approx(s)  # and not 2 alpha = 0.02
    values, axes = torch.linalg.eigh(eye - (p0 - p) @ (p0 - p))
    q = (p0 @ p + (eye - p0) @ (eye - p)) @ axes @ values.rsqrt().diag() @ axes.T
    graph = torch.cat([fh.analyze(u, INNER), fh.analyze(inner(u), OUTER)], 2)
    layer = fh.nn.Injectivized(inner, INNER, OUTER, delta=s, method="projection")
    torch.testing.assert_close(fh.analyze(layer(u), OUTER), graph @ (q @ p)[3:].T)


def test_the_operator_that_the_plain_projection_sends_to_zero():
    inner, u = moving_up(0.1 / math.sqrt(0.99)), in_span(GRID)
    layer = fh.nn.Injectivized(inner, INNER, OUTER, delta=0.1, method="projection")
    assert (fh.norm(layer(u), GRID) >= 0.05 * fh.norm(u, GRID)).all()
    torch.testing.assert_close(layer.inverse(layer(u)), u)


def test_too_few_spare_modes():
    with pytest.raises(ValueError, match="Give it more modes"):
        fh.nn.Injectivized(operator(1, 1), OUTER, INNER)

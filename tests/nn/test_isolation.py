"""What is absent, or wrong in one sample, reaches nothing else in any model."""

import pytest
import torch
from torch import nn

import fredholm as fh
from invertible_cases import scattered
from models import (
    FINER,
    MODELS,
    SMALL,
    assert_same,
    call,
    expanding,
    gradients,
    inputs,
    results,
    trained,
    with_gradients,
)

# The first needs a grid of equal cells, and the second takes no domain.
ON_POINTS = [name for name in MODELS if name not in ("abel", "spectral_conv")]
ABSENT = [0, 7, 8, 18]


def padded(t, filling):
    """With the absent points among those on the last axis."""
    present = [place for place in range(t.shape[-1] + len(ABSENT)) if place not in ABSENT]
    out = t.new_empty(*t.shape[:-1], t.shape[-1] + len(ABSENT))
    out[..., present], out[..., ABSENT] = t, torch.tensor(filling, dtype=t.dtype)
    return out, present


@pytest.mark.parametrize("name", ON_POINTS)
def test_absent_points_reach_no_result_or_gradient(name):
    model, mesh = trained(name), scattered(15)
    u, junk = inputs(2, mesh), [torch.nan, -999.0, 1e30, torch.inf]

    def run(u, x, weights, present):
        u, x = u.detach().requires_grad_(), x.detach().requires_grad_()
        found = results(model, u, fh.Points(x[:, None], weights, bounds=(0, 1)))
        assert all(t.isfinite().all() for t in found.values())
        found = {key: t[..., present] if t.dim() == 3 else t for key, t in found.items()}
        loss = sum(t.square().sum() for t in found.values())
        (grad_x,) = torch.autograd.grad(loss, x, retain_graph=True, materialize_grads=True)
        return found | gradients(loss, model, u) | {"grad_x": grad_x}

    expected = run(u, mesh.points[:, 0], mesh.weights, slice(None))
    for key in ("grad_u", "grad_x"):
        expected[key] = padded(expected[key], 0)[0]
    x, weights = padded(mesh.points[:, 0], junk[::-1])[0], padded(mesh.weights, 0)[0]
    u, present = padded(u, junk)
    assert_same(run(u, x, weights, present), expected, 1e-3)


class Naive(nn.Module):
    """A user's operator, which knows nothing of absent points."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(()))

    def forward(self, u, domain):
        return self.gain * u + (u * domain.weights.float()).sum(2, keepdim=True).square()


FROM_DATA = {
    "mixture": lambda u, mesh: fh.nn.Mixture.from_data(Naive, u, mesh, center_kind="network"),
    "transformer": lambda u, mesh: fh.nn.GeneralizedTransformer.from_data(u, u, mesh),
    "leray_schauder": lambda u, mesh: fh.nn.LeraySchauderOperator.from_data(u, u, mesh, **SMALL),
    "gavurin": lambda u, mesh: fh.nn.GavurinOperator.from_data(u, u, mesh, **SMALL),
    "taylor": lambda u, mesh: fh.nn.TaylorPatches.from_data(Naive(), u, mesh, count=2),
    "atlas": lambda u, mesh: fh.nn.InverseAtlas.from_data(expanding(), u, mesh, 2),
    "flow": lambda u, mesh: fh.nn.Flow.from_data(u, mesh, fh.bases.Cosine(3), 1),
}


@pytest.mark.parametrize("name", FROM_DATA)
def test_absent_points_reach_nothing_that_is_fitted_to_data(name):
    mesh = scattered(15)
    u, weights = inputs(20, mesh), padded(mesh.weights, 0)[0]

    def run(filling):
        torch.manual_seed(0)
        x, samples = padded(mesh.points[:, 0], filling)[0], padded(u, filling)[0]
        domain = fh.Points(x[:, None], weights, bounds=(0, 1))
        return with_gradients(FROM_DATA[name](samples, domain), samples[:3], domain)

    assert_same(run([torch.nan, -999.0, 1e30, torch.inf]), run(0.0))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_sample_reaches_no_other_or_is_named(name, value):
    model, u = trained(name), inputs()
    spoiled = u.clone()
    spoiled[1, 0, 5] = value

    def others(u):
        out = call(model, u.requires_grad_(), FINER)[::2]
        return {"out": out, "grad_u": torch.autograd.grad(out.square().sum(), u)[0][::2]}

    expected = others(u)
    try:
        found = others(spoiled)
    except (ValueError, fh.ConvergenceError) as error:
        assert "[1]" in str(error) or "sample 1" in str(error)
    else:
        assert_same(found, expected)

"""What is absent, or wrong in one sample, reaches nothing else in any model."""

import pytest
import torch

import fredholm as fh
from invertible_cases import scattered
from models import FINER, MODELS, assert_same, call, gradients, inputs, results, trained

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

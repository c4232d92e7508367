"""NaN reaches no earlier query of a causal sum, and no other sample."""

import pytest
import torch
from torch.testing import assert_close

import fredholm as fh
from integral_oracles import sequential
from kernel_cases import ALL_KERNELS, build

GRID = fh.Grid(70, rule="midpoint")


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"causal": "strict"}, {"causal": True, "radius": 0.6}]
)
@pytest.mark.parametrize("name", ALL_KERNELS)
def test_earlier_queries_and_other_samples_are_untouched(name, options, bad, where):
    kernel, needed = build(name)
    kernel, clean = kernel.to(where), torch.randn(2, 2, 70, device=where)
    spoilt = clean.clone()
    spoilt[0, 0, 40] = bad
    found, expected = (
        fh.kernel_integral(kernel, u, GRID, **options | needed) for u in (spoilt, clean)
    )
    assert_close((found[0, :, :40], found[1]), (expected[0, :, :40], expected[1]))
    if bad != torch.inf:  # which a saturating kernel may absorb
        assert found[0, 0, 41:].isnan().all()


@pytest.mark.parametrize("path", [None, "matmul", "reference"])
@pytest.mark.parametrize("name", ["gaussian", "network"])
def test_exactly_the_later_points_are_reached_on_scattered_meshes(name, path):
    kernel = (
        fh.kernels.Gaussian(9.0) if name == "gaussian" else fh.kernels.MLP(sequential([8, 4, 2]))
    )
    points, u = torch.rand(3, 90, 2), torch.randn(3, 2, 90)
    u[1, 1, :3] = torch.nan
    with fh.force_path(path):
        out = fh.kernel_integral(kernel, u, fh.Points(points, torch.ones(90)), causal=True)
    expected = torch.zeros_like(out, dtype=torch.bool)
    channels = 1 if name == "gaussian" else slice(None)
    expected[1, channels] = (points[1, :3] <= points[1, :, None]).all(2).any(1)
    assert torch.equal(out.isnan(), expected)


@pytest.mark.parametrize("name", ["matern", "network", "attention"])
def test_a_loss_on_the_earlier_queries_has_the_clean_gradients(name):
    kernel, clean = build(name)[0], torch.randn(2, 2, 70)
    spoilt = clean.clone()
    spoilt[:, :, -1] = torch.nan

    def gradients(u):
        out = fh.kernel_integral(kernel, u.requires_grad_(), GRID, causal=True)
        return torch.autograd.grad(out[..., :-1].square().sum(), [u, *kernel.parameters()])

    assert_close(gradients(spoilt), gradients(clean))


@pytest.mark.parametrize("options", [{}, {"radius": 0.2}])
@pytest.mark.parametrize("name", [name for name in ALL_KERNELS if "abel" not in name])
def test_other_samples_keep_their_values_and_gradients(name, options, where):
    kernel, clean = build(name)[0].to(where), torch.randn(3, 2, 70, device=where)
    spoilt = clean.clone()
    spoilt[0, :, 0] = torch.nan

    def results(u):
        out = fh.kernel_integral(kernel, u.requires_grad_(), GRID, **options)
        return out[1:], torch.autograd.grad(out.square().sum(), u)[0][1:]

    assert_close(results(spoilt), results(clean))
